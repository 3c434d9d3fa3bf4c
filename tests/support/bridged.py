"""Real fsspec backends on real servers: the `via_*_uri` fixtures.

Each backend gets its settings as a user's would, so that child processes reach it too.
"""

import base64
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import fsio
from tests.support.services import _ROOT, BUCKET, _serving

_NOBODY = 65534


def _program(name, folder):
    found = shutil.which(name, path=_ROOT / ".tools" / folder) or shutil.which(name)
    assert found, f"{name} is neither in .tools nor on PATH: `make test-bridge` installs it"
    return found


@contextlib.contextmanager
def _configured(protocol, **settings):
    import fsspec.config

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, protocol, settings)
        patch.setenv(f"FSSPEC_{protocol.upper()}", json.dumps(settings))
        yield


@pytest.fixture(scope="session")
def sshd():
    """A folder that OpenSSH serves. Its one account exists only for it, and is never root."""
    with tempfile.TemporaryDirectory(prefix="sshd-") as folder:
        for key in "host", "user":
            keygen = [_program("ssh-keygen", "ssh/bin"), "-q", "-t", "ed25519", "-N", ""]
            subprocess.run([*keygen, "-f", f"{folder}/{key}"], check=True)
        uid, gid = (os.getuid(), os.getgid()) if os.getuid() else (_NOBODY, _NOBODY)
        Path(folder, "passwd").write_text(f"tests:x:{uid}:{gid}::{folder}:/bin/sh\n")
        Path(folder, "group").write_text(f"tests:x:{gid}:\n")
        for path in folder, *Path(folder).iterdir():
            os.chown(path, uid, gid)
        program = Path(_program("sshd", "ssh/bin"))
        command = (
            [] if os.getuid() else f"setpriv --reuid={uid} --regid={gid} --clear-groups".split()
        )
        command += ["env", f"LD_PRELOAD={program.parents[1]}/lib/libnss_wrapper.so"]
        command += [f"NSS_WRAPPER_{name.upper()}={folder}/{name}" for name in ("passwd", "group")]
        command += [program, "-De", "-f", os.devnull]
        settings = [
            "ListenAddress=127.0.0.1:{port}",
            f"HostKey={folder}/host",
            f"AuthorizedKeysFile={folder}/user.pub",
            "Subsystem=sftp internal-sftp",
            *["PidFile=none", "StrictModes=no", "PerSourcePenalties=no", "MaxStartups=100"],
        ]
        login = {"key_filename": f"{folder}/user", "allow_agent": False, "look_for_keys": False}
        with (
            _serving(*command, *(f"-o{setting}" for setting in settings)) as url,
            _configured("sftp", **login),
        ):
            yield f"sftp://tests@{urlsplit(url).netloc}{folder}"


@pytest.fixture(scope="session")
def azurite():
    import adlfs

    key = base64.b64encode(b"only for tests").decode()
    command = [_program("azurite-blob", "azurite/node_modules/.bin"), "--disableTelemetry"]
    command += ["--blobHost", "127.0.0.1", "--blobPort", "{port}", "--silent"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck"]
    with _serving(*command, AZURITE_ACCOUNTS=f"tests:{key}") as url:
        connection = f"AccountName=tests;AccountKey={key};BlobEndpoint={url}/tests"
        with _configured("abfs", connection_string=connection):
            adlfs.AzureBlobFileSystem().mkdir(BUCKET)
            yield f"abfs://{BUCKET}"


@pytest.fixture(scope="session")
def fsspec_entry_points(tmp_path_factory):
    """Gives child processes the schemes `s3fs://` and `gcsfs://`."""
    info = tmp_path_factory.mktemp("site") / "bridged-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: bridged\n")
    points = "[fsio.filesystems]\ns3fs = s3fs:S3FileSystem\ngcsfs = gcsfs:GCSFileSystem\n"
    (info / "entry_points.txt").write_text(points)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
        yield


@pytest.fixture
def via_sftp_uri(sshd):
    fsio.mkdir(uri := f"{sshd}/{uuid.uuid4().hex}")
    return uri


@pytest.fixture
def via_adlfs_uri(azurite):
    return f"{azurite}/{uuid.uuid4().hex}"


@pytest.fixture
def via_s3fs_uri(minio_uri, fsspec_entry_points):
    import s3fs

    fsio.register("s3fs", s3fs.S3FileSystem(endpoint_url=os.environ["AWS_ENDPOINT_URL"]))
    return minio_uri.replace("s3", "s3fs", 1)


@pytest.fixture
def via_gcsfs_uri(gcs_uri, fsspec_entry_points, monkeypatch):
    import gcsfs

    monkeypatch.setenv("FSSPEC_GS_TOKEN", "anon")
    fsio.register("gcsfs", gcsfs.GCSFileSystem(token="anon"))
    return gcs_uri.replace("gs", "gcsfs", 1)
