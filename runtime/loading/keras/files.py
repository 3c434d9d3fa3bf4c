"""Finds a model's config, weights and assets in the files that Keras writes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, TypeVar

import fsio
from fsio import store, uris
from fsio.checkpoint import ObjectGraph, read_graph
from fsio.checkpoint.access.reader import Reader, with_reader
from fsio.checkpoint.formats.common import strict_json, zips
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, NotFoundError, UnimplementedError, naming
from fsio.runtime.kernels.files import read_tensors
from fsio.runtime.loading.keras import tracked
from fsio.runtime.loading.keras.config import leaves
from fsio.runtime.loading.keras.containers import WEIGHTS

T = TypeVar("T")

_OLD_CONTAINER = "layer_checkpoint_dependencies"


class Bundle:
    """The members of a `.keras` archive, or of the folder that it unpacks to."""

    def __init__(self, uri: str, is_archive: bool, files: FileSet, policy: Policy) -> None:
        self._uri, self._files, self._policy = uri, files, policy
        self._directory = zips.read_directory(uri, files, policy) if is_archive else None

    @cached_property
    def _members(self) -> dict[str, zips.Member]:
        """By their paths from the weights, as an archive may have been made of a folder."""
        members = self._directory.members if self._directory else []
        named = {member.name.replace("\\", "/"): member for member in members}
        roots = [n.removesuffix(WEIGHTS) for n in named if n.rpartition("/")[2] == WEIGHTS]
        return {name.removeprefix(min(roots, default="")): m for name, m in named.items()}

    def read(self, name: str) -> bytes | None:
        if self._directory is None:
            uri = uris.join(self._uri, name)
            return read_limited(uri, self._policy) if store.find(uri) else None
        if (member := self._members.get(name)) is None:
            return None
        if member.obstacle:
            raise UnimplementedError(f"{name} cannot be read: {member.obstacle}")
        check_size(member.size, self._policy)
        self._policy.check_expansion(member.size, member.stored_size, name)
        zips.read_starts(self._uri, self._files, self._directory._replace(members=[member]), 0)
        try:
            return zips.unpack(
                member, self._files.read(self._uri, member.offset, member.stored_size)
            )
        except DataLossError as error:
            raise DataLossError(f"{name} is damaged: {error.message}") from None


def read_limited(uri: str, policy: Policy) -> bytes:
    check_size(fsio.stat(uri).size, policy)
    return fsio.read_bytes(uri)


def check_size(size: int, policy: Policy) -> None:
    for limit in "max_header_bytes", "max_graph_bytes":
        if size > getattr(policy, limit):
            raise policy.exceeded(limit, f"a config or vocabulary of {size:,} bytes")


class Weights:
    """A checkpoint, with what Keras's two layouts of HDF5 say about its tensors."""

    def __init__(self, shards: Sequence[Reader]) -> None:
        self._shards, self._first = shards, shards[0]
        self._renamed: dict[str, str] = {}
        self.tensors = {key: found for s in shards for key, found in s.table.tensors.items()}
        self.size = sum(size for shard in shards for size in shard.files.values())
        if len(self.tensors) < sum(len(shard.table.tensors) for shard in shards):
            raise DataLossError("two shards of the weights have a tensor of one name")

    def read(self, keys: Iterable[str]) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        wanted = set(keys)
        if missing := wanted - self.tensors.keys():
            raise DataLossError(f"the weights list {min(missing)[:200]!r}, but do not have it")
        for shard in self._shards:
            arrays |= read_tensors(shard, [key for key in shard.table.tensors if key in wanted])
        return arrays

    @cached_property
    def _attributes(self) -> Any:
        scaffold = self._first.table.scaffold
        return {path.strip("/"): own for path, own in scaffold().items()} if scaffold else {}

    def texts(self, group: str, name: str) -> list[str] | None:
        """Returns an attribute. Keras cuts a long list into `name0`, `name1` and so on."""
        attributes = self._attributes.get(group, {})
        parts: list[Any] = []
        while f"{name}{len(parts)}" in attributes:
            parts.append(attributes[f"{name}{len(parts)}"])
        parts = [attributes[name]] if name in attributes else parts
        items = (item for part in parts if part.shape is not None for item in part.flat)
        texts = [i.decode(errors="surrogateescape") if isinstance(i, bytes) else i for i in items]
        return list(map(str, texts)) if parts else None

    def text(self, name: str) -> str:
        return (self.texts("", name) or self.texts("model_weights", name) or [""])[0]

    @cached_property
    def groups(self) -> dict[str, list[str]] | None:
        """In the layout of `.h5`: the tensors of each of the model's layers, all in order."""
        if self._first.format != "hdf5":
            return None
        root = "model_weights/" if "model_weights" in self._attributes else ""
        names = self.texts(root.rstrip("/"), "layer_names")
        found: dict[str, list[str]] = {}
        if names is None and "nb_layers" in self._attributes.get("", {}):
            for key in sorted(self.tensors, key=_numbers):
                found.setdefault(key.partition("/")[0], []).append(key)
            return found
        for name in names or ():
            own = self.texts(root + name, "weight_names") or ()
            found[name] = [f"{root}{name}/{weight}" for weight in own]
        return None if names is None else found

    @property
    def objects(self) -> ObjectGraph | None:
        """In TensorFlow's format, if `tf.keras` wrote it: the objects that have the tensors."""
        graph = read_graph(self._first)
        return graph if graph and tracked.models(graph) else None

    def backend(self, version: str) -> str:
        """Keras 1 does not say, but TensorFlow's variables have names that end in `:0`."""
        keys = [key for own in (self.groups or {}).values() for key in own]
        if not keys or self.text("backend") or not version.startswith("1"):
            return self.text("backend") if self.groups else ""
        return "tensorflow" if any(":" in key for key in keys) else "theano"

    @cached_property
    def paths(self) -> dict[str, str]:
        """In the layout of `.weights.h5`: each tensor, by the path that it has today."""
        paths = {_plain(key): key for key in self.tensors}
        if not any(path.startswith(_OLD_CONTAINER) for path in paths):
            return paths
        # Keras 2.12 and 2.13 have another name for `layers`, and skip numbers in it.
        siblings = defaultdict(list)
        for group in sorted(map(_plain, self._attributes), key=_numbers):
            parent, _, name = group.rpartition("/")
            if parent.endswith(_OLD_CONTAINER):
                stem = re.sub(r"_\d+$", "", name)
                siblings[parent, stem].append(name)
                count = len(siblings[parent, stem]) - 1
                self._renamed[group] = f"{stem}_{count}" if count else stem
        return {self._modern(path): key for path, key in paths.items()}

    def _modern(self, path: str) -> str:
        parts = path.split("/")
        names = (self._renamed.get("/".join(parts[: i + 1]), part) for i, part in enumerate(parts))
        return "/".join(names).replace(_OLD_CONTAINER, "layers")

    def spellings(self, path: str) -> list[str]:
        """Returns the ways in which the file may name a layer's group."""
        olds = (old for old in self._renamed if self._modern(old) == path)
        return [path, *(old.replace(_OLD_CONTAINER, f"_{_OLD_CONTAINER}") for old in olds)]


