"""Mirrors the checkpoints of Hugging Face's `Trainer` to any URI, and brings them back.

from fsio.integrations.transformers import CheckpointCallback

mirror = CheckpointCallback("s3://bucket/run", keep_last=3)
trainer = Trainer(model, args, train_dataset=data, callbacks=[mirror])
trainer.train(resume_from_checkpoint=mirror.download_latest(args.output_dir))
"""

import contextlib
import functools
import logging
import os
import pickle
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

from filelock import FileLock
from transformers import TrainerCallback

import fsio
from fsio import checkpoint
from fsio.integrations import paths
from fsio.integrations.mirror import MANIFEST, Manifest, Mirror, step_name

__all__ = ["CheckpointCallback"]

T = TypeVar("T")

_STATE = "trainer_state.json"
_MOST_WAITING = 16
_log = logging.getLogger("fsio")


class CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """Copies each step that the Trainer saves to `uri/checkpoint-N`, in the background.

    A failure is logged, and raised at the next save or at the end of training, which waits.
    """

    def __init__(self, uri: paths.UriLike, keep_last: int | None = None) -> None:
        """With `keep_last`, the mirror keeps that many steps, and the Trainer's best one."""
        if keep_last is not None and (type(keep_last) is not int or keep_last < 1):
            raise fsio.InvalidArgumentError(f"keep_last must be 1 or more, not {keep_last!r}")
        self._mirror = Mirror(paths.resolved(uri))
        self._keep_last = keep_last
        self._queue = checkpoint.WriteQueue()
        self._ranks: tuple[_Ranks, _Ranks] | None = None
        """For the training thread, and for the background."""
        self._newest = 0
        """The step that training began at, or that was last sent."""
        self._earlier: dict[Path, int] = {}
        """When each state that was on the disk before training had been written."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._mirror.uri, self._keep_last)

    def download_latest(self, folder: paths.UriLike) -> str | None:
        """Puts the newest sound step in the local `folder`, and returns its path there.

        Returns None if nothing was ever mirrored, and raises `DataLossError` if all is damaged.
        Every rank may call this. The best step comes too, for `load_best_model_at_end`.
        """
        if (local := paths.local_path(paths.resolved(folder))) is None:
            raise fsio.InvalidArgumentError("the Trainer needs a local folder", str(folder))
        self.wait()
        fsio.makedirs(local)
        with FileLock(os.path.join(local, ".fsio-download.lock")):
            copies = self._mirror.copies()
            for copy in copies:
                if manifest := self._download(copy, local):
                    if manifest.best != copy.step:
                        any(self._download(c, local) for c in copies if c.step == manifest.best)
                    return os.path.join(local, step_name(copy.step))
        if copies:
            message = "every step here is damaged, or was not mirrored by fsio; see the log"
            raise fsio.DataLossError(message, self._mirror.uri)
        return None

    def _download(self, copy: Any, folder: str) -> Manifest | None:
        try:
            return self._mirror.download(copy, folder)
        except fsio.DataLossError as error:
            _log.warning("Passing over step %d: %s", copy.step, error)
            return None

    def wait(self) -> None:
        """Returns once every step that was saved is in the mirror, or raises the first failure."""
        self._queue.wait()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Notes which steps are not this run's."""
        self._newest, self._earlier = state.global_step, _states(args.output_dir)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Starts to copy the step."""
        self._start(args, state, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Sends a save on SIGTERM, of which no callback is told, and waits for the mirror."""
        if getattr(args, "enable_jit_checkpoint", False):
            written = {path for path, _ in _states(args.output_dir).items() - self._earlier.items()}
            names = self._meet(args).gather(lambda: {path.parent.name for path in written})
            for step in (state.global_step - 1, state.global_step):  # A step that has begun ends.
                if step > self._newest and any(step_name(step) in own for own in names):
                    self._start(args, state, step)
        self.wait()

    def _meet(self, args: Any) -> "_Ranks":
        self._ranks = self._ranks or (_Ranks(args.world_size), _Ranks(args.world_size))
        return self._ranks[0]

    def _start(self, args: Any, state: Any, step: int) -> None:
        """Opens the step's files, which can then be read even if the Trainer deletes them."""
        ranks, self._newest = self._meet(args), step
        folder = Path(args.output_dir, step_name(step))
        ranks.gather(lambda: self._queue.wait(leaving=_MOST_WAITING))  # All have now written.
        listings = ranks.gather(lambda: _sizes(folder))
        if not any(_STATE in listing for listing in listings):
            raise fsio.FailedPreconditionError("the Trainer saved no step here", str(folder))
        own = _share_out(listings)[ranks.rank]
        files = {name: _Pinned(folder / name) for name in own}
        best = getattr(state, "best_global_step", None)
        self._queue.submit(self._mirror.uri, functools.partial(self._send, step, files, best))
        if own and shutil.disk_usage(folder).free < 2 * sum(listings[ranks.rank].values()):
            self.wait()  # Open files keep their room on the disk.

    def _send(self, step: int, files: dict[str, "_Pinned"], best: int | None) -> None:
        assert self._ranks
        ranks, mirror = self._ranks[1], self._mirror

        def upload(names: list[str]) -> dict[str, str | None]:
            return {n: files[n].read(functools.partial(mirror.upload, name, n)) for n in names}

        def commit() -> None:
            if None in sums.values():  # The Trainer saved this step again, so another job follows.
                mirror.discard(name)
                return
            mirror.commit(name, step, Manifest(sums, best))
            if self._keep_last is not None:
                mirror.trim(step, self._keep_last, best)

        name = ranks.lead(lambda: mirror.begin(step))
        sums: dict[str, Any] = {}
        try:  # Other tools take a folder for a step once it has the Trainer's state.
            for names in ([n for n in files if n != _STATE], [n for n in files if n == _STATE]):
                for found in ranks.gather(functools.partial(upload, names)):
                    sums |= found
        except fsio.Error:
            with contextlib.suppress(fsio.Error):
                if ranks.rank == 0:
                    mirror.discard(name)
            raise
        ranks.lead(commit)


