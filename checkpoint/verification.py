"""`verify`: reads everything, and reports all that is wrong."""

from dataclasses import dataclass, field

from fsio import uris
from fsio.checkpoint.policy import Policy
from fsio.checkpoint.reader import Reader, with_reader
from fsio.checkpoint.scanning import scan
from fsio.checkpoint.transfer import Progress
from fsio.errors import DataLossError, printable
from fsio.uris import UriLike


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong: with a tensor, or with the whole checkpoint if that is None."""

    tensor: str | None
    kind: str
    message: str

    def __str__(self) -> str:
        return printable(self.message if self.tensor is None else f"{self.tensor}: {self.message}")


@dataclass(frozen=True)
class Report:
    """What `verify` found. It is true if nothing is wrong."""

    uri: str
    findings: list[Finding]
    tensors: int = 0
    nbytes: int = 0
    unchecked: list[str] = field(default_factory=list)
    """The tensors that have no checksum, so that damage to them cannot be seen."""

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok


def verify(
    uri: UriLike, policy: Policy | None = None, *, progress: Progress | None = None
) -> Report:
    """Checks a checkpoint's structure and every checksum, in bounded memory.

    Damage goes in the report. A checkpoint that is absent or cannot be reached raises.
    """
    try:
        return with_reader(uri, policy, lambda reader: _verify(reader, progress), lenient=True)
    except DataLossError as error:
        return Report(uris.text(uri), [Finding(None, "damage", str(error))])


def _verify(reader: Reader, progress: Progress | None) -> Report:
    reader.descriptions()
    sound = {n: t for n, t in reader.table.tensors.items() if n not in reader.problems}
    first_names = {stored: name for name, stored in reversed(sound.items())}
    sources = reader.sources(name for name, stored in sound.items() if first_names[stored] == name)
    damage = scan(reader.uri, sources, lambda name, a, b: sources[name].read(a, b), progress)
    if damage:
        reader.check_current()
    errors = reader.problems | {
        name: damage[first_names[stored]]
        for name, stored in sound.items()
        if first_names[stored] in damage
    }
    return Report(
        reader.uri,
        [Finding(name, "damage", str(error)) for name, error in errors.items()],
        len(reader.table.tensors),
        sum(stored.nbytes for stored in sound.values()),
        [name for name, stored in sound.items() if not stored.checksummed],
    )
