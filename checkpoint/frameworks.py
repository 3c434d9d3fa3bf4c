"""Other frameworks' tensors as leaves."""

import numpy as np

from fsio.checkpoint.dtypes import Array


def as_array(leaf: object) -> Array | None:
    """Returns the values of another framework's tensor, or None if `leaf` is not one."""
    return np.from_dlpack(leaf) if hasattr(leaf, "__dlpack__") else None
