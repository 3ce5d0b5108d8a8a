"""The ways to quantize a matrix, and a layer's recipes, by the names that the options use."""

from dataclasses import dataclass
from typing import Literal

EPSILON = 1e-6
HISTORY = 1024
LARGEST = {"e4m3fn": 448.0, "e5m2": 57344.0}
# It multiplies MXFP8 only on Blackwell and MI350, with swizzled scales.
NO_MX_PEER = "torch is not timed on MXFP8"


@dataclass(frozen=True)
class Case:
    scaling: str
    block: str = "tensor"
    transposed: bool = False


STATIC = "static"
CASES = {STATIC: Case("static")} | {
    name + suffix: Case(scaling, block, bool(suffix))
    for name, scaling, block in [
        ("dynamic", "dynamic", "tensor"),
        ("delayed", "delayed", "tensor"),
        *((block, "dynamic", block) for block in ("row", "1x32", "1x128", "128x128")),
    ]
    for suffix in ("", "+T")
}


@dataclass(frozen=True)
class FusedCase:
    # SwiGLU, or else RMSNorm.
    is_gated: bool
    block: Literal["row", "1x128"]


FUSED_CASES = {
    "rms+row": FusedCase(False, "row"),
    "rms+1x128": FusedCase(False, "1x128"),
    "swiglu+row": FusedCase(True, "row"),
    "swiglu+1x128": FusedCase(True, "1x128"),
}


@dataclass(frozen=True)
class Recipe:
    # A key of SCALES, which is also the library's name for the recipe.
    scales: str
    delayed: bool = False

    @property
    def formats(self) -> tuple[str, str, str]:
        """Of the input, the weight and the output's gradient."""
        return "e4m3fn", "e4m3fn", "e5m2" if self.scales == "tensor" else "e4m3fn"


RECIPES = {
    "dynamic": Recipe("tensor"),
    "delayed": Recipe("tensor", delayed=True),
    "row": Recipe("row"),
    "block": Recipe("block"),
    "mx": Recipe("mx"),
}
