"""The experts of transformers' MoE models: stacks of weights behind its registry of forwards."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._errors import Error, Status
from .._linear import RECIPES
from .._linear import Linear as Products
from ._fused import activation_of, home_of
from ._grouped import experts, grouped_linear, multiply_groups
from ._layers import GatheredInFp8
from ._operators import PLAIN, autocast_dtype, check_transforms, is_dtensor
from ._state import LayerState

_REGISTRY = "transformers.integrations.moe"


def is_experts(module: nn.Module) -> bool:
    """Whether transformers lets another implementation stand in for this module's `forward`."""
    is_registered = any(home_of(vars(it).get("forward")) == _REGISTRY for it in type(module).mro())
    return is_registered and all(getattr(it, "ndim", 0) == 3 for it in stacks_of(module))


def has_registrys_forward(module: nn.Module) -> bool:
    forward = type(module).forward
    return forward is Fp8Experts.forward or home_of(forward) == _REGISTRY


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it has operators of its own, as a DTensor has."""
    return (
        type(tensor) not in PLAIN and type(tensor).__torch_dispatch__ != Tensor.__torch_dispatch__
    )


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def stacks_of(module: Any) -> list[Any]:
    return [getattr(module, name, None) for name in stack_names(module)]


def as_one_layer(module: Any) -> nn.Linear:
    """What a filter, which expects a linear layer, is shown: all experts' first weights as one."""
    stack, layer = stacks_of(module)[0], nn.Linear(1, 1, bias=False, device="meta")
    values = stack.detach()
    if is_dtensor(stack):  # Reshaping it may gather it.
        values = torch.empty(stack.shape, dtype=stack.dtype, device="meta")
    weight = values.reshape(-1, stack.shape[1 if module.is_transposed else 2])
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight, stack.requires_grad)
    return layer


class Fp8Experts(GatheredInFp8):
    """Its scales are dynamic under every recipe, since an expert's share of the tokens varies."""

    # The class that this one extends, and the `forward` that it had then.
    _original: ClassVar[Any]
    _known_methods: ClassVar[dict[str, Any]]
    # The bound that a checkpoint puts on the inputs of both products.
    _input_limit: float | None = None

    def _adopt(self, template: Products, fuses: bool) -> None:
        # No grouped product takes MXFP8, and these are the finest scales that one does.
        self._scales: str = "block" if template.recipe == "mx" else template.recipe
        self._fast_accum, self._fuses = template.fast_accum, fuses
        LayerState.changes += 1

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        low_rank: Any = (),
    ) -> Any:
        """`low_rank` has adapters, each a stack's name and its factors [G, r, K] and [G, N, r]."""
        if (operands := self._stacks()) is None:
            return super().forward(hidden_states, top_k_index, top_k_weights)
        stacks, scales = operands
        check_transforms(hidden_states, top_k_weights, *stacks)
        biases = [
            getattr(self, f"{it}_bias") if self.has_bias else None for it in stack_names(self)
        ]
        x = hidden_states.to(autocast_dtype(hidden_states) or hidden_states.dtype)
        routed = x, top_k_index, top_k_weights
        if type(stacks[0]) in PLAIN or not is_dtensor(stacks[0]):
            return self._route(low_rank, *routed, *stacks, *biases, *scales).to(hidden_states.dtype)
        from ._dtensor import by_expert

        def own_experts(first: int, x: Tensor, ids: Tensor, *rest: Any) -> Any:
            return self._route(low_rank, x, ids - first, *rest, *scales)

        if low_rank:
            raise Error("an adapter cannot join stacks that are DTensors", Status.UNSUPPORTED)
        y = by_expert(own_experts, routed, (*stacks, *biases), x.shape[-1])
        return y.to(hidden_states.dtype)

    def _route(self, low_rank: Any, *inputs: Any) -> Any:
        if not low_rank and (activation := self._fused_activation()):
            learns = any(it is not None and it.requires_grad for it in inputs)
            options = self._scales, activation, self._fast_accum
            return experts(*inputs, *options, learns and torch.is_grad_enabled())[0]
        return self._step_by_step(low_rank, *inputs)

    def _stacks(self) -> Any:
        """Both stacks as [G, N, K], and their scales if they are FP8; or None to step aside."""
        stacks = stacks_of(self)
        is_wrapped = any(is_wrapper(it) and not is_dtensor(it) for it in stacks)
        is_wrapped = is_wrapped and not torch.compiler.is_exporting()
        if is_wrapped or self._original.forward is not self._known_methods["forward"]:
            return None
        return [it.mT if self.is_transposed else it for it in stacks], (None, None)

    def _fused_activation(self) -> str:
        gate = type(self)._apply_gate
        is_usual = home_of(gate) == _REGISTRY and "_apply_gate" not in self.__dict__
        is_usual = is_usual and not getattr(self, "has_post_expert_norm", False)
        if not (self._fuses and is_usual) or self._scales not in RECIPES or self._input_limit:
            return ""
        return activation_of(self.act_fn)

    def _step_by_step(
        self, low_rank: Any, x: Tensor, ids: Tensor, weights: Tensor, *parameters: Any
    ) -> Tensor:
        """For a gate of the model's own. As in the fused layer, an id out of range adds nothing."""
        up, down, up_bias, down_bias, up_scale, down_scale = parameters
        tokens, top_k = ids.shape
        is_kept = (ids >= 0) & (ids < len(up))
        sorted_ids, pairs = ids.where(is_kept, len(up)).flatten().sort(stable=True)
        every_id = torch.arange(len(up), device=ids.device, dtype=ids.dtype)
        ends = torch.searchsorted(sorted_ids, every_id, right=True, out_int32=True)

        def multiply(name: str, rows: Tensor, stack: Tensor, bias: Any, scale: Any) -> Tensor:
            bounded = rows.clamp(-limit, limit) if (limit := self._input_limit) else rows
            y = multiply_groups(bounded, stack, bias, ends, scale, self._scales, self._fast_accum)
            for _, first, second in (it for it in low_rank if it[0] == name):
                y = y + grouped_linear(grouped_linear(rows, first, ends), second, ends)
            return y

        # Each row is gathered once, so that its gradient needs no sum in an order left to chance.
        rows = x[:, None].expand(-1, top_k, -1).flatten(0, 1).index_select(0, pairs)
        up_name, down_name = stack_names(self)
        hidden = multiply(up_name, rows, up, up_bias, up_scale)
        hidden = self._apply_gate(hidden) if up_name != "up_proj" else self.act_fn(hidden)
        rows = multiply(down_name, hidden, down, down_bias, down_scale)
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, sorted_ids.clamp(max=len(up) - 1))
        rows = torch.empty_like(rows).index_copy(0, pairs, rows).unflatten(0, (tokens, top_k))
        return (rows * weights[..., None]).where(is_kept[..., None], 0).sum(1)

    def extra_repr(self) -> str:
        return f"recipe={self._scales}"
