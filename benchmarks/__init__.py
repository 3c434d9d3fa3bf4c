"""Interleaved comparisons with fsio's peers. `python -m benchmarks [NAME...]` runs them."""

import tests.support.environment  # noqa: F401
