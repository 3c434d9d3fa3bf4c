"""The leaves that are objects: paths, times, ranges, enums, generators, torch's types and devices.

Each has a kind, and is stored as text, or else as an array of bytes. A file chooses only among the
classes that are listed here, and the enums that the program has already defined.
"""

import enum
import os
import pathlib
import re
import sys
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.manifest import check_digits
from fsio.checkpoint.trees import enums, generators, random_state, times
from fsio.checkpoint.trees.opaque import StandIn
from fsio.checkpoint.trees.random_state import RandomState
from fsio.errors import InvalidArgumentError

PATHS = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_TIMES = ("datetime", "date", "time", "timedelta", "timezone", "ZoneInfo")
_GENERATORS = (generators.PYTHON, generators.NUMPY, generators.OLD_NUMPY)
TORCH_TEXTS = {
    "torch.dtype": re.compile(r"bool|(q?u?int|b?float|complex|bits)[0-9][a-z0-9_]{0,20}"),
    "torch.qscheme": re.compile(r"per_(tensor|channel)_(affine(_float_qparams)?|symmetric)"),
    "torch.device": re.compile(r"[a-z_]{1,30}(:[0-9]{1,3})?"),
}
TEXT_KINDS = (*PATHS, *_TIMES, *_GENERATORS, *TORCH_TEXTS, enums.KIND, "range")

_KINDS = {
    **{f"pathlib.{name}": name for name in PATHS},
    **{f"datetime.{name}": name for name in _TIMES},
    **{name: name for name in (*_GENERATORS, *TORCH_TEXTS, generators.TORCH)},
    "zoneinfo.ZoneInfo": "ZoneInfo",
    "builtins.range": "range",
}
"""By package and class, so that none has to be imported."""


def kind_of(leaf: Any) -> str | None:
    """Returns None unless `leaf` is one of these objects."""
    if isinstance(leaf, enum.Enum):
        return enums.KIND
    if isinstance(leaf, StandIn):
        return leaf.stored[0]
    if isinstance(leaf, RandomState):
        return random_state.KIND
    package = str(type(leaf).__module__).partition(".")[0]
    kind = _KINDS.get(f"{package}.{type(leaf).__name__}")
    return f"{kind} {leaf.device}" if kind == generators.TORCH else kind


def is_kind(kind: object) -> bool:
    """Whether an untrusted description is of one of these objects."""
    is_generator = type(kind) is str and kind.startswith(f"{generators.TORCH} ")
    return is_generator or kind in TEXT_KINDS or kind == random_state.KIND


def encode(kind: str, leaf: Any) -> str | Array:
    """Returns what is stored of a leaf of that kind."""
    stored: str | Array
    if isinstance(leaf, StandIn):
        stored = leaf.stored[1]
    elif kind == random_state.KIND:
        stored = random_state.own_row() if leaf.rows is None else leaf.rows
    elif kind == enums.KIND:
        stored = enums.spell(leaf)
    elif kind in _TIMES:
        stored = times.spell(leaf)
    elif kind in _GENERATORS:
        stored = generators.spell(leaf)
    elif kind == "range":
        check_digits(max(abs(leaf.start), abs(leaf.stop), abs(leaf.step)), "a range's bound")
        stored = f"{leaf.start}:{leaf.stop}:{leaf.step}"
    elif kind in TEXT_KINDS:
        stored = str(leaf) if kind in PATHS else str(leaf).removeprefix("torch.")
    else:
        stored = leaf.get_state().numpy()
    return stored


def decode(kind: str, stored: Array) -> object:
    """Returns the leaf of an untrusted tensor, or raises as `leaves.decode` expects."""
    if kind in TEXT_KINDS:
        return parse(kind, bytes.decode(stored[()], errors="surrogatepass"))  # type: ignore[arg-type]
    if kind == random_state.KIND:
        return random_state.holding(stored)
    if stored.dtype != np.uint8 or stored.ndim != 1:
        raise ValueError
    return generators.torch_generator(kind, stored)


def parse(kind: str, text: str) -> object:
    """Returns the leaf of one of the `TEXT_KINDS`."""
    if kind in PATHS:
        is_foreign = kind == ("PosixPath" if os.name == "nt" else "WindowsPath")
        return getattr(pathlib, f"Pure{kind}" if is_foreign else kind)(text)
    if kind == "range":
        return range(*map(int, text.split(":", 2)))
    if kind == enums.KIND:
        return enums.parse(text)
    if kind in _GENERATORS:
        return generators.parse(kind, text)
    if kind in TORCH_TEXTS:
        return _of_torch(kind, text)
    try:
        return times.parse(kind, text)
    except times.UnknownZoneError:
        return StandIn(kind, (text,), stored=(kind, text))


def _of_torch(kind: str, text: str) -> object:
    if not TORCH_TEXTS[kind].fullmatch(text):
        raise ValueError
    torch = sys.modules.get("torch")
    if kind != "torch.device":
        found = vars(torch).get(text) if torch else None
        return found if kind_of(found) == kind else StandIn(f"torch.{text}", stored=(kind, text))
    try:
        if torch and str(device := torch.device(text)) == text:
            return device
    except RuntimeError:  # A type of device that this torch lacks.
        pass
    return StandIn(kind, (text,), stored=(kind, text))


def mismatch(wanted: str, stored: str) -> str | None:
    """Says why a template's leaf of one kind cannot take a stored one of another."""
    fits = is_kind(stored) and _family(stored) == _family(wanted)
    return None if fits else f"is stored as {stored:.60}, not {wanted}"


def restored(name: str, leaf: Any, value: Any, in_place: bool) -> object:
    """Returns what takes the place of a template's `leaf`, given a value that is no `mismatch`.

    An enum is of the template's class. With `in_place`, a generator is given the state.
    """
    if isinstance(leaf, enum.Enum):
        text = str(encode(enums.KIND, value))
        if isinstance(value := enums.parse(text, type(leaf)), StandIn):
            raise InvalidArgumentError(f"{name!r} is {text!r:.200}, which {type(leaf)} lacks")
    elif in_place and isinstance(leaf, RandomState):
        value.restore(leaf.rank)
        leaf.rows = None  # From now on it stands for the generators themselves.
        return leaf
    elif in_place and has_state(kind_of(leaf)) and not isinstance(leaf, StandIn):
        try:
            if isinstance(value, StandIn):
                raise TypeError(f"it is of a {value.stored[0]:.60}")
            generators.copy_state(value, leaf)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{name!r} cannot take the stored state: {error}") from None
        return leaf
    return value


def has_state(kind: object) -> bool:
    """Whether a description is of a generator."""
    return type(kind) is str and kind.startswith((*_GENERATORS, generators.TORCH))


def _family(kind: str) -> str:
    return "Path" if kind in PATHS else "timezone" if kind == "ZoneInfo" else kind.partition(" ")[0]
