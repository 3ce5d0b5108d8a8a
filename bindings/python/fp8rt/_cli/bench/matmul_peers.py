"""A matmul's random operands, and the ways in which PyTorch and NumPy multiply them."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ... import Quantized, from_codes
from ..output import first_line
from ..problems import (
    BLOCKS,
    MX_BLOCK,
    SCALES,
    Shape,
    activations_for,
    block_counts,
    block_extent,
    ceil_div,
    round_up,
)
from .backends import Array, Backend
from .recipes import LARGEST, NO_MX_PEER
from .reference import ROUNDOFF, Operand, Product, WrongAnswerError, amax_of, encode, matmul_limit
from .results import BF16, Row
from .runner import Entry, Runner
from .timing import Contender, copies_for

Pair = tuple[int, int]

# Multiples of M, N and K to try, least padding first. cuBLASLt wants N and K in sixteens, and with
# block scales M in fours. Four whole blocks along K leave no gaps between rows of scales.
_PADDINGS = ((1, 1, 1), (1, 16, 16), (4, 16, 16), (4, 16, 128), (4, 16, 512), (16, 128, 512))


class Operands:
    """One shape's data. Every scale kind, mode and contender gets the same codes."""

    def __init__(self, backend: Backend, shape: Shape, seed: int) -> None:
        self.backend, self.shape, self._seed = backend, shape, seed
        self.nbytes = (shape.m + shape.n) * shape.k
        self.copies = copies_for(self.nbytes)
        self._codes = []
        for side, rows in enumerate((shape.m, shape.n)):
            values = backend.normal((rows, shape.k), 2 * seed + side)
            values *= LARGEST["e4m3fn"] / amax_of(values)
            self._codes.append(encode(backend, values, "e4m3fn"))
        self._products: dict[str, Product] = {}

    def scaled(self, scales: str) -> list[Operand]:
        """a and w. Scales span a factor of 4, so a misplaced one spoils the answer."""
        generator, pair = np.random.default_rng(self._seed), []
        for codes, block in zip(self._codes, SCALES[scales], strict=True):
            exponents = generator.uniform(-7, -5, block_counts(block, *codes.shape))
            values = np.exp2(exponents.round() if block == MX_BLOCK else exponents)
            pair.append(Operand(codes, self.backend.from_numpy(values.astype(np.float32)), block))
        return pair

    def check(self, scales: str, out: Array, limit: float) -> float:
        if scales not in self._products:
            self._products[scales] = Product(self.backend, *self.scaled(scales))
        return self._products[scales].check(out, limit)

    def quantized(self, scales: str, dense: bool = False) -> list[tuple[Quantized, Quantized]]:
        """Copies of a and w.T, in the layout that quantizing gives unless they are `dense`."""

        def borrow(x: Operand) -> Quantized:
            arrays = map(self.backend.upload, (x.codes, x.scales))
            return from_codes(next(arrays), next(arrays), x.format, BLOCKS[x.block], copy=False)

        def copies(x: Operand) -> list[Any]:
            if x.scales is None:
                return [self.backend.upload(x.codes) for _ in range(self.copies)]
            first = borrow(x)
            return [borrow(x) if dense else first.packed("row_major") for _ in range(self.copies)]

        return [(a, w.T) for a, w in zip(*map(copies, self.scaled(scales)), strict=True)]


class WeightOnlyOperands(Operands):
    """a has 16-bit values, and no scales."""

    def __init__(self, backend: Backend, shape: Shape, seed: int, out_dtype: str) -> None:
        super().__init__(backend, shape, seed)
        self.dtype = activations_for(out_dtype)
        self._a = backend.cast(backend.normal((shape.m, shape.k), 2 * seed), self.dtype)

    def scaled(self, scales: str) -> list[Operand]:
        return [Operand(self._a), super().scaled(scales)[1]]


def peers(runner: Runner, operands: Operands, row: Row) -> Iterator[Entry]:
    if "torch" in runner.peers and isinstance(operands, WeightOnlyOperands):
        limit = 3 * ROUNDOFF[operands.dtype] + 1e-3
        yield Entry(row, "torch", _dequantized_mm(operands, row, operands.dtype, limit))
    elif "torch" in runner.peers and row.scales == "mx":
        row.notes.append(NO_MX_PEER)
    elif "torch" in runner.peers and (
        peer := _closest_scaled_mm(operands, row, runner.options.dtype)
    ):
        yield Entry(row, "torch", peer)
    if BF16 in runner.peers:
        yield Entry(row, BF16, _dequantized_mm(operands, row, "bfloat16", 3 * ROUNDOFF["bfloat16"]))
    if "numpy" in runner.peers:
        limit = matmul_limit(runner.backend, row.mode, operands.shape.k, "float32")
        yield Entry(row, "numpy", _dequantized_mm(operands, row, "float32", limit))
        yield Entry(row, "ml_dtypes", _ml_dtypes_mm(operands, row, limit))


def _dequantized_mm(operands: Operands, row: Row, dtype: str, limit: float) -> Contender:
    """The framework's own matmul, on operands that were dequantized outside the timing."""
    backend, xp = operands.backend, operands.backend.xp
    a, w = (
        backend.cast(x.values(backend, None, "float32"), dtype) for x in operands.scaled(row.scales)
    )
    out = backend.full((operands.shape.m, operands.shape.n), 0, dtype)
    inputs = [(a + 0, (w + 0).T) for _ in range(copies_for(a.nbytes + w.nbytes))]
    poison = partial(xp.add, out, np.nan, out=out)
    return Contender(
        partial(xp.matmul, out=out), inputs, poison, partial(operands.check, row.scales, out, limit)
    )


