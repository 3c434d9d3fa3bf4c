"""`warm_start`."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from fsio.checkpoint.access import renaming
from fsio.checkpoint.access.matching import mismatch
from fsio.checkpoint.access.reader import Reader, with_reader
from fsio.checkpoint.access.renaming import Rename
from fsio.checkpoint.access.restoring import Restoration
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import Shape
from fsio.checkpoint.schema.names import Filter, Select, listed
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.trees import frameworks, leaves
from fsio.checkpoint.trees.states import wrappers
from fsio.checkpoint.trees.states.patches import Patch
from fsio.checkpoint.trees.states.stored import AsStored, Cast
from fsio.checkpoint.trees.templates import Template
from fsio.errors import InvalidArgumentError, printable
from fsio.progress import Progress
from fsio.uris import UriLike

_MOST_SHOWN = 10


@dataclass(repr=False)
class WarmStart:
    """What `warm_start` did. The checkpoint's names are as `rename` left them."""

    tree: Any = None
    """`into`, as `load` would return it."""
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """The leaves of `into` that the checkpoint lacks, or `select` left out."""
    unexpected: list[str] = field(default_factory=list)
    """The selected tensors that `into` has no place for."""
    reshaped: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    """The leaves that were left for their shapes: the stored one, then their own."""
    retyped: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Likewise for their types, where those are not both floating-point."""

    def __repr__(self) -> str:
        total = len(self.loaded) + len(self.missing) + len(self.reshaped) + len(self.retyped)
        lines = [f"loaded {len(self.loaded):,} of {total:,}"]
        for title, entries in {
            "missing": self.missing,
            "unexpected": self.unexpected,
            "reshaped": [f"{n}: stored {a}, not {b}" for n, (a, b) in self.reshaped.items()],
            "retyped": [f"{n}: stored {a}, not {b}" for n, (a, b) in self.retyped.items()],
        }.items():
            lines += [f"{title} ({len(entries):,}):"] * bool(entries)
            lines += [f"  {printable(entry)}" for entry in entries[:_MOST_SHOWN]]
            lines += [f"  and {len(entries) - _MOST_SHOWN:,} more"] * (len(entries) > _MOST_SHOWN)
        return "\n".join(lines)


def warm_start(
    uri: UriLike,
    into: object,
    rename: Rename | None = None,
    select: Select | None = None,
    *,
    policy: Policy | None = None,
    progress: Progress | None = None,
) -> WarmStart:
    """Fills the leaves of `into` that a stored tensor fits, and reports the rest.

    Floats are cast to the leaf's own type as they are read. Filling nothing is an error.

    Args:
        uri: Any checkpoint that `load` takes.
        into: A model, or any tree that `load` takes as `into`.
        rename: Regular expressions with their replacements, applied in order as by `re.sub`.
        select: Names or glob patterns of the tensors to use, before renaming.
        policy: The limits and rules that the file must keep to.
        progress: Called with the bytes read so far and the bytes in all.
    """
    chosen, renames = Filter(select), renaming.listed(rename or ())

    def fill(reader: Reader) -> WarmStart:
        reader.tabulate_literals()
        kinds, template, report = reader.descriptions(), Template(into), WarmStart()
        is_chosen = chosen.among(kinds, reader.uri)
        old_names = [n for n in kinds if is_chosen(n) and n not in reader.table.internal]
        new_names = renaming.new_names(old_names, renames)
        own = template.leaves
        moved = _rewrapped(list(new_names.values()), list(own))
        sources = {moved.get(new, new): old for old, new in new_names.items()}
        report.unexpected = [new for new in new_names.values() if moved.get(new, new) not in own]
        patch, wanted = Patch(own, template.owners), {}
        for name in filter(sources.__contains__, own):
            old = sources[name]
            leaf = _fitted(reader, old, kinds[old], patch.target(name), name, report)
            if leaf is not None:
                wanted[old] = leaf
        filled = {name: own[name] for name in own if sources.get(name) in wanted}
        tied = frameworks.twins({n: own[n] for n in own if n not in sources}, filled)
        report.loaded = [name for name in own if name in filled or name in tied]
        report.missing = [name for name in own if name not in sources and name not in tied]
        if not wanted:
            raise InvalidArgumentError(
                f"nothing fits `into`; use rename= if the names differ. It has "
                f"{listed(list(own)[:3])}, and the checkpoint {listed(list(sources)[:3])}\n{report}"
            )
        restoration = Restoration(reader, wanted, {old: kinds[old] for old in wanted}, True)
        restoration.check()
        restoration.read(reader.transfer(progress=progress))
        found = restoration.values()
        values = {name: found[sources[tied.get(name, name)]] for name in report.loaded}
        with patch.applying(values) as handed:
            report.tree = template.rebuild(handed, in_place=True)
        return report

    return with_reader(uri, policy, fill)


def _rewrapped(stored: list[str], own: list[str]) -> dict[str, str]:
    """Does `wrappers.rewrapped` for each state dict in a tree."""
    sides: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((stored, own)):
        for name in names:
            at = name.rfind("/") + 1
            sides[name[:at]][side].append(name[at:])
    return {
        folder + old: folder + new
        for folder, keys in sides.items()
        for old, new in wrappers.rewrapped(*keys).items()
    }


def _fitted(reader: Reader, old: str, kind: Any, leaf: Any, name: str, report: WarmStart) -> object:
    """Returns what to restore for a leaf, or else notes why the stored tensor does not fit."""
    stored = reader.table.tensors[old]
    if frameworks.owner(type(leaf)) == "torch" and type(leaf).__name__.startswith("Uninitialized"):
        return AsStored("torch")
    own = frameworks.adapt_if_possible(leaf) or leaf
    if own is leaf and frameworks.owner(type(leaf)):
        return leaf  # Restoring it says why it cannot be filled.
    if (shape := tuple(getattr(own, "shape", ()))) != stored.shape:
        report.reshaped[name] = stored.shape, shape
        return None
    if mismatch(own, stored, kind, fills=True) is None:
        return leaf
    dtype = dtypes.from_numpy(own.dtype) if own is not leaf else None
    if kind == leaves.ARRAY and dtype and dtype.family == stored.dtype.family == "floating-point":
        return Cast(own, is_checked=True)
    report.retyped[name] = stored.dtype.name, dtype.name if dtype else type(leaf).__name__
    return None
