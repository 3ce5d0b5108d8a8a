"""fp8rt precompile: bakes a kernel cache without a GPU."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from tqdm import tqdm

from .. import Context, Plan, Scaler
from . import options as shared
from .output import CommandError, check_cache_writable, count_of
from .problems import BLOCKS, FORMATS, ITEM_BYTES, Layout, Matmul, Shape, pairings, scaler_for
from .shapes import grouped_problems, resolve


def add_to(commands: shared.Commands) -> None:
    summary = "bake a kernel cache, without a GPU"
    parser = shared.add_command(commands, "precompile", summary, run)
    parser.epilog = (
        "With shapes, it compiles their matmuls, for each M up to theirs, and the quantizing of "
        "their operands; the defaults are then tensor and row scales, no bias, e4m3fn and "
        "bfloat16. With none, it compiles every kernel that the heuristics can choose, less what "
        "the options rule out."
    )
    parser.add_argument(
        "--arch", required=True, type=shared.not_empty, help="such as sm_90 or gfx942"
    )
    shared.add_shapes(parser)
    shared.add_scales(parser, None)
    shared.add_modes(parser, None)
    shared.add_epilogues(parser, None)
    shared.add_grouped(parser)
    shared.add_formats(parser, None)
    shared.add_list(parser, "--in-dtypes", ITEM_BYTES, None, "of what is quantized")
    outputs = [*ITEM_BYTES, *FORMATS]
    shared.add_list(parser, "--out-dtypes", outputs, None, "of products, casts and dequantizing")
    parser.add_argument("--dry-run", action="store_true", help="list the kernels, and compile none")
    shared.add_cache_dir(parser)


def run(options: argparse.Namespace) -> None:
    shapes = resolve(options.shapes, options.seed, options.count)
    for name in ("scales", "modes", "epilogues", "grouped"):
        if getattr(options, name) and not shapes:
            raise CommandError(f"--{name} describes shapes, but none is given")
    if shapes and options.dry_run:
        raise CommandError("--dry-run lists kernels by their options, so it takes no shapes")
    if not options.dry_run:
        check_cache_writable(options.cache_dir)
    context = Context(offline=options.arch, cache_dir=options.cache_dir, bake_cache=True)
    if shapes:
        plan = _plan(context, shapes, options)
        # Copies and scaler updates depend on no dtype, and any program may need them.
        lines = [line for line in context.kernels() if not _dtypes_of(line)]
    else:
        lines = [line for line in context.kernels() if _is_wanted(line, options)]
    if options.dry_run:
        print("\n".join(lines))
        return
    _compile(context, lines)
    if shapes:
        plan.prepare()
    info = context.info
    print(
        f"{count_of(info.kernels_compiled, 'kernel')} compiled for {info.architecture}, "
        f"{info.kernels_from_cache} already in the cache"
    )


def _dtypes_of(line: str) -> dict[str, str]:
    """The options of a kernel's line whose values are dtypes."""
    pairs = (word.partition("=")[::2] for word in line.split()[1:])
    return {name: value for name, value in pairs if value in FORMATS or value in ITEM_BYTES}


def _is_wanted(line: str, options: argparse.Namespace) -> bool:
    """Whether the dtypes that the options name can need this kernel."""
    dtypes, pairs = _dtypes_of(line), options.formats
    formats = {name for pair in pairs for name in pair} if pairs else set(FORMATS)
    outputs = set(options.out_dtypes or {*ITEM_BYTES, *formats})
    # A matmul that cannot fuse one of these writes float32, which is then quantized.
    fp8_outputs = outputs & set(FORMATS)
    if (a := dtypes.get("activations", dtypes.get("lhs"))) in ITEM_BYTES:  # It is weight-only.
        w = dtypes.get("weights", dtypes.get("rhs"))
        return a in (options.in_dtypes or ITEM_BYTES) and w in formats
    if "lhs" in dtypes:
        pair, out = (dtypes["lhs"], dtypes["rhs"]), dtypes.get("out")
        # A kernel may swap its operands.
        if pairs and pair not in pairs and pair[::-1] not in pairs:
            return False
        return out is None or out in outputs or (out == "float32" and bool(fp8_outputs))
    if "output" in dtypes and dtypes["output"] not in outputs:
        return False
    if "input" in dtypes:
        targets = formats if dtypes["input"] in (options.in_dtypes or ITEM_BYTES) else set()
        if dtypes["input"] == "float32":
            targets |= fp8_outputs
        return dtypes["format"] in targets if "format" in dtypes else bool(targets)
    return True


def _compile(context: Context, lines: list[str]) -> None:
    """In batches, between which the bar moves and Ctrl-C is heard."""
    batch = 4 * len(os.sched_getaffinity(0))
    with tqdm(total=len(lines), unit="kernel", leave=False, disable=None) as bar:
        for first in range(0, len(lines), batch):
            context.compile(lines[first : first + batch])
            bar.update(min(batch, len(lines) - first))


def _plan(context: Context, shapes: list[Shape], options: argparse.Namespace) -> Plan:
    lists: tuple[list[Any], ...] = (
        pairings(options.scales or ["tensor", "row"], options.modes or ["default"]),
        list(_outputs(options.out_dtypes or ["bfloat16"], options.epilogues or ["plain"])),
        options.formats or [("e4m3fn", "e4m3fn")],
    )
    calls = [
        Matmul.of(shape, scales, mode, dtype, formats).with_epilogue(epilogue)
        for shape, (scales, mode), (dtype, epilogue), formats in product(shapes, *lists)
        if not shape.experts
    ]
    plan = Plan(context)
    for problem in grouped_problems(options, shapes, *lists):
        problem.add_to(plan)
        for dtype in options.in_dtypes or ["bfloat16"]:
            problem.add_operands_to(plan, dtype)
    for call in dict.fromkeys([*calls, *(call.with_dense_operands() for call in calls)]):
        if call.out.dtype in FORMATS:
            _add_with_fp8_outputs(plan, call)
        else:
            call.add_to(plan)
    operands = dict.fromkeys(
        operand for call in calls for operand in (call.a, call.w) if operand.dtype in FORMATS
    )
    for operand, dtype in product(operands, options.in_dtypes or ["bfloat16"]):
        x, block = Layout(operand.rows, operand.cols, dtype), BLOCKS[operand.block]
        for scaler, transposed in product(_scalers(operand), (False, True)):
            plan.quantize(x.placeholder(), block=block, scaler=scaler, transposed=transposed)
    return plan


def _outputs(dtypes: list[str], epilogues: list[str]) -> Iterator[tuple[str, str]]:
    """Each dtype with each epilogue that it can have."""
    for dtype in dtypes:
        possible = [name for name in epilogues if dtype in ITEM_BYTES or "accumulate" not in name]
        if not possible:
            raise CommandError(
                f"an output in {dtype} cannot accumulate; add plain or bias to --epilogues"
            )
        yield from ((dtype, name) for name in possible)


def _scalers(result: Layout) -> list[Scaler]:
    scalings = ("dynamic", "delayed", "static") if result.block == "tensor" else ("dynamic",)
    return [scaler_for(scaling, result.dtype) for scaling in scalings]


def _add_with_fp8_outputs(plan: Plan, call: Matmul) -> None:
    """The output is the next layer's input, so it has the blocks of this one's."""
    out = call.out._replace(block=call.a.block)
    for scaler in _scalers(out):
        replace(call, out=out).add_to(plan, scaler)
