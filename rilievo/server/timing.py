"""The duration of each stage of a request, for the `Server-Timing` header."""

import time
from contextvars import ContextVar

# The milliseconds of each stage of the current request, by name. `TelemetryMiddleware` sets it.
stage_times_ms: ContextVar[dict[str, float] | None] = ContextVar("stage_times_ms", default=None)


class time_stage:  # noqa: N801 (used like a function; `contextmanager` takes four times as long)
    """Add the duration of the block to the stage `name`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        add_stage_time(self._name, 1000 * (time.perf_counter() - self._start))


def add_stage_time(name: str, duration_ms: float) -> None:
    """Add `duration_ms` to the stage `name`. Outside a request, do nothing."""
    if (stages_ms := stage_times_ms.get()) is not None:
        stages_ms[name] = stages_ms.get(name, 0.0) + duration_ms
