"""A layer's recipe and scalers, and the tickets by which operators find them.

The scalers' memory is the library's, and PyTorch never sees it. So `.to(dtype)` cannot round it,
DDP cannot broadcast over it, and a compiler cannot make an operator record into a copy of it.
"""

import functools
import itertools
import secrets
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch

from .._arguments import refuse
from .._errors import Error, Status
from .._frameworks._torch import place_on
from .._linear import Linear as Products
from .._scaler import Scaler
from . import _formats

Recipe: TypeAlias = Literal["tensor", "row", "block", "delayed"] | Products

_ROLES = ("input", "weight", "gradient")
_CPU = torch.device("cpu")
# An exported program carries its tickets to other processes, where they must match no layer.
_numbers = itertools.count(secrets.randbits(62))
_by_number: "weakref.WeakValueDictionary[int, LayerState]" = weakref.WeakValueDictionary()
_by_address: "weakref.WeakValueDictionary[int, LayerState]" = weakref.WeakValueDictionary()
_captured: dict[int, torch.Tensor] = {}


def template_of(recipe: Recipe) -> Products:
    if isinstance(recipe, Products):
        return recipe
    if not isinstance(recipe, str) or recipe not in ("tensor", "row", "block", "delayed"):
        raise refuse("recipe", recipe, "'tensor', 'row', 'block', 'delayed' or an fp8rt.Linear")
    if recipe != "delayed":
        return _without_scalers(recipe, False)
    return Products(
        input_scaler=Scaler.delayed("e4m3fn"),
        weight_scaler=Scaler.delayed("e4m3fn"),
        gradient_scaler=Scaler.delayed("e5m2"),
    )


@functools.cache
def _without_scalers(scales: Any, fast_accum: bool) -> Products:
    return Products(scales, fast_accum=fast_accum)


def _with_scalers(template: Products, change: Callable[[Scaler], Scaler]) -> Products:
    changed = {scaler: change(scaler) for scaler in template.scalers}
    input, weight, gradient = (each and changed[each] for each in template._scalers.roles)
    scales: Any = template.recipe
    return Products(
        scales,
        input_scaler=input,
        weight_scaler=weight,
        gradient_scaler=gradient,
        fast_accum=template.fast_accum,
    )


def _copy_on(device: torch.device, scaler: Scaler) -> Scaler:
    copy = Scaler.load(_formats.in_family(scaler, _formats.is_fnuz(device)).save(), device)
    # Its own work, such as a reset, then follows PyTorch's stream even before a first input.
    copy._place = place_on(copy._context.device)
    return copy


def _usable(device: torch.device) -> torch.device:
    """Scalers wait on the CPU while their layer is on a device that cannot run it, such as meta."""
    return device if device.type == "cuda" else _CPU


class LayerState:
    """Copies of a template's scalers, which follow their layer from device to device.

    Operators take only tensors and plain values, and a number would be compiled into the graph,
    once for each layer. So the number is in a tensor, `ticket`, which is None without scalers.
    """

    def __init__(self, template: Products, device: torch.device) -> None:
        self.scales, self.fast_accum = template.recipe, template.fast_accum
        self.products = template
        self.device: torch.device | None = None
        self.ticket: torch.Tensor | None = None
        self._frozen: bool | None = None
        self._number = next(_numbers)
        _by_number[self._number] = self
        self.move(device)

    @property
    def scalers(self) -> dict[str, Scaler]:
        roles = zip(_ROLES, self.products._scalers.roles, strict=True)
        return {role: scaler for role, scaler in roles if scaler is not None}

    def move(self, device: torch.device) -> None:
        if not self.products.scalers:
            return
        device = _usable(device)
        self.on(device)
        if self.ticket is not None and self.ticket.device == device:
            return
        with torch.inference_mode(False):
            ticket = torch.full((1,), self._number, dtype=torch.int64, device=device)
        if self.ticket is not None:
            del _by_address[self.ticket.data_ptr()]
        self.ticket = ticket
        _by_address[ticket.data_ptr()] = self

    def on(self, device: torch.device) -> Products:
        """Moves the scalers if need be, since FSDP moves weights without telling their module."""
        if device != self.device and (device := _usable(device)) != self.device:
            self.products = _with_scalers(self.products, functools.partial(_copy_on, device))
            self.device = device
        return self.products

    def freeze(self, frozen: bool) -> None:
        if frozen != self._frozen:
            for scaler in self.products.scalers:
                if scaler.scaling == "delayed":
                    scaler.frozen = frozen
            self._frozen = frozen

    def reset(self) -> None:
        for scaler in self.products.scalers:
            if scaler.scaling == "delayed":
                scaler.reset()

    def check_replicable(self) -> None:
        if self.ticket is not None:
            raise Error(
                "nn.DataParallel would share this layer's scalers between devices; use "
                "DistributedDataParallel, or a recipe without scalers",
                Status.UNSUPPORTED,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the CPU, and with the ticket for a device, so that `map_location` applies.
        template = _with_scalers(self.products, lambda scaler: Scaler.load(scaler.save()))
        return _unpickle, (template, self.ticket)

    def __str__(self) -> str:
        scalings = [f"{role}={scaler.scaling}" for role, scaler in self.scalers.items()]
        return ", ".join([f"recipe={self.scales}", *scalings, *["fast_accum"] * self.fast_accum])


def _unpickle(template: Products, ticket: torch.Tensor | None) -> LayerState:
    return LayerState(template, _CPU if ticket is None else ticket.device)


def retire_if_captured(ticket: torch.Tensor | None) -> None:
    """Keeps the address of a ticket in a CUDA graph from ever being another ticket's.

    Inductor replays a graph whenever its inputs have the addresses that it recorded. For a new or
    moved layer, that would run on scalers that are gone.
    """
    if ticket is not None and _is_capturing(ticket):
        _captured[ticket.data_ptr()] = ticket


def _is_capturing(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def products_for(
    ticket: torch.Tensor | None, scales: str, fast_accum: bool, operand: torch.Tensor
) -> Products:
    if ticket is None:
        return _without_scalers(scales, fast_accum)
    # Reading a ticket waits for its device, so only a copy of one is read.
    state = _by_address.get(ticket.data_ptr()) or _by_number.get(int(ticket.item()))
    if state is None:
        raise Error(
            "this layer's scalers are gone: it was deleted or converted again since it was run or "
            "exported, or it is in another process"
        )
    return state.on(operand.device)
