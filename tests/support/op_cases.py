"""The vocabulary of the case tables in tests/interop/op_cases. TensorFlow supplies the answers."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = (np.float16, BFLOAT16)
FLOATS = (np.float32, np.float64, *HALVES)
COMPLEX = (np.complex64, np.complex128)
INDICES = (np.int32, np.int64)
INTEGERS = (*INDICES, np.int8, np.int16, np.uint8)
EXTREMES = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, 40, -40, np.inf, -np.inf, np.nan])


@dataclass(frozen=True)
class Case:
    """One call of one op."""

    name: str
    inputs: tuple
    attributes: dict
    fails: bool = False
    tolerance: float | None = None
    view: Callable | None = None
    equivalent: Callable | None = None

    def within(self, tolerance):
        """Returns this case with another relative and absolute tolerance."""
        return replace(self, tolerance=tolerance)

    def seen_as(self, view):
        """Returns this case comparing `view(*outputs)`, for results that are not unique."""
        return replace(self, view=view)

    def same_as(self, equivalent):
        """Returns this case answered by `equivalent(*inputs)`, written in other TensorFlow ops.

        For what TensorFlow has no CPU kernel for. List inputs arrive flattened.
        """
        return replace(self, equivalent=equivalent)


@dataclass(frozen=True)
class Program:
    """A graph with state or control flow. `build` returns the fetches of successive runs."""

    name: str
    build: Callable
    files: dict = field(default_factory=dict)

    def beside(self, files):
        """Returns this program with files, by name and contents, in the folder where it runs."""
        return replace(self, files=files)


def case(op, /, *inputs, **attributes):
    """Returns a call on which both sides must agree.

    Inputs are in the op's order, with a Python list for a list input. Plain Python values take
    the type that the op requires, else float32 or int32.
    """
    return Case(op, inputs, attributes)


def refused(op, /, *inputs, **attributes):
    """Returns a call that both sides must fail."""
    return Case(op, inputs, attributes, fails=True)


def program(build):
    """Decorates a function that builds a graph and returns a list of fetches, one per run."""
    return Program(build.__name__, build)


def _generator(*identity):
    return np.random.default_rng(zlib.crc32(repr(identity).encode()))


def floats(*shape, dtype=np.float32, low=-3.0, high=3.0, seed=0):
    """Returns repeatable uniform values of a real or complex type."""
    real, imaginary = _generator(shape, seed).uniform(low, high, (2, *shape))
    values = real + 1j * imaginary if np.dtype(dtype).kind == "c" else real
    return np.asarray(values).astype(dtype)


def ints(*shape, dtype=np.int32, low=-9, high=10, seed=0):
    """Returns repeatable whole numbers in [low, high), of any numeric type."""
    return np.asarray(_generator(shape, seed).integers(low, high, shape)).astype(dtype)


def bools(*shape, seed=0):
    """Returns repeatable booleans."""
    return ints(*shape, dtype=bool, low=0, high=2, seed=seed)


def words(*shape, seed=0):
    """Returns repeatable strings, some empty and some not ASCII."""
    vocabulary = np.array([b"", b"a", b"cat", b"Dog", b"nul\0", "žluť".encode()], object)
    return vocabulary[ints(*shape, low=0, high=len(vocabulary), seed=seed), ...]
