"""FP8 layers and models for PyTorch.

    model = fp8rt.torch.convert(model, filter=lambda layer, name: name != "lm_head")

docs/torch.md is the manual.
"""

from ._convert import convert
from ._grouped import grouped_linear
from ._layers import Linear
from ._load import load_checkpoint
from ._quantized_linear import QuantizedLinear
from ._report import Report
from ._scalers import Scalers
from ._state import Recipe

__all__ = [
    "Linear",
    "QuantizedLinear",
    "Recipe",
    "Report",
    "Scalers",
    "convert",
    "grouped_linear",
    "load_checkpoint",
]

# Tracebacks and pickles then use the public names.
for _each in (Linear, QuantizedLinear, Report, Scalers, convert, grouped_linear, load_checkpoint):
    _each.__module__ = __name__
