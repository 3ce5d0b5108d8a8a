"""The matmul benchmarks: beside its peers, over batch sizes, and on ragged shapes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ... import Error, Quantized, matmul
from ..output import CommandError
from ..problems import ITEM_BYTES, WEIGHT_ONLY, Matmul, Shape, pairings, plan_of, round_up
from .matmul_peers import Operands, WeightOnlyOperands, peers
from .reference import matmul_limit
from .results import BASELINE, INVARIANT, OURS, Row
from .runner import Entry, Runner
from .timing import Contender, cache_notes


def check_fits(runner: Runner, shapes: list[Shape], more_outputs: int = 1) -> None:
    outputs = len(runner.contexts) + len(runner.peers) + more_outputs
    for shape in shapes:
        output = shape.m * shape.n * ITEM_BYTES[runner.options.dtype]
        runner.check_fits(str(shape), 16 * (shape.m + shape.n) * shape.k + outputs * output)


def _new_row(runner: Runner, shape: Shape, scales: str, mode: str, case: str = "") -> Row:
    inputs = (shape.m * (2 if mode == WEIGHT_ONLY else 1) + shape.n) * shape.k
    traffic = inputs + shape.m * shape.n * ITEM_BYTES[runner.options.dtype]
    return Row(
        shape, str(shape), scales, mode, case, shape.flops, traffic, notes=cache_notes(inputs)
    )


def ours(
    runner: Runner,
    name: str,
    row: Row,
    operands: Operands,
    inputs: list[tuple[Quantized, Quantized]],
    config: str = "",
) -> Entry:
    backend, shape, dtype = runner.backend, operands.shape, runner.options.dtype
    out = backend.upload(backend.full((shape.m, shape.n), 0, dtype))
    limit = matmul_limit(backend, row.mode, shape.k, dtype)
    contender = Contender(
        partial(matmul, out=out, fast_accum=row.mode == "fast", config=config or None),
        inputs,
        partial(backend.poison, out),
        lambda: operands.check(row.scales, backend.download(out), limit),
        runner.contexts[name],
    )
    return Entry(row, name, contender)


def run(runner: Runner, shapes: list[Shape]) -> Iterator[Row]:
    return _run(runner, shapes, pairings(runner.options.scales, runner.options.modes))


def run_sweep(runner: Runner, shapes: list[Shape]) -> Iterator[Row]:
    """Servers that use row scales use fast accumulation, and PyTorch is far slower without it."""
    kinds = runner.options.scales
    return _run(runner, shapes, [(kind, "fast" if kind == "row" else "default") for kind in kinds])


def _run(runner: Runner, shapes: list[Shape], pairs: list[tuple[str, str]]) -> Iterator[Row]:
    options = runner.options
    check_fits(runner, shapes, len(options.config))
    problems = [Matmul.of(shape, *pair, options.dtype) for shape in shapes for pair in pairs]
    pinned = [each for config in options.config for each in _pinned(runner, problems, config)]
    runner.compile(problems)
    if pinned:  # Their kernels may be in no list, and a plan compiles just one for each.
        plan_of(runner.contexts[OURS], *pinned).prepare()
    for shape in shapes:
        given, data = (runner.backend, shape, options.seed), {}
        for scales, mode in pairs:
            if (kind := mode == WEIGHT_ONLY) not in data:
                data[kind] = WeightOnlyOperands(*given, options.dtype) if kind else Operands(*given)
            yield from _rows(runner, data[kind], scales, mode)
        del data
        runner.backend.release()


def _pinned(runner: Runner, problems: list[Matmul], config: str) -> list[Matmul]:
    """The problems that a configuration can run. The rows of the others will say why it cannot."""
    suited, refusals = [], []
    for problem in (replace(each, config=config) for each in problems):
        try:
            runner.explain(problem)
        except Error as refusal:
            refusals.append(refusal)
        else:
            suited.append(problem)
    if not suited:
        raise CommandError(f"--config suits none of the problems: {refusals[0]}")
    return suited


def _rows(runner: Runner, operands: Operands, scales: str, mode: str) -> list[Row]:
    """A row for the heuristic, and one for each pinned configuration, all timed together."""
    shape, configs, inputs = operands.shape, runner.options.config, operands.quantized(scales)
    problem = Matmul.of(shape, scales, mode, runner.options.dtype)
    rows, entries = [], []
    for index, config in enumerate(["", *configs]):
        case = f"pinned {index}" if index else "heuristic" if configs else ""
        row = _new_row(runner, shape, scales, mode, case)
        rows.append(row)
        for name in [OURS] if config else runner.contexts:
            # A tensor's one scale depends on all its rows, so no result of it is batch-invariant.
            if name == INVARIANT and scales == "tensor":
                continue
            try:
                row.configs[name] = runner.explain(replace(problem, config=config), name)
            except Error as refusal:
                row.configs[name], row.failure = config, str(refusal)
            else:
                entries.append(ours(runner, name, row, operands, inputs, config))
    shared = _new_row(runner, shape, scales, mode)
    runner.measure([*entries, *peers(runner, operands, shared)])
    for row in rows:
        row.add_peers(shared)
    return rows


def _padding_cases(shape: Shape) -> list[tuple[str, Shape, bool]]:
    """Each case's name, its shape, and whether its operands are dense instead of padded."""
    aligned = replace(shape, n=round_up(shape.n, 16), k=round_up(shape.k, 16))
    n = shape.n - 3 if shape.n == aligned.n else shape.n
    k = shape.k - 5 if shape.k == aligned.k else shape.k
    return [
        ("aligned", aligned, False),
        ("ragged N", replace(aligned, n=n), False),
        ("ragged K", replace(aligned, k=k), False),
        ("ragged N+K", replace(aligned, n=n, k=k), False),
        # K alone sets an operand's pitch, so a ragged N never needs a repack.
        ("ragged K dense", replace(aligned, k=k), True),
        ("ragged N+K dense", replace(aligned, n=n, k=k), True),
    ]


def run_padding(runner: Runner, shapes: list[Shape]) -> Iterator[Row]:
    """The cost of sizes that are not multiples of 16, against the aligned shape just above them."""
    check_fits(runner, [replace(shape, k=3 * shape.k) for shape in shapes], more_outputs=6)
    for shape in shapes:
        for pair in pairings(runner.options.scales, runner.options.modes):
            yield from _padding_rows(runner, shape, *pair)
            runner.backend.release()


def _padding_rows(runner: Runner, shape: Shape, scales: str, mode: str) -> list[Row]:
    options, cases, entries, problems = runner.options, _padding_cases(shape), [], []
    data = {
        each: Operands(runner.backend, each, options.seed) for _, each, dense in cases if not dense
    }
    for case, variant, dense in cases:
        problem = Matmul.of(variant, scales, mode, options.dtype)
        problems.append(problem.with_dense_operands() if dense else problem)
        row = _new_row(runner, variant, scales, mode, case)
        row.configs[OURS] = runner.explain(problems[-1])
        entries.append(
            ours(runner, OURS, row, data[variant], data[variant].quantized(scales, dense))
        )
    runner.compile(problems)
    rows = [entry.row for entry in entries]
    shared = _new_row(runner, rows[0].shape, scales, mode)
    runner.measure([*entries, *peers(runner, data[shared.shape], shared)])
    for row in rows:
        row.add_peers(shared)
        if OURS in rows[0].seconds:
            row.seconds[BASELINE] = rows[0].seconds[OURS]
    return rows
