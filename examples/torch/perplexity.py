"""Converts a Hugging Face language model to FP8, and prints perplexity and time before and after.

python perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt
"""

import argparse
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fp8rt.torch


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument(
        "--recipes", nargs="+", choices=["tensor", "row", "block"], default=["row", "block"]
    )
    parser.add_argument("--tokens", type=int, default=8192, help="the most to read")
    parser.add_argument("--context", type=int, default=512, help="tokens in each window")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if min(options.tokens, options.context) < 2:
        parser.error("--tokens and --context must be at least 2")
    try:
        options.text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as problem:
        parser.error(f"cannot read {options.text}: {problem}")
    return options


def perplexity(model: Any, windows: Sequence[Tensor]) -> float:
    with torch.inference_mode():
        losses = [model(each[None], labels=each[None], use_cache=False).loss for each in windows]
    counts = [len(each) - 1 for each in windows]
    total = sum(float(loss) * count for loss, count in zip(losses, counts, strict=True))
    return math.exp(total / sum(counts))


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    device = torch.device(options.device)
    try:
        config = AutoConfig.from_pretrained(options.model)
    except (OSError, ValueError) as problem:
        raise SystemExit(f"cannot load {options.model}: {problem}") from None
    if options.context > getattr(config, "max_position_embeddings", options.context):
        raise SystemExit(f"--context must be at most {config.max_position_embeddings} here")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text, truncation=True, max_length=options.tokens).input_ids
    if len(tokens) < 2:
        raise SystemExit("the text has fewer than 2 tokens, so there is nothing to predict")
    windows = torch.tensor(tokens, device=device).split(options.context)
    windows = [each for each in windows if len(each) > 1]
    # Most CPUs have no fast bfloat16.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    head = model.get_output_embeddings()

    print(f"{options.model}, {len(tokens)} tokens, on {device}")
    print(f"{'recipe':9} {'perplexity':>10} {'change':>8} {'seconds':>8}")
    baseline = 0.0
    for recipe in (None, *options.recipes):
        if recipe is not None:
            # The head's errors would reach the logits undamped.
            fp8rt.torch.convert(model, recipe, filter=lambda layer, _: layer is not head)
        if device.type != "cpu":
            perplexity(model, [windows[0], windows[-1]])  # Compiles the kernels.
        start = time.perf_counter()
        found = perplexity(model, windows)
        seconds = time.perf_counter() - start
        baseline = baseline or found
        name = recipe or str(dtype).removeprefix("torch.")
        print(f"{name:9} {found:10.3f} {found / baseline - 1:+8.2%} {seconds:8.2f}")


if __name__ == "__main__":
    main()
