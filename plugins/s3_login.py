"""AWS credentials, as botocore finds them, with the patience that the store itself gets."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import botocore.session
from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest, AWSResponse

from fsio.errors import Error, UnauthenticatedError, UnavailableError

_LAST_SECONDS = 30
_CREDENTIAL_SERVERS = ("container-role", "iam-role")
_REFUSED = re.compile(r"non 200 response 4(?!08|29)")
_PASSING_CODES = ("IDPCommunicationError", "Throttling", "TooManyRequestsException")


def find(session: botocore.session.Session, emulated: bool) -> Any:
    """Returns the session's credentials. A missing login is an error, never an anonymous one."""
    providers = session.get_component("credential_provider")
    if emulated:
        providers.remove("iam-role")
    else:
        _report_overload(providers.get_provider("iam-role"))
    credentials = session.get_credentials()
    if credentials is None:
        raise UnauthenticatedError(
            "no AWS credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or for a public bucket call fsio.configure('s3', anon=True)"
        )
    # Left alone, botocore gives up keys that have ten minutes to run if their server is down.
    credentials._mandatory_refresh_timeout = _LAST_SECONDS
    return credentials


@contextlib.contextmanager
def signing_in() -> Iterator[None]:
    """Turns botocore's failures to get credentials into fsio's errors."""
    try:
        yield
    except exceptions.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = error.response.get("Error", {}).get("Code")
        passes = status >= 500 or code in _PASSING_CODES
        raise _failure(passes, f"the role could not be assumed: {code}") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise _failure(True, error) from None
    except exceptions.BotoCoreError as error:
        from_server = error.kwargs.get("provider") in _CREDENTIAL_SERVERS
        raise _failure(from_server and not _REFUSED.search(str(error)), error) from None
    except RuntimeError as error:
        if "still expired" not in str(error):  # botocore has no class for this.
            raise
        raise _failure(False, error) from None


def _failure(passes: bool, reason: object) -> Error:
    return (UnavailableError if passes else UnauthenticatedError)(f"cannot sign in to S3: {reason}")


def _report_overload(provider: Any) -> None:
    """botocore takes an instance's busy metadata service for one that has no role."""

    def checked(request: AWSPreparedRequest) -> AWSResponse:
        response = send(request)
        if response.status_code == 429 or response.status_code >= 500:
            raise _failure(True, f"the instance's metadata service answered {response.status_code}")
        return response

    with contextlib.suppress(AttributeError):
        http = provider._role_fetcher._session
        send, http.send = http.send, checked