def _plain(path: str) -> str:
    """Versions differ in which attributes are private, and Windows has left its slashes."""
    return re.sub(r"(^|/)_", r"\1", path.replace("\\", "/"))


def _numbers(name: str) -> list[int]:
    return list(map(int, re.findall(r"\d{1,9}", name)))


def with_weights(uri: str, policy: Policy, job: Callable[[Weights], T]) -> T:
    """Does a job on a checkpoint, or on the shards that a `.weights.json` lists."""

    def run(*shards: Reader) -> T:
        try:
            return job(Weights(shards))
        finally:
            for shard in shards:
                shard.check_current()

    if not uri.endswith(".weights.json"):
        return with_reader(uri, policy, run)
    with naming(uri), ExitStack() as stack:
        places = strict_json.parse(read_limited(uri, policy), "the index").get("weight_map")
        if not isinstance(places, dict) or not (names := dict.fromkeys(map(str, leaves(places)))):
            raise DataLossError("this index has no weight_map that lists shards")
        shards = (uris.safe_join(uris.split(uri)[0], name) for name in names)
        return run(*(stack.enter_context(Reader(s, policy, will_read=True)) for s in shards))


def config_in(weights: Weights) -> dict[str, Any]:
    """Returns the config in an `.h5` file, as JSON of its own would have it."""
    if not (text := weights.text("model_config")):
        raise NotFoundError(
            "this file has weights but no model; load the model's JSON, with this as its checkpoint"
        )
    described = strict_json.parse(text.encode(errors="surrogateescape"), "the model's config")
    version = weights.text("keras_version") or str(described.get("keras_version", ""))
    return described | {"keras_version": version, "backend": weights.backend(version)}
