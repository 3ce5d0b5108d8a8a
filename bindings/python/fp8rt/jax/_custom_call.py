"""The primitive that makes one call of the C ABI.

`jax.ffi.ffi_call` would have to size the workspace before the platform is known, and could not
drop a result that nothing reads.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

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

QUANTIZE, MATMUL, LINEAR_BACKWARD, SCALER_UPDATE = TARGETS[:4]
NORM_FORWARD, NORM_BACKWARD, ACTIVATION_FORWARD, ACTIVATION_BACKWARD = TARGETS[4:]
# Fields of the C ABI's options, by name.
Options: TypeAlias = tuple[tuple[str, float], ...]
_VERSION = 2
# A GPU's need of workspace follows from shapes and layouts, so one model answers for its family.
_TYPICAL_GPUS = {"cuda": ("sm_90", "sm_120"), "rocm": ("gfx942",)}
# Queued work and command buffers may use a context's kernels at any later time.
_lent: set[Context] = set()

call_p = Primitive("fp8rt_call")
call_p.multiple_results = True


class Call(NamedTuple):
    """A call without addresses. Its arrays come in the operands' order, then scalers' states."""

    target: str
    operands: tuple[Operand | None, ...]
    scaler: Recipe | None = None
    options: Options = ()
    # For the result that an activation's backward call gives again.
    y_scaler: Recipe | None = None

    @property
    def stateful(self) -> list[Recipe]:
        """The scalers whose states are the last arguments."""
        scalers = filter(None, (self.scaler, self.y_scaler))
        return [each for each in scalers if each.scaling != _abi.SCALING_DYNAMIC]

    @property
    def written_states(self) -> list[int]:
        """The arguments, counted from the end, that become the last results."""
        states = enumerate(self.stateful, -len(self.stateful))
        return [index for index, each in states if each.scaling == _abi.SCALING_DELAYED]

    @property
    def writes_state(self) -> bool:
        """Whether `scaler` records an amax."""
        return self.scaler is not None and self.scaler.scaling == _abi.SCALING_DELAYED

    def describe(self) -> str:
        """The custom call's one attribute, which bindings/xla/call.cpp reads."""
        # A static scale is in the state.
        scalers = [
            each and _clause("scaler", each._replace(scale=0)._asdict())
            for each in (self.scaler, self.y_scaler)[: 1 + (self.target == ACTIVATION_BACKWARD)]
        ]
        operands = [
            each and _clause("write" if each.results else "read", each.fields)
            for each in self.operands
        ]
        head = _clause(self.target, {"version": _VERSION, **dict(self.options)})
        return "; ".join(each or "none" for each in (head, *scalers, *operands))

    def plan(self, context: Context) -> Plan:
        plan, description = Plan(context), self.describe().encode()
        call_library(library().fp8rt_xla_plan, context._handle, plan._handle(), description)
        return plan

    def __str__(self) -> str:
        return self.target


def _clause(word: str, fields: Mapping[str, float]) -> str:
    # Nine digits hold a float32.
    spelled = {name: f"{it:.9g}" if type(it) is float else f"{it:d}" for name, it in fields.items()}
    return word + "".join(f" {name}={spelled[name]}" for name, value in fields.items() if value)


def default_device() -> Any:
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device


def default_context() -> Context:
    """That of JAX's default device. A trace has no device, so it takes this one's formats."""
    device = default_device()
    if device.platform not in ("gpu", "cuda", "rocm"):
        return Context.current("cpu")
    vendor = "hip" if "rocm" in device.client.platform_version.lower() else "cuda"
    return Context.current(f"{vendor}:{device.local_hardware_id}")


@functools.cache
def _offline_contexts(platform: str) -> list[Context]:
    """They size a workspace on a machine that may lack the platform."""
    return [Context(offline=architecture) for architecture in _TYPICAL_GPUS[platform]]


def workspace_for(platform: str, call: Call) -> int:
    planners = [Context.current("cpu")] if platform == "cpu" else _offline_contexts(platform)
    return max(call.plan(planner).workspace_bytes for planner in planners)


def custom_call(call: Call, *arrays: jax.Array) -> list[jax.Array]:
    return list(call_p.bind(*vary_alike(arrays), call=call))


def _result_types(*arguments: Any, call: Call) -> list[Any]:
    if call.target == SCALER_UPDATE:
        return list(arguments)
    written = [each for operand in call.operands if operand for each in operand.results]
    states = [arguments[index] for index in call.written_states]
    return [*(aval_beside(arguments[0], each) for each in written), *states]


def lend_contexts() -> None:
    """Those of `with` blocks are not lent: XLA runs a function after its caller has moved on."""
    for default in list(_defaults.values()):
        _lent.add(default)
        call_library(library().fp8rt_xla_lend_context, default._handle)


def _lower(platform: str, context: Any, *arguments: Any, call: Call) -> Any:
    size = workspace_for(platform, call)
    lend_contexts()
    workspace = aval_beside(context.avals_in[0], ArrayType((size,), np.dtype(np.uint8)))
    states = enumerate(call.written_states, len(context.avals_out) - len(call.written_states))
    aliases = {len(arguments) + argument: result for result, argument in states}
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


def refuse_derivative(name: str) -> NoReturn:
    raise Error(
        f"{name} has no derivative. Only a layer such as fp8rt.jax.linear has one, and it "
        "has no second; to differentiate around a call, put its inputs through "
        "jax.lax.stop_gradient",
        Status.UNSUPPORTED,
    )


call_p.def_impl(functools.partial(xla.apply_primitive, call_p))
call_p.def_abstract_eval(_result_types)
ad.primitive_jvps[call_p] = lambda *_, call: refuse_derivative(call.target)
batching.primitive_batchers[call_p] = functools.partial(loop_over_batch, call_p)
partial_eval.dce_rules[call_p] = _drop_unused
for _platform in ("cpu", "cuda", "rocm"):
    mlir.register_lowering(call_p, functools.partial(_lower, _platform), platform=_platform)
