import base64
import hashlib
import json
import os
from datetime import UTC, datetime, timedelta

import google_crc32c
import pytest

import fsio
from fsio import checkpoint, store
from fsio.plugin import MIB, WriteOptions
from fsio.plugins.transport import Transport
from tests.support.buckets import (
    PART,
    changes,
    is_commit,
    key_of,
    leftovers,
    noise,
    s3_peer,
    write_parts,
)
from tests.support.proxy import Proxy, Reply
from tests.support.services import BUCKET

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.fixture(params=["s3", pytest.param("minio", marks=pytest.mark.real_server)])
def bucket_uri(request):
    return request.getfixturevalue(f"{request.param}_uri")


def error_reply(status, code, message="", headers=()):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Reply(status, body.encode(), headers)


def test_botocore_reads_what_we_write_and_the_reverse(bucket_uri):
    data, peer = noise(PART + 1), s3_peer()
    write_parts(f"{bucket_uri}/ours é+", [data[:PART], data[PART:]])
    assert (
        peer.get_object(Bucket=BUCKET, Key=f"{key_of(bucket_uri)}/ours é+")["Body"].read() == data
    )
    peer.put_object(Bucket=BUCKET, Key=f"{key_of(bucket_uri)}/theirs é+", Body=data)
    assert fsio.read_bytes(f"{bucket_uri}/theirs é+") == data


def test_every_body_carries_its_crc32c(bucket_uri, proxy):
    fsio.write_bytes(f"{bucket_uri}/whole", b"content")
    write_parts(f"{bucket_uri}/parts", [b"content"])
    expected = base64.b64encode(google_crc32c.Checksum(b"content").digest()).decode()
    sent = [r.headers["x-amz-checksum-crc32c"] for r in proxy.requests if r.method == "PUT"]
    assert sent == [expected, expected]


@pytest.mark.real_server
@pytest.mark.parametrize("write", [fsio.write_bytes, lambda uri, data: write_parts(uri, [data])])
def test_the_service_refuses_a_body_that_does_not_match(minio_uri, monkeypatch, write):
    monkeypatch.setattr("fsio.plugins.s3_session.crc32c", lambda data: 1)
    with pytest.raises(fsio.UnavailableError, match=r"(?i)checksum"):
        write(f"{minio_uri}/f", b"content")
    assert not fsio.exists(f"{minio_uri}/f")


