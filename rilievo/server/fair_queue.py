"""A queue that serves its groups in round-robin order."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    """One FIFO queue for each value of `get_group(item)`. It is not thread-safe."""

    def __init__(self, get_group: Callable[[Item], Hashable]) -> None:
        self._get_group = get_group
        self._queues: dict[Hashable, deque[Item]] = {}  # in the order of service; none is empty

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def count_group(self, item: Item) -> int:
        """Return the number of queued items in the group of `item`."""
        return len(self._queues.get(self._get_group(item), ()))

    def append_item(self, item: Item) -> None:
        """Add `item` to the end of its group."""
        self._queues.setdefault(self._get_group(item), deque()).append(item)

    def pop_item(self, is_eligible: Callable[[Item], bool] = lambda _: True) -> Item | None:
        """Remove and return the first item of the next group in which that item is eligible, or return None."""
        for group, queue in self._queues.items():
            if is_eligible(queue[0]):
                item = self._queues.pop(group).popleft()
                if queue:
                    self._queues[group] = queue
                return item
        return None

    def remove_item(self, item: Item) -> bool:
        """Remove `item`, and return whether it was queued."""
        queue = self._queues.get(group := self._get_group(item))
        if not queue or item not in queue:
            return False
        queue.remove(item)
        if not queue:
            del self._queues[group]
        return True
