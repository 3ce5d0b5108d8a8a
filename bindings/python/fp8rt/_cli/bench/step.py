"""A linear layer's training step: forward, and backward for the input and the weight."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from ..problems import ITEM_BYTES, SCALES, Shape, Step
from .backends import Array
from .recipes import HISTORY, LARGEST, NO_MX_PEER, RECIPES, Recipe
from .reference import (
    ROUNDOFF,
    Operand,
    Product,
    Reference,
    WrongAnswerError,
    amax_of,
    check_amax,
    matmul_limit,
    multiplier_for,
)
from .results import BF16, OURS, Row
from .runner import Entry, Runner
from .scalers import Delayed
from .timing import Contender, allocating, cache_notes, copies_for
from .torch_compile import CompiledPeer

# Each result is a @ b.T. These are the places of a and b in x, w, g, x.T, w.T, g.T.
_FACTORS = {"y": (0, 1), "grad_x": (2, 4), "grad_weight": (5, 3)}


class Products:
    """A step's three results, from operands that a recipe quantizes, or without one as they are."""

    def __init__(
        self, runner: Runner, values: list[Array], recipe: Recipe | None, fast: bool = False
    ) -> None:
        backend, dtype, operands = (
            runner.backend,
            runner.options.dtype,
            [*values, *(x.T for x in values)],
        )
        self._checks = []
        for name, pair in _FACTORS.items():
            if recipe is None:
                a, b = (Operand(operands[place]) for place in pair)
                limit, ties = max(3 * ROUNDOFF[dtype], 1e-5), 0.0
            else:
                scales = SCALES[recipe.scales]
                blocks, formats = 2 * (scales.a, scales.w, scales.a), 2 * recipe.formats
                a, b = (
                    Reference(backend, operands[at], blocks[at], formats[at]).operand for at in pair
                )
                mode = "fast" if fast and name == "y" and not scales.is_blockwise else "default"
                limit = matmul_limit(backend, mode, a.codes.shape[1], dtype)
                # Up to one 16-bit value in 16 is a tie, and half of those can round the other way.
                ties = (ROUNDOFF[a.format] + ROUNDOFF[b.format]) / 4
            self._checks.append((name, Product(backend, a, b), limit, ties))

    def check(self, results: Sequence[Array], *, exact_codes: bool = True) -> float:
        """The largest error of those that are not None. A peer's codes need not be exact."""
        errors = []
        for result, (name, product, limit, ties) in zip(results, self._checks, strict=False):
            try:
                if result is not None:
                    errors.append(product.check(result, limit + (0 if exact_codes else ties)))
            except WrongAnswerError as wrong:
                raise WrongAnswerError(f"in {name}, {wrong}") from None
        return max(errors)


def random_layer(runner: Runner, shape: Shape) -> list[Array]:
    """x, the weight and y's gradient."""
    backend, options = runner.backend, runner.options
    sizes = enumerate(
        [(shape.m, shape.k), (shape.n, shape.k), (shape.m, shape.n)], 3 * options.seed
    )
    return [backend.cast(backend.normal(size, seed), options.dtype) for seed, size in sizes]


def _problem(runner: Runner, shape: Shape, recipe: Recipe, fast: bool) -> Step:
    return Step(shape, runner.options.dtype, recipe.scales, fast, recipe.formats * recipe.delayed)


def prepare(runner: Runner, shapes: list[Shape], fast: bool) -> None:
    names = runner.options.cases
    for shape in shapes:
        per_element = 24 + 16 * (len(runner.contexts) + len(runner.peers))
        runner.check_fits(
            str(shape), per_element * ((shape.m + shape.n) * shape.k + shape.m * shape.n)
        )
    runner.compile(
        [_problem(runner, each, RECIPES[name], fast) for each in shapes for name in names]
    )


