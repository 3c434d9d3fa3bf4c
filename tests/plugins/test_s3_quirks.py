"""Imitations of the stores that speak S3's protocol with an accent. `make test-stores` has Ceph."""

import dataclasses

import pytest

import fsio
from fsio import checkpoint, registry, store
from fsio.conformance.races import number_in, state
from fsio.errors import AbortedError, InvalidArgumentError, UnimplementedError
from fsio.plugin import MIB
from fsio.plugins.s3_session import S3Options, S3Session
from tests.support import races
from tests.support.buckets import PART, leftovers, noise

WRITES = ("put_object", "complete_multipart_upload", "copy_object")


@pytest.fixture
def accent(s3_uri, configure, monkeypatch):
    """`accent(quirk)` has `quirk(send, operation, fields)` answer a new client."""
    call, calls = S3Session.call, []

    def install(quirk):
        def answer(session, operation, **fields):
            calls.append(operation)
            return quirk(lambda: call(session, operation, **fields), operation, fields)

        configure("s3")
        monkeypatch.setattr(S3Session, "call", answer)
        return calls

    return install


def faithful(send, operation, fields):
    return send()


def ignores_conditions_on_parts(send, operation, fields):
    if operation == "complete_multipart_upload":
        fields.pop("IfNoneMatch", None)
    return send()


def refuses_quotes(send, operation, fields):
    if operation in WRITES and "IfMatch" in fields:
        if '"' in fields["IfMatch"]:
            raise AbortedError("S3 answered 412 PreconditionFailed")
        fields["IfMatch"] = f'"{fields["IfMatch"]}"'
    return send()


def ceph(send, operation, fields):
    rest = lambda: refuses_quotes(send, operation, fields)  # noqa: E731
    return ignores_conditions_on_parts(rest, operation, fields)


def refuses_every_swap(send, operation, fields):
    if operation in WRITES and "IfMatch" in fields:
        raise AbortedError("S3 answered 412 PreconditionFailed")
    return send()


def ignores_swaps(send, operation, fields):
    if operation in WRITES:
        fields.pop("IfMatch", None)
    return send()


def has_no_conditions(send, operation, fields):
    if operation in WRITES and fields.keys() & {"IfMatch", "IfNoneMatch"}:
        raise UnimplementedError("S3 answered 501 NotImplemented")
    return send()


