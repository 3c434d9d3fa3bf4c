"""TensorFlow's `checkpoint` file, which names the checkpoints of a folder."""

import re
from collections.abc import Iterable, Mapping

from fsio import store, uris
from fsio.checkpoint.formats.bundle.names import INDEX
from fsio.checkpoint.schema.protos.bundle_pb2 import CheckpointState
from fsio.errors import DataLossError
from fsio.plugin import WriteOptions

STATE_FILE = "checkpoint"
STEP_NUMBER = "0|[1-9][0-9]{0,18}"

_MAX_BYTES = 64 << 20
_STEP = re.compile(rf"(?:.*[/\\])?([^/\\]+)-({STEP_NUMBER})", re.DOTALL)
_ESCAPES = str.maketrans({'"': r"\"", "\\": r"\\"})
_MANAGED = 1.0
"""The `last_preserved_timestamp` that marks a file as `Manager`'s: it can have no field of ours."""


def read_state(uri: str) -> CheckpointState:
    """Parses the state file at `uri`."""
    from google.protobuf import text_format

    with store.open_reader(uri) as reader:
        if reader.stat.size > _MAX_BYTES:
            raise DataLossError(f"a state file cannot be over {_MAX_BYTES:,} bytes", uri)
        content = bytearray(reader.stat.size)
        reader.readinto(0, memoryview(content))
    state = CheckpointState()
    try:
        text_format.Merge(content.decode("utf-8-sig"), state, allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else str(error)[:200]
        raise DataLossError(
            f"this state file is malformed ({cause}); mend it, or name the checkpoint itself", uri
        ) from None
    return state


def write_state(folder: str, times: Mapping[str, float]) -> None:
    """Lists checkpoints, oldest first, by their names in `folder` and with when they were saved."""
    # By hand, as protobuf's printer would take a tenth of a second over a long run.
    paths = ['"' + name.translate(_ESCAPES) + '"' for name in times]
    lines = [
        f"model_checkpoint_path: {paths[-1]}",
        *(f"all_model_checkpoint_paths: {path}" for path in paths),
        *(f"all_model_checkpoint_timestamps: {at!r}" for at in times.values()),
        f"last_preserved_timestamp: {_MANAGED}\n",
    ]
    store.put(
        uris.join(folder, STATE_FILE), ["\n".join(lines).encode()], WriteOptions(durable=True)
    )


def split_step(path: str) -> tuple[str, int] | None:
    """Returns the name and the number in a path such as `run/ckpt-7`."""
    match = _STEP.fullmatch(path)
    return (match[1], int(match[2])) if match else None


def latest(state: CheckpointState, file_names: Iterable[str]) -> str:
    """Returns the newest checkpoint's path. A manager's file lags if its run was killed."""
    stated = split_step(state.model_checkpoint_path)
    if stated is None or state.last_preserved_timestamp != _MANAGED:
        return state.model_checkpoint_path
    found = (split_step(name.removesuffix(INDEX)) for name in file_names if name.endswith(INDEX))
    name, number = max((step for step in found if step and step[0] == stated[0]), default=stated)
    return f"{name}-{number}"


def candidates(folder: str, path: str) -> list[str]:
    """Returns where a path from a state file may lead, best first, and never outside `folder`.

    A path is often stale: absolute, from Windows, or from before the folder was moved.
    """
    parts = re.split(r"[/\\]", path)
    names = dict.fromkeys(["/".join(part for part in parts if part != "."), parts[-1]])
    return [uris.safe_join(folder, name) for name in names if uris.path_problem(name) is None]
