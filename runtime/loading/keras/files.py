"""Finds a model's config, weights and assets in the files that Keras writes."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import fsio
from fsio import store, uris
from fsio.checkpoint import ObjectGraph, read_graph
from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.formats.common import strict_json, zips
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, NotFoundError, UnimplementedError
from fsio.runtime.loading.keras import tracked
from fsio.runtime.loading.keras.containers import WEIGHTS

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
        _check_size(member.size, self._policy)
        self._policy.check_expansion(member.size, member.stored_size, name)
        zips.read_starts(self._uri, self._files, self._directory._replace(members=[member]), 0)
        try:
            return zips.unpack(
                member, self._files.read(self._uri, member.offset, member.stored_size)
            )
        except DataLossError as error:
            raise DataLossError(f"{name} is damaged: {error.message}") from None


def read_limited(uri: str, policy: Policy) -> bytes:
    _check_size(fsio.stat(uri).size, policy)
    return fsio.read_bytes(uri)


def _check_size(size: int, policy: Policy) -> None:
    for limit in "max_header_bytes", "max_graph_bytes":
        if size > getattr(policy, limit):
            raise policy.exceeded(limit, f"a config or vocabulary of {size:,} bytes")


@dataclass
class Weights:
    """A checkpoint, with what Keras's two layouts of HDF5 say about its tensors."""

    reader: Reader
    _renamed: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _attributes(self) -> Any:
        scaffold = self.reader.table.scaffold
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
        if self.reader.format != "hdf5":
            return None
        root = "model_weights/" if "model_weights" in self._attributes else ""
        names = self.texts(root.rstrip("/"), "layer_names")
        found: dict[str, list[str]] = {}
        if names is None and "nb_layers" in self._attributes.get("", {}):
            for key in sorted(self.reader.table.tensors, key=_numbers):
                found.setdefault(key.partition("/")[0], []).append(key)
            return found
        for name in names or ():
            own = self.texts(root + name, "weight_names") or ()
            found[name] = [f"{root}{name}/{weight}" for weight in own]
        return None if names is None else found

    @property
    def objects(self) -> ObjectGraph | None:
        """In TensorFlow's format, if `tf.keras` wrote it: the objects that have the tensors."""
        graph = read_graph(self.reader)
        return graph if graph and tracked.models(graph) else None

    @property
    def is_theanos(self) -> bool:
        """Keras 1 does not say, but TensorFlow's variables have names that end in `:0`."""
        if backend := self.groups and self.text("backend"):
            return backend == "theano"
        keys = [key for own in (self.groups or {}).values() for key in own]
        return bool(keys) and not any(":" in key for key in keys)

    @cached_property
    def paths(self) -> dict[str, str]:
        """In the layout of `.weights.h5`: each tensor, by the path that it has today."""
        paths = {_plain(key): key for key in self.reader.table.tensors}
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


def config_in(weights: Weights) -> tuple[dict[str, Any], str]:
    """Returns the config in an `.h5` file, and the version of Keras."""
    if not (text := weights.text("model_config")):
        raise NotFoundError(
            "this file has weights but no model; load the model's JSON, with this as its checkpoint"
        )
    content = text.encode(errors="surrogateescape")
    return strict_json.parse(content, "the model's config"), weights.text("keras_version")
