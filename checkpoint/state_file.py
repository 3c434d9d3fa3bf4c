"""TensorFlow's `checkpoint` file, which names the checkpoints of a folder."""

import re

from fsio import store, uris
from fsio.checkpoint.protos.bundle_pb2 import CheckpointState
from fsio.errors import DataLossError

STATE_FILE = "checkpoint"
_MAX_BYTES = 64 << 20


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


def candidates(folder: str, path: str) -> list[str]:
    """Returns where a path from a state file may lead, best first, and never outside `folder`.

    A path is often stale: absolute, from Windows, or from before the folder was moved.
    """
    parts = re.split(r"[/\\]", path)
    names = dict.fromkeys(["/".join(part for part in parts if part != "."), parts[-1]])
    return [uris.safe_join(folder, name) for name in names if uris.path_problem(name) is None]
