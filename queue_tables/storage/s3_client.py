"""One obstore client for each bucket and process, and what its failures mean.

Invariant: a file is reported absent only if the store said NoSuchKey. obstore's errors are never chained to
ours, because S3 repeats keys and tokens in the body of a refusal.
"""

import html
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, cached_property
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

from obstore.exceptions import BaseError, InvalidPathError, UnknownConfigurationKeyError
from obstore.store import S3Store

from queue_tables.errors import (
    AccessDeniedError,
    InvalidArgumentError,
    MissingFileError,
    QueueTablesError,
    StorageError,
    UnsupportedFeatureError,
)
from queue_tables.forks import Lock
from queue_tables.runtime import Deadline, Runtime
from queue_tables.storage.s3_settings import CLIENT_KEYS, S3Settings

T = TypeVar("T")

# One hung request leaves a commit a third of its 30 s to find out what happened.
_TIMEOUTS = {"timeout": "20s", "connect_timeout": "4s"}
_RETRIES: Any = {
    "max_retries": 2,
    "retry_timeout": timedelta(seconds=5),
    "backoff": {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=1), "base": 4},
}
RETRY_SECONDS = 10.0  # for requests that are safe to repeat
_PASSING_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "NoSuchUpload", "BadDigest")
_STATUS = re.compile(r"Server returned non-2xx status code: (\d{3})")
_INVALID_KEY = re.compile(r'Path "(.*)"(?:: Encountered| contained)', re.DOTALL)


class Reply(NamedTuple):
    """A store's answer to a failed request. The status is 0 if it did not answer."""

    status: int
    code: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Reply":
        # obstore's types tell only some of these apart, and not for every kind of request.
        text, _, detail = str(error).partition("\n\nDebug source:")
        if status := _STATUS.search(text):
            body = text[status.end() :]
            return cls(int(status[1]), _element("Code", body), _element("Message", body))
        if text.endswith("(code: AccessDenied)"):  # one key of a bulk delete
            return cls(HTTPStatus.FORBIDDEN, "AccessDenied", "")
        if "redirect without LOCATION" in text:
            return cls(HTTPStatus.MOVED_PERMANENTLY, "PermanentRedirect", "The bucket is in another region")
        causes = re.findall(r'message: "(.+)"', detail)
        return cls(0, "", causes[-1] if causes else text.rpartition(" - ")[2])


