"""The values of `fsio run --input NAME=VALUE`."""

import json
from collections.abc import Iterable

import fsio
from fsio import checkpoint
from fsio.checkpoint import Policy
from fsio.errors import InvalidArgumentError
from fsio.runtime import Port


def by_name(given: Iterable[str], only_input: str | None) -> dict[str, str]:
    """Splits each `NAME=VALUE`. A model with one input needs no name."""
    found: dict[str, str] = {}
    for text in given:
        name, separator, value = text.partition("=")
        if not separator:
            if only_input is None:
                raise InvalidArgumentError(f"--input takes NAME=VALUE, not {text!r}")
            name, value = only_input, text
        if name in found:
            raise InvalidArgumentError(f"the input {name!r} is given twice")
        found[name] = value
    return found


def value_of(name: str, text: str, port: Port | None, policy: Policy | None) -> object:
    """Returns the array of a .npy file, the bytes of an @file, a JSON literal, or the text."""
    is_string = port is None or port.dtype is None or port.dtype.hasobject
    if text.lower().endswith(".npy"):
        with checkpoint.open(text, policy) as reader:
            if len(reader.tensors) != 1:
                raise InvalidArgumentError("this does not hold just one array; use --inputs", text)
            return reader.read(next(iter(reader.tensors)))
    value: object = text
    if text.startswith("@"):
        value = fsio.read_bytes(text[1:])
    elif not (port and port.dtype == object) or text.startswith(('"', "[")):
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            if not is_string:
                message = (
                    f"input {name!r} takes a .npy file or JSON, such as [[1, 2]], not {text!r}"
                )
                raise InvalidArgumentError(message) from None
    if port is None or not port.shape or isinstance(value, list | dict):
        return value
    for _ in port.shape:  # One value, where the model takes a batch, is a batch of one.
        value = [value]
    return value
