"""The parts that DDP and `torch.compile` put in the names of a model's tensors."""

import itertools
from collections.abc import Collection

HIDDEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""These take their own names out of a module's state dict, but not out of an optimizer's."""
_WRAPPERS = ("module", "_orig_mod", *HIDDEN)

_Path = tuple[str, ...]


def rewrapped(stored: Collection[str], own: Collection[str]) -> dict[str, str]:
    """Maps the `stored` names, and the modules above them, to what they are called among `own`.

    It leaves out what stays the same. A wrapper has one child and nothing else, which tells it from
    a part of the model that is called `module`.
    """
    text = "\n".join([*stored, *own])
    if not any(f"{wrapper}." in text for wrapper in _WRAPPERS) or set(stored) == set(own):
        return {}
    found: dict[str, str] = {}
    pending: list[tuple[_Path, list[_Path], _Path, list[_Path]]] = [
        ((), _paths(stored), (), _paths(own))
    ]
    while pending:
        old, old_paths, new, new_paths = pending.pop()
        old, new = _unwrapped(old, old_paths), _unwrapped(new, new_paths)
        found[".".join(old)] = ".".join(new)
        own_children = _by_part(new_paths, len(new))
        for part, paths in _by_part(old_paths, len(old)).items():
            if part in own_children:
                pending.append(((*old, part), paths, (*new, part), own_children[part]))
            else:
                found |= {".".join(path): ".".join(new + path[len(old) :]) for path in paths}
    return {old: new for old, new in found.items() if old != new}


def _paths(names: Collection[str]) -> list[_Path]:
    return [tuple(name.split(".")) for name in names]


def _unwrapped(prefix: _Path, paths: list[_Path]) -> _Path:
    """Extends a prefix by the wrappers that all its paths go on with."""
    columns = zip(*(path[len(prefix) : -1] for path in paths), strict=False)
    shared = itertools.takewhile(lambda c: c[0] in _WRAPPERS and len(set(c)) == 1, columns)
    return (*prefix, *(column[0] for column in shared))


def _by_part(paths: list[_Path], depth: int) -> dict[str, list[_Path]]:
    groups: dict[str, list[_Path]] = {}
    for path in paths:
        if len(path) > depth:
            groups.setdefault(path[depth], []).append(path)
    return groups
