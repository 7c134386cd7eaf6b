"""Operations as generators of requests, without I/O, so that `Client` and `AsyncClient` share one implementation."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import httpx

Params = ParamSpec("Params")
Result = TypeVar("Result")

Part = tuple[str, tuple[str | None, bytes]]  # (multipart field, (filename, data))


@dataclass(frozen=True)
class ApiRequest:
    """A step that sends an HTTP request. The generator receives the successful response."""

    method: str
    path: str  # already escaped
    query: Mapping[str, Any] = field(default_factory=dict)
    parts: Sequence[Part] = ()
    body: bytes | Path | None = None  # a file is streamed
    headers: Mapping[bytes, bytes] = field(default_factory=dict)
    output_path: Path | None = None  # a successful response is streamed to this file
    idempotent: bool = True


@dataclass(frozen=True)
class Sleep:
    """A step that waits."""

    seconds: float


Step = ApiRequest | Sleep
Steps = Generator[Step, httpx.Response, Result]


class SyncExecutor(ABC):
    """The base of a client that runs steps with blocking I/O."""

    @abstractmethod
    def _run_steps(self, steps: Steps[Result]) -> Result: ...


class AsyncExecutor(ABC):
    """The base of a client that runs steps with asyncio."""

    @abstractmethod
    async def _run_steps(self, steps: Steps[Result]) -> Result: ...


class Operation(Generic[Params, Result]):
    """A descriptor that exposes a generator as a method of `Client`, and as a coroutine method of `AsyncClient`."""

    def __init__(self, steps: Callable[Concatenate[Any, Params], Steps[Result]]) -> None:
        self._steps, self.__doc__ = steps, steps.__doc__

    @overload
    def __get__(self, client: SyncExecutor, owner: type) -> Callable[Params, Result]: ...
    @overload
    def __get__(self, client: AsyncExecutor, owner: type) -> Callable[Params, Coroutine[Any, Any, Result]]: ...
    @overload
    def __get__(self, client: None, owner: type) -> Self: ...
    def __get__(self, client: SyncExecutor | AsyncExecutor | None, owner: type) -> Any:
        if client is None:
            return self
        steps = self._steps.__get__(client)

        def iter_steps(*args: Any, **kwargs: Any) -> Steps[Result]:
            """Defer a method that reads files before it returns a generator, so that the client runs that part too."""
            result: Result = yield from steps(*args, **kwargs)
            return result

        def call_sync(*args: Any, **kwargs: Any) -> Any:
            return client._run_steps(iter_steps(*args, **kwargs))

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await call_sync(*args, **kwargs)

        return functools.wraps(steps)(call_async if isinstance(client, AsyncExecutor) else call_sync)
