"""The route class of all apps: strict query strings, and a fast path for simple endpoints.

The fast path exists because a request runs with cold CPU caches, where each distinct function costs about 5 µs, and
FastAPI's middleware, router and dependency resolution call about a hundred.
"""

import re
from collections.abc import Callable, Coroutine, Sequence
from functools import lru_cache, partial
from typing import Any, get_type_hints

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import QueryParams
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rilievo.errors import InvalidRequestError
from rilievo.server.problems import EXPECTED_ERRORS, handle_error

Handler = Callable[[Request], Coroutine[Any, Any, Any]]

_CACHED_QUERY_COUNT, _MAX_CACHED_BYTES = 64, 512


class DirectRoute(APIRoute):
    """A route that rejects unknown and repeated query parameters, and that `DirectRouter` can call if it is simple.

    The endpoint is async and returns a response, a model or None. Its query model, if any, is the parameter
    `options`. It is simple if it takes `request` first, and otherwise only `options` and path parameters.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **kwargs: Any) -> None:
        super().__init__(path, endpoint, **kwargs)
        annotations = get_type_hints(endpoint, include_extras=True)
        names = annotations.keys() - {"request", "return"}
        takes_request = next(iter(annotations), None) == "request"
        self.is_simple = takes_request and names - {"options"} == {*self.param_convertors}
        self._has_options = "options" in names
        self._adapters = {name: TypeAdapter(annotations[name]) for name in names if self.is_simple}
        self._parse_cached = lru_cache(_CACHED_QUERY_COUNT)(self._parse_options)  # options are frozen

    def get_route_handler(self) -> Handler:
        """Return the handler for the requests that `DirectRouter` leaves to FastAPI."""
        default_handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            self._check_query(request.query_params)
            return await default_handler(request)

        return partial(self.run_handler, handle_request)

    async def run_handler(self, handler: Handler, request: Request) -> Any:
        """Return the result of `handler`. A subclass adds its checks here, so that they apply to both paths."""
        return await handler(request)

    def bind_endpoint(self, query_string: bytes, path_params: dict[str, str]) -> Handler | None:
        """Return the simple endpoint with its validated arguments, or None if one is invalid."""
        parse_options = self._parse_cached if len(query_string) <= _MAX_CACHED_BYTES else self._parse_options
        try:
            handler = parse_options(query_string)
            for name, value in path_params.items():
                handler = partial(handler, **{name: self._adapters[name].validate_python(value)})
        except (ValidationError, InvalidRequestError):
            return None
        return handler

    def _parse_options(self, query_string: bytes) -> Handler:
        self._check_query(query := QueryParams(query_string))
        if not self._has_options:
            return self.endpoint
        return partial(self.endpoint, options=self._adapters["options"].validate_python(dict(query)))

    def _check_query(self, query: QueryParams) -> None:
        if query and not self._has_options:  # an `Options` model rejects unknown names itself
            raise InvalidRequestError(f"Unknown query parameter '{next(iter(query))[:100]}'; this route takes none.")
        if len(query) < len(query.multi_items()):
            raise InvalidRequestError("The query string repeats a parameter. Pass each parameter once.")


class DirectRouter:
    """Serves the valid requests to the simple `DirectRoute`s among `routes`, and passes all others to `fallback`."""

    def __init__(self, routes: Sequence[BaseRoute], fallback: ASGIApp) -> None:
        self._fallback = fallback
        # For each method, in FastAPI's order of precedence. None stands for a route that only `fallback` can serve.
        self._patterns: dict[str, list[tuple[re.Pattern[str], DirectRoute | None]]] = {}
        simple_routes = [route for route in routes if isinstance(route, DirectRoute) and route.is_simple]
        for method in {method for route in simple_routes for method in route.methods or ()}:
            self._patterns[method] = [
                (route.path_regex, route if isinstance(route, DirectRoute) and route.is_simple else None)
                for route in routes
                if isinstance(route, Mount) or (isinstance(route, Route) and method in (route.methods or [method]))
            ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, path_params = self._match_route(scope.get("method", ""), scope.get("path", ""))
        if not route or not (handler := route.bind_endpoint(scope["query_string"], path_params)):
            await self._fallback(scope, receive, send)  # which also reports an invalid argument with its location
            return
        scope["route"], scope["path_params"] = route, path_params
        request = Request(scope, receive)
        try:
            response = await route.run_handler(handler, request)
        except EXPECTED_ERRORS as error:
            response = await handle_error(request, error)
            error.__traceback__ = None  # a cycle through its frames would retain the upload
        if response is None:
            response = Response(status_code=route.status_code or 200)
        elif not isinstance(response, Response):
            response = Response(response.model_dump_json(), route.status_code or 200, media_type="application/json")
        await response(scope, receive, send)

    def _match_route(self, method: str, path: str) -> tuple[DirectRoute | None, dict[str, str]]:
        for pattern, route in self._patterns.get(method, ()):
            if match := pattern.match(path):
                return route, match.groupdict()
        return None, {}


def create_router(prefix: str = "") -> APIRouter:
    """Create a router whose routes are `DirectRoute`s."""
    return APIRouter(prefix=prefix, route_class=DirectRoute)


def add_routes(app: FastAPI, *routers: APIRouter) -> None:
    """Add routes as a flat list. `include_router` nests them, and builds each again on the first request."""
    for router in routers:
        app.router.routes.extend(router.routes)
