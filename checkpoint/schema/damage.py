"""The errors for a file that is not what its checkpoint needs."""

from fsio.errors import DataLossError


def missing_shard(uri: str) -> DataLossError:
    """Returns the error for a file that its checkpoint names, and that is not there."""
    return DataLossError("this shard is missing; copy all the files again", uri)


def cut_short(uri: str, size: int, needed: int) -> DataLossError:
    """Returns the error for a file that ends before its metadata says it does."""
    return DataLossError(
        f"the file is cut short: it has {size:,} bytes and needs {needed:,}; copy it again", uri
    )
