"""Creates the signature service's ASGI app and its resources."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from fastapi import FastAPI

from rilievo.server.cores import count_usable_cores
from rilievo.server.periodic import run_periodically
from rilievo.server.routing import add_routes
from rilievo.server.service import create_service
from rilievo.server.workers import WorkerPool
from rilievo.settings import Settings
from signature_service.galleries import GalleryService
from signature_service.routes import backups, galleries, internal, signatures
from signature_service.routes.context import Context
from signature_service.warm_up import warm_up_kernels

_PURGE_INTERVAL_S = 5
_EXTRA_IO_THREADS = 2  # a request spends part of its time waiting for the disk, or for a gallery to load


def create_app(settings: Settings, *, warm_up: bool = True) -> FastAPI:
    """Return the app. Its lifespan opens the database and the worker pool, and purges expired data periodically."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with (
            closing(await asyncio.to_thread(GalleryService, settings)) as service,
            closing(WorkerPool(count_usable_cores() + _EXTRA_IO_THREADS)) as workers,
        ):
            app.state.context = Context(service, workers, asyncio.Lock())
            if warm_up:
                await workers.run(warm_up_kernels)
            async with run_periodically(lambda: asyncio.to_thread(service.purge_expired), _PURGE_INTERVAL_S):
                yield

    app = create_service("signature", settings, lifespan)
    # `galleries.router` is last, because its `{role}` path parameter would match `export` and `summary`.
    add_routes(app, signatures.router, backups.router, internal.router, galleries.router)
    return app
