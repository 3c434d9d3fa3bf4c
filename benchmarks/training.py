"""What a training run pays for its checkpoints.

`python -m benchmarks.training [stall|incremental|far|sharded|ranks|steps]` runs a part. The peer is
`torch.distributed.checkpoint`. Far is behind a proxy that adds 30 ms to each request and
holds each connection to 90 MB/s.
"""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np

import fsio
from benchmarks.harness import race, report
from fsio import checkpoint
from fsio.checkpoint.access import saving
from fsio.checkpoint.formats.bundle import assignment, group_write
from fsio.checkpoint.formats.bundle.read import parse_index
from fsio.checkpoint.formats.bundle.write import build_index, encode_shape
from fsio.checkpoint.formats.common.team import Team
from fsio.checkpoint.formats.state_file import StateFile, write_state
from fsio.checkpoint.schema import tf_types
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleEntryProto
from fsio.checkpoint.schema.validation import validate
from fsio.plugin import MIB
from tests.support import services, torchrun
from tests.support.runs import ThreadGroup


def layers(count, *shape):
    noise = np.random.default_rng(0).random(shape, np.float32)
    return {f"layer{i}": noise + i for i in range(count)}


def stall():
    """The time until training may go on. Each save is finished, untimed, before the next."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    time_stalls("504 MiB in 63 tensors", layers(63, 2048, 1024))
    time_stalls("5,000 tensors of 4 KiB", layers(5000, 1024))


def time_stalls(what, arrays):
    import torch
    from torch.distributed import checkpoint as dcp

    state = {name: torch.from_numpy(array) for name, array in arrays.items()}
    spare = {name: array.copy() for name, array in arrays.items()}
    pending = []

    def settle(_):
        while pending:
            pending.pop().result()
        shutil.rmtree(f"{folder}/run", ignore_errors=True)

    with tempfile.TemporaryDirectory() as folder:
        uri = f"{folder}/run/a"
        contenders = {
            "fsio": lambda: pending.append(checkpoint.save_async(uri, state)),
            "DCP": lambda: pending.append(dcp.async_save(state, checkpoint_id=uri, no_dist=True)),
            "raw copy": lambda: [np.copyto(spare[name], arrays[name]) for name in arrays],
        }
        report(f"stall, {what}", race(contenders, before=settle))
        settle(None)


def incremental():
    with tempfile.TemporaryDirectory() as folder:
        time_increments("disk", folder, rounds=5)


def far():
    for place, start in {"MinIO": services.minio, "GCS emulator": services.gcs}.items():
        with start() as near, services.far(near) as service:
            os.environ[service.variable] = service.url
            time_increments(f"far {place}", service.fresh_uri(), rounds=2)


def time_increments(place, folder, rounds):
    """1 GiB, of which a twentieth of each layer is trained."""
    frozen, trained = layers(32, 7782, 1024), layers(32, 410, 1024)
    steps, written = itertools.count(), {}

    def bytes_written():
        return sum(totals["bytes_written"] for totals in fsio.metrics().values())

    def train(_):
        for array in trained.values():
            array += 1

    def saver(name, incremental):
        manager = checkpoint.Manager(f"{folder}/{incremental}", 1, incremental=incremental)

        def save():
            before = bytes_written()
            manager.save(next(steps), {"frozen": frozen, "trained": trained}, copy=False)
            manager.wait()
            written[name] = bytes_written() - before

        return save

    def copy_a_step():
        (data,) = fsio.glob(f"{folder}/False/*.data-*")
        fsio.copy(data, f"{folder}/copy", overwrite=True)

    kinds = {"fsio incremental": True, "full save": False}
    contenders = {name: saver(name, kind) for name, kind in kinds.items()}
    if "://" in folder:
        contenders["raw copy inside the store"] = copy_a_step
    seconds = race(contenders, rounds, train)
    share = written["fsio incremental"] / written["full save"]
    report(f"step of 1 GiB to {place}, writing {share:.1%} of the bytes", seconds)


def sharded():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(torchrun.command(4, "benchmarks.training", "rank", folder), check=True)


def rank(folder):
    """One of the ranks of `sharded`. A time runs from one barrier to the next."""
    import torch
    from torch import distributed
    from torch.distributed import checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    distributed.init_process_group("gloo")
    group = checkpoint.TorchGroup()
    mesh = init_device_mesh("cpu", (group.size,))

    def compare(job, contenders, before=lambda name: None):
        def together(work):
            return lambda *given: (work(*given), distributed.barrier())

        seconds = race({n: together(work) for n, work in contenders.items()}, 5, together(before))
        if group.rank == 0:
            report(f"{job}, {group.size} ranks", seconds)

    def clear(name):
        if group.rank == 0:
            shutil.rmtree(f"{folder}/{name}", ignore_errors=True)
            os.mkdir(f"{folder}/{name}")

    def measure(what, arrays):
        state = {
            name: DTensor.from_local(torch.from_numpy(array), mesh, [Shard(0)])
            for name, array in arrays.items()
        }
        raw = f"{folder}/raw/{group.rank}"
        saves = {
            "fsio": lambda: checkpoint.save(f"{folder}/fsio/a", state, group=group),
            "DCP": lambda: dcp.save(state, checkpoint_id=f"{folder}/DCP"),
            "raw": lambda: write_raw(raw, arrays.values()),
        }
        compare(f"save {what}", saves, clear)
        loads = {
            "fsio": lambda: checkpoint.load(f"{folder}/fsio/a", into=state),
            "DCP": lambda: dcp.load(state, checkpoint_id=f"{folder}/DCP"),
            "raw": lambda: read_raw(raw, arrays.values()),
        }
        compare(f"cached load {what}", loads)

    measure("1 GiB in 128 DTensors", layers(128, 512, 1024))
    measure("31 MiB in 500 DTensors", layers(500, 16, 256))
    distributed.destroy_process_group()


def write_raw(path, arrays):
    with open(path, "wb") as file:
        file.writelines(arrays)
        file.flush()
        os.fsync(file.fileno())


def read_raw(path, arrays):
    with open(path, "rb", buffering=0) as file:
        for array in arrays:
            file.readinto(array)


def ranks():
    for size in (128, 1024):
        simulate(size)


def simulate(size, tensors=256, rows=256):
    """Rank 0's work where each rank holds 1 GiB: a slice of 4 MiB from each of 256 tensors.

    The offers and records are the real ones. All that is left out is the writing of the data.
    """
    block = np.zeros((rows, 4096), np.float32)
    team = Team(ThreadGroup(0, [b""] * size, None))

    def contents(rank):
        part = checkpoint.Shard(block, (rank * rows, 0), (size * rows, 4096))
        tree = {f"model/layers/{i}/weight": part for i in range(tensors)}
        return saving.prepare("a", tree, None, None, team).contents

    offers = [assignment.Offer(contents(rank)) for rank in range(size)]
    encoded = [offer.encode() for offer in offers]
    plan, planning_time = timed(lambda: assignment.Assignment(encoded))
    reports = [
        group_write.pack_records(invented_records(offer.to_write(duties), rank))
        for rank, (offer, duties) in enumerate(zip(offers, plan.duties, strict=True))
    ]
    manifest = contents(0).manifest
    index, merging_time = timed(
        lambda: build_index(group_write.unpack_records(reports) + plan.slice_lists, size, manifest)
    )
    table, parsing_time = timed(lambda: parse_index("a", index, checkpoint.Policy()))
    sizes = dict.fromkeys(table.files, tensors * block.nbytes)
    _, validating_time = timed(lambda: validate(table, sizes, checkpoint.Policy()))
    print(
        f"| {size} ranks, {size} GiB | plan {planning_time:.2f}, merge {merging_time:.2f}, "
        f"parse {parsing_time:.2f}, validate {validating_time:.2f} | "
        f"index {len(index) / MIB:.1f} MiB, "
        f"messages {sum(map(len, encoded + reports)) / MIB:.1f} MiB |"
    )


def invented_records(share, rank):
    """What writing would return, with random checksums."""
    dice, offset = np.random.default_rng(rank), 0
    for key, source in share.items():
        crc, *chunks = dice.integers(2**32, size=1 + source.size // MIB).tolist()
        entry = BundleEntryProto(
            dtype=tf_types.CODES[source.dtype],
            shape=encode_shape(source.shape),
            shard_id=rank,
            offset=offset,
            size=source.size,
            crc32c=crc,
            chunk_size=MIB,
            chunk_crc32c=chunks,
        )
        offset += source.size
        yield key, entry.SerializeToString()


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def steps():
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            time_long_run(folder, count)


def time_long_run(folder, count):
    checkpoint.save(f"{folder}/ckpt-0", [1])
    for number, name in itertools.product(range(1, count), os.listdir(folder)):
        os.link(f"{folder}/{name}", f"{folder}/{name.replace('-0.', f'-{number}.')}")
    write_state(folder, StateFile("ckpt", dict.fromkeys(range(count), time.time())))

    manager = checkpoint.Manager(folder, keep_every=1)
    _, restoring = timed(manager.restore)
    numbers = range(count, count + 400)  # Enough to share in the listings, which are rare.
    saves = [timed(lambda n=n: (manager.save(n, [1]), manager.wait()))[1] for n in numbers]
    _, listing = timed(lambda: checkpoint.list_steps(folder))
    print(
        f"| run of {count:,} steps | restore {restoring:.3f}, first save {saves[0]:.3f}, "
        f"later saves {statistics.mean(saves[1:]):.4f}, list_steps {listing:.2f} | |"
    )


PARTS = {part.__name__: part for part in (stall, incremental, far, sharded, ranks, steps)}


def main(names=PARTS):
    for name in names:
        PARTS[name]()


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        rank(sys.argv[2])
    else:
        main(sys.argv[1:] or PARTS)
