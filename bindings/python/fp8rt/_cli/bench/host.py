"""What a warm call of the Python package costs the host, on PyTorch's tensors."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ... import Linear, Quantized, matmul, quantize
from ..problems import Shape
from .backends import Array
from .recipes import RECIPES
from .reference import Product, Reference, amax_of, matmul_limit
from .results import OURS, Row
from .runner import Entry, Runner
from .scalers import Delayed
from .step import Products, random_layer
from .timing import Contender, time_launches


def run(runner: Runner, shapes: list[Shape]) -> Iterator[Row]:
    for shape in shapes:
        runner.check_fits(str(shape), 64 * ((shape.m + shape.n) * shape.k + shape.m * shape.n))
    for shape in shapes:
        yield from _rows(runner, shape)


def _contender(
    function: Callable[..., Any], inputs: Sequence[Sequence[Any]], check: Callable[[Any], float]
) -> Contender:
    """Each result outlives the next call, so that outputs move about as they do in a model."""
    held: dict[str, Any] = {}

    def call(*arguments: Any) -> None:
        held["result"] = function(*arguments)

    return Contender(call, inputs, held.clear, lambda: check(held["result"]))


def _rows(runner: Runner, shape: Shape) -> list[Row]:
    backend, values = runner.backend, random_layer(runner, shape)
    torch, dtype = backend.xp, values[0].dtype
    # Two copies take turns, so that no call finds its inputs where the last one's were.
    copies = [[each.clone() for each in values] for _ in range(2)]
    x_reference, w_reference = (Reference(backend, each, "tensor") for each in values[:2])
    product = Product(backend, x_reference.operand, w_reference.operand)
    limit = matmul_limit(backend, "default", shape.k, runner.options.dtype)
    products = Products(runner, values, RECIPES["dynamic"], fast=True)
    layer, delayed = (
        Linear("tensor", fast_accum=True),
        Delayed(backend, ("e4m3fn",), [amax_of(values[0])]),
    )

    def check_codes(result: Quantized) -> float:
        x_reference.check(*result.arrays())
        return 0.0

    def for_torch(a: Quantized, b: Quantized) -> list[Array]:
        (a_codes, a_scale), (w_codes, w_scale) = a.arrays(), b.T.arrays()
        fp8 = torch.float8_e4m3fn
        return [a_codes.view(fp8), w_codes.view(fp8).T, a_scale.reshape(()), w_scale.reshape(())]

    check_product, xs = partial(product.check, limit=limit), [each[:1] for each in copies]
    operands = [(quantize(x), quantize(w).T) for x, w, _ in copies]
    ours = {
        "matmul": _contender(partial(matmul, out_dtype=dtype), operands, check_product),
        "quantize": _contender(quantize, xs, check_codes),
        "scaler": _contender(delayed.scalers[0].quantize, xs, check_codes),
        "forward": _contender(
            layer.forward, [each[:2] for each in copies], lambda pair: products.check(pair[:1])
        ),
        "backward": _contender(
            layer.backward,
            [(g, layer.forward(x, w)[1]) for x, w, g in copies],
            lambda gradients: products.check([None, gradients.x, gradients.weight]),
        ),
    }
    ours["scaler"].update = delayed.update
    rows, shared = [Row(shape, str(shape), case=case) for case in ours], Row(shape, str(shape))
    scaled_mm = partial(torch._scaled_mm, out_dtype=dtype)
    peer = _contender(scaled_mm, [for_torch(*pair) for pair in operands], check_product)
    entries = [Entry(row, OURS, ours[row.case]) for row in rows]
    runner.measure([*entries, Entry(shared, "torch", peer)], time_launches)
    # A shape that the peer refuses is no failure of the run.
    shared.notes, shared.failure = [shared.failure] if shared.failure else [], ""
    rows[0].add_peers(shared)
    return rows
