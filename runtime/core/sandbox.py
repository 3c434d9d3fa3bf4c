"""Which files a graph may read. It can write none."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import product

import fsio
from fsio import links, store, uris
from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.schema.policy import Policy
from fsio.errors import PermissionDeniedError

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
        self._remembered: dict[str, bytes] = {}
        self._is_remembering = False

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Keeps the files that are read inside the block, such as those that fill tables."""
        self._is_remembering = True
        try:
            yield
        finally:
            self._is_remembering = False

    def as_loaded(self, path: str) -> bytes:
        """Returns a file as it was when the model was set up from it, or else as it is now."""
        kept = self._remembered.get(self._confine(path))
        return self.read(os.fsencode(path), lambda size: None) if kept is None else kept

    def read(self, path: bytes, check_size: Callable[[int], object]) -> bytes:
        """Returns the contents of a file, once `check_size` has accepted its size."""
        uri = self._confine(os.fsdecode(path))
        size = fsio.stat(uri).size
        check_size(size)
        if not size and (local := uris.system_path(uri)) and not os.path.isfile(local):
            # Reading a pipe would hang.
            raise PermissionDeniedError("a graph may read only ordinary files", uri)
        data = fsio.read_bytes(uri)
        if self._is_remembering:
            self._remembered[uri] = data
        return data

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
        for candidate, root in product(candidates, roots):
            if links.is_inside(candidate, root):
                return links.canonical(candidate)
        raise PermissionDeniedError(
            f"the graph may not read {path!r}, which leads outside the model's folder; "
            "to allow it, add its folder to Policy(readable=...)"
        )
