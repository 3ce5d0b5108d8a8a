"""A layer's recipe and scalers, and the tickets by which operators find them.

The scalers' memory is the library's, and PyTorch never sees it. So `.to(dtype)` cannot round it,
DDP cannot broadcast over it, and a compiler cannot make an operator record into a copy of it.
"""

import functools
import itertools
import math
import secrets
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch.cuda import current_device
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _abi, _dlpack
from .._arguments import refuse
from .._errors import Error
from .._frameworks._torch import place_on
from .._library import Handle, call, lib
from .._linear import DENSE_RECIPES, ROLES
from .._linear import Linear as Products
from .._scaler import Scaler
from . import _formats

Recipe: TypeAlias = Literal["tensor", "row", "block", "mx", "delayed"] | Products
# A mode, and each role's recipe. In the mode "delayed", delayed scalers give the scales. In
# "recording" each tensor's own amax does, and they record it. In "dynamic" they take no part.
Use: TypeAlias = tuple[Literal["delayed", "recording", "dynamic"], tuple[Any, ...]]
# The weight's identity, its version if that says when it changed, and the optimizers' steps.
_Sighting: TypeAlias = tuple[int, int | None, int]

# The training steps that may pass without an update before a delayed scale counts as stale.
PATIENCE = 8

_CPU = torch.device("cpu")
_graph_task = torch._C._current_graph_task_id
# An exported program carries its tickets to other processes, where they must match no layer.
_numbers = itertools.count(secrets.randbits(62))
_by_number: "weakref.WeakValueDictionary[int, LayerState]" = weakref.WeakValueDictionary()
_by_address: "weakref.WeakValueDictionary[int, LayerState]" = weakref.WeakValueDictionary()
# Inductor replays a graph whenever its inputs have the addresses that it recorded, so the address
# of a ticket in a CUDA graph must never be another's.
_captured: dict[int, torch.Tensor] = {}
# The layers that were captured since the last captured step, and those that such a step ages.
_unaged: "weakref.WeakSet[LayerState]" = weakref.WeakSet()
aged: "weakref.WeakSet[LayerState]" = weakref.WeakSet()
_graph_memory: list[object] = []


class _Clock:
    """Counts the steps of all optimizers, and the rounds in which each steps at most once."""

    def __init__(self) -> None:
        self.steps = self.rounds = 0
        self._stepped: set[int] = set()
        # A compiled step would otherwise be compiled again for every count.
        register_optimizer_step_post_hook(torch._disable_dynamo(lambda it, *_: self._tick(it)))

    def _tick(self, optimizer: object) -> None:
        self.steps += 1
        if id(optimizer) in self._stepped:
            self.rounds += 1
            self._stepped.clear()
            for state in filter(None, map(_by_address.get, _captured)):
                if self.rounds == state.updated_at + PATIENCE:
                    state.reset()  # A replay runs no Python, and sees only the device's state.
        self._stepped.add(id(optimizer))
        states = [it for it in _unaged if is_capturing(it.age)]
        if states := [
            it for it in states if it.age.is_cpu or it.age.get_device() == current_device()
        ]:
            _unaged.difference_update(states)
            _age_on_device(states)


_clock = functools.cache(_Clock)


class Recomputation:
    """Counts the forward passes that ran during a backward pass, as checkpointed ones do."""

    count = 0


def is_in_backward() -> bool:
    return bool(_graph_task() >= 0)


def note_forward() -> None:
    if _graph_task() >= 0:
        Recomputation.count += 1


def _age_on_device(states: list["LayerState"]) -> None:
    """The clock's work, as launches that a graph replays: it unseeds the scalers that are stale."""
    rows = [(state.age, *head_of(it)) for state in states for it in state.delayed_scalers]
    _graph_memory.append(rows)
    aged.update(states)
    ages, scales, multipliers, _, frozen = zip(*rows, strict=True)
    torch._foreach_add_([state.age for state in states], 1)
    keeps = ((torch.cat(ages) < PATIENCE) | (torch.cat(frozen) != 0)).float().split(1)
    torch._foreach_mul_(scales + multipliers, keeps + keeps)


def head_of(scaler: Scaler) -> Any:
    """Views of its scale, its multiplier, its pending amax and whether it is frozen."""
    view = Handle(lib.tensor_destroy, lib.scaler_view_state, scaler._handle)
    call(lib.tensor_describe, view, desc := _abi.TensorDesc())
    shape, device = (_abi.STATE_HISTORY,), scaler._context.device
    buffer = _dlpack.Buffer(device, _abi.FLOAT32, shape, (1,), desc.address, True)
    return torch.from_dlpack(_dlpack.export((scaler._handle, view), buffer)).split(1)


