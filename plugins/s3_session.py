"""Calls to S3. botocore, the client beneath s3fs, signs and parses; our transport carries."""

import base64
import contextlib
import hashlib
import io
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import exceptions, handlers, loaders
from botocore.awsrequest import AWSPreparedRequest, AWSRequest, AWSResponse
from botocore.config import Config
from botocore.parsers import ResponseParserError
from botocore.utils import parse_timestamp

from fsio import errors
from fsio.plugin import Bytes
from fsio.plugins import s3_login
from fsio.plugins.bucket_client import Key, crc32c, encode_crc
from fsio.plugins.s3_ranges import RangeRequests
from fsio.plugins.transport import Reply, Transport, Verify, refusal

Fields = dict[str, Any]
"""The parameters or the result of an operation, as S3's API reference names them."""

# Not all of the domain: another store may stand behind one of its machines or load balancers.
_AMAZON = re.compile(r"(.+\.)?s3[\w-]*(\.dualstack)?(\.[\w-]+)?(\.vpce)?\.amazonaws\.com(\.cn)?")

_BY_CODE: dict[str, type[errors.Error]] = {
    "AccessDenied": errors.PermissionDeniedError,
    "BadDigest": errors.UnavailableError,
    "ConditionalRequestConflict": errors.UnavailableError,
    "EntityTooLarge": errors.ResourceExhaustedError,
    "ExpiredToken": errors.UnauthenticatedError,
    "IncompleteBody": errors.UnavailableError,
    "InternalError": errors.UnavailableError,
    "InvalidAccessKeyId": errors.UnauthenticatedError,
    "InvalidObjectState": errors.FailedPreconditionError,
    "InvalidToken": errors.UnauthenticatedError,
    "KMS.ThrottlingException": errors.UnavailableError,
    "NoSuchKey": errors.NotFoundError,
    "NoSuchUpload": errors.AbortedError,
    "NotImplemented": errors.UnimplementedError,
    "OperationAborted": errors.UnavailableError,
    "PreconditionFailed": errors.AbortedError,
    "RequestTimeout": errors.DeadlineExceededError,
    "ServiceUnavailable": errors.UnavailableError,
    "SignatureDoesNotMatch": errors.UnauthenticatedError,
    "SlowDown": errors.UnavailableError,
    "ThrottlingException": errors.UnavailableError,
    "TokenRefreshRequired": errors.UnauthenticatedError,
    "XAmzContentChecksumMismatch": errors.UnavailableError,
}

_NOT_ABOUT_THE_KEY = (
    errors.FailedPreconditionError,
    errors.InvalidArgumentError,
    errors.NotFoundError,
    errors.OutOfRangeError,
    errors.PermissionDeniedError,
)


@dataclass(frozen=True, repr=False)
class S3Options:
    """Where to connect and as whom. What is left out comes from AWS's variables and files."""

    endpoint_url: str | None = None
    region_name: str | None = None
    addressing_style: str | None = None
    key: str | None = None
    secret: str | None = None
    token: str | None = None
    profile: str | None = None
    anon: bool = False
    requester_pays: bool = False
    s3_additional_kwargs: Mapping[str, object] = field(default_factory=dict)
    """Parameters for every operation that takes them, such as `ServerSideEncryption`."""
    verify: Verify = True
    timeout: float = 30.0


