"""TensorFlow's tensors, variables and specs."""

from typing import Any

import numpy as np
import tensorflow as tf

from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.trees.frameworks.foreign import Foreign
from fsio.errors import InvalidArgumentError


class TfTensor(Foreign):
    """A variable is filled in place. A spec stands for a tensor."""

    def __init__(self, leaf: Any) -> None:
        if leaf.dtype in (tf.resource, tf.variant) or not leaf.shape.is_fully_defined():
            raise InvalidArgumentError("it needs a known shape, and a dtype of numbers or strings")
        self._leaf = leaf
        self.dtype, self.shape = np.dtype(leaf.dtype.as_numpy_dtype), tuple(leaf.shape)

    def identity(self) -> object:
        return self if isinstance(self._leaf, tf.TensorSpec) else id(self._leaf)

    def read(self) -> list[Array]:
        leaf = self._leaf
        if isinstance(leaf, tf.TensorSpec) or tf.is_symbolic_tensor(leaf) or tf.inside_function():
            raise InvalidArgumentError("it has no value; save eager tensors, outside tf.function")
        tensor = tf.convert_to_tensor(leaf)
        if tensor.dtype == tf.string:
            return [np.asarray(tensor.numpy(), object)]
        if tensor.dtype == tf.bfloat16:  # Only numpy's own types are lent without a copy.
            tensor = tf.bitcast(tensor, tf.uint16)
        return [np.asarray(tensor).view(self.dtype)]

    def like(self, arrays: list[Array]) -> object:
        leaf = self._leaf
        with tf.device(getattr(leaf, "device", None)):
            tensor = self._tensor(arrays[0])
            if isinstance(leaf, tf.Variable):
                return tf.Variable(tensor, trainable=leaf.trainable)
            return tensor

    def fill(self, arrays: list[Array]) -> object:
        if not isinstance(self._leaf, tf.Variable):
            return self.like(arrays)
        self._leaf.assign(self._tensor(arrays[0]))
        return self._leaf

    def _tensor(self, array: Array) -> Any:
        return tf.constant(array.view(self.dtype) if self.dtype.names else array, self._leaf.dtype)