def _ml_dtypes_mm(operands: Operands, row: Row, limit: float) -> Contender:
    """The same inputs as fp8rt gets, so dequantizing is inside the timing."""
    pair, out = (
        operands.scaled(row.scales),
        np.empty((operands.shape.m, operands.shape.n), np.float32),
    )

    def dequantize(x: Operand) -> Array:
        if x.scales is None:
            return x.codes.astype(np.float32)
        values = x.codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        values *= broadcast_scales(x.scales, x.block, values.shape)
        return values

    return Contender(
        lambda a, w: np.matmul(dequantize(a), dequantize(w).T, out=out),
        [deepcopy(pair) for _ in range(operands.copies)],
        partial(out.fill, np.nan),
        partial(operands.check, row.scales, out, limit),
    )


def broadcast_scales(scales: Array, block: str, shape: Pair) -> Array:
    """Scales in a shape that broadcasts over their matrix."""
    for axis, extent in enumerate(block_extent(block, *shape)):
        if extent > 1 and scales.shape[axis] > 1:
            scales = scales.repeat(extent, axis)
    return scales[: shape[0], : shape[1]]


def _attempts(shape: Shape, scales: str) -> Iterator[tuple[str, Shape, bool]]:
    """The ways to stand for a problem, closest first: scales, shape, and whether to hide gaps.

    cuBLASLt reads 128x128 scales in rows that are padded to four, but some versions of PyTorch
    pass on only scales that look dense. Hiding the gaps spares the peer a K of up to 511 more.
    """
    for padded in dict.fromkeys(
        Shape(round_up(shape.m, m), round_up(shape.n, n), round_up(shape.k, k))
        for m, n, k in _PADDINGS
    ):
        if shape.m > 1 or padded.m == 1:
            yield scales, padded, False
            if SCALES[scales].w == "128x128" and ceil_div(padded.k, 128) % 4:
                yield scales, padded, True
    if shape.m == 1 and SCALES[scales].is_blockwise:
        yield from _attempts(shape, "tensor")


def _closest_scaled_mm(operands: Operands, row: Row, dtype: str) -> Contender | None:
    """torch._scaled_mm on the closest problem that it gets right. The row notes the difference."""
    reason = ""
    for scales, padded, hide_gaps in _attempts(operands.shape, row.scales):
        contender = _scaled_mm(operands, scales, padded, hide_gaps, row.mode, dtype)
        try:
            contender.try_out()
        except (RuntimeError, ValueError, WrongAnswerError) as error:
            if isinstance(error, operands.backend.xp.cuda.OutOfMemoryError):
                raise
            reason = first_line(error)[:120]
            continue
        row.notes += [f"torch on {scales} scales"] * (scales != row.scales)
        row.notes += [f"torch padded beforehand to {padded}"] * (str(padded) != str(operands.shape))
        return contender
    row.notes.append(f"torch refused: {reason}")
    return None


def _scaled_mm(
    operands: Operands, scales: str, padded: Shape, hide_gaps: bool, mode: str, dtype: str
) -> Contender:
    backend, torch, shape = operands.backend, operands.backend.xp, operands.shape

    def copies(values: Array, size: Pair, strides: Pair) -> list[Array]:
        """`values` fills the top left corner of each, and zeros fill the rest."""
        slot = round_up(max(size[0] * strides[0], size[1] * strides[1]), 256)
        stack = values.new_zeros(operands.copies * slot).as_strided(
            (operands.copies, *size), (slot, *strides)
        )
        stack[:, : values.shape[0], : values.shape[1]] = values
        return list(stack)

    def operand(x: Operand, rows: int) -> Iterator[tuple[Array, Array]]:
        counts = down, across = block_counts(x.block, rows, padded.k)
        # The pitch is fp8rt's, so that neither side reads better-aligned rows than the other.
        pitch = round_up(padded.k, 128 if padded.k >= 512 else 16)
        # The layouts that cuBLASLt reads in place.
        strides = {"1x128": (1, down), "128x128": (round_up(across, 4), 1)}.get(x.block, (1, 1))
        shown = (across, 1) if hide_gaps and x.block == "128x128" else strides
        for codes, factors in zip(
            copies(x.codes, (rows, padded.k), (pitch, 1)),
            copies(x.scales, counts, strides),
            strict=True,
        ):
            yield codes.view(torch.float8_e4m3fn), factors.as_strided(counts, shown)

    out = backend.full((padded.m, padded.n), 0, dtype)
    pairs = zip(*map(operand, operands.scaled(scales), (padded.m, padded.n)), strict=True)
    return Contender(
        partial(torch._scaled_mm, out_dtype=out.dtype, use_fast_accum=mode == "fast", out=out),
        [(a, w.T, a_scales, w_scales.T) for (a, a_scales), (w, w_scales) in pairs],
        partial(backend.poison, out),
        partial(
            operands.check,
            scales,
            out[: shape.m, : shape.n],
            matmul_limit(backend, mode, shape.k, dtype),
        ),
    )
