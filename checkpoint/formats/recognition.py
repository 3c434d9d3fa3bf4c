"""Tells a file's format from its content, and names what is not a checkpoint."""

import contextlib
import re

from fsio.checkpoint import formats
from fsio.checkpoint.formats import Format
from fsio.checkpoint.formats.common import sstable, zips
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, Error, InvalidArgumentError

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

_HEAD_BYTES = 512
_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
_NEVER_UNPICKLED = (
    "which can run code when it is loaded, so fsio never opens one; "
    "ask for the weights as .safetensors"
)
_STAND_INS = {
    rb"version https://(git-lfs|hawser)": "a Git LFS pointer, not the data; run `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer, not the data; run `git annex get`",
    rb"(?i:<!doctype html|<html|<head|<body|<!--)": (
        "an HTML page, probably the error or login page of a failed download; download it again"
    ),
    rb"<\?xml|<Error>": "an XML document, probably a failed download's error; download it again",
}
_OTHER_KINDS = {
    rb"\x80\x02\x8a\x0al\xfc\x9cF": f"a PyTorch pickle, {_NEVER_UNPICKLED}",
    rb"\x80[\x02-\x05]|\(dp[01]\n|c[\w.]+\n\w+\n": (
        f"a pickle, as PyTorch and joblib write, {_NEVER_UNPICKLED}"
    ),
    rb"GGUF": "a GGUF model, which fsio does not read",
    rb"....TFL3": "a TensorFlow Lite model, which fsio does not read",
    rb"\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": (
        "a compressed file or an archive; unpack it first"
    ),
}


def recognise(uri: str, files: FileSet) -> Format:
    """Returns the format of one file, or raises an error that says what it is instead."""
    size = files.size(uri)
    head = files.read(uri, 0, min(size, _HEAD_BYTES))
    if head.startswith(HDF5_SIGNATURE):
        return formats.HDF5
    if head.startswith(b"\x93NUMPY"):
        return formats.NPY
    if head[5:9] == b"\0\0\0{":
        return formats.SAFETENSORS
    if head.startswith((zips.LOCAL_HEADER, zips.END)):
        return _recognise_zip(uri, head, files)
    refuse_stand_in(uri, files)
    if is_table(uri, files):
        return formats.V1
    if _has_user_block(uri, files):
        return formats.HDF5
    if head[8:10] == b'{"' and not head[:8].isascii():
        return formats.SAFETENSORS
    if uri.endswith(".weights.json"):
        message = "this is Keras's index of sharded weights; name one of its .weights.h5 shards"
        raise InvalidArgumentError(message, uri)
    if re.match(_TEXT_START + rb"\{", head) and (b'"weight_map"' in head or _is_index(uri)):
        return formats.SAFETENSORS_SET
    raise _not_a_checkpoint(uri, head)


def is_table(uri: str, files: FileSet) -> bool:
    """Whether a file ends as a V1 checkpoint and a bundle's index do."""
    size = files.size(uri)
    return size > sstable.FOOTER_SIZE and files.read(uri, size - 8, 8) == sstable.MAGIC


def _is_index(uri: str) -> bool:
    return uri.lower().endswith(formats.SET_INDEX)


def _has_user_block(uri: str, files: FileSet) -> bool:
    """HDF5 may follow other bytes, at 512 times a power of two."""
    size = len(HDF5_SIGNATURE)
    shifts = range(9, max(files.size(uri) - size, 0).bit_length())
    return HDF5_SIGNATURE in files.read_spans(uri, [(1 << shift, size) for shift in shifts])


def _recognise_zip(uri: str, head: bytes, files: FileSet) -> Format:
    if head.startswith(zips.END) or zips.first_name(head).endswith(b".npy"):
        return formats.NPZ
    names = [member.name for member in zips.read_directory(uri, files).members]
    if any(name.endswith(formats.KERAS_WEIGHTS) for name in names):
        return formats.KERAS
    if any(name.endswith("data.pkl") for name in names):
        raise InvalidArgumentError(f"this is a PyTorch pickle, {_NEVER_UNPICKLED}", uri)
    if any(name.endswith(".npy") for name in names) or formats.suffix_of(uri) == ".npz":
        return formats.NPZ
    raise InvalidArgumentError("this zip archive has no arrays or weights; unpack it first", uri)


def _not_a_checkpoint(uri: str, head: bytes) -> Error:
    if not head:
        return DataLossError("the file is empty; copy or download it again", uri)
    for pattern, kind in _OTHER_KINDS.items():
        if re.match(pattern, head, re.DOTALL):
            return InvalidArgumentError(f"this is {kind}", uri)
    suffix = formats.suffix_of(uri)
    if suffix in formats.FILE_SUFFIXES or formats.V1_FILE.search(uri):
        message = "the file is cut short or damaged: its content is in no checkpoint format"
        return DataLossError(f"{message}; copy it again", uri)
    if suffix in (".pb", ".pbtxt", ".meta"):
        return InvalidArgumentError("this is a graph with no checkpoint; use fsio.runtime", uri)
    return InvalidArgumentError("this file is not a checkpoint, or is one that was cut short", uri)


def refuse_stand_in(uri: str, files: FileSet) -> None:
    """Raises if the file is what a failed download leaves in the place of the data."""
    head = b""
    with contextlib.suppress(Error):  # This only improves on an error that is already certain.
        head = files.read(uri, 0, min(files.size(uri), _HEAD_BYTES))
    for pattern, kind in _STAND_INS.items():
        if re.match(_TEXT_START + b"(?:" + pattern + b")", head):
            raise DataLossError(f"this is {kind}", uri)
