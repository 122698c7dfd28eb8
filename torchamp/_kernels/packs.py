"""Packs of sixteen floats for Numba, which the processor works on at once.

The compiler's own vectoriser gives up on a short loop that touches many arrays. Packs take +, -, *
and / with each other. Numba's cache sees a change here only once a kernel's own file changes.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.extending import models, overload, register_model

WIDTH = 16
intrinsic: Any = extending.intrinsic  # whose first argument, a typing context, callers leave out
replaced: Any = tuple_setitem  # (tuple, index, value) gives a copy with that entry changed
_INDEX = ir.IntType(32)


class Pack(types.Type):
    def __init__(self, real: Any) -> None:
        self.real = real
        super().__init__(name=f"Pack({real})")


@register_model(Pack)
class _PackModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pack: Pack) -> None:
        entry = manager.lookup(pack.real).get_value_type()
        super().__init__(manager, pack, ir.VectorType(entry, WIDTH))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = signature.args[0]
    data = context.make_array(array)(context, builder, arguments[0]).data
    pack = context.get_value_type(Pack(array.dtype))
    return builder.bitcast(builder.gep(data, [arguments[1]]), pack.as_pointer())


def _shuffled(builder: Any, pack: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(pack, pack, ir.VectorType(_INDEX, len(places))(places))


def _call(builder: Any, name: str, pack: Pack, *values: Any, flags: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(values[0].type, [value.type for value in values])
    name = f"llvm.{name}.v{WIDTH}f{pack.real.bitwidth}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, name), values, fastmath=flags
    )


@intrinsic
def load(_: Any, array: Any, first: Any) -> Any:
    """Entries of a contiguous array, counted as if it were flat. No bound is checked."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return Pack(array.dtype)(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, first: Any, pack: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, Pack(array.dtype)), emit


@intrinsic
def prefetch(_: Any, array: Any, entry: Any) -> Any:
    """Start to bring this entry into the cache. One beyond the array does no harm."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = builder.bitcast(_address(context, builder, signature, arguments), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [place.type, _INDEX, _INDEX, _INDEX])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        to_read, second_level, of_data = _INDEX(0), _INDEX(2), _INDEX(1)
        builder.call(function, [place, to_read, second_level, of_data])
        return context.get_dummy_value()

    return types.void(array, types.intp), emit


@intrinsic
def repeated(_: Any, value: Any, like: Any) -> Any:
    """A tuple as long as the tuple `like`. Unlike an array, it can stay in the registers."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, [arguments[0]] * len(like))

    return types.UniTuple(value, len(like))(value, like), emit


@intrinsic
def spread(_: Any, number: Any, like: Any) -> Any:
    """A pack of one number, in the precision of the array `like`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        empty = context.get_value_type(signature.return_type)(ir.Undefined)
        first = builder.insert_element(empty, arguments[0], _INDEX(0))
        return _shuffled(builder, first, [0] * WIDTH)

    return Pack(like.dtype)(like.dtype, like), emit


@intrinsic
def converted(_: Any, pack: Any, like: Any) -> Any:
    """Floats or integers, in the precision of the array `like`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convert = builder.fpext if like.dtype.bitwidth > pack.real.bitwidth else builder.fptrunc
        convert = builder.sitofp if isinstance(pack.real, types.Integer) else convert
        return convert(arguments[0], context.get_value_type(signature.return_type))

    return Pack(like.dtype)(pack, like), emit


@intrinsic
def inverse_root(_: Any, pack: Any) -> Any:
    """To a few roundings, so that the processor's own estimate may spare its slow divider."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        root = _call(builder, "sqrt", pack, arguments[0], flags=("fast",))
        return builder.fdiv(root.type([1.0] * WIDTH), root, flags=("fast",))

    return pack(pack), emit


@intrinsic
def larger(_: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return first(first, first), emit


@intrinsic
def smaller(_: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments), *arguments)

    return first(first, first), emit


@intrinsic
def power(_: Any, base: Any, exponent: Any) -> Any:
    """Slow, since the entries go to the C library one by one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "pow", base, *arguments)

    return base(base, base), emit


@intrinsic
def total(_: Any, pack: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rest = arguments[0]
        while (half := rest.type.count // 2) > 0:
            halves = (_shuffled(builder, rest, [*range(i, i + half)]) for i in (0, half))
            rest = builder.fadd(*halves)
        return builder.extract_element(rest, _INDEX(0))

    return pack.real(pack), emit


@intrinsic
def unless_below(_: Any, pack: Any, least: Any, otherwise: Any) -> Any:
    """`otherwise` wherever |pack| < least."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, bound, other = arguments
        size = _call(builder, "fabs", pack, value)
        return builder.select(builder.fcmp_ordered("<", size, bound), other, value)

    return pack(pack, pack, pack), emit


@extending.register_jitable
def zero_packs(count: int, real: Any) -> Any:
    """An array of so many packs, none of which straddles two lines of the cache."""
    room = np.zeros((count + 1) * WIDTH, real)
    first = -(np.int64(room.ctypes.data) // room.itemsize) % WIDTH
    return room[first : first + count * WIDTH]


def _define(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=("contract",))

        return left(left, left), emit

    def packed(left: Any, right: Any) -> Any:
        return apply(left, right)

    @overload(operation)
    def choose(left: Any, right: Any) -> Any:
        return packed if isinstance(left, Pack) and left == right else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
