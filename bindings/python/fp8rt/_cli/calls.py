"""Calls of the library, described by their layouts alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from .. import Context, Linear, Plan, Scaler, placeholder
from .problems import SCALES, Shape, block_counts


@dataclass(frozen=True)
class Layout:
    """A row-major matrix. FP8 has the pitch that quantizing gives it, unless it is `dense`."""

    rows: int
    cols: int
    dtype: str
    block: str = "tensor"
    dense: bool = False

    def placeholder(self) -> Any:
        block: Any = self.block if "x" not in self.block else tuple(map(int, self.block.split("x")))
        padded = False if self.dense else None
        return placeholder((self.rows, self.cols), self.dtype, block, padded=padded)

    @property
    def strides(self) -> tuple[int, int]:
        layout = self.placeholder()._matrix.layout
        return layout.row_stride, layout.col_stride

    @property
    def scale_strides(self) -> tuple[int, int]:
        layout = self.placeholder()._matrix.layout
        return layout.scales_row_stride, layout.scales_col_stride

    @property
    def scale_counts(self) -> tuple[int, int]:
        return block_counts(self.block, self.rows, self.cols)


@dataclass(frozen=True)
class Matmul:
    """out = a @ w.T, plus a bias and out's old values if asked."""

    a: Layout
    w: Layout
    out: Layout
    fast: bool = False
    config: str = ""
    bias: bool = False
    accumulate: bool = False

    @staticmethod
    def laid_out(
        shape: Shape,
        scales: str,
        mode: str,
        out_dtype: str,
        formats: tuple[str, str] = ("e4m3fn", "e4m3fn"),
    ) -> Matmul:
        return Matmul(
            Layout(shape.m, shape.k, formats[0], SCALES[scales].a),
            Layout(shape.n, shape.k, formats[1], SCALES[scales].w),
            Layout(shape.m, shape.n, out_dtype),
            mode == "fast",
        )

    def with_dense_operands(self) -> Matmul:
        return replace(self, a=replace(self.a, dense=True), w=replace(self.w, dense=True))

    def with_epilogue(self, epilogue: str) -> Matmul:
        terms = epilogue.split("+")
        return replace(self, bias="bias" in terms, accumulate="accumulate" in terms)

    def add_to(self, plan: Plan, out_scaler: Scaler | None = None) -> None:
        a, w, out = (each.placeholder() for each in (self.a, self.w, self.out))
        # Neither kernels nor tuning results depend on a bias's dtype.
        bias = placeholder((self.out.cols,), "float32") if self.bias else None
        plan.matmul(
            a,
            w.T,
            bias,
            out=out,
            accumulate=self.accumulate,
            fast_accum=self.fast,
            out_scaler=out_scaler,
            config=self.config or None,
        )


@dataclass(frozen=True)
class Quantize:
    x: Layout
    out: Layout
    scaling: str = "dynamic"
    transposed: bool = False

    @property
    def outputs(self) -> list[Layout]:
        transpose = replace(self.out, rows=self.out.cols, cols=self.out.rows)
        return [self.out, transpose] if self.transposed else [self.out]

    def add_to(self, plan: Plan) -> None:
        # A plan reads neither a scaler's scale nor its history.
        if self.scaling == "static":
            scaler = Scaler.static(self.out.dtype, 1)
        elif self.scaling == "delayed":
            scaler = Scaler.delayed(self.out.dtype)
        else:
            scaler = None
        outs = [each.placeholder() for each in self.outputs]
        out = outs if self.transposed else outs[0]
        plan.quantize(self.x.placeholder(), scaler=scaler, transposed=self.transposed, out=out)


@dataclass(frozen=True)
class Step:
    """A layer's forward pass with fast accumulation, and its backward pass. It has no bias."""

    shape: Shape
    dtype: str
    recipe: str
    # Of the input's, the weight's and the gradient's scalers. Without them, scaling is dynamic.
    delayed_formats: tuple[str, ...] = ()

    @property
    def inputs(self) -> list[Layout]:
        """x, the weight and y's gradient."""
        m, n, k = self.shape.m, self.shape.n, self.shape.k
        return [Layout(m, k, self.dtype), Layout(n, k, self.dtype), Layout(m, n, self.dtype)]

    @property
    def results(self) -> list[Layout]:
        """y, and the gradients of x and the weight."""
        x, weight, grad_y = self.inputs
        return [grad_y, x, weight]

    @property
    def saved(self) -> list[Layout]:
        """The transposes of x and the weight."""
        shape, scales = self.shape, SCALES[self.recipe]
        x_format, w_format, *_ = self.delayed_formats or ("e4m3fn", "e4m3fn")
        return [
            Layout(shape.k, shape.m, x_format, scales.a),
            Layout(shape.k, shape.n, w_format, scales.w),
        ]

    def add_to(self, plan: Plan) -> None:
        roles = ("input_scaler", "weight_scaler", "gradient_scaler")
        scalers = dict(zip(roles, map(Scaler.delayed, self.delayed_formats), strict=False))
        recipe: Any = self.recipe
        layer = Linear(recipe, fast_accum=True, **scalers)
        x, weight, grad_y = (each.placeholder() for each in self.inputs)
        plan.backward(layer, grad_y, plan.forward(layer, x, weight)[1])


Operation: TypeAlias = Matmul | Quantize | Step


def plan_of(context: Context, *calls: Operation) -> Plan:
    plan = Plan(context)
    for call in dict.fromkeys(calls):
        call.add_to(plan)
    return plan


def _launches(plan: Plan) -> list[str]:
    return [line.strip() for line in plan.explain().splitlines() if line[:1] == " "]


def kernels_of(plan: Plan) -> str:
    """What a plan would run, on one line and without the heading of each call."""
    return " + ".join(_launches(plan))


def kernel_lines(plan: Plan) -> list[str]:
    """The kernels that a GPU's plan would launch, as `Context.compile` takes them."""
    return list(dict.fromkeys(line.partition(" | ")[0] for line in _launches(plan)))
