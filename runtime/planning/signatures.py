"""A model's named entry points."""

from collections.abc import Iterator, Mapping
from typing import Any

from fsio.checkpoint.schema import dtypes, tensor_proto, tf_types
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.names import listed
from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef, SignatureDef, TensorInfo
from fsio.errors import InvalidArgumentError
from fsio.runtime.core.graph import decode_tensor, endpoint
from fsio.runtime.core.ports import Port
from fsio.runtime.planning.executor import OpTime, Profiler
from fsio.runtime.planning.planner import Request
from fsio.runtime.planning.session import Session

_INTERNAL = "__saved_model_"


def signature_defs(meta_graph: MetaGraphDef) -> dict[str, SignatureDef]:
    """Returns the signatures that are meant for callers, in order of name."""
    stored = meta_graph.signature_def
    return {name: stored[name] for name in sorted(stored) if not name.startswith(_INTERNAL)}


def ports(infos: Mapping[str, TensorInfo]) -> dict[str, Port]:
    """Returns a signature's inputs or outputs. A sparse or ragged one has a port for each part."""
    return dict(port for name in sorted(infos) for port in _flatten(name, infos[name]))


def _flatten(name: str, info: TensorInfo) -> Iterator[tuple[str, Port]]:
    dtype = tf_types.from_code(info.dtype).numpy if info.dtype else None
    if info.HasField("coo_sparse"):
        parts, int64 = info.coo_sparse, dtypes.BY_NAME["int64"].numpy
        yield f"{name}/indices", Port(parts.indices_tensor_name, int64, (-1, -1))
        yield f"{name}/values", Port(parts.values_tensor_name, dtype, (-1,))
        yield f"{name}/dense_shape", Port(parts.dense_shape_tensor_name, int64, (-1,))
    elif info.HasField("composite_tensor"):
        for index, component in enumerate(info.composite_tensor.components):
            yield from _flatten(f"{name}/{index}", component)
    else:
        known = info.HasField("tensor_shape")
        shape = tensor_proto.decode_shape(info.tensor_shape) if known else None
        yield name, Port(info.name, dtype, shape)


class Signature:
    """A function of a model. Call it with keywords, or with one mapping from names to inputs."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def __init__(self, name: str, definition: SignatureDef, session: Session) -> None:
        self.name = name
        self.inputs = ports(definition.inputs)
        self.outputs = ports(definition.outputs)
        self._defaults = definition.defaults
        self._session = session
        feeds = tuple(endpoint(port.tensor) for port in self.inputs.values())
        self._request = Request(feeds, tuple(endpoint(p.tensor) for p in self.outputs.values()))

    def __call__(
        self, named: Mapping[str, Any] | None = None, /, **inputs: Any
    ) -> dict[str, Array]:
        """Returns the outputs by name."""
        outputs = self._session.call(self._request, list(self.check(named, **inputs).values()))
        return dict(zip(self.outputs, outputs, strict=True))

    def check(self, named: Mapping[str, Any] | None = None, /, **inputs: Any) -> dict[str, Array]:
        """Returns every input as an array of the right type and shape, or says what is wrong."""
        try:
            if named is not None:
                if not isinstance(named, Mapping):
                    names = listed(list(self.inputs))
                    raise InvalidArgumentError(f"pass inputs by name; they are {names}")
                inputs = {**named, **inputs}
            if inputs.keys() != self.inputs.keys():
                inputs = self._completed(inputs)
            return {name: port.accept(name, inputs[name]) for name, port in self.inputs.items()}
        except InvalidArgumentError as error:
            message = f"signature {self.name!r}: {error.message}"
            raise InvalidArgumentError(message, self._session.uri) from None

    def _completed(self, inputs: dict[str, Any]) -> dict[str, Any]:
        absent = [name for name in self.inputs if name not in inputs]
        problems = []
        if unknown := [str(name) for name in inputs if name not in self.inputs]:
            problems.append(f"no input is called {listed(unknown)}")
        if missing := [name for name in absent if name not in self._defaults]:
            problems.append(f"a value is missing for {listed(missing)}")
        if problems:
            takes = listed(list(self.inputs)) or "nothing"
            raise InvalidArgumentError(f"{', and '.join(problems)}; it takes {takes}")
        with self._session.running():
            return inputs | {name: decode_tensor(self._defaults[name]) for name in absent}

    def profile(
        self, named: Mapping[str, Any] | None = None, /, **inputs: Any
    ) -> tuple[dict[str, Array], list[OpTime]]:
        """Makes one call, and returns its outputs and the time that each type of op took."""
        profiler, arrays = Profiler(), list(self.check(named, **inputs).values())
        outputs = self._session.call(self._request, arrays, profiler)
        return dict(zip(self.outputs, outputs, strict=True)), profiler.times()

    def __repr__(self) -> str:
        return f"<Signature {self.name!r}: {list(self.inputs)} -> {list(self.outputs)}>"


class Signatures(dict[str, Signature]):
    """A model's signatures by name."""

    def __missing__(self, name: str) -> Signature:
        known = (
            f"it has {listed(list(self))}"
            if self
            else "it has none, so use model.functions or model.run"
        )
        raise NoSuchSignatureError(f"the model has no signature {name!r}; {known}")


class NoSuchSignatureError(InvalidArgumentError, KeyError):
    """The model has no signature of that name."""
