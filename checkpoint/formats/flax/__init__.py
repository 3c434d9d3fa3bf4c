"""Flax's msgpack files, under any name."""

from fsio.checkpoint.formats.common import msgpack, plain_trees
from fsio.checkpoint.formats.common.format import Format, Specimen, is_named_as_weights, suffix_of
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet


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
        return not is_named_as_weights(uri)

    @gc_pause.paused()
    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        return plain_trees.table_of(msgpack.read_tree(uri, files, policy), [uri], policy)
