"""The product of two FP8 arrays."""

import jax

from .._arguments import AnyArray, DTypeLike, flag
from .._errors import Error
from ._contexts import planning_context
from ._custom_call import custom_call
from ._description import MATMUL, Description, Operand, transposed
from ._operands import checked_bias, float_dtype, reading, writing
from ._quantize import Quantized, operand_of
from ._sharding import check_not_split


def matmul(
    a: Quantized,
    b: Quantized,
    bias: AnyArray = None,
    *,
    out_dtype: DTypeLike = "float32",
    fast_accum: bool = False,
) -> jax.Array:
    """`a @ b + bias` for a [..., K], b [K, N] and bias [N]. It has no derivative."""
    left, right = operand_of("a", a), operand_of("b", b)
    if b.codes.ndim != 2 or a.codes.shape[-1:] != b.codes.shape[:1]:
        raise Error(
            f"a is {list(a.codes.shape)} and b is {list(b.codes.shape)}, "
            "but they must be [..., K] and [K, N]"
        )
    bias = checked_bias(bias, right.layout.cols)
    check_not_split("a", a.codes)
    check_not_split("b", b.codes)
    # Kernels read b by columns. XLA cancels this transpose against the one that made b.
    columns = b.T
    operands = (
        left,
        Operand(transposed(operand_of("b", columns).layout)),
        None if bias is None else reading(bias),
        writing((*a.codes.shape[:-1], right.layout.cols), float_dtype("out_dtype", out_dtype)),
    )
    description = Description(MATMUL, operands, option=flag("fast_accum", fast_accum))
    # Every device refuses the same formats and blocks, and tracing shows the caller's line.
    description.plan(planning_context("cpu"))
    arrays = [a.codes, a.scales, columns.codes, columns.scales]
    return custom_call(description, *arrays, *([] if bias is None else [bias]))[0]
