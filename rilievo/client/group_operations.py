"""The static types of client methods that return another type for `face="all"`. At run time they are `Operation`s."""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, Literal, Protocol, TypeVar, cast, overload

from rilievo.client.steps import AsyncExecutor, Operation, Params, Steps, SyncExecutor

One_co = TypeVar("One_co", covariant=True)
All_co = TypeVar("All_co", covariant=True)


class _Method(Protocol[Params, One_co, All_co]):
    @overload
    def __call__(self, *args: Any, face: Literal["all"], **kwargs: Any) -> All_co: ...
    @overload
    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> One_co: ...


class _Descriptor(Protocol[Params, One_co, All_co]):
    @overload
    def __get__(self, client: SyncExecutor, owner: type) -> _Method[Params, One_co, All_co]: ...
    @overload
    def __get__(
        self, client: AsyncExecutor, owner: type
    ) -> _Method[Params, Coroutine[Any, Any, One_co], Coroutine[Any, Any, All_co]]: ...


class GroupOperation(Generic[One_co, All_co]):
    """`@GroupOperation[One, All]()` is `@Operation` for a method that returns `All` for face="all", and else `One`."""

    def __call__(
        self, steps: Callable[Concatenate[Any, Params], Steps[One_co | All_co]]
    ) -> _Descriptor[Params, One_co, All_co]:
        return cast(_Descriptor[Params, One_co, All_co], Operation(steps))
