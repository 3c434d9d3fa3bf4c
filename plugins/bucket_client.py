"""What S3 and GCS have in common: the requests that each must supply, and the rules above them."""

import abc
import base64
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeVar

from awscrt import checksums

from fsio import errors, parallel, retry
from fsio.counters import Name
from fsio.plugin import Bytes, Stat, Upload, WriteOptions
from fsio.plugins.transport import Reply

T = TypeVar("T")

TOKEN = "fsio-write"
"""The metadata entry that says which write made an object."""
_SINGLE_DELETES_IN_FLIGHT = 8


class Key(NamedTuple):
    """An object's address."""

    bucket: str
    name: str

    @property
    def page_type(self) -> str | None:
        """The `Content-Type` by which a browser shows a page, and does not download it."""
        return "text/html" if self.name.lower().endswith((".html", ".htm")) else None


class Head(NamedTuple):
    """An object's facts, and the `WriteOptions.token` of the write that made it."""

    stat: Stat
    token: str | None


class Page(NamedTuple):
    """One page of a listing, with whole names. `cursor` leads to the next, if there is one."""

    objects: list[tuple[str, Stat]]
    prefixes: list[str]
    cursor: str | None


class Folders:
    """The folders that a store keeps apart from its objects. Most have none."""

    def exists(self, folder: Key) -> bool:
        """Whether there is such a folder."""
        return False

    def under(self, prefix: Key) -> Iterator[str]:
        """Yields the whole names that start with `prefix`, at any depth."""
        return iter(())

    def remove(self, folder: Key) -> None:
        """Removes a folder, unless there is a file at some depth in it."""


class Client(abc.ABC):
    """One service's requests. `count` takes the name of a figure in `fsio.metrics`."""

    delete_limit: ClassVar[int]
    """The most objects that one request deletes."""
    version_header: ClassVar[str]
    """The header of a download that holds `Stat.version`."""
    retry_deadline: float | None = None
    folders = Folders()

    def __init__(self, count: Callable[[Name], None]) -> None:
        self._count = count

    @abc.abstractmethod
    def head(self, key: Key) -> Head:
        """Describes an object."""

    @abc.abstractmethod
    def page(self, prefix: Key, shallow: bool, cursor: str | None, limit: int) -> Page:
        """Lists names that start with `prefix`; if `shallow`, only up to their next slash."""

    @abc.abstractmethod
    def get(self, key: Key, byte_range: str, version: str | None) -> Reply:
        """Starts downloading stored bytes, of that `version` if one is given."""

    @abc.abstractmethod
    def put(self, key: Key, data: Sequence[Bytes], options: WriteOptions) -> None:
        """Writes an object in one request."""

    @abc.abstractmethod
    def upload(self, key: Key, options: WriteOptions) -> Upload:
        """Starts writing an object in parts."""

    @abc.abstractmethod
    def copy(self, source: Key, target: Key, options: WriteOptions) -> None:
        """Copies an object of any size inside the service."""

    @abc.abstractmethod
    def delete(self, bucket: str, names: Sequence[str]) -> Mapping[str, errors.Error]:
        """Deletes up to `delete_limit` objects, and returns the failures by name."""

    def delete_singly(
        self, bucket: str, names: Sequence[str], request: Callable[[Key], object]
    ) -> dict[str, errors.Error]:
        """Does the work of `delete` with one `request` for each object."""
        failures: dict[str, errors.Error] = {}

        def delete(name: str) -> None:
            try:
                self.retrying(functools.partial(request, Key(bucket, name)))
            except (errors.NotFoundError, errors.PermissionDeniedError) as error:
                failures[name] = error

        parallel.for_each(delete, names, _SINGLE_DELETES_IN_FLIGHT)
        return failures

    def retrying(self, request: Callable[[], T]) -> T:
        """Retries one request of a longer job, so that a fault does not start the job again."""
        return retry.call(request, lambda: self._count("retries"), self.retry_deadline)

    def publish(
        self, key: Key, options: WriteOptions, write: Callable[[], object], look_first: bool
    ) -> None:
        """Makes the request that puts an object at `key`, and explains a refusal.

        A write whose reply was lost fails its next attempt against itself, which the token shows.
        `look_first` checks the condition beforehand, for servers that may ignore it.
        """
        conditional = options.create_only or options.if_version is not None
        if look_first and conditional and self._is_written(key, options):
            return
        try:
            self.retrying(write)
        except (errors.AbortedError, errors.NotFoundError):
            if not self.retrying(lambda: self._is_written(key, options)):
                raise

    def _is_written(self, key: Key, options: WriteOptions) -> bool:
        """Whether this write has happened. If it has not and now cannot, raises the reason."""
        try:
            current = self.head(key)
        except errors.NotFoundError:
            current = None
        if current and current.token == options.token:
            return True
        if current and options.create_only:
            raise errors.AlreadyExistsError("the file already exists") from None
        if options.if_version not in (None, current and current.stat.version):
            raise errors.AbortedError("another writer changed the file first") from None
        return False


def groups(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Cuts `items` into runs of at most `size`."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def crc32c(data: Sequence[Bytes]) -> int:
    """Returns the CRC32C of `data` joined."""
    crc = 0
    for piece in data:
        crc = checksums.crc32c(piece, crc)
    return crc


def encode_crc(crc: int) -> str:
    """Spells a CRC32C as both services do."""
    return base64.b64encode(crc.to_bytes(4, "big")).decode()
