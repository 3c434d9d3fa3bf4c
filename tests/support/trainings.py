"""One small language model, trained four ways. Each way resumes from `uri`, if it can.

A run with `dies` is killed in step 5, while step 4 may still be on its way. One that ends writes
the step that it began after, and its weights, to `out`.
"""

import contextlib
import os
import signal

import tests.support.environment  # noqa: F401

# isort: split
import lightning
import s3fs  # noqa: F401
import torch
import torch._dynamo  # Optimizers import it on first use.
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import fsio
from fsio import checkpoint
from fsio.integrations.dcp import StorageReader, StorageWriter
from fsio.integrations.lightning import CheckpointIO
from fsio.integrations.transformers import CheckpointCallback

STEPS, LAST_WORDS = 8, 5


def new_model():
    """It has dropout, and an embedding that is tied to its head."""
    torch.manual_seed(0)
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=31, bos_token_id=0, eos_token_id=0, **sizes))


def new_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loss_of(model):
    tokens = torch.randint(31, (2, 8))
    return model(tokens, labels=tokens).loss


def take_step(model, optimizer, schedule):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()
    schedule.step()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def report(out, began, weights):
    if not distributed.is_initialized() or distributed.get_rank() == 0:
        torch.save((began, weights), out)


def plain_loop(uri, out, dies):
    model = new_model()
    optimizer, schedule = new_optimizer(model)
    state = [model, optimizer, schedule, checkpoint.RandomState()]
    with checkpoint.Manager(uri, keep_last=2, save_every=2) as manager:
        began = 0
        with contextlib.suppress(fsio.NotFoundError):
            began, _ = manager.restore(into=state)
        for step in range(began + 1, STEPS + 1):
            if dies and step == LAST_WORDS:
                die()
            take_step(model, optimizer, schedule)
            manager.save(step, state)
    report(out, began, model.state_dict())


class Module(lightning.LightningModule):
    began, dies = 0, False

    def __init__(self):
        super().__init__()
        self.model = new_model()

    def configure_optimizers(self):
        optimizer, schedule = new_optimizer(self.model)
        return [optimizer], [schedule]

    def on_train_start(self):
        self.began = self.global_step

    def training_step(self, batch):
        torch.manual_seed(self.global_step)  # Lightning saves no generator.
        if self.dies and self.global_step + 1 == LAST_WORDS:
            die()
        return loss_of(self.model)


def with_lightning(uri, out, dies):
    module = Module()
    module.dies = dies
    trainer = lightning.Trainer(
        plugins=[CheckpointIO()],
        callbacks=[ModelCheckpoint(uri, save_last=True)],
        max_epochs=STEPS // 2,
        default_root_dir=os.path.dirname(out),
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(range(2)), ckpt_path="last")
    assert not fsio.exists(f"{uri}/epoch=2-step=6.ckpt")
    report(out, module.began, Module.load_from_checkpoint(f"{uri}/last.ckpt").model.state_dict())


class _Watcher(TrainerCallback):
    def __init__(self, mirror, dies):
        self.mirror, self.dies = mirror, dies

    def on_train_begin(self, args, state, control, **_):
        self.began = state.global_step

    def on_step_begin(self, args, state, control, **_):
        if self.dies and state.global_step + 1 == LAST_WORDS - 1:
            self.mirror.wait()
        if self.dies and state.global_step + 1 == LAST_WORDS:
            die()


def with_trainer(uri, out, dies):
    """Each life has an empty folder of its own, as on a new machine."""
    model, mirror = new_model(), CheckpointCallback(uri, keep_last=2)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(31, (12, 8))]
    args = TrainingArguments(
        f"{out}-{dies}",
        max_steps=STEPS,
        save_steps=2,
        save_total_limit=1,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    watcher = _Watcher(mirror, dies)
    trainer = Trainer(model, args, train_dataset=rows, callbacks=[mirror, watcher])
    trainer.train(resume_from_checkpoint=mirror.download_latest(args.output_dir))
    assert fsio.listdir(uri) == ["checkpoint-6", "checkpoint-8"]
    report(out, watcher.began, model.state_dict())


def with_fsdp(uri, out, dies):
    """Every save overwrites the one folder."""
    model, rank = new_model(), distributed.get_rank()
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for part in [*model.transformer.h, model]:
        fully_shard(part, mesh=mesh)
    optimizer, schedule = new_optimizer(model)
    aside = distributed.new_group(backend="gloo")
    torch.manual_seed(rank)

    def state(step):
        weights, moments = get_state_dict(model, optimizer)
        own = {"step": step, "schedule": schedule, "random": {rank: torch.get_rng_state()}}
        return {"model": weights, "optimizer": moments, **own}

    began, saving = 0, None
    if fsio.exists(f"{uri}/state.index"):
        dcp.load(found := state(0), storage_reader=StorageReader(uri))
        set_state_dict(
            model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"]
        )
        torch.set_rng_state(found["random"][rank])
        began = found["step"]
    for step in range(began + 1, STEPS + 1):
        if dies and step == LAST_WORDS:
            distributed.barrier()
            die()
        take_step(model, optimizer, schedule)
        if step % 2 == 0:
            if saving:
                saving.result()
            writer = StorageWriter(uri)
            saving = dcp.async_save(state(step), storage_writer=writer, process_group=aside)
    saving.result()
    report(out, began, {name: t.full_tensor() for name, t in model.state_dict().items()})
