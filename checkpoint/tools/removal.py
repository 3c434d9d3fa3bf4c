"""Which files make up a checkpoint, and `remove`."""

from fsio import directories, links, store, uris
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.format import Location
from fsio.checkpoint.formats.common.members import Members, file_names
from fsio.checkpoint.formats.locate import locate, require_direct
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, InvalidArgumentError, NotFoundError
from fsio.plugin import TEMPORARY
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
    """Returns the checkpoint that `uri` means, and then those that it hides under its name.

    A link to a folder, such as `latest`, holds nothing but itself. A folder does not hold its data.
    """
    found, folder = _holdings(uri), uris.strip_slashes(uri)
    location, members = found[0]
    if not members.files[0].startswith(f"{folder}/"):
        return found
    if links.is_link(folder) and location.name == folder:
        return [(location, Members(folder))]
    from fsio.checkpoint.formats import vacancy  # Its patterns are slow to compile.

    if links.is_link(folder) or vacancy.may_be_data(uris.split(location.uri)[1]):
        doubt = "is a link to a folder" if links.is_link(folder) else "has only what may be data"
        raise InvalidArgumentError(f"this {doubt}; if you mean {location.name}, name that", folder)
    return found


def _holdings(uri: str) -> Holdings:
    try:
        with FileSet() as files:
            location = locate(uri, files, registry.recognise_damaged)
    except (NotFoundError, DataLossError) as error:
        if remains := _remains(uri) or _remains(error.uri or uri) or _headless_folder(uri):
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


def _headless_folder(uri: str) -> Holdings:
    """Returns what is left in a folder that was a checkpoint, with a dead removal's marker."""
    if not directories.isdir(uri):
        return []
    names, found = file_names(store.entries(uri)), []
    for format in registry.folder_formats():
        if paths := format.remains(uri):
            marks = tuple(head + TEMPORARY for head in format.heads)
            paths += [name for name in names if name.startswith(marks)]
            found.append((Location(format, uri), Members(None, [uris.join(uri, p) for p in paths])))
    return found
