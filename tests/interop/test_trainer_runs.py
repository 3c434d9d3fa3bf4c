"""The folders that Hugging Face's Trainer and Lightning write are listed, and their steps load."""

import pytest

from fsio import checkpoint
from fsio.checkpoint.manager.listing import describe_folder

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = [{"x": torch.full((2,), float(n))} for n in range(4)]


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def test_the_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=4, save_steps=2, logging_steps=2, use_cpu=True, report_to="none"
    )
    trainer = transformers.Trainer(model := Model(2, 1), settings, train_dataset=SAMPLES)
    trainer.train()
    logged = [(entry["step"], entry["loss"], None) for entry in trainer.state.log_history[:2]]
    steps = checkpoint.list_steps(tmp_path)
    assert [(step.number, step.metrics["loss"], step.problem) for step in steps] == logged
    assert checkpoint.load(steps[-1].uri)["weight"].tolist() == model.weight.tolist()
    inside = {item.uri.rpartition("/")[2]: item.uri for item in describe_folder(steps[-1].uri)}
    assert inside.keys() >= {"model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"}
    loaded = {name: checkpoint.load(uri) for name, uri in inside.items()}
    assert loaded["optimizer.pt"]["state"][0]["step"] == loaded["scheduler.pt"]["last_epoch"] == 4


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(2, 1)

        def training_step(self, batch):
            return self.model(batch["x"])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    resumed = None
    for epochs in (2, 3):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1, save_last=True)
        logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
        trainer = lightning.Trainer(
            accelerator="cpu", logger=logger, callbacks=[saver], max_epochs=epochs
        )
        trainer.fit(module := Module(), torch.utils.data.DataLoader(SAMPLES), ckpt_path=resumed)
        resumed = saver.last_model_path
    steps = checkpoint.list_steps(tmp_path)
    assert [(step.number, step.problem) for step in steps] == [(4, None), (8, None), (12, None)]
    weight = checkpoint.load(steps[-1].uri)["state_dict"]["model.weight"]
    assert weight.tolist() == module.model.weight.tolist()
