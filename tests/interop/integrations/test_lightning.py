"""The plugin's order of work, and what it mends in `ModelCheckpoint`."""

import importlib
import os
import pickle
import threading

import pytest

import fsio

torch = pytest.importorskip("torch")
pytest.importorskip("lightning")
CheckpointIO = pytest.importorskip("fsio.integrations.lightning").CheckpointIO
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def gate(monkeypatch):
    """Holds every background write back until it is set, or someone waits for the plugin."""
    opened, write, wait = threading.Event(), fsio.write_bytes, CheckpointIO.wait

    def held(*args, **kwargs):
        assert opened.wait(60)
        write(*args, **kwargs)

    def waiting(plugin):
        opened.set()
        wait(plugin)
        opened.clear()

    monkeypatch.setattr(fsio, "write_bytes", held)
    monkeypatch.setattr(CheckpointIO, "wait", waiting)
    yield opened
    opened.set()


def test_a_save_is_a_snapshot_and_a_removal_comes_after_it(gate, tmp_path):
    plugin, state = CheckpointIO(), {"w": torch.zeros(3), "seen": [1]}
    (tmp_path / "old.ckpt").touch()
    plugin.save_checkpoint(state, tmp_path / "a" / "new.ckpt")
    plugin.save_checkpoint(state, tmp_path / "brief.ckpt")
    state["w"] += 1
    state["seen"].append(2)
    for name in ("old.ckpt", "brief.ckpt", "absent.ckpt"):
        plugin.remove_checkpoint(tmp_path / name)
    assert os.listdir(tmp_path) == ["old.ckpt"]
    plugin.teardown()
    assert os.listdir(tmp_path) == ["a"]
    torch.testing.assert_close(
        torch.load(tmp_path / "a" / "new.ckpt"), {"w": torch.zeros(3), "seen": [1]}
    )
    pickle.loads(pickle.dumps(plugin)).remove_checkpoint(tmp_path / "a")
    plugin.save_checkpoint(state, tmp_path / "after.ckpt")
    assert torch.load(tmp_path / "after.ckpt")["seen"] == [1, 2]


def test_a_failed_save_is_raised_and_spares_the_old_file(gate, tmp_path):
    plugin = CheckpointIO()
    (tmp_path / "old.ckpt").touch()
    plugin.save_checkpoint({}, tmp_path / "old.ckpt" / "new.ckpt")
    plugin.remove_checkpoint(tmp_path / "old.ckpt")
    with pytest.raises(fsio.NotDirectoryError):
        plugin.wait()
    assert os.listdir(tmp_path) == ["old.ckpt"]
    plugin.save_checkpoint({"step": 2}, tmp_path / "new.ckpt")
    assert plugin.load_checkpoint(tmp_path / "new.ckpt") == {"step": 2}


def fit(package, root, epochs, on_epoch=lambda: None, **options):
    library = importlib.import_module(package)

    class Module(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.epochs = torch.nn.Parameter(torch.ones(())), []

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch):
            self.epochs.append(self.current_epoch)
            on_epoch()
            return self.weight**2

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = library.Trainer(
        plugins=[CheckpointIO()],
        callbacks=[library.callbacks.ModelCheckpoint(**options)],
        default_root_dir=root,
        max_epochs=epochs,
        accelerator="cpu",
        **quiet,
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader([0]), ckpt_path="last")
    return module.epochs


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_last_is_found_under_a_root_in_a_bucket(package, s3_uri):
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
    assert fit(package, s3_uri, 2, save_last=True) == [0, 1]
    assert fit(package, s3_uri, 3, save_last=True) == [2]
    assert fsio.listdir(f"{s3_uri}/checkpoints") == ["epoch=2-step=3.ckpt", "last.ckpt"]


def test_a_name_in_flight_is_taken_and_a_link_never_dangles(gate, tmp_path):
    options = {"dirpath": tmp_path / "a", "filename": "m", "monitor": "step", "save_top_k": 3}
    fit("lightning.pytorch", tmp_path, 3, **options)
    assert fsio.listdir(tmp_path / "a") == ["m-v1.ckpt", "m-v2.ckpt", "m.ckpt"]
    link, states = tmp_path / "b" / "last.ckpt", []
    options = {"dirpath": link.parent, "save_last": "link"}
    fit("lightning.pytorch", tmp_path, 3, lambda: states.append(link.exists()), **options)
    assert states == [False, True, True]
    best = link.resolve().read_bytes(), link.resolve()
    CheckpointIO(background=False).save_checkpoint({"step": 4}, link)
    assert torch.load(link) == {"step": 4} and best[1].read_bytes() == best[0]


def test_a_lightning_that_cannot_find_the_last_file_is_refused(monkeypatch, s3_uri):
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
    monkeypatch.setattr("fsio.integrations.lightning._PRIVATE", ("_gone", "_gone_too"))
    with pytest.raises(fsio.FailedPreconditionError, match="might start afresh"):
        fit("lightning.pytorch", s3_uri, 1, save_last=True)
