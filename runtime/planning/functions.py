"""A model's functions, which take Python's own arguments, and choosing how to run one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.names import listed
from fsio.errors import InvalidArgumentError
from fsio.runtime.core.graph import endpoint
from fsio.runtime.core.operands import Operand, first_operand
from fsio.runtime.core.ports import Port, show_shape
from fsio.runtime.core.values import fits
from fsio.runtime.planning.executor import Executor, OpTime, Profiler
from fsio.runtime.planning.planner import Request
from fsio.runtime.planning.session import Session

_REST = "*"
_MOST_REASONS = 6


@dataclass(frozen=True)
class Parameters:
    """How a Python function takes its arguments."""

    positional: Sequence[str]
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Returns all the arguments by name, with any surplus of positional ones under `*`."""
        named = dict(zip(self.positional, arguments, strict=False))
        if twice := named.keys() & keywords.keys():
            raise InvalidArgumentError(f"it got {listed(sorted(twice))} twice")
        if len(arguments) > len(named):
            named[_REST] = tuple(arguments[len(named) :])
        named |= keywords
        return named | {name: value for name, value in self.defaults.items() if name not in named}


@dataclass(frozen=True, eq=False)
class Variant:
    """A function as it was traced for one kind of arguments: TensorFlow's concrete function.

    Arguments and results are nests of dicts, lists and tuples, with a `Port` for each tensor. Any
    other argument is the one value that this variant takes there.
    """

    parameters: Parameters
    arguments: Mapping[str, Any]
    results: Any
    link: Callable[[], Sequence[str]] = tuple
    """Adds the ports' nodes to the graph if they are not there, and returns any others to run."""

    @cached_property
    def leaves(self) -> dict[str, Any]:
        """The arguments by their paths, such as `inputs/mask` and `state/0`."""
        return dict(_flattened(self.arguments))

    @cached_property
    def inputs(self) -> dict[str, Port]:
        """Those of `leaves` that are tensors."""
        return {name: leaf for name, leaf in self.leaves.items() if isinstance(leaf, Port)}

    @cached_property
    def outputs(self) -> dict[str, Port]:
        """The results by their paths. Unless they are a dict, they are `output_0` and so on."""
        ports = {name: leaf for name, leaf in _flattened(self.results) if isinstance(leaf, Port)}
        if isinstance(self.results, Mapping):
            return ports
        return {f"output_{number}": port for number, port in enumerate(ports.values())}

    @cached_property
    def _plain_ports(self) -> list[Port] | None:
        """Its inputs, if it can be called with just those, each by position."""
        names = list(self.inputs)
        defaults, others = self.parameters.defaults, self.arguments.keys() - names
        is_plain = list(self.parameters.positional[: len(names)]) == names and (
            defaults.keys() - names == others
            and all(defaults[name] is self.arguments[name] for name in others)
        )
        return list(self.inputs.values()) if is_plain else None

    def takes_as_they_are(self, arguments: Sequence[Any]) -> bool:
        """Returns whether these are all its inputs, as arrays that need nothing done to them."""
        ports = self._plain_ports
        return (
            ports is not None and len(ports) == len(arguments) and all(map(_is, ports, arguments))
        )

    @cached_property
    def request(self) -> Request:
        """What to plan."""
        feeds = tuple(endpoint(port.tensor) for port in self.inputs.values())
        return Request(feeds, (*(endpoint(p.tensor) for p in self.outputs.values()), *self.link()))


def _is(port: Port, x: Any) -> bool:
    is_typed = type(x) is np.ndarray and not x.dtype.hasobject and x.dtype == port.dtype
    return is_typed and x.flags.c_contiguous and fits(x.shape, port.shape)


def _is_sequence(nest: Any) -> bool:
    return isinstance(nest, list | tuple) and not isinstance(nest, Port)


