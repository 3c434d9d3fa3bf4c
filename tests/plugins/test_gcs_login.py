"""GCS as it is reached in earnest: over TLS, signed in, and trusted to keep its conditions."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import fsio
from fsio import checkpoint
from tests.support.buckets import write_parts
from tests.support.proxy import LOST, Proxy, Reply

pytestmark = pytest.mark.usefixtures("quick_retries")


def as_json(status, content):
    headers = [("Content-Type", "application/json"), ("Metadata-Flavor", "Google")]
    return Reply(status, json.dumps(content).encode(), headers)


def issuing(server):
    """Makes `server` give out tokens that last `server.lifetime`, after its `faults`."""

    def answer(request):
        if server.faults:
            return server.faults.pop()
        token = {"access_token": "issued", "expires_in": server.lifetime}
        return as_json(200, token | {"email": "machine@example.com"})

    server.fault, server.faults, server.lifetime = answer, [], 3600
    return server


@pytest.fixture
def service_front(gcs_uri, tls, configure, monkeypatch, tmp_path):
    """The store, which is not known to be an emulator, on a machine with no credentials."""
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setattr("gcsfs.credentials.GoogleCredentials.tokens", {}, raising=False)
    monkeypatch.setattr("google.auth._exponential_backoff.time", SimpleNamespace(sleep=id))
    with Proxy(os.environ["STORAGE_EMULATOR_HOST"], tls=tls) as front:
        front.configure = lambda **options: configure(
            "gs", endpoint_url=front.url, verify=tls.authority, **options
        )
        front.tokens = lambda: {request.headers["Authorization"] for request in front.requests}
        front.configure()
        yield front


@pytest.fixture(scope="module")
def private_key():
    pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(*pkcs8, serialization.NoEncryption()).decode()


@pytest.fixture
def token_server(service_front, private_key, tls, tmp_path, monkeypatch):
    with Proxy("", tls=tls) as server:
        account = {"type": "service_account", "client_email": "me@example.com", "project_id": "a"}
        key = account | {"private_key": private_key, "token_uri": server.url}
        (tmp_path / "key.json").write_text(json.dumps(key))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
        yield issuing(server)


@pytest.fixture
def metadata_server(service_front, monkeypatch):
    with Proxy("") as server:
        host = server.url.removeprefix("http://")
        monkeypatch.setenv("GCE_METADATA_IP", host)
        monkeypatch.setattr("google.auth.compute_engine._metadata._GCE_METADATA_HOST", host)
        monkeypatch.setattr("google.auth.compute_engine._metadata._NO_GCE_CHECK", False)
        monkeypatch.delenv("NO_GCE_CHECK")
        yield issuing(server)


def test_conditions_are_left_to_the_service(gcs_uri, service_front, token_server):
    service_front.fail_next(LOST, when=lambda request: "/compose" in request.target)
    write_parts(f"{gcs_uri}/f", [b"con", b"tent"], create_only=True)
    assert [request.method for request in service_front.requests[:4]] == ["POST"] * 4
    with pytest.raises(fsio.AlreadyExistsError):
        write_parts(f"{gcs_uri}/f", [b"other"], create_only=True)
    for step in 1, 2:
        checkpoint.save(f"{gcs_uri}/model", {"step": step}, overwrite=True)
    assert checkpoint.load(f"{gcs_uri}/model") == {"step": 2}
    assert (service_front.tokens(), len(token_server.requests)) == ({"Bearer issued"}, 1)


def test_a_busy_token_server_is_waited_for(gcs_uri, service_front, token_server):
    token_server.faults = [502, 503] * 10
    fsio.write_bytes(f"{gcs_uri}/f", b"")
    assert service_front.tokens() == {"Bearer issued"}


def test_a_token_serves_to_its_end_while_its_server_is_down(gcs_uri, token_server):
    token_server.lifetime = 200
    fsio.write_bytes(f"{gcs_uri}/f", b"content")
    token_server.faults = [503] * 1000
    assert fsio.read_bytes(f"{gcs_uri}/f") == b"content"
    assert len(token_server.faults) < 1000


def test_a_wrong_key_says_so(gcs_uri, service_front, token_server):
    token_server.faults = [as_json(400, {"error": "invalid_grant"})]
    with pytest.raises(fsio.UnauthenticatedError, match=r"rejects the key \(invalid_grant\)"):
        fsio.exists(gcs_uri)
    assert service_front.requests == []


def test_another_project_keeps_the_login(gcs_uri, service_front, token_server):
    service_front.configure(project="b", requester_pays=True)
    fsio.write_bytes(f"{gcs_uri}/f", b"")
    assert service_front.tokens() == {"Bearer issued"}
    assert "userProject=b" in service_front.requests[0].target


@pytest.mark.parametrize("is_named", [True, False])
def test_a_bad_key_file_does_not_mean_anonymous(gcs_uri, service_front, monkeypatch, is_named):
    path = Path(os.environ["CLOUDSDK_CONFIG"], "application_default_credentials.json")
    if is_named:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", f"{path}.absent")
    else:
        path.write_text("{")
    with pytest.raises(fsio.UnauthenticatedError, match="GOOGLE_APPLICATION_CREDENTIALS"):
        fsio.exists(gcs_uri)


def test_a_metadata_server_that_starts_late_is_waited_for(gcs_uri, service_front, metadata_server):
    metadata_server.faults = [503] * 20
    fsio.write_bytes(f"{gcs_uri}/f", b"")
    assert service_front.tokens() == {"Bearer issued"}


def test_a_machine_with_no_account_is_anonymous_only_until_it_has_one(
    gcs_uri, service_front, metadata_server
):
    metadata_server.faults = [404] * 1000
    fsio.write_bytes(f"{gcs_uri}/f", b"content")
    service_front.fault = lambda request: None if request.headers["Authorization"] else 401
    with pytest.raises(fsio.UnauthenticatedError, match="anonymous, as no Google credentials"):
        fsio.read_bytes(f"{gcs_uri}/f")
    metadata_server.faults = []
    assert fsio.read_bytes(f"{gcs_uri}/f") == b"content"
