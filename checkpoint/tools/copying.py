"""Copies and moves a checkpoint's files as one thing, byte for byte, in crash-safe order."""

import contextlib
from collections.abc import Callable

from fsio import directories, reading, store, uris
from fsio.checkpoint import formats
from fsio.checkpoint.access.reader import Reader, with_reader
from fsio.checkpoint.formats.bundle import commit
from fsio.checkpoint.formats.bundle import files as bundle_files
from fsio.checkpoint.formats.bundle import read as bundle_read
from fsio.checkpoint.formats.bundle.names import DATA, INDEX, MEMBER_SUFFIX, data_file
from fsio.checkpoint.formats.common import publishing, sstable
from fsio.checkpoint.formats.locate import is_same_name
from fsio.checkpoint.formats.safetensors import set_index, sets
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.tools.removal import files_of
from fsio.checkpoint.transfer import Meter, Progress
from fsio.errors import (
    AbortedError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from fsio.plugin import WriteOptions
from fsio.uris import UriLike

_META = ".meta"


def copy(
    src: UriLike, dst: UriLike, overwrite: bool = False, *, progress: Progress | None = None
) -> None:
    """Copies a checkpoint, with its `.meta` graph. `dst` ends up old or new, never neither.

    The structure is validated, but the bytes may never leave their store: `verify` checks those.
    """
    target = uris.expanded(dst)
    with_reader(src, None, lambda reader: _Copier(reader, target, overwrite, progress).run())


def move(
    src: UriLike, dst: UriLike, overwrite: bool = False, *, progress: Progress | None = None
) -> None:
    """Copies a checkpoint, and deletes the original once the copy is durable."""
    with Reader(uris.expanded(src), DEFAULT) as reader:
        files = files_of(reader.uri)
        _Copier(reader, uris.expanded(dst), overwrite, progress, share=True).run()
        try:
            reader.check_current()
        except AbortedError:  # Another writer, or the target is the source by another name.
            raise AbortedError(
                "it changed while being copied, so it was kept", reader.uri
            ) from None
    directories.remove_files(files[:1])
    directories.remove_files(files[1:])


def is_prefix(uri: str) -> bool:
    """Whether `uri` stands for a checkpoint's several files, rather than for a file or folder."""
    found = store.find(uri)
    if uri.endswith("/") or (found and found.is_dir):
        return False
    if found and not any(_has_companion(uri, end) for end in (INDEX, _META)):
        return False
    if found is None and MEMBER_SUFFIX.search(uri):
        return False
    with contextlib.suppress(NotFoundError, InvalidArgumentError, DataLossError):
        files = files_of(uri)
        return not found or any(map(DATA.search, files)) or files == [uri, uri + _META]
    return False


def is_indexed(uri: str) -> bool:
    """Whether `uri` names a bundle or a sharded set, which a file of that name would clash with."""
    if _has_companion(uri, INDEX):
        return any(map(DATA.search, bundle_files.members(uri)))
    return _has_companion(uri, formats.SET_INDEX)


def _has_companion(uri: str, end: str) -> bool:
    with contextlib.suppress(InvalidArgumentError):  # The longer name may be too long to exist.
        return store.find(uri + end) is not None
    return False


class _Copier:
    def __init__(
        self,
        reader: Reader,
        target: str,
        overwrite: bool,
        progress: Progress | None,
        share: bool = False,
    ) -> None:
        self._reader = reader
        self._target = target
        self._overwrite = overwrite
        self._share = share
        self._meter = Meter(progress, sum(reader.files.values()))

    def run(self) -> None:
        files = self._reader.table.files
        if not files:
            raise NotFoundError("this model has no variables", self._reader.uri)
        if is_same_name(self._reader.uri.removesuffix(formats.SET_INDEX), self._target):
            raise InvalidArgumentError("the source and the target are the same", self._target)
        if files[0] == self._reader.uri + INDEX:
            self._with_graph(self._reader.uri, self._bundle)
        elif self._reader.format == formats.V1.name:
            self._with_graph(formats.V1_SHARD.sub("", self._reader.uri), self._v1)
        elif len(files) > 1:
            self._safetensors_set()
        else:
            self._single_file()

    def _with_graph(self, prefix: str, copy_tensors: Callable[[], None]) -> None:
        """A `.meta` file is replaced last, and one that the source lacks is removed."""
        graph, old_graph = store.find(prefix + _META), store.find(self._target + _META)
        if old_graph and not self._overwrite:
            raise formats.already_exists(self._target)
        copy_tensors()
        if graph:
            options = WriteOptions(create_only=not self._overwrite, durable=True)
            store.copy(prefix + _META, self._target + _META, options)
        elif old_graph:
            directories.remove_files([self._target + _META])

    def _bundle(self) -> None:
        self._require_format(formats.BUNDLE)
        source = self._reader.uri
        index = reading.read_bytes(source + INDEX)
        self._reader.check_current()
        old_count = bundle_read.parse_header(index).num_shards
        present = {
            int(match[0].split("-")[1]): file
            for file in bundle_files.members(source)
            if (match := DATA.fullmatch(file[len(source) :])) and int(match["count"]) == old_count
        }

        def write_data(count: int) -> bytes:
            written: list[str] = []
            try:
                for shard in sorted({0, *present}):  # Shard 0 is the claim on a count.
                    self._create(present.get(shard), data_file(self._target, shard, count))
                    written.append(data_file(self._target, shard, count))
            except BaseException:
                commit.empty_files(written)
                raise
            return index if count == old_count else _recounted(index, count)

        commit.commit(self._target, write_data, self._overwrite, max(old_count, 1))

    def _v1(self) -> None:
        shards = self._reader.table.files
        if not formats.V1_SHARD.search(shards[0]):
            self._single_file()
            return
        if is_prefix(self._target) or store.find(self._target):
            if not self._overwrite:
                raise formats.already_exists(self._target)
            message = "V1 shards have no index to swap, so remove this first, or use convert"
            raise FailedPreconditionError(message, self._target)
        store.make_parents(self._target)
        for shard in shards:
            self._create(shard, self._target + shard[len(formats.V1_SHARD.sub("", shard)) :])

    def _safetensors_set(self) -> None:
        self._require_format(formats.SAFETENSORS)
        index, *shards = self._reader.table.files
        places, metadata = set_index.parse(reading.read_bytes(index))
        self._reader.check_current()
        target = self._target.removesuffix(formats.SET_INDEX)
        if uris.split(index)[0] == uris.split(target)[0] and {*shards} & {
            *set_index.shards_of(target)
        }:
            raise InvalidArgumentError("the source's own shards are named after this", target)
        numbers = {name: i for i, name in enumerate(dict.fromkeys(places.values()))}
        sets.commit(
            target,
            {tensor: numbers[name] for tensor, name in places.items()},
            metadata,
            lambda number, file: self._create(shards[number], file),
            self._overwrite,
        )

    def _single_file(self) -> None:
        with publishing.replacing(self._target, self._overwrite) as options:
            self._copy(self._reader.table.files[0], self._target, options)

    def _require_format(self, format: formats.Format) -> None:
        if formats.for_saving(self._target, None) is not format:
            message = f"this name is not for {format.name}; use convert to change the format"
            raise InvalidArgumentError(message, self._target)

    def _create(self, source: str | None, target: str) -> None:
        options = WriteOptions(create_only=True, durable=True)
        if source is None:
            store.put(target, [], options)
        else:
            self._copy(source, target, options)

    def _copy(self, source: str, target: str, options: WriteOptions) -> None:
        told: list[int] = []

        def tell(count: int) -> None:
            told.append(count)
            self._meter.advance(count)

        store.copy(source, target, options, self._share, tell)
        self._meter.advance(max(self._reader.files.get(source, 0) - sum(told), 0))


def _recounted(index: bytes, count: int) -> bytes:
    """Returns the index for the same shards, named as `count` of them."""
    header = bundle_read.parse_header(index)
    header.num_shards = count
    _, *entries = (record for block in sstable.parse(index) for record in block)
    return sstable.build([(b"", header.SerializeToString()), *entries])
