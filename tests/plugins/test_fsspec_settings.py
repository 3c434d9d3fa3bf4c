"""The settings of s3fs and gcsfs, as `s3://` and `gs://` inherit them."""

import json
import os
import subprocess
import sys

import fsspec.config
import pytest

import fsio
from fsio.plugins.fsspec_settings import GCSFS, S3FS, Settings
from tests.support.environment import NOWHERE

KMS = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "k"}


@pytest.fixture
def settle(monkeypatch):
    return lambda protocol, **settings: monkeypatch.setitem(fsspec.config.conf, protocol, settings)


def run(program, folder, **variables):
    environment = os.environ | {"FSSPEC_CONFIG_DIR": str(folder), **variables}
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


@pytest.mark.parametrize("place", ["variable", "file"])
def test_a_program_that_never_imports_fsspec(gcs_uri, tmp_path, place):
    url, variables = os.environ["STORAGE_EMULATOR_HOST"], {"STORAGE_EMULATOR_HOST": NOWHERE}
    if place == "file":
        (tmp_path / "conf").mkdir()
        (tmp_path / "conf/gcs.ini").write_text(f"[gcs]\nendpoint_url = {url}\ntoken = anon\n")
    else:
        variables["FSSPEC_GS"] = json.dumps({"endpoint_url": url})
    run(f"import fsio; fsio.write_bytes('{gcs_uri}/f', b'here')", tmp_path / "conf", **variables)
    assert fsio.read_bytes(f"{gcs_uri}/f") == b"here"


def test_fsspec_is_not_imported_where_it_has_no_settings(gcs_uri, tmp_path):
    program = f"import fsio, sys; fsio.exists('{gcs_uri}'); print('fsspec' in sys.modules)"
    assert run(program, tmp_path / "absent") == "False\n"


def test_settings_made_after_the_first_request_count(s3_uri, proxy_for, settle, monkeypatch):
    proxy = proxy_for(s3_uri)
    fsio.write_bytes(f"{s3_uri}/plain", b"")
    settle(
        "s3",
        client_kwargs={"endpoint_url": proxy.url, "aws_access_key_id": "ann"},
        secret="hers",
        s3_additional_kwargs={"ServerSideEncryption": "AES256"},
    )
    fsio.write_bytes(f"{s3_uri}/encrypted", b"")
    headers = proxy.requests[-1].headers
    assert headers["x-amz-server-side-encryption"] == "AES256"
    assert "Credential=ann/" in headers["Authorization"]


@pytest.mark.parametrize(
    ("settings", "given", "options"),
    [
        ({"anon": "False", "secret": 123}, {}, {"anon": False, "secret": "123"}),
        ({"username": "u", "password": "p"}, {}, {"key": "u", "secret": "p"}),
        ({"key": "u", "secret": "p", "token": "t"}, {"profile": "lab"}, {"profile": "lab"}),
        ({"anon": True}, {"key": "u", "secret": "p"}, {"key": "u", "secret": "p"}),
        ({"endpoint_url": "a"}, {"endpoint_url": "b"}, {"endpoint_url": "b"}),
        ({"client_kwargs": '{"verify": "/ca.pem"}'}, {}, {"verify": "/ca.pem"}),
        ({"config_kwargs": {"s3": {"addressing_style": "path"}}}, {}, {"addressing_style": "path"}),
        ({"config_kwargs": {"signature_version": "s3v4", "retries": {"mode": "x"}}}, {}, {}),
        ({"default_block_size": 1, "session": None}, {}, {}),
        (
            {"s3_additional_kwargs": KMS},
            {"s3_additional_kwargs": {"StorageClass": "GLACIER"}},
            {"s3_additional_kwargs": KMS | {"StorageClass": "GLACIER"}},
        ),
        (
            {"s3_additional_kwargs": KMS},
            {"s3_additional_kwargs": {"SSECustomerKey": "c"}},
            {"s3_additional_kwargs": {"SSECustomerKey": "c"}},
        ),
    ],
)
def test_what_s3_inherits(settle, settings, given, options):
    settle("s3", **settings)
    assert Settings(S3FS, given).options() == options


def test_what_gcs_inherits(settle):
    settle("gs", project="first", token={"type": "service_account"}, consistency="md5")
    settle("gcs", project="second", requester_pays="true", session_kwargs={"trust_env": True})
    expected = {"project": "second", "token": {"type": "service_account"}, "requester_pays": True}
    assert Settings(GCSFS, {}).options() == expected


@pytest.mark.parametrize(
    ("scheme", "settings", "named"),
    [
        ("s3", {"config_kwargs": {"proxies": {"https": "hunter2"}}}, "proxies"),
        ("s3", {"config_kwargs": {"client_cert": "hunter2"}}, "client_cert"),
        ("s3", {"config_kwargs": {"s3": {"use_accelerate_endpoint": True}}}, "accelerate"),
        ("s3", {"session": object()}, "session"),
        ("s3", {"secret": "hunter2", "password": "other"}, "two values"),
        ("s3", {"client_kwargs": "hunter2"}, "JSON object"),
        ("s3", {"anon": "perhaps"}, "anon"),
        ("gs", {"access": "read_only"}, "access"),
        ("gs", {"session_kwargs": {"proxy": "hunter2"}}, "proxy"),
        ("gs", {"from_the_future": 1}, "from_the_future"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settle, configure, scheme, settings, named):
    settle(scheme, **settings)
    with pytest.raises(fsio.InvalidArgumentError, match=named) as refusal:
        fsio.exists(f"{scheme}://bucket/file")
    assert "hunter2" not in str(refusal.value)


def test_the_settings_can_be_set_aside(gcs_uri, settle, configure):
    settle("gs", access="read_only", endpoint_url=NOWHERE)
    configure("gs", fsspec_config=False)
    assert not fsio.exists(gcs_uri)
