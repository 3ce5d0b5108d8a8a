"""Plans answer questions about calls without running them."""

from collections.abc import Callable
from typing import Any, Literal

from . import _abi
from ._arguments import (
    BLOCKS,
    DTYPE_NAMES,
    FORMATS,
    NUMPY_DTYPES,
    ORDERS,
    RESULTS,
    SPACES,
    AnyArray,
    Block,
    DTypeLike,
    Space,
    block_code,
    choice,
    dtype_code,
    instance,
    integer,
    refuse,
    shape_of,
    text,
)
from ._array import Array
from ._context import Context
from ._frameworks import as_floats, as_operand
from ._launch import Call, Matrices, Operation, workspace_of
from ._library import Handle, call, lib, read_text
from ._linear import Linear
from ._linear_operands import (
    Gradients,
    Saved,
    Wanted,
    backward_operands,
    forward_operands,
    real_weight,
    weight_and_transpose,
)
from ._linear_recipe import LayerRecipe, encodings
from ._matmul import matmul_operands, operand
from ._matrix import ALIGNMENT, Matrix, aligned_layout
from ._operations import LINEAR_BACKWARD, LINEAR_FORWARD, MATMUL, QUANTIZE
from ._place import NOWHERE
from ._quantize import (
    Pair,
    Recipe,
    dynamic_recipe,
    quantize_operands,
    quantize_results,
    scaler_without_state,
)
from ._quantized import Quantized
from ._scaler import Scaler
from ._tuning import TuneProgress, TuneResult, tune


def placeholder(
    shape: tuple[int, ...],
    dtype: DTypeLike,
    block: Block = "tensor",
    *,
    order: Literal["row_major", "column_major"] = "row_major",
    padded: bool | None = None,
    alignment: int = ALIGNMENT,
) -> Any:
    """Stands for an array in a `Plan`: a `Quantized` if `dtype` is FP8, and otherwise an `Array`.

    By default FP8 is `padded` to an aligned pitch, as `quantize` makes it, and floats are dense.
    `alignment` is the power of two that the address will be a multiple of.
    """
    sizes, code = shape_of("shape", shape), dtype_code("dtype", dtype, RESULTS)
    is_fp8, direction = code in FORMATS.values(), choice("order", order, ORDERS)
    if integer("alignment", alignment, NUMPY_DTYPES[code].itemsize).bit_count() != 1:
        raise refuse("alignment", alignment, "a power of two")
    layout = aligned_layout(code, sizes, block_code("block", block), direction)[0]
    if not (is_fp8 if padded is None else padded):
        if direction == _abi.LAYOUT_ROW_MAJOR:
            layout = layout._replace(row_stride=layout.cols)
        else:
            layout = layout._replace(col_stride=layout.rows)
    matrix = Matrix(NOWHERE, sizes, layout, alignment, 0, None)
    return Quantized(matrix) if is_fp8 else Array(matrix)


