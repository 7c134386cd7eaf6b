"""The API key and the workload class of the current request, by which the gateway and the services schedule it."""

from contextvars import ContextVar
from typing import Literal, NamedTuple, cast

# `live` has the priority of `short` but its own queue, so that a key's photos do not delay its streams.
Workload = Literal["short", "live", "long"]


class Requester(NamedTuple):
    """Each distinct value has its own queue."""

    key_id: str = ""
    workload: Workload = "short"

    def format_header(self) -> str:
        """Return the value of the header `REQUESTER`."""
        return f"{self.workload};{self.key_id}"

    @classmethod
    def parse_header(cls, header: str) -> "Requester":
        """Parse the result of `format_header`. An empty `header` gives the defaults."""
        workload, _, key_id = header.partition(";")
        return cls(key_id, cast(Workload, workload or "short"))


current_requester: ContextVar[Requester] = ContextVar("requester", default=Requester())  # noqa: B039 (immutable)


def mark_long_request() -> None:
    """Give the remaining work of the current request low priority. Call it in the route, before `WorkerPool.run`."""
    current_requester.set(Requester(current_requester.get().key_id, "long"))
