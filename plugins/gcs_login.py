"""Google's credentials, as gcsfs finds and refreshes them."""

import contextlib
import os
from collections.abc import Iterator

from fsio import errors

# gcsfs needs this module, which a background save could not import once the interpreter is exiting.
with contextlib.suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401


class Login:
    """`token` is whatever gcsfs takes. With None, the usual places are searched."""

    def __init__(self, project: str | None, token: object) -> None:
        try:
            from gcsfs.credentials import GoogleCredentials
        except ImportError as error:
            advice = "run: pip install 'fsio-checkpoint[gcs]'"
            raise errors.UnimplementedError(f"gs:// needs a package: {error}; {advice}") from error

        if isinstance(token, os.PathLike):
            token = os.fspath(token)
        # gcsfs would take the name of a missing file for an access token, and send it to Google.
        if isinstance(token, str) and token.endswith(".json") and not os.path.exists(token):
            raise errors.UnauthenticatedError(f"the key file {token} does not exist")
        # It would also pass over a bad key file, and go on as the machine or as nobody.
        if token is None and os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            token = "google_default"
        with _signing_in():
            self._found = GoogleCredentials(project, "full_control", token)
        self.project: str | None = self._found.project

    @property
    def secret(self) -> str | None:
        """The access token in use."""
        return getattr(self._found.credentials, "token", None)

    def headers(self) -> dict[str, str]:
        """Returns the headers that sign a request, with a new token if the old one is due."""
        headers: dict[str, str] = {}
        with _signing_in():
            self._found.apply(headers)
        return headers

    def renew(self) -> bool:
        """Replaces a token that was rejected before its time. Says whether that could be done."""
        from google.auth.transport.requests import Request

        with contextlib.suppress(errors.UnauthenticatedError), _signing_in(), self._found.lock:
            if self._found.credentials is not None:
                self._found.credentials.refresh(Request())
                return True
        return False


@contextlib.contextmanager
def _signing_in() -> Iterator[None]:
    """Names only the kind of a failure, for google-auth's messages can quote a key or a token."""
    from google.auth.exceptions import TransportError

    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        passing = isinstance(error, TransportError) or getattr(cause, "retryable", False)
        kind = errors.UnavailableError if passing else errors.UnauthenticatedError
        advice = "check the `token` option or GOOGLE_APPLICATION_CREDENTIALS"
        raise kind(f"cannot sign in to Google ({type(cause).__name__}); {advice}") from None
