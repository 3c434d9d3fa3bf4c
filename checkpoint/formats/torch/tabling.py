"""The last step for every kind of file: from a pickle's value to the table."""

from collections.abc import Mapping

from fsio.checkpoint.formats.common.pickles import Interpreter
from fsio.checkpoint.formats.torch import names
from fsio.checkpoint.formats.torch.modules import Script
from fsio.checkpoint.formats.torch.placing import Placer
from fsio.checkpoint.formats.torch.tree import Walker
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.table import Encoded, Table


def table_of(
    value: object,
    interpreter: Interpreter,
    placer: Placer,
    scripts: Mapping[str, Script],
    checksummed: bool,
    stored_bytes: int,
) -> Table:
    """`checksummed` says whether the pickle is, and so the arrays inside it."""
    walker = Walker(placer.policy, scripts, stored_bytes)
    try:
        structure = walker.visit(value)
        if taken := walker.clashes():
            walker = Walker(placer.policy, scripts, stored_bytes, taken)
            structure = walker.visit(value)
    except RecursionError:
        raise placer.policy.exceeded("max_depth", "the nesting of its tree") from None
    for leaf in () if checksummed else walker.leaves.values():
        if isinstance(leaf, Encoded):
            leaf.checksummed = False
    return Table(
        placer.place(walker.leaves),
        [placer.uri],
        Manifest(structure, {}, walker.footprint),
        foreign=names.foreign(interpreter.names),
        has_literals=walker.has_literals,
    )
