"""Checkpoints on object stores: under faults, and in few requests."""

import numpy as np
import pytest

import fsio
from fsio import checkpoint, store
from fsio.plugin import MIB
from tests.support.buckets import leftovers
from tests.support.depth import trials
from tests.support.proxy import CUT, PASSING_FAULTS

pytestmark = pytest.mark.usefixtures("quick_retries")


def tree_of(step, size=100_000):
    return {"step": step, "weights": np.random.default_rng(step).integers(0, 256, size, np.uint8)}


def assert_loads(uri, tree):
    loaded = checkpoint.load(uri)
    assert loaded["step"] == tree["step"]
    assert loaded["weights"].tobytes() == tree["weights"].tobytes()


@pytest.mark.parametrize(
    ("server", "steps"),
    [("s3", 24), ("gcs", trials(25)), pytest.param("minio", 100, marks=pytest.mark.real_server)],
)
@pytest.mark.deep("s3")
def test_saves_and_loads_are_exact_when_a_tenth_of_requests_fail(request, proxy_for, server, steps):
    bucket_uri = request.getfixturevalue(f"{server}_uri")
    proxy = proxy_for(bucket_uri)
    proxy.fail_randomly(0.1)
    for step in range(steps):
        uri = f"{bucket_uri}/model" + ("" if step % 4 else ".safetensors")
        tree = tree_of(step, 9 * MIB if step % 25 == 0 else 100_000)
        checkpoint.save(uri, tree, overwrite=True)
        assert_loads(uri, tree)
    assert set(proxy.injected) == set(PASSING_FAULTS)
    proxy.reset()
    assert len(fsio.listdir(bucket_uri)) == 3
    assert leftovers(bucket_uri) == []


def test_a_denial_at_any_request_of_a_load_is_never_not_found(bucket_uri, proxy):
    checkpoint.save(f"{bucket_uri}/model", tree_of(1))
    proxy.reset()
    checkpoint.load(f"{bucket_uri}/model")
    for allowed in range(len(proxy.requests)):
        proxy.reset()
        proxy.fault = lambda request, allowed=allowed: 403 * (len(proxy.requests) > allowed) or None
        with pytest.raises(fsio.PermissionDeniedError):
            checkpoint.load(f"{bucket_uri}/model")


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_thousands_of_small_tensors_take_a_handful_of_requests(bucket_uri, proxy, name):
    tree = {f"layer{number}": np.full(256, number, np.float32) for number in range(3000)}
    store.capabilities_at(f"{bucket_uri}/{name}")  # Found out once in a process.
    proxy.reset()
    checkpoint.save(f"{bucket_uri}/{name}", tree)
    assert len(proxy.requests) <= 8
    proxy.reset()
    loaded = checkpoint.load(f"{bucket_uri}/{name}")
    assert len(proxy.requests) <= 6
    assert all(np.array_equal(loaded[key], array) for key, array in tree.items())


def layers():
    """Weights that are each read by themselves, with odd-sized biases between them."""
    sizes = enumerate([MIB + 4099, 1001] * 8)
    return {f"{n:02}": np.random.default_rng(n).integers(0, 256, s, np.uint8) for n, s in sizes}


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_neighbouring_tensors_share_a_request_and_come_once(gcs_uri, proxy_for, name):
    proxy, tree = proxy_for(gcs_uri), layers()
    checkpoint.save(f"{gcs_uri}/{name}", tree)
    proxy.reset()
    np.testing.assert_equal(checkpoint.load(f"{gcs_uri}/{name}"), tree)
    assert len(proxy.requests) <= 4 + 4  # To open it, and to stream 2 MiB each.
    assert proxy.downloaded < 8.5 * MIB


def test_a_shared_request_that_is_cut_goes_on_from_its_tensor(gcs_uri, proxy_for):
    proxy, tree = proxy_for(gcs_uri), layers()
    checkpoint.save(f"{gcs_uri}/model", tree)
    proxy.fail_next(*[CUT] * 6, when=lambda request: ".data-" in request.target)
    np.testing.assert_equal(checkpoint.load(f"{gcs_uri}/model"), tree)
    assert len(proxy.injected) == 6


def test_opening_a_checkpoint_downloads_no_tensor(bucket_uri, proxy):
    checkpoint.save(f"{bucket_uri}/model", tree_of(1, MIB))
    proxy.reset()
    with checkpoint.open(f"{bucket_uri}/model") as reader:
        assert reader.tensors["weights"].shape == (MIB,)
    assert len(proxy.requests) <= 3
    assert proxy.downloaded < 4096


def test_the_bare_gcs_emulator_takes_saves_overwrites_and_loads(bare_gcs_uri):
    for step, size in enumerate([10, 17 * MIB, 100_000]):
        checkpoint.save(f"{bare_gcs_uri}/model", tree_of(step, size), overwrite=True)
        assert_loads(f"{bare_gcs_uri}/model", tree_of(step, size))
    assert len(fsio.listdir(bare_gcs_uri)) == 2
