"""Which files make up a checkpoint, and `remove`."""

from fsio import uris
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.format import Location
from fsio.checkpoint.formats.common.members import Members
from fsio.checkpoint.formats.locate import locate, require_direct
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, NotFoundError
from fsio.uris import UriLike

Holdings = list[tuple[Location, Members]]


def remove(uri: UriLike) -> None:
    """Deletes a checkpoint, which may be damaged. It takes any path that `load` takes.

    The file that names the others goes first. A folder that holds it, and its state file, stay.
    """
    delete(holdings(uris.expanded(uri)))


def delete(found: Holdings) -> None:
    """Deletes what `holdings` found. What was hidden goes first, so that it never shows."""
    for location, members in reversed(found):
        location.format.remove(location.uri, members)


def files_of(uri: UriLike) -> list[str]:
    """Returns a checkpoint's files and what dead writers left of it, the naming one first."""
    return [file for _, members in holdings(uris.expanded(uri)) for file in members.files]


def holdings(uri: str) -> Holdings:
    """Returns the checkpoint that `uri` means, and then those that it hides under its name."""
    try:
        with FileSet() as files:
            location = locate(uri, files, registry.recognise_damaged)
    except (NotFoundError, DataLossError) as error:
        if remains := _remains(uri) or _remains(error.uri or uri):
            return remains
        raise
    require_direct(uri, location)
    name, listing = location.name, registry.neighbours(location.name)
    own = location.format.members(location.uri, listing)
    if not own.head or own.is_doubtful:
        raise NotFoundError("there is no checkpoint here, only another program's file", name)
    if uri == own.head != name:  # This head, and no other.
        return [(location, own)]
    others = registry.named(name, listing).items()
    hidden = [
        (f, m) for f, m in others if m.head != own.head and not (m.has_lost_head or m.is_doubtful)
    ]
    return [(location, own), *((Location(format, name), members) for format, members in hidden)]


def _remains(uri: str) -> Holdings:
    """Returns what is left of a checkpoint that has no head, or one that leads nowhere."""
    name = registry.owner_of(uri)
    found = registry.named(name, registry.neighbours(name)) if uris.split(name)[1] else {}
    return [
        (Location(format, name), members)
        for format, members in found.items()
        if not members.is_doubtful
    ]