class S3Session:
    """Makes single attempts at S3's operations, and raises fsio's errors."""

    def __init__(self, options: S3Options, count: Callable[[], None]) -> None:
        if bool(options.key) != bool(options.secret):
            raise errors.InvalidArgumentError("give both `key` and `secret`, or neither")
        self._options = options
        self._extras = dict(options.s3_additional_kwargs)
        if options.requester_pays:
            self._extras["RequestPayer"] = "requester"
        self._credentials: Any = None
        self._renewing = threading.Lock()
        with self._translated():
            session = _start_botocore(options)
            bundle = session.get_config_variable("ca_bundle")
            verify = bundle if options.verify is True and bundle else options.verify
            self._transport = Transport(options.timeout, verify, count)
            self._ranges = RangeRequests(self._transport)
            self._client = self._connect(session, signed=False)
            endpoint = urlsplit(self._client.meta.endpoint_url)
            self.is_amazon = bool(_AMAZON.fullmatch(endpoint.hostname or ""))
            self._is_emulated = endpoint.scheme == "http" and ".amazonaws." not in endpoint.netloc
            if not options.anon:
                self._credentials = s3_login.find(session, self._is_emulated)
                self._client = self._connect(session, signed=True)
        operations = ("put_object", "copy_object", "list_objects_v2")
        if unknown := self._extras.keys() - {name for op in operations for name in self.extras(op)}:
            raise errors.InvalidArgumentError(f"S3 has no parameter named {min(unknown)}")
        # Off by AWS's setting, or once the store has refused one. MD5 then stands in.
        self.takes_crc = (
            session.get_config_variable("request_checksum_calculation") != "when_required"
        )

    def call(self, operation: str, **parameters: object) -> Fields:
        """Runs an operation by its name in botocore, such as `head_object`."""
        client = self._client
        try:
            return self._run(operation, parameters)
        except errors.UnauthenticatedError:
            if not self._renew(client):
                raise
        except (errors.InvalidArgumentError, errors.UnimplementedError) as error:
            plain = {name: value for name, value in parameters.items() if "Checksum" not in name}
            if self.is_amazon or plain == parameters or "checksum" not in error.message.lower():
                raise
            self.takes_crc, parameters = False, plain
        return self._run(operation, parameters)

    def download(self, key: Key, byte_range: str, version: str | None) -> Reply:
        """Starts to get a range of an object, of that `version` if one is given."""

        def get(**terms: str) -> Reply:
            reply: Reply = self.call("get_object", Bucket=key.bucket, Key=key.name, **terms)[
                "Reply"
            ]
            return reply

        if not version:
            return get(Range=byte_range)
        return self._ranges.get((key, version), byte_range, lambda: get(IfMatch=version))

    def _run(self, operation: str, parameters: Fields) -> Fields:
        try:
            with self._translated():
                request = getattr(self._client, operation)
                result: Fields = request(**self.extras(operation) | parameters)
        except (errors.InvalidArgumentError, errors.PermissionDeniedError):
            if operation == "head_object" and self._credentials:
                # It may be the key that is wrong or old, and only the body of a GET tells.
                with contextlib.suppress(*_NOT_ABOUT_THE_KEY):
                    self._run("get_object", parameters | {"Range": "bytes=0-0"})["Reply"].close()
            raise
        return result

    def _renew(self, rejected_client: object) -> bool:
        """Looks for credentials again, as files are rotated. Says whether there are new ones."""
        with self._renewing, self._translated():
            if self._client is rejected_client and self._credentials and not self._options.key:
                session = _start_botocore(self._options)
                found = s3_login.find(session, self._is_emulated)
                if found.get_frozen_credentials() != self._credentials.get_frozen_credentials():
                    self._credentials = found
                    self._client = self._connect(session, signed=True)
            return self._client is not rejected_client

    def _connect(self, session: botocore.session.Session, signed: bool) -> Any:
        client = _create_client(session, self._options, signed)
        events = client.meta.events
        events.unregister("before-call.s3", handlers.add_expect_header)
        for operation in ("DeleteObjects", "PutObject", "UploadPart"):
            events.register(f"before-sign.s3.{operation}", _add_md5)
        events.register("before-send.s3.GetObject", self._ranges.add_range)
        events.register("before-send.s3", self._send)
        events.register("after-call.s3.GetObject", _expose_reply)
        return client

    def extras(self, operation: str) -> Fields:
        """Returns those of the user's parameters that `operation` takes."""
        if not self._extras:
            return {}
        meta = self._client.meta
        taken = meta.service_model.operation_model(meta.method_to_api_mapping[operation])
        # The source of a copy was written with the same customer key.
        of_source = {f"CopySource{k}": v for k, v in self._extras.items() if "SSECustomer" in k}
        extras = of_source | self._extras
        return {name: extras[name] for name in extras.keys() & taken.input_shape.members.keys()}

    def payload(self, data: Sequence[Bytes]) -> Fields:
        """Returns the parameters that send `data`, and have the service check it."""
        fields: Fields = {"Body": _Views(data), "ContentLength": sum(map(len, data))}
        if self.takes_crc:
            fields |= {"ChecksumAlgorithm": "CRC32C", "ChecksumCRC32C": encode_crc(crc32c(data))}
        return fields

    def error(self, status: int, details: Fields) -> errors.Error:
        """Returns the error that S3's `Code` and `Message` stand for."""
        code = details.get("Code") or ""
        reason = f"{code.removeprefix(str(status))} {details.get('Message') or ''}".strip()
        secrets = self._credentials.get_frozen_credentials()[1:3] if self._credentials else ()
        kind = _BY_CODE.get(code)
        if status == 403 and kind is errors.NotFoundError:
            kind = None
        if kind is errors.UnauthenticatedError and self._credentials:
            reason += f"; check the credentials (source: {self._credentials.method})"
        return refusal("S3", status, reason, secrets, kind)

    def _send(self, request: AWSPreparedRequest, **_: object) -> AWSResponse:
        data = _pieces(request.body)
        reply = self._transport.request(request.method, request.url, dict(request.headers), data)
        return AWSResponse(request.url, reply.status, reply.headers, _Raw(reply))

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        with s3_login.signing_in():
            try:
                yield
            except exceptions.ClientError as error:
                if error.operation_name.startswith(("AssumeRole", "GetRole", "CreateToken")):
                    raise
                status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                raise self.error(status, error.response.get("Error", {})) from None
            except ResponseParserError:
                raise errors.UnavailableError("the reply is not what S3 sends") from None
            except exceptions.ParamValidationError as error:
                raise errors.InvalidArgumentError(str(error)) from None


