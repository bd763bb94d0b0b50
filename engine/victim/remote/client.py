"""HTTP client for one model URL, with a rate limit, a query limit and bounded retries."""

import contextlib
import ipaddress
import itertools
import os
import re
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import urljoin

import urllib3
from urllib3 import exceptions

from fissure.engine.core.errors import InputError, ServerError, get_first_line
from fissure.engine.victim.remote.config import TOKEN_VARIABLE, ClientConfig
from fissure.engine.victim.throttle import Throttle
from fissure.engine.victim.victim import QueryCounter

MAX_RESPONSE_BYTES = 2**28
UNREACHABLE, NO_RESPONSE, MALFORMED, TIMED_OUT = -1, -2, -3, -4
"""Pseudo status codes for failures without an HTTP status."""

_MODEL_PATH = re.compile(r"(.*/v2/models/[^/]+(?:/versions/[^/]+)?)(?:/infer|/ready)?/?")
_MAX_REDIRECTS = 3
_PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)

type Parser[Parsed] = Callable[[bytes, Mapping[str, str]], Parsed]


@dataclass
class RequestError(Exception):
    status: int
    message: str
    retry_after: float = 0.0

    @property
    def is_temporary(self) -> bool:
        """True if the failure is transient and independent of the request's content."""
        return self.status in (UNREACHABLE, 429, 502, 503) or self.is_timeout

    @property
    def is_timeout(self) -> bool:
        """True if the request timed out, which may mean that the model is loading or the batch too large."""
        return self.status in (TIMED_OUT, 408, 504)

    @property
    def is_access_denied(self) -> bool:
        return self.status in (401, 403, *range(300, 400))


class Client:
    """Thread-safe HTTP client. The rows of a failed request are counted as `retried`."""

    def __init__(
        self, url: str, client_config: ClientConfig, query_counter: QueryCounter, is_upload: bool = False
    ) -> None:
        """Unless `is_upload`, a path that ends in /v2/models/NAME selects the Open Inference Protocol."""
        parsed_url = _parse_model_url(url)
        model_path = None if is_upload else _MODEL_PATH.fullmatch(parsed_url.path or "")
        self.uses_open_inference = bool(model_path)
        self._parsed_url = parsed_url._replace(path=model_path[1]) if model_path else parsed_url
        self.url, self.client_config, self.query_counter = self._parsed_url.url, client_config, query_counter
        self._token = _read_token(self._parsed_url)
        self._pool = urllib3.PoolManager(
            maxsize=client_config.workers, retries=False, timeout=client_config.timeout
        )
        self._request_slots = threading.Semaphore(client_config.workers)
        self.throttle = Throttle(client_config)
        self._has_responded = self._has_inferred = False

    def request[Parsed](
        self,
        suffix: str,
        parse: Parser[Parsed],
        is_final: Callable[[RequestError], bool],
        body: bytes | None = None,
        headers: Mapping[str, str] = {},
        rows: int = 0,
    ) -> Parsed:
        """Send a request and retry on failure. Re-raise a RequestError for which `is_final` is true."""
        for attempt in itertools.count():
            try:
                with self._request_slots:
                    self.throttle.acquire_quota(rows)
                    response = self._send_with_redirects(self.url + suffix, body, headers)
                self._has_inferred |= rows > 0
                try:
                    return parse(*response)
                except InputError:
                    raise
                except _PARSE_ERRORS as error:
                    raise RequestError(
                        MALFORMED, f"returned an invalid response: {self.sanitise_text(str(error))}"
                    ) from error
            except RequestError as request_error:
                self.query_counter.add("retried", rows * (request_error.status != UNREACHABLE))
                if rows and request_error.is_access_denied:
                    message = self.format_access_error(request_error)
                    raise (
                        self.throttle.shutdown(message) if self._has_inferred else InputError(message)
                    ) from None
                if is_final(request_error):
                    raise
                self._schedule_retry(request_error, attempt)
        raise AssertionError

    @property
    def version_hint(self) -> str:
        hint = (
            " Some servers, such as KServe's Python server, have no /versions path: try the URL without it."
        )
        return hint * ("/versions/" in self.url)

    def format_access_error(self, request_error: RequestError) -> str:
        return f"{self.url} {request_error.message}." + f" Check the token in {TOKEN_VARIABLE}." * (
            request_error.status > 400
        )

    def _schedule_retry(self, request_error: RequestError, attempt: int) -> None:
        # A host that has never responded is more likely mistyped than restarting, so retry at most once.
        is_likely_mistyped = request_error.status == UNREACHABLE and not self._has_responded
        max_retries = min(self.client_config.retries, 1) if is_likely_mistyped else self.client_config.retries
        message = f"{self.url} {request_error.message}"
        try:
            self.throttle.schedule_retry(
                message, attempt, max_retries, request_error.status, request_error.retry_after
            )
        except ServerError as error:
            raise error from None  # the exceptions in its context may contain the token

    def _send_with_redirects(
        self, url: str, body: bytes | None, headers: Mapping[str, str]
    ) -> tuple[bytes, Mapping[str, str]]:
        headers = {**headers, **({"Authorization": f"Bearer {self._token}"} if self._token else {})}
        for _ in range(_MAX_REDIRECTS):
            response, content = self._send_request(url, body, headers)
            if 200 <= response.status < 300:
                self._has_responded = True
                return content, response.headers
            if not (location := response.get_redirect_location()):
                excerpt = self.sanitise_text(content[:4096].decode(errors="replace"))
                message = f"returned HTTP {response.status}: {excerpt}"
                raise RequestError(response.status, message, _parse_retry_after(response))
            with contextlib.suppress(ValueError):
                url = urljoin(url, location)
                if _get_origin(urllib3.util.parse_url(url)) == _get_origin(self._parsed_url):
                    continue
            break
        redirect_url = self.sanitise_text(url.partition("?")[0])
        raise RequestError(
            response.status,
            f"redirects to {redirect_url}. Images are sent only to the origin of the model URL",
        )

    def _send_request(
        self, url: str, body: bytes | None, headers: Mapping[str, str]
    ) -> tuple[urllib3.BaseHTTPResponse, bytes]:
        deadline, content = time.monotonic() + self.client_config.timeout, bytearray()
        timeout_error = RequestError(
            TIMED_OUT, f"timed out after {self.client_config.timeout:g} s (--timeout)"
        )
        try:
            method = "GET" if body is None else "POST"
            response = self._pool.request(method, url, body=body, headers=headers, preload_content=False)
            with contextlib.closing(response):
                # The socket timeout applies per read, so a slow response needs an overall deadline.
                while chunk := response.read1(2**20):
                    content += chunk
                    if len(content) > MAX_RESPONSE_BYTES:
                        raise RequestError(
                            MALFORMED, f"returned a response of over {MAX_RESPONSE_BYTES >> 20} MiB"
                        )
                    if time.monotonic() > deadline:
                        raise timeout_error
                response.release_conn()
        except exceptions.ReadTimeoutError:
            raise timeout_error from None
        except exceptions.HTTPError as error:
            if isinstance(cause := next(iter(error.args), None), ssl.SSLCertVerificationError):
                raise InputError(
                    f"The certificate of {self._parsed_url.host} is not trusted: {cause.verify_message}. "
                    "If a private CA signed it, set SSL_CERT_FILE to the CA certificate."
                ) from None
            is_connected = not isinstance(error, exceptions.ConnectTimeoutError)
            message = "closed the connection" if is_connected else "cannot be reached"
            cause = self.sanitise_text(get_first_line(error.__cause__ or error))
            raise RequestError(NO_RESPONSE if is_connected else UNREACHABLE, f"{message}: {cause}") from None
        return response, bytes(content)

    def redact_token(self, text: str) -> str:
        """A server may echo the token, with its non-alphanumeric characters escaped."""
        for secret in (self._token, *re.findall(r"[A-Za-z0-9]{5,}", self._token)):
            text = text.replace(secret, "[token]") if secret else text
        return text

    def sanitise_text(self, text: str) -> str:
        """Redact the token, truncate, and escape terminal control characters."""
        return repr(self.redact_token(text).strip()[:300])


