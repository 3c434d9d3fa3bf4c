"""Fixtures that start the test servers: each on first use, once in each pytest process.

A `*_uri` fixture is a fresh, empty folder. It points the environment at its server, so child
processes reach it too. `FSIO_TEST_S3` names a running server to stand in for MinIO, and
`STORAGE_EMULATOR_HOST` one to stand in for the GCS emulator. `FSIO_TEST_FOLDER` names a folder on
any store, which `any_uri` and `shared_uri` then give in place of all the others.
"""

import contextlib
import functools
import os
import uuid

import pytest

from tests.support import environment, services
from tests.support.hub import Hub
from tests.support.proxy import Proxy

_MINIO = pytest.param("minio", marks=pytest.mark.real_server)
BUCKET_STORES = ["s3", "gcs", _MINIO]
# For tests of what is alike on every store, since moto is several times slower than the others.
_BUCKETS_AMONG_OTHERS = [pytest.param("s3", marks=pytest.mark.deep), "gcs", _MINIO]
BRIDGED_STORES = [f"via_{name}" for name in os.environ.get("FSIO_TEST_BRIDGED", "").split()]

_GIVEN = ["given"] if os.environ.get("FSIO_TEST_FOLDER") else []

_STARTERS = {
    "moto": services.moto,
    "minio": services.minio,
    "gcs": services.gcs,
    "bare_gcs": services.bare_gcs,
}
if _url := os.environ.get("FSIO_TEST_S3"):
    _STARTERS["minio"] = functools.partial(services.existing, "s3", _url)
if (_url := os.environ["STORAGE_EMULATOR_HOST"]) != environment.NOWHERE:
    _STARTERS["gcs"] = functools.partial(services.existing, "gs", _url)


@pytest.fixture(scope="session")
def service():
    """`service(name)` is the running `Service`: "moto", "minio", "gcs" or "bare_gcs"."""
    with contextlib.ExitStack() as running:
        yield functools.cache(lambda name: running.enter_context(_STARTERS[name]()))


def _fresh_uri(store, monkeypatch):
    monkeypatch.setenv(store.variable, store.url)
    return store.fresh_uri()


@pytest.fixture
def s3_uri(service, monkeypatch):
    return _fresh_uri(service("moto"), monkeypatch)


@pytest.fixture
def minio_uri(service, monkeypatch):
    """For tests marked `real_server`."""
    return _fresh_uri(service("minio"), monkeypatch)


@pytest.fixture
def gcs_uri(service, monkeypatch):
    return _fresh_uri(service("gcs"), monkeypatch)


@pytest.fixture
def bare_gcs_uri(service, monkeypatch):
    return _fresh_uri(service("bare_gcs"), monkeypatch)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty `Hub` that serves `hf://`, for a user who has no token."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING_FACE_"))]:
        monkeypatch.delenv(name)
    with Hub() as running:
        monkeypatch.setenv("HF_ENDPOINT", running.site.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "no-home"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield running


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """`Certificates` for 127.0.0.1, from an authority that nothing trusts yet."""
    from tests.support import certificates

    return certificates.issue(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def file_uri(tmp_path):
    return str(tmp_path)


@pytest.fixture
def memory_uri():
    import fsio

    uri = f"memory://{uuid.uuid4().hex}"
    fsio.makedirs(uri)
    yield uri
    with contextlib.suppress(fsio.NotFoundError):
        fsio.rmtree(uri)


@pytest.fixture
def given_uri():
    from fsio.conformance.folder import scratch

    with scratch(os.environ["FSIO_TEST_FOLDER"]) as folder:
        yield folder.uri


@pytest.fixture(params=BUCKET_STORES)
def bucket_uri(request):
    """A folder on each object store in turn."""
    return request.getfixturevalue(f"{request.param}_uri")


@pytest.fixture(params=_GIVEN or ["file", *_BUCKETS_AMONG_OTHERS])
def shared_uri(request):
    """A folder that other processes can reach."""
    return request.getfixturevalue(f"{request.param}_uri")


@pytest.fixture(params=_GIVEN or ["file", "memory", *_BUCKETS_AMONG_OTHERS, *BRIDGED_STORES])
def any_uri(request):
    """A folder on each store in turn."""
    return request.getfixturevalue(f"{request.param}_uri")


@pytest.fixture
def proxy_for(monkeypatch):
    """`proxy_for(uri)` sends all later requests for that store through a new `Proxy`."""
    with contextlib.ExitStack() as running:

        def start(uri, tls=None):
            variable = services.VARIABLES[uri.partition(":")[0]]
            proxy = running.enter_context(Proxy(os.environ[variable], tls=tls))
            monkeypatch.setenv(variable, proxy.url)
            return proxy

        yield start


@pytest.fixture
def quick_retries(monkeypatch):
    """Keeps the number of attempts, and takes the waiting out."""
    monkeypatch.setattr("fsio.retry.LONGEST_WAIT", 0.001)


@pytest.fixture
def configure():
    """`fsio.configure`, undone when the test ends."""
    import fsio

    scopes = set()

    def set_options(scope, **options):
        scopes.add(scope)
        fsio.configure(scope, **options)

    yield set_options
    for scope in scopes:
        fsio.configure(scope)


@pytest.fixture
def proxy(bucket_uri, proxy_for):
    """The `Proxy` in front of `bucket_uri`."""
    return proxy_for(bucket_uri)
