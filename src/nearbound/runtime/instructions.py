"""Byte products on each instruction set, behind one interface.

The unit is a *step*: 64 unsigned bytes that hold 4 dimensions of 16 rows, against 4 signed bytes of
a query. Row bytes carry an offset of 128. Every instruction set reads the same row bytes; they differ
in how finely a query may be rounded and in how many sums fit in registers.
"""

import warnings
from functools import cache
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba.core.registry import cpu_target

from nearbound.runtime import jit
from nearbound.runtime.lanes import I8, I16, I32, Code, Pointer, Value, Variable, emitted, joined

GROUP = 16  # rows in a step
BLOCK_STEPS = 16  # steps over which 16-bit sums must not overflow
# In a block, a 16-bit lane sums 32 products. By Cauchy-Schwarz they fit if the two norms multiply to
# under 2**15. Rounding can add 0.5 * sqrt(32) to a norm, so these are 256 and 127 less that.
ROW_NORM_LIMIT, _QUERY_NORM_LIMIT = 253.0, 124.0
_BYTE_PRODUCT = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @product(<16 x i8> %a, <16 x i8> %b) {
  %x = sext <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %x, %y
  %total = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %total
}
"""


@cache
def features() -> frozenset[str]:
    """What Numba compiles for, which the user may have set below what the processor has."""
    triple, processor, listed = cpu_target.target_context.codegen().magic_tuple()
    found = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        found |= {"neon", "dotprod"} if _selects_sdot(triple, processor, listed) else {"neon"}
    return frozenset(found)


def _selects_sdot(triple: str, processor: str, listed: str) -> bool:
    """On ARM, LLVM lists few features and infers the rest from the processor's name, so see what it would emit."""
    machine = llvmlite.binding.Target.from_triple(triple).create_target_machine(processor, listed)
    return "sdot" in machine.emit_assembly(llvmlite.binding.parse_assembly(_BYTE_PRODUCT))


def has_wide_registers() -> bool:
    return "avx512f" in features()


def word_products(a: Value, b: Value) -> Value:
    """Each of 16 lanes holds two 16-bit integers. Multiply them pairwise, and add each lane's two products."""
    for feature, name, lanes in (("avx512bw", "avx512.pmaddw.d.512", 16), ("avx2", "avx2.pmadd.wd", 8)):
        if feature in features():  # LLVM fuses the later addition where the processor can
            pairs = zip(a.split(lanes), b.split(lanes), strict=True)
            kind = ir.VectorType(I32, lanes)
            return joined([a.code.call(f"llvm.x86.{name}", kind, x.view(I16), y.view(I16)) for x, y in pairs])
    products = a.view(I16).to(I32) * b.view(I16).to(I32)
    return products.pick(range(0, 32, 2)) + products.pick(range(1, 32, 2))


