"""Translation of exceptions into `application/problem+json` responses."""

from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rilievo.errors import InvalidRequestError, MethodNotAllowedError, NotFoundError, RilievoError, UnauthorizedError
from rilievo.schemas.base import Problem

MEDIA_TYPE = "application/problem+json"
EXPECTED_ERRORS = (RilievoError, RequestValidationError, HTTPException, ClientDisconnect)
_MAX_REPORTED_ERRORS = 5
_INTERNAL_ERROR_DETAIL = "Internal server error. The server's log has the details, under this X-Request-Id."


def build_problem(error: RilievoError) -> Problem:
    """Describe `error` in the format of RFC 9457."""
    detail = error.detail.encode(errors="replace").decode()  # a filename may contain lone surrogates
    return Problem(title=error.title, status=error.status, code=error.code, detail=detail)


def build_problem_response(error: RilievoError) -> Response:
    """Encode `error` as an RFC 9457 response, with `WWW-Authenticate` and `Retry-After` where they apply."""
    headers = {"WWW-Authenticate": "Bearer"} if isinstance(error, UnauthorizedError) else {}
    if error.retry_after_s is not None:
        headers["Retry-After"] = str(error.retry_after_s)
    return Response(build_problem(error).model_dump_json(), error.status, headers, MEDIA_TYPE)


def build_internal_error_response() -> Response:
    """Return a 500 response that reveals nothing about the exception."""
    return build_problem_response(RilievoError(_INTERNAL_ERROR_DETAIL))


def add_problem_handlers(app: FastAPI) -> None:
    """Make `app` respond to expected exceptions with problem responses."""
    for error_class in EXPECTED_ERRORS:
        app.add_exception_handler(error_class, handle_error)
    app.add_exception_handler(Exception, _propagate_error)


async def _propagate_error(request: Request, error: Exception) -> Response:
    """Suppress Starlette's plain-text 500, so that an embedded service's exception reaches the gateway's log."""
    raise error


async def handle_error(request: Request, error: Exception) -> Response:
    """Return the problem response for one of `EXPECTED_ERRORS`."""
    response = build_problem_response(_translate_error(request, error))
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _translate_error(request: Request, error: Exception) -> RilievoError:
    match error:
        case RilievoError():
            return error
        case RequestValidationError():
            return InvalidRequestError(format_validation_errors(error.errors()))
        case HTTPException(status_code=404):
            return NotFoundError("No route matches the path; /docs lists the routes. A name cannot contain a slash.")
        case HTTPException(status_code=405):
            return MethodNotAllowedError(f"This route does not support {request.method}; /docs lists its methods.")
        case HTTPException():
            return InvalidRequestError(str(error.detail))
        case ClientDisconnect():
            return InvalidRequestError("The client disconnected before the end of the request body. Send it again.")
    return RilievoError(_INTERNAL_ERROR_DETAIL)


def format_validation_errors(errors: Sequence[dict[str, object]]) -> str:
    """Format the first few pydantic errors. The `loc` of each starts with the part of the request."""
    return " ".join(map(_format_validation_error, errors[:_MAX_REPORTED_ERRORS]))


def _format_validation_error(details: dict[str, object]) -> str:
    """Format one pydantic error without its input value, which may be biometric data."""
    location, *path = details["loc"] if isinstance(details["loc"], tuple | list) else ["request"]
    name = ".".join(map(str, path))[:100]
    if details["type"] == "extra_forbidden":
        return f"Unknown {location} parameter '{name}'; /docs lists the valid parameters."
    return f"{location} parameter '{name}': {details['msg']}." if name else f"{location}: {details['msg']}."
