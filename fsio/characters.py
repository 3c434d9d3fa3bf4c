"""Reads text in whole characters from a file whose sizes and positions count bytes."""

import codecs
import io


class CharacterReader:
    """Decodes from the file's position on. After a seek, a new one is needed."""

    def __init__(self, file: io.BufferedReader, encoding: str) -> None:
        self._file = file
        self._decoder = codecs.getincrementaldecoder(encoding)()
        mark = "".encode(encoding)
        self._has_plain_newlines = "\n".encode(encoding) == mark + b"\n"
        if mark and (position := file.tell()):  # The file's own mark tells the byte order.
            file.seek(0)
            self._decoder.decode(file.read(len(mark)))
            self._drop_partial_character()
            file.seek(position)

    def read(self, size: int) -> str:
        """Reads `size` bytes, and as many more as make a whole character."""
        return self._decode(self._file.read(size)) if size else ""

    def readline(self) -> str:
        """Reads up to and including a newline."""
        if self._has_plain_newlines:
            return self._decode(self._file.readline())
        characters = [self.read(1)]  # Here the byte 10 can be part of any character.
        while characters[-1] and "\n" not in characters[-1]:
            characters.append(self.read(1))
        return "".join(characters)

    def _decode(self, data: bytes) -> str:
        try:
            text = self._decoder.decode(data)
            while data and (not text or self._decoder.getstate()[0]):
                data = self._file.read(1)
                text += self._decoder.decode(data, final=not data)
        except UnicodeDecodeError:
            self._drop_partial_character()
            raise
        return text

    def _drop_partial_character(self) -> None:
        self._decoder.setstate((b"", self._decoder.getstate()[1]))
