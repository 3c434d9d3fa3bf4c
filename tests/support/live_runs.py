"""Small runs, ours and the Trainer's, for the tests that read one while it changes."""

import fsio
from fsio import checkpoint
from tests.support.films import Film


def pair(number):
    return {"a": number, "b": number}


def value(uri):
    (number,) = set(checkpoint.load(uri).values())
    return number


def manager(run, keep_last=1):
    return checkpoint.Manager(run, keep_last=keep_last, keep_best=1, maximize="score")


def train(root, numbers=(1, 2), keep_last=1, tree=pair):
    with manager(f"{root}run", keep_last) as writer:
        for number in numbers:
            writer.save(number, tree(number), metrics={"score": number})


def newest(run):
    return max((step.number for step in checkpoint.list_steps(run)), default=0)


def newest_sound(run):
    return max((step.number for step in checkpoint.list_steps(run) if not step.problem), default=0)


def trainer_step(root, number):
    step = f"{root}run/checkpoint-{number}"
    checkpoint.save(f"{step}/model.safetensors", pair(float(number)))
    fsio.write_bytes(f"{step}/config.json", b"{}")
    fsio.write_bytes(f"{step}/trainer_state.json", b"{}")


def rotating_trainer(tmp_path):
    """Its next step comes at once, and the last one goes file by file, the weights first."""

    def rotate(root):
        fsio.rename(f"{root}aside/run/checkpoint-2", f"{root}run/checkpoint-2")
        for name in "model.safetensors", "trainer_state.json", "config.json":
            fsio.remove(f"{root}run/checkpoint-1/{name}")
        fsio.rmdir(f"{root}run/checkpoint-1")

    return Film(
        tmp_path, rotate, lambda root: (trainer_step(root, 1), trainer_step(f"{root}aside/", 2))
    )
