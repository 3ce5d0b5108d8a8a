"""Decides what FSDP2 gathers in FP8, and reduces the amaxes for that.

FSDP's public hook needs a tensor subclass in every shard, which optimizers and checkpoints would
meet, and it does not say when a pass begins. So importing this module, which happens when
`fully_shard` first takes an FP8 layer, wraps two of FSDP's methods. They leave other layers alone.
If FSDP lacks any of the private names that are used here, the import fails and wraps nothing.

Amaxes are measured anew in every forward pass, since no rank can know that another's shard is
unchanged. What is sent depends only on what all ranks share, so all take the same collectives.
"""

import collections
import functools
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPCommContext, FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from .. import _abi
from .._context import Context
from .._dtypes import FORMATS
from .._quantize import Recipe
from ._adapters import is_of_peft
from ._all_gather import Scaling, ShardedWeight
from ._experts import Fp8Experts, stack_names
from ._fp8_module import Fp8Module
from ._layers import Linear, TransposedLayer, own_forward
from ._operators import PLAIN
from ._quantize import is_transposed, out_of_reach
from ._state import LayerState, Recomputation, head_of, is_in_backward

# One rank moves no bytes.
FEWEST_RANKS = 2
# Narrower rows or columns would save less than their scales take.
_NARROWEST = 8
_BLOCKS = {
    "tensor": (_abi.BLOCK_TENSOR, _abi.BLOCK_TENSOR),
    "block": (_abi.BLOCK_128X128, _abi.BLOCK_128X128),
    "row": (_abi.BLOCK_ROW, _abi.BLOCK_COLUMN),
}
# What a rank knows of whether backward repeats forward passes. A maximum joins these.
_NEVER_REPEATS, _UNKNOWN, _REPEATS = range(3)
# What this module and `_all_gather` read, write or override, by the class whose code names it.
_INTERNALS = {
    FSDPState: "_root_pre_forward _state_ctx _modules all_states iter_forward_root",
    FSDPParamGroup: "lazy_init fsdp_params mesh_info device device_handle comm_ctx is_unsharded "
    "shard_process_group wait_for_unshard _to_sharded "
    "_reshard_after_forward reshard_after_backward _use_post_forward_mesh _all_gather_result",
    FSDPCommContext: "all_gather_copy_in_stream",
    FSDPParam: "_module_info module param_name shared_modules mesh_info shard_mesh_size "
    "shard_mesh_rank fsdp_placement offload_to_cpu orig_dtype param_dtype _orig_size "
    "padded_sharded_param_size sharded_param _sharded_param_data _sharded_local_tensor "
    "all_gather_inputs all_gather_outputs init_all_gather_outputs _init_extensions "
    "_unsharded_inner_tensors fsdp_pre_all_gather fsdp_post_all_gather",
}


def _check_internals(kind: type, *wanted: str) -> None:
    names = {*dir(kind)}
    for member in (it for base in kind.__mro__ for it in vars(base).values()):
        if code := getattr(inspect.unwrap(getattr(member, "fget", member)), "__code__", None):
            names.update(code.co_names, code.co_consts)
    for name in (it for it in wanted if it not in names):
        raise ImportError(f"{kind.__name__} has no {name}")


class _TrainedParameter(FSDPParam):
    weight: ShardedWeight

    @property
    def _sharded_local_tensor(self) -> Any:
        return self.weight


class _FrozenParameter(FSDPParam):
    """Codes travel as bytes, since gloo has no FP8."""

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        codes: list[Tensor] = super().all_gather_inputs
        is_sent = getattr(self.mesh_info, "shard_mesh_size", 1) > 1
        return [it.view(torch.uint8) for it in codes] if is_sent else codes

    def init_all_gather_outputs(self, sizes: Any, _dtypes: Any, *rest: Any, **named: Any) -> None:
        super().init_all_gather_outputs(sizes, [self.orig_dtype], *rest, **named)


def _only_multiplies(layer: Any) -> bool:
    """A `forward` of the user's own may compute with the weight before it is quantized."""
    is_ours = isinstance(layer, (Linear, TransposedLayer))
    return is_ours and own_forward(layer) in (Linear.forward, TransposedLayer.forward)


