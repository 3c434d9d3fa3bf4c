"""Google's credentials: whatever gcsfs takes, with the patience that the store itself gets."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from typing import Any

from fsio import errors
from fsio.plugins.transport import Transport, refusal

# gcsfs needs this module, which a background save could not import once the interpreter is exiting.
with contextlib.suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401

_ACCESS = "full_control"
_SCOPE = f"https://www.googleapis.com/auth/devstorage.{_ACCESS}"
_SAVED_LOGINS = ("browser", "cache")
_LAST_SECONDS = timedelta(seconds=10)
_REFRESH_PAUSE = 5.0
_METADATA_VARIABLES = ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP")
_REJECTIONS = re.compile(r"invalid_(grant|client|scope)|unauthorized_client|disabled_client")


class Login:
    """With no `token`, the usual places are searched. It is anonymous only if all are empty.

    `transport` carries the requests for tokens.
    """

    def __init__(self, project: str | None, token: object, transport: Transport) -> None:
        try:
            import gcsfs.credentials  # noqa: F401
        except ImportError as error:
            advice = "run: pip install 'fsio-checkpoint[gcs]'"
            raise errors.UnimplementedError(f"gs:// needs a package: {error}; {advice}") from error

        self.project = project
        self._token = os.fspath(token) if isinstance(token, os.PathLike) else token
        self._transport = transport
        self._lock = threading.Lock()
        self._next_refresh = 0.0
        self._credentials = self._find()

    @property
    def secret(self) -> str | None:
        """The access token in use, if the login is not anonymous."""
        return getattr(self._credentials, "token", None)

    def headers(self) -> dict[str, str]:
        """Returns the headers that sign a request, with a new token if the old one is due."""
        headers: dict[str, str] = {}
        if (credentials := self._credentials) is not None:
            if not credentials.valid:
                self._refresh_in_time(credentials)
            credentials.apply(headers)
        return headers

    def renew(self, rejected: Mapping[str, str]) -> bool:
        """Tries for better `headers` than those that the store rejected. Says if it got any."""
        with self._lock:
            if self._credentials is None:
                self._credentials = self._find()
            elif f"Bearer {self.secret}" in rejected.values():
                with contextlib.suppress(errors.UnauthenticatedError):
                    self._refresh(self._credentials)
        return self.headers() != rejected

    def _refresh_in_time(self, credentials: Any) -> None:
        """A token is due minutes before it ends, and serves until then if its server is down."""
        soon = datetime.now(UTC).replace(tzinfo=None) + _LAST_SECONDS
        serves = bool(credentials.token and credentials.expiry and credentials.expiry > soon)
        if not self._lock.acquire(blocking=not serves):
            return
        try:
            if not credentials.valid and not (serves and time.monotonic() < self._next_refresh):
                self._refresh(credentials)
        except OSError:
            if not serves:
                raise
            self._next_refresh = time.monotonic() + _REFRESH_PAUSE
        finally:
            self._lock.release()

    def _refresh(self, credentials: Any) -> None:
        from google.auth import compute_engine

        is_machine = isinstance(credentials, compute_engine.Credentials)
        with _signing_in():  # The metadata server may want a certificate that google-auth holds.
            credentials.refresh(_googles_own() if is_machine else self._request)

    def _find(self) -> Any:
        from gcsfs.credentials import GoogleCredentials
        from google.auth import compute_engine
        from google.oauth2.credentials import Credentials

        token = self._token
        with _signing_in():
            if token in (None, "google_default"):
                return self._search(is_optional=token is None)
            if token == "cloud":
                return compute_engine.Credentials()
            if isinstance(token, str) and token not in _SAVED_LOGINS and not os.path.exists(token):
                if token.endswith(".json"):
                    raise errors.UnauthenticatedError(f"the key file {token} does not exist")
                return Credentials(token)  # type: ignore[no-untyped-call]
            return GoogleCredentials(self.project, _ACCESS, token).credentials

    def _search(self, is_optional: bool) -> Any:
        """gcsfs's own search goes on as nobody after any failure, and after a wrong project."""
        import google.auth
        from gcsfs.credentials import GoogleCredentials
        from google.auth import _cloud_sdk, compute_engine

        key_file = _cloud_sdk.get_application_default_credentials_path()
        has_key = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or os.path.exists(key_file)
        is_named = any(map(os.environ.get, _METADATA_VARIABLES))
        try:
            credentials, project = google.auth.default([_SCOPE])
            self.project = self.project or project
        except google.auth.exceptions.DefaultCredentialsError:
            if not has_key and is_named and os.environ.get("NO_GCE_CHECK") != "true":
                credentials = compute_engine.Credentials()  # Its server may yet start.
            elif has_key or not is_optional:
                raise
            else:
                credentials = None
        if is_optional and isinstance(credentials, compute_engine.Credentials):
            try:
                self._refresh(credentials)
            except _NoAccountError:
                credentials = None
        if credentials is None:
            with contextlib.suppress(ValueError):
                return GoogleCredentials(self.project, _ACCESS, "cache").credentials
        return credentials

    def _request(
        self,
        url: str,
        method: str = "GET",
        body: bytes | str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: object = None,
        **others: object,
    ) -> object:
        """google-auth's `Request`, with the store's certificates, proxy and kinds of error."""
        if others:
            return _googles_own()(url, method, body, headers, **others)
        data = [body.encode() if isinstance(body, str) else body] if body else []
        reply = self._transport.request(method, url, headers or {}, data)
        content = reply.read()
        if reply.status in (408, 429) or reply.status >= 500:
            raise refusal("Google's token server", reply.status, "", kind=errors.UnavailableError)
        return SimpleNamespace(status=reply.status, headers=reply.headers, data=content)


class _NoAccountError(errors.UnauthenticatedError):
    """The metadata server answered that this machine has no service account."""


def _googles_own() -> Any:
    from google.auth.transport.requests import Request

    return Request()


@contextlib.contextmanager
def _signing_in() -> Iterator[None]:
    try:
        yield
    except errors.Error:
        raise
    except Exception as error:
        raise _explained(error) from None


def _explained(error: Exception) -> errors.Error:
    """Names only the kind of a failure, for google-auth's messages can quote a key or a token."""
    from google.auth.exceptions import TransportError

    cause = error.__cause__ or error
    advice = "check the `token` option or GOOGLE_APPLICATION_CREDENTIALS"
    status = getattr(cause.args[-1], "status", 0) if cause.args else 0
    if status == 404:
        return _NoAccountError(f"this machine has no Google service account; {advice}")
    is_unanswered = isinstance(cause, TransportError) or isinstance(error, TransportError)
    if (is_unanswered and not 400 <= status < 500) or getattr(error, "retryable", False):
        advice = "a public bucket needs none: call fsio.configure('gs', anon=True)"
        return errors.UnavailableError(f"Google's metadata server gives no token; {advice}")
    if rejection := _REJECTIONS.search(str(error)):
        return errors.UnauthenticatedError(f"Google rejects the key ({rejection[0]}); {advice}")
    kind = type(cause).__name__
    return errors.UnauthenticatedError(f"cannot sign in to Google ({kind}); {advice}")
