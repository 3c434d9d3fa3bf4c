"""The suite that proves a scheme correct: `pytest --pyargs fsio.conformance --fsio-uri URI`."""

import importlib.util
import os
from collections.abc import Sequence

from fsio import moving, store
from fsio.errors import UnimplementedError
from fsio.uris import UriLike, text


def run(
    uris: Sequence[UriLike] = (), junit: UriLike | None = None, *, stop_early: bool = False
) -> int:
    """Tests each URI's scheme in this process, prints the matrix, and returns 0 if all passed.

    With no URIs it tests the local and memory schemes. `junit` is where to write a JUnit report.
    With `stop_early` the first failure ends the run.
    """
    if not all(map(importlib.util.find_spec, ("pytest", "hypothesis"))):
        raise UnimplementedError("the suite needs: pip install 'fsio-checkpoint[conformance]'")
    import tempfile
    from unittest import mock

    import pytest

    here = os.path.dirname(__file__)
    arguments = [here, f"--rootdir={here}", f"--confcutdir={here}", "-c", os.devnull]
    arguments += ["-p", "fsio.conformance.options", "-p", "no:cacheprovider"]
    arguments += ["-qq", "--tb=short", "--no-summary", "--import-mode=importlib"]
    arguments += [f"--fsio-uri={text(uri)}" for uri in uris] + ["-x"] * stop_early
    # The caller's own pytest settings and plugins have no say in the verdict.
    isolation = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, isolation):
        report = os.path.join(scratch, "junit.xml")
        status = pytest.main([*arguments, f"--junitxml={report}"])
        if junit is not None:
            store.make_parents(text(junit))
            moving.copy(report, junit, overwrite=True)
    return int(status)
