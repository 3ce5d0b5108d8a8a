"""The primitive that makes one call of the C ABI.

`jax.ffi.ffi_call` would have to size the workspace before the platform is known, and could not
drop a result that nothing reads.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from .._errors import Error, Status
from ._contexts import lend_default_contexts, planning_context
from ._description import LINEAR_BACKWARD, QUANTIZE, SCALER_UPDATE, ArrayType, Description
from ._loop import loop_over_batch
from ._sharding import aval_beside, vary_alike

call_p = Primitive("fp8rt_call")
call_p.multiple_results = True


def custom_call(call: Description, *arrays: jax.Array) -> list[jax.Array]:
    return list(call_p.bind(*vary_alike(arrays), call=call))


def _result_types(*arguments: Any, call: Description) -> list[Any]:
    if call.target == SCALER_UPDATE:
        return list(arguments)
    written = [each for operand in call.operands if operand for each in operand.results]
    states = arguments[-1:] if call.writes_state else ()
    return [*(aval_beside(arguments[0], each) for each in written), *states]


def _lower(platform: str, context: Any, *arguments: Any, call: Description) -> Any:
    size = call.plan(planning_context(platform)).workspace_bytes
    lend_default_contexts()
    workspace = aval_beside(context.avals_in[0], ArrayType((size,), np.dtype(np.uint8)))
    aliases = {len(arguments) - 1: len(context.avals_out) - 1} if call.writes_state else {}
    rule = jax.ffi.ffi_lowering(call.target, operand_output_aliases=aliases)
    with_workspace = context.replace(avals_out=[*context.avals_out, workspace])
    return rule(with_workspace, *arguments, call=call.words())[:-1]


def _drop_unused(used: Sequence[bool], equation: Any) -> tuple[list[bool], Any]:
    """Under `remat`, for one, the first pass then writes no transposes for the backward pass."""
    call: Description = equation.params["call"]
    reads = [any(used)] * len(equation.invars)
    if not any(used):
        return reads, None
    # The backward call records its gradient's amax only while it has a product to compute.
    if call.target != QUANTIZE and (call.target != LINEAR_BACKWARD or call.writes_state):
        return reads, equation

    operands, kept = list(call.operands), list[bool]()
    for i, operand in enumerate(operands):
        if operand and operand.results:
            is_read = any(used[len(kept) : len(kept) + len(operand.results)])
            kept += [is_read] * len(operand.results)
            operands[i] = operand if is_read else None
    return reads, equation.replace(
        outvars=list(itertools.compress(equation.outvars, [*kept, True])),
        params={"call": call._replace(operands=tuple(operands))},
    )


def _refuse_derivative(*_: Any, call: Description) -> NoReturn:
    raise Error(
        f"{call.target} has no derivative. Only fp8rt.jax.linear has one, and it has no second; "
        "to differentiate around a call, put its inputs through jax.lax.stop_gradient",
        Status.UNSUPPORTED,
    )


call_p.def_impl(functools.partial(xla.apply_primitive, call_p))
call_p.def_abstract_eval(_result_types)
ad.primitive_jvps[call_p] = _refuse_derivative
batching.primitive_batchers[call_p] = functools.partial(loop_over_batch, call_p)
partial_eval.dce_rules[call_p] = _drop_unused
for _platform in ("cpu", "cuda", "rocm"):
    mlir.register_lowering(call_p, functools.partial(_lower, _platform), platform=_platform)
