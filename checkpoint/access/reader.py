"""An open checkpoint: its validated table, and reads from it."""

import contextlib
import dataclasses
import errno
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any, Self, TypeVar

from fsio import uris
from fsio.checkpoint.formats.common.impostors import refuse_stand_in
from fsio.checkpoint.formats.locate import locate
from fsio.checkpoint.schema import boxes, gc_pause
from fsio.checkpoint.schema.audit import Audit, RuleBook
from fsio.checkpoint.schema.budget import Budget, footprint
from fsio.checkpoint.schema.columns import PLAIN, Ints, Tensors
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.grid import Grid
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import no_such_tensor
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.schema.table import (
    Blockwise,
    Encoded,
    Range,
    Stored,
    Table,
    TensorInfo,
    View,
    pieces_of,
)
from fsio.checkpoint.schema.validation import validate
from fsio.checkpoint.transfer import batches, stream
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.ranges import DamagedTensorError
from fsio.checkpoint.transfer.read import empty
from fsio.checkpoint.transfer.sinks import SinkTransfer
from fsio.checkpoint.transfer.sources import Source
from fsio.checkpoint.trees import frameworks, leaves, literals, structures
from fsio.checkpoint.trees.frameworks.shards import Shard
from fsio.errors import AbortedError, DataLossError, Error, InvalidArgumentError, NotFoundError
from fsio.progress import Progress
from fsio.uris import UriLike

T = TypeVar("T")

_MAX_RESTARTS = 50


class ReplacedError(AbortedError):
    """The checkpoint was overwritten or removed after it was opened."""


