"""`python -m fsio`."""

import pkgutil
import sys

if __name__ == "__main__":
    # Found by name, as the installed command is: the core imports nothing that is built on it.
    sys.exit(pkgutil.resolve_name("fsio.cli:main")())
