"""Items that went through torch's Zstandard extension. Each is unpacked whole, in memory."""

import functools
from collections.abc import Iterator

from fsio import store
from fsio.checkpoint.formats.torch.dcp.metadata import Item
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.damage import cut_short
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.table import Encoded, Range, Stored
from fsio.checkpoint.transfer import read, zstd
from fsio.checkpoint.transfer.files import FileSet

ZSTD = "stream.zstd/1"


class Unpacked(FileSet):
    """Shows what an item holds as a file with just that `item`."""

    def __init__(self, item: Item, files: FileSet, most: int) -> None:
        """Unpacking stops as soon as there are over `most` bytes."""
        super().__init__()
        self._content = bytearray()
        step = store.tuning(item.file).read_size
        for piece in zstd.frame(
            files.stream(item.file, item.offset, item.offset + item.size, step)
        ):
            self._content += piece
            if len(self._content) > most:
                break
        self.item = Item(item.file, 0, len(self._content), "")

    def size(self, uri: str) -> int:
        return self.item.size

    def readinto(self, uri: str, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) > self.item.size:
            raise cut_short(uri, self.item.size, offset + len(buffer))
        buffer[:] = memoryview(self._content)[offset : offset + len(buffer)]

    def load(self, stored: Stored) -> Array:
        """Returns a tensor that is stored in it, verified."""
        return read.load(self, [stored])[stored]

    def detached(self, stored: Range) -> Encoded:
        """Returns the same tensor, for a table whose files are the real ones."""
        load = functools.partial(self.load, stored)

        def scan() -> Iterator[Array]:
            yield load().reshape(-1)

        facts = stored.dtype, stored.shape, stored.size
        return Encoded(*facts, lambda box: boxes.view(load(), box), stored.checksummed, scan=scan)
