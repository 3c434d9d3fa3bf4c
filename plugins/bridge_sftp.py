"""fsspec's sftp, with what is left to the client: reasons, versions and reconnecting."""

import contextlib
import errno
import posixpath
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paramiko

from fsio import errors
from fsio.plugin import TEMPORARY, Bytes, Reader, WriteOptions
from fsio.plugins.bridge import BridgeFileSystem, BridgeReader, describe
from fsio.plugins.bridge_clients import Client

_SILENCE_SECONDS = 60
_PACKET = 1 << 15
_PACKETS_IN_FLIGHT = 256


class SFTPBridge(BridgeFileSystem):
    """One connection for each host, which is made again if it breaks."""

    @contextlib.contextmanager
    def client(self, path: str) -> Iterator[tuple[Client, str]]:
        try:
            with super().client(path) as (client, name), _connected(client):
                try:
                    yield client, name
                except FileNotFoundError as error:
                    if not isinstance(error, errors.Error):
                        _refuse_under_a_file(client, name)
                    raise
        except errors.UnknownError as error:
            if isinstance(error.__cause__, paramiko.AuthenticationException):
                raise errors.UnauthenticatedError(error.message) from None
            raise

    def _children(self, client: Client, name: str) -> Sequence[Mapping[str, Any]]:
        # fsspec's own listing takes a broken connection for its end.
        folder = name or "."
        return [client._decode_stat(found, folder) for found in client.ftp.listdir_attr(folder)]

    def open(self, path: str) -> Reader:
        return _Reader(self, path)

    def stage(self, path: str, source: str, staged: str, options: WriteOptions) -> None:
        with self.client(path) as (client, name):
            try:
                old = client.ftp.stat(name)
            except FileNotFoundError:
                old = None
            mode = options.mode if old is None else stat.S_IMODE(old.st_mode)
            if mode is not None:  # As private as the old file, before it holds anything.
                with client.ftp.open(staged, "w") as file, contextlib.suppress(PermissionError):
                    file.chmod(mode | stat.S_IWUSR)
            client.ftp.put(source, staged)

    def move(self, client: Client, old: str, new: str) -> None:
        """Times are whole seconds, and are all that tells two versions of one size apart."""
        if TEMPORARY in posixpath.basename(old):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if (last := client.ftp.stat(new).st_mtime) >= client.ftp.stat(old).st_mtime:
                    client.ftp.utime(old, (time.time(), last + 1))
        client.mv(old, new)

    def _remove(self, client: Client, name: str) -> None:
        if stat.S_ISDIR(client.ftp.lstat(name).st_mode):
            raise errors.IsDirectoryError("this is a directory; use rmdir")
        client.ftp.remove(name)

    # The server answers most refusals with the one word "Failure".
    def mkdir(self, path: str) -> None:
        try:
            super().mkdir(path)
        except errors.UnknownError:
            if self.find(path):
                raise errors.AlreadyExistsError("the name is taken") from None
            raise

    def rmdir(self, path: str) -> None:
        try:
            super().rmdir(path)
        except (errors.NotFoundError, errors.UnknownError):
            if any(self.list(path)):
                raise errors.FailedPreconditionError("the directory is not empty") from None
            raise


class _Reader(BridgeReader):
    """Holds the file open, so that it can be read to its end after it is replaced."""

    def __init__(self, bridge: BridgeFileSystem, path: str) -> None:
        super().__init__(bridge, path)
        with bridge.client(path) as (client, name):
            self._file = client.ftp.open(name)
            self.stat = describe(client._decode_stat(self._file.stat()))

    def _fetch(self, client: Client, name: str, start: int, end: int) -> Bytes:
        if self._file.sftp is not client.ftp:  # The connection is a new one.
            super()._require_same()
            self._file = client.ftp.open(name)
        packets = [(offset, min(_PACKET, end - offset)) for offset in range(start, end, _PACKET)]
        data = bytearray()
        for first in range(0, len(packets), _PACKETS_IN_FLIGHT):
            for packet in self._file.readv(packets[first : first + _PACKETS_IN_FLIGHT]):
                data += packet
        return data

    def _require_same(self) -> None:
        with self._bridge.client(self._path) as (client, _):
            if describe(client._decode_stat(self._file.stat())) != self.stat:
                raise errors.AbortedError("the file was changed while it was being read")

    def close(self) -> None:
        with contextlib.suppress(errors.Error), self._bridge.client(self._path):
            self._file.close()


@contextlib.contextmanager
def _connected(client: Client) -> Iterator[None]:
    if client.ftp.get_channel().closed:
        client.client.close()
        client._connect()
    channel = client.ftp.get_channel()
    channel.settimeout(channel.gettimeout() or _SILENCE_SECONDS)
    try:
        yield
    except errors.Error:
        raise
    except (EOFError, OSError, paramiko.SSHException) as error:
        if isinstance(error, OSError) and not (isinstance(error, TimeoutError) or channel.closed):
            raise
        channel.close()
        raise errors.UnavailableError(f"the connection broke: {error!r}") from error


def _refuse_under_a_file(client: Client, name: str) -> None:
    """The protocol has one code for a missing file and for a path that leads through a file."""
    while (name := posixpath.dirname(name)).strip("/"):
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(client.ftp.stat(name).st_mode):
                return
            raise NotADirectoryError(errno.ENOTDIR, "one of its parents is a file")