QUIRKS = {
    faithful: True,
    refuses_quotes: True,
    ignores_conditions_on_parts: False,
    ceph: False,
    refuses_every_swap: False,
    ignores_swaps: False,
    has_no_conditions: False,
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_conditions_are_claimed_only_if_they_hold(s3_uri, accent, quirk):
    accent(quirk)
    for line in "a", "b":
        with fsio.open(f"{s3_uri}/log", "a") as log:
            log.write(line)
    assert store.capabilities_at(f"{s3_uri}/model").conditional_writes == QUIRKS[quirk]
    for number in 1, 2:
        checkpoint.save(f"{s3_uri}/model", state(number), overwrite=True)
    assert (number_in(f"{s3_uri}/model"), fsio.read_bytes(f"{s3_uri}/log")) == (2, b"ab")
    assert (len(fsio.listdir(s3_uri)), leftovers(s3_uri)) == (3, [])


def test_the_trial_is_small_made_once_and_never_for_a_read(s3_uri, accent):
    checkpoint.save(f"{s3_uri}/old", state(1))
    calls = accent(faithful)
    with checkpoint.Manager(f"{s3_uri}/run") as manager:
        assert (number_in(f"{s3_uri}/old"), manager.steps()) == (1, [])
    assert set(calls) <= {"get_object", "head_object", "list_objects_v2"}
    calls.clear()
    for name in "ab":
        store.capabilities_at(f"{s3_uri}/{name}/model")
    assert len(calls) == 9


def test_races_on_ceph(s3_uri, accent):
    accent(ceph)
    assert sum(races.run(5, [s3_uri] * 2).values()) == 5


def directory_bucket(send, operation, fields):
    if operation.startswith("list") and fields.get("Prefix", "")[-1:] not in ("", "/"):
        raise InvalidArgumentError("S3 answered 400 InvalidRequest")
    found = send()
    return found | {key: found[key][::-1] for key in ("Contents", "CommonPrefixes") if key in found}


def test_a_directory_bucket_lists_only_whole_folders_in_any_order(s3_uri, accent):
    accent(directory_bucket)
    checkpoint.save(f"{s3_uri}/run/other", state(1))
    with checkpoint.Manager(f"{s3_uri}/run", keep_last=2) as manager:
        for step in 8, 9, 10:
            manager.save(step, state(step))
        assert manager.steps() == [9, 10]
    assert fsio.glob(f"{s3_uri}/r*/ck*.index") == [f"{s3_uri}/run/ckpt-{n}.index" for n in (10, 9)]
    assert [entry.name for entry in store.entries(f"{s3_uri}/run", "other.i")] == ["other.index"]


class EvenParts:
    """Cloudflare R2's rule."""

    def __init__(self):
        self.sizes = {}

    def __call__(self, send, operation, fields):
        sizes = self.sizes.setdefault(fields.get("UploadId"), {})
        if operation == "upload_part":
            sizes[fields["PartNumber"]] = fields["ContentLength"]
        elif operation == "complete_multipart_upload":
            *whole, last = (sizes[number] for number in sorted(sizes))
            if len(set(whole)) > 1 or last > max(whole, default=last):
                raise InvalidArgumentError("S3 answered 400 InvalidPart")
        return send()


def stream(uri, content, max_parts):
    filesystem = registry.resolve(uri)[0]
    filesystem.tuning = dataclasses.replace(filesystem.tuning, part_size=PART, max_parts=max_parts)
    with fsio.open(uri, "wb") as file:
        file.write(content)


@pytest.mark.parametrize(("quirk", "parts"), [(EvenParts(), 4), (faithful, 3)], ids=["r2", "s3"])
def test_a_long_streams_parts_grow_only_where_they_may(s3_uri, accent, quirk, parts):
    calls, content = accent(quirk), noise(3 * PART + 1)
    stream(f"{s3_uri}/file", content, max_parts=10)
    assert fsio.read_bytes(f"{s3_uri}/file") == content
    assert calls.count("upload_part") == parts + 3  # Those of the trial.
    assert leftovers(s3_uri) == []


def test_a_stream_too_long_for_even_parts_fails_at_once(s3_uri, accent):
    accent(EvenParts())
    with pytest.raises(fsio.ResourceExhaustedError, match="no stream of more than"):
        stream(f"{s3_uri}/file", bytes(3 * PART), max_parts=2)


def test_streams_to_r2_start_with_larger_parts(configure):
    configure("s3://on-r2", endpoint_url="https://account.r2.cloudflarestorage.com")
    assert store.tuning("s3://on-r2/file").stream_part_size == 32 * MIB


@pytest.mark.parametrize(
    ("host", "is_amazon"),
    [
        ("s3.amazonaws.com", True),
        ("s3-fips.dualstack.us-east-1.amazonaws.com", True),
        ("s3.cn-north-1.amazonaws.com.cn", True),
        ("s3express-usw2-az1.us-west-2.amazonaws.com", True),
        ("bucket.vpce-1a2b-3c.s3.us-east-1.vpce.amazonaws.com", True),
        ("s3-gateway-123.us-east-1.elb.amazonaws.com", False),
        ("s3-gateway-123.elb.us-east-1.amazonaws.com", False),
        ("ec2-203-0-113-5.compute-1.amazonaws.com:9000", False),
        ("s3.amazonaws.com.example.org", False),
    ],
)
def test_only_s3_itself_is_trusted_untried(host, is_amazon):
    options = S3Options(endpoint_url=f"https://{host}", anon=True)
    assert S3Session(options, lambda: pytest.fail("a request was sent")).is_amazon == is_amazon