def _is_inference() -> bool:
    """Whether gradients are off, other than in a pass that a checkpoint will repeat."""
    # Unlike `no_grad`, an autograd.Function turns off forward mode too. A checkpoint is either
    # such a function, or has hooks for saved tensors.
    if torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled():
        return bool(torch.is_inference_mode_enabled())
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def is_checkpointed() -> bool:
    """Whether PyTorch's non-reentrant checkpoint is recording this call, or repeating it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def template_of(recipe: Recipe) -> Products:
    if isinstance(recipe, Products):
        return recipe
    if not isinstance(recipe, str) or recipe not in (*DENSE_RECIPES, "delayed"):
        names = "'tensor', 'row', 'block', 'mx', 'delayed'"
        raise refuse("recipe", recipe, f"{names} or an fp8rt.Linear")
    if recipe != "delayed":
        return Products(recipe)
    return Products(
        input_scaler=Scaler.delayed("e4m3fn"),
        weight_scaler=Scaler.delayed("e4m3fn"),
        gradient_scaler=Scaler.delayed("e5m2"),
    )


def _with_scalers(template: Products, change: Callable[[Scaler], Scaler]) -> Products:
    changed = {scaler: change(scaler) for scaler in template.scalers}
    roles = zip(ROLES, template._roles, strict=True)
    scalers = {f"{role}_scaler": scaler and changed[scaler] for role, scaler in roles}
    return Products(template.recipe, **scalers, fast_accum=template.fast_accum)


def _copy_on(device: torch.device, scaler: Scaler) -> Scaler:
    copy = Scaler.load(_formats.in_family(scaler, _formats.is_fnuz(device)).save(), device)
    # Its own work, such as a reset, then follows PyTorch's stream even before a first input.
    copy._place = place_on(copy._context.device)
    return copy


def _usable(device: torch.device) -> torch.device:
    """Scalers wait on the CPU while their layer is on a device that cannot run it, such as meta."""
    return device if device.type == "cuda" else _CPU


def is_capturing(tensor: Any) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


class LayerState:
    """Copies of a template's scalers, which follow their layer from device to device.

    Operators take only tensors and plain values, and a number would be compiled into the graph,
    once for each layer. So the number is in a tensor, `ticket`, which is None without scalers.
    """

    # Rises whenever any model may have gained or lost a scaler.
    changes = 0

    def __init__(
        self, template: Products, device: torch.device, fp8_grad_weight: bool = True
    ) -> None:
        self.scales, self.fast_accum = template.recipe, template.fast_accum
        self.products, self.fp8_grad_weight = template, fp8_grad_weight
        self.device: torch.device | None = None
        self.ticket: torch.Tensor | None = None
        # What was loaded since the last pass: "", "weights", "scalers" or "both".
        self.loaded = ""
        self._layer: Callable[[], Any] = lambda: None
        # The round of the last update, and what has been seen of the layer since.
        self.updated_at = math.inf
        self._seen: _Sighting = (0, None, 0)
        self._is_stale = self._has_run = False
        # Training's forward passes since the last update, and the most that a step has had. The
        # first step shows that, before any scale is used, so accumulation never looks like neglect.
        self._passes = self._passes_per_step = 0
        # On the scalers' device, the steps that graphs have replayed since the last update.
        self.age: Any = None
        scalings = {each.scaling for each in template.scalers}
        self._has_delayed, self._has_static = "delayed" in scalings, "static" in scalings
        # Layers of one kind quantize alike. Only their static scales may differ.
        self.kind = repr(template._recipe)
        self.can_share_input = getattr(template.input_scaler, "scaling", "") != "static"
        self._input_amax: torch.Tensor | None = None
        self._number = next(_numbers)
        _by_number[self._number] = self
        LayerState.changes += 1
        self.move(device)

    @property
    def scalers(self) -> dict[str, Scaler]:
        return {role: it for role, it in zip(ROLES, self.products._roles, strict=True) if it}

    @property
    def delayed_scalers(self) -> list[Scaler]:
        return [scaler for scaler in self.products.scalers if scaler.scaling == "delayed"]

    def move(self, device: torch.device) -> None:
        if not self.products.scalers:
            return
        self._move_scalers(device := _usable(device))
        if self.ticket is not None and self.ticket.device == device:
            return
        with torch.inference_mode(False):
            ticket = torch.full((1,), self._number, dtype=torch.int64, device=device)
        if self.ticket is not None:
            del _by_address[self.ticket.data_ptr()]
        self.ticket = ticket
        _by_address[ticket.data_ptr()] = self

    def _move_scalers(self, device: torch.device) -> None:
        if device != self.device and (device := _usable(device)) != self.device:
            self.products = _with_scalers(self.products, functools.partial(_copy_on, device))
            self.device, self._input_amax = device, None
            with torch.inference_mode(False):
                self.age = torch.zeros(1, dtype=torch.float32, device=device)
            LayerState.changes += 1

    def begin_pass(self, device: torch.device, training: bool, is_forward: bool) -> tuple[Any, Use]:
        """The scalers by role, or none if the pass needs no state and can run in any context."""
        self._move_scalers(device)  # FSDP moves weights without telling their module.
        self.loaded = ""
        roles, recipes = self.products._roles, self.products._recipe.scalers
        if not (training and self._has_delayed):
            return roles if self._has_static else (), ("dynamic", recipes)
        is_new = is_forward and not is_in_backward()  # Not a recomputation.
        is_inference = is_new and _is_inference()
        if is_forward:
            self._passes += is_new and not is_inference
            self._is_stale = self._is_stale_at(now := self._look())
            self._seen, self._has_run = now, True
        return roles, ("recording" if self._is_stale or is_inference else "delayed", recipes)

    def input_amax(self) -> torch.Tensor | None:
        """A view of a delayed input scaler's pending amax."""
        scaler = self.products.input_scaler
        if self._input_amax is None and scaler and scaler.scaling == "delayed":
            self._input_amax = head_of(scaler)[_abi.STATE_PENDING]
        return self._input_amax

    def _is_stale_at(self, now: _Sighting) -> bool:
        weight, version, steps = self._seen
        is_late = _clock().rounds >= self.updated_at + PATIENCE
        is_late |= self._passes > PATIENCE * self._passes_per_step > 0
        # Not an optimizer's doing: an average, a merged adapter, or a step by hand.
        is_rewritten = weight != now[0] or (version != now[1] and steps == now[2])
        return self._is_stale or is_late or is_rewritten

    def _look(self) -> _Sighting:
        layer = self._layer()
        weight = None if layer is None or is_sharded(layer) else layer._parameters.get("weight")
        version = None if weight is None or weight.is_inference() else weight._version
        return id(weight), version, _clock().steps

    def watch(self, layer: torch.nn.Module) -> None:
        """Starts from the layer's weight as it is now. A shallow copy does not replace it."""
        if self._layer() is None:
            self._layer, is_stale = weakref.ref(layer), self._is_stale
            self.trust()
            self._is_stale = is_stale

    def trust(self) -> None:
        """Takes the scalers to suit the layer's weight as it is now."""
        if self._has_delayed:
            self._seen, self.updated_at = self._look(), _clock().rounds
            self._is_stale, self._has_run, self._passes = False, False, 0

    def note_move(self) -> None:
        """A cast or a move may give the weight a new version, but no new values."""
        if self._has_delayed:
            self._seen = self._look()

    def note_update(self, is_replayed: bool) -> None:
        assert self.ticket is not None
        if self._has_run or self.ticket.data_ptr() in _captured:
            self._passes_per_step = max(self._passes_per_step, self._passes, 1)
            self.trust()
        if is_replayed:
            self.updated_at = math.inf

    def reset(self) -> None:
        for scaler in self.delayed_scalers:
            scaler.reset()
        self.trust()

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the CPU, and with a tensor for a device, so that `map_location` applies. The
        # ticket itself would be moved by multiprocessing, and lose its address.
        template = _with_scalers(self.products, lambda scaler: Scaler.load(scaler.save()))
        home = None if self.ticket is None else self.ticket.new_zeros(1)
        is_stale = self._has_delayed and self._is_stale_at(self._look())
        known = {"_is_stale": is_stale, "_passes_per_step": self._passes_per_step}
        known["fp8_grad_weight"] = self.fp8_grad_weight
        return _unpickle, (template, home, type(self)), known

    def __str__(self) -> str:
        scalings = [f"{role}={scaler.scaling}" for role, scaler in self.scalers.items()]
        flags = ["fast_accum"] * self.fast_accum + ["fp8_grad_weight=False"] * (
            not self.fp8_grad_weight
        )
        return ", ".join([f"recipe={self.scales}", *scalings, *flags])


def is_sharded(layer: torch.nn.Module) -> bool:
    return "_is_fsdp_managed_module" in layer.__dict__


def _unpickle(template: Products, home: torch.Tensor | None, kind: type[LayerState]) -> LayerState:
    return kind(template, _CPU if home is None else home.device)


def state_of(ticket: torch.Tensor) -> LayerState:
    # Reading a ticket waits for its device, so only a copy of one is read.
    state = _by_address.get(ticket.data_ptr()) or _by_number.get(int(ticket.item()))
    if state is None:
        raise Error(
            "this layer's scalers are gone: it was deleted or converted again since it was run or "
            "exported, or it is in another process"
        )
    if is_capturing(ticket):
        _captured[ticket.data_ptr()] = ticket
        if state._has_delayed:
            _unaged.add(state)
    return state