def _parse_model_url(url: str) -> urllib3.util.Url:
    """Parse and validate `url`. Error messages omit it, since it may contain a secret."""
    try:
        parsed_url = urllib3.util.parse_url(url)
    except ValueError:
        raise InputError("The model's URL is invalid. Check its host and port.") from None
    if parsed_url.auth or parsed_url.query:
        raise InputError(
            f"The model's URL is recorded, so it must have no user or query component. "
            f"Put a token in {TOKEN_VARIABLE}, "
            "or send other parameters from a Python callable: file.py:function."
        )
    if parsed_url.scheme not in ("http", "https") or not parsed_url.host:
        raise InputError("The model's URL must have the form http://HOST:PORT/PATH, or https://.")
    return parsed_url._replace(fragment=None)


def _read_token(parsed_url: urllib3.util.Url) -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip().removeprefix("Bearer ")
    if token and not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"{TOKEN_VARIABLE} contains whitespace or a non-printable or non-ASCII character.")
    if token and parsed_url.scheme == "http" and not _is_loopback(parsed_url.host or ""):
        raise InputError(
            f"{TOKEN_VARIABLE} is set, and http:// would send it unencrypted. "
            "Use https:// or a tunnel to localhost, or unset it."
        )
    return token


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _get_origin(parsed_url: urllib3.util.Url) -> tuple[object, ...]:
    return (
        parsed_url.scheme,
        parsed_url.host,
        parsed_url.port or (443 if parsed_url.scheme == "https" else 80),
    )


def _parse_retry_after(response: urllib3.BaseHTTPResponse) -> float:
    with contextlib.suppress(exceptions.InvalidHeader, OverflowError):
        return urllib3.Retry().get_retry_after(response) or 0.0
    return 0.0
