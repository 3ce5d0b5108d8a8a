"""The primitive that makes one call of the C ABI.

`jax.ffi.ffi_call` would have to size the workspace before the platform is known, and could not
drop a result that nothing reads.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from .. import _abi
from .._context import Context, _defaults
from .._errors import Error, Status
from .._library import call as call_library
from .._plan import Plan
from .._quantize import Recipe
from ._handlers import TARGETS, library
from ._operands import ArrayType, Operand
from ._sharding import aval_beside, loop_over_batch, vary_alike

QUANTIZE, MATMUL, LINEAR_BACKWARD, SCALER_UPDATE = TARGETS
_VERSION = 2
# A GPU's need of workspace follows from shapes and layouts, so one model answers for all.
_TYPICAL_GPUS = {"cuda": "sm_90", "rocm": "gfx942"}
# Queued work and command buffers may use a context's kernels at any later time.
_lent: set[Context] = set()

call_p = Primitive("fp8rt_call")
call_p.multiple_results = True


class Call(NamedTuple):
    """A call without addresses. Its arrays come in the operands' order, then any scaler state."""

    target: str
    operands: tuple[Operand | None, ...]
    scaler: Recipe | None = None
    # Fields of the C ABI's options, by name.
    options: tuple[tuple[str, int], ...] = ()

    @property
    def writes_state(self) -> bool:
        """If so, the last argument becomes the last result."""
        return self.scaler is not None and self.scaler.scaling == _abi.SCALING_DELAYED

    def describe(self) -> str:
        """The custom call's one attribute, which bindings/xla/call.cpp reads."""
        # A static scale is in the state.
        scaler = self.scaler and _clause("scaler", self.scaler._replace(scale=0)._asdict())
        operands = [
            each and _clause("write" if each.results else "read", each.layout._asdict())
            for each in self.operands
        ]
        head = _clause(self.target, {"version": _VERSION, **dict(self.options)})
        return "; ".join(each or "none" for each in (head, scaler, *operands))

    def plan(self, context: Context) -> Plan:
        plan, description = Plan(context), self.describe().encode()
        call_library(library().fp8rt_xla_plan, context._handle, plan._handle(), description)
        return plan

    def __str__(self) -> str:
        return self.target


def _clause(word: str, fields: Mapping[str, int]) -> str:
    return word + "".join(f" {name}={value:d}" for name, value in fields.items() if value)


def default_context() -> Context:
    """That of JAX's default device. A trace has no device, so it takes this one's formats."""
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if device.platform not in ("gpu", "cuda", "rocm"):
        return Context.current("cpu")
    vendor = "hip" if "rocm" in device.client.platform_version.lower() else "cuda"
    return Context.current(f"{vendor}:{device.local_hardware_id}")


@functools.cache
def _offline_context(platform: str) -> Context:
    """It sizes a workspace on a machine that may lack the platform."""
    return Context(offline=_TYPICAL_GPUS[platform])


def custom_call(call: Call, *arrays: jax.Array) -> list[jax.Array]:
    return list(call_p.bind(*vary_alike(arrays), call=call))


def _result_types(*arguments: Any, call: Call) -> list[Any]:
    if call.target == SCALER_UPDATE:
        return list(arguments)
    written = [each for operand in call.operands if operand for each in operand.results]
    states = arguments[-1:] if call.writes_state else ()
    return [*(aval_beside(arguments[0], each) for each in written), *states]


def _lower(platform: str, context: Any, *arguments: Any, call: Call) -> Any:
    planner = Context.current("cpu") if platform == "cpu" else _offline_context(platform)
    size = call.plan(planner).workspace_bytes
    # Those of `with` blocks are not lent: XLA runs a function after its caller has moved on.
    for default in list(_defaults.values()):
        _lent.add(default)
        call_library(library().fp8rt_xla_lend_context, default._handle)
    workspace = aval_beside(context.avals_in[0], ArrayType((size,), np.dtype(np.uint8)))
    aliases = {len(arguments) - 1: len(context.avals_out) - 1} if call.writes_state else {}
    rule = jax.ffi.ffi_lowering(call.target, operand_output_aliases=aliases)
    with_workspace = context.replace(avals_out=[*context.avals_out, workspace])
    return rule(with_workspace, *arguments, call=call.describe())[:-1]


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Under `remat`, for one, the first pass then writes no transposes for the backward pass."""
    equation = rest[-1]  # JAX 0.12 passes the live inputs before it.
    call: Call = equation.params["call"]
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


def _refuse_derivative(*_: Any, call: Call) -> NoReturn:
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
