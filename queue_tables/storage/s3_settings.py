"""Which bucket to use and how to reach it, from a URL, options and the AWS_* variables.

Invariant: no message made here repeats an option's value, because any of them may be a secret.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from queue_tables.errors import InvalidArgumentError

CLIENT_KEYS = frozenset(
    {
        "allow_invalid_certificates",
        "connect_timeout",
        "pool_idle_timeout",
        "proxy_ca_certificate",
        "proxy_excludes",
        "proxy_url",
        "read_timeout",
        "root_certificate",
        "timeout",
        "user_agent",
    }
)
_ALIASES = {"endpoint_url": "endpoint", "endpoint_url_s3": "endpoint", "token": "session_token"}
_NOT_FOR_USERS = {
    "bucket": "the bucket is part of the s3:// URL",
    "bucket_name": "the bucket is part of the s3:// URL",
    "conditional_put": "commits always use If-None-Match",
}
_PLACE_VARIABLES = {
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
}
_IDENTITY_KEYS = ("access_key_id", "secret_access_key", "session_token")
_SECRET_KEYS = (*_IDENTITY_KEYS, "sse_customer_key_base64", "proxy_url")
_HEADER_KEYS = (*_IDENTITY_KEYS, "region")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")
_ENDPOINT = re.compile(r"https?://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?(/[A-Za-z0-9._~/-]*)?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True)
class S3Settings:
    """A bucket, and the options with which to reach it."""

    bucket: str
    options: tuple[tuple[str, str], ...] = field(repr=False)

    def get(self, key: str) -> str | None:
        return dict(self.options).get(key)

    def without_secrets(self, text: str) -> str:
        for secret in filter(None, map(self.get, _SECRET_KEYS)):
            # Only where it stands alone: a short key may also be part of an ordinary word or path.
            text = re.sub(rf"(?<![\w/-]){re.escape(secret)}(?![\w/-])", "***", text)
        return text


def parse_location(url: str, options: Mapping[str, str]) -> tuple[S3Settings, str]:
    """The settings, and the prefix inside the bucket."""
    bucket, _, prefix = url.partition("://")[2].rstrip("/").partition("/")
    if not _BUCKET.fullmatch(bucket):
        raise InvalidArgumentError(
            "The S3 location has no valid bucket name. Write s3://bucket/prefix, and put keys and the "
            "endpoint in the storage options."
        )
    if prefix and ({"", ".", ".."} & set(prefix.split("/")) or _CONTROL.search(prefix)):
        raise InvalidArgumentError(
            f"{prefix!r} is not a valid S3 prefix. Leave out `//`, `.`, `..` and control characters."
        )
    resolved = _with_environment(_normalised(options))
    _check(resolved)
    return S3Settings(bucket, tuple(sorted(resolved.items()))), prefix


def _normalised(options: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(options, Mapping):
        raise InvalidArgumentError('Storage options must be a dict, such as {"region": "eu-west-1"}.')
    normalised: dict[str, str] = {}
    for given, value in options.items():
        key = str(given).lower().removeprefix("aws_")
        key = _ALIASES.get(key, key)
        if key in _NOT_FOR_USERS:
            raise InvalidArgumentError(f"Remove the storage option {given!r}: {_NOT_FOR_USERS[key]}.")
        if key in normalised:
            raise InvalidArgumentError(f"The storage option {key!r} is given twice. Keep one spelling.")
        if not isinstance(value, str | bool) or value == "":
            raise InvalidArgumentError(f"The storage option {given!r} must be a string that is not empty.")
        normalised[key] = value if isinstance(value, str) else str(value).lower()
    return normalised


def _with_environment(options: dict[str, str]) -> dict[str, str]:
    """Fixed now, so that a copy in another process reaches the same store under the same identity."""
    variables = dict(_PLACE_VARIABLES)
    if "access_key_id" not in options:  # a key never pairs with another key's secret or token
        variables |= {key: (f"AWS_{key.upper()}",) for key in _IDENTITY_KEYS}
    found = {key: next(filter(None, map(os.environ.get, names)), "") for key, names in variables.items()}
    if "access_key_id" in options and options["access_key_id"] == os.environ.get("AWS_ACCESS_KEY_ID"):
        found |= {key: os.environ.get(f"AWS_{key.upper()}", "") for key in _IDENTITY_KEYS}
    return {**{key: value for key, value in found.items() if value}, **options}


def _check(options: Mapping[str, str]) -> None:
    endpoint = _ENDPOINT.fullmatch(options.get("endpoint", "https://default"))
    if not endpoint or int((endpoint[2] or ":0")[1:]) >= 2**16:
        raise InvalidArgumentError(
            "The S3 endpoint must look like https://host or http://host:port, with no user or password."
        )
    if ("access_key_id" in options) != ("secret_access_key" in options):
        raise InvalidArgumentError("S3 needs both `access_key_id` and `secret_access_key`, or neither.")
    for key in _HEADER_KEYS:
        if _CONTROL.search(options.get(key, "")):
            raise InvalidArgumentError(f"The S3 {key} holds a line break or control character. Remove it.")
    if not re.fullmatch(r"[\w.-]*", options.get("region", ""), re.ASCII):
        raise InvalidArgumentError("The S3 region must be a name such as eu-west-1.")
