"""Tensors, a gradient tape and tracing, on the runtime's kernels. Inference never imports this."""

from fsio.runtime.eager import gradients  # noqa: F401
from fsio.runtime.eager.exporting import export
from fsio.runtime.eager.forward import ForwardAccumulator
from fsio.runtime.eager.rules import Operation, register_gradient
from fsio.runtime.eager.symbols import TensorSpec
from fsio.runtime.eager.tape import GradientTape
from fsio.runtime.eager.tensor import Tensor, ops
from fsio.runtime.eager.tracing import Function, function
from fsio.runtime.eager.variable import Variable

from_dlpack = Tensor.from_dlpack

__all__ = [
    "ForwardAccumulator",
    "Function",
    "GradientTape",
    "Operation",
    "Tensor",
    "TensorSpec",
    "Variable",
    "export",
    "from_dlpack",
    "function",
    "ops",
    "register_gradient",
]
