"""A linear layer's forward and backward passes."""

from typing import Any, Literal

from ._arguments import BLOCKS, DTYPE_NAMES, AnyArray, DTypeLike, choice, flag, instance
from ._context import context_of
from ._frameworks import as_floats, as_operand, as_writable, deliver
from ._launch import Matrices, context_for
from ._linear_operands import (
    Gradients,
    Saved,
    Wanted,
    backward_operands,
    forward_operands,
    real_weight,
    reusable,
    weight_and_transpose,
)
from ._linear_recipe import RECIPES, LayerRecipe, encodings
from ._linear_scalers import LayerScalers
from ._matrix import Matrix
from ._operations import LINEAR_BACKWARD, LINEAR_FORWARD
from ._quantize import Pair, quantize
from ._quantized import Quantized
from ._scaler import Scaler


class Linear:
    """`y = x @ weight.T + bias` and its gradients, with all three products in FP8.

    It holds a recipe and scalers, but no weight, and keeps nothing between calls. A scaler left
    None is dynamic, and only the "tensor" recipe takes other kinds. `fast_accum` is for y alone.
    """

    def __init__(
        self,
        recipe: Literal["tensor", "row", "block"] = "tensor",
        *,
        input_scaler: Scaler | None = None,
        weight_scaler: Scaler | None = None,
        gradient_scaler: Scaler | None = None,
        fast_accum: bool = False,
    ) -> None:
        roles = (input_scaler, weight_scaler, gradient_scaler)
        for name, scaler in zip(("input", "weight", "gradient"), roles, strict=True):
            if scaler is not None:
                instance(f"{name}_scaler", scaler, Scaler)
        self._scalers = LayerScalers(roles)
        self._name = recipe
        self._recipe = LayerRecipe(
            choice("recipe", recipe, RECIPES),
            flag("fast_accum", fast_accum),
            tuple(None if scaler is None else scaler._recipe for scaler in roles),
        )
        encodings(context_of("cpu"), self._recipe)  # Refuses unsuitable scalers now.

    @property
    def recipe(self) -> str:
        return self._name

    @property
    def fast_accum(self) -> bool:
        return self._recipe.fast_accum

    @property
    def input_scaler(self) -> Scaler | None:
        return self._scalers.roles[0]

    @property
    def weight_scaler(self) -> Scaler | None:
        return self._scalers.roles[1]

    @property
    def gradient_scaler(self) -> Scaler | None:
        return self._scalers.roles[2]

    @property
    def scalers(self) -> tuple[Scaler, ...]:
        """The scalers that were given, each once, as `fp8rt.update` takes them."""
        return self._scalers.given

    def quantize_weight(self, weight: AnyArray, *, out: Pair | None = None) -> Pair:
        """The weight and its transpose as `forward` would quantize them, to serve many calls."""
        _, (format, block) = encodings(context_for(real_weight(weight).place), self._recipe)
        if self.weight_scaler is None:
            return quantize(weight, DTYPE_NAMES[format], BLOCKS[block], transposed=True, out=out)
        return self.weight_scaler.quantize(weight, BLOCKS[block], transposed=True, out=out)

    def forward(
        self,
        x: AnyArray,
        weight: Any,
        bias: AnyArray = None,
        *,
        out: AnyArray = None,
        out_dtype: DTypeLike = None,
        wanted: Wanted = None,
        reuse: Saved | None = None,
    ) -> tuple[AnyArray, Saved]:
        """`x[..., K] @ weight[N, K].T + bias[N]`, by default in x's dtype, and what backward needs.

        The weight is an array, the pair from `quantize_weight`, or a frozen `Quantized`. `wanted`
        names the gradients to prepare for, among "x", "weight" and "bias", so `()` saves nothing.
        By default it is all that were given, but for a frozen weight. `reuse` is an earlier call's
        `Saved`, whose memory this call overwrites instead of allocating.
        """
        matrix = as_floats("x", x)
        place, recipe, scalers = matrix.place, self._recipe, self._scalers
        w, transpose = weight_and_transpose(weight)
        offset = None if bias is None else as_operand("bias", bias, place)
        y = None if out is None else as_writable("out", out)
        old_input, old_weight = (None, None) if reuse is None else reusable(reuse)
        given = (matrix, w, offset, y, _matrix_of(old_input), _matrix_of(old_weight))
        # The weight's type tells a frozen one from a pair, which prepares for more gradients.
        key = (LINEAR_FORWARD, recipe, type(weight), out_dtype, wanted, *_keys(given))
        if shortcut := scalers.find_shortcut(place, key):
            _, _, _, new_y, new_input, new_weight = scalers.repeat(shortcut, place, given)
            outline = shortcut.note
            saved = Saved(
                new_input or old_input if "weight" in outline.wanted else None,
                transpose or new_weight or old_weight if "x" in outline.wanted else None,
                outline,
            )
            return deliver(y, out) if y else new_y, saved

        weight = weight if transpose else w
        matrices, saved = forward_operands(
            context_for(place), recipe, place, matrix, weight, offset, y, out_dtype, wanted, reuse
        )
        bound = scalers.launch(LINEAR_FORWARD, place, matrices, (recipe, False))
        scalers.keep_shortcut(place, key, bound, given, matrices, saved._outline)
        return deliver(matrices[3], out), saved

    def backward(
        self,
        grad_y: AnyArray,
        saved: Saved,
        *,
        grad_x: AnyArray = None,
        grad_weight: AnyArray = None,
        grad_bias: AnyArray = None,
        accumulate: bool = False,
        wanted: Wanted = None,
        grad_weight_dtype: DTypeLike = None,
    ) -> Gradients:
        """The gradients that `forward` prepared for, or those of them in `wanted`.

        Each goes into the array of its name, or else a new one like its operand; an FP8 weight's
        has x's dtype. `accumulate` adds to `grad_weight` and `grad_bias`, never to `grad_x`.
        """
        matrix = as_floats("grad_y", grad_y)
        place, recipe, scalers = matrix.place, self._recipe, self._scalers
        outline, outs = instance("saved", saved, Saved)._outline, (grad_x, grad_weight, grad_bias)
        into = (
            None if grad_x is None else as_writable("grad_x", grad_x),
            None if grad_weight is None else as_writable("grad_weight", grad_weight),
            None if grad_bias is None else as_writable("grad_bias", grad_bias),
        )
        given = (matrix, _matrix_of(saved.input), _matrix_of(saved.weight), *into)
        options = flag("accumulate", accumulate), wanted, grad_weight_dtype
        key = (LINEAR_BACKWARD, recipe, outline, options, *_keys(given))
        if shortcut := scalers.find_shortcut(place, key):
            gradients = scalers.repeat(shortcut, place, given)[3:]
            for index, result in enumerate(into):
                if result:
                    gradients[index] = deliver(result, outs[index])
            return Gradients(*gradients)

        matrices, settings = backward_operands(
            recipe, place, matrix, saved, Gradients(*into), *options
        )
        bound = scalers.launch(LINEAR_BACKWARD, place, matrices, settings)
        scalers.keep_shortcut(place, key, bound, given, matrices)
        results = zip(matrices[3:], outs, strict=True)
        return Gradients(*[result and deliver(result, out) for result, out in results])

    def __repr__(self) -> str:
        scalings = ", ".join(each.scaling if each else "dynamic" for each in self._scalers.roles)
        return f"<fp8rt.Linear {self.recipe!r} ({scalings})>"


def _matrix_of(saved: Quantized | None) -> Matrix | None:
    return None if saved is None else saved._matrix


def _keys(matrices: Matrices) -> list[object]:
    return [matrix and matrix.key for matrix in matrices]
