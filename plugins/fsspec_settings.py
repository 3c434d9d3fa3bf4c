"""What people have told s3fs and gcsfs, through `fsspec.config`, as options of our own plugins.

A setting is honoured, or is known to tune only what we do not have, or else is refused.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fsio.errors import InvalidArgumentError

Options = dict[str, Any]

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Dialect(NamedTuple):
    """One library's settings. A nested one is named by its path, as `client_kwargs.verify`."""

    protocols: tuple[str, ...]
    """Its sections of the configuration. The later one wins."""
    honoured: Mapping[str, str]
    """Our option for each setting."""
    idle: frozenset[str]
    """Those with no bearing on where data goes, who we are, or encryption."""
    identity: frozenset[str]
    """Our options that say who we are. One that is given sets aside all that would be inherited."""


def _same(names: str) -> dict[str, str]:
    return {name: name.rpartition(".")[2] for name in names.split()}


_IDLE_IN_ALL = """asynchronous listings_expiry_time loop max_paths skip_instance_cache
    use_listings_cache version_aware """

S3FS = Dialect(
    ("s3", "s3a"),
    _same(
        """anon endpoint_url key profile requester_pays s3_additional_kwargs secret token verify
        region_name client_kwargs.endpoint_url client_kwargs.verify client_kwargs.region_name
        config_kwargs.region_name config_kwargs.s3.addressing_style"""
    )
    | {
        "username": "key",
        "password": "secret",
        "client_kwargs.aws_access_key_id": "key",
        "client_kwargs.aws_secret_access_key": "secret",
        "client_kwargs.aws_session_token": "token",
        "config_kwargs.read_timeout": "timeout",
    },
    frozenset(
        # `use_ssl` yields to an endpoint's own scheme, and AWS is always reached over TLS.
        f"""{_IDLE_IN_ALL} cache_regions default_block_size default_cache_type default_fill_cache
        fixed_upload_size local_expiry_check max_concurrency use_ssl client_kwargs.use_ssl
        config_kwargs.connect_timeout config_kwargs.connector_args.keepalive_timeout
        config_kwargs.max_pool_connections config_kwargs.parameter_validation
        config_kwargs.request_checksum_calculation config_kwargs.response_checksum_validation
        config_kwargs.retries config_kwargs.s3.payload_signing_enabled config_kwargs.tcp_keepalive
        config_kwargs.user_agent config_kwargs.user_agent_appid config_kwargs.user_agent_extra
        config_kwargs.signature_version=s3v4 config_kwargs.signature_version=v4""".split()
    ),
    frozenset({"anon", "key", "profile", "secret", "token"}),
)
GCSFS = Dialect(
    ("gs", "gcs"),
    _same("endpoint_url kms_key_name project requester_pays token")
    | {"requests_timeout": "timeout"},
    frozenset(
        f"""{_IDLE_IN_ALL} block_size cache_timeout cache_type check_connection consistency
        default_location secure_serialize timeout session_kwargs.timeout session_kwargs.trust_env
        access=full_control access=read_write""".split()
    ),
    frozenset({"anon", "token"}),
)


class Settings:
    """A plugin's options: those `given` to fsio, on top of the library's."""

    def __init__(self, dialect: Dialect, given: Options) -> None:
        self._given = dict(given)
        inherits = self._given.pop("fsspec_config", True)
        self._dialect = dialect if inherits else dialect._replace(protocols=())
        if inherits:
            _load(dialect)

    def inherited(self) -> Options:
        """Returns the library's settings as they stand. A program may change them at any time."""
        sections = getattr(sys.modules.get("fsspec.config"), "conf", {})
        protocols = self._dialect.protocols
        return {k: v for protocol in protocols for k, v in sections.get(protocol, {}).items()}

    def options(self) -> Options:
        """Returns the options in force."""
        given, found = self._given, _translated(self._dialect, self.inherited())
        if any(given.get(option) for option in self._dialect.identity):
            found = {k: v for k, v in found.items() if k not in self._dialect.identity}
        if (extras := "s3_additional_kwargs") in found.keys() & given.keys():
            # Choosing a storage class must not turn encryption off.
            encrypts = any(map(_is_encryption, given[extras]))
            kept = {k: v for k, v in found[extras].items() if not (encrypts and _is_encryption(k))}
            return found | given | {extras: kept | dict(given[extras])}
        return found | given


def _load(dialect: Dialect) -> None:
    """Has fsspec read its files and variables. It is slow to import, so only if there are any."""
    folder = os.environ.get("FSSPEC_CONFIG_DIR", os.path.expanduser("~/.config/fsspec"))
    prefixes = tuple(f"FSSPEC_{protocol.upper()}" for protocol in dialect.protocols)
    if os.path.isdir(folder) or any(name.upper().startswith(prefixes) for name in os.environ):
        try:
            import fsspec.config  # noqa: F401
        except Exception as error:  # Its text could quote a line that holds a secret.
            problem = f"fsspec cannot read its settings ({type(error).__name__})"
            raise InvalidArgumentError(f"{problem}; check the files in {folder}") from None


def _translated(dialect: Dialect, settings: Options) -> Options:
    options: Options = {}
    for name, value in _leaves(dialect, settings, ""):
        if option := dialect.honoured.get(name):
            value = _typed(name, option, value)
            if options.setdefault(option, value) != value:
                raise InvalidArgumentError(f"fsspec's settings give two values for `{option}`")
        elif value and f"{name}={value}" not in dialect.idle:
            scheme = repr(dialect.protocols[0])
            raise InvalidArgumentError(
                f"fsspec's settings for {scheme} hold `{name}`, which fsio cannot honour. To go "
                f"without them, call fsio.configure({scheme}, fsspec_config=False); to go through "
                f"fsspec, call fsio.register({scheme}, fsspec.filesystem({scheme}))"
            )
    return options


def _leaves(dialect: Dialect, settings: Mapping[str, Any], path: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = path + key
        if name in dialect.idle or value is None or value == "":
            continue
        if key.endswith("_kwargs") and not isinstance(value := _decoded(value), Mapping):
            raise InvalidArgumentError(f"fsspec's setting `{name}` must be a JSON object")
        if isinstance(value, Mapping) and name not in dialect.honoured:
            yield from _leaves(dialect, value, f"{name}.")
        else:
            yield name, value


def _typed(name: str, option: str, value: Any) -> Any:
    """An INI file gives only text, and a variable gives a number if it looks like one."""
    if option in ("anon", "requester_pays", "verify") and isinstance(value, str):
        value = _FLAGS.get(value.lower(), value)
    if option == "timeout":
        value = _decoded(value)
    if option in ("anon", "timeout") and not isinstance(value, int | float):
        raise InvalidArgumentError(f"fsspec's setting `{name}` cannot be {value!r}")
    is_text = option in ("key", "profile", "project", "secret")
    return str(value) if is_text else value


def _decoded(value: object) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _is_encryption(parameter: str) -> bool:
    return parameter.startswith(("SSE", "ServerSideEncryption", "BucketKey"))