class Plan:
    """Calls collected to be explained, prepared or tuned. One thread uses a plan at a time.

    Its methods take what the functions of the same name take, or placeholders, and they return
    placeholders. Only layouts matter, so arrays may be on any device. Without a context, the plan
    uses that of its first array, or else `Context.current()`.
    """

    def __init__(self, context: Context | None = None) -> None:
        self._context = None if context is None else instance("context", context, Context)
        self._plan: Handle | None = None

    @property
    def context(self) -> Context:
        if self._context is None:
            self._context = Context.current()
        return self._context

    def quantize(
        self,
        x: AnyArray,
        format: DTypeLike = None,
        block: Block | None = None,
        *,
        scaler: Scaler | None = None,
        margin: int = 0,
        power_of_two: bool = False,
        amax: AnyArray = None,
        transposed: bool = False,
        out: Any = None,
        config: str | None = None,
    ) -> Any:
        """Adds `fp8rt.quantize`, or with a `scaler` its `quantize`."""
        if scaler is None:
            recipe = dynamic_recipe(format, margin, power_of_two, out)
        elif format is None and not margin and not power_of_two:
            recipe = instance("scaler", scaler, Scaler)._recipe
        else:
            raise refuse("scaler", scaler, "None when format, margin or power_of_two is given")
        matrices = quantize_operands(
            as_floats("x", x), NOWHERE, recipe.format, block, transposed, amax, out
        )
        self._add(QUANTIZE, matrices, (recipe, text("config", config)), recipe)
        return quantize_results(matrices[1], matrices[2], out)

    def matmul(
        self,
        a: Quantized,
        b: Quantized,
        bias: AnyArray = None,
        *,
        out: AnyArray = None,
        out_dtype: DTypeLike = None,
        accumulate: bool = False,
        fast_accum: bool = False,
        out_scaler: Scaler | None = None,
        out_block: Block | None = None,
        config: str | None = None,
    ) -> Any:
        """Adds `fp8rt.matmul`."""
        matrices, settings = matmul_operands(
            NOWHERE,
            operand("a", a),
            operand("b", b),
            None if bias is None else as_operand("bias", bias, NOWHERE),
            out,
            out_dtype,
            accumulate,
            fast_accum,
            out_scaler,
            out_block,
            config,
        )
        recipe = settings[3]
        self._add(MATMUL, matrices, settings, recipe)
        if out is not None:
            return out
        return Array(matrices[2]) if recipe is None else Quantized(matrices[2])

    def quantize_weight(self, layer: Linear, weight: AnyArray, *, out: Pair | None = None) -> Any:
        """Adds `layer.quantize_weight`."""
        recipe = instance("layer", layer, Linear)._recipe
        _, (format, block) = encodings(self._context_for([real_weight(weight)]), recipe)
        scaler = layer.weight_scaler
        name = DTYPE_NAMES[format] if scaler is None else None
        return self.quantize(weight, name, BLOCKS[block], scaler=scaler, transposed=True, out=out)

    def forward(
        self,
        layer: Linear,
        x: AnyArray,
        weight: Any,
        bias: AnyArray = None,
        *,
        out: AnyArray = None,
        out_dtype: DTypeLike = None,
        wanted: Wanted = None,
        reuse: Saved | None = None,
    ) -> tuple[Any, Saved]:
        """Adds `layer.forward`."""
        recipe = instance("layer", layer, Linear)._recipe
        matrix = as_floats("x", x)
        context = self._context_for([matrix, weight_and_transpose(weight)[0]])
        matrices, saved = forward_operands(
            context, recipe, NOWHERE, matrix, weight, bias, out, out_dtype, wanted, reuse
        )
        self._add_layer(LINEAR_FORWARD, matrices, (recipe, False))
        return Array(matrices[3]) if out is None else out, saved

    def backward(
        self,
        layer: Linear,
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
        """Adds `layer.backward`."""
        recipe = instance("layer", layer, Linear)._recipe
        matrix, outs = as_floats("grad_y", grad_y), Gradients(grad_x, grad_weight, grad_bias)
        matrices, settings = backward_operands(
            recipe, NOWHERE, matrix, saved, outs, accumulate, wanted, grad_weight_dtype
        )
        self._add_layer(LINEAR_BACKWARD, matrices, settings)
        results = zip(matrices[3:], outs, strict=True)
        return Gradients(*[each and Array(each) if out is None else out for each, out in results])

    @property
    def workspace_bytes(self) -> int:
        """The bytes of scratch that serve each of the calls."""
        return workspace_of(self._handle())

    def explain(self) -> str:
        """The kernels, configurations and copies that the calls would use, one to a line."""
        return read_text(lib.plan_explain, self._handle())

    def prepare(self) -> None:
        """Compiles and loads what the calls need, for their number of rows and all fewer."""
        call(lib.plan_prepare, self._handle())

    def configs(self, space: Space = "default") -> list[str]:
        """The valid configurations of the tunable calls. The CPU has none."""
        code = choice("space", space, SPACES)
        return read_text(lib.plan_configs, self._handle(), code).splitlines()

    def tune(
        self, space: Space = "default", *, progress: Callable[[TuneProgress], object] | None = None
    ) -> TuneResult:
        """Times configurations on data of its own, and stores the winners in the cache.

        `progress` runs on this thread after each step, and ends the search by returning False. An
        exception in it, or Ctrl-C, ends it too, and is raised once the best so far is stored.
        """
        if progress is not None and not callable(progress):
            raise refuse("progress", progress, "a function")
        return tune(self._handle(), choice("space", space, SPACES), progress)

    def _handle(self) -> Handle:
        if self._plan is None:
            self._plan = Handle(lib.plan_destroy, lib.plan_create, self.context._handle)
        return self._plan

    def _add(
        self,
        operation: Operation,
        matrices: Matrices,
        settings: tuple[Any, ...],
        recipe: Recipe | None,
    ) -> None:
        context = self._context_for(matrices)
        scaler = recipe and scaler_without_state(context, recipe)
        Call(context, operation, matrices, settings).add_to(self._handle(), scaler)

    def _add_layer(
        self, operation: Operation, matrices: Matrices, settings: tuple[LayerRecipe, bool]
    ) -> None:
        context = self._context_for(matrices)
        scalers = [each and scaler_without_state(context, each) for each in settings[0].scalers]
        Call(context, operation, matrices, settings).add_to(self._handle(), scalers)

    def _context_for(self, matrices: Matrices) -> Context:
        if self._context is None:
            devices = (each.place.device for each in matrices if each and each.place is not NOWHERE)
            self._context = Context.current(next(devices, None))
        return self._context
