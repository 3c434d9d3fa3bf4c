"""Status codes, and the one family of exceptions that fsio raises."""

import contextlib
import enum
import errno
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar


class Code(enum.IntEnum):
    """TensorFlow's status codes, with the same names and numbers."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Error(Exception):
    """Base of every fsio error: `message` is the cause, `uri` the file it concerns, if any."""

    code: ClassVar[Code] = Code.UNKNOWN
    errno: int | None
    _errno: ClassVar[int | None] = None

    def __init__(self, message: str, uri: str | None = None) -> None:
        Exception.__init__(self, message)
        self.message = message
        self.uri = uri
        if isinstance(self, OSError):
            self.errno = self._errno

    if not TYPE_CHECKING:  # OSError's fields, which its stubs declare to be plain attributes.
        filename = property(lambda self: self.uri)
        strerror = property(lambda self: redacted(self.message))

    def __str__(self) -> str:
        parts = [self.uri, self.message] if self.uri else [self.message]
        return printable(": ".join(map(redacted, parts)), keep="\n")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.uri), self.__dict__


@contextlib.contextmanager
def naming(uri: str | None) -> Iterator[None]:
    """Gives `uri` to any error that names no file."""
    try:
        yield
    except Error as error:
        error.uri = error.uri or uri
        raise


def redacted(text: str) -> str:
    """Returns `text` without the passwords in its URIs, or the queries that sign web addresses."""
    text = re.sub(r"(://[^/:\s]*:)[^/\s]*@", r"\1***@", text)
    text = re.sub(r"(?i)(https?://)[^/:\s]*@", r"\1***@", text)  # A lone name is a token.
    return re.sub(r"(?i)((?:^https?://[^?]*|https?://[^?\s]{0,2000})\?)\S*[^:\s]", r"\1***", text)


def printable(text: str, keep: str = "") -> str:
    """Returns `text` with whatever could steer a terminal spelled as a Python escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


class CancelledError(Error):
    """The work was stopped because another part of it failed or was interrupted."""

    code = Code.CANCELLED


class UnknownError(Error, OSError):
    """A failure that fits no other code."""


class InvalidArgumentError(Error, ValueError):
    """The request is wrong whatever the state of the files."""

    code = Code.INVALID_ARGUMENT


class DeadlineExceededError(Error, TimeoutError):
    """The store did not answer in time."""

    code = Code.DEADLINE_EXCEEDED
    _errno = errno.ETIMEDOUT


class NotFoundError(Error, FileNotFoundError):
    """The store answered that the thing does not exist."""

    code = Code.NOT_FOUND
    _errno = errno.ENOENT


class AlreadyExistsError(Error, FileExistsError):
    """The name is taken."""

    code = Code.ALREADY_EXISTS
    _errno = errno.EEXIST


class PermissionDeniedError(Error, PermissionError):
    """The caller, or the file being read, may not do this."""

    code = Code.PERMISSION_DENIED
    _errno = errno.EACCES


class ResourceExhaustedError(Error, OSError):
    """A disk, a quota or a budget ran out."""

    code = Code.RESOURCE_EXHAUSTED


class FailedPreconditionError(Error, OSError):
    """The files are not in the state that the request needs."""

    code = Code.FAILED_PRECONDITION


class IsDirectoryError(FailedPreconditionError, IsADirectoryError):
    """A file was needed, and this is a directory."""

    _errno = errno.EISDIR


class NotDirectoryError(FailedPreconditionError, NotADirectoryError):
    """A directory was needed, and this or one of its parents is a file."""

    _errno = errno.ENOTDIR


class AbortedError(Error, OSError):
    """Another writer changed the file first."""

    code = Code.ABORTED


class OutOfRangeError(Error, EOFError):
    """A read ran past the end of the file. `data` holds the bytes that were there."""

    code = Code.OUT_OF_RANGE

    def __init__(self, message: str, uri: str | None = None, data: bytes = b"") -> None:
        super().__init__(message, uri)
        self.data = data


class UnimplementedError(Error, NotImplementedError):
    """The scheme, format or operation is not supported."""

    code = Code.UNIMPLEMENTED


class InternalError(Error):
    """A store or plugin broke its contract."""

    code = Code.INTERNAL


class UnavailableError(Error, ConnectionError):
    """A passing failure: the same request may succeed later."""

    code = Code.UNAVAILABLE


class DataLossError(Error, OSError):
    """Stored bytes are damaged, cut short or malformed."""

    code = Code.DATA_LOSS


class UnauthenticatedError(Error, PermissionError):
    """Credentials are missing or were rejected."""

    code = Code.UNAUTHENTICATED
    _errno = errno.EACCES


_BY_ERRNO: dict[int | None, type[Error]] = {
    errno.EDQUOT: ResourceExhaustedError,
    errno.EFBIG: ResourceExhaustedError,
    errno.EMFILE: ResourceExhaustedError,
    errno.EMLINK: ResourceExhaustedError,
    errno.ENFILE: ResourceExhaustedError,
    errno.ENOMEM: ResourceExhaustedError,
    errno.ENOSPC: ResourceExhaustedError,
    errno.EROFS: PermissionDeniedError,
    errno.EBUSY: FailedPreconditionError,
    errno.ELOOP: FailedPreconditionError,
    errno.ENOTEMPTY: FailedPreconditionError,
    errno.EINVAL: InvalidArgumentError,
    errno.ENAMETOOLONG: InvalidArgumentError,
    errno.ENOSYS: UnimplementedError,
    errno.EOPNOTSUPP: UnimplementedError,
    errno.EXDEV: UnimplementedError,
    errno.EPIPE: UnknownError,
    errno.ESTALE: UnavailableError,  # Another host replaced it, and a new look-up will see that.
}
_BY_CLASS: dict[type[OSError], type[Error]] = {
    FileNotFoundError: NotFoundError,
    FileExistsError: AlreadyExistsError,
    PermissionError: PermissionDeniedError,
    IsADirectoryError: IsDirectoryError,
    NotADirectoryError: NotDirectoryError,
    TimeoutError: DeadlineExceededError,
    ConnectionError: UnavailableError,
    OSError: UnknownError,
}


def from_os_error(error: OSError, uri: str | None = None) -> Error:
    """Returns the fsio error that means what `error` means."""
    kind = _BY_ERRNO.get(error.errno) or next(
        ours for builtin, ours in _BY_CLASS.items() if isinstance(error, builtin)
    )
    translated = kind(error.strerror or str(error) or type(error).__name__, uri)
    if isinstance(translated, OSError) and error.errno is not None:
        translated.errno = error.errno
    return translated
