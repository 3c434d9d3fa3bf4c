"""Tensors, a gradient tape and tracing, on the runtime's kernels. Inference never imports this."""

from fsio.runtime import interception
from fsio.runtime.eager import models
from fsio.runtime.eager.calling import ops
from fsio.runtime.eager.exporting import export
from fsio.runtime.eager.probing import TensorSpec
from fsio.runtime.eager.rules import Operation, register_gradient
from fsio.runtime.eager.tape import GradientTape
from fsio.runtime.eager.tensor import Tensor
from fsio.runtime.eager.tracing import Function, function
from fsio.runtime.eager.variable import Variable

from_dlpack = Tensor.from_dlpack
interception.interceptor = models.intercept
interception.stacker = models.stack

__all__ = [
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