def _scaling_of(parameter: Any, group: Any) -> Scaling | None:
    """None if its layer needs real values, or they are no dearer to gather."""
    place, shape = parameter._module_info, parameter.padded_sharded_param_size
    layer = place.module
    is_moved = getattr(group.mesh_info, "shard_mesh_size", 0) >= FEWEST_RANKS
    # An offloaded shard would cross to the device once more for its amax.
    if not is_moved or parameter.offload_to_cpu or group._use_post_forward_mesh:
        return None
    is_split_by_rows = parameter.fsdp_placement.dim == 0 and shape.numel()
    if place.shared_modules or isinstance(layer, Fp8Module) or not is_split_by_rows:
        return None
    if type(parameter._sharded_param_data) not in PLAIN:  # A fake tensor, or another extension.
        return None
    if isinstance(layer, Fp8Experts) and place.param_name in stack_names(layer):
        scales, scaler, fits = layer._scales, None, True
    elif place.param_name == "weight" and _only_multiplies(layer):
        scales, (for_input, scaler, for_gradient) = layer._fp8.scales, layer._fp8.products._roles
        # A kept weight is quantized both ways at once.
        fits = scales != "row" or (shape[0] >= _NARROWEST and not layer._keep_weight)
        if scaler and scaler.scaling == "delayed":
            fits = not (scaler.frozen or scaler is for_input or scaler is for_gradient)
    else:
        return None
    fits = fits and scales in _BLOCKS and min(parameter._orig_size[-2:]) >= _NARROWEST
    if not (fits and layer._fp8_all_gather):
        return None
    forward, backward = _BLOCKS[scales][:: -1 if is_transposed(layer) else 1]
    if scaler is None:
        format = FORMATS[Context.current(group.device).native_formats.e4m3]
        return Scaling(Recipe(_abi.SCALING_DYNAMIC, format), forward, backward)
    layer._fp8.move(group.device)
    scaler = layer._fp8.products.weight_scaler
    recipe = Recipe(_abi.SCALING_DYNAMIC, *scaler._recipe[1:4])
    return Scaling(recipe, forward, backward, scaler if scaler.scaling == "static" else None)