class _Pinned:
    """A local file as it is now."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        self._version = self._current_version()

    def _current_version(self) -> tuple[int, int]:
        stat = os.fstat(self._file.fileno())
        return stat.st_size, stat.st_mtime_ns

    def read(self, consume: Callable[[IO[bytes]], T]) -> T | None:
        """Hands the file to `consume` and closes it. Returns None if it was changed in place."""
        with self._file:
            result = consume(self._file)
            return result if self._current_version() == self._version else None


class _Ranks:
    """The Trainer's processes, which succeed or fail together."""

    def __init__(self, size: int) -> None:
        self._group = checkpoint.TorchGroup() if size > 1 else None
        self.rank = self._group.rank if self._group else 0

    def gather(self, job: Callable[[], T]) -> list[T]:
        """Runs `job` on every rank, and returns all the results."""
        if self._group is None:
            return [job()]
        result: object
        try:
            result = job()
        except fsio.Error as error:
            result = error
        except Exception as error:
            result = fsio.AbortedError(f"on rank {self.rank}: {error!r}")
        results = list(map(pickle.loads, self._group.all_gather(pickle.dumps(result))))
        if failures := [found for found in results if isinstance(found, fsio.Error)]:
            raise failures[0]
        return results

    def lead(self, job: Callable[[], T]) -> T:
        """Runs `job` on rank 0, and returns its result on every rank."""
        result: Any = self.gather(lambda: job() if self.rank == 0 else None)[0]
        return result  # type: ignore[no-any-return]


def _states(output: str) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in Path(output).glob(f"*/{_STATE}")}


def _sizes(folder: Path) -> dict[str, int]:
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {n: path.stat().st_size for n, path in files.items() if path.is_file() and n != MANIFEST}


def _share_out(listings: list[dict[str, int]]) -> list[list[str]]:
    """Gives each file, largest first, to the least busy of the ranks whose disks have it."""
    sizes = {name: size for listing in listings for name, size in listing.items()}
    shares: list[list[str]] = [[] for _ in listings]
    loads = [0] * len(listings)
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        holders = (rank for rank, listing in enumerate(listings) if name in listing)
        rank = min(holders, key=loads.__getitem__)
        shares[rank].append(name)
        loads[rank] += sizes[name]
    return shares
