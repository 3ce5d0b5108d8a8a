"""RMSNorm and SwiGLU that quantize their M x K result, beside the time of moving their bytes."""

from collections.abc import Callable, Iterator

from ... import Activation, Norm, Output, Plan, Quantized
from ..problems import ITEM_BYTES, Shape, launches
from . import quantize
from .backends import Array
from .recipes import EPSILON, FUSED_CASES, STATIC
from .reference import ROUNDOFF, Operand, Reference, checked_rows, relative_error, sample_rows
from .results import BASELINE, OURS, Row
from .runner import Entry, Runner
from .timing import Contender, cache_notes, copies_for
from .torch_compile import CompiledPeer


def run(runner: Runner, shapes: list[Shape]) -> Iterator[Row]:
    names = runner.options.cases
    for shape in shapes:
        runner.check_fits(f"{shape.m}x{shape.k}", (48 + 8 * len(names)) * shape.m * shape.k)
    peer = CompiledPeer(runner, [(name, (each.m, each.k)) for each in shapes for name in names])
    for shape in shapes:
        rows = _rows(runner, peer, shape)
        runner.backend.release()
        yield from rows


def _rows(runner: Runner, peer: CompiledPeer, shape: Shape) -> list[Row]:
    """A static cast, timed with them, gives the rate at which the memory moves bytes."""
    plain, data = quantize.Input(runner, shape), _Inputs(runner, shape)
    static, rows = plain.row(STATIC), [data.row(name) for name in runner.options.cases]
    entries = [entry for row in rows for entry in data.entries(row, peer)]
    runner.measure([*entries, plain.ours(static, OURS)])
    peer.keep_fastest()
    for row in rows:
        row.failure = row.failure or (static.failure and f"the static cast: {static.failure}")
        if row.traffic and (rate := static.rate(static.traffic)):
            row.seconds[BASELINE] = row.traffic / rate / 1e12
    return rows


class _Inputs:
    """One shape's x, its up or its weight, and the contenders."""

    def __init__(self, runner: Runner, shape: Shape) -> None:
        backend, options = runner.backend, runner.options
        self._runner, self._backend, self._shape = runner, backend, shape
        self._nbytes = shape.m * shape.k * ITEM_BYTES[options.dtype]
        self._x, self._up, self._weight = (
            backend.cast(backend.normal((rows, shape.k), options.seed + index), options.dtype)
            for index, rows in enumerate((shape.m, shape.m, 1))
        )
        copies = range(copies_for(self._nbytes))
        self._gated = [(backend.upload(self._x), backend.upload(self._up)) for _ in copies]
        self._sample = sample_rows(shape.m, checked_rows(backend))

    def row(self, name: str) -> Row:
        shape, inputs = self._shape, 1 + FUSED_CASES[name].is_gated
        traffic, notes = inputs * self._nbytes + shape.m * shape.k, cache_notes(self._nbytes)
        return Row(shape, f"{shape.m}x{shape.k}", case=name, traffic=traffic, notes=notes)

    def entries(self, row: Row, peer: CompiledPeer) -> list[Entry]:
        backend, case, context = self._backend, FUSED_CASES[row.case], self._runner.contexts[OURS]
        plan, request = Plan(context), Output(quantized=True, block=case.block)
        forward: Callable[..., Array]
        if case.is_gated:
            forward, inputs = Activation().forward, self._gated
            plan.activation_forward(Activation(), *inputs[0], out=request)
        else:
            norm, weight = Norm(epsilon=EPSILON), backend.upload(self._weight[0])
            forward, inputs = norm.forward, [(x, weight) for x, _ in self._gated]
            plan.norm_forward(norm, *inputs[0], out=request)
        row.configs[OURS] = " + ".join(launches(plan))
        with context:
            reference = Reference(backend, backend.download(forward(*inputs[0])), case.block)
        exact, outputs = self._exact(case.is_gated), list[Quantized]()

        def error(codes: Array, scales: Array) -> float:
            found = Operand(codes, scales, case.block).values(backend, self._sample)
            return relative_error(found, exact, ROUNDOFF["e4m3fn"])

        def poison() -> None:
            outputs[:] = [quantize.all_nan(backend, self._shape.m, self._shape.k, case.block)]

        def check() -> float:
            codes, scales = map(backend.download, outputs[0].arrays())
            reference.check(codes, scales)
            return error(codes, scales)

        def call(*arguments: Array) -> None:
            forward(*arguments, out=outputs[0])

        def check_peer(answer: tuple[Array, Array]) -> float:
            return error(answer[0].view(backend.xp.uint8), answer[1])

        entries = [Entry(row, OURS, Contender(call, inputs, poison, check, context))]
        if "torch" in self._runner.peers:
            entries += peer.entries(row, (self._shape.m, self._shape.k), inputs, check_peer)
        return entries

    def _exact(self, is_gated: bool) -> Array:
        """The sampled rows of the result, in float64."""
        backend = self._backend
        x = Operand(self._x).values(backend, self._sample)
        if is_gated:
            return x / (1 + backend.xp.exp(-x)) * Operand(self._up).values(backend, self._sample)
        spread = ((x * x).mean(1)[:, None] + EPSILON) ** 0.5
        return x / spread * backend.cast(self._weight, "float64")
