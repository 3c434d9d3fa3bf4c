"""The pytest option. pytest loads this by entry point, as it reads options before `--pyargs`."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds `--fsio-uri`."""
    parser.getgroup("fsio").addoption(
        "--fsio-uri",
        action="append",
        metavar="URI",
        help="a folder in which fsio.conformance may work; repeat it for more schemes",
    )
