"""The process in which libhdf5 parses untrusted files, so that a crash or a loop ends only this.

It runs as a script and imports nothing of fsio, which keeps its start short. The parent sends JSON
requests to its standard input. Each frame back starts with one letter:

    R  JSON spans of the file; the parent answers with a frame for each
    A  the JSON answer, and then a frame of bytes
    E  JSON [kind, message], of the kind "damaged", "forbidden", "unsupported" or a limit

Except on Windows, its memory is limited, and the system kills it if one step computes for far too
long. Time is counted in starts, the CPU time that this process took to start, so it stretches with
whatever slows the process down.
"""

import base64
import contextlib
import functools
import gc
import io
import json
import math
import mmap
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from typing import IO, Any

import h5py
import numpy as np
from h5py import h5, h5d, h5g, h5l, h5o, h5t, h5z

Json = Any
Answer = tuple[Json, bytes]

_START_SECONDS = max(time.process_time(), 0.1)
_STARTS_PER_STEP = 2  # An honest step takes a thousandth of that.
_BYTES_PER_START = 256 * 1024  # The slowest filters and conversions are ten times as fast.
_ITEM_BYTES = 256  # What one link or chunk counts as, in a step that handles them all.
_SPARE_MEMORY = 16 << 20
_BLOCK = 32 * 1024
_CACHED_BLOCKS = 1024
_LOOKAHEAD = 256
_BUILT_IN_FILTERS = {
    *(h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_SZIP),
    *(h5z.FILTER_NBIT, h5z.FILTER_SCALEOFFSET, h5z.FILTER_LZF),
}
_SIMPLE_PIPELINES = {(), (h5z.FILTER_DEFLATE,), (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE)}

_reached: set[int] = set()


class RefusedError(Exception):
    """Its arguments are the kind and the message of an E frame."""


