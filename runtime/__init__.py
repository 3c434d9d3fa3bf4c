"""Running TensorFlow's graphs on numpy."""

from typing import TYPE_CHECKING

from fsio.runtime.core.ports import Port
from fsio.runtime.loading.summary import Summary, summarize
from fsio.runtime.model import Model, load
from fsio.runtime.planning.executor import OpTime
from fsio.runtime.planning.functions import SavedFunction
from fsio.runtime.planning.lowering import register_op, supported_ops
from fsio.runtime.planning.signatures import Signature

if TYPE_CHECKING:
    from fsio.runtime.eager import (
        ForwardAccumulator,
        Function,
        GradientTape,
        Operation,
        Tensor,
        TensorSpec,
        Variable,
        export,
        from_dlpack,
        function,
        ops,
        register_gradient,
    )

__all__ = [
    "ForwardAccumulator",
    "Function",
    "GradientTape",
    "Model",
    "OpTime",
    "Operation",
    "Port",
    "SavedFunction",
    "Signature",
    "Summary",
    "Tensor",
    "TensorSpec",
    "Variable",
    "export",
    "from_dlpack",
    "function",
    "load",
    "ops",
    "register_gradient",
    "register_op",
    "summarize",
    "supported_ops",
]


def __getattr__(name: str) -> object:
    """Imports the eager names on first use, so that inference does not pay for them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fsio.runtime import eager

    globals()[name] = getattr(eager, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
