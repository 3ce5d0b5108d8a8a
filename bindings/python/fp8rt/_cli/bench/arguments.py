"""The kinds of benchmark, and the options of each."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .. import options as shared
from ..problems import ITEM_BYTES
from .cases import CASES, RECIPES

# Each of torch.compile's processes holds a context and a problem's data on the GPU.
_MOST_WORKERS = 16


@dataclass(frozen=True)
class Kind:
    summary: str
    # The default shapes.
    on_gpu: list[str]
    on_cpu: list[str]
    # The choices of --peers. A single one needs no option.
    peers: tuple[str, ...] = ("torch", "numpy", "none")
    # Whether a shape may have two sizes.
    matrices: bool = False


KINDS = {
    "matmul": Kind("scaled matmul beside its peers", ["large", "skinny"], ["cpu"]),
    "padding": Kind("the cost of a ragged K, N or both", ["4096x4096x4096"], ["1024x1024x1024"]),
    "quantize": Kind(
        "quantizing of MxK matrices",
        ["16x4096", "1024x4096", "3072x4096", "16384x8192", "4096x4096", "4099x4091"],
        ["4096x4096"],
        matrices=True,
    ),
    "step": Kind(
        "a linear layer's training step", ["training"], ["512x512x512"], ("torch", "bf16", "none")
    ),
    "update": Kind(
        "the update of a group of delayed scalers; a shape is SCALERSxHISTORY",
        ["1000x1024"],
        ["1000x1024"],
        ("none",),
        matrices=True,
    ),
    "host": Kind(
        "the host's time for a call on PyTorch's tensors", ["128x128x128"], ["16x16x16"], ("torch",)
    ),
    "startup": Kind(
        "the first matmul of a new process", ["4096x4096x4096"], ["256x256x256"], ("none",)
    ),
}


def add_kind(kinds: shared.Commands, name: str, run: Callable[[argparse.Namespace], None]) -> None:
    kind = KINDS[name]
    parser = shared.add_command(kinds, name, kind.summary, run)
    parser.set_defaults(kind=name, bf16=False, tuned=False, config=[], cases=[], time=None)
    parser.set_defaults(scales=[], modes=[], dtype=None, workers=0, compile_limit=None)
    parser.set_defaults(peers=kind.peers[0] if len(kind.peers) == 1 else None)
    shared.add_shapes(parser)
    _add_problem(parser, name)
    _add_contenders(parser, name)
    shared.add_device(parser)
    _add_outputs(parser)


def _add_problem(parser: shared.Parser, name: str) -> None:
    if name == "quantize":
        shared.add_list(parser, "--cases", CASES, list(CASES), "+T adds the transposed output")
    elif name == "step":
        shared.add_list(parser, "--recipes", RECIPES, list(RECIPES), "of scaling", dest="cases")
        parser.set_defaults(dtype="bfloat16")
    elif name in ("matmul", "padding", "startup"):
        shared.add_scales(parser, ["tensor"])
        shared.add_modes(parser, ["default"])
    if name not in ("step", "update"):
        role = {"quantize": "input", "host": "inputs and outputs"}.get(name, "output")
        summary = f"of the {role} (default: bfloat16; CPU: float32)"
        parser.add_argument("--dtype", choices=ITEM_BYTES, help=summary)


def _add_contenders(parser: shared.Parser, name: str) -> None:
    add, peers = parser.add_argument, KINDS[name].peers
    if len(peers) > 1:
        on_cpu = "numpy" if "numpy" in peers else "none"
        summary = f"default: {on_cpu} on the CPU, and on a GPU torch if it is installed"
        add("--peers", choices=peers, help=summary)
    if name != "startup":
        add(
            "--time",
            type=shared.number(float, 0.0, 60000.0),
            metavar="MS",
            help="timed work for each contender and row (default: 40; CPU: 500)",
        )
    if name in ("matmul", "quantize", "step"):
        add("--tuned", action="store_true", help="add a column that heeds stored tuning results")
    if name == "matmul":
        add("--bf16", action="store_true", help="add a column for PyTorch's bfloat16 matmul")
        add(
            "--config",
            action="append",
            type=shared.not_empty,
            metavar="LINE",
            help="add a row with this configuration",
        )
    if name in ("quantize", "step"):
        add(
            "--workers",
            type=shared.number(int, 0, 256),
            default=min(len(os.sched_getaffinity(0)), _MOST_WORKERS),
            help="processes for torch.compile; 0 compiles in this one (default: %(default)s)",
        )
        add(
            "--compile-limit",
            type=shared.number(float, 0.0, 86400.0),
            metavar="SECONDS",
            help="go on without the settings that the workers have not compiled by then",
        )


def _add_outputs(parser: shared.Parser) -> None:
    add = parser.add_argument
    add("--format", choices=("table", "csv", "json"), default="table", help="of standard output")
    add(
        "-o",
        "--output",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="also save a .csv or .json file; may be repeated",
    )
    add("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf file")
