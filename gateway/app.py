"""Construction of the gateway, the only app that clients connect to."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from gateway.api import faces, fits, galleries, jobs, measurements, models, people, status, streams
from gateway.api.guard import GatewayState
from gateway.api.openapi import add_documentation
from gateway.api.sign_in import add_sign_in
from gateway.api.upload_limiter import UploadLimiter
from gateway.auth.access import AccessControl
from gateway.resources import EmbeddedServices, open_resources
from gateway.storage.snapshot import REFRESH_INTERVAL_S
from gateway.web import add_page
from rilievo.server.periodic import run_periodically
from rilievo.server.routing import add_routes
from rilievo.server.service import create_bare_app
from rilievo.server.telemetry import TelemetryMiddleware
from rilievo.settings import Settings


def create_app(
    settings: Settings, embedded: EmbeddedServices, *, run_jobs: bool = False, owns_root_key: bool = True
) -> FastAPI:
    """Create the gateway app.

    Args:
        settings: The server's configuration.
        embedded: App factories of the services that may run in this process.
        run_jobs: Whether this process also executes jobs.
        owns_root_key: False in a process that shares a server's data but may have a different RILIEVO_API_KEY. If true,
            the unfinished jobs of earlier root keys are cancelled.
    """

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with open_resources(settings, embedded, run_jobs=run_jobs, owns_root_key=owns_root_key) as resources:
            access = AccessControl(settings, resources.engine)
            app.state.gateway = GatewayState(resources, access, UploadLimiter())
            async with (
                run_periodically(access.keys.refresh, REFRESH_INTERVAL_S),
                run_periodically(resources.faces.sweep_erasures, REFRESH_INTERVAL_S),
            ):
                yield

    app = create_bare_app("gateway", lifespan)
    add_routes(app, *(module.router for module in (faces, fits, measurements, galleries, people, models, jobs, status)))
    add_routes(app, streams.router)  # before the mount of `/docs/files`, which cannot answer a WebSocket handshake
    add_documentation(app)
    add_sign_in(app)  # before the page, whose route `/page/{name}` also matches these paths
    add_page(app)
    if origins := settings.cors_origins.replace(",", " ").split():
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    app.add_middleware(TelemetryMiddleware, service="gateway")
    return app