def _flattened(nest: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(nest, Mapping) or _is_sequence(nest):
        for key, item in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from _flattened(item, _inside(path, key))
    else:
        yield path, nest


def _inside(path: str, key: object) -> str:
    """A key's own slashes are escaped, or two leaves could have one path."""
    name = str(key).replace("\\", "\\\\").replace("/", "\\/")
    return f"{path}/{name}" if path and path != _REST else name


def _filled(nest: Any, values: Iterator[Any]) -> Any:
    if isinstance(nest, Port):
        return next(values)
    if isinstance(nest, Mapping):
        return {key: _filled(item, values) for key, item in nest.items()}
    if _is_sequence(nest):
        return getattr(nest, "_make", type(nest))(_filled(item, values) for item in nest)
    return nest


class _Leniency(IntEnum):
    NONE = 0
    TENSORFLOW = 1
    """Python's numbers and lists become tensors, and arrays change their width."""
    LOSSLESS = 2
    """Whatever a signature accepts. A list also serves for a tuple."""


def _match(wanted: Any, given: Any, path: str, leniency: _Leniency, fed: dict[str, Any]) -> None:
    """Adds the tensors in `given` to `fed`, or says how it differs from `wanted`."""
    if isinstance(wanted, Port):
        fed[wanted.tensor] = wanted.accept(path, given)
        if leniency < _Leniency.LOSSLESS and not _suits(wanted, given, leniency):
            raise InvalidArgumentError(f"{path!r} must have the type {wanted.dtype}")
    elif isinstance(wanted, Mapping):
        if not isinstance(given, Mapping) or given.keys() != wanted.keys():
            names = listed(list(wanted)) or "nothing"
            got = listed(list(map(str, given))) if isinstance(given, Mapping) else _shown(given)
            raise InvalidArgumentError(f"{path or 'it'} takes {names}, but got {got or 'nothing'}")
        for key, item in wanted.items():
            _match(item, given[key], _inside(path, key), leniency, fed)
    elif _is_sequence(wanted):
        kind = list if isinstance(wanted, list) else tuple
        kinds = list | tuple if leniency is _Leniency.LOSSLESS else kind
        if not isinstance(given, kinds) or len(given) != len(wanted):
            raise InvalidArgumentError(f"{path!r} must be a {kind.__name__} of {len(wanted)}")
        for index, item in enumerate(wanted):
            _match(item, given[index], _inside(path, index), leniency, fed)
    elif given is not wanted and (_is_tensor(given) or _is_tensor(wanted) or given != wanted):
        raise InvalidArgumentError(f"{path!r} must be {_shown(wanted)}, not {_shown(given)}")


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _suits(port: Port, value: Any, leniency: _Leniency) -> bool:
    """Returns whether a value that the port has accepted is near enough to its type."""
    if port.dtype is None or port.dtype.hasobject:
        return True
    if isinstance(value, list | tuple) and (operand := first_operand(value)) is not None:
        value = operand
    has_type = hasattr(value, "dtype")
    dtype = (value if isinstance(value, Operand) else np.asarray(value)).dtype
    if leniency is _Leniency.NONE:
        return has_type and dtype == port.dtype
    own, wanted = (
        kind.replace("u", "i").replace("V", "f") for kind in (dtype.kind, port.dtype.kind)
    )
    return own == wanted or (not has_type and "b" not in own + wanted)


def _shown(value: Any) -> str:
    if _is_tensor(value):
        return f"a tensor of shape {show_shape(tuple(-1 if s is None else s for s in value.shape))}"
    return (
        f"a {type(value).__name__}" if isinstance(value, list | tuple | dict) else repr(value)[:80]
    )


class SavedFunction:
    """A function of a model. Call it as the Python function was called before it was saved."""

    def __init__(self, name: str, variants: Sequence[Variant], session: Session) -> None:
        self.name = name
        self.variants = variants
        self._session = session

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Runs the first variant that suits the arguments, and returns its nest of results."""
        first = self.variants[0] if self.variants and not keywords else None
        if first and first.takes_as_they_are(arguments):  # The usual call needs no search.
            return _filled(first.results, iter(self._session.call(first.request, list(arguments))))
        variant, results = self._run(
            lambda v: (v.arguments, v.parameters.bind(arguments, keywords)), None
        )
        return _filled(variant.results, iter(results))

    def flat(self, leaves: Mapping[str, Any]) -> dict[str, Array]:
        """Makes a call with the names of a variant's `leaves`, and returns its `outputs`."""
        return self._flat(leaves, None)

    def profile(self, leaves: Mapping[str, Any]) -> tuple[dict[str, Array], list[OpTime]]:
        """Does `flat`, and also returns the time that each type of op took."""
        profiler = Profiler()
        return self._flat(leaves, profiler), profiler.times()

    def _flat(self, leaves: Mapping[str, Any], executor: Executor | None) -> dict[str, Array]:
        def paired(variant: Variant) -> tuple[Any, Any]:
            defaults = variant.parameters.defaults
            named = {path.partition("/")[0] for path in leaves}
            absent = _flattened({name: defaults[name] for name in defaults if name not in named})
            return variant.leaves, dict(absent) | dict(leaves)

        variant, results = self._run(paired, executor)
        return dict(zip(variant.outputs, results, strict=True))

    def _run(
        self, paired: Callable[[Variant], tuple[Any, Any]], executor: Executor | None
    ) -> tuple[Variant, list[Array]]:
        variant, fed = self._choose(paired)
        inputs = [fed[port.tensor] for port in variant.inputs.values()]
        return variant, self._session.call(variant.request, inputs, executor)

    def _choose(
        self, paired: Callable[[Variant], tuple[Any, Any]]
    ) -> tuple[Variant, dict[str, Any]]:
        """As TensorFlow does, converts the arguments only if no variant takes them as they are."""
        reasons: dict[str, None] = {}
        for leniency in _Leniency if len(self.variants) > 1 else [_Leniency.LOSSLESS]:
            reasons = {}
            for variant in self.variants:
                fed: dict[str, Any] = {}
                try:
                    _match(*paired(variant), "", leniency, fed)
                except InvalidArgumentError as error:
                    reasons[error.message] = None
                else:
                    return variant, fed
        why = (
            "; or ".join(list(reasons)[:_MOST_REASONS]) or "it was saved before it was ever called"
        )
        raise InvalidArgumentError(f"function {self.name!r}: {why}", self._session.uri)

    def __repr__(self) -> str:
        return f"<SavedFunction {self.name!r} with {len(self.variants)} variants>"


class Functions(Mapping[str, SavedFunction]):
    """A model's functions, by the attributes that lead to each, such as `encoder/embed`.

    Where several paths lead to one object, only the shortest is listed, but all of them work.
    """

    def __init__(
        self,
        names: Sequence[str],
        find: Callable[[str], Sequence[Variant] | None],
        session: Session,
    ) -> None:
        self._names = names
        self._find = find
        self._session = session
        self._found: dict[str, SavedFunction] = {}

    def __getitem__(self, name: str) -> SavedFunction:
        if name not in self._found:
            with self._session.running():
                variants = self._find(str(name))
            if variants is None:
                known = f"it has {listed(list(self))}" if self else "it has none"
                message = f"the model has no function {name!r}; {known}"
                raise NoSuchFunctionError(message, self._session.uri)
            self._found[name] = SavedFunction(name, variants, self._session)
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<Functions {list(self)}>"


class NoSuchFunctionError(InvalidArgumentError, KeyError):
    """The model has no function of that name."""