class S3Client:
    """One bucket's obstore client, with what has been learnt about the store."""

    _process_of_first_request: int | None = None

    def __init__(self, settings: S3Settings) -> None:
        self.settings = settings
        self.probe_lock = Lock()
        self.honours_conditions = False
        self.has_bulk_delete = True  # until the store says otherwise
        self._has_answered = False
        self._store = _new_store(settings)

    @cached_property
    def store_without_bulk_delete(self) -> S3Store:
        return _new_store(self.settings, disable_bulk_delete="true")

    @property
    def place(self) -> str:
        return self.settings.get("endpoint") or "Amazon S3"

    @contextmanager
    def doing(self, action: str, key: str) -> Iterator[S3Store]:
        """The store, for requests whose failures become our errors."""
        self._refuse_after_fork()
        try:
            yield self._store
        except QueueTablesError:
            raise
        except InvalidPathError as error:
            match = _INVALID_KEY.search(str(error).partition("\n\nDebug source:")[0])
            raise self.odd_key(action, key, match[1] if match else key) from None
        except (BaseError, OSError) as error:
            reply = Reply.of(error)
            self._has_answered |= bool(reply.status)
            raise self._translate(reply, action, f"s3://{self.settings.bucket}/{key}") from None
        except ValueError:
            raise AccessDeniedError(f"Cannot {action} {key!r}: it is not a valid S3 key.") from None
        self._has_answered = True

    def retrying(self, runtime: Runtime, action: str, key: str, request: Callable[[S3Store], T]) -> T:
        """Make a request that is safe to repeat, until it succeeds or has been failing for too long.

        An endpoint that has never answered is more likely mistyped than down, so that fails at once.
        """
        deadline: Deadline | None = None
        while True:
            try:
                with self.doing(action, key) as store:
                    return request(store)
            except StorageError as error:
                deadline = deadline or Deadline(runtime, RETRY_SECONDS)  # a listing alone may take longer
                if not (error.retriable and self._has_answered and deadline.remaining):
                    raise
                deadline.back_off()

    def odd_key(self, action: str, folder: str, key: str) -> StorageError:
        return AccessDeniedError(
            f"Cannot {action} s3://{self.settings.bucket}/{folder}: it holds the object {key!r}, whose key the S3 "
            "client cannot handle. Delete or rename that object with the store's own tools."
        )

    def _translate(self, reply: Reply, action: str, url: str) -> QueueTablesError:
        if reply.code == "NoSuchKey":
            return MissingFileError(url)
        said = " ".join(filter(None, [str(reply.status or ""), reply.code, reply.message.rstrip(".")]))
        said, start = self.settings.without_secrets(said), f"Cannot {action} {url}: {self.place}"
        if reply.code == "NoSuchBucket":
            return AccessDeniedError(
                f"{start} has no bucket {self.settings.bucket!r}. Create it, or correct the URL or endpoint."
            )
        if not reply.status:
            return StorageError(f"{start} did not answer ({said}). Check the endpoint and the network.")
        if reply.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return AccessDeniedError(
                f"{start} refused ({said}). Check `access_key_id` and `secret_access_key`, and that they may "
                "list the bucket and get, put and delete its objects."
            )
        if reply.status == HTTPStatus.NOT_IMPLEMENTED:
            return AccessDeniedError(f"{start} does not implement the request ({said}). Upgrade the store.")
        is_passing = reply.status in _PASSING_STATUSES or reply.code in _PASSING_CODES
        if is_passing or reply.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return StorageError(f"{start} failed ({said}). Try again later.")
        return AccessDeniedError(f"{start} refused ({said}). Check the endpoint, region and keys.")

    @staticmethod
    def _refuse_after_fork() -> None:
        """obstore's threads start with the first request and do not survive a fork, so the child would hang."""
        if S3Client._process_of_first_request is None:
            S3Client._process_of_first_request = os.getpid()
        elif S3Client._process_of_first_request != os.getpid():
            raise UnsupportedFeatureError(
                "S3 cannot be used in a process that was forked after its parent had used S3. Start "
                'processes with `multiprocessing.get_context("spawn")`, or fork before the first request.'
            )


@cache
def client_for(settings: S3Settings) -> S3Client:
    return S3Client(settings)


def _new_store(settings: S3Settings, **overrides: str) -> S3Store:
    options = dict(settings.options) | overrides
    client: Any = {**_TIMEOUTS, **{key: options.pop(key) for key in CLIENT_KEYS & options.keys()}}
    client["allow_http"] = options.pop("allow_http", options.get("endpoint", "").startswith("http://"))
    config: Any = {**options, "conditional_put": "etag"}
    # obstore reads the variables too, and in these two cases would prefer them to the options.
    if "AWS_ENDPOINT_URL_S3" in os.environ and "endpoint" in options:
        config["aws_endpoint_url_s3"] = options["endpoint"]
    keys: Any = {key: options.get(key) for key in ("access_key_id", "secret_access_key")}
    has_stray_token = "AWS_SESSION_TOKEN" in os.environ and "session_token" not in options
    provider: Any = (lambda: {**keys, "expires_at": None}) if has_stray_token and all(keys.values()) else None
    try:
        return S3Store(
            settings.bucket,
            config=config,
            client_options=client,
            retry_config=_RETRIES,
            credential_provider=provider,
        )
    except (BaseError, ValueError, TypeError) as error:
        problem = settings.without_secrets(str(error).partition("\n")[0].rstrip("."))
        remedy = "Correct the storage options or the AWS_* variables."
        if isinstance(error, UnknownConfigurationKeyError):
            remedy = "The usual ones are endpoint, region, access_key_id and secret_access_key."
        raise InvalidArgumentError(f"Cannot set up S3: {problem}. {remedy}") from None


def _element(name: str, xml: str) -> str:
    match = re.search(f"<{name}>([^<]*)</{name}>", xml)
    return html.unescape(match[1]) if match else ""