class Reader:
    """One version of a checkpoint. Safe across threads; use it as a context manager."""

    asked: str
    """The caller's path."""
    uri: str
    """The prefix or file that it led to."""
    format: str
    table: Table
    stored: Tensors
    """The table's tensors, in columns."""
    files: dict[str, int]
    """The size of each of its files."""
    problems: dict[str, Error]
    """The tensors that failed validation. Empty unless `lenient` was asked for."""

    def __init__(
        self, uri: str, policy: Policy, *, will_read: bool = False, lenient: bool = False
    ) -> None:
        self.asked = self.uri = uri
        self.policy = policy
        self._files = FileSet(will_read)
        try:
            with self.explaining():
                self._open(lenient)
        except BaseException:
            self.close()
            raise

    def _open(self, lenient: bool) -> None:
        self.location = locate(self.uri, self._files)
        format, self.uri = self.location
        self.table = format.read_table(self.uri, self._files, self.policy)
        self.format = self.table.format or format.name
        self.files = self._files.sizes(self.table.files)
        self.problems = validate(self.table, self.files, self.policy)
        self.stored = Tensors.of(self.table.tensors)
        for file in {error.uri or "" for error in self.problems.values()} & self.files.keys():
            refuse_stand_in(file, self._files)
        if self.problems and (not lenient or self._files.replaced()):
            name, error = next(iter(self.problems.items()))
            others = f" (and {len(self.problems) - 1:,} more)" if len(self.problems) > 1 else ""
            raise type(error)(f"tensor {name!r}{others}: {error.message}", error.uri)
        if self.policy.rules:
            self.tabulate_literals()

    def tabulate_literals(self) -> None:
        """Makes a tensor of each Python value in another tool's tree. Call it before all else."""
        if self.table.has_literals:
            with self.explaining(), gc_pause.paused():
                self.table = literals.tabulated(self.table, sum(self.files.values()), self.policy)
                self.problems = validate(self.table, self.files, self.policy)
            self.stored = Tensors.of(self.table.tensors)

    @property
    def foreign(self) -> list[str]:
        """The classes and functions that its pickles name, and that fsio does not know."""
        return list(self.table.foreign)

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        """The type and size of each tensor, by name."""
        kinds = self.stored.columns.kinds
        info = cache(lambda kind, nbytes: TensorInfo(*kinds[kind][:2], nbytes))
        facts = (self.stored.column(field).tolist() for field in ("kind", "nbytes"))
        found = dict(zip(self.stored.names, map(info, *facts), strict=True))
        for name in self.stored.where(self.stored.column("form") != PLAIN):
            stored = self.stored[name]
            holder = stored.storage if isinstance(stored, View) else stored
            if isinstance(holder, Grid | Encoded):
                found[name] = dataclasses.replace(found[name], blocks=holder.blocks)
            elif isinstance(stored, Range) and isinstance(stored.decode, Blockwise):
                found[name] = dataclasses.replace(found[name], blocks=stored.decode.blocks)
        return found

    @property
    def metadata(self) -> dict[str, Any]:
        """What `save` was given, or an empty dict."""
        return self.table.manifest.metadata

    def read(self, name: str, index: boxes.Index = ...) -> Array:
        """Returns a tensor, or basic slices of it, fetching only the checksum units they need."""
        stored = self.table.tensors.get(name)
        if stored is None:
            raise no_such_tensor(name, self.table.tensors, self.uri)
        with self.explaining():
            transfer = self.transfer()
            if index is ...:
                transfer.load([stored])
                array = transfer.run()[stored]
                self.enforce({name: array})
                return array
            box, rest = boxes.from_index(index, stored.shape)
            out = empty(stored, boxes.shape_of(box))
            transfer.fill(stored, out, box)
            transfer.run()
            self.enforce({name: out}, whole=False)
            return out[rest]

    def fill(self, blocks: Iterable[tuple[str, Shard]]) -> None:
        """Reads blocks of the named tensors, all at once, into arrays that do not overlap."""
        with self.explaining():
            transfer, asked = self.transfer(), []
            for name, shard in blocks:
                stored, leaf = self.table.tensors.get(name), frameworks.adapt(shard)
                if stored is None:
                    raise no_such_tensor(name, self.table.tensors, self.uri)
                if leaf is None or not leaf.boxes:
                    raise InvalidArgumentError(f"give the block of {name!r} as a Shard")
                if (leaf.dtype, leaf.shape) != (stored.dtype.numpy, stored.shape):
                    message = f"{name!r} is stored as {stored.dtype} {stored.shape}"
                    raise InvalidArgumentError(f"{message}, not {leaf.dtype} {leaf.shape}")
                if (out := leaf.memory()) is None:
                    out = empty(stored, tuple(shard.array.shape))
                transfer.fill(stored, out, leaf.boxes[0])
                asked.append((name, leaf, out))
            transfer.run()
            for name, leaf, out in asked:
                self.enforce({name: out}, whole=False)
                leaf.fill([out])

    @cached_property
    def rule_book(self) -> RuleBook:
        """Which of the policy's rules apply to which tensors."""
        rules = self.policy.rules
        return RuleBook(rules, self.table.tensors, self.descriptions() if rules else {})

    def enforce(self, arrays: Mapping[str, Array], whole: bool = True) -> None:
        """Raises `RuleError` if the tensors that were read, or parts of them, break a rule."""
        if self.policy.rules:
            audit = Audit(self.rule_book)
            tied: dict[int, list[str]] = {}
            for name in arrays.keys() & self.rule_book.conditions.keys():
                tied.setdefault(id(arrays[name]), []).append(name)
            for names in tied.values():
                audit.examine(names, arrays[names[0]].reshape(-1))
            audit.enforce(arrays, self.uri, positions=whole)

    def transfer(self, mmap: bool = False, progress: Progress | None = None) -> SinkTransfer:
        """Starts a set of reads. Run it inside `explaining`."""
        self._verify_table()
        return SinkTransfer(self._files, mmap, progress)

    def sources(self, names: Iterable[str]) -> dict[str, Source]:
        """Returns tensors for streaming, best read in this order and inside `explaining`."""
        self._verify_table()
        tensors = self.stored.only(list(names))
        chosen = dict(zip(tensors, tensors.rows, strict=True))
        by_stored = stream.sources(self._files, chosen.values())
        return {name: by_stored[stored] for name, stored in chosen.items()}

    def sift(self, numbers: Ints, passes: batches.Test, progress: Progress | None) -> Ints:
        """Returns those of some small, plain rows that may be damaged or may fail a test."""
        self._verify_table()
        return batches.sift(self._files, self.stored.columns, numbers, passes, progress)

    def _verify_table(self) -> None:
        if verify := self.table.verify:
            verify()
            self.table.verify = None

    def descriptions(self) -> dict[str, Structure]:
        """Returns what kind of leaf each tensor is, having checked the tree against the table."""
        structure = self.table.manifest.structure
        if structure is None:
            return dict.fromkeys(self.table.tensors, leaves.ARRAY)
        self.special_leaves()
        return dict(structures.descriptions(structure, self.policy))

    def special_leaves(self) -> dict[str, Structure]:
        """Does `descriptions` for the leaves that are more than plain arrays."""
        found: dict[str, Structure] = {}

        def note(name: str, description: Structure, _: object) -> None:
            found[name] = description
            if name not in self.problems:
                self._charge(name, description)

        self.build_tree(dict.fromkeys(self.stored.names), note, pruning=False)
        return found

    @cached_property
    def budget(self) -> Budget:
        """The account of memory, for whatever is made beside the tensors."""
        return Budget(self.table, self.problems, self.files, self.policy)

    def _charge(self, name: str, description: Structure) -> None:
        stored = self.table.tensors[name]
        if nbytes := leaves.decoded_size(description, stored):
            self.budget.charge((stored, leaves.form(description)), nbytes, f"the leaf {name!r}")

    def check_untying(self, copies: Mapping[str, Structure], chosen_by_caller: bool = True) -> None:
        """Raises unless there is room for a copy of each of these described tensors."""
        if copies:
            tensors = [(self.table.tensors[name], kind) for name, kind in copies.items()]
            nbytes = sum(footprint(t) + leaves.decoded_size(kind, t) for t, kind in tensors)
            self.budget.check(nbytes, "copies of its tied tensors", chosen_by_caller)

    def build_tree(
        self, values: dict[str, Any], decode: structures.Decode, pruning: bool
    ) -> object:
        """Moves `values` into the stored tree, if any. When `pruning`, they may lack tensors."""
        structure, tensors = self.table.manifest.structure, self.table.tensors
        if structure is None:
            return values
        unused = dict.fromkeys(tensors, structures.LEFT_OUT) | values if pruning else values
        try:
            tree = structures.unflatten(structure, unused.pop, decode, self.policy, pruning)
        except KeyError as absent:
            raise DataLossError(f"the stored tree needs {absent}, which is absent") from None
        if unused:
            raise DataLossError(f"the tensor {min(unused)!r} has no place in the stored tree")
        return {} if tree is structures.LEFT_OUT else tree

    def decoder(self) -> structures.Decode:
        """Returns a function from tensors to the leaves that they stand for, which keeps ties."""
        known: dict[tuple[int, leaves.Form], tuple[object, Array]] = {}

        def decode(name: str, description: Structure, array: Array) -> object:
            key = id(array), leaves.form(description)
            if key not in known:
                self._charge(name, description)
                try:
                    known[key] = leaves.decode(description, array), array
                except Error as error:
                    raise type(error)(f"leaf {name!r}: {error.message}") from None
            return known[key][0]

        return decode

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Makes errors name the tensor and the file, and tells an overwrite from damage."""
        try:
            yield
        except Error as error:
            error.uri = error.uri or self.uri
            if isinstance(error, DataLossError | NotFoundError | AbortedError):
                self._files.catch_up()
                self.check_current()
            if isinstance(error, AbortedError) and error.errno == errno.ESTALE:
                raise ReplacedError(error.message, error.uri) from None  # A cached stat hides it.
            if isinstance(error, DataLossError):
                refuse_stand_in(error.uri, self._files)
            if isinstance(error, DamagedTensorError) and (name := self._name(error.stored)):
                message = f"tensor {name!r} is damaged: {error.message}; use another copy"
                raise DataLossError(message, error.uri) from None
            raise

    def check_current(self) -> None:
        """Raises `AbortedError` if the checkpoint is no longer the one that was opened."""
        if self._files.replaced():
            message = "this checkpoint was replaced or removed while open; open it again"
            raise ReplacedError(message, self.uri)

    def _name(self, piece: Stored) -> str | None:
        names = (name for name, stored in self.table.tensors.items() if piece in pieces_of(stored))
        return next(names, None)

    def close(self) -> None:
        """Closes the files. Arrays that were read stay valid."""
        self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def with_reader(
    uri: UriLike, policy: Policy | None, job: Callable[[Reader], T], lenient: bool = False
) -> T:
    """Runs `job` on one version of a checkpoint, starting again if that is overwritten."""

    def attempt() -> T:
        reader = Reader(uris.expanded(uri), policy or DEFAULT, will_read=True, lenient=lenient)
        with reader, reader.explaining():
            return job(reader)

    return restarting(attempt)


def restarting(attempt: Callable[[], T]) -> T:
    """Calls `attempt` until no writer gets in its way, within reason."""
    for _ in range(_MAX_RESTARTS):
        with contextlib.suppress(ReplacedError):
            return attempt()
    return attempt()


def tied_groups(reader: Reader, names: Iterable[str]) -> dict[str, list[str]]:
    """Groups the names that share one stored tensor, under the first of them."""
    groups: dict[object, list[str]] = {}
    for name in names:
        groups.setdefault(reader.table.tensors[name], []).append(name)
    return {group[0]: group for group in groups.values()}


def untied_sources(
    reader: Reader,
    names: list[str],
    sources: Callable[[Reader, list[str]], dict[str, Source]] = Reader.sources,
) -> dict[str, Source]:
    """Returns a source of its own for each name, so that passes over tied tensors never mix."""
    firsts = sources(reader, list(tied_groups(reader, names)))
    return {name: firsts.get(name) or sources(reader, [name])[name] for name in names}