class Portable:
    """Plain vector arithmetic that LLVM can compile for any processor."""

    needs = ""
    speed = 12  # products in a nanosecond, roughly
    tile = (2, 1)  # queries and groups of rows whose sums stay in registers
    narrow_sums = False  # whether sums are 16-bit and must be widened after each block
    byte_offset = 0  # what `add` takes off each unsigned byte
    query_limit, query_norm_limit = 127.0, np.inf

    def start(self, code: Code, correction: Value) -> Value:
        """Sums that begin at `correction`."""
        return correction.spread(GROUP)

    def add(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        """Add each row's four products to its sum."""
        rows, query = unsigned.view(I16), signed.view(I16)
        for shift in (0, 8):
            products = (((rows >> shift) & 255) * (query >> shift).to(I8).to(I16)).view(I32)
            sums = sums + products.to(I16).to(I32) + (products >> 16).to(I16).to(I32)
        return sums

    def add_bytes(self, sums: Value, unsigned: Value) -> Value:
        """Add each row's four bytes to its sum."""
        return self.add(sums, unsigned, sums.code.constant(1, I8, 64))

    def merge(self, sums: Value, other: Value) -> Value:
        return sums + other

    def finish(self, sums: Value) -> Value:
        """The 16 sums as 32-bit integers."""
        return sums

    def correction(self, front: Value, back: Value) -> Value:
        """What cancels the rows' offset, from the query's sums over the front and back half of each step."""
        return (front + back) * -128


class Avx512Vnni(Portable):
    needs = "avx512vnni"
    speed = 400
    tile = (6, 4)

    def add(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        operand = I8 if llvmlite.binding.llvm_version_info[0] >= 22 else I32
        name = "llvm.x86.avx512.vpdpbusd.512"
        return sums.code.call(name, sums.ir.type, sums, unsigned.view(operand), signed.view(operand))


class Avx2(Portable):
    """Sums wrap in 16 bits on the way, which is harmless because each block's true sum fits."""

    needs = "avx2"
    speed = 150
    tile = (5, 1)
    narrow_sums = True
    query_limit, query_norm_limit = 64.0, _QUERY_NORM_LIMIT  # 2 * 255 * 64 does not saturate

    def start(self, code: Code, correction: Value) -> Value:
        return correction.spread(GROUP).view(I16)

    def add(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        halves = zip(unsigned.split(32), signed.split(32), strict=True)
        return sums + joined([sums.code.call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *h) for h in halves])

    def finish(self, sums: Value) -> Value:
        ones, name = sums.code.constant(1, I16, 16), "llvm.x86.avx2.pmadd.wd"
        return joined([sums.code.call(name, ir.VectorType(I32, 8), half, ones) for half in sums.split(16)])

    def correction(self, front: Value, back: Value) -> Value:
        return ((front * -128) & 0xFFFF) | ((back * -128) << 16)


class NeonDot(Portable):
    """`sdot` wants two signed operands, so the offset is flipped away on loading."""

    needs = "dotprod"
    speed = 100
    byte_offset = 128
    tile = (5, 1)

    def add(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        quarters = zip(sums.split(4), (unsigned ^ -128).split(16), signed.split(16), strict=True)
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return joined([sums.code.call(name, ir.VectorType(I32, 4), *quarter) for quarter in quarters])

    def add_bytes(self, sums: Value, unsigned: Value) -> Value:
        return super().add_bytes(sums, unsigned) + 4 * 128

    def correction(self, front: Value, back: Value) -> Value:
        return front * 0


def _fastest_supported() -> Portable:
    return next((kind() for kind in (Avx512Vnni, Avx2, NeonDot) if kind.needs in features()), Portable())


@emitted()
def _emit_both(code: Code, rows: Pointer, query: Pointer, halves: Pointer, out: Pointer) -> None:
    for place, path in enumerate((_fastest_supported(), Portable())):
        sums = Variable(path.start(code, path.correction(halves[0], halves[1])))
        with code.loop(0, BLOCK_STEPS) as step:
            word = query.view(I32)[step].spread(GROUP).view(I8)
            sums.value = path.add(sums.value, (rows + step * 64).load(64), word)
        out.row(place).store(path.finish(sums.value))


@jit.kernel
def _products_on_both_paths(rows: Any, query: Any, halves: Any, out: Any) -> None:
    _emit_both(rows, query, halves, out)


def _agrees_with_portable(path: Portable) -> bool:
    """Compare on blocks at the limits: every size of byte, and rows aligned with the query and against it."""
    noise = np.sin(np.arange(BLOCK_STEPS * GROUP * 4.0) ** 2).reshape(BLOCK_STEPS, GROUP, 4)

    def rounded(values: np.ndarray, limit: float, norm_limit: float) -> np.ndarray:
        norms = np.linalg.norm(values.reshape(BLOCK_STEPS, -1, 2, 2), axis=(0, 3)).max(axis=1)
        return np.rint(values * np.minimum(limit / abs(values).max(axis=(0, 2)), norm_limit / norms)[:, None])

    for power in (1, 3, 31):
        values = noise**power
        values[:, 1] = -values[:, 0]
        rows = (rounded(values, 127, ROW_NORM_LIMIT) + 128).astype(np.uint8)
        query = rounded(values[:, :1], path.query_limit, path.query_norm_limit).astype(np.int8)
        out = np.zeros((2, GROUP), np.int32)
        _products_on_both_paths(rows, query, query.reshape(-1, 2, 2).sum(axis=(0, 2), dtype=np.int32), out)
        if (out[0] != out[1]).any():
            return False
    return True


@cache
def active() -> Portable:
    """The fastest path that passes its check. Call it from Python before any kernel that multiplies bytes."""
    path = _fastest_supported()
    if path.needs and not _agrees_with_portable(path):
        warnings.warn(f"nearbound's {path.needs} code failed its self-check; using slower portable code.", stacklevel=2)
        path = Portable()
        jit.code_choices["instructions"] = "portable"
    return path
