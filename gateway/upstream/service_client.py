"""The client of a service: admission control, replica selection, timeouts, and retries where they are safe."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import get_args

import httpx
from prometheus_client import Counter

from gateway.upstream.admission import AdmissionQueue
from gateway.upstream.asgi_transport import EmbeddedTransport
from gateway.upstream.http_sender import HttpSender
from gateway.upstream.messages import UpstreamRequest, UpstreamResponse, read_stream
from gateway.upstream.replicas import Replica, ReplicaPool
from rilievo.errors import OverloadedError, PackMissingError, UnavailableError
from rilievo.schemas.base import Problem
from rilievo.server.requester import Workload, current_requester
from rilievo.settings import Settings

# A file that crashes a replica must not be delivered to all replicas.
MAX_DELIVERIES = 3

_SUCCESS_STATUSES = range(200, 300)
_RETRIES = Counter("rilievo_retries", "Requests retried on a second replica.", ["service"])


class ServiceClient:
    """Sends requests to the replicas of one service."""

    def __init__(self, pool: ReplicaPool, settings: Settings) -> None:
        self.pool, self._name = pool, pool.service
        self._http = HttpSender(settings)
        self._queues = {workload: AdmissionQueue(pool) for workload in get_args(Workload)}

    def require_capacity(self) -> None:
        """Raise `OverloadedError` if the current request would be rejected."""
        key_id, workload = current_requester.get()
        self._queues[workload].require_capacity(key_id)

    async def send(self, request: UpstreamRequest, only_replica: Replica | None = None) -> UpstreamResponse:
        """Send `request`, to `only_replica` if it is set. An error response is raised as its `RilievoError`."""
        key_id, workload = current_requester.get()
        queue = self._queues[workload]
        queue.admit_request(request, key_id)
        response = None
        try:
            response = await self._send_with_retries(request, only_replica)
            return response
        finally:
            queue.remove_request(request, is_successful=response is not None)

    async def _send_with_retries(self, request: UpstreamRequest, only_replica: Replica | None) -> UpstreamResponse:
        last_error: UnavailableError | None = None
        tried_replicas: list[Replica] = []
        delivery_count, replica = 0, only_replica or self.pool.choose(tried_replicas)
        while replica:
            if tried_replicas:
                _RETRIES.labels(self._name).inc()
            tried_replicas.append(replica)
            try:
                return await self._send_with_pack(replica, request)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                self.pool.set_health(replica, healthy=False)
            except OverloadedError as error:
                last_error = error
            except httpx.TimeoutException as error:
                detail = f"The {self._name} service timed out. Send a smaller input, or use /v1/jobs."
                raise UnavailableError(detail, retry_after_s=5) from error
            except httpx.TransportError as error:
                self.pool.set_health(replica, healthy=False)
                if not request.idempotent:
                    detail = f"The {self._name} service stopped, so the outcome is unknown. Check it before retrying."
                    raise UnavailableError(detail, retry_after_s=2) from error
                delivery_count += 1
            can_retry = not only_replica and delivery_count < MAX_DELIVERIES and request.replayable
            replica = self.pool.choose(tried_replicas) if can_retry else None
        raise last_error or UnavailableError(f"The {self._name} service is down. Try again shortly.", retry_after_s=2)

    async def _send_with_pack(self, replica: Replica, request: UpstreamRequest) -> UpstreamResponse:
        try:
            return await self._send_to_replica(replica, request)
        except PackMissingError:
            if request.pack is None:
                raise
            upload = UpstreamRequest("PUT", f"/packs/{request.pack.sha256}", body=await request.pack.read())
            await self._send_to_replica(replica, upload)
        try:
            return await self._send_to_replica(replica, request)
        except PackMissingError as error:
            raise OverloadedError("Too many packs are in use at once. Try again shortly.", retry_after_s=1) from error

    async def _send_to_replica(self, replica: Replica, request: UpstreamRequest) -> UpstreamResponse:
        replica.active_request_count += 1
        try:
            if isinstance(replica.transport, EmbeddedTransport):
                response = await replica.transport.send_request(request)
            else:
                response = await self._http.send_request(replica, request)
        finally:
            replica.active_request_count -= 1
        if response.status in _SUCCESS_STATUSES:
            return replace(response, stream=_CountedStream(response.stream, replica)) if response.stream else response
        content = await read_stream(response.stream) if response.stream else response.content
        if response.status == httpx.codes.UNAUTHORIZED:
            raise UnavailableError(f"The {self._name} service and the gateway need the same RILIEVO_SERVICE_KEY.")
        retry_after_s = int(response.headers["retry-after"]) if "retry-after" in response.headers else None
        raise Problem.model_validate_json(content).to_exception(retry_after_s)


class _CountedStream(httpx.AsyncByteStream):
    """A response body that counts as an active request of its replica until it is closed."""

    def __init__(self, stream: httpx.AsyncByteStream, replica: Replica) -> None:
        self._stream, self._replica = stream, replica
        replica.active_request_count += 1

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        self._replica.active_request_count -= 1
        await self._stream.aclose()
