"""What follows for the sizes of an op's results from what is known of its inputs before it runs.

A rule takes a `Known` for each input, and the attributes by name. It only says which sizes are
fixed, by giving any number there: a trial run supplies the real one. For a size that is not, it
gives the `Varying` that it equals, or None.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fsio.checkpoint.schema.dtypes import Array


class Varying:
    """A number that differs from call to call. Two sizes that are the same object are equal."""


Size: TypeAlias = int | Varying | None
Sizes: TypeAlias = Sequence[Size]
Rule: TypeAlias = Callable[..., Sequence[Any]]
"""Gives the `Sizes` of every output, or an `Each`."""


class Each(list[Sizes]):
    """The sizes of the first outputs, one by one."""


class IfRankHolds(list[Size]):
    """Sizes that hold only in the calls that give this many."""


class UnknownError(Exception):
    """A rule has asked for what cannot be known, so nothing is known of the results."""


@dataclass(eq=False)
class Known:
    """What is true of a tensor on every call."""

    sizes: tuple[int | Varying, ...]
    is_ranked: bool = True
    """Whether it always has that many axes."""
    elements: Array | None = None
    """Its value; or, unless it `is_constant`, an array of a `Size` for each element."""
    is_constant: bool = False

    @property
    def is_fixed(self) -> bool:
        """Whether its whole shape is known."""
        return self.is_ranked and derived(*self.sizes) is not None

    @property
    def shape(self) -> tuple[int | Varying, ...]:
        """Its sizes, if their number is known."""
        if not self.is_ranked:
            raise UnknownError
        return self.sizes

    @property
    def items(self) -> list[Any]:
        """The elements of a short tensor, if their number is known."""
        if self.elements is None:
            raise UnknownError
        return [Varying() if item is None else item for item in self.elements.ravel().tolist()]

    @property
    def numbers(self) -> list[int]:
        """The elements, if all are known."""
        if derived(*self.items) is None:
            raise UnknownError
        return self.items


def derived(*sizes: Size) -> Size:
    """Returns a size that is some function of these."""
    return None if any(size is None or isinstance(size, Varying) for size in sizes) else 0


def agreed(*sizes: Size) -> Size:
    """Returns a size that all of these must equal."""
    return next((size for size in sizes if isinstance(size, int)), sizes[0])


def broadcast(*shapes: Sizes) -> list[Size]:
    """Returns the sizes to which these broadcast."""
    result: list[Size] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1} or {1}
        fixed = (size for size in sizes if isinstance(size, int))
        result.append(next(iter(sizes)) if len(sizes) == 1 else next(fixed, None))
    return result


def of_all(*inputs: Known, **_: object) -> Sizes:
    """The rule of an op that broadcasts its inputs."""
    return broadcast(*(x.shape for x in inputs))


def scalar(*_inputs: Known, **_: object) -> Sizes:
    """The rule of an op that gives a scalar."""
    return ()


def like(position: int) -> Rule:
    """Returns the rule of an op whose result has the shape of one input."""
    return lambda *inputs, **_: inputs[position].shape


def given_by(position: int) -> Rule:
    """Returns the rule of an op that takes the shape of its result as one input."""
    return lambda *inputs, **_: inputs[position].items


def axis_by_axis(x: Known, *settings: Known, **_: object) -> Sizes:
    """The rule of an op whose every axis depends on that axis of `x` and on the other inputs."""
    others = [item for setting in settings for item in setting.items]
    return [derived(size, *others) for size in x.shape]


def resized(images: Known, size: Known, *_inputs: Known, **_: object) -> Sizes:
    """The rule of an op that gives images a new height and width."""
    return images.shape[0], *size.items, images.shape[3]
