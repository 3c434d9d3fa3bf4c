"""The built-in kernels, one module per family. `fsio.runtime.registry` gives the convention.

TensorFlow's op definitions are their specification, so a kernel has a docstring only where it does
something that the op's name does not suggest.
"""