class Layer:
    """One shape's data, and the contenders that take a step on it."""

    def __init__(self, runner: Runner, shape: Shape, fast: bool) -> None:
        self._runner, self._backend, self._shape, self._fast = runner, runner.backend, shape, fast
        self._values = random_layer(runner, shape)
        self._amaxes = [amax_of(values) for values in self._values]
        self._nbytes = (
            sum(x.shape[0] * x.shape[1] for x in self._values) * ITEM_BYTES[runner.options.dtype]
        )
        self._inputs = [
            list(map(self._backend.upload, self._values)) for _ in range(copies_for(self._nbytes))
        ]

    def products(self, name: str) -> Products:
        """Delayed scalers have seen these inputs before, so their products are the dynamic ones."""
        return Products(self._runner, self._values, RECIPES[name], self._fast)

    def row(self, name: str) -> Row:
        shape = self._shape
        return Row(
            shape, str(shape), case=name, flops=3 * shape.flops, notes=cache_notes(self._nbytes)
        )

    def ours(self, row: Row, products: Products, name: str = OURS) -> Contender:
        backend, context = self._backend, self._runner.contexts[name]
        problem = _problem(self._runner, self._shape, RECIPES[row.case], self._fast)
        row.configs[name] = self._runner.explain(problem, name)
        with context:
            formats = problem.delayed_formats
            delayed = Delayed(backend, formats, self._amaxes) if formats else None
        layer, saved = problem.layer(delayed.scalers if delayed else []), None
        grad_x, grad_weight, y = map(backend.upload, self._values)

        def step(x: Array, weight: Array, grad_y: Array) -> None:
            nonlocal saved
            _, saved = layer.forward(x, weight, out=y, reuse=saved)
            layer.backward(grad_y, saved, grad_x=grad_x, grad_weight=grad_weight)
            if delayed:
                delayed.group.update()

        def poison() -> None:
            for result in (y, grad_x, grad_weight):
                backend.poison(result)
            if delayed:
                delayed.seed()

        def check() -> float:
            # Seeding leaves one entry in a history, so a second shows that the step's update ran.
            for scaler, amax in zip(layer.scalers, self._amaxes, strict=False):
                check_amax(float(scaler.history[1]), amax)
            return products.check([backend.download(each) for each in (y, grad_x, grad_weight)])

        return Contender(step, self._inputs, poison, check, context)

    def compiled(self, row: Row, products: Products, peer: CompiledPeer) -> list[Entry]:
        recipe, shape, state = RECIPES[row.case], self._shape, []
        if recipe.delayed:
            # Empty histories, the multipliers, and each format's largest value.
            multipliers = list(map(multiplier_for, self._amaxes, recipe.formats))
            parts = np.zeros((3, HISTORY)), multipliers, [LARGEST[each] for each in recipe.formats]
            state = [self._backend.from_numpy(np.array(each, np.float32)) for each in parts]

        def check(results: list[Array]) -> float:
            for history, amax in zip(results[3] if state else [], self._amaxes, strict=False):
                check_amax(float(history[0]), amax)
            return products.check(results[:3], exact_codes=False)

        inputs = [(*copy, *state) for copy in self._inputs]
        return peer.entries(row, (shape.m, shape.n, shape.k), inputs, check)

    @cached_property
    def _plain_products(self) -> Products:
        return Products(self._runner, self._values, None)

    def without_fp8(self) -> Contender:
        return allocating(
            lambda x, w, g: (x @ w.T, g @ w, g.T @ x), self._inputs, self._plain_products.check
        )


def run(runner: Runner, shapes: list[Shape]) -> Iterator[Row]:
    prepare(runner, shapes, fast=True)
    cases = [name for name in runner.options.cases if name != "mx"]
    peer = CompiledPeer(runner, [(name, (x.m, x.n, x.k)) for x in shapes for name in cases])

    def measure(layer: Layer, products: Products, rows: list[Row], shared: Row) -> None:
        entries = []
        for row in rows:
            entries += [
                Entry(row, name, layer.ours(row, products, name)) for name in runner.contexts
            ]
            if "torch" in runner.peers and row.case in cases:
                entries += layer.compiled(row, products, peer)
            elif "torch" in runner.peers:
                row.notes.append(NO_MX_PEER)
        if BF16 in runner.peers:
            entries.append(Entry(shared, BF16, layer.without_fp8()))
        runner.measure(entries)
        peer.keep_fastest()

    return measure_recipes(runner, shapes, measure, fast=True)


def measure_recipes(
    runner: Runner,
    shapes: list[Shape],
    measure: Callable[[Layer, Products, list[Row], Row], None],
    fast: bool,
) -> Iterator[Row]:
    """Recipes with the same scales are timed together, and share a row of bfloat16's times."""
    groups: dict[str, list[str]] = {}
    for name in runner.options.cases:
        groups.setdefault(RECIPES[name].scales, []).append(name)
    for shape in shapes:
        layer = Layer(runner, shape, fast)
        for names in groups.values():
            rows, shared = list(map(layer.row, names)), layer.row(BF16)
            measure(layer, layer.products(names[0]), rows, shared)
            runner.backend.release()
            for row in rows:
                row.add_peers(shared)
                yield row
        del layer