def test_checksums_follow_the_setting_for_stores_that_refuse_them(bucket_uri, proxy, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    write_parts(f"{bucket_uri}/f", [b"content"])
    assert not [name for r in proxy.requests for name in r.headers if "checksum" in name.lower()]
    assert fsio.read_bytes(f"{bucket_uri}/f") == b"content"


@pytest.mark.parametrize(
    ("refused", "refusal"),
    [
        ("x-amz-checksum-algorithm", (501, "NotImplemented")),
        ("x-amz-checksum-crc32c", (400, "InvalidArgument")),
    ],
)
def test_a_store_that_refuses_checksums_gets_md5(bucket_uri, proxy, refusal, refused):
    reply = error_reply(*refusal, f"Unsupported header '{refused}'")
    proxy.fault = lambda request: reply if request.headers[refused] else None
    if refused.endswith(
        "crc32c"
    ):  # Or these servers would expect what the upload's start declared.
        fsio.write_bytes(f"{bucket_uri}/f", b"content")
    write_parts(f"{bucket_uri}/f", [b"content"])
    assert fsio.read_bytes(f"{bucket_uri}/f") == b"content"
    assert len(proxy.injected) == 1
    last = [request for request in proxy.requests if request.method == "PUT"][-1]
    assert base64.b64decode(last.headers["Content-MD5"]) == hashlib.md5(b"content").digest()


def test_a_store_that_refuses_conditions_has_them_checked_beforehand(s3_uri, proxy_for):
    def refuse(request):
        is_conditional = request.headers["If-Match"] or request.headers["If-None-Match"]
        return error_reply(501, "NotImplemented") if is_conditional and changes(request) else None

    proxy_for(s3_uri).fault = refuse
    for step in 1, 2:
        checkpoint.save(f"{s3_uri}/model", {"step": step}, overwrite=True)
    with pytest.raises(fsio.AlreadyExistsError):
        write_parts(f"{s3_uri}/model.index", [b"other"], create_only=True)
    assert checkpoint.load(f"{s3_uri}/model") == {"step": 2}


@pytest.mark.parametrize(
    ("bucket", "url"),
    [
        ("plain", "https://plain.s3.eu-west-1.amazonaws.com/a%20b/../c%2B"),
        ("with.dots", "https://s3.eu-west-1.amazonaws.com/with.dots/a%20b/../c%2B"),
    ],
)
def test_amazons_addresses_fit_its_certificates(bucket, url, configure, monkeypatch):
    def intercept(transport, method, url, *_):
        raise fsio.CancelledError(url)

    monkeypatch.setattr(Transport, "request", intercept)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    configure("s3", region_name="eu-west-1")
    with pytest.raises(fsio.CancelledError) as sent:
        fsio.stat(f"s3://{bucket}/a b/../c+")
    assert sent.value.message == url


@pytest.mark.parametrize("size", [10, 2 * PART + 1])
def test_a_copy_stays_on_the_server_and_keeps_the_metadata(bucket_uri, proxy, monkeypatch, size):
    monkeypatch.setattr("fsio.plugins.s3_client._COPY_PART", PART)
    data, peer, folder = noise(size), s3_peer(), key_of(bucket_uri)
    labels = {"ContentType": "text/csv", "Metadata": {"owner": "me"}}
    peer.put_object(Bucket=BUCKET, Key=f"{folder}/a", Body=data, **labels)
    proxy.reset()
    proxy.fail_next(500, when=lambda request: "partNumber=2" in request.target)
    fsio.copy(f"{bucket_uri}/a", f"{bucket_uri}/b")
    assert proxy.downloaded < 10_000
    assert sum("partNumber" in request.target for request in proxy.requests) == (size > PART) * 4
    copy = peer.get_object(Bucket=BUCKET, Key=f"{folder}/b")
    assert copy["Body"].read() == data
    assert copy["ContentType"] == "text/csv"
    assert {name.lower(): value for name, value in copy["Metadata"].items()}["owner"] == "me"
    with pytest.raises(fsio.AlreadyExistsError):
        store.copy(f"{bucket_uri}/a", f"{bucket_uri}/b", WriteOptions(create_only=True))
    assert leftovers(bucket_uri) == []


def test_a_copy_in_parts_never_mixes_two_versions(bucket_uri, proxy_for, monkeypatch):
    monkeypatch.setattr("fsio.plugins.s3_client._COPY_PART", PART)
    fsio.write_bytes(f"{bucket_uri}/a", noise(2 * PART + 1))
    other_writer = s3_peer()

    def replace_the_source(request):
        if "partNumber=3" in request.target:
            key = f"{key_of(bucket_uri)}/a"
            other_writer.put_object(Bucket=BUCKET, Key=key, Body=bytes(2 * PART + 1))

    proxy_for(bucket_uri).fault = replace_the_source
    with pytest.raises(fsio.AbortedError):
        fsio.copy(f"{bucket_uri}/a", f"{bucket_uri}/b")
    assert fsio.listdir(bucket_uri) == ["a"]
    assert leftovers(bucket_uri) == []


def test_the_ranges_of_a_file_share_a_signature_until_it_is_refused(bucket_uri, proxy):
    fsio.write_bytes(f"{bucket_uri}/f", noise(MIB))
    with fsio.open_random_access(f"{bucket_uri}/f") as file:
        proxy.reset()
        for offset in range(900_000, 400_000, -100_000):
            if offset == 600_000:
                proxy.fail_next(error_reply(403, "RequestTimeTooSkewed"))
            assert file.read(offset, 10) == noise(MIB)[offset : offset + 10]
    calls = [request.headers["amz-sdk-invocation-id"] for request in proxy.requests]
    assert [calls.index(call) for call in calls] == [0, 0, 0, 0, 4, 4]


def test_an_error_inside_a_200_is_not_a_commit(bucket_uri, proxy):
    proxy.fail_next(error_reply(200, "InternalError"), when=is_commit)
    write_parts(f"{bucket_uri}/f", [b"content"])
    assert fsio.read_bytes(f"{bucket_uri}/f") == b"content"
    assert len(proxy.injected) == 1


def test_a_200_that_breaks_off_before_its_verdict_is_not_a_commit(bucket_uri, proxy):
    proxy.fail_next(Reply(200, b""), Reply(200, b"  \n"), when=is_commit)
    write_parts(f"{bucket_uri}/f", [b"content"])
    assert fsio.read_bytes(f"{bucket_uri}/f") == b"content"


def test_a_conflict_between_conditional_writes_is_retried(bucket_uri, proxy):
    proxy.fail_next(error_reply(409, "ConditionalRequestConflict"))
    store.put(f"{bucket_uri}/f", [b"content"], WriteOptions(create_only=True))
    assert fsio.read_bytes(f"{bucket_uri}/f") == b"content"


def test_a_batch_delete_reports_each_key_and_retries_what_may_pass(bucket_uri, proxy):
    for name in "abc":
        fsio.write_bytes(f"{bucket_uri}/{name}", b"")
    failures = "".join(
        f"<Error><Key>{key_of(bucket_uri)}/{name}</Key><Code>{code}</Code></Error>"
        for name, code in [("a", "AccessDenied"), ("b", "InternalError")]
    )
    proxy.fail_next(Reply(200, f"<DeleteResult>{failures}</DeleteResult>".encode()))
    failed = store.delete([f"{bucket_uri}/{name}" for name in "abc"])
    assert {uri: type(e) for uri, e in failed.items()} == {
        f"{bucket_uri}/a": fsio.PermissionDeniedError
    }
    assert not fsio.exists(f"{bucket_uri}/b")


def test_a_store_with_no_batch_delete_gets_single_ones(bucket_uri, proxy):
    for name in "ab":
        fsio.write_bytes(f"{bucket_uri}/{name}", b"")
    proxy.fail_next(error_reply(501, "NotImplemented"))
    assert store.delete([f"{bucket_uri}/a", f"{bucket_uri}/b"]) == {}
    assert not fsio.exists(bucket_uri)


def test_a_batch_holds_at_most_a_thousand_keys(bucket_uri, proxy):
    assert store.delete([f"{bucket_uri}/{number}" for number in range(1002)]) == {}
    assert [request.method for request in proxy.requests] == ["POST", "POST"]


@pytest.mark.real_server
def test_names_may_hold_control_characters(minio_uri):
    names = ["a\nb", "a\x01b", "a\tb"]
    for name in names:
        fsio.write_bytes(f"{minio_uri}/{name}", b"")
    assert sorted(fsio.listdir(minio_uri)) == sorted(names)
    fsio.rmtree(minio_uri)
    assert not fsio.exists(minio_uri)


def test_an_empty_page_is_not_the_end_of_a_listing(s3_uri, proxy_for):
    page = "<ListBucketResult><IsTruncated>{}</IsTruncated>{}</ListBucketResult>"
    empty = page.format("true", "<NextContinuationToken>t</NextContinuationToken>")
    last = page.format("false", "<Contents><Key>a/b</Key><Size>1</Size><ETag>e</ETag></Contents>")
    proxy_for(s3_uri).fail_next(404, Reply(200, empty.encode()), Reply(200, last.encode()))
    assert fsio.isdir(f"s3://{BUCKET}/a")


def test_a_bucket_in_another_region_is_followed_there(s3_uri, proxy_for):
    proxy = proxy_for(s3_uri)
    proxy.fail_next(
        error_reply(301, "PermanentRedirect", "", [("x-amz-bucket-region", "eu-west-1")])
    )
    fsio.write_bytes(f"{s3_uri}/f", noise(MIB))
    assert fsio.read_bytes(f"{s3_uri}/f") == noise(MIB)
    assert all("/eu-west-1/" in request.headers["Authorization"] for request in proxy.requests[1:])


def test_options_reach_every_request_that_takes_them(s3_uri, proxy_for, configure):
    proxy = proxy_for(s3_uri)
    customer_key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    configure("s3", requester_pays=True, s3_additional_kwargs=customer_key)
    write_parts(f"{s3_uri}/a", [b"content"])
    fsio.copy(f"{s3_uri}/a", f"{s3_uri}/b")
    assert fsio.read_bytes(f"{s3_uri}/b") == b"content"
    for request in proxy.requests:
        assert request.headers["x-amz-request-payer"] == "requester"
        if "list-type" not in request.target:
            assert request.headers["x-amz-server-side-encryption-customer-key"]
        if request.headers["x-amz-copy-source"]:
            assert request.headers["x-amz-copy-source-server-side-encryption-customer-key"]


def test_a_misspelt_parameter_is_refused_and_not_dropped(configure):
    configure("s3", s3_additional_kwargs={"ServerSideEncrytion": "AES256"})
    with pytest.raises(fsio.InvalidArgumentError, match="ServerSideEncrytion"):
        fsio.write_bytes("s3://bucket/f", b"")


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
