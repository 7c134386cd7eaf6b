"""Deduplication of concurrent calls."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class SharedTasks(Generic[Result]):
    """Concurrent calls with equal keys await one task, which is cancelled only when all of them are."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[Result]] = {}
        self._waiter_counts = Counter[Hashable]()

    async def run_shared(
        self, key: Hashable, function: Callable[[], Coroutine[Any, Any, Result]]
    ) -> tuple[Result, bool]:
        """Return the result of the task of `key`, and whether this call started that task with `function`."""
        if is_first := key not in self._tasks:
            self._tasks[key] = asyncio.create_task(function())
        self._waiter_counts[key] += 1
        try:
            return await asyncio.shield(self._tasks[key]), is_first
        finally:
            self._waiter_counts[key] -= 1
            if not self._waiter_counts[key]:
                del self._waiter_counts[key]
                self._tasks.pop(key).cancel()
