"""PyTorch's quantized tensors, which load as float32 values for all but torch itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.checkpoint.schema.table import Encoded
from fsio.errors import DataLossError

_TYPES = ("qint8", "quint8", "qint32", "quint4x2", "quint2x4")


class Codes(NamedTuple):
    """A quantized tensor as it is stored. A value is `(code - zero) * scale`."""

    type: str
    shape: Shape
    codes: Array
    """In row-major order, and packed if they are under a byte."""
    scale: Array
    zero: Array
    axis: int | None
    """The one along which there is a scale and a zero for each index."""


@dataclass(slots=True, eq=False)
class Quantized(Encoded):
    """A tensor of values that can also give its codes."""

    codes: Callable[[], Codes] = field(kw_only=True)

    def for_torch(self) -> Any:
        """Reads it as torch's quantized tensor."""
        import torch

        try:
            found = self.codes()
            tensor = _empty(torch, found)
            data = torch.from_numpy(np.array(found.codes, order="C").reshape(-1).view(np.uint8))
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
            memory[: len(data)] = data
        except (LookupError, OverflowError, RuntimeError, TypeError, ValueError):
            raise DataLossError("a quantized tensor's parts do not fit together") from None
        return tensor


def _empty(torch: Any, found: Codes) -> Any:
    """torch checks few of these arguments itself."""
    name, shape, _, scale, zero, axis = found
    if name not in _TYPES:
        raise ValueError
    options = {"dtype": getattr(torch, name), "device": "cpu"}
    if axis is None:
        return torch._empty_affine_quantized(
            shape, scale=scale.item(), zero_point=int(zero.item()), **options
        )
    if axis < 0 or not scale.shape == zero.shape == (shape[axis],):
        raise ValueError
    scales, zeros = torch.from_numpy(scale.copy()), torch.from_numpy(zero.copy())
    return torch._empty_per_channel_affine_quantized(
        shape, scales=scales, zero_points=zeros, axis=axis, **options
    )
