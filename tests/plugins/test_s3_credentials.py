import json
import os
from datetime import UTC, datetime, timedelta

import pytest

import fsio
from fsio import store
from fsio.plugin import MIB
from tests.support.buckets import (
    error_reply,
)
from tests.support.proxy import Proxy, Reply
from tests.support.services import BUCKET

pytestmark = pytest.mark.usefixtures("quick_retries")


class TestCredentials:
    @pytest.fixture
    def proxy(self, s3_uri, proxy_for):
        return proxy_for(s3_uri)

    @pytest.fixture
    def no_keys(self, monkeypatch, tmp_path):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            if name not in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED"):
                monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))

    def test_a_bucket_has_its_own(self, s3_uri, proxy, configure):
        configure(f"s3://{BUCKET}", key="mine", secret="my-secret", token="my-token")
        fsio.write_bytes(f"{s3_uri}/f", b"")
        assert "Credential=mine/" in proxy.requests[0].headers["Authorization"]
        assert proxy.requests[0].headers["X-Amz-Security-Token"] == "my-token"

    def test_a_profile_supplies_them(self, s3_uri, proxy, no_keys, configure, tmp_path):
        (tmp_path / "credentials").write_text(
            "[p]\naws_access_key_id=id\naws_secret_access_key=s\n"
        )
        configure("s3", profile="p")
        fsio.write_bytes(f"{s3_uri}/f", b"")
        assert "Credential=id/" in proxy.requests[0].headers["Authorization"]

    @pytest.mark.parametrize("minutes_left", [1, -1])
    def test_they_are_fetched_anew_near_expiry(
        self, s3_uri, proxy, no_keys, tmp_path, minutes_left
    ):
        expiry = datetime.now(UTC) + timedelta(minutes=minutes_left)
        fields = {"Version": 1, "SecretAccessKey": "secret", "Expiration": expiry.isoformat()}
        (tmp_path / "config").write_text(f"[default]\ncredential_process=cat {tmp_path}/keys\n")
        for key in "first", "second":
            (tmp_path / "keys").write_text(json.dumps(fields | {"AccessKeyId": key}))
            if minutes_left < 0:
                with pytest.raises(fsio.UnauthenticatedError, match="expired"):
                    fsio.write_bytes(f"{s3_uri}/f", b"")
            else:
                fsio.write_bytes(f"{s3_uri}/f", b"")
                assert f"Credential={key}/" in proxy.requests[-1].headers["Authorization"]

    def test_an_expired_token_is_named_though_head_has_no_body(self, s3_uri, proxy):
        proxy.fault = lambda request: error_reply(400, "ExpiredToken")
        with pytest.raises(fsio.UnauthenticatedError, match="ExpiredToken"):
            fsio.exists(f"{s3_uri}/f")

    @pytest.mark.parametrize("code", ["InvalidAccessKeyId", "SignatureDoesNotMatch"])
    def test_a_wrong_key_says_so_though_head_has_no_body(self, s3_uri, proxy, code):
        proxy.fault = lambda request: error_reply(403, code)
        with pytest.raises(fsio.UnauthenticatedError, match=rf"{code}.*source: env"):
            fsio.exists(f"{s3_uri}/f")

    @pytest.mark.parametrize("call", [fsio.stat, fsio.read_bytes])
    def test_a_rotated_file_is_read_again(self, s3_uri, proxy, no_keys, tmp_path, call):
        keys = "[default]\naws_access_key_id={}\naws_secret_access_key=secret\n"
        (tmp_path / "credentials").write_text(keys.format("old"))
        fsio.write_bytes(f"{s3_uri}/f", b"content")
        (tmp_path / "credentials").write_text(keys.format("new"))
        expired = error_reply(400, "ExpiredToken")
        proxy.fault = lambda r: expired if "=old/" in r.headers["Authorization"] else None
        assert call(f"{s3_uri}/f")
        assert "=new/" in proxy.requests[-1].headers["Authorization"]

    @pytest.fixture(params=["container", "instance"])
    def issuer(self, request, s3_uri, proxy_for, no_keys, monkeypatch, configure, tls):
        """A server that gives out keys with five minutes to run, after its `faults`."""

        def answer(asked):
            if server.faults:
                return server.faults.pop()
            expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
            keys = {"AccessKeyId": "issued", "SecretAccessKey": "s", "Token": "t"}
            body = json.dumps(keys | {"Expiration": expiry})
            return Reply(200, (body if asked.target.endswith("/role") else "role").encode())

        monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
        configure("s3", verify=tls.authority)
        with Proxy("") as server:
            server.fault, server.faults, server.store = answer, [], proxy_for(s3_uri, tls)
            if request.param == "container":
                monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{server.url}/role")
            else:
                monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
                monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
            yield server

    def test_a_busy_credential_server_is_waited_for(self, s3_uri, issuer):
        issuer.faults = [503] * 4
        fsio.write_bytes(f"{s3_uri}/f", b"")
        assert "=issued/" in issuer.store.requests[-1].headers["Authorization"]

    def test_keys_serve_to_their_end_while_their_server_is_down(self, s3_uri, issuer):
        fsio.write_bytes(f"{s3_uri}/f", b"content")
        issuer.faults = [503] * 1000
        assert fsio.read_bytes(f"{s3_uri}/f") == b"content"
        assert len(issuer.faults) < 1000

    def test_a_credential_server_that_refuses_is_not_waited_for(self, s3_uri, issuer):
        issuer.faults = [403] * 1000
        with pytest.raises(fsio.UnauthenticatedError):
            fsio.exists(s3_uri)
        assert len(issuer.requests) <= 3

    def test_none_are_sought_before_the_first_request(self, s3_uri, no_keys, configure):
        configure("s3", profile="absent")
        assert store.capabilities(s3_uri).conditional_writes
        with pytest.raises(fsio.UnauthenticatedError, match="absent"):
            fsio.exists(s3_uri)

    def test_anonymous_requests_are_not_signed(self, s3_uri, proxy, configure):
        configure("s3", anon=True)
        fsio.exists(s3_uri)
        assert {request.headers["Authorization"] for request in proxy.requests} == {None}

    def test_an_emulator_causes_no_search_for_an_instance_role(self, proxy, no_keys, monkeypatch):
        proxy.fault = lambda request: 404
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", proxy.url)
        monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        with pytest.raises(fsio.UnauthenticatedError, match="AWS_ACCESS_KEY_ID"):
            fsio.exists("s3://bucket/f")
        assert proxy.requests == []

    @pytest.mark.parametrize("token", ["my-token", "my-token\nmore"])
    def test_errors_never_quote_them(self, s3_uri, proxy, configure, token):
        configure("s3", key="mine", secret="my-secret", token=token)
        proxy.fault = lambda request: error_reply(400, "InvalidToken", "my-token is not my-secret")
        with pytest.raises(fsio.Error) as raised:
            fsio.read_bytes(f"{s3_uri}/f")
        assert "my-" not in str(raised.value)
        assert raised.value.__cause__ is None

    @pytest.mark.real_server
    @pytest.mark.parametrize("write", [False, True])
    def test_a_wrong_secret_is_not_a_missing_file(self, minio_uri, configure, write):
        configure("s3", key=os.environ["AWS_ACCESS_KEY_ID"], secret="wrong")
        with pytest.raises(fsio.UnauthenticatedError, match="SignatureDoesNotMatch"):
            if write:  # The server hangs up while this is still being sent.
                fsio.write_bytes(f"{minio_uri}/f", bytes(8 * MIB))
            else:
                fsio.read_bytes(f"{minio_uri}/f")
