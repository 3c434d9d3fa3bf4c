import gc
import signal

from hypothesis import HealthCheck, settings

import tests.support.environment  # noqa: F401

pytest_plugins = ["tests.support.bridged", "tests.support.depth", "tests.support.servers"]

# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would visit all the tests and libraries again.
