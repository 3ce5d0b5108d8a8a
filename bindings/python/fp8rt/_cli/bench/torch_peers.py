"""PyTorch's matmuls as contenders."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ..calls import Layout
from ..problems import SCALES, Shape, block_counts, ceil_div, round_up
from ..text import first_line
from .accuracy import ROUNDOFF, WrongAnswerError
from .arrays import Array, TorchArrays
from .operands import Operands, Pair, Stack, copies_for
from .timing import Contender

# Multiples of M, N and K to try, least padding first. cuBLASLt wants N and K in sixteens, and with
# block scales M in fours. Four whole blocks along K leave no gaps between rows of scales.
_PADDINGS = ((1, 1, 1), (1, 16, 16), (4, 16, 16), (4, 16, 128), (4, 16, 512), (16, 128, 512))


class PeerRefusedError(Exception):
    pass


def attempts(shape: Shape, scales: str) -> Iterator[tuple[str, Shape, bool]]:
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
    if shape.m == 1 and SCALES[scales].change_along_k:
        yield from attempts(shape, "tensor")


def scaled_mm(
    arrays: TorchArrays, operands: Operands, scales: str, mode: str, out_dtype: str, limit: float
) -> tuple[Contender, list[str]]:
    """torch._scaled_mm on the closest problem that it gets right, and notes on the difference."""
    reason = ""
    for kind, padded, hide_gaps in attempts(operands.shape, scales):
        contender = _scaled_mm(arrays, operands, kind, padded, hide_gaps, mode, out_dtype, limit)
        try:
            contender.try_out()
        except (RuntimeError, ValueError, WrongAnswerError) as error:
            if isinstance(error, arrays.torch.cuda.OutOfMemoryError):
                raise
            reason = first_line(error)[:120]
            continue
        notes = [f"torch on {kind} scales"] * (kind != scales)
        notes += [f"torch padded beforehand to {padded}"] * (str(padded) != str(operands.shape))
        return contender, notes
    raise PeerRefusedError(reason)


def scale_strides(block: str, counts: Pair) -> Pair:
    """The layouts that cuBLASLt reads in place, for an operand whose rows run along K."""
    down, across = counts
    return {"1x128": (1, down), "128x128": (round_up(across, 4), 1)}.get(block, (1, 1))


def _scaled_mm(
    arrays: TorchArrays,
    operands: Operands,
    scales: str,
    padded: Shape,
    hide_gaps: bool,
    mode: str,
    out_dtype: str,
    limit: float,
) -> Contender:
    torch, shape = arrays.torch, operands.shape

    def operand(side: str, rows: int) -> list[tuple[Array, Array]]:
        block = getattr(SCALES[scales], side)
        counts = block_counts(block, rows, padded.k)
        # The pitch is fp8rt's, so that neither side reads better-aligned rows than the other.
        codes = operands.codes(side, (rows, padded.k), Layout(rows, padded.k, "e4m3fn").strides)
        factors = operands.scales(side, scales, counts, scale_strides(block, counts))
        shown = (counts[1], 1) if hide_gaps and block == "128x128" else factors.strides
        return [
            (
                codes.array(copy).view(torch.float8_e4m3fn),
                factors.array(copy).as_strided(counts, shown),
            )
            for copy in range(operands.copies)
        ]

    out = Stack.output(arrays, out_dtype, padded.m, padded.n)
    result = out.array()
    multiply = partial(
        torch._scaled_mm, out_dtype=result.dtype, use_fast_accum=mode == "fast", out=result
    )
    pairs = zip(operand("a", padded.m), operand("w", padded.n), strict=True)
    return Contender(
        [partial(multiply, a, w.T, a_scales, w_scales.T) for (a, a_scales), (w, w_scales) in pairs],
        out.poison,
        lambda: operands.product(scales).check(result[: shape.m, : shape.n], limit),
        arrays.capture,
    )


def bf16_mm(arrays: TorchArrays, operands: Operands, scales: str) -> Contender:
    """The same product without FP8, for comparison."""
    shape, copies = operands.shape, copies_for(2 * operands.nbytes)

    def operand(side: str) -> Stack:
        values = arrays.cast(operands.scaled(side, scales).dequantized(arrays), "bfloat16")
        return Stack.of(arrays, values, "bfloat16", tuple(values.shape), (shape.k, 1), copies)

    a, w, out = operand("a"), operand("w"), Stack.output(arrays, "bfloat16", shape.m, shape.n)
    multiply = partial(arrays.torch.mm, out=out.array())
    return Contender(
        [partial(multiply, a.array(copy), w.array(copy).T) for copy in range(copies)],
        out.poison,
        lambda: operands.product(scales).check(out.array(), 3 * ROUNDOFF["bfloat16"]),
        arrays.capture,
    )
