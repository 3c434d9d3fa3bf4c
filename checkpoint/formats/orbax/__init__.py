"""Orbax's folders: OCDBT or plain Zarr, as one item or as a step with several."""

from collections.abc import Collection

from fsio import store, uris
from fsio.checkpoint.formats.common.format import FolderFormat, Specimen
from fsio.checkpoint.formats.common.members import Members, file_names
from fsio.checkpoint.formats.common.step_records import StepRecord, numbers_in, read_state
from fsio.checkpoint.formats.orbax import steps
from fsio.checkpoint.formats.orbax.folders import (
    AGGREGATE,
    MANIFEST,
    STEP,
    TREE,
    Folder,
    is_aggregate,
)
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.plugin import TEMPORARY, Entry

_MOST_ITEMS = 16
_METRICS = "metrics/metrics"


class Orbax(FolderFormat):
    name = "orbax"
    head_end = f"/{TREE}"
    other_heads = (STEP,)

    def owns(self, path: str) -> bool:
        return bool(steps.OWN_FILE.fullmatch(path))

    def has_lost_head(self, paths: Collection[str]) -> bool:
        """Other programs use some of its names too."""
        return any(path in paths for path in (MANIFEST, "_sharding", "ocdbt.process_0/"))

    def remains(self, uri: str) -> list[str]:
        """A manifest alone may be that of any program that uses TensorStore."""
        if not self.has_lost_head(
            {e.name + "/" * e.is_dir for e in store.entries(uri)} - {MANIFEST}
        ):
            return []
        with FileSet() as files:
            return steps.remains(Folder.listed(self.name_of(uri), files, DEFAULT))

    def step_record(self, folder: str, listing: list[Entry]) -> StepRecord | None:
        facts, reported = (read_state(folder, path, listing) for path in (STEP, _METRICS))
        if not (reported or any(entry.name == STEP for entry in listing)):
            return None
        is_finished = facts.get("commit_timestamp_nsecs", True) is not None
        return StepRecord(numbers_in(facts.get("metrics")) | numbers_in(reported), is_finished)

    def resembles(self, specimen: Specimen) -> bool:
        return uris.split(specimen.uri)[1] == AGGREGATE and is_aggregate(specimen.start)

    def resembles_folder(self, folder: str, listing: list[Entry]) -> bool:
        """An old step has no file of its own. Unlike a run's, its subfolders are not numbered."""
        names = [entry.name for entry in listing if entry.is_dir]
        is_step = uris.strip_slashes(folder)[-1:].isdigit() or steps.ONLY_ITEM in names
        if not is_step or len(names) > _MOST_ITEMS or any(TEMPORARY in e.name for e in listing):
            return False
        if any(name[-1].isdigit() for name in names):
            return False
        return any(_is_item(uris.join(folder, name)) for name in names)

    def find(self, uri: str, files: FileSet) -> str | None:
        folder, name = uris.split(uri)
        return folder if name in (TREE, STEP) and files.is_file(uri) else None

    @gc_pause.paused()
    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        return steps.read_table(Folder.listed(self.name_of(uri), files, policy))

    def members_inside(self, uri: str) -> Members:
        """The trees come before the chunks, so a copy makes them last."""
        found = store.find(uri)
        listing = store.entries(uri) if found and found.is_dir else []
        is_known = self.recognises_folder(file_names(listing)) or _is_item(uri)
        if not (is_known or self.resembles_folder(uri, listing)):
            return Members()
        with FileSet() as files:
            folder = Folder.listed(self.name_of(uri), files, DEFAULT)
            heads = steps.heads(folder)
            data = sorted(set(steps.own_paths(folder)).difference(heads))
        head, *others = [uris.join(uri, path) for path in heads]
        return Members(head, others + [uris.join(uri, path) for path in data])

    def remove(self, uri: str, members: Members) -> None:
        """Every tree goes before any chunk, as a chunk that is missing can read as zeros."""
        trees = [file for file in members.data if uris.split(file)[1] in (TREE, AGGREGATE)]
        Members(members.head, trees).delete()
        super().remove(uri, Members(None, members.files))


def _is_item(folder: str) -> bool:
    with FileSet() as files:
        if files.is_file(uris.join(folder, TREE)):
            return True
        file = uris.join(folder, AGGREGATE)
        return files.is_file(file) and is_aggregate(Specimen(file, files).start)
