"""TensorFlow's `checkpoint` file, which names the checkpoints of a folder."""

import logging
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fsio import store, uris
from fsio.checkpoint.formats.common.members import Role
from fsio.checkpoint.formats.registry import DEFAULT, STATE_FILE
from fsio.checkpoint.schema.protos.bundle_pb2 import CheckpointState
from fsio.errors import DataLossError, NotFoundError, PermissionDeniedError
from fsio.plugin import WriteOptions

STEP_NUMBER = "0|[1-9][0-9]{0,18}"
GOING_BACK = re.compile(rf"(?P<aside>(?P<name>.+)-abandoned-[0-9]+)\.after-(?P<step>{STEP_NUMBER})")
"""An empty file, there while the steps after `step` are moved to `aside`. They no longer count."""

_MAX_BYTES = 64 << 20
_HEAD_BYTES = 4096
_FIRST_FIELD = b'model_checkpoint_path: "'
_ANY_FIELD = re.compile(rb"^\W*(all_)?model_checkpoint_(paths?|timestamps)\s*:", re.MULTILINE)
_STEP = re.compile(rf"(?:.*[/\\])?([^/\\]+)-({STEP_NUMBER})", re.DOTALL)
_ESCAPES = str.maketrans({'"': r"\"", "\\": r"\\"})

# The file can have no field of ours, so a `Manager` signs it by its `last_preserved_timestamp`.
_MANAGED = 1.0
_MANAGED_UNDER_INHERITED_NAME = 2.0
_SIGNATURES = (_MANAGED, _MANAGED_UNDER_INHERITED_NAME)

_log = logging.getLogger("fsio")


class StateFile(NamedTuple):
    """What the file called `checkpoint` says about its folder."""

    name: str | None = None
    """What the steps that it lists are called."""
    times: Mapping[int, float | None] = {}
    """Those steps, each with its time if it gives one."""
    latest: int | None = None
    """The one that was saved last. After TensorFlow has gone back, that is not the highest."""
    is_inherited: bool = False
    """Whether the name is one that TensorFlow chose."""
    is_foreign: bool = False
    """Whether it is anything but the state file of numbered steps."""
    problem: str | None = None
    """Why it may stand for a run, though it names no step."""
    version: str | None = None
    """None if there is no such file."""

    def admits(self, name: str) -> bool:
        """Whether the run called `name` may write the file."""
        return not self.is_foreign and self.name in (None, name)


def judge(folder: str) -> StateFile:
    """Judges whatever has the state file's name."""
    uri = uris.join(folder, STATE_FILE)
    try:
        found = store.find(uri)
        if found is None or found.is_dir:
            return StateFile(is_foreign=found is not None)
        return _by_content(uri, found.size)._replace(version=found.version)
    except NotFoundError:
        return StateFile()
    except PermissionDeniedError:
        return StateFile(is_foreign=True, problem="may not be read")


def _by_content(uri: str, size: int) -> StateFile:
    head = store.read_small(uri, _HEAD_BYTES, cut=True)[1] if size else b""
    if size <= _HEAD_BYTES and _FIRST_FIELD.startswith(head.strip(b"\0 \t\r\n")):
        return StateFile(problem="is empty or cut short")
    if not _ANY_FIELD.search(head):
        is_text = b"\0" not in head and "\ufffd" not in head.decode(errors="replace")[:-1]
        return StateFile(is_foreign=True, problem=None if is_text else "is not a state file")
    try:
        state = read_state(uri)
    except DataLossError:
        return StateFile(problem="is malformed")
    newest = split_step(state.model_checkpoint_path)
    if newest is None:
        return StateFile(is_foreign=True, problem=f"names {state.model_checkpoint_path!r}")
    paths = [*state.all_model_checkpoint_paths, state.model_checkpoint_path]
    stamps = (at if math.isfinite(at) else None for at in state.all_model_checkpoint_timestamps)
    times: dict[int, float | None] = {}
    for step in map(split_step, paths):
        at = next(stamps, None)
        if step and step[0] == newest[0]:
            times.setdefault(step[1], at)
    return StateFile(
        newest[0], times, newest[1], is_inherited=state.last_preserved_timestamp != _MANAGED
    )


def read_state(uri: str) -> CheckpointState:
    """Parses the state file at `uri`."""
    from google.protobuf import text_format

    stat, content = store.read_small(uri, _MAX_BYTES)
    if stat.size > _MAX_BYTES:
        raise DataLossError(f"a state file cannot be over {_MAX_BYTES:,} bytes", uri)
    state = CheckpointState()
    try:
        text_format.Merge(content.decode("utf-8-sig"), state, allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else str(error)[:200]
        raise DataLossError(
            f"this state file is malformed ({cause}); mend it, or name the checkpoint itself", uri
        ) from None
    return state


def write_state(folder: str, state: StateFile) -> StateFile:
    """Lists the steps of `state`, which rise. Returns it with the version that was written."""
    # By hand, as protobuf's printer would take longer than a small save.
    name = str(state.name).translate(_ESCAPES)
    lines = [
        f'model_checkpoint_path: "{name}-{max(state.times)}"',
        *(f'all_model_checkpoint_paths: "{name}-{number}"' for number in state.times),
        *(f"all_model_checkpoint_timestamps: {at!r}" for at in state.times.values()),
        f"last_preserved_timestamp: {_SIGNATURES[state.is_inherited]}\n",
    ]
    uri = uris.join(folder, STATE_FILE)
    options = WriteOptions(create_only=state.version is None, durable=True, replace_link=True)
    store.put(uri, ["\n".join(lines).encode()], options)
    return state._replace(version=store.stat(uri).version)


def split_step(path: str) -> tuple[str, int] | None:
    """Returns the name and the number in a path such as `run/ckpt-7`."""
    match = _STEP.fullmatch(path)
    return (match[1], int(match[2])) if match else None


def latest(state: CheckpointState, file_names: Iterable[str]) -> str:
    """Returns the newest checkpoint's path. A manager's file lags if its run was killed."""
    stated = split_step(state.model_checkpoint_path)
    if stated is None or state.last_preserved_timestamp not in _SIGNATURES:
        return state.model_checkpoint_path
    names = list(file_names)
    notes = (match for match in map(GOING_BACK.fullmatch, names) if match)
    last = min((int(note["step"]) for note in notes if note["name"] == stated[0]), default=math.inf)
    members = filter(None, map(DEFAULT.member, names))
    own = f"{stated[0]}-{stated[1]}"  # If its index is lost, it must not be passed over.
    found = (
        split_step(m.checkpoint) for m in members if m.role is Role.HEAD or m.checkpoint == own
    )
    steps = (step for step in found if step and step[0] == stated[0] and step[1] <= last)
    name, number = max(steps, default=stated)
    if number < stated[1] <= last:
        _log.warning("Passing over step %d, which the state file lists but is gone.", stated[1])
    return f"{name}-{number}"


def candidates(folder: str, path: str) -> list[str]:
    """Returns where a path from a state file may lead, best first, and never outside `folder`.

    A path is often stale: absolute, from Windows, or from before the folder was moved.
    """
    parts = re.split(r"[/\\]", path)
    if path and parts[-1] in ("", "."):  # The prefix was a folder's name with its slash.
        return [uris.join(folder, "")]
    names = dict.fromkeys(["/".join(part for part in parts if part != "."), parts[-1]])
    return [uris.safe_join(folder, name) for name in names if uris.path_problem(name) is None]
