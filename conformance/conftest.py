"""Runs every case once for each `--fsio-uri`, in a folder of its own."""

import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

import fsio
from fsio import uris
from fsio.conformance.folder import Folder, scratch
from fsio.conformance.matrix import Matrix
from fsio.plugin import Capabilities

_numbers = itertools.count()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "needs(capability): runs on the stores that declare it")
    config.pluginmanager.register(Matrix(), "fsio-matrix")


def _targets(config: pytest.Config) -> dict[str, str]:
    """Returns the URIs by label. A label is the scheme alone, since a URI may hold a password."""
    targets: dict[str, str] = {}
    for uri in config.getoption("fsio_uri", None) or [tempfile.gettempdir(), "memory://"]:
        scheme = uris.parse(uri)[0]
        targets[f"{scheme}-{len(targets) + 1}" if scheme in targets else scheme] = uri
    return targets


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    metafunc.parametrize("root", list(_targets(metafunc.config)), indirect=True, scope="session")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    targets, kept, declares = _targets(config), [], functools.cache(_declares)
    for item in items:
        if isinstance(item, pytest.Function) and item.path.parent.samefile(Path(__file__).parent):
            label = str(item.callspec.params["root"])
            area = item.path.stem.removeprefix("test_")
            item.user_properties += [("scheme", label), ("area", area)]
            if not all(declares(targets[label], m.args[0]) for m in item.iter_markers("needs")):
                continue
        kept.append(item)
    # Checkpoints rest on all the rest, so the first failure should be nearer to the cause.
    items[:] = sorted(kept, key=lambda item: ("area", "checkpoints") in item.user_properties)


def _capabilities(uri: str) -> Capabilities:
    """The plugin needs a folder that exists to try things out in."""
    with scratch(uri) as folder:
        return folder.capabilities


def _declares(uri: str, capability: str) -> bool:
    try:
        return bool(getattr(_capabilities(uri), capability))
    except fsio.Error:
        return True  # The case will run, and fail with this error.


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Not the summary hook, which `--no-summary` turns off in some releases of pytest."""
    matrix = session.config.pluginmanager.get_plugin("fsio-matrix")
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    if isinstance(matrix, Matrix) and isinstance(terminal, pytest.TerminalReporter):
        terminal.write_line("")
        terminal.section("fsio conformance")
        terminal.write_line(matrix.failures() + matrix.table())


@pytest.fixture(scope="session")
def root(request: pytest.FixtureRequest) -> Iterator[Folder]:
    with scratch(_targets(request.config)[request.param]) as folder:
        yield folder


@pytest.fixture
def folder(root: Folder) -> Folder:
    return Folder(root / str(next(_numbers)))
