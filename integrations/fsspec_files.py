"""The open files of the fsspec filesystem."""

import io
from typing import Any

import fsio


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

    It is published when it is dropped, because fsspec's compressors do not close it.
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
        if self._autocommit and not self._file.closed:
            self._file.flush()

    def close(self) -> None:
        try:
            if self._autocommit:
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


class TextWriteFile(io.TextIOWrapper):
    """Text over a `WriteFile`, which a plain wrapper would publish after an exception."""

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if isinstance(self.buffer, WriteFile) and _is_failure(failure):
            self.buffer.discard()
        self.close()


def _is_failure(ending: BaseException | None) -> bool:
    return ending is not None and not (isinstance(ending, SystemExit) and not ending.code)
