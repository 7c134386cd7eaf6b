"""Vector and atomic operations for numba kernels, which LLVM maps to the instructions of any processor.

numba's auto-vectoriser does not keep a block of a matrix product in registers. No operation checks its indices.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, models, register_model

from rilievo.arrays import Floats

LANE_COUNT = 16
yield_processor: Any = types.ExternalFunction("sched_yield", types.intc())  # lets a waiting thread's partner run
_VECTOR, _INT32 = ir.VectorType(ir.FloatType(), LANE_COUNT), ir.IntType(32)


class _VectorType(types.Type):
    """The numba type of `LANE_COUNT` float32 values."""


_vector = _VectorType("float32x16")
# A kernel calls an intrinsic without its first parameter, the typing context.
_define_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, _VECTOR)  # type: ignore[no-untyped-call]


@njit(cache=True)
def allocate_aligned(size: int) -> Floats:
    """Return an uninitialised float32 array that starts at a cache line."""
    array = np.empty(size + LANE_COUNT, np.float32)
    start = -(np.int64(array.ctypes.data) // 4) % LANE_COUNT
    return array[start : start + size]


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return the address of `array[index]`, for `arguments` that start with a contiguous array and an index."""
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@_define_intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return the vector that starts at `array[index]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, arguments)
        return builder.load(builder.bitcast(pointer, _VECTOR.as_pointer()), align=4, typ=_VECTOR)

    return _vector(array, types.intp), generate


@_define_intrinsic
def load_half(_: Any, array: Any, index: Any) -> Any:
    """Like `load`, for a uint16 `array` with the bits of finite float16 values. numba has no float16 arrays."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        short, word, half = (ir.VectorType(lane, LANE_COUNT) for lane in (ir.IntType(16), _INT32, ir.HalfType()))
        pointer = _get_pointer(context, builder, signature, arguments)
        bits = builder.load(builder.bitcast(pointer, short.as_pointer()), align=2, typ=short)
        triple, _, features = context.codegen().magic_tuple()
        if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
            return builder.fpext(builder.bitcast(bits, half), _VECTOR)
        # Elsewhere LLVM would call a library that numba does not link. This moves the fields and rebiases the exponent.
        moved = builder.and_(builder.shl(builder.sext(bits, word), word(13)), word(0x8FFFE000))
        return builder.fmul(builder.bitcast(moved, _VECTOR), _VECTOR(2.0**112))

    return _vector(array, types.intp), generate


@_define_intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` from `array[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    return types.none(array, types.intp, vector), generate


@_define_intrinsic
def broadcast(_: Any, array: Any, index: Any) -> Any:
    """Return a vector with `array[index]` in each lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(_get_pointer(context, builder, signature, arguments))
        vector = builder.insert_element(_VECTOR(None), value, _INT32(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, LANE_COUNT)(None))

    return _vector(array, types.intp), generate


@_define_intrinsic
def get_zeros(_: Any) -> Any:
    """Return the zero vector."""
    return _vector(), lambda *_: _VECTOR(None)


@_define_intrinsic
def add(_: Any, first: Any, second: Any) -> Any:
    """Return `first + second`."""
    return _vector(first, second), lambda _, builder, __, arguments: builder.fadd(*arguments)


@_define_intrinsic
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return `first * second + addend`."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.fadd(builder.fmul(*arguments[:2], flags=["contract"]), arguments[2], flags=["contract"])

    return _vector(first, second, addend), generate


@_define_intrinsic
def take_maximum(_: Any, first: Any, second: Any) -> Any:
    """Return the larger value of each lane."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return _vector(first, second), generate


@_define_intrinsic
def take_minimum(_: Any, first: Any, second: Any) -> Any:
    """Return the smaller value of each lane."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments), *arguments)

    return _vector(first, second), generate


@_define_intrinsic
def select_if_greater(_: Any, first: Any, second: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `first > second` or either is NaN, and `if_false` in the others."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_unordered(">", *arguments[:2]), *arguments[2:])

    return _vector(first, second, if_true, if_false), generate


@_define_intrinsic
def fill(_: Any, value: Any) -> Any:
    """Return a vector with a float in each lane, or with the bits of an integer, for `store` into an int32 array."""
    is_integer = isinstance(value, types.Integer)

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        value, int32 = builder.bitcast(arguments[0], ir.FloatType()), ir.IntType(32)
        vector = builder.insert_element(_VECTOR(None), value, int32(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(int32, LANE_COUNT)(None))

    return _vector(types.int32 if is_integer else types.float32), generate


@_define_intrinsic
def apply_prelu(_: Any, vector: Any, slopes: Any) -> Any:
    """Return `vector` with its negative lanes multiplied by `slopes`."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        is_negative = builder.fcmp_ordered("<", arguments[0], _VECTOR(None))
        return builder.select(is_negative, builder.fmul(*arguments), arguments[0])

    return _vector(vector, slopes), generate


@_define_intrinsic
def fetch_add(_: Any, array: Any, index: Any, increment: Any) -> Any:
    """Add `increment` to the int64 `array[index]` atomically, and return the previous value. It is a memory barrier."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _get_pointer(context, builder, signature, arguments), arguments[2], "seq_cst")

    return types.int64(array, types.intp, types.int64), generate
