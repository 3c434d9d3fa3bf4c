import hashlib
import json

import numpy as np
import pytest
import safetensors.numpy

import fsio
from fsio import checkpoint
from fsio.checkpoint.tools import copying
from fsio.plugin import MIB
from tests.support.buckets import noise
from tests.support.proxy import Reply, ranged

pytestmark = pytest.mark.usefixtures("quick_retries")

MODEL = "hf://org/model"


def weights(name, value, size=MIB // 4):
    return safetensors.numpy.save({name: np.full(size, value, np.float32)})


def sharded(value):
    names = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("ab", 1)}
    return {
        "config.json": b"{}",
        "model.safetensors.index.json": json.dumps({"weight_map": names}).encode(),
        **{file: weights(name, value) for name, file in names.items()},
    }


def values(uri):
    return {name: set(array.tolist()) for name, array in checkpoint.load(uri).items()}


def test_it_is_a_folder(hub):
    files = {"a.txt": b"small", "b é#?%.bin": noise(100_000), "c/d/e.bin": b"", "f.txt": b""}
    hub.push("datasets/org/data", files)
    top = "hf://datasets/org/data"
    assert list(fsio.walk(top)) == [
        (top, ["c"], ["a.txt", "b é#?%.bin", "f.txt"]),
        (f"{top}/c", ["d"], []),
        (f"{top}/c/d", [], ["e.bin"]),
    ]
    assert {name: fsio.read_bytes(f"{top}/{name}") for name in files} == files
    assert fsio.glob(f"{top}/*.txt") == [f"{top}/a.txt", f"{top}/f.txt"]
    assert [fsio.isdir(top + name) for name in ("", "/", "/c/", "/a.txt")] == [1, 1, 1, 0]
    assert not fsio.exists(f"{top}/absent") and not fsio.exists("hf://org/data")
    assert fsio.stat(f"{top}/b é#?%.bin").sha256 == hashlib.sha256(noise(100_000)).hexdigest()
    assert fsio.stat(f"{top}/a.txt").sha256 is None
    with pytest.raises(fsio.UnimplementedError, match="read-only"):
        checkpoint.save(f"{top}/new", {"step": 1})


def test_revisions_and_subfolders(hub):
    old = hub.push("org/model", sharded(1))
    hub.push("org/model", sharded(2) | {"vae/model.safetensors": weights("v", 5)})
    hub.push("org/model", sharded(3), "refs/pr/7")
    hub.push("org/model", sharded(4), "try/this")
    for value, end in enumerate([f"@{old}", "/", "@refs/pr/7", "@try%2Fthis/"], 1):
        assert values(MODEL + end) == {"a": {value}, "b": {value}}
    assert values("hf://models/org/model@main/vae") == {"v": {5}}


def test_a_push_at_any_moment_of_a_load_never_mixes_revisions(hub):
    hub.push("org/model", sharded(0))
    values(MODEL)
    for moment in range(1, len(hub.site.requests)):
        hub.site.requests.clear()

        def push_meanwhile(request, moment=moment):
            if len(hub.site.requests) == moment + 1:
                hub.push("org/model", sharded(moment))
            return hub.answer(request)

        hub.site.fault = push_meanwhile
        assert values(MODEL) == {"a": {moment - 1}, "b": {moment - 1}}


def test_an_open_file_outlives_its_signed_address_and_a_push(hub):
    hub.push("org/model", {"f.bin": noise(MIB)})
    with fsio.open_random_access(f"{MODEL}/f.bin") as file:
        assert file.read(200_000, 9) == noise(MIB)[200_000:200_009]
        assert len(hub.site.requests) == 1
        hub.signature = "second"
        hub.push("org/model", {"f.bin": bytes(MIB)})
        assert file.read(0, MIB) == noise(MIB)
    assert len(hub.site.requests) == 2


def test_a_mirror_may_serve_files_itself_and_describe_them_only_to_a_head(hub):
    def mirror(request):
        commit, files = hub.commits["org/model", request.target.split("/")[4]]
        facts = [("X-Repo-Commit", commit), ("ETag", hashlib.sha256(files["f.bin"]).hexdigest())]
        return ranged(request, files["f.bin"], facts if request.method == "HEAD" else ())

    hub.site.fault = mirror
    hub.push("org/model", {"f.bin": noise(MIB)})
    with fsio.open_random_access(f"{MODEL}/f.bin") as file:
        assert file.stat.sha256 == hashlib.sha256(noise(MIB)).hexdigest()
        hub.push("org/model", {"f.bin": bytes(MIB)})
        assert file.read(0, MIB) == noise(MIB)