class _Plan:
    """For the weights of one model that are sharded over one process group."""

    def __init__(self, context: Any, process_group: Any) -> None:
        self.weights: list[ShardedWeight] = []
        self._context, self._process_group = context, process_group
        self._recomputations, self._has_run_backward = Recomputation.count, False
        # What all ranks know, on its way to the host, and the event that ends its copy.
        self._repeats: Any = _UNKNOWN
        self._arrival: Any = None

    def is_in_pass(self) -> bool:
        return is_in_backward() or self._context.iter_forward_root is not None

    def block_for(self, weight: ShardedWeight) -> int | None:
        """What to send now. Outside a pass, as for `unshard()`, it is the real values."""
        scaling, is_backward = weight.scaling, is_in_backward()
        self._has_run_backward |= is_backward
        if scaling is None or not self.is_in_pass():
            return None
        block = scaling.backward if is_backward else scaling.forward
        if block not in weight.amaxes:
            return None
        # Codes with column scales serve only grad_x, so no forward pass may read them.
        is_reused = not weight.group.reshard_after_backward
        if block != scaling.forward and (is_reused or self._agreed() != _NEVER_REPEATS):
            return None
        return block

    def begin_forward(self) -> None:
        """Reduces every amax that this pass and its backward need, in one all-reduce."""
        may_turn, learns = (
            not _is_capturing() and self._agreed() != _REPEATS,
            torch.is_grad_enabled(),
        )
        wanted, turns = [], False
        for weight in self.weights:
            assert weight.scaling
            if weight.sent not in (None, weight.scaling.forward):
                _drop_gathered(weight.group)  # Backward prefetched it in vain.
        # FSDP takes no collective in such a pass, so one rank may be running it alone.
        is_gathered = all(_is_gathered(it.group) for it in self.weights)
        for weight in self.weights:
            assert weight.scaling
            weight.amaxes = {} if is_gathered else dict.fromkeys(_blocks_needed(weight, may_turn))
            turns |= len(weight.amaxes) > 1
            wanted += [
                (weight, it, size) for it in weight.amaxes if (size := weight.amax_shape(it))
            ]
        if not (wanted or turns):
            return
        group, sizes = self.weights[0].group, [math.prod(shape) for _, _, shape in wanted]
        amaxes, start = torch.zeros(sum(sizes) + 1, dtype=torch.float32, device=group.device), 0
        measured = torch.empty_like(amaxes)
        for dtype, run in itertools.groupby(wanted, lambda it: it[0].dtype):
            first = start
            for weight, block, shape in run:
                place = slice(start, start + math.prod(shape))
                own = amaxes[place].view(shape)
                weight.amaxes[block] = own, measured[place].view(shape)
                # Without gradients, backward's stay empty. They keep their place, since ranks
                # may differ in that.
                if learns or (weight.scaling and block == weight.scaling.forward):
                    weight.measure(block, own)
                start += own.numel()
            # Mixed precision rounds the shards before they are quantized.
            amaxes[first:start] = amaxes[first:start].to(dtype)
        known = _NEVER_REPEATS if learns and self._has_run_backward else _UNKNOWN
        amaxes[-1].fill_(_REPEATS if Recomputation.count != self._recomputations else known)
        measured.copy_(amaxes)
        dist.all_reduce(amaxes, dist.ReduceOp.MAX, self._process_group)
        stream = group.device_handle.current_stream()
        group.comm_ctx.all_gather_copy_in_stream.wait_stream(stream)
        if turns:
            self._repeats = amaxes[-1].to("cpu", non_blocking=True)
            self._arrival = stream.record_event()

    def _agreed(self) -> int:
        if isinstance(self._repeats, Tensor):
            if self._arrival is not None:
                self._arrival.synchronize()
            self._repeats = int(self._repeats)
        return int(self._repeats)


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _is_gathered(group: Any) -> bool:
    """Whether or not this rank has waited for it yet."""
    return bool(group.is_unsharded or group._all_gather_result is not None)


def _blocks_needed(weight: Any, may_turn: bool) -> list[int]:
    _, forward, backward, _ = weight.scaling
    is_gathered_twice = weight.group._reshard_after_forward
    if forward == backward:
        return [forward] if is_gathered_twice or not _is_gathered(weight.group) else []
    return [forward, backward][: 1 + may_turn] if is_gathered_twice else []


def _drop_gathered(group: Any) -> None:
    group.wait_for_unshard()
    group._to_sharded()


