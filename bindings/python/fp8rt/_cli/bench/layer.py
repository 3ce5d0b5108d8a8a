"""A linear layer's random data, and the three products that a training step must make of it."""

from __future__ import annotations

from collections.abc import Sequence

from ..problems import SCALES, Shape
from .accuracy import ROUNDOFF, Plain, Product, WrongAnswerError, matmul_limit
from .arrays import Array
from .cases import Recipe
from .reference import Reference
from .session import Session

_NAMES = ("y", "grad_x", "grad_weight")
# Each product is a @ b.T. These are the places of a and b in x, w, g, x.T, w.T, g.T.
_FACTORS = ((0, 1), (2, 4), (5, 3))


def random_layer(session: Session, shape: Shape) -> list[Array]:
    """x, the weight and y's gradient."""
    arrays, sizes = session.arrays, [(shape.m, shape.k), (shape.n, shape.k), (shape.m, shape.n)]
    return [
        arrays.cast(arrays.normal(size, 3 * session.seed + index), session.dtype)
        for index, size in enumerate(sizes)
    ]


class Products:
    """From operands that are quantized by a recipe, or without one as they are."""

    def __init__(self, session: Session, layer: list[Array], recipe: Recipe | None) -> None:
        arrays, operands = session.arrays, [*layer, *(values.T for values in layer)]
        self._products, self._limits, self._ties = [], [], []
        for index, pair in enumerate(_FACTORS):
            if recipe is None:
                a, b = (Plain(operands[place]) for place in pair)
                self._products.append(Product(arrays, a, b, session.checked_rows))
                self._limits.append(max(3 * ROUNDOFF[session.dtype], 1e-5))
                self._ties.append(0.0)
                continue
            scales = SCALES[recipe.scales]
            blocks, formats = 2 * (scales.a, scales.w, scales.a), 2 * recipe.formats
            left, right = (
                Reference(arrays, operands[place], blocks[place], formats[place]).scaled
                for place in pair
            )
            self._products.append(Product(arrays, left, right, session.checked_rows))
            mode = "fast" if index == 0 and not scales.change_along_k else "default"
            is_gpu, k = session.device.is_gpu, left.shape[1]
            self._limits.append(matmul_limit(is_gpu, mode, k, session.dtype))
            # Up to one 16-bit value in 16 is a tie, and half of those can round the other way.
            self._ties.append((ROUNDOFF[left.format] + ROUNDOFF[right.format]) / 4)

    def check(self, results: Sequence[Array], *, exact_codes: bool = True) -> float:
        """The largest error of the results that are not None.

        A peer's codes are not exact, as its multipliers may be off in their last bits.
        """
        errors = []
        for index, result in enumerate(results):
            limit = self._limits[index] + (0 if exact_codes else self._ties[index])
            try:
                if result is not None:
                    errors.append(self._products[index].check(result, limit))
            except WrongAnswerError as wrong:
                raise WrongAnswerError(f"in {_NAMES[index]}, {wrong}") from None
        return max(errors)
