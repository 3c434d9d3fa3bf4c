"""Object stores on 127.0.0.1, each in its own process. Tests and benchmarks both start them."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path
from typing import NamedTuple

import tests.support.environment  # noqa: F401

BUCKET = "fsio-test"
VARIABLES = {"s3": "AWS_ENDPOINT_URL", "gs": "STORAGE_EMULATOR_HOST"}

_ROOT = Path(__file__).resolve().parents[2]
_PYTHON = (sys.executable, "-m")


class Service(NamedTuple):
    """A running store that has the bucket `BUCKET`."""

    scheme: str
    url: str

    @property
    def variable(self):
        """The environment variable that must hold `url` for clients to come here."""
        return VARIABLES[self.scheme]

    def fresh_uri(self):
        return f"{self.scheme}://{BUCKET}/{uuid.uuid4().hex}"


@contextlib.contextmanager
def moto():
    with _serving(*_PYTHON, "tests.support.moto_server", "{port}") as url:
        yield _with_s3_bucket(url)


@contextlib.contextmanager
def minio(tls=None):
    """`tls` is a `Certificates`, whose authority the environment must name."""
    program = shutil.which("minio", path=_ROOT / ".tools" / "bin") or shutil.which("minio")
    assert program, "MinIO is neither in .tools/bin nor on PATH: `make test-all` installs it"
    settings = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with tempfile.TemporaryDirectory(prefix="minio-") as folder:
        certificates = Path(tls.public).parent if tls else f"{folder}/certs"
        places = ["--address", "127.0.0.1:{port}", "--certs-dir", certificates]
        with _serving(program, "server", *places, f"{folder}/data", **settings) as url:
            yield _with_s3_bucket(_secured(url, tls))


@contextlib.contextmanager
def gcs(tls=None, composer="front"):
    with _serving(*_PYTHON, "tests.support.gcs_server", "{port}", composer, *tls or ()) as url:
        yield _with_gcs_bucket(_secured(url, tls))


@contextlib.contextmanager
def bare_gcs():
    """The emulator as users run it: no preconditions, and one request at a time."""
    options = ["--host=127.0.0.1", "--port={port}", "--in-memory", "--quiet"]
    with _serving(*_PYTHON, "gcp_storage_emulator", "start", *options) as url:
        yield _with_gcs_bucket(url)


@contextlib.contextmanager
def existing(scheme, url):
    """A server that something else started."""
    yield _with_s3_bucket(url) if scheme == "s3" else _with_gcs_bucket(url)


@contextlib.contextmanager
def far(service, delay=0.03, rate=90e6, faults=0):
    """`service` behind a slow proxy, which shares no interpreter with what is being measured."""
    module, *extra = ("proxy", faults) if faults else ("link",)
    settings = service.url, delay, rate, *extra
    with _serving(*_PYTHON, f"tests.support.{module}", *settings, "{port}") as url:
        yield service._replace(url=_secured(url, service.url.startswith("https:")))


def s3_client(url):
    """A plain botocore client, for looking at a store without going through fsio."""
    import botocore.config
    import botocore.session

    patient = botocore.config.Config(retries={"max_attempts": 10})
    return botocore.session.Session().create_client("s3", endpoint_url=url, config=patient)


def _secured(url, tls):
    return url.replace("http:", "https:") if tls else url


def _with_s3_bucket(url):
    with contextlib.closing(s3_client(url)) as client:
        if BUCKET not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
            client.create_bucket(Bucket=BUCKET)
    return Service("s3", url)


def _with_gcs_bucket(url):
    make_gcs_bucket(url, BUCKET)
    return Service("gs", url)


def make_gcs_bucket(url, name):
    body, headers = json.dumps({"name": name}).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/storage/v1/b?project=test", body, headers)
    try:
        urllib.request.urlopen(request).close()
    except urllib.error.HTTPError as error:
        if error.code != 409:
            raise


@contextlib.contextmanager
def _serving(*command, **variables):
    """Runs `command` with a free port in place of `{port}`, and gives its URL once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(word).replace("{port}", str(port)) for word in command]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, cwd=_ROOT, env=os.environ | variables, stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + 120
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
