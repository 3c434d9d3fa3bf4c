"""The two kinds of folder that the reader opens: fsio's, and `FileSystemWriter`'s."""

import contextlib
import functools
import io
import pickle
import re
import zlib
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties

import fsio
from fsio import checkpoint
from fsio.integrations.archives import VerifiedArchive, is_archive
from fsio.integrations.dcp import layout, values

Blocks = list[tuple[Any, Any]]
"""DCP's `ReadItem`s, each with a tensor of the stored dtype to put it in."""

_READS_AT_ONCE = 8
_STOCK_NAME = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|filesystem)\.(Metadata|MetadataIndex|StorageMeta"
    r"|(Tensor|Bytes|Chunk)StorageMetadata|TensorProperties|_MEM_FORMAT_ENCODING|_StorageInfo)"
    r"|torch\.distributed\._shard\.sharded_tensor\.metadata\.(TensorProperties|MEM_FORMAT_ENCODING)"
    r"|torch\.Size|torch\.serialization\._get_layout|pathlib(\._local)?\.(Posix|Windows)Path"
    r"|collections\.(OrderedDict|defaultdict)|builtins\.(dict|list|set)"
)


@contextlib.contextmanager
def _parsing(what: str, uri: str) -> Iterator[None]:
    try:
        yield
    except fsio.Error:
        raise
    except (
        *(AttributeError, EOFError, LookupError, OverflowError, TypeError, ValueError),
        *(pickle.UnpicklingError, zlib.error),
    ):
        raise fsio.DataLossError(f"{what} is damaged; use another copy", uri) from None


class Bundle:
    """What our writer saved, or else the tensors of any checkpoint, with dots for slashes."""

    def __init__(self, reader: checkpoint.Reader, weights_only: bool) -> None:
        self._reader, self.uri = reader, reader.uri
        self._unpack = functools.cache(layout.unpack)
        with _parsing("its record of DCP's items", self.uri):
            record = reader.metadata.get(layout.KEY) or {
                "paths": {name.replace("/", "."): name.split("/") for name in reader.tensors},
                "values": [],
            }
            self._paths = {name: tuple(path) for name, path in record["paths"].items()}
            self._packed = {name: text for text, names in record["values"] for name in names}
            items = {name: item for name in self._paths if (item := self._item(name))}
            meta = StorageMeta(save_id=record.get("save_id"))
            planner_data = self._planner_data(record.get("planner"), weights_only)
        self.metadata = dcp.Metadata(items, planner_data, storage_meta=meta)
        self.version = meta.save_id or zlib.crc32(repr(sorted(reader.files.values())).encode())

    def _item(self, name: str) -> Any:
        """A tensor is shown as one chunk: any block of it can be read, however it was cut."""
        tensors = self._reader.tensors
        if name in self._packed or layout.tensor_name((layout.LARGE_VALUES, name)) in tensors:
            return dcp.BytesStorageMetadata()
        info = tensors.get(layout.tensor_name(self._paths[name]))
        if not info or not isinstance(dtype := vars(torch).get(info.type.name), torch.dtype):
            return None
        size = torch.Size(info.shape)
        whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
        return dcp.TensorStorageMetadata(TensorProperties(dtype), size, [whole])

    def _planner_data(self, noted: Any, weights_only: bool) -> object:
        if not isinstance(noted, str):
            return self._paths if noted else None
        data = layout.unpack(noted)
        if weights_only and (names := values.risky_names(data)) != set():
            raise values.refusal("the planner's data", names or ["anything"], self.uri)
        return torch.load(io.BytesIO(data), weights_only=False, mmap=False)

    def value(self, item: Any) -> bytes:
        """Returns the bytes that the planner gave for a value."""
        name = item.storage_index.fqn
        with _parsing(f"the value {name!r}", self.uri):
            if name in self._packed:
                return self._unpack(self._packed[name])
            leaf = self._reader.read(layout.tensor_name((layout.LARGE_VALUES, name)))
            return b"".join(leaf.flat)

    def fill(self, blocks: Blocks) -> None:
        """Reads all those blocks at once."""
        shards = []
        for item, target in blocks:
            name = item.storage_index.fqn
            size = self.metadata.state_dict_metadata[name].size
            shard = checkpoint.Shard(target, item.storage_offsets, size)
            shards.append((layout.tensor_name(self._paths[name]), shard))
        self._reader.fill(shards)

    def close(self) -> None:
        """Closes the files."""
        self._reader.close()


