"""URIs as text: `scheme://path`, or else a local path. Nothing is percent-decoded."""

import os
import re

from fsio.errors import InvalidArgumentError

UriLike = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+._-]+)://")


def text(uri: UriLike) -> str:
    """Returns `uri` as a string, without the `fsio://` that sends fsspec's users here."""
    try:
        result = os.fsdecode(uri)
    except TypeError:
        kind = type(uri).__name__
        raise InvalidArgumentError(f"a URI must be a str or a PathLike, not {kind}") from None
    if "\0" in result:
        raise InvalidArgumentError("a URI cannot hold a NUL character", result)
    if not isinstance(uri, str) and re.match(r"[A-Za-z][A-Za-z0-9]+:/[^/]", result):
        raise InvalidArgumentError(
            "pathlib drops a slash from '://'; give the URI as a str", result
        )
    return result.removeprefix("fsio://")


def expanded(uri: UriLike) -> str:
    """Returns a checkpoint's or a model's path as a string, with a leading `~` made the home."""
    return os.path.expanduser(text(uri))


def anchored(uri: str) -> str:
    """Returns a URI that goes on naming the same file if the current directory changes."""
    return uri if has_scheme(uri) or os.path.isabs(uri) else os.path.join(os.getcwd(), uri)


def has_scheme(uri: str) -> bool:
    """Says whether `uri` starts with `scheme://`."""
    return _SCHEME.match(uri) is not None


def parse(uri: str) -> tuple[str, str]:
    """Splits into the lower-case scheme and the rest. A plain path has the scheme `file`."""
    match = _SCHEME.match(uri)
    if match is None:
        return "file", uri
    scheme, path = match[1].lower(), uri[match.end() :]
    if scheme != "file":
        return scheme, path
    host, _, rest = path.partition("/")
    if host.lower() not in ("", "localhost"):  # Or `file://out` would be the root.
        raise InvalidArgumentError("write file:///absolute/path, or else a plain path", uri)
    return scheme, rest if os.path.splitdrive(rest)[0].endswith(":") else f"/{rest}"


def system_path(uri: str) -> str | None:
    """Returns the path that `os` takes for `uri`, if there is one."""
    scheme, path = parse(uri)
    return path if scheme == "file" else None


def join(base: str, *names: str) -> str:
    """Appends trusted relative names to `base`. For untrusted ones, use `safe_join`."""
    for name in names:
        base = base + name if not base or base.endswith("/") else f"{base}/{name}"
    return base


def split(uri: str) -> tuple[str, str]:
    """Splits into the parent and the last name. A bare relative name has the parent `.`."""
    match = _SCHEME.match(uri)
    if match is None:
        parent, name = os.path.split(uri)
        return parent or ".", name
    parent, slash, name = uri[match.end() :].rpartition("/")
    return match[0] + (parent or slash), name


def beside(uri: str, name: str) -> str:
    """Returns `uri` with a trusted `name` in place of its last one."""
    return uri[: len(uri) - len(split(uri)[1])] + name


def strip_slashes(uri: str) -> str:
    """Returns `uri` without trailing slashes, unless they are all there is to its path."""
    return uri.rstrip("/") if parse(uri)[1].strip("/") else uri


def is_root(uri: str) -> bool:
    """Says whether `uri` is the top of its store, which has no name to remove."""
    return not parse(uri)[1].strip("/")


def path_problem(name: str) -> str | None:
    """Says why `name` is not a safe relative path on every system, or None if it is."""
    parts = re.split(r"[/\\]", name)
    if not name.isprintable() and re.search(r"[\x00-\x1f\x7f]", name):
        return "it holds a control character"
    if not parts[0] or re.match(r"[A-Za-z]:", name) or "://" in name:
        return "it is empty or absolute"
    if any(part.startswith("..") and not part.strip(". ") for part in parts):
        return "it climbs with '..'"
    if all(part in ("", ".") for part in parts):
        return "it names the folder itself"
    return None


def safe_join(root: UriLike, untrusted_name: str | bytes) -> str:
    """Returns the URI of `untrusted_name` inside `root`, or raises `InvalidArgumentError`.

    The check is on the text: links that already exist inside `root` are the caller's own.
    """
    root, name = text(root), os.fsdecode(untrusted_name)
    problem = path_problem(name)
    if problem is None and parse(root)[0] in ("http", "https") and re.search(r"[%?#]", name):
        problem = "a web server would decode it"
    if problem:
        raise InvalidArgumentError(f"{name!r} is not a path inside this folder: {problem}", root)
    return join(root, name)