class _Views(io.BytesIO):
    """A body that botocore accepts and never reads: the transport sends `data` itself."""

    def __init__(self, data: Sequence[Bytes]) -> None:
        super().__init__()
        self.data = data


class _Raw:
    """What botocore reads a reply's body from."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply

    def stream(self) -> list[bytes]:
        return [self.reply.read()]

    def close(self) -> None:
        """Does nothing: a download's reply outlives botocore's wrapper of it."""


_shared_loader = cache(loaders.create_loader)
"""Parsing botocore's description of S3 takes most of the time that a new session does."""


def _start_botocore(options: S3Options) -> botocore.session.Session:
    session = botocore.session.Session(profile=options.profile)
    loader = _shared_loader(session.get_config_variable("data_path"))
    session.register_component("data_loader", loader)
    session.get_component("response_parser_factory").set_parser_defaults(
        timestamp_parser=_parse_time
    )
    if options.key:
        session.set_credentials(options.key, options.secret, options.token)
    return session


def _create_client(session: botocore.session.Session, options: S3Options, signed: bool) -> Any:
    addressing = {"addressing_style": options.addressing_style} if options.addressing_style else {}
    config = Config(
        signature_version=None if signed else botocore.UNSIGNED,
        retries={"mode": "standard", "total_max_attempts": 1},
        defaults_mode="legacy",  # "auto" asks the metadata service.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        # The signature covers the body's CRC32C, so a SHA-256 of the body would add only cost.
        s3={"payload_signing_enabled": False, **addressing},
    )
    try:
        return session.create_client(
            "s3", options.region_name, endpoint_url=options.endpoint_url, config=config
        )
    except ValueError:
        raise errors.InvalidArgumentError("the S3 endpoint or region is malformed") from None


def _parse_time(text: str) -> datetime:
    """botocore's own parser would take most of the time of a listing."""
    parse = datetime.fromisoformat if text.endswith("Z") else parse_timestamp
    return parse(text)


def _add_md5(request: AWSRequest, **_: object) -> None:
    """Gives a body that has no CRC32C the one checksum that every S3-compatible store knows."""
    if "x-amz-checksum-crc32c" not in request.headers and "Content-MD5" not in request.headers:
        md5 = hashlib.md5(usedforsecurity=False)
        for piece in _pieces(request.data):
            md5.update(piece)
        request.headers["Content-MD5"] = base64.b64encode(md5.digest()).decode()


def _pieces(body: _Views | bytes | None) -> Sequence[Bytes]:
    return body.data if isinstance(body, _Views) else [body] if body else []


def _expose_reply(http_response: AWSResponse, parsed: Fields, **_: object) -> None:
    parsed["Reply"] = http_response.raw.reply
