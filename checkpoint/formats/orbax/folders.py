"""The files under a checkpoint's folder, and the values that they hold."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from fsio import directories, parallel, store, uris
from fsio.checkpoint.formats.common import msgpack, strict_json
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, PermissionDeniedError, UnimplementedError

TREE, AGGREGATE, STEP = "_METADATA", "checkpoint", "_CHECKPOINT_METADATA"
MANIFEST, STRINGS = "manifest.ocdbt", "_strings.json"
ARRAY_FILES = (".zarray", "zarr.json")
_BYTES_PER_JSON_VALUE, _BYTES_PER_OBJECT = 100, 512
_MOST_GROWTH = 16


class Value(NamedTuple):
    """Bytes in a file. If it compresses them with its metadata, they are `held` here instead."""

    file: str
    offset: int
    size: int
    held: bytes | None = None


class _Account:
    """Metadata that is read, or made into objects, must be in proportion to the files."""

    def __init__(self, policy: Policy, stored: int) -> None:
        self._policy = policy
        self._left = policy.free_bytes + _MOST_GROWTH * stored

    def charge(self, nbytes: int, what: str) -> None:
        self._left -= nbytes
        if self._left < 0:
            raise self._policy.exceeded("free_bytes", what)


class Folder:
    """A folder that is listed once. Paths are relative to it."""

    def __init__(self, uri: str, files: FileSet, policy: Policy, sizes: dict[str, int]) -> None:
        self.uri, self.files, self.policy = uri, files, policy
        self.sizes = sizes
        self.used: dict[str, None] = {}
        """The files that the checkpoint has turned out to need."""
        self._account = _Account(policy, sum(sizes.values()))

    @classmethod
    def listed(cls, uri: str, files: FileSet, policy: Policy) -> "Folder":
        """Where nothing can be listed, it holds the files by which OCDBT can still be read."""
        try:
            stats = {e.name: e.stat for e in directories.descendants(uri) if not e.is_dir}
        except (PermissionDeniedError, UnimplementedError):
            if not store.find(uris.join(uri, MANIFEST)):
                raise
            stats = dict.fromkeys([TREE, AGGREGATE, STEP, MANIFEST, STRINGS])
        paths = {uris.join(uri, path): path for path in stats}
        files.expect({file: stat.size for file, path in paths.items() if (stat := stats[path])})
        return cls(uri, files, policy, {paths[file]: n for file, n in files.sizes(paths).items()})

    def children(self) -> dict[str, "Folder"]:
        """Returns the subfolders by name, in order. They share what this one notes."""
        sizes: dict[str, dict[str, int]] = defaultdict(dict)
        for path, size in self.sizes.items():
            name, is_below, rest = path.partition("/")
            if is_below:
                sizes[name][rest] = size
        found = {n: Folder(self.file(n), self.files, self.policy, sizes[n]) for n in sorted(sizes)}
        for child in found.values():
            child.used, child._account = self.used, self._account
        return found

    def file(self, path: str) -> str:
        return uris.safe_join(self.uri, path)

    def use(self, path: str) -> str:
        self.used[file := self.file(path)] = None
        return file

    def head(self) -> str | None:
        """Returns the name of the file that holds the tree, if there is one."""
        if TREE in self.sizes:
            return TREE
        if size := min(self.sizes.get(AGGREGATE, 0), 512):
            return (
                AGGREGATE if is_aggregate(self.files.read(self.file(AGGREGATE), 0, size)) else None
            )
        return None

    def charge(self, count: int, what: str) -> None:
        """Raises unless there is room for that many more leaves or chunks."""
        self._account.charge(count * _BYTES_PER_OBJECT, f"a count of {count:,} {what}")

    def json(self, path: str, are_leaves: bool = False) -> dict[str, Any]:
        content = self.files.read_index(file := self.use(path), self.policy)
        values = sum(map(content.count, (b",", b":", b"[", b"{")))
        self.policy.check_metadata(len(content) + _BYTES_PER_JSON_VALUE * values, path)
        self.charge(values if are_leaves else 0, "values")
        try:
            return strict_json.parse(content, "this file")
        except DataLossError as error:
            raise DataLossError(f"{error.message}; copy it again", file) from None

    def fetch(self, values: Collection[Value]) -> list[bytes]:
        """Returns scraps of metadata, in few round trips."""
        by_file: dict[str, list[Value]] = defaultdict(list)
        stored = [value for value in values if value.held is None]
        total = sum(value.size for value in stored)
        if total > self.policy.max_header_bytes:
            raise self.policy.exceeded("max_header_bytes", f"metadata of {total:,} bytes")
        self._account.charge(total, "the overlap of its metadata")
        self.policy.check_metadata(total, "the arrays' metadata")
        for value in stored:
            by_file[value.file].append(value)
        found: dict[Value, bytes] = {}

        def read(file: str) -> None:
            own = by_file[file]
            if not self.files.is_file(file):
                raise DataLossError("this file is missing; copy all the files again", file)
            if len(own) == 1:
                found[own[0]] = self.files.read(file, own[0].offset, own[0].size)
            else:
                found.update(
                    zip(own, self.files.read_spans(file, [v[1:3] for v in own]), strict=True)
                )

        if by_file:
            parallel.for_each(read, list(by_file), store.tuning(self.uri).concurrency)
        self.used.update(dict.fromkeys(by_file))
        return [found[value] if value.held is None else value.held for value in values]


def is_aggregate(start: bytes) -> bool:
    """Tells Orbax's file called `checkpoint` from TensorFlow's, which is text."""
    return msgpack.looks_like_tree(start) or (
        b"PLACEHOLDER" in start and msgpack.could_start(start)
    )
