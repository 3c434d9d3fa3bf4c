"""Gradient rules, one module for each family of ops. All are imported on first use."""

from fsio.runtime.eager.gradients import (  # noqa: F401
    elementwise,
    images,
    layout,
    lists,
    lookups,
    nn,
    overrides,
    products,
    reductions,
)
