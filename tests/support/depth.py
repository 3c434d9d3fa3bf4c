"""How hard the slow tests try. `FSIO_DEPTH` is 1 in `make test`, and 4 in `make test-all`.

At depth 1, a test marked `deep` is left out; `deep("s3")` leaves out only the cases of that name.
"""

import os

DEPTH = int(os.environ.get("FSIO_DEPTH", "1"))


def trials(count):
    """How many seeded trials to make, where `make test` makes `count`."""
    return count * DEPTH


def _is_deep(item):
    words = item.name.partition("[")[2].removesuffix("]").split("-")
    return any(not mark.args or {*mark.args} & {*words} for mark in item.iter_markers("deep"))


def pytest_collection_modifyitems(config, items):
    if DEPTH == 1:
        config.hook.pytest_deselected(items=[item for item in items if _is_deep(item)])
        items[:] = [item for item in items if not _is_deep(item)]
