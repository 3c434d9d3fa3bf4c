"""Names the files that people mistake for checkpoints."""

import contextlib
import re

from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, Error, InvalidArgumentError

_START_BYTES = 512
TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
_STAND_INS = {
    rb"version https://(git-lfs|hawser)": "a Git LFS pointer, not the data; run `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer, not the data; run `git annex get`",
    rb"(?i:<!doctype html|<html|<head|<body|<!--)": (
        "an HTML page, probably the error or login page of a failed download; download it again"
    ),
    rb"<\?xml|<Error>": "an XML document, probably a failed download's error; download it again",
}
_OTHER_KINDS = {
    rb"\x80[\x02-\x05]|\(dp[01]\n|c[\w.]+\n\w+\n": (
        "a bare pickle, as joblib writes, and no checkpoint; ask for the weights as .safetensors"
    ),
    rb"....TFL3": "a TensorFlow Lite model, which fsio does not read",
    rb"\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": (
        "a compressed file or an archive; unpack it first"
    ),
}


def refuse_stand_in(uri: str, files: FileSet) -> None:
    """Raises if the file is what a failed download leaves in the place of the data."""
    start = _start(uri, files)
    for pattern, kind in _STAND_INS.items():
        if re.match(TEXT_START + b"(?:" + pattern + b")", start):
            raise DataLossError(f"this is {kind}", uri)


def refuse_other_kind(uri: str, files: FileSet) -> None:
    """Raises if the file is sound, but of a kind that fsio does not read."""
    start = _start(uri, files)
    for pattern, kind in _OTHER_KINDS.items():
        if re.match(pattern, start, re.DOTALL):
            raise InvalidArgumentError(f"this is {kind}", uri)


def _start(uri: str, files: FileSet) -> bytes:
    with contextlib.suppress(Error):  # This only improves on an error that is already certain.
        return files.read(uri, 0, min(files.size(uri), _START_BYTES))
    return b""
