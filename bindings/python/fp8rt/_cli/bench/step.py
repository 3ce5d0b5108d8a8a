"""A linear layer's training step: forward, and backward for the input and the weight."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from ... import _abi
from ..calls import Step
from ..problems import ITEM_BYTES, Shape
from .arrays import Array, TorchArrays
from .cases import HISTORY, LARGEST, RECIPES, Recipe
from .compiled_peer import CompiledPeer
from .device import Device
from .layer import Products, random_layer
from .matmul import share_rivals
from .operands import Stack, copies_for, rotation_notes
from .reference import amax_of, multiplier_for
from .rows import BF16, OURS, TUNED, Row
from .scalers import Delayed, check_amax
from .session import Entry, Session
from .timing import Contender, allocating


def run(session: Session, shapes: list[Shape]) -> Iterator[Row]:
    for shape in shapes:
        session.check_fits(str(shape), (24 + 16 * len(session.contenders)) * _elements(shape))
    problems = [(name, shape) for shape in shapes for name in session.cases]
    session.prepare([_call(session, shape, RECIPES[name]) for name, shape in problems])
    peer = CompiledPeer(session, [(name, (each.m, each.n, each.k)) for name, each in problems])
    # Dynamic and delayed scaling share a race. All recipes at once would need too much memory.
    races: dict[str, list[str]] = {}
    for name in session.cases:
        races.setdefault(RECIPES[name].scales, []).append(name)
    for shape in shapes:
        layer = _Layer(session, shape)
        for names in races.values():
            rows = layer.race(names, peer)
            session.arrays.release()
            yield from rows
        del layer


def _elements(shape: Shape) -> int:
    return (shape.m + shape.n) * shape.k + shape.m * shape.n


def _call(session: Session, shape: Shape, recipe: Recipe) -> Step:
    return Step(shape, session.dtype, recipe.scales, recipe.formats if recipe.delayed else ())


class _Layer:
    def __init__(self, session: Session, shape: Shape) -> None:
        self._session, self._shape = session, shape
        self._values = random_layer(session, shape)
        self._amaxes = [amax_of(values) for values in self._values]
        self._nbytes = _elements(shape) * ITEM_BYTES[session.dtype]
        copies = copies_for(self._nbytes)
        self._inputs = [
            Stack.of(session.arrays, each, session.dtype, each.shape, (each.shape[1], 1), copies)
            for each in self._values
        ]

    def race(self, names: list[str], peer: CompiledPeer) -> list[Row]:
        """Delayed scalers have seen these inputs before, so their products are the dynamic ones."""
        session, shape = self._session, self._shape
        products = Products(session, self._values, RECIPES[names[0]])
        rows, entries = [self._row(name) for name in names], []
        for row in rows:
            recipe = RECIPES[row.case]
            call = _call(session, shape, recipe)
            row.config = session.device.explain(call)
            entries.append(Entry(row, OURS, self._ours(session.device, call, products)))
            if session.tuned:
                row.tuned_config = session.tuned.explain(call)
                entries.append(Entry(row, TUNED, self._ours(session.tuned, call, products)))
            if "torch" in session.contenders:
                problem = (row.case, (shape.m, shape.n, shape.k))
                inputs = self._peer_inputs(*self._peer_state(recipe))
                check = partial(self._check_peer, recipe, products)
                entries += peer.entries(row, problem, inputs, check)
        unquantized = self._row(BF16)
        if BF16 in session.contenders:
            entries.append(Entry(unquantized, BF16, self._without_fp8()))
        session.measure(entries)
        peer.settle()
        share_rivals(unquantized, rows)
        return rows

    def _row(self, name: str) -> Row:
        shape, notes = self._shape, rotation_notes(self._nbytes)
        return Row(shape, str(shape), "", case=name, flops=3 * shape.flops, notes=notes)

    def _ours(self, device: Device, call: Step, products: Products) -> Contender:
        arrays = self._session.arrays
        results = [Stack.output(arrays, each.dtype, each.rows, each.cols) for each in call.results]
        saved = [stack for layout in call.saved for stack in Stack.quantized(arrays, layout)]
        seeds = zip(call.delayed_formats, self._amaxes, strict=False)
        scalers = [Delayed(device, format, amax) for format, amax in seeds]

        def check() -> float:
            # Seeding leaves one entry in a history, so a second shows that the step's update ran.
            for scaler, amax in zip(scalers, self._amaxes, strict=False):
                scaler.check(_abi.STATE_HISTORY + 1, amax)
            return products.check([stack.array() for stack in results])

        handles, resets = [each.handle for each in scalers], [each.seed for each in scalers]
        outputs = [*results, *saved]
        return self._session.ours(device, call, self._inputs, outputs, check, handles, resets)

    def _peer_inputs(self, *state: Array) -> list[tuple[Array, ...]]:
        copies = zip(*(stack.every_array for stack in self._inputs), strict=True)
        return [(*copy, *state) for copy in copies]

    def _peer_state(self, recipe: Recipe) -> list[Array]:
        """Empty histories, the multipliers, and each format's largest value."""
        if not recipe.delayed:
            return []
        multipliers = list(map(multiplier_for, self._amaxes, recipe.formats))
        state = np.zeros((3, HISTORY)), multipliers, [LARGEST[each] for each in recipe.formats]
        return [self._session.arrays.from_numpy(np.array(each, np.float32)) for each in state]

    def _check_peer(self, recipe: Recipe, products: Products, results: list[Array]) -> float:
        if recipe.delayed:
            for history, amax in zip(results[3], self._amaxes, strict=True):
                check_amax(float(history[0]), amax)
        return products.check(results[:3], exact_codes=False)

    @cached_property
    def _plain_products(self) -> Products:
        return Products(self._session, self._values, None)

    def _without_fp8(self) -> Contender:
        arrays = self._session.arrays
        assert isinstance(arrays, TorchArrays)
        return allocating(
            lambda x, w, g: (x @ w.T, g @ w, g.T @ x),
            self._peer_inputs(),
            self._plain_products.check,
            arrays.capture,
        )
