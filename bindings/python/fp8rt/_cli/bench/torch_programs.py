"""Quantizing and a layer's training step as a user of PyTorch writes them, for torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad, silu

from ..problems import MX_BLOCK, SCALES, block_extent
from .recipes import CASES, EPSILON, FUSED_CASES, HISTORY, LARGEST, RECIPES, Case, FusedCase, Recipe

Tensor = Any
# Codes and their scales.
Operand = tuple[Tensor, Tensor]
Program = Callable[..., Any]

_DTYPES = {"e4m3fn": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_EXPONENT_BITS = 0x7F800000


def program_and_inputs(
    name: str, sizes: tuple[int, ...], dtype: str, device: str
) -> tuple[Program, list[Tensor]]:
    """A case on an M x K matrix, or a recipe on M, N and K, and inputs to compile it with."""

    def normal(rows: int, cols: int) -> Tensor:
        return torch.randn(rows, cols, dtype=getattr(torch, dtype), device=device)

    if fused := FUSED_CASES.get(name):
        other = normal(*sizes) if fused.is_gated else normal(1, sizes[1])[0].clone()
        return _fused_program(fused), [normal(*sizes), other]
    if len(sizes) == 2:
        case = CASES[name]
        state = [] if case.scaling == "dynamic" else [torch.ones((), device=device)]
        return _quantize_program(case), [normal(*sizes), *state]
    (m, n, k), recipe = sizes, RECIPES[name]
    shapes = [(3, HISTORY), (3,), (3,)] if recipe.delayed else []
    state = [torch.ones(shape, device=device) for shape in shapes]
    return _step_program(recipe), [normal(m, k), normal(n, k), normal(m, n), *state]


def _padded(x: Tensor, height: int, width: int) -> Tensor:
    below, right = -x.shape[0] % height, -x.shape[1] % width
    return pad(x, (0, right, 0, below)) if below or right else x


def _cast(x: Tensor, multiplier: Tensor, format: str) -> Tensor:
    return (x.float() * multiplier).clamp(-LARGEST[format], LARGEST[format]).to(_DTYPES[format])


def _multiplier(amax: Tensor, format: str) -> Tensor:
    return LARGEST[format] / amax.float().clamp(min=1e-12)


def _by_blocks(x: Tensor, block: str, format: str) -> Operand:
    if block == "row":
        multipliers = _multiplier(x.abs().amax(1, keepdim=True), format)
        return _cast(x, multipliers, format).contiguous(), multipliers.reciprocal()
    height, width = block_extent(block, *x.shape)
    whole = _padded(x, height, width)
    tiles = whole.reshape(whole.shape[0] // height, height, whole.shape[1] // width, width)
    multipliers = _multiplier(tiles.abs().amax((1, 3)), format)
    if block == MX_BLOCK:
        multipliers = (multipliers.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    codes = _cast(tiles, multipliers[:, None, :, None], format).reshape(whole.shape)
    return codes[: x.shape[0], : x.shape[1]].contiguous(), multipliers.reciprocal()


def _transpose(x: Tensor, operand: Operand, block: str, format: str) -> Operand:
    """x.T quantized. Square blocks keep their codes."""
    if block in ("row", MX_BLOCK, "1x128"):
        return _by_blocks(x.t(), block, format)
    codes, scales = operand
    return codes.t().contiguous(), scales if block == "tensor" else scales.t().contiguous()


def _quantize_program(case: Case) -> Program:
    """Gives each output's codes and scales, and then a delayed scaler's amax.

    With a given multiplier there are no scales: the caller has them, and they would cost a launch.
    """
    block, transposed, is_delayed = case.block, case.transposed, case.scaling == "delayed"

    def quantize(x: Tensor, given: Tensor = None) -> tuple[list[Operand], Tensor]:
        if given is not None:
            first = _cast(x, given, "e4m3fn"), None
        elif block == "tensor":
            multiplier = _multiplier(x.abs().amax(), "e4m3fn")
            first = _cast(x, multiplier, "e4m3fn"), multiplier.reciprocal()
        else:
            first = _by_blocks(x, block, "e4m3fn")
        outputs = [first, _transpose(x, first, block, "e4m3fn")] if transposed else [first]
        return outputs, x.abs().amax().float() if is_delayed else None

    return quantize


def _fused_program(case: FusedCase) -> Program:
    is_gated, block = case.is_gated, case.block

    def fused(x: Tensor, other: Tensor) -> Operand:
        wide = x.float()
        y = (
            silu(wide)
            if is_gated
            else wide * (wide.square().mean(1, keepdim=True) + EPSILON).rsqrt()
        )
        return _by_blocks((y * other).to(x.dtype), block, "e4m3fn")

    return fused


def _product(a: Operand, b: Operand, b_block: str, dtype: Any, fast: bool) -> Tensor:
    """a @ b.T, with the scales in the layouts that cuBLASLt reads."""
    (a_codes, a_scales), (b_codes, b_scales) = a, b
    if b_block == "128x128" and a_scales.shape[1] % 4:
        # It reads a row of such scales in fours.
        a_codes, b_codes = [
            _padded(codes.view(torch.uint8), 1, 512).view(codes.dtype)
            for codes in (a_codes, b_codes)
        ]
        a_scales, b_scales = _padded(a_scales, 1, 4), _padded(b_scales, 1, 4)
    if "128" in b_block:
        a_scales = a_scales.t().contiguous().t()
        b_scales = b_scales.contiguous().t() if b_block == "128x128" else b_scales.t().contiguous()
    elif b_block == "row":
        b_scales = b_scales.reshape(1, -1)
    return torch._scaled_mm(
        a_codes, b_codes.t(), a_scales, b_scales, out_dtype=dtype, use_fast_accum=fast
    )


def _step_program(recipe: Recipe) -> Program:
    """Gives y, grad_x and grad_weight, and with delayed scaling the next step's state."""
    x_block, w_block = SCALES[recipe.scales].a, SCALES[recipe.scales].w
    formats, has_blocks = recipe.formats, SCALES[recipe.scales].is_blockwise
    multiple = 128 if has_blocks else 16

    def both(real: Tensor, block: str, format: str, multiplier: Tensor) -> tuple[Operand, Operand]:
        whole = _padded(real, multiple, multiple)
        if block == "tensor":
            if multiplier is None:
                multiplier = _multiplier(real.abs().amax(), format)
            first = _cast(whole, multiplier, format), multiplier.reciprocal()
        else:
            first = _by_blocks(whole, block, format)
        return first, _transpose(whole, first, block, format)

    def step(
        x: Tensor,
        w: Tensor,
        g: Tensor,
        history: Tensor = None,
        multipliers: Tensor = None,
        largest: Tensor = None,
    ) -> list[Tensor]:
        given = [None] * 3 if history is None else multipliers.unbind()
        xq, xt = both(x, x_block, formats[0], given[0])
        wq, wt = both(w, w_block, formats[1], given[1])
        gq, gt = both(g, x_block, formats[2], given[2])
        (m, k), n = x.shape, w.shape[0]
        results = [
            _product(xq, wq, w_block, x.dtype, not has_blocks)[:m, :n].contiguous(),
            _product(gq, wt, w_block, x.dtype, False)[:m, :k].contiguous(),
            _product(gt, xt, x_block, x.dtype, False)[:n, :k].contiguous(),
        ]
        if history is None:
            return results
        amaxes = torch.stack([real.abs().amax().float() for real in (x, w, g)])
        history = torch.cat([amaxes[:, None], history[:, :-1]], 1)
        return [*results, history, largest / history.amax(1)]

    return step
