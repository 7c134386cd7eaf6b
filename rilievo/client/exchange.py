"""Logic that both clients share: connection settings, error translation and retries."""

import ipaddress
import os
import random
from collections.abc import Generator
from typing import Any

import httpx
from pydantic import ValidationError

from rilievo import __version__, errors
from rilievo.client.steps import ApiRequest, Result, Sleep, Step, Steps
from rilievo.errors import RilievoError, UnavailableError
from rilievo.schemas.base import Problem

DEFAULT_URL = "http://127.0.0.1:8000"
_USER_AGENT = f"rilievo/{__version__}".encode()
_CONNECT_TIMEOUT_S = 10
_MAX_RETRY_DELAY_S = 60
_PROXY_ERRORS = {401: errors.UnauthorizedError, 413: errors.TooLargeError, 429: errors.RateLimitedError}

Outcome = httpx.Response | httpx.RequestError | None


def build_client_arguments(url: str | None, key: str | None, timeout_s: float) -> dict[str, Any]:
    """Resolve the URL and the API key as `Client` documents, and return the keyword arguments of an httpx client."""
    url_text = url or os.environ.get("RILIEVO_URL") or DEFAULT_URL
    try:
        base_url = httpx.URL(url_text.strip())
    except httpx.InvalidURL:
        base_url = httpx.URL()
    if base_url.scheme not in ("http", "https") or not base_url.host:
        raise errors.SetupError(f"The server URL (`url` or RILIEVO_URL) must look like {DEFAULT_URL}.")
    is_loopback = _is_loopback(base_url.host)
    key = key or os.environ.get("RILIEVO_API_KEY") or (_read_local_api_key() if is_loopback else None)
    if not key or not key.strip().isprintable():
        raise errors.UnauthorizedError("The API key is missing or not printable. Set RILIEVO_API_KEY, or pass `key`.")
    return {
        "base_url": base_url,
        "headers": {b"authorization": f"Bearer {key.strip()}".encode(), b"user-agent": _USER_AGENT},
        "timeout": httpx.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S), pool=None),
        "trust_env": not is_loopback,  # loopback traffic must never be sent to HTTP_PROXY
    }


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read_local_api_key() -> str | None:
    from rilievo.settings import load_settings

    key = load_settings().api_key
    return key.get_secret_value() if key else None


def build_request(client: httpx.Client | httpx.AsyncClient, request: ApiRequest, content: Any) -> httpx.Request:
    """Build the httpx request, with `content` as its raw body. Query parameters that are None are omitted."""
    query = {name: value for name, value in request.query.items() if value is not None}
    method, path, headers = request.method, request.path, request.headers
    return client.build_request(method, path, params=query, content=content, files=request.parts, headers=headers)


def retry_steps(steps: Steps[Result], max_retries: int) -> Generator[Step, Outcome, Result]:
    """Wrap `steps`, retrying each failed request up to `max_retries` times if that is safe, and otherwise raising."""
    try:
        step = next(steps)
        while True:
            response = (yield step) if isinstance(step, Sleep) else (yield from _send_with_retries(step, max_retries))
            step = steps.send(response)  # type: ignore[arg-type]  # a `Sleep` step ignores the value
    except StopIteration as stop:
        result: Result = stop.value
        return result
    except ValidationError as error:
        detail = f"The response is not a valid {error.title}. Check the URL, and the client and server versions."
        raise RilievoError(detail) from None  # pydantic's message would quote the response, which may be a face


def _send_with_retries(request: ApiRequest, max_retries: int) -> Generator[Step, Outcome, httpx.Response]:
    attempt = 0
    while True:
        outcome = yield request
        assert outcome is not None
        if isinstance(outcome, httpx.Response) and outcome.is_success:
            return outcome
        error = parse_error(outcome) if isinstance(outcome, httpx.Response) else _translate_error(outcome, request)
        is_rejected = isinstance(error, errors.RateLimitedError | errors.OverloadedError)  # before processing began
        is_transient = isinstance(error, UnavailableError) and error.retry_after_s is not None
        is_retryable = is_rejected or (is_transient and request.idempotent)
        delay_s = error.retry_after_s or 0.25 * 2**attempt
        if attempt >= max_retries or delay_s > _MAX_RETRY_DELAY_S or not is_retryable:
            raise error from (outcome if isinstance(outcome, Exception) else None)
        attempt += 1
        yield Sleep(delay_s * random.uniform(1, 1.25))  # jitter desynchronises clients that were rejected together


def parse_error(response: httpx.Response) -> RilievoError:
    """Return the exception for an error response, whether it is from Rilievo or from a proxy."""
    retry_after = response.headers.get("retry-after", "")
    delay_s = int(retry_after) if retry_after.isdecimal() else None
    try:
        problem = Problem.model_validate_json(response.content)
    except ValidationError:
        detail = f"The HTTP {response.status_code} response is not from Rilievo. Check the URL and any proxy."
        if response.status_code in (502, 503, 504):
            return UnavailableError(detail, retry_after_s=delay_s or 0)
        return _PROXY_ERRORS.get(response.status_code, RilievoError)(detail, retry_after_s=delay_s)
    return problem.to_exception(delay_s)


def _translate_error(error: httpx.RequestError, request: ApiRequest) -> UnavailableError:
    server = error.request.url.netloc.decode()
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return UnavailableError(f"Cannot reach {server} ({error}). Check the URL, and that `rilievo serve` runs.")
    caveat = "" if request.idempotent else " The request may have been processed."
    if isinstance(error, httpx.TimeoutException):
        return UnavailableError(f"The request to {server} timed out.{caveat} Increase `timeout_s`, or use a job.")
    return UnavailableError(f"The connection to {server} failed ({error}).{caveat}", retry_after_s=0)
