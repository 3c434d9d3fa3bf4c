"""What is at a path: a checkpoint, a graph, a folder of checkpoints, or several of those."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import fsio
from fsio import uris
from fsio.checkpoint import Policy
from fsio.checkpoint.access.reader import restarting
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.locate import locate
from fsio.checkpoint.formats.registry import SAVED_MODEL_FILES
from fsio.checkpoint.formats.second_looks import confirming
from fsio.checkpoint.transfer.files import FileSet
from fsio.cli.records import listing
from fsio.cli.records.listing import Listing, Scope
from fsio.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from fsio.progress import Progress

if TYPE_CHECKING:  # Importing these would slow every plain listing.
    from fsio.checkpoint.manager.listing import Described
    from fsio.runtime import Summary

_META = ".meta"
_GRAPH_SUFFIXES = (".pb", ".pbtxt", _META)
_KERAS_FOLDER = {"config.json", "model.weights.h5"}
_UNREADABLE = (InvalidArgumentError, DataLossError)


@dataclass
class Inspection:
    """All that could be learned about one path."""

    uri: str
    checkpoints: "list[Described] | None" = None
    """Those of a folder."""
    model: "Summary | None" = None
    listing: Listing | None = None
    problem: Error | None = None
    """Why a part of what was asked for is missing here."""
    asides: list[Error] = field(default_factory=list)
    """What is wrong with a graph that was only found beside it, or why no tensors are shown."""

    @property
    def is_run(self) -> bool:
        """Whether the list of checkpoints says more than the latest's tensors would."""
        found = self.checkpoints or []
        return len(found) > 1 or any(item.latest for item in found)


@dataclass
class Inspector:
    """Finds an `Inspection`. If there is nothing at all to show, it raises."""

    scope: Scope
    tags: list[str] | None
    policy: Policy
    needs_tensors: bool
    """Whether a run's latest checkpoint is wanted, besides the list of its steps."""
    progress: Progress | None = None

    def inspect(self, uri: str) -> Inspection:
        """Starts again if a live run deletes the step that was chosen."""
        attempt = functools.partial(restarting, lambda: self._inspect(uri))
        return confirming(uris.expanded(uri), attempt, (NotFoundError,))

    def _inspect(self, uri: str) -> Inspection:
        found, uri = Inspection(uri), uris.expanded(uri)
        try:
            if fsio.isdir(uri):
                self._folder(found, uri)
            elif uri.lower().endswith(_GRAPH_SUFFIXES) and fsio.exists(uri):
                self._graph(found, uri)
            else:
                self._file_or_prefix(found, uri)
        except DataLossError as error:
            if not (found.model or found.listing or found.is_run):
                raise
            found.problem = error
        return found

    def _summary(self, uri: str) -> "Summary":
        from fsio import runtime

        return runtime.summarize(uri, tags=self.tags, policy=self.policy)

    def _graph(self, found: Inspection, uri: str) -> None:
        """Adds a graph and its variables. Either is shown if the other is damaged."""
        try:
            found.model = self._summary(uri)
        except DataLossError:
            with contextlib.suppress(Error):
                self._variables(found, uris.join(uri, "variables") if fsio.isdir(uri) else uri)
            raise
        if found.model.kind != "graph-def":
            self._variables(found, found.model.uri)

    def _variables(self, found: Inspection, uri: str) -> None:
        """A graph may well have none."""
        try:
            with FileSet() as files:
                location = locate(uri, files)
        except (NotFoundError, InvalidArgumentError):
            return
        if not fsio.isdir(location.uri):
            self._checkpoint(found, location.uri)

    def _checkpoint(self, found: Inspection, uri: str) -> None:
        try:
            found.listing = listing.read(uri, self.scope, self.policy, self.progress)
        except DataLossError:
            found.listing = listing.remains(uri, self.policy)
            raise

    def _file_or_prefix(self, found: Inspection, uri: str) -> None:
        try:
            self._checkpoint(found, uri)
        except (*_UNREADABLE, NotFoundError) as error:
            if found.listing or not self._graph_by_content(found, uri):
                self._graph_beside(found, registry.owner_of(uri) + _META)
                if isinstance(error, DataLossError) or not found.model:
                    raise
        else:
            if found.listing and _may_have_graph(found.listing):
                self._graph_beside(found, found.listing.uri + _META)
            elif found.listing and _may_be_keras_model(found.listing):
                self._graph_beside(found, found.listing.uri)

    def _graph_by_content(self, found: Inspection, uri: str) -> bool:
        """Adds a file that no checkpoint format knows, if it is a graph."""
        from fsio.runtime.loading.model_file import NotAGraphError

        with FileSet() as files:
            if not files.is_file(uri) or files.size(uri) > self.policy.max_graph_bytes:
                return False
            with contextlib.suppress(*_UNREADABLE):
                registry.recognise(uri, files)
                return False
        with contextlib.suppress(NotAGraphError, NotFoundError):
            found.model = self._summary(uri)
        return found.model is not None

    def _graph_beside(self, found: Inspection, uri: str) -> None:
        """A folder may have no graph, or too many to choose from."""
        if not fsio.exists(uri):
            return
        from fsio.runtime.loading.model_file import NotAGraphError

        try:
            with contextlib.suppress(NotAGraphError, NotFoundError, InvalidArgumentError):
                found.model = self._summary(uri)
        except Error as error:
            found.asides.append(error)

    def _folder(self, found: Inspection, uri: str) -> None:
        if any(fsio.exists(uris.join(uri, name)) for name in SAVED_MODEL_FILES):
            self._graph(found, uri)
            return
        from fsio.checkpoint.manager.listing import describe_folder

        items = found.checkpoints = describe_folder(uri)
        names = fsio.listdir(uri)
        if any(name.lower().endswith(_GRAPH_SUFFIXES) for name in names) or "variables" in names:
            if not items:
                self._graph(found, uri)
                return
            self._graph_beside(found, uri)
        elif _KERAS_FOLDER.issubset(names):
            self._graph_beside(found, uri)
        latest = next((item.uri for item in items if item.latest), None)
        is_whole = any(f.recognises_folder(set(names)) for f in registry.folder_formats())
        main = latest or (items[0].uri if len(items) == 1 and not is_whole else uri)
        is_step_folder = latest is not None and fsio.isdir(latest)  # It may hold several.
        if (len(items) <= 1 and not is_step_folder) or self.scope.select or self.scope.exclude:
            self._checkpoint(found, main)
        elif self.scope.stats:
            try:
                self._checkpoint(found, main)
            except (InvalidArgumentError, FailedPreconditionError) as error:  # It holds several.
                found.asides.append(error)
        elif self.needs_tensors or not latest or len(items) == 1:
            with contextlib.suppress(*_UNREADABLE, FailedPreconditionError):  # The list says why.
                self._checkpoint(found, main)


def _may_have_graph(found: Listing) -> bool:
    return any(f.name == found.format and _META in f.extra_ends for f in registry.FORMATS)


def _may_be_keras_model(found: Listing) -> bool:
    """Other HDF5 files are not opened again."""
    if found.format != "hdf5":
        return found.format == "keras"
    return any(name.startswith("model_weights/") for name in found.shown)
