"""Which files a graph may read. It can write none."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import product

import fsio
from fsio import store, uris
from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.schema.policy import Policy
from fsio.errors import PermissionDeniedError

_SNAPSHOT = re.compile(r"(.*)/snapshots/[^/]+(?:/.*)?", re.DOTALL)

READS_FILES = "reads files"
OUTSIDE_OPS = {
    "writes files": frozenset(
        [
            "WriteFile",
            "Save",
            "SaveV2",
            "SaveSlices",
            "MergeV2Checkpoints",
            "SaveDataset",
            "SaveDatasetV2",
            "CacheDataset",
            "CacheDatasetV2",
            "SnapshotDataset",
            "SnapshotDatasetV2",
            "DatasetToTFRecord",
            "CreateSummaryFileWriter",
            "CreateSummaryDbWriter",
            "ExperimentalDatasetToTFRecord",
            "DistributedSave",
        ]
    ),
    "calls Python": frozenset(["PyFunc", "PyFuncStateless", "EagerPyFunc"]),
    "uses the network": frozenset(
        [
            "Rpc",
            "TryRpc",
            "RpcClient",
            "RpcServer",
            "RpcCall",
            "RemoteCall",
            "Send",
            "Recv",
            "_Send",
            "_Recv",
            "DebugIdentity",
            "DebugIdentityV2",
            "DebugIdentityV3",
            "DebugNanCount",
            "DebugNumericSummary",
            "DataServiceDataset",
            "DataServiceDatasetV2",
            "DataServiceDatasetV3",
            "DataServiceDatasetV4",
            "RegisterDataset",
            "RegisterDatasetV2",
        ]
    ),
    READS_FILES: frozenset(
        [
            "ReadFile",
            "MatchingFiles",
            "ImmutableConst",
            "InitializeTableFromTextFile",
            "Restore",
            "RestoreV2",
            "InitializeTableFromTextFileV2",
            "RestoreSlice",
            "LoadAndRemapMatrix",
            "GenerateVocabRemapping",
            "ReaderRead",
            "ReaderReadV2",
            "ReaderReadUpTo",
            "ReaderReadUpToV2",
            "TextLineDataset",
            "TFRecordDataset",
            "TFRecordDatasetV2",
            "FixedLengthRecordDataset",
            "FixedLengthRecordDatasetV2",
            "CSVDataset",
            "CSVDatasetV2",
            "SqlDataset",
            "LoadDataset",
            "MatchingFilesDataset",
        ]
    ),
}
"""TensorFlow's ops that reach outside the graph, by what they do. A few readers have kernels."""


def outside_effect(op: str) -> str | None:
    """Says what an op would do outside the graph, if anything."""
    return next((effect for effect, ops in OUTSIDE_OPS.items() if op in ops), None)


class Sandbox:
    """The model's folder, the folders that the caller has granted, and the chosen checkpoint."""

    def __init__(
        self,
        folder: str | None = None,
        granted: Iterable[uris.UriLike] = (),
        checkpoint: Reader | None = None,
    ) -> None:
        self.folder = folder
        self._granted = granted
        self._checkpoint = checkpoint

    def read(self, path: bytes, check_size: Callable[[int], object]) -> bytes:
        """Returns the contents of a file, once `check_size` has accepted its size."""
        uri = self._confine(os.fsdecode(path))
        size = fsio.stat(uri).size
        check_size(size)
        if not size and uris.parse(uri)[0] == "file" and not os.path.isfile(uri):
            # Reading a pipe would hang.
            raise PermissionDeniedError("a graph may read only ordinary files", uri)
        return fsio.read_bytes(uri)

    def open_checkpoint(self, prefix: bytes, policy: Policy) -> AbstractContextManager[Reader]:
        """Opens a checkpoint, if the graph may read all of its files."""
        if self._checkpoint and os.fsdecode(prefix) == self._checkpoint.uri:
            return nullcontext(self._checkpoint)
        uri = self._confine(os.fsdecode(prefix))
        parent, name = uris.split(uri)
        for entry in store.entries(parent, name):
            if entry.is_dir and entry.name == name:
                raise PermissionDeniedError("a graph must name a checkpoint, not a folder", uri)
            self._confine(uris.join(parent, entry.name))
        return Reader(uri, policy, will_read=True)

    def _confine(self, path: str) -> str:
        """A relative path may start from the working directory or from the model's folder."""
        roots = [*filter(None, [self.folder]), *map(uris.text, self._granted)]
        candidates = [uris.text(path)]
        if self.folder and not uris.path_problem(path):
            candidates.append(uris.join(self.folder, path))
        for candidate, root in product(candidates, map(_canonical, roots)):
            target = _canonical(candidate)
            if _holds(root, target) or _is_cached(root, candidate, target):
                return target
        raise PermissionDeniedError(
            f"the graph may not read {path!r}, which leads outside the model's folder; "
            "to allow it, add its folder to Policy(readable=...)"
        )


def _canonical(uri: str) -> str:
    """Returns a local path with its links followed, and any other URI as it is."""
    scheme, path = uris.parse(uri)
    return os.path.realpath(path).replace(os.sep, "/") if scheme == "file" else uri


def _is_cached(root: str, link: str, target: str) -> bool:
    """A Hugging Face cache keeps the files of `snapshots/REVISION` as links into `blobs`."""
    snapshot = _SNAPSHOT.fullmatch(root)
    if not snapshot or uris.parse(link)[0] != "file":
        return False
    is_blob = uris.split(target)[0] == f"{snapshot[1]}/blobs"
    return is_blob and _holds(root, _canonical(uris.split(link)[0]))


def _holds(root: str, uri: str) -> bool:
    prefix = uris.join(root, "")
    if not uri.startswith(prefix):
        return uri == root
    try:
        uris.safe_join(root, uri.removeprefix(prefix))
    except fsio.InvalidArgumentError:
        return False
    return True
