"""Public names whose modules are imported on first use, which keeps a short process short."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def exports(
    package: dict[str, Any], names_by_module: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Returns `__getattr__` and `__dir__` for the package that has these globals.

    Each module is named relative to it, and spaces separate its names.
    """
    homes = {name: module for module, names in names_by_module.items() for name in names.split()}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        package[name] = getattr(
            importlib.import_module(f".{homes[name]}", package["__name__"]), name
        )
        return package[name]

    return get, lambda: sorted({*package, *homes})
