"""FP8 layers and models for PyTorch.

    model = fp8rt.torch.convert(model, filter=lambda layer, name: name != "lm_head")

docs/torch.md is the manual.
"""

from ._convert import convert
from ._grouped import grouped_linear
from ._layers import Linear
from ._load import load_checkpoint
from ._quantize import quantize
from ._quantized_experts import QuantizedExperts
from ._quantized_linear import QuantizedLinear
from ._report import Report
from ._scalers import Scalers
from ._state import Recipe

__all__ = [
    "Linear",
    "QuantizedExperts",
    "QuantizedLinear",
    "Recipe",
    "Report",
    "Scalers",
    "convert",
    "grouped_linear",
    "load_checkpoint",
    "quantize",
]

# Tracebacks and pickles then use the public names.
for _name in set(__all__) - {"Recipe"}:
    globals()[_name].__module__ = __name__
