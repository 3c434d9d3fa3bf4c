"""Paths as the integrations take them."""

import contextlib
import os
from collections.abc import Callable
from typing import TypeVar

import fsio

T = TypeVar("T")

UriLike = str | os.PathLike[str]


def resolved(uri: UriLike) -> str:
    """Returns a URI that means the same from any current directory."""
    with contextlib.suppress(TypeError):
        text = os.path.expanduser(os.fsdecode(uri))
        if "://" in text:
            return text
        if text and ":/" not in text.partition("/")[0][2:] + "/":
            return os.path.join(os.getcwd(), text)
    message = f"{uri!r} is no path or URI; give a URI as a str, since pathlib drops a slash from it"
    raise fsio.InvalidArgumentError(message)


def local_path(uri: str) -> str | None:
    """Returns the path that `os` takes for a resolved URI, if there is one."""
    path = uri.removeprefix("file://")
    return path if os.path.isabs(path) else None


def creating(uri: str, write: Callable[[], T]) -> T:
    """Calls `write`, making the folder of `uri` only on a store that turns out to need it."""
    try:
        return write()
    except fsio.NotFoundError:
        fsio.makedirs(os.path.dirname(uri))
        return write()
