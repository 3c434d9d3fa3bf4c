"""What the worker can be asked of a file."""

import base64
import itertools
import math
import operator
import re
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5d, h5g, h5l, h5o, h5s, h5t, h5z

from . import elements
from .channel import Answer, Json, RefusedError
from .elements import raw
from .limits import BLOCK, allow
from .parent_file import ParentFile

_ITEM_BYTES = 256  # What one link or chunk counts as, in a step that handles them all.
_LOOKAHEAD = 256
_MOST_SPARSE = 64  # Places in a grid for each chunk that is there.
_BUILT_IN_FILTERS = {
    *(h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_SZIP),
    *(h5z.FILTER_NBIT, h5z.FILTER_SCALEOFFSET, h5z.FILTER_LZF),
}
_BYTE_SEQUENCES = h5t.vlen_create(h5t.STD_U8LE)
NEWER_MESSAGE = re.compile("bad version number for (datatype|layout) message")
_FILTERS_OF_GRIDS = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}


class Session:
    """One open file. Its public methods are the requests."""

    def __init__(self, source: ParentFile) -> None:
        self._source = source
        self.file = h5py.File(source, "r")
        self._base = self.file.userblock_size

    def survey(self, max_depth: int, max_name_length: int) -> Answer:
        """Describes each group and dataset once, by address, following no link but hard ones."""
        root = self.file["/"].id
        start = h5g.get_objinfo(root).objno[0]
        groups: dict[int, Json] = {}
        datasets: dict[int, Json] = {}
        seen = {start}
        level = [(start, "", root)]
        for _ in range(max_depth + 1):
            found = []
            for address, path, group in level:
                groups[address] = links = _links(group, path)
                for name, target in links.items():
                    if len(path) + len(name) > max_name_length:
                        raise RefusedError("max_name_length", f"the name {(path + name)[:40]!r}...")
                    if isinstance(target, int) and target not in seen:
                        seen.add(target)
                        found.append((target, path, name, group))
            allow(_ITEM_BYTES * (len(found) + len(level)))
            level = []
            for address, path, item in self._opened(found):
                if isinstance(item, h5g.GroupID):
                    level.append((address, path + "/", item))
                elif isinstance(item, h5d.DatasetID):
                    datasets[address] = {"path": path} | self._describe(item, path)
                elif item is None:
                    reason = "this libhdf5 does not know its version, so try a newer h5py"
                    datasets[address] = {"path": path, "shape": (), "unreadable": reason}
            if not level:
                allow(_ITEM_BYTES * len(seen))
                metadata = _text_attribute(self.file, "fsio.metadata")
                answer = start, [*groups.items()], [*datasets.items()], metadata or "{}"
                return answer, b""
        raise RefusedError("max_depth", "the nesting of groups")

    def _opened(self, found: list[tuple[int, str, str, Any]]) -> Iterator[tuple[int, str, Any]]:
        """Fetching many headers at once saves a round trip for each."""
        found.sort(key=lambda item: item[0])
        for first in range(0, len(found), _LOOKAHEAD):
            batch = found[first : first + _LOOKAHEAD]
            allow(_ITEM_BYTES * len(batch))
            self._source.fetch(
                (self._base + item[0] + far) // BLOCK for item in batch for far in (0, 2048)
            )
            for address, path, name, group in batch:
                allow()
                yield address, path + name, _open(group, name)

    def _describe(self, dataset: Any, path: str) -> Json:
        properties = dataset.get_create_plist()
        layout = properties.get_layout()
        if layout == h5d.VIRTUAL or properties.get_external_count():
            what = "is a virtual dataset" if layout == h5d.VIRTUAL else "has external storage"
            raise RefusedError("forbidden", f"{path!r} {what}, which would read other files")
        stored = dataset.get_type()
        dtype, is_plain = elements.describe(stored.encode())
        shape = dataset.shape
        facts = {"dtype": dtype, "shape": (0,) if shape is None else shape}
        if dtype in ("|V1", "|V2"):
            facts["label"] = _label(dataset)
        elif dtype is None and stored == _BYTE_SEQUENCES and _label(dataset) == "string":
            facts["dtype"] = "|O"
        elif dtype is None:
            reason = f"it holds {elements.kind(stored)} of a type that no array has"
            return facts | self._unreadable(dataset, reason) | {"label": elements.kind(stored)}
        if layout == h5d.CHUNKED:
            return facts | self._describe_chunks(dataset, properties, path, is_plain)
        if is_plain and layout == h5d.CONTIGUOUS and (size := dataset.get_storage_size()):
            return facts | {"offset": dataset.get_offset(), "size": size}
        return facts

    def _unreadable(self, dataset: Any, reason: str) -> dict[str, Json]:
        return {"unreadable": reason, "size": min(dataset.get_storage_size(), self._source.size)}

    def _describe_chunks(self, dataset: Any, properties: Any, path: str, is_plain: bool) -> Json:
        filters = [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]
        if unknown := [n for n in filters if n not in _BUILT_IN_FILTERS or not h5z.filter_avail(n)]:
            reason = f"it needs the plugin filter {unknown[0]}, which is foreign code"
            return self._unreadable(dataset, f"{reason}, so have it saved with gzip")
        facts = {"chunk_shape": properties.get_chunk(), "filters": filters}
        is_decodable = len({*filters} & _FILTERS_OF_GRIDS) == len(filters)
        if not is_plain or not is_decodable or self._base:
            return facts
        if h5z.FILTER_SHUFFLE in filters:
            _, width, _ = properties.get_filter_by_id(h5z.FILTER_SHUFFLE)
            if width != (dataset.get_type().get_size(),):
                return facts
        return facts | self._list_chunks(dataset, path, properties.get_chunk(), filters)

    def _list_chunks(self, dataset: Any, path: str, shape: Any, filters: list[int]) -> Json:
        """Returns nothing for a dataset that only libhdf5 can be trusted to read."""
        sizes = dataset.shape
        starts = [range(0, size, step) for size, step in zip(sizes, shape, strict=True)]
        count = math.prod(-(-size // step) for size, step in zip(sizes, shape, strict=True))
        if not 0 < 4 * count <= self._source.size:  # Most are missing: each would be searched for.
            return {}
        chunks: dict[tuple[int, ...], Any] = {}

        def add(chunk: Any) -> None:
            if chunks.setdefault(chunk[0], chunk) is not chunk:
                raise RefusedError("damaged", f"a chunk of {path!r} is listed twice")
            if not len(chunks) % _LOOKAHEAD:
                allow(count)

        allow(count)
        dataset.chunk_iter(add)
        if count > _MOST_SPARSE * (len(chunks) + _LOOKAHEAD):
            return {}
        if count > _LOOKAHEAD:
            allow(_ITEM_BYTES * len(chunks) + 16 * count)
        places = list(map(chunks.get, itertools.product(*starts)))
        numbers = list(itertools.compress(range(count), places))
        skipped, offsets, stored = ([c[i] for c in places if c] for i in (1, 2, 3))
        # A filter may have been skipped. For chunks at an edge, only their size tells of that.
        is_cut = filters and any(map(operator.mod, sizes, shape))
        if any(skipped) or (is_cut and math.prod(shape) * dataset.get_type().get_size() in stored):
            return {}
        found = {"chunks": [numbers, offsets, stored]}
        if len(numbers) == count:
            return found
        limits = dataset.get_space().get_simple_extent_dims(True)
        # libhdf5 misplaces chunks in its list if a later axis is unlimited, which looks like gaps.
        if len(numbers) < len(chunks) or h5s.UNLIMITED in limits[1:]:
            return {}
        missing = next(at for at in itertools.product(*starts) if at not in chunks)
        return found | {"fill": self.values(path, list(missing), [1] * len(shape))[1].hex()}

    def values(self, path: str, start: list[int], shape: list[int]) -> Answer:
        """Reads the elements of a dataset that make up `shape`, from `start`."""
        dataset = h5o.open(self.file.id, raw(path))
        stored, source, target = dataset.get_type(), dataset.get_space(), h5s.ALL
        if shape:
            source.select_hyperslab(tuple(start), tuple(shape))
            target = h5s.create_simple(tuple(shape))
        _, is_plain = elements.describe(stored.encode())
        array = np.zeros(shape, dataset.dtype)
        dataset.read(target, source, array, stored if is_plain else h5t.py_create(dataset.dtype))
        return elements.encode(array)

    def attributes(self, paths: list[str]) -> Answer:
        """Reads the attributes of those groups and datasets."""
        found = {}
        for path in paths:
            allow()
            holder = self.file[raw(path or "/")]
            found[path] = [_attribute(holder.attrs, name, path) for name in holder.attrs]
        return found, b""


def _open(group: Any, name: str) -> Any:
    """Returns None for a dataset in a later version of the format."""
    try:
        return h5o.open(group, raw(name))
    except KeyError as error:
        if NEWER_MESSAGE.search(str(error)):
            return None
        raise


def _links(group: Any, path: str) -> dict[str, int | str]:
    """Maps each name to the address that a hard link holds, or the path that a soft one does."""
    listed: dict[bytes, tuple[int, int]] = {}

    def add(name: bytes, info: Any) -> bool | None:
        if name in listed or b"/" in name or name in (b"", b"."):
            return True
        listed[name] = info.type, info.u
        if not len(listed) % _LOOKAHEAD:
            allow()
        return None

    if group.links.iterate(add, info=True, order=h5.ITER_NATIVE)[0]:
        raise RefusedError("damaged", f"the group {path!r} has a duplicate or impossible name")
    allow(_ITEM_BYTES * len(listed))
    links: dict[str, int | str] = {}
    for link, (kind, address) in sorted(listed.items()):
        name = link.decode(errors="surrogateescape")
        if kind not in (h5l.TYPE_HARD, h5l.TYPE_SOFT):
            message = f"{path + name!r} is an external link, which would read another file"
            raise RefusedError("forbidden", message)
        is_soft = kind == h5l.TYPE_SOFT
        links[name] = (
            group.links.get_val(link).decode(errors="surrogateescape") if is_soft else address
        )
    return links


def _label(dataset: Any) -> str | None:
    """Keras and fsio name a type that HDF5 lacks in the attribute `dtype`."""
    return _text_attribute(h5py.Dataset(dataset), "dtype")


def _text_attribute(holder: Any, name: str) -> str | None:
    try:
        if name not in holder.attrs:
            return None
    except RuntimeError as error:  # The search decodes the other attributes too.
        if NEWER_MESSAGE.search(str(error)):
            return None
        raise
    if holder.attrs.get_id(name).get_type().get_class() != h5t.STRING:
        return None
    return text if isinstance(text := holder.attrs[name], str) else None


def _attribute(attributes: Any, name: str | bytes, path: str) -> Json:
    allow()
    stored = attributes.get_id(name)
    dtype, is_plain = elements.describe(stored.get_type().encode())
    text = dtype and h5py.check_string_dtype(stored.dtype.base)
    if not dtype or isinstance(name, bytes) or (stored.dtype.hasobject and not text):
        raise RefusedError("unsupported", f"the attribute {name!r} of {path!r} cannot be copied")
    if stored.shape is None:
        return name, "|S1" if text else dtype, None, ""
    if stored.dtype.hasobject:
        array = np.array(attributes[name], object)
        return name, text.encoding, array.shape, elements.texts(array)
    array = np.zeros(stored.shape, stored.dtype)
    stored.read(array, stored.get_type() if is_plain else h5t.py_create(stored.dtype))
    content = base64.b64encode(array.tobytes()).decode()
    return name, elements.spelling(array.dtype), array.shape, content
