"""What a warm call of the Python package costs the host, on PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ... import Linear, Quantized, Scaler, matmul, quantize
from ..problems import Shape
from .accuracy import Product, matmul_limit
from .arrays import Array, TorchArrays
from .cases import RECIPES
from .layer import Products, random_layer
from .reference import Reference
from .rows import OURS, Row
from .session import Entry, Session
from .timing import Contender, race_on_host


def run(session: Session, shapes: list[Shape]) -> Iterator[Row]:
    for shape in shapes:
        session.check_fits(str(shape), 64 * ((shape.m + shape.n) * shape.k + shape.m * shape.n))
    for shape in shapes:
        with session.device.context:
            rows = _rows(session, shape)
        yield from rows


def _contender(
    function: Callable[..., Any], inputs: Sequence[Sequence[Any]], check: Callable[[Any], float]
) -> Contender:
    """Each result outlives the next call, so that outputs move about as they do in a model."""
    held: dict[str, Any] = {}

    def call(*arguments: Any) -> None:
        held["result"] = function(*arguments)

    calls = [partial(call, *each) for each in inputs]
    return Contender(list(calls), held.clear, lambda: check(held["result"]))


def _rows(session: Session, shape: Shape) -> list[Row]:
    arrays = session.arrays
    assert isinstance(arrays, TorchArrays)
    torch, values = arrays.torch, random_layer(session, shape)
    dtype = values[0].dtype
    # Two copies take turns, so that no call finds its inputs where the last one's were.
    copies = [[each.clone() for each in values] for _ in range(2)]
    x_reference, w_reference = (Reference(arrays, each, "tensor") for each in values[:2])
    product = Product(arrays, x_reference.scaled, w_reference.scaled, session.checked_rows)
    limit = matmul_limit(session.device.is_gpu, "default", shape.k, session.dtype)
    products = Products(session, values, RECIPES["dynamic"])
    layer, scaler = Linear(fast_accum=True), Scaler.delayed()

    def check_codes(result: Quantized) -> float:
        x_reference.check(*result.arrays())
        return 0.0

    def for_torch(a: Quantized, b: Quantized) -> list[Array]:
        (a_codes, a_scale), (w_codes, w_scale) = a.arrays(), b.T.arrays()
        fp8 = torch.float8_e4m3fn
        return [a_codes.view(fp8), w_codes.view(fp8).T, a_scale.reshape(()), w_scale.reshape(())]

    check_product = partial(product.check, limit=limit)
    operands = [(quantize(x), quantize(w).T) for x, w, _ in copies]
    ours = {
        "matmul": _contender(partial(matmul, out_dtype=dtype), operands, check_product),
        "quantize": _contender(quantize, [each[:1] for each in copies], check_codes),
        "scaler": _contender(scaler.quantize, [each[:1] for each in copies], check_codes),
        "forward": _contender(
            layer.forward, [each[:2] for each in copies], lambda pair: products.check(pair[:1])
        ),
        "backward": _contender(
            layer.backward,
            [(g, layer.forward(x, w)[1]) for x, w, g in copies],
            lambda gradients: products.check([None, gradients.x, gradients.weight]),
        ),
    }
    rows = [Row(shape, str(shape), "", case=case) for case in ours]
    entries = [Entry(row, OURS, ours[row.case]) for row in rows]
    rival = Row(shape, str(shape), "", case="matmul")
    scaled_mm = partial(torch._scaled_mm, out_dtype=dtype)
    peer = _contender(scaled_mm, [for_torch(*pair) for pair in operands], check_product)
    session.measure([*entries, Entry(rival, "torch", peer)], race_on_host)
    rows[0].seconds |= rival.seconds
    rows[0].errors |= rival.errors
    rows[0].notes += [rival.failure] if rival.failure else []
    return rows