class Channel:
    """Frames over a pair of pipes: a uint64 size, and that many bytes."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    def send(self, frame: bytes) -> None:
        self._outgoing.writelines([len(frame).to_bytes(8, "little"), frame])
        self._outgoing.flush()

    def receive(self) -> bytes:
        return self._read(int.from_bytes(self._read(8), "little"))

    def _read(self, size: int) -> bytes:
        content = self._incoming.read(size)
        if len(content) < size:
            raise EOFError
        return content


def set_clock(seconds: float) -> float:
    """Ends this process after that much CPU time, or never for 0. Returns what had been left."""
    return 0.0 if sys.platform == "win32" else signal.setitimer(signal.ITIMER_PROF, seconds)[0]


def allow(size: int = 0) -> None:
    """Makes sure of the memory and the time for one step that handles `size` bytes."""
    try:  # If libhdf5 itself ran out, it might crash or report damage.
        mmap.mmap(-1, _SPARE_MEMORY + 4 * size, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError from None
    _reached.clear()
    set_clock(_START_SECONDS * (_STARTS_PER_STEP + size / _BYTES_PER_START))


def note_progress(blocks: range) -> None:
    """A step earns time to parse each block of the file that it reaches for the first time."""
    if fresh := len(set(blocks) - _reached):
        _reached.update(blocks)
        set_clock(set_clock(0) + _START_SECONDS * fresh * _BLOCK / _BYTES_PER_START)


def limit_memory(extra: int) -> None:
    """Allows that much more than the process had at its start. Also forbids a core dump."""
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: _first_data_size() + extra}
        for kind, value in limits.items():
            with contextlib.suppress(ValueError, OSError, OverflowError):
                resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


@functools.cache
def _first_data_size() -> int:
    with contextlib.suppress(OSError), open("/proc/self/statm") as pages:
        return int(pages.read().split()[5]) * os.sysconf("SC_PAGE_SIZE")
    return 1 << 30


class ParentFile(io.RawIOBase):
    """The file, as the parent serves it."""

    def __init__(self, parent: Channel, size: int) -> None:
        self.size = size
        self._parent = parent
        self._position = 0
        self._blocks: dict[int, memoryview] = {}

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, self._position + len(buffer)
        if stop > self.size:
            raise RefusedError("damaged", "it is cut short, or points beyond its end")
        numbers = range(start // _BLOCK, -(-stop // _BLOCK))
        note_progress(numbers)
        if len(numbers) == 1 and numbers[0] in self._blocks:
            memoryview(buffer)[:] = self._blocks[numbers[0]][start % _BLOCK :][: stop - start]
        elif len(numbers) > _LOOKAHEAD:
            memoryview(buffer)[:] = self._ask([(start, stop - start)])[0]
        else:
            self.fetch(numbers)
            content = b"".join([self._blocks[number] for number in numbers])
            memoryview(buffer)[:] = content[start % _BLOCK :][: stop - start]
        self._position = stop
        return stop - start

    def fetch(self, numbers: Iterable[int]) -> None:
        """Brings those blocks into the cache, in one round trip."""
        wanted = {number for number in numbers if number * _BLOCK < self.size}
        if wanted <= self._blocks.keys():
            return
        for old in [n for n in list(self._blocks)[:-_CACHED_BLOCKS] if n not in wanted]:
            del self._blocks[old]
        missing = sorted(wanted - self._blocks.keys())
        spans = [(n * _BLOCK, min(_BLOCK, self.size - n * _BLOCK)) for n in missing]
        self._blocks.update(zip(missing, self._ask(spans), strict=True))

    def _ask(self, spans: list[tuple[int, int]]) -> list[memoryview]:
        self._parent.send(b"R" + json.dumps(spans).encode())
        return [memoryview(self._parent.receive()) for _ in spans]


class Session:
    """One open file. Its public methods are the requests."""

    def __init__(self, source: ParentFile) -> None:
        self._source = source
        self.file = h5py.File(source, "r")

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
                    datasets[address] = self._describe(item, path)
            if not level:
                allow(_ITEM_BYTES * len(seen))
                metadata = self.file.attrs.get("fsio.metadata")
                answer = start, [*groups.items()], [*datasets.items()], str(metadata or "{}")
                return answer, b""
        raise RefusedError("max_depth", "the nesting of groups")

    def _opened(self, found: list[tuple[int, str, str, Any]]) -> Iterator[tuple[int, str, Any]]:
        """Fetching many headers at once saves a round trip for each."""
        found.sort(key=lambda item: item[0])
        base = self.file.userblock_size
        for first in range(0, len(found), _LOOKAHEAD):
            batch = found[first : first + _LOOKAHEAD]
            allow(_ITEM_BYTES * len(batch))
            self._source.fetch(
                (base + item[0] + far) // _BLOCK for item in batch for far in (0, 2048)
            )
            for address, path, name, group in batch:
                allow()
                yield address, path + name, h5o.open(group, _raw(name))

    def _describe(self, dataset: Any, path: str) -> Json:
        properties = dataset.get_create_plist()
        layout = properties.get_layout()
        if layout == h5d.VIRTUAL or properties.get_external_count():
            what = "is a virtual dataset" if layout == h5d.VIRTUAL else "has external storage"
            raise RefusedError("forbidden", f"{path!r} {what}, which would read other files")
        dtype, is_plain = _element_type(dataset.get_type().encode())
        if dtype in ("'|V1'", "'|V2'", "sequences"):
            dtype = _labelled(dataset, dtype)
        shape = dataset.shape
        facts = {"path": path, "dtype": dtype, "shape": (0,) if shape is None else shape}
        if layout == h5d.CHUNKED:
            return facts | self._describe_chunks(dataset, properties, path, is_plain)
        if is_plain and layout == h5d.CONTIGUOUS and (size := dataset.get_storage_size()):
            return facts | {"offset": dataset.get_offset(), "size": size}
        return facts

    def _describe_chunks(self, dataset: Any, properties: Any, path: str, is_plain: bool) -> Json:
        filters = [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]
        if unknown := set(filters) - _BUILT_IN_FILTERS:
            message = f"{path!r} needs the plugin filter {min(unknown)}, which is foreign code"
            raise RefusedError("forbidden", f"{message}; save it with gzip")
        facts = {"chunk_shape": properties.get_chunk(), "filters": filters}
        if not is_plain or tuple(filters) not in _SIMPLE_PIPELINES or self.file.userblock_size:
            return facts
        count = math.prod(-(-n // k) for n, k in zip(dataset.shape, properties.get_chunk()))  # noqa: B905
        if 4 * count > self._source.size:  # Most are missing, and each would be searched for.
            return facts
        chunks: dict[tuple[int, ...], Any] = {}

        def add(chunk: Any) -> None:
            if chunk.chunk_offset in chunks:
                raise RefusedError("damaged", f"a chunk of {path!r} is listed twice")
            chunks[chunk.chunk_offset] = chunk
            if not len(chunks) % _LOOKAHEAD:
                allow(count)

        allow(count)
        dataset.chunk_iter(add)
        allow(_ITEM_BYTES * len(chunks))
        if any(chunk.filter_mask for chunk in chunks.values()):
            return facts
        return facts | {"chunks": [(at, c.byte_offset, c.size) for at, c in chunks.items()]}

    def values(self, path: str, box: list[list[int]]) -> Answer:
        """Reads part of a dataset."""
        dataset = h5py.Dataset(h5o.open(self.file.id, _raw(path)))
        array = dataset[(*(slice(*span) for span in box), ...)]
        if array.dtype.kind in "OS":
            return _texts(array), b""
        return None, array.tobytes()

    def attributes(self, paths: list[str]) -> Answer:
        """Reads the attributes of those groups and datasets."""
        found = {}
        for path in paths:
            allow()
            holder = self.file[_raw(path or "/")]
            found[path] = [_attribute(holder.attrs, name, path) for name in holder.attrs]
        return found, b""


def _raw(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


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
    for raw, (kind, address) in sorted(listed.items()):
        name = raw.decode(errors="surrogateescape")
        if kind not in (h5l.TYPE_HARD, h5l.TYPE_SOFT):
            message = f"{path + name!r} is an external link, which would read another file"
            raise RefusedError("forbidden", message)
        is_soft = kind == h5l.TYPE_SOFT
        links[name] = (
            group.links.get_val(raw).decode(errors="surrogateescape") if is_soft else address
        )
    return links


@functools.lru_cache(256)
def _element_type(encoded: bytes) -> tuple[str, bool]:
    """Returns a literal for the dtype or a word for it, and whether its bytes are numpy's."""
    stored = h5t.decode(encoded)
    try:
        dtype = stored.dtype
    except (TypeError, ValueError):
        return "unsupported", False
    if h5py.check_string_dtype(dtype):
        return f"strings {dtype.itemsize}", False
    if h5py.check_vlen_dtype(dtype) == np.uint8:
        return "sequences", False
    if dtype.hasobject or dtype.subdtype:
        return "unsupported", False
    is_plain = stored.get_class() == h5t.OPAQUE or stored == h5t.py_create(dtype, logical=True)
    return _literal(dtype), is_plain


