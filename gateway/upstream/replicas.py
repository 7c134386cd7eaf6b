"""The replicas of a service: discovery, health checks and load balancing."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx
from fastapi import FastAPI

from gateway.upstream.asgi_transport import EmbeddedTransport
from rilievo.errors import SetupError
from rilievo.schemas.health import ServiceHealth
from rilievo.server.cores import count_usable_cores
from rilievo.server.periodic import run_periodically

CHECK_INTERVAL_S = 1.0
_CHECK_TIMEOUTS = httpx.Timeout(3).as_dict()
# Idle connections expire long before the service's keep-alive timeout, so none closes while a request is sent.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=20)
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Replica:
    """One instance of a service."""

    url: httpx.URL
    transport: httpx.AsyncBaseTransport | EmbeddedTransport
    host_name: str = ""  # for certificate verification, since `url` contains an IP address
    healthy: bool = False
    cores: int = 1
    active_request_count: int = 0

    def __post_init__(self) -> None:
        self.authority = self.url.netloc
        self.origin = f"{self.url.scheme}://{self.authority.decode()}"

    @property
    def load(self) -> float:
        """Active requests per core."""
        return self.active_request_count / self.cores

    async def send_http_request(self, request: httpx.Request) -> httpx.Response:
        """Send `request` to this replica, which must be in another process."""
        assert isinstance(self.transport, httpx.AsyncBaseTransport)
        request.extensions["sni_hostname"] = self.host_name
        return await self.transport.handle_async_request(request)

    async def close_connections(self) -> None:
        """Close the connections to a replica in another process."""
        if isinstance(self.transport, httpx.AsyncBaseTransport):
            await self.transport.aclose()


class ReplicaPool:
    """The replicas of the service named `service`."""

    def __init__(self, service: str) -> None:
        self.service = service
        self.replicas: list[Replica] = []

    @property
    def is_up(self) -> bool:
        return any(replica.healthy for replica in self.replicas)

    @property
    def core_count(self) -> int:
        return sum(replica.cores for replica in self.replicas if replica.healthy) or 1

    def choose(self, tried: Collection[Replica]) -> Replica | None:
        """Return the replica with the lowest load, round-robin among equals, or None if all were `tried`.

        Unhealthy replicas are selected last, since they may have recovered.
        """
        candidates = (replica for replica in self.replicas if replica not in tried)
        if selected := min(candidates, key=lambda replica: (not replica.healthy, replica.load), default=None):
            self.replicas.remove(selected)
            self.replicas.append(selected)
        return selected

    def set_health(self, replica: Replica, *, healthy: bool) -> None:
        """Record the health of `replica`, and log it if it changed."""
        if replica.healthy != healthy:
            fields = {"service": self.service, "replica": replica.url.netloc.decode()}
            level, message = (logging.INFO, "replica up") if healthy else (logging.WARNING, "replica down")
            _log.log(level, message, extra={"fields": fields})
        replica.healthy = healthy


@asynccontextmanager
async def open_embedded_replica(service: str, app: FastAPI) -> AsyncIterator[ReplicaPool]:
    """Run `app` in this process, as a pool of one replica."""
    async with app.router.lifespan_context(app):
        app.middleware_stack = app.build_middleware_stack()
        pool, url = ReplicaPool(service), httpx.URL(f"http://{service}")
        pool.replicas.append(Replica(url, EmbeddedTransport(app), healthy=True, cores=count_usable_cores()))
        yield pool


@asynccontextmanager
async def open_remote_replicas(service: str, urls: str) -> AsyncIterator[ReplicaPool]:
    """Monitor a pool with a replica for each address of each host in the comma-separated `urls`.

    Host names are resolved again at every health check.
    """
    monitor = _HealthMonitor(ReplicaPool(service), [_parse_url(service, url.strip()) for url in urls.split(",")])
    try:
        await monitor.check()
        async with run_periodically(monitor.check, CHECK_INTERVAL_S):
            yield monitor.pool
    finally:
        for replica in monitor.replicas_by_url.values():
            await replica.close_connections()


def _parse_url(service: str, text: str) -> httpx.URL:
    error = SetupError(f"RILIEVO_{service.upper()}_URL must be comma-separated URLs like http://host:8000.")
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise error from None
    if url.scheme not in ("http", "https") or not url.host or url.raw_path != b"/" or url.userinfo:
        raise error
    return url


class _HealthMonitor:
    def __init__(self, pool: ReplicaPool, urls: list[httpx.URL]) -> None:
        self.pool = pool
        self.replicas_by_url: dict[httpx.URL, Replica] = {}
        self._addresses: dict[httpx.URL, set[str]] = {url: set() for url in urls}
        self._ssl_context = httpx.create_ssl_context()

    async def check(self) -> None:
        await asyncio.gather(*map(self._resolve_host, self._addresses))
        host_names = {url.copy_with(host=host): url.host for url, hosts in self._addresses.items() for host in hosts}
        for url in host_names.keys() - self.replicas_by_url.keys():
            transport = httpx.AsyncHTTPTransport(self._ssl_context, limits=_LIMITS)
            self.replicas_by_url[url] = Replica(url, transport, host_names[url])
        self.pool.replicas = [self.replicas_by_url[url] for url in host_names]
        for url in self.replicas_by_url.keys() - host_names.keys():
            if not self.replicas_by_url[url].active_request_count:
                await self.replicas_by_url.pop(url).close_connections()
        await asyncio.gather(*map(self._probe_replica, self.pool.replicas))

    async def _resolve_host(self, url: httpx.URL) -> None:
        try:
            address_info = await asyncio.get_running_loop().getaddrinfo(url.host, None, type=socket.SOCK_STREAM)
        except OSError:
            return  # keep the previous addresses: DNS can fail while the replicas are healthy
        self._addresses[url] = {str(address[0]) for *_, address in address_info}

    async def _probe_replica(self, replica: Replica) -> None:
        request = httpx.Request("GET", replica.url.join("/healthz"), extensions={"timeout": _CHECK_TIMEOUTS})
        try:
            response = await replica.send_http_request(request)
            replica.cores = ServiceHealth.model_validate_json(await response.aread()).cores
        except (httpx.TransportError, ValueError):
            self.pool.set_health(replica, healthy=False)
        else:
            self.pool.set_health(replica, healthy=True)
