"""Loads a Hugging Face chat model in FP8, teaches it one answer with LoRA, saves it and reloads it.

python finetune.py HuggingFaceTB/SmolLM2-135M-Instruct tuned
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8rt.transformers


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder; FP8 or not")
    parser.add_argument("output", type=Path, help="a folder for the FP8 model and its adapter")
    parser.add_argument("--question", default="What is fp8rt?")
    parser.add_argument("--answer", default="It is a small FP8 runtime.")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    torch.manual_seed(0)
    # Few CPUs multiply bfloat16 quickly.
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16

    def load(name: str | Path) -> Any:
        return fp8rt.transformers.from_pretrained(
            AutoModelForCausalLM, name, dtype=dtype, device_map=options.device
        )

    try:
        tokenizer, model = AutoTokenizer.from_pretrained(options.model), load(options.model)
    except (OSError, ValueError, fp8rt.Error) as problem:
        raise SystemExit(f"cannot load {options.model}: {problem}") from None
    text = options.question
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt, answer = (
        tokenizer(it, add_special_tokens=False, return_tensors="pt").input_ids.to(options.device)
        for it in (text, options.answer + tokenizer.eos_token)
    )

    def reply(model: Any) -> str:
        tokens = model.eval().generate(prompt, max_new_tokens=answer.shape[1], do_sample=False)
        return str(tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))

    print("before:", reply(model))
    model.save_pretrained(options.output / "model")
    tokenizer.save_pretrained(options.output / "model")

    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], 1e-3)
    tokens = torch.cat([prompt, answer], 1)
    labels = torch.cat([torch.full_like(prompt, -100), answer], 1)
    for step in range(options.steps):
        loss = model.train()(tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
    model.save_pretrained(options.output / "adapter")

    model = PeftModel.from_pretrained(load(options.output / "model"), options.output / "adapter")
    print("after:", reply(model))


if __name__ == "__main__":
    main()
