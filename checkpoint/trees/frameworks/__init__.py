"""Other frameworks' tensors as leaves. A framework is imported only if it is asked for by name."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from fsio.checkpoint.trees.frameworks.foreign import Foreign, Framework
from fsio.checkpoint.trees.frameworks.protocols import adapt_by_protocol
from fsio.checkpoint.trees.frameworks.shards import (
    AdaptedArray,
    AdaptedShard,
    AdaptedShards,
    Shard,
    Shards,
)
from fsio.errors import FailedPreconditionError, InvalidArgumentError

_ADAPTERS = {"torch": "torch_tensors", "jax": "jax_arrays"}


def named(name: str) -> Framework:
    """Imports a framework that tensors are to be loaded for."""
    if not isinstance(name, str) or name not in _ADAPTERS:
        raise InvalidArgumentError(f"framework={name!r} is not one of {', '.join(_ADAPTERS)}")
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise FailedPreconditionError(f"framework={name!r} needs {name}: {error}") from None
    framework: Framework = importlib.import_module(f"{__name__}.{_ADAPTERS[name]}").FRAMEWORK
    return framework


def owner(kind: type) -> str | None:
    """Returns the framework, of those that can be `named`, whose tensors have this type."""
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return "torch"
    return "jax" if kind.__name__ == "ArrayImpl" and kind.__module__.startswith("jax") else None


def adapt(leaf: object) -> Foreign | None:
    """Returns None if `leaf` is no tensor. Raises for a tensor that has no exact stored form."""
    if isinstance(leaf, Shard):
        return AdaptedShard(leaf, adapt(leaf.array))
    if isinstance(leaf, Shards):
        parts = [AdaptedShard(part, adapt(part.array)) for part in leaf.parts]
        return AdaptedShards(leaf, adapt(leaf.like) or leaf.like, parts)
    if (torch := sys.modules.get("torch")) and isinstance(leaf, torch.Tensor):
        from fsio.checkpoint.trees.frameworks.torch_tensors import adapt_torch

        return adapt_torch(leaf)
    if (jax := sys.modules.get("jax")) and isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)):
        from fsio.checkpoint.trees.frameworks.jax_arrays import adapt_jax

        return adapt_jax(leaf)
    tf = sys.modules.get("tensorflow")
    if tf and isinstance(leaf, (tf.Tensor, tf.Variable, tf.TensorSpec)):
        from fsio.checkpoint.trees.frameworks.tf_tensors import TfTensor

        return TfTensor(leaf)
    return adapt_by_protocol(leaf)


def adapt_if_possible(leaf: object) -> Foreign | None:
    """Also wraps numpy's arrays, and returns None where `adapt` raises."""
    try:
        return AdaptedArray(leaf) if isinstance(leaf, np.ndarray) else adapt(leaf)
    except InvalidArgumentError:
        return None


def torch_identity(leaf: object) -> object:
    """Returns the `Foreign.identity` of a torch tensor that can be stored, and otherwise None."""
    own = adapt_if_possible(leaf) if owner(type(leaf)) == "torch" else None
    return own and own.identity()


def twins(missing: Mapping[Any, object], present: Mapping[Any, object]) -> dict[Any, Any]:
    """Maps the key of each missing torch tensor to that of a present one that it is tied to."""
    wanted = {key: own for key, leaf in missing.items() if (own := torch_identity(leaf))}
    keys = {torch_identity(leaf): key for key, leaf in present.items()} if wanted else {}
    return {key: keys[identity] for key, identity in wanted.items() if identity in keys}