class _MetadataUnpickler(pickle.Unpickler):
    uri: str

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or _STOCK_NAME.fullmatch(full) or values.is_allowed(full)):
            raise values.refusal("it", [full], self.uri)
        return super().find_class(module, name)


class Stock:
    """A folder of `FileSystemWriter`'s. A rank opens only the items that it needs."""

    def __init__(self, folder: str, head: str, weights_only: bool) -> None:
        self.uri = folder
        self._files: dict[str, fsio.RandomAccessFile] = {}
        data = fsio.read_bytes(head)
        self.version = zlib.crc32(data)
        strict = _MetadataUnpickler(io.BytesIO(data))
        strict.uri = head
        with _parsing("this file", head):
            self.metadata = strict.load() if weights_only else pickle.loads(data)
            self._places: dict[MetadataIndex, Any] = dict(self.metadata.storage_data)
            self.metadata.storage_meta = self.metadata.storage_meta or StorageMeta()

    def _locate(self, item: Any) -> tuple[fsio.RandomAccessFile, int, int]:
        name = item.storage_index.fqn
        with _parsing(f"the place of {name!r}", self.uri):
            place = self._places[item.storage_index]
            uri = fsio.safe_join(self.uri, place.relative_path)
            if transforms := place.transform_descriptors:
                message = f"{name!r} went through {transforms!r:.200}; use FileSystemReader"
                raise fsio.UnimplementedError(message, uri)
            try:
                file = self._files.get(uri) or fsio.open_random_access(uri)
            except fsio.NotFoundError:
                raise fsio.DataLossError("this file is missing; use another copy", uri) from None
            self._files[uri] = file
            if not 0 <= place.offset <= place.offset + place.length <= file.size:
                raise fsio.DataLossError("this file is cut short; use another copy", uri)
            return file, place.offset, place.length

    def value(self, item: Any) -> bytes:
        """Returns the bytes that the planner gave for a value."""
        file, offset, size = self._locate(item)
        data = file.read(offset, size)
        if is_archive(content := io.BytesIO(data)):
            VerifiedArchive(content, file.uri).verify()
        return data

    def fill(self, blocks: Blocks) -> None:
        """Reads those blocks, a few at once. Each item has one checksum, so it is read whole."""

        def read(item: Any, target: Any, file: fsio.RandomAccessFile, *span: int) -> None:
            content = io.BytesIO(file.read(*span))
            archive = VerifiedArchive(content, file.uri)
            with archive.explaining():
                tensor = torch.load(archive, "cpu", weights_only=True, mmap=False)
            for axis, start in enumerate(item.storage_offsets):
                tensor = tensor.narrow(axis, start, item.lengths[axis])
            with torch.inference_mode():
                target.copy_(tensor)

        jobs = [(item, target, *self._locate(item)) for item, target in blocks]
        jobs.sort(key=lambda job: (job[2].uri, job[3]))
        with futures.ThreadPoolExecutor(_READS_AT_ONCE) as threads:
            list(threads.map(lambda job: read(*job), jobs))

    def close(self) -> None:
        """Closes the files."""
        while self._files:
            self._files.popitem()[1].close()


def open_folder(uri: str | None, rank: int | None, weights_only: bool) -> Bundle | Stock:
    """As for `checkpoint.load`, a stock checkpoint hides a bundle beside it.

    DCP gives a `rank` when it has found nothing else, to ask for that rank's own metadata.
    """
    head = layout.inside(uri, layout.STOCK_HEAD if rank is None else f"__{rank}.metadata")
    assert uri is not None
    if rank is not None or fsio.exists(head):
        return Stock(uri, head, weights_only)
    try:
        reader = checkpoint.open(layout.inside(uri, layout.PREFIX))
    except (fsio.NotFoundError, fsio.FailedPreconditionError):
        reader = checkpoint.open(uri)
    with contextlib.ExitStack() as closing:
        bundle = Bundle(closing.enter_context(reader), weights_only)
        closing.pop_all()
    return bundle
