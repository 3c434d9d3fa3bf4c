"""Flax's msgpack files, under any name."""

import re

from fsio import uris
from fsio.checkpoint.formats.common import msgpack, plain_trees
from fsio.checkpoint.formats.common.format import Format, Specimen, suffix_of
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet

_WEIGHTS_WORD = re.compile("model|weight|param|ckpt|checkpoint|state|step|epoch", re.IGNORECASE)


class Flax(Format):
    name = "flax"
    suffixes = (".msgpack",)
    usual_names = ("flax_model.msgpack", "diffusion_flax_model.msgpack")

    def resembles(self, specimen: Specimen) -> bool:
        """msgpack has no signature, so every format that has one is asked first."""
        if suffix_of(specimen.uri) in self.suffixes:
            return msgpack.could_start(specimen.start)
        return msgpack.looks_like_tree(specimen.start)

    def is_sample(self, uri: str) -> bool:
        return not _WEIGHTS_WORD.search(uris.split(uri)[1])

    @gc_pause.paused()
    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        return plain_trees.table_of(msgpack.read_tree(uri, files, policy), [uri], policy)
