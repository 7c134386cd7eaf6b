"""Factories for the FastAPI apps of the gateway and the internal services."""

import hmac
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from fastapi import FastAPI, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rilievo.errors import UnauthorizedError
from rilievo.schemas.health import ServiceHealth
from rilievo.server.cores import count_usable_cores
from rilievo.server.disconnects import CancelOnDisconnectMiddleware
from rilievo.server.headers import REQUESTER, get_header
from rilievo.server.problems import add_problem_handlers, build_problem_response
from rilievo.server.requester import Requester, current_requester
from rilievo.server.routing import DirectRouter
from rilievo.server.telemetry import TelemetryMiddleware, build_metrics_response
from rilievo.settings import Settings

Lifespan = Callable[[FastAPI], AbstractAsyncContextManager[None]]

# The ASGI scope key that marks a request to an embedded service. It skips the middleware, as the gateway's has run.
EMBEDDED = "rilievo.embedded"


class _DirectApp(FastAPI):
    """Runs the added middleware, then `DirectRouter`, and FastAPI's own stack only for what that router declines."""

    def build_middleware_stack(self) -> ASGIApp:
        added_middleware, self.user_middleware = self.user_middleware, []
        self._direct_router = DirectRouter(self.routes, super().build_middleware_stack())
        self.user_middleware = added_middleware
        app: ASGIApp = self._direct_router
        for middleware_class, args, kwargs in reversed(added_middleware):
            app = middleware_class(app, *args, **kwargs)
        return app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self
        if self.middleware_stack is None:
            self.middleware_stack = self.build_middleware_stack()
        await (self._direct_router if EMBEDDED in scope else self.middleware_stack)(scope, receive, send)


def create_bare_app(name: str, lifespan: Lifespan) -> FastAPI:
    """Create an app with problem handlers. FastAPI's telemetry is disabled, since it would record names in paths."""
    app = _DirectApp(
        title=name,
        lifespan=lifespan,
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    add_problem_handlers(app)
    app.add_middleware(CancelOnDisconnectMiddleware)
    return app


def create_service(name: str, settings: Settings, lifespan: Lifespan) -> FastAPI:
    """Create an internal service with logs, metrics and a health check. Only the gateway serves OpenAPI."""
    app = create_bare_app(name, lifespan)
    if settings.service_key:  # `rilievo serve` requires one for a service that has its own port
        app.add_middleware(_ServiceKeyMiddleware, service_key=settings.service_key.get_secret_value())
    app.add_middleware(TelemetryMiddleware, service=name)

    @app.get("/healthz")
    async def get_health() -> ServiceHealth:
        return ServiceHealth(cores=count_usable_cores())

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return build_metrics_response()

    return app


class _ServiceKeyMiddleware:
    """Reject any HTTP request without the service key, except the health check. Set the request's requester."""

    def __init__(self, app: ASGIApp, service_key: str) -> None:
        self._app, self._expected_header = app, f"Bearer {service_key}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/healthz":
            if not hmac.compare_digest(get_header(scope, "authorization").encode("latin-1"), self._expected_header):
                error = UnauthorizedError("This service requires the service key. Send requests to the gateway.")
                await build_problem_response(error)(scope, receive, send)
                return
            current_requester.set(Requester.parse_header(get_header(scope, REQUESTER)))
        await self._app(scope, receive, send)