def test_a_look_reads_only_headers(hub):
    hub.push("org/model", sharded(1))
    with checkpoint.open(MODEL) as reader:
        assert sorted(reader.tensors) == ["a", "b"]
    assert [request.headers["Range"] for request in hub.cdn.requests] == ["bytes=0-65535"] * 2


def test_verify_checks_the_published_hash(hub):
    files = sharded(1)
    hub.push("org/model", files)
    told = []
    report = checkpoint.verify(MODEL, progress=lambda *counts: told.append(counts))
    assert (report.findings, report.unchecked, report.nbytes) == ([], [], 2 * MIB)
    assert told[-1][0] == told[-1][1]
    hub.served[files["model-00002-of-00002.safetensors"]] = weights("b", 2)
    (finding,) = checkpoint.verify(MODEL).findings
    assert finding.kind == "damage"
    assert "SHA-256" in finding.message and "00002-of" in finding.message


def test_a_folder_is_copied_from_one_revision(hub, tmp_path):
    hub.push("org/model", sharded(1))
    copying.copy_folder(MODEL, str(tmp_path), progress=lambda *_: hub.push("org/model", {}))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == sharded(1)


def test_a_model_can_be_copied_out(hub, tmp_path):
    hub.push("org/model", {"config.json": b"{}", "model.safetensors": weights("w", 1)})
    copying.copy(MODEL, tmp_path / "mine.safetensors")
    assert (tmp_path / "mine.safetensors").read_bytes() == weights("w", 1)


@pytest.mark.parametrize("source", ["option", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HOME"])
def test_the_token_goes_to_the_hub_and_not_the_cdn(hub, source, configure, monkeypatch, tmp_path):
    hub.push("org/model", sharded(1))
    hub.access["org/model"] = "private"
    (tmp_path / "token").write_text("member\n")
    places = {"HF_TOKEN": "member", "HF_TOKEN_PATH": f"{tmp_path}/token", "HF_HOME": str(tmp_path)}
    if source == "option":
        configure("hf://org", token="member")
    else:
        monkeypatch.setenv(source, places[source])
    assert values(MODEL) == {"a": {1}, "b": {1}}
    assert {request.headers["Authorization"] for request in hub.cdn.requests} == {None}


@pytest.mark.parametrize(
    ("path", "token", "kind", "words"),
    [
        ("org/gated", "", fsio.PermissionDeniedError, "is gated.*HF_TOKEN"),
        ("org/gated", "stranger", fsio.PermissionDeniedError, "is gated.*account of your token"),
        ("org/private", "", fsio.NotFoundError, "no repository org/private, or it is private"),
        ("org/absent", "stranger", fsio.NotFoundError, "no repository org/absent, or your token"),
        ("org/gated@v9", "member", fsio.NotFoundError, "no branch, tag or commit 'v9'"),
        ("org/gated/absent", "member", fsio.NotFoundError, "no checkpoint"),
        ("org/gated", "revoked", fsio.UnauthenticatedError, "rejects your token"),
        ("gpt2", "", fsio.InvalidArgumentError, "hf://org/model"),
        ("datasets/name", "", fsio.InvalidArgumentError, "hf://datasets/org/name"),
        ("org/gated/../../x", "", fsio.InvalidArgumentError, r"'\.\.'"),
    ],
)
def test_refusals_say_why(hub, monkeypatch, path, token, kind, words):
    for access in "gated", "private":
        hub.push(f"org/{access}", sharded(1))
        hub.access[f"org/{access}"] = access
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(kind, match=words):
        checkpoint.load(f"hf://{path}")


def test_an_unreadable_token_does_not_mean_anonymous(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path))
    with pytest.raises(fsio.UnauthenticatedError, match="cannot be read"):
        fsio.exists(MODEL)


def test_offline_means_no_request(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(fsio.FailedPreconditionError, match="HF_HUB_OFFLINE"):
        checkpoint.load(MODEL)
    assert hub.site.requests == []


@pytest.mark.parametrize("call", [fsio.listdir, checkpoint.load])
@pytest.mark.parametrize("page", [b"<html>", b'{"sha": "../x"}', b"[1]"])
def test_another_site_is_not_an_empty_repository(hub, call, page):
    hub.site.fault = lambda request: Reply(200, page)
    with pytest.raises(fsio.InternalError, match="HF_ENDPOINT"):
        call(MODEL)