def _literal(dtype: Any) -> str:
    return repr(dtype.descr if dtype.names else dtype.str)


def _labelled(dataset: Any, dtype: str) -> str:
    """Keras and fsio name a type that HDF5 lacks in the attribute `dtype`."""
    label = h5py.Dataset(dataset).attrs.get("dtype")
    if dtype == "sequences":
        return "strings 8" if isinstance(label, str) and label == "string" else "unsupported"
    return f"{dtype} {label}" if isinstance(label, str) else dtype


def _texts(array: Any) -> list[str]:
    """Returns strings with a character for each byte."""
    items = array.reshape(-1).tolist()
    return [(_raw(s) if isinstance(s, str) else bytes(s)).decode("latin-1") for s in items]


def _attribute(attributes: Any, name: str, path: str) -> Json:
    allow()
    stored = attributes.get_id(name)
    text = h5py.check_string_dtype(stored.dtype)
    if stored.dtype.hasobject and not text:
        raise RefusedError("unsupported", f"the attribute {name!r} of {path!r} cannot be copied")
    if stored.shape is None:
        return name, _literal(np.dtype("S1") if text else stored.dtype), None, ""
    if stored.dtype.hasobject:
        return name, text.encoding, stored.shape, _texts(np.array(attributes[name], object))
    array = np.asarray(attributes[name])
    return name, _literal(array.dtype), array.shape, base64.b64encode(array.tobytes()).decode()


class Server:
    """Answers requests until the parent goes. The last file stays open, as more may be asked."""

    def __init__(self, parent: Channel) -> None:
        self._parent = parent
        self._sessions: dict[str, Session] = {}

    def run(self) -> None:
        self._parent.send(b"ready")
        while True:
            self._reply(json.loads(self._parent.receive()))
            gc.collect()  # Between requests, where a pause cannot be taken for a loop.

    def _reply(self, request: Json) -> None:
        limit_memory(request["memory"])
        try:
            answer, data = getattr(self._session(request), request["ask"])(*request["arguments"])
            set_clock(0)
            frames = [b"A" + json.dumps(answer).encode(), data]
        except Exception as error:  # h5py reports damage as nearly every built-in exception.
            set_clock(0)
            self._sessions.clear()
            frames = [b"E" + json.dumps(_failure(error)).encode()]
        for frame in frames:
            self._parent.send(frame)

    def _session(self, request: Json) -> Session:
        if request["token"] not in self._sessions:
            self._sessions.clear()
            allow()
            self._sessions[request["token"]] = Session(ParentFile(self._parent, request["size"]))
        allow(request["work"])
        return self._sessions[request["token"]]


def _failure(error: Exception) -> tuple[str, ...]:
    if isinstance(error, RefusedError):
        return error.args
    if isinstance(error, MemoryError) or "memory allocation failed" in str(error):
        return "free_bytes", "the memory that libhdf5 asks for"
    return "damaged", str(error)[:300]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
    gc.disable()
    gc.freeze()
    with contextlib.suppress(EOFError, OSError):
        Server(Channel(sys.stdin.buffer, sys.stdout.buffer)).run()
    os._exit(0)  # libhdf5's own clean-up would call back into an interpreter that has gone.
