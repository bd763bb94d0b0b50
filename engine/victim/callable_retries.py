"""The rate limit, query limit and retries of a callable, which may be the client of a remote service."""

import itertools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError, ModelError, ServerError, get_first_line, is_out_of_memory
from fissure.engine.victim.remote.config import TOKEN_VARIABLE, ClientConfig
from fissure.engine.victim.throttle import Throttle
from fissure.engine.victim.victim import QueryCounter

# HTTP and RPC libraries share no exception type, so the type's name and the message are matched.
_TEMPORARY_ERROR = re.compile(
    r"(: |\b(HTTP|error|status|code|returned)\W{1,3})(429|50[234])\b|timed?[ _]?out|unavailable|throttl"
    r"|connect(ion)?[ _]?(error|reset|refused)|too ?many ?requests|rate[ _]?limit|deadline[ _]?exceeded",
    re.IGNORECASE,
)
_URL_SECRET = re.compile(r"(?<=\S\?)[^\s'\"]*=[^\s'\")]*|(?<=://)[^/\s]+(?=@)")
_PROGRAMMING_ERRORS = (TypeError, AttributeError, NameError, ImportError, AssertionError, NotImplementedError)


class ThrottledFunction:
    """Thread-safe. The rows of a retried call are counted as `retried`."""

    def __init__(
        self, function: Callable[[Floats], Any], name: str, client_config: ClientConfig,
        query_counter: QueryCounter, is_local: bool,
    ) -> None:  # fmt: skip
        """If `is_local`, `function` is known to use no service, so no exception is retried."""
        self._function, self._name, self._is_local = function, name, is_local
        self._max_retries, self._query_counter = client_config.retries, query_counter
        self.throttle = Throttle(client_config)
        self._max_accepted_rows = 0

    def __call__(self, create_batch: Callable[[], Floats], row_count: int) -> Any:
        """`create_batch` is called once per attempt, since the function may write to its argument."""
        for attempt in itertools.count():
            self.throttle.acquire_quota(row_count)
            try:
                output = self._function(create_batch())
            except InputError, ServerError:
                raise
            except Exception as error:
                description = (
                    f"{type(error).__name__}: {_redact_secrets(get_first_line(error))[:300].rstrip('.')}"
                )
                message = f"{self._name} raised {description!r}"
                if is_out_of_memory(error):
                    raise MemoryError(get_first_line(error)) from error
                if not self._should_retry(error, description, row_count):
                    raise ModelError(f"{message} on a batch of {row_count} image(s).") from error
                self._query_counter.add("retried", row_count)
                self.throttle.schedule_retry(
                    message, attempt, self._max_retries, _get_status(error), _get_retry_after(error)
                )
            else:
                self._max_accepted_rows = max(self._max_accepted_rows, row_count)
                return output
        raise AssertionError

    def _should_retry(self, error: Exception, description: str, row_count: int) -> bool:
        """Retry any failure once a batch of `row_count` rows has succeeded, as the HTTP client does."""
        if self._is_local or isinstance(error, _PROGRAMMING_ERRORS):
            return False
        return (
            row_count <= self._max_accepted_rows
            or isinstance(error, ConnectionError | TimeoutError)
            or _get_status(error) in (429, 502, 503, 504)
            or bool(_TEMPORARY_ERROR.search(description))
        )


def _redact_secrets(message: str) -> str:
    """HTTP libraries quote the URL in their errors, and its query or user part may hold an API key."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        message = message.replace(token, "[token]")
    return _URL_SECRET.sub("[redacted]", message)


def _get_status(error: Exception) -> int | None:
    """The HTTP status, from the attributes that urllib, requests, httpx and aiohttp use."""
    sources = error, getattr(error, "response", None)
    values = (getattr(source, name, None) for source in sources for name in ("status_code", "status", "code"))
    return next((value for value in values if isinstance(value, int)), None)


def _get_retry_after(error: Exception) -> float:
    for source in (getattr(error, "response", None), error):
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            return float(source.headers["Retry-After"])  # type: ignore[union-attr]
    return 0.0
