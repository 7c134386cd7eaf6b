"""Shortens the start of a command."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector in a block that imports libraries or loads models, and exempt its objects from later runs.

    They live until the process ends, and scanning them repeatedly takes a sixth of the time of the imports.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@cache
def prepare_kernel_loading() -> None:
    """Make numba load a cached kernel without importing and registering its compiler's implementations.

    A cached kernel needs only numba's runtime. After a cache miss, the compiler calls `context.refresh` itself.
    That call imports `scipy.linalg` too, and would add a third to the time of `rilievo mesh`.
    """
    from numba.core.caching import Cache
    from numba.core.runtime.nrt import rtsys

    load_overload: Any = Cache.load_overload

    def load_without_refresh(kernel_cache: Any, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        context.refresh = lambda: None  # numba holds its compiler lock, so no other thread calls it meanwhile
        try:
            return load_overload(kernel_cache, signature, context)
        finally:
            del context.refresh

    Cache.load_overload = load_without_refresh  # type: ignore[method-assign]
