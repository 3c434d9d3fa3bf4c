"""One function for each built-in layer. Importing this fills `table.KINDS`."""

from fsio.runtime.loading.keras.layers import (  # noqa: F401
    attention,
    convolution,
    core,
    merging,
    normalization,
    operations,
    preprocessing,
    recurrent,
    reshaping,
    text,
)
