"""The admission limits of the queue of an upstream service, with a mock clock."""

import asyncio
from types import SimpleNamespace

import httpx

from gateway.upstream import admission, service_client
from gateway.upstream.messages import UpstreamRequest
from gateway.upstream.replicas import Replica, ReplicaPool
from rilievo.errors import OverloadedError
from rilievo.server.requester import Requester, current_requester
from rilievo.server.workers import MAX_QUEUED_PER_THREAD
from rilievo.settings import Settings


def test_burst_allows_longer_queue_than_sustained_overload(monkeypatch):
    now_s = 0.0
    monkeypatch.setattr(admission, "time", SimpleNamespace(perf_counter=lambda: now_s))

    async def respond_in_100_ms(request):
        nonlocal now_s
        await asyncio.sleep(0)
        now_s += 0.1
        return httpx.Response(200, stream=httpx.ByteStream(b"done"))

    async def count_accepted(request_count):
        calls = [service.send(UpstreamRequest("POST", "/")) for _ in range(request_count)]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        assert {(type(error), error.retry_after_s) for error in errors} <= {(OverloadedError, 1)}
        return request_count - len(errors)

    async def send_bursts():
        nonlocal now_s
        assert await count_accepted(100) == MAX_QUEUED_PER_THREAD  # no latency has been measured yet
        assert await count_accepted(100) == admission.BURST_PER_CORE
        in_flight = {UpstreamRequest("POST", "/"): ("", now_s) for _ in range(admission.BURST_PER_CORE)}
        with monkeypatch.context() as patch:
            patch.setattr(service._queues["short"], "_in_flight", in_flight)
            for _ in range(10):
                now_s += 0.1
                assert await count_accepted(1) == 0
        assert await count_accepted(100) == admission.OVERLOAD_PER_CORE
        now_s += 1
        assert await count_accepted(100) == admission.BURST_PER_CORE

    replicas = ReplicaPool("depth")
    replicas.replicas.append(Replica(httpx.URL("http://depth"), httpx.MockTransport(respond_in_100_ms), healthy=True))
    service = service_client.ServiceClient(replicas, Settings())
    asyncio.run(send_bursts())


def test_full_queue_rejects_only_its_own_key_and_workload_and_service_is_told_both():
    async def echo_requester(request):
        await asyncio.sleep(0)
        return httpx.Response(200, stream=httpx.ByteStream(request.headers["x-rilievo-requester"].encode()))

    async def send_as(requester):
        current_requester.set(requester)
        return Requester.parse_header((await service.send(UpstreamRequest("POST", "/"))).content.decode())

    async def send_all(requesters):
        return await asyncio.gather(*map(send_as, requesters), return_exceptions=True)

    replicas = ReplicaPool("depth")
    replicas.replicas.append(Replica(httpx.URL("http://depth"), httpx.MockTransport(echo_requester), healthy=True))
    service = service_client.ServiceClient(replicas, Settings())
    others = [Requester("b", "long"), Requester("a", "short"), Requester("a", "live")]
    outcomes = asyncio.run(send_all([Requester("a", "long")] * (MAX_QUEUED_PER_THREAD + 1) + others))
    assert (type(outcomes[-4]), outcomes[-3:]) == (OverloadedError, others)
