"""Checks that run before every route: the API key, its rate limit, its scopes and its galleries."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote_to_bytes

from fastapi import APIRouter, Request
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from gateway.api.upload_limiter import UploadLimiter
from gateway.auth.access import AccessControl, require_gallery, require_scope
from gateway.resources import AppResources
from rilievo.errors import InvalidRequestError, UnavailableError
from rilievo.schemas.keys import KeyRecord
from rilievo.schemas.names import validate_name
from rilievo.server.headers import get_header
from rilievo.server.requester import Requester, current_requester
from rilievo.server.routing import DirectRoute, Handler
from rilievo.server.telemetry import KEY_ID

SECURITY_SCHEME = "key"
_KEY_RECORD = "rilievo.key_record"  # in the ASGI scope
_FORBIDDEN_ESCAPES = re.compile(rb"%2f|%0a", re.IGNORECASE)  # route patterns ignore a trailing newline


@dataclass(frozen=True)
class GatewayState:
    """The objects that all requests share."""

    resources: AppResources
    access: AccessControl
    upload_limiter: UploadLimiter


def get_state(request: Request) -> GatewayState:
    """Return the state of the app that received `request`."""
    state: GatewayState = request.app.state.gateway
    return state


def get_resources(request: Request) -> AppResources:
    """Return the stores and service clients of the app that received `request`."""
    return get_state(request).resources


def get_key(request: Request) -> KeyRecord:
    """Return the API key that authenticated `request`."""
    key: KeyRecord = request.scope[_KEY_RECORD]
    return key


class GuardedRoute(DirectRoute):
    """A route that enforces the `security` of its OpenAPI operation, so that the two cannot disagree."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **kwargs: Any) -> None:
        super().__init__(path, endpoint, **kwargs)
        security = (self.openapi_extra or {})["security"]  # KeyError for a route that declares no security
        self._key_scopes = [scope for alternative in security for scope in alternative[SECURITY_SCHEME]]

    async def run_handler(self, handler: Handler, request: Request) -> Any:
        state, scope = get_state(request), request.scope
        try:
            if self._key_scopes:
                key = await state.access.authenticate(get_header(scope, "authorization"))
                scope[_KEY_RECORD], scope[KEY_ID] = key, key.id
                current_requester.set(Requester(key.id))
                state.access.count_request(key)
                require_scope(key, self._key_scopes)
                _check_escapes(request)
                if "gallery" in scope["path_params"]:
                    require_gallery(key, validate_name(scope["path_params"]["gallery"]))
            with state.upload_limiter.limit_request(request) as limited_request:
                return await handler(limited_request)
        except (OperationalError, PoolTimeoutError) as error:
            detail = "The database is down, or its disk is full. Try again shortly."
            raise UnavailableError(detail, retry_after_s=5) from error


def _check_escapes(request: Request) -> None:
    """Reject escapes that are ambiguous once decoded for routing: `a%2Fb` becomes two segments, and all invalid UTF-8
    bytes become the same character.
    """
    path = request.scope.get("raw_path") or b""
    if b"%" in (escaped := path + b"?" + request.scope["query_string"]):
        if _FORBIDDEN_ESCAPES.search(path):
            raise InvalidRequestError("A name cannot contain '/' or a control character.")
        try:
            unquote_to_bytes(escaped).decode()
        except UnicodeDecodeError:
            raise InvalidRequestError("The URL's escapes are not UTF-8. Write 'é' as %C3%A9.") from None


def create_guarded_router(tag: str) -> APIRouter:
    """Create a router of `GuardedRoute`s, whose operation ids are the routes' names."""
    return APIRouter(route_class=GuardedRoute, tags=[tag], generate_unique_id_function=lambda route: route.name)
