"""Prometheus metrics. A `route` label is the path template, so it never contains a name."""

from functools import cache

from prometheus_client import Counter, Gauge, Histogram

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

_REQUESTS = Counter("rilievo_requests", "Completed requests.", ["service", "method", "route", "status"])
_DURATIONS = Histogram("rilievo_request_seconds", "Request duration.", ["service", "route"], buckets=_BUCKETS_S)
_STAGES = Counter("rilievo_stage_seconds", "Time in each processing stage.", ["service", "stage"])
IN_FLIGHT = Gauge("rilievo_requests_in_flight", "Requests in progress.", ["service"])

# Cached, because looking up a series by its labels costs more than updating it.
get_request_counter = cache(_REQUESTS.labels)
get_duration_histogram = cache(_DURATIONS.labels)
get_stage_counter = cache(_STAGES.labels)
