"""Running TensorFlow's graphs on numpy."""

from fsio.runtime.executor import OpTime
from fsio.runtime.feeds import Port
from fsio.runtime.lowering import register_op, supported_ops
from fsio.runtime.model import Model, load
from fsio.runtime.signatures import Signature
from fsio.runtime.summary import Summary, is_model, summarize

__all__ = [
    "Model",
    "OpTime",
    "Port",
    "Signature",
    "Summary",
    "is_model",
    "load",
    "register_op",
    "summarize",
    "supported_ops",
]
