"""The open files of the fsspec filesystem."""

import io
import sys
import traceback
from typing import Any

import fsio

_WRAPPERS = ("fsspec.core", "pandas.io.common")


class ReadFile(io.BufferedReader):
    """fsio's reader, with what users of fsspec's files count on."""

    def __init__(self, fs: Any, path: str, raw: io.RawIOBase) -> None:
        self.fs, self.path, self.size = fs, path, raw.seek(0, io.SEEK_END)
        raw.seek(0)
        super().__init__(raw)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return self.fs.open, (self.path,), self.tell()

    def __setstate__(self, position: int) -> None:
        self.seek(position)


class WriteFile(io.BufferedIOBase):
    """fsio's writer, which can wait for a transaction.

    It is published when it is dropped, because a compressor from `OpenFile.open` does not close it.
    """

    def __init__(self, fs: Any, path: str, file: Any, autocommit: bool) -> None:
        self.fs, self.path, self.mode = fs, path, file.mode
        self._file = file
        self._autocommit = autocommit

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self.closed:
            raise fsio.InvalidArgumentError("I/O operation on closed file", self.path)
        return int(self._file.write(data))

    def tell(self) -> int:
        return int(self._file.tell())

    def flush(self) -> None:
        if self._autocommit and not (self._file.closed or _is_wrapper_failing()):
            self._file.flush()

    def close(self) -> None:
        try:
            if _is_wrapper_failing():
                self._file.discard()
            elif self._autocommit:
                self.commit()
        finally:
            super().close()

    def commit(self) -> None:
        self._file.close()

    def discard(self) -> None:
        self._file.discard()
        super().close()

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if _is_failure(failure):
            self.discard()
        self.close()


class CompressedFile(WriteFile):
    """A compressor over a `WriteFile`, which it publishes or discards as it closes."""

    def __init__(self, file: WriteFile, compressor: Any) -> None:
        super().__init__(file.fs, file.path, file, autocommit=True)
        self._compressor = compressor

    def write(self, data: Any) -> int:
        return int(self._compressor.write(data))

    def tell(self) -> int:
        return int(self._compressor.tell())

    def flush(self) -> None:
        """Does nothing, as half a compressed stream is of no use."""

    def commit(self) -> None:
        if not self._file.closed:
            with self._file:
                self._compressor.close()

    def discard(self) -> None:
        super().discard()
        self._file.write = len  # Drops the compressor's last bytes.
        self._compressor.close()


class TextWriteFile(io.TextIOWrapper):
    """Text over a `WriteFile`, which a plain wrapper would publish after an exception."""

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if isinstance(self.buffer, WriteFile) and _is_failure(failure):
            self.buffer.discard()
        self.close()


def _is_wrapper_failing() -> bool:
    """Whether the caller is the `__exit__` of a library's wrapper, which hides its exception."""
    for frame, _ in traceback.walk_stack(sys._getframe()) if sys.exception() else ():
        if frame.f_code.co_name == "__exit__" and frame.f_globals.get("__name__") in _WRAPPERS:
            given = frame.f_locals
            return _is_failure(given["args"][1] if given.get("args") else given.get("exc_value"))
    return False


def _is_failure(ending: BaseException | None) -> bool:
    return ending is not None and not (isinstance(ending, SystemExit) and not ending.code)
