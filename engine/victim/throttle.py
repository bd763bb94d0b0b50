"""The rate limit, query limit and retry backoff of a served or callable model."""

import logging
import random
import threading
import time

from fissure.engine.core.errors import ServerError
from fissure.engine.victim.remote.config import ClientConfig

_INITIAL_BACKOFF_SECONDS, _MAX_RETRY_AFTER_SECONDS = 0.5, 120.0
_MAX_PREFLIGHT_QUERIES = 5000  # approximate
_RESUME_HINT = "Run the same command to resume."

log = logging.getLogger("fissure")


class Throttle:
    """Thread-safe. All threads share the backoff, so an overloaded server receives no requests."""

    def __init__(self, client_config: ClientConfig) -> None:
        self._config = client_config
        self._lock, self._shutdown_event = threading.Lock(), threading.Event()
        self._shutdown_reason = ""
        self._rows_sent = 0
        self._rate_limit_until = self._backoff_until = 0.0

    def shutdown(self, reason: str) -> ServerError:
        """Make all pending and future calls of `acquire_quota` fail with the first `reason` given."""
        self._shutdown_reason = self._shutdown_reason or f"{reason} {_RESUME_HINT}"
        self._shutdown_event.set()
        return ServerError(self._shutdown_reason)

    def acquire_quota(self, row_count: int) -> None:
        """Block until `row_count` images may be sent. Raise ServerError if they exceed `max_queries`."""
        while True:
            with self._lock:
                start_time = max(self._rate_limit_until, self._backoff_until, time.monotonic())
                self._rate_limit_until = start_time + row_count / self._config.max_rate
            if self._shutdown_event.wait(max(start_time - time.monotonic(), 0)):
                raise ServerError(self._shutdown_reason)
            if self._backoff_until <= start_time:  # otherwise a backoff began during the rate-limit delay
                break
        with self._lock:
            if self._rows_sent + row_count > (max_queries := self._config.max_queries):
                hint = " The preflight may need that many: increase it." * (
                    max_queries < _MAX_PREFLIGHT_QUERIES
                )
                raise self.shutdown(
                    f"The cap of {max_queries:,.0f} queries is reached (--max-queries).{hint}"
                )
            self._rows_sent += row_count

    def schedule_retry(
        self, message: str, attempt: int, max_retries: int, status: int | None, retry_after: float = 0.0
    ) -> None:
        """Start the backoff after the 0-based `attempt`, or raise ServerError if it was the last."""
        if attempt >= max_retries:
            hint = " Lower the rate with --max-rate." * (status == 429)
            raise self.shutdown(f"{message}, and {attempt + 1} attempts have failed.{hint}")
        if retry_after > _MAX_RETRY_AFTER_SECONDS:
            raise self.shutdown(f"{message}, and sent a Retry-After of {retry_after:,.0f} s.")
        backoff = min(_INITIAL_BACKOFF_SECONDS * 2 ** min(attempt, 16), _MAX_RETRY_AFTER_SECONDS / 4)
        delay, now = max(backoff * random.uniform(1, 1.25), retry_after), time.monotonic()
        with self._lock:
            if now >= self._backoff_until:
                log.warning(f"{message}. Retrying in {delay:.1f} s.")
            self._backoff_until = max(self._backoff_until, now + delay)