class _Model:
    """All that one root of FSDP holds."""

    def __init__(self, root: Any) -> None:
        self._context = root._state_ctx
        self._plans: dict[Any, _Plan] = {}
        self._changes = -1
        # By FSDP's parameter, how its layer was converted and what followed from that.
        self._scalings: dict[Any, tuple[Any, Scaling | None]] = {}
        # Of each delayed weight scaler, as `head_of` gives them.
        self._heads: list[Any] = []
        self._hook: Any = None

    @torch._disable_dynamo
    def _begin_again(self, *_: object) -> None:
        """After an exception FSDP takes its pass to be still running, and begins no new one."""
        if self._context.iter_forward_root is not None and not is_in_backward():
            self.begin_forward()

    def begin_forward(self) -> None:
        if self._changes != LayerState.changes:
            self._find_weights()
        for plan in self._plans.values():
            plan.begin_forward()
        if self._heads:
            # Unseeded, a scaler takes the weight's own amax as the gather did, and still records.
            scales, multipliers, _, frozen = zip(*self._heads, strict=True)
            keeps = (torch.cat(frozen) != 0).float().split(1)
            torch._foreach_mul_(scales + multipliers, keeps + keeps)

    def _groups(self) -> Iterator[Any]:
        for state in self._context.all_states:
            groups = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)

    @functools.cached_property
    def _read_by_others(self) -> set[Any]:
        modules = dict.fromkeys(self._context.all_states[0]._modules[0].modules(), "")
        # PEFT adds its adapter of a stack to the weights, before they are quantized.
        adapted = {it.get_base_layer() for it in modules if is_of_peft(it, "ParamWrapper")}
        return adapted | {layer for layer, _ in out_of_reach(modules)}

    def _scaling(self, parameter: Any, group: Any) -> Scaling | None:
        """Only its layer's conversion changes it, since one rank alone may convert other models."""
        layer = parameter._module_info.module
        conversion = [vars(layer).get(it) for it in ("_fp8", "_scales", "_fp8_all_gather")]
        if self._scalings.get(parameter, [None])[0] != conversion:
            scaling = _scaling_of(parameter, group)
            scaling = None if scaling is None or layer in self._read_by_others else scaling
            self._scalings[parameter] = conversion, scaling
        return self._scalings[parameter][1]

    def _find_weights(self) -> None:
        found, self._heads = collections.defaultdict(list), []
        for group in self._groups():
            for parameter in group.fsdp_params:
                layer, scaling = parameter._module_info.module, self._scaling(parameter, group)
                if isinstance(parameter, _TrainedParameter):
                    if parameter.weight.scaling != scaling and parameter.weight.sent is not None:
                        _drop_gathered(group)
                    parameter.weight.scaling = scaling
                if scaling is None:
                    continue
                process_group = group.mesh_info.shard_process_group
                plan = self._plans.setdefault(process_group, _Plan(self._context, process_group))
                if not isinstance(parameter, _TrainedParameter):
                    _extend(parameter, ShardedWeight(parameter, group, plan))
                parameter.weight.scaling = scaling
                found[plan].append(parameter.weight)
                scaler = getattr(layer, "scalers", {}).get("weight")
                self._heads += [head_of(scaler)] if scaler and scaler.scaling == "delayed" else []
        for plan in self._plans.values():
            plan.weights = found[plan]
        if self._plans and self._hook is None:
            root = self._context.all_states[0]._modules[0]
            self._hook = root.register_forward_pre_hook(self._begin_again, prepend=True)
        self._changes = LayerState.changes


def _extend(parameter: Any, weight: ShardedWeight) -> None:
    parameter.__class__, parameter.weight = _TrainedParameter, weight
    parameter._init_extensions()
    parameter._unsharded_inner_tensors = [weight.values]


def _holds_codes(place: Any) -> bool:
    return isinstance(place.module, Fp8Module) and place.param_name in place.module._code_names


for _kind, _names in _INTERNALS.items():
    _check_internals(_kind, *_names.split())
_root_pre_forward, _lazy_init = FSDPState._root_pre_forward, FSDPParamGroup.lazy_init


@functools.wraps(_root_pre_forward)
def _before_forward(state: Any, *given: Any, **named: Any) -> Any:
    is_outermost = state._state_ctx.iter_forward_root is None
    inputs, context = _root_pre_forward(state, *given, **named), state._state_ctx
    if is_outermost and not is_in_backward() and not torch.compiler.is_compiling():
        if not hasattr(context, "fp8rt_model"):
            context.fp8rt_model = _Model(state)
        context.fp8rt_model.begin_forward()
    return inputs


@functools.wraps(_lazy_init)
def _before_use(group: Any, *given: Any, **named: Any) -> None:
    """FSDP calls it before a group's first pass, and in each `unshard()`."""
    frozen = [it for it in group.fsdp_params if _holds_codes(it._module_info)]
    for parameter in frozen:
        parameter.sharded_param.requires_grad_(False)
    _lazy_init(group, *given, **named)
    for parameter in frozen:
        # Mixed precision would widen them.
        parameter.__class__, parameter.param_dtype = _FrozenParameter, None
    for weight in (it.weight for it in group.fsdp_params if isinstance(it, _TrainedParameter)):
        if weight.sent is not None and not weight.plan.is_in_pass():
            _drop_gathered(group)  # The caller is to see real values.


FSDPState._root_pre_forward, FSDPParamGroup.lazy_init = _before_forward, _before_use
