"""The `fsio` command: arguments and rendering over the library."""

from fsio.cli.app import main

__all__ = ["main"]
