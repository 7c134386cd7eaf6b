"""An in-process client for notebooks and scripts. It is in this package because it imports every service."""

import asyncio
import atexit
import os
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx
from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from gateway.app import create_app
from rilievo.client import Client
from rilievo.settings import Settings, load_standalone_settings
from rilievo_cli.services import create_service_app

Result = TypeVar("Result")

_ISOLATED_SETTINGS = dict.fromkeys(
    ("redis_url", "database_url", "depth_url", "signature_url", "secrets_dir", "api_key", "encryption_key")
)


class Local(Client):
    """A `Client` that runs the services in this process, with the same methods and results. It opens no port.

    Args:
        data_dir: The data directory, which `rilievo serve` may share. If None, galleries last until `close`.
        run_jobs: Whether this process executes batch jobs.
    """

    def __init__(self, data_dir: str | os.PathLike[str] | None = None, *, run_jobs: bool = True) -> None:
        with ExitStack() as stack:
            if data_dir is None:
                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="rilievo-"))
                settings = load_standalone_settings(data_dir=Path(directory), **_ISOLATED_SETTINGS)
            else:
                settings = load_standalone_settings(data_dir=Path(data_dir).expanduser())
            assert settings.api_key is not None
            services = {name: partial(_create_lazy_app, name) for name in ("depth", "signature")}
            transport = stack.enter_context(_InProcessTransport())
            transport.start(create_app(settings, services, run_jobs=run_jobs, owns_root_key=False))
            super().__init__("http://localhost", settings.api_key.get_secret_value(), transport=transport)
            self._resources = stack.pop_all()
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        super().close()
        self._resources.close()


class _ExitSafeExecutor(ThreadPoolExecutor):
    """Runs a call in the caller's thread once Python has stopped all executors, which it does before `atexit`."""

    def submit(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        if threading.main_thread().is_alive():
            return super().submit(function, *args, **kwargs)
        future = Future[Result]()
        future.set_result(function(*args, **kwargs))
        return future


class _InProcessTransport(httpx.BaseTransport):
    """Runs an ASGI app on an event loop in its own thread, because a notebook's main thread already has a loop."""

    def __init__(self) -> None:
        self._loop, self._exit_stack = asyncio.new_event_loop(), AsyncExitStack()
        self._loop.set_default_executor(_ExitSafeExecutor())
        self._thread = threading.Thread(target=self._loop.run_forever, name="rilievo-local", daemon=True)
        self._thread.start()

    def start(self, app: FastAPI) -> None:
        """Runs the app's start-up. `close` runs its shutdown."""
        self._app = httpx.ASGITransport(app)
        self._run_coroutine(self._exit_stack.enter_async_context(app.router.lifespan_context(app)))

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        async def send_request() -> httpx.Response:
            response = await self._app.handle_async_request(request)
            return httpx.Response(response.status_code, headers=response.headers, content=await response.aread())

        request.read()
        return self._run_coroutine(send_request())

    def close(self) -> None:
        if self._loop.is_closed():
            return
        try:
            self._run_coroutine(self._exit_stack.aclose())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # Stops the coroutine after a KeyboardInterrupt.


def _create_lazy_app(name: str, settings: Settings) -> FastAPI:
    """Returns a proxy app that starts the service on its first request, so mesh requests never load the networks."""
    exit_stack, start_lock, started_apps = AsyncExitStack(), asyncio.Lock(), list[FastAPI]()

    async def forward_request(scope: Scope, receive: Receive, send: Send) -> None:
        async with start_lock:
            if not started_apps:
                app = create_service_app(name, settings, warm_up=False)
                await exit_stack.enter_async_context(app.router.lifespan_context(app))
                started_apps.append(app)
        await started_apps[0](scope, receive, send)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with exit_stack:
            yield

    proxy_app = FastAPI(lifespan=lifespan, openapi_url=None)
    proxy_app.mount("", forward_request)
    return proxy_app
