"""PyTorch's files, without torch."""

import io
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures" / "torch"


def members_of(name):
    with zipfile.ZipFile(FIXTURES / name) as file:
        return {member.partition("/")[2]: file.read(member) for member in file.namelist()}


def archive(members, method=zipfile.ZIP_STORED):
    """The bytes of an archive, given a dict or pairs."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as file:
        for name, content in members.items() if isinstance(members, dict) else members:
            file.writestr(f"archive/{name}", content)
    return buffer.getvalue()


def spelt(value):
    """The opcodes that push a value."""
    return pickle.dumps(value, 2)[2:-1]


def tensor(count, offset, shape, steps):
    """The opcodes that push a view of the storage "0", of `count` bytes."""
    storage = b"(" + spelt("storage") + b"ctorch\nByteStorage\n" + spelt("0") + b"N" + spelt(count)
    view = b"".join(map(spelt, (offset, shape, steps)))
    return b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"tQ" + view + b"tR"


def tar_file():
    """`{"w": [[1, 3], [2, 4]]}` as torch 0.1 saved a transposed parameter."""
    storage = b"(K\7" + spelt("cpu") + b"ctorch\nFloatStorage\nt."
    parameter = b"ctorch.nn.parameter\nParameter\n" + spelt("9") + b"Q\x85R"
    members = {
        "sys_info": pickle.dumps({}, 2),
        "pickle": b"}" + spelt("w") + parameter + b"s.",
        "tensors": b"K\1.(K\x09K\7ctorch\nFloatTensor\nt." + struct.pack("<6q", 2, 2, 2, 1, 2, 0),
        "storages": b"K\1." + storage + struct.pack("<q4f", 4, 1, 2, 3, 4) + b"].",
    }
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as file:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 0.5
            file.addfile(info, io.BytesIO(content))
    return buffer.getvalue()
