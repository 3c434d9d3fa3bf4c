"""ONNX models, as the initializers of their main graph."""

import contextlib
import itertools
import re

from fsio.checkpoint.formats.common.destination import Destination
from fsio.checkpoint.formats.common.format import Format, Original, Specimen, suffix_of
from fsio.checkpoint.formats.common.members import Members
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError
from fsio.plugin import Entry

SUFFIX = ".onnx"
_FIRST_TAGS = tuple(bytes([tag]) for tag in b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72")
_USUAL_START = re.compile(rb"\x08[\3-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
_GRAPH_AND_OPSETS = {(7, 2), (8, 2)}
_MOST_FIELDS_TRIED = 12


class Onnx(Format):
    name = "onnx"
    suffixes = (SUFFIX,)

    def resembles(self, specimen: Specimen) -> bool:
        """It has no magic number. Under another name, it must start as no other proto does."""
        if suffix_of(specimen.uri) == SUFFIX:
            return specimen.start.startswith(_FIRST_TAGS)
        if _USUAL_START.match(specimen.start):
            from fsio.checkpoint.formats.common.window import Window
            from fsio.checkpoint.formats.onnx import wire

            fields = wire.fields(Window(specimen.uri, specimen.files), 0, specimen.size)
            with contextlib.suppress(DataLossError):
                first = itertools.islice(fields, _MOST_FIELDS_TRIED)
                return {field[:2] for field in first} >= _GRAPH_AND_OPSETS
        return False

    def members(self, uri: str, listing: list[Entry]) -> Members:
        from fsio.checkpoint.formats.onnx import external

        if (found := super().members(uri, listing)).head:
            external.add_to(found, found.head)
        return found

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.onnx import read

        return read.read_table(uri, files, policy)

    def copy(self, original: Original, destination: Destination) -> None:
        from fsio.checkpoint.formats.onnx import external

        external.copy(original, destination)

    def without_shared(self, members: Members) -> Members:
        from fsio.checkpoint.formats.onnx import external

        return external.without_shared(members, members.head) if members.head else members
