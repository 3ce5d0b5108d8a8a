"""Hugging Face's models and `Trainer` in FP8.

    model = fp8rt.transformers.from_pretrained(AutoModelForCausalLM, "Qwen/Qwen3-8B-FP8")

docs/transformers.md is the manual.
"""

from ._callback import ScalerCallback
from ._pretrained import from_pretrained

__all__ = ["ScalerCallback", "from_pretrained"]

# Tracebacks and pickles then use the public names.
for _each in (ScalerCallback, from_pretrained):
    _each.__module__ = __name__
