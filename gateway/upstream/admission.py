"""Admission control: rejects a request early when the queue of its service is too long."""

import math
import time

from gateway.upstream.messages import UpstreamRequest
from gateway.upstream.replicas import ReplicaPool
from rilievo.errors import OverloadedError
from rilievo.server.workers import MAX_QUEUED_PER_THREAD

# During a burst, the queue holds this many seconds of work, and at least this many requests per core.
BURST_WAIT_S, BURST_PER_CORE = 0.5, 16
# After OVERLOAD_AFTER_S of rejections, a long queue would only add latency, so these lower limits apply.
OVERLOAD_WAIT_S, OVERLOAD_PER_CORE = 0.1, 3
OVERLOAD_AFTER_S = 0.5

_DELAY_SMOOTHING = 0.1


class AdmissionQueue:
    """The requests of one workload class that are in flight to the service of `pool`."""

    def __init__(self, pool: ReplicaPool) -> None:
        self._pool = pool
        self._in_flight: dict[UpstreamRequest, tuple[str, float]] = {}  # the key id and the start time
        self._queue_lengths: dict[UpstreamRequest, int] = {}  # at the start of each request
        self._rejected_at = self._rejecting_since = -math.inf
        self._mean_delay_s = 0.0  # moving average of the delay that each queued request adds

    def require_capacity(self, key_id: str) -> int:
        """Return the queue length. Raise `OverloadedError` if the queue is full and the key has its fair share of it.

        Requests with a slow upload do not count, so that slow clients do not block others.
        """
        now, core_count, in_flight = time.perf_counter(), self._pool.core_count, self._in_flight.items()
        key_ids = [key for request, (key, start) in in_flight if request.is_uploaded or now - start < BURST_WAIT_S]
        queue_length = len(key_ids)
        if now - self._rejected_at > OVERLOAD_AFTER_S:
            self._rejecting_since = now
        overloaded = now - self._rejecting_since > OVERLOAD_AFTER_S
        max_wait_s, per_core = (OVERLOAD_WAIT_S, OVERLOAD_PER_CORE) if overloaded else (BURST_WAIT_S, BURST_PER_CORE)
        is_slow = queue_length >= core_count * per_core and queue_length * self._mean_delay_s > max_wait_s
        is_full = is_slow or queue_length >= core_count * MAX_QUEUED_PER_THREAD
        if is_full and key_ids.count(key_id) >= max(1, queue_length // len({key_id, *key_ids})):
            self._rejected_at = now
            detail = f"The queue of the {self._pool.service} service is full. Retry with fewer concurrent requests."
            raise OverloadedError(detail, retry_after_s=1)
        return queue_length

    def admit_request(self, request: UpstreamRequest, key_id: str) -> None:
        """Count `request` as in flight until `remove_request`, or raise `OverloadedError`."""
        self._queue_lengths[request] = self.require_capacity(key_id)
        self._in_flight[request] = key_id, time.perf_counter()

    def remove_request(self, request: UpstreamRequest, *, is_successful: bool) -> None:
        """Stop counting `request`. The duration of a successful one updates the estimate of the queue's delay."""
        (_, start), queue_length = self._in_flight.pop(request), self._queue_lengths.pop(request)
        if is_successful:
            delay_s = min((time.perf_counter() - start) / (queue_length + 1), BURST_WAIT_S)
            self._mean_delay_s += _DELAY_SMOOTHING * (delay_s - self._mean_delay_s)
