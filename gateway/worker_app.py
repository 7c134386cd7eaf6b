"""Construction of the worker, a process that only executes jobs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from gateway.resources import open_resources
from rilievo.server.service import create_service
from rilievo.settings import Settings


def create_app(settings: Settings) -> FastAPI:
    """Create the worker app, which serves only the health check and the metrics."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with open_resources(settings, embedded={}, run_jobs=True) as resources:
            await asyncio.to_thread(resources.jobs.start_worker)
            yield

    return create_service("worker", settings, lifespan)
