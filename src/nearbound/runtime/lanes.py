"""A small language for writing vector code in Python, which becomes LLVM IR inside a kernel.

A function marked `emitted` runs once, at compile time. Its Python loops unroll, its lists become
registers, and arithmetic on a `Value` emits instructions. LLVM splits vectors that are wider than
the processor's, so the same source serves every instruction set.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BIT, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64, VOID = ir.HalfType(), ir.FloatType(), ir.DoubleType(), ir.VoidType()
_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}
_ROUNDERS = {F32: 1.5 * 2.0**23, F64: 1.5 * 2.0**52}  # a sum with one has no room for a fraction


def _bits(element: Any) -> int:
    return _FLOAT_BITS.get(element) or element.width


def _typed(element: Any, lanes: int | None) -> Any:
    return element if lanes is None else ir.VectorType(element, lanes)


def _operator(integer: str, floating: str = "", swapped: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        left, right = self._matched(other)[:: -1 if swapped else 1]
        return Value(self.code, getattr(self.code.builder, floating if self.is_float else integer)(left.ir, right.ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        builder, (left, right) = self.code.builder, self._matched(other)
        compare = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(self.code, compare(symbol, left.ir, right.ir))

    return apply


class Value:
    """A number or a vector of numbers. Integers count as signed unless a method says otherwise."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code, self.ir = code, value
        self.lanes: int | None = getattr(value.type, "count", None)
        self.element = value.type.element if self.lanes else value.type
        self.is_float = self.element in _FLOAT_BITS

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __lshift__, __rshift__ = _operator("udiv"), _operator("shl"), _operator("lshr")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return Value(self.code, self.code.builder.fneg(self.ir)) if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.apply("fabs")

    def __getitem__(self, lane: int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.ir, I32(lane)))

    def _matched(self, other: Any) -> tuple[Value, Value]:
        if not isinstance(other, Value):
            return self, self.code.constant(other, self.element, self.lanes)
        lanes = self.lanes or other.lanes
        return self.spread(lanes), other.spread(lanes)

    @property
    def suffix(self) -> str:
        """How LLVM spells this type in the name of an intrinsic."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.is_float else 'i'}{_bits(self.element)}"

    def spread(self, lanes: int | None) -> Value:
        """Copy a number into every lane."""
        if self.lanes or not lanes:
            return self
        one = self.code.builder.insert_element(_typed(self.element, 1)(ir.Undefined), self.ir, I32(0))
        return Value(self.code, one).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """Choose lanes by number, from this vector followed by `other`."""
        order = list(lanes)
        mask = _typed(I32, len(order))(order)
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def shifted_after(self, before: Value) -> Value:
        """The lanes moved up by one, with the last lane of `before` first."""
        return before.pick(range((self.lanes or 0) - 1, 2 * (self.lanes or 0) - 1), self)

    def compress(self, wanted: Value) -> Value:
        """The wanted lanes moved to the front."""
        return self.apply("experimental.vector.compress", wanted, self)

    def split(self, lanes: int) -> list[Value]:
        return [self.pick(range(start, start + lanes)) for start in range(0, self.lanes or 0, lanes)]

    def apply(self, name: str, *others: Any) -> Value:
        """Call an LLVM intrinsic that works lane by lane, such as "sqrt" or "ctpop"."""
        operands = [self._matched(other)[1] for other in others]
        return self.code.call(f"llvm.{name}.{self.suffix}", self.ir.type, self, *operands)

    def sqrt(self) -> Value:
        return self.apply("sqrt")

    def nearest_bits(self) -> Value:
        """Integers whose low bits hold the nearest whole numbers, for sizes under 2**22. The high bits are not zero."""
        return (self + _ROUNDERS[self.element]).view(ir.IntType(_bits(self.element)))

    def rounded(self) -> Value:
        """The nearest whole numbers, for sizes under 2**22."""
        return self + _ROUNDERS[self.element] - _ROUNDERS[self.element]

    def times_plus(self, factor: Any, addend: Any) -> Value:
        """self * factor + addend, fused where the processor can."""
        return self.apply("fmuladd", factor, addend)

    def choose(self, if_true: Any, if_false: Any) -> Value:
        first, second = if_true._matched(if_false) if isinstance(if_true, Value) else if_false._matched(if_true)[::-1]
        return Value(self.code, self.code.builder.select(self.ir, first.ir, second.ir))

    def at_most(self, limit: Any) -> Value:
        """The smaller of the two; NaN in self stays."""
        return (self > limit).choose(limit, self)

    def at_least(self, limit: Any) -> Value:
        return (self < limit).choose(limit, self)

    def to(self, element: Any, signed: bool = True) -> Value:
        """Convert each lane's value."""
        if element == self.element:
            return self
        wider, floats = _bits(element) > _bits(self.element), (self.is_float, element in _FLOAT_BITS)
        signed = signed and self.element != BIT
        name = {
            (True, True): "fpext" if wider else "fptrunc",
            (True, False): "fptosi",
            (False, True): "sitofp" if signed else "uitofp",
            (False, False): ("sext" if signed else "zext") if wider else "trunc",
        }[floats]
        return Value(self.code, getattr(self.code.builder, name)(self.ir, _typed(element, self.lanes)))

    def view(self, element: Any) -> Value:
        """The same bits as lanes of another type."""
        lanes = self.lanes and self.lanes * _bits(self.element) // _bits(element)
        return Value(self.code, self.code.builder.bitcast(self.ir, _typed(element, lanes)))

    def mask(self) -> Value:
        """A vector of conditions as the low bits of an integer."""
        return Value(self.code, self.code.builder.bitcast(self.ir, ir.IntType(self.lanes))).to(I64, signed=False)

    def lowest_bit(self) -> Value:
        """The position of the lowest set bit, or the number of bits if none is."""
        return self.code.call(f"llvm.cttz.{self.suffix}", self.ir.type, self, BIT(0))

    def fold(self, combine: Callable[[Value, Value], Value] = __add__, lanes: int = 1) -> Value:
        """Combine halves until `lanes` remain; one lane comes back as a number."""
        value = self
        while (value.lanes or 0) > lanes:
            value = combine(*value.split((value.lanes or 0) // 2))
        return value[0] if lanes == 1 else value


def joined(parts: Sequence[Value]) -> Value:
    """One vector from a power-of-two count of equal ones."""
    while len(parts) > 1:
        parts = [a.pick(range(2 * (a.lanes or 0)), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def lane_totals(
    vectors: Sequence[Value], combine: Callable[[Value, Value], Value] = Value.__add__, lanes: int = 0
) -> Value:
    """Combine neighbouring lanes until there are `lanes`, or one for each vector. The order is the same for each."""
    value = joined(vectors)
    while (value.lanes or 0) > (lanes or len(vectors)):
        value = combine(*(value.pick(range(first, value.lanes or 0, 2)) for first in (0, 1)))
    return value


class Pointer:
    """A place in memory. An array argument arrives as one, with its shape."""

    def __init__(self, code: Code, address: Any, element: Any, shape: Sequence[Value] = ()) -> None:
        self.code, self.element, self.shape = code, element, shape
        self.ir = code.builder.bitcast(address, element.as_pointer())

    def __add__(self, offset: Value | int) -> Pointer:
        step = offset.to(I64).ir if isinstance(offset, Value) else I64(offset)
        return Pointer(self.code, self.code.builder.gep(self.ir, [step]), self.element)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        (self + offset).store(value)

    def row(self, number: Value | int) -> Pointer:
        return self + self.shape[1] * (number.to(I64) if isinstance(number, Value) else number)

    def view(self, element: Any) -> Pointer:
        return Pointer(self.code, self.ir, element)

    def load(self, lanes: int | None = None, count: Value | None = None) -> Value:
        """Read `lanes` elements. With `count`, only that many are touched and the others are zero."""
        kind = _typed(self.element, lanes)
        address = self.code.builder.bitcast(self.ir, kind.as_pointer())
        if count is None:
            return Value(self.code, self.code.builder.load(address, align=1))
        zero = self.code.constant(0, self.element, lanes)
        wanted = self.code.counting(I32, lanes or 0) < count.to(I32)
        return self.code.call(f"llvm.masked.load.{zero.suffix}.p0", kind, address, I32(1), wanted, zero)

    def store(self, value: Value) -> None:
        builder = self.code.builder
        builder.store(value.ir, builder.bitcast(self.ir, value.ir.type.as_pointer()), align=1)

    def prefetch(self, soon: bool = True) -> None:
        """Start loading into the nearest cache, or the one behind it. Any address is safe."""
        self.code.call("llvm.prefetch.p0", VOID, self.view(I8), I32(0), I32(3 if soon else 2), I32(1))


class Variable:
    """A value that changes across loops and branches."""

    def __init__(self, start: Value) -> None:
        self._code, self._slot = start.code, cgutils.alloca_once(start.code.builder, start.ir.type)
        self.value = start

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.ir, self._slot)


class Code:
    """The function being emitted."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context, self.builder = context, builder

    def constant(self, number: Any, element: Any = I64, lanes: int | None = None) -> Value:
        if isinstance(number, Value):
            return number
        number = float(number) if element in _FLOAT_BITS else number
        return Value(self, _typed(element, lanes)(number if lanes is None else [number] * lanes))

    def scratch(self, element: Any, count: int) -> Pointer:
        """Space on the stack."""
        return Pointer(self, cgutils.alloca_once(self.builder, element, count), element)

    def vector(self, numbers: Sequence[Value]) -> Value:
        return joined([number.spread(1) for number in numbers])

    def counting(self, element: Any, lanes: int) -> Value:
        """0, 1, 2, ..."""
        return Value(self, _typed(element, lanes)(list(range(lanes))))

    def call(self, function: str | Value, returns: Any, *operands: Any) -> Any:
        """Call an LLVM intrinsic or C function by name, or a routine by address."""
        values = [getattr(operand, "ir", operand) for operand in operands]
        signature = ir.FunctionType(returns, [value.type for value in values])
        if isinstance(function, str):
            callee = cgutils.get_or_insert_function(self.builder.module, signature, function)
        else:
            callee = self.builder.inttoptr(function.ir, signature.as_pointer())
        result = self.builder.call(callee, values)
        return None if returns == VOID else Value(self, result)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Like `range`. LLVM is told not to unroll it: the emitter does that where it pays."""
        bounds = (self.constant(bound).to(I64).ir for bound in (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Value(self, index)
            last = self.builder.block
        module = self.builder.module
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, hint)
        last.terminator.set_metadata("llvm.loop", node)

    @contextmanager
    def as_long_as(self, condition: Callable[[], Value], likely: bool = True) -> Iterator[None]:
        """Like `while`."""
        builder = self.builder
        test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().ir, body, after).set_weights([20, 1] if likely else [1, 20])
        builder.position_at_end(body)
        yield
        builder.branch(test)
        builder.position_at_end(after)

    def when(self, condition: Value, likely: bool | None = None) -> Any:
        return self.builder.if_then(condition.ir, likely)

    def wrap(self, kind: Any, value: Any) -> Any:
        """Turn a Numba argument into a Value, a Pointer, or a namespace of those."""
        if isinstance(kind, types.Array):
            array = self._context.make_array(kind)(self._context, self.builder, value)
            shape = [Value(self, size) for size in cgutils.unpack_tuple(self.builder, array.shape)]
            return Pointer(self, array.data, self._context.get_data_type(kind.dtype), shape)
        if isinstance(kind, types.CPointer):
            return Pointer(self, value, self._context.get_data_type(kind.dtype))
        if isinstance(kind, types.BaseTuple):
            fields = list(map(self.wrap, kind.types, cgutils.unpack_tuple(self.builder, value)))
            if isinstance(kind, types.BaseNamedTuple):
                return SimpleNamespace(kind=kind.instance_class, **dict(zip(kind.fields, fields, strict=True)))
            return fields
        return Value(self, value)


def emitted(returns: Any = types.none) -> Callable[[Callable], Any]:
    """Make `emit(code, *arguments)` callable from kernels as `emit(*arguments)`."""

    def decorate(emit: Callable) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            code = Code(context, builder)
            result = emit(code, *map(code.wrap, signature.args, arguments))
            if isinstance(result, tuple):
                return context.make_tuple(builder, returns, [part.ir for part in result])
            return context.get_dummy_value() if result is None else result.ir

        def typer(_: Any, *kinds: Any) -> Any:
            return returns(*map(types.unliteral, kinds)), generate

        typer.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        typer.__name__, typer.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(typer)

    return decorate


@emitted(types.int64)
def lowest_bit(code: Code, bits: Value) -> Value:
    """The position of the lowest set bit."""
    return bits.lowest_bit()


@emitted()
def prefetch(code: Code, array: Pointer, place: Value) -> None:
    """Start loading an element from memory."""
    (array + place).prefetch()


@emitted()
def prefetch_row(code: Code, matrix: Pointer, row: Value) -> None:
    """Start loading a row of a 2-d array from memory."""
    start = matrix.row(row).view(I8)
    with code.loop(0, matrix.shape[1] * (_bits(matrix.element) // 8), 64) as offset:
        (start + offset).prefetch()
