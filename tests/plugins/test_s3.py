import base64
import hashlib

import google_crc32c
import pytest

import fsio
from fsio import checkpoint, store
from fsio.plugin import MIB, WriteOptions
from fsio.plugins.transport import Transport
from tests.support.buckets import (
    PART,
    changes,
    error_reply,
    is_commit,
    key_of,
    leftovers,
    noise,
    s3_peer,
    write_parts,
)
from tests.support.proxy import Reply
from tests.support.services import BUCKET

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.fixture(params=["s3", pytest.param("minio", marks=pytest.mark.real_server)])
def bucket_uri(request):
    return request.getfixturevalue(f"{request.param}_uri")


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
