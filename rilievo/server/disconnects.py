"""Middleware that cancels a request when its client disconnects."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

STATUS_CLIENT_DISCONNECTED = 499  # nginx's convention; it appears only in logs and metrics
# PUT and DELETE always finish, since an erasure or a pack upload changes several stores.
_CANCELLABLE_METHODS = ("GET", "POST")
_WATCH_DELAY_S = 0.05  # a photo request ends sooner, so the loop does not compete with its fit for the GIL


class CancelOnDisconnectMiddleware:
    """Cancel the request's task if the client disconnects between the request's end and the response's start.

    Before that, reading the body raises `ClientDisconnect`; after it, `StreamingResponse` detects the disconnect.
    Cancellation reaches an embedded service through the call stack, and a remote one by closing its connection.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") not in _CANCELLABLE_METHODS:
            await self._app(scope, receive, send)
            return
        watcher = _DisconnectWatcher(receive, send)
        if scope["method"] == "GET":  # its body is never read
            watcher.schedule_watch()
        try:
            await self._app(scope, watcher.receive_message, watcher.send_message)
        except asyncio.CancelledError:
            if not watcher.is_disconnected or watcher.request_task.uncancel():
                raise
            await send({"type": "http.response.start", "status": STATUS_CLIENT_DISCONNECTED})
            await send({"type": "http.response.body"})
        finally:
            watcher.stop_watch()


class _DisconnectWatcher:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        request_task = asyncio.current_task()
        assert request_task
        self.request_task = request_task
        self.is_disconnected = self._is_scheduled = False
        self._pending: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def receive_message(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            self.schedule_watch()
        return message

    async def send_message(self, message: Message) -> None:
        self.stop_watch()
        await self._send(message)

    def schedule_watch(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._pending = self.request_task.get_loop().call_later(_WATCH_DELAY_S, self._start_watch)

    def stop_watch(self) -> None:
        if self._pending:
            self._pending.cancel()
        self._is_scheduled, self._pending = True, None

    def _start_watch(self) -> None:
        self._pending = asyncio.create_task(self._cancel_on_disconnect())

    async def _cancel_on_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.is_disconnected = True
        self.request_task.cancel()
