"""Storage for `torch.distributed.checkpoint` at any URI: a bundle in the folder that is given.

from fsio.integrations.dcp import StorageReader, StorageWriter

dcp.save(state, storage_writer=StorageWriter("s3://bucket/step-100"))
dcp.load(state, storage_reader=StorageReader("s3://bucket/step-100"))
"""

from fsio.integrations.dcp.reader import StorageReader
from fsio.integrations.dcp.writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
