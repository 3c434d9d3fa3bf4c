"""The stand-ins for `torch.save` and `torch.load`, against those."""

import argparse
import io
import pickle
import zipfile

import pytest

import fsio
from tests.support.crashes import interrupted

torch = pytest.importorskip("torch")
ours = pytest.importorskip("fsio.integrations.torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def state():
    base = torch.arange(6000.0).reshape(60, 100)
    quantized = torch.quantize_per_tensor(base[0], 0.5, 3, torch.quint8)
    views = {"base": base, "column": base[:, 3], "empty": torch.empty(0, 2)}
    return views | {"sparse": torch.eye(3).to_sparse(), "quantized": quantized, "step": 7}


def assert_is_state(found):
    torch.testing.assert_close(found, state(), rtol=0, atol=0)
    found["base"][1, 3] = -1
    assert found["column"][1] == -1


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("store", ["file", "memory", "s3"])
def test_each_reads_the_other(store, is_zip, request):
    uri = request.getfixturevalue(f"{store}_uri") + "/new/folder/model.pt"
    ours.save(state(), uri, _use_new_zipfile_serialization=is_zip)
    assert_is_state(torch.load(io.BytesIO(fsio.read_bytes(uri))))
    torch.save(state(), theirs := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    fsio.write_bytes(uri, theirs.getvalue())
    assert_is_state(ours.load(uri, mmap=is_zip))
    assert_is_state(ours.load(f=uri))


def test_file_objects_at_any_position():
    ours.save(state(), file := io.BytesIO())
    file = io.BytesIO(b"ahead" + file.getvalue())
    file.seek(5)
    assert_is_state(ours.load(file))
    file = io.BytesIO()
    for number in range(2):
        ours.save(obj=number, f=file, _use_new_zipfile_serialization=False)
    file.seek(0)
    assert [ours.load(file), ours.load(file)] == [0, 1]


def test_objects_need_leave(tmp_path):
    ours.save(argparse.Namespace(rate=2), path := tmp_path / "args.bin", pickle, 2)
    with pytest.raises(pickle.UnpicklingError):
        ours.load(path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert ours.load(path).rate == 2
    assert ours.load(path, None, False).rate == ours.load(path, pickle_module=pickle).rate == 2
    layer = torch.nn.Linear(2, 2)
    for save in (ours.save, lambda layer, path: torch.jit.script(layer).save(path)):
        save(layer, path)
        assert ours.load(path, weights_only=False)(torch.ones(2)).equal(layer(torch.ones(2)))


@pytest.mark.parametrize(
    "place", ["meta", torch.device("cpu"), {"cpu": "meta"}, lambda storage, _: storage]
)
def test_map_location(place, tmp_path):
    ours.save(torch.ones(2), path := tmp_path / "t.pt")
    assert ours.load(path, place).device == torch.load(path, place).device


def test_a_repacked_archive_and_one_with_no_checksums(tmp_path):
    torch.save(state(), tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    assert_is_state(ours.load(tmp_path / "b.pt"))
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(state(), tmp_path / "a.pt")
    assert_is_state(ours.load(tmp_path / "a.pt"))


def test_no_changed_byte_changes_the_result():
    tensor = torch.arange(1, 9, dtype=torch.uint8)
    torch.save({"t": tensor, "step": 7}, file := io.BytesIO())
    sound, refused = file.getvalue(), 0
    for at in range(4, len(sound)):
        damaged = sound[:at] + bytes([sound[at] ^ 0x11]) + sound[at + 1 :]
        try:
            found = ours.load(io.BytesIO(damaged))
        except fsio.DataLossError:
            refused += 1
        else:
            assert found["t"].equal(tensor) and found["step"] == 7
    assert refused > 300


@pytest.mark.parametrize("mmap", [False, True])
def test_damage_names_the_file(mmap, tmp_path):
    ours.save(torch.ones(100_000), path := tmp_path / "t.pt")
    sound = path.read_bytes()
    for damaged in (sound[:9000] + b"\1" + sound[9001:], sound[:-9], sound[:10], b""):
        path.write_bytes(damaged)
        with pytest.raises(fsio.DataLossError, match=r"t\.pt"):
            ours.load(path, mmap=mmap)


def test_a_large_file_is_fetched_once_and_a_denial_is_no_damage(s3_uri, proxy_for):
    ours.save([torch.ones(1_000_000), torch.zeros(1_000_000)], uri := f"{s3_uri}/t.pt")
    proxy = proxy_for(uri)
    assert ours.load(uri)[0].all()
    assert proxy.downloaded < 8_800_000
    for allowed in range(len(proxy.requests)):
        proxy.reset()
        proxy.fault = lambda _, allowed=allowed: 403 if len(proxy.requests) > allowed else None
        with pytest.raises(fsio.PermissionDeniedError):
            ours.load(uri)


def test_a_power_cut_leaves_the_old_file_or_the_new(memory_uri):
    uri, old, new = f"{memory_uri}/t.pt", torch.zeros(600_000), torch.ones(600_000)
    ours.save(old, uri)
    for returned in interrupted(memory_uri, lambda folder: ours.save(new, folder + "t.pt")):
        assert ours.load(uri).equal(new if returned else old)
    with pytest.raises((AttributeError, pickle.PicklingError)):
        ours.save([old, lambda: 0], uri)
    assert ours.load(uri).equal(new)


def test_safetensors_by_name(memory_uri):
    data = pytest.importorskip("safetensors.torch").save({"w": torch.ones(2)})
    fsio.write_bytes(uri := f"{memory_uri}/m.safetensors", data)
    assert ours.load(uri, torch.device("cpu"))["w"].equal(torch.ones(2))
