"""Trains a small Llama or Mixtral on Python's own manual, in bf16 and with each FP8 recipe.

Every run starts from the same weights and sees the same batches.
"""

import argparse
from pydoc_data.topics import topics
from typing import Final

import torch
import transformers
from torch import Tensor, nn

import fp8rt.torch

RECIPES: Final = ("tensor", "delayed", "row", "block")
STEPS, BATCH, LENGTH, WIDTH, HEADS = 300, 8, 32, 64, 2
FAMILIES: Final = {
    "llama": {"intermediate_size": 3 * WIDTH},
    "mixtral": {"intermediate_size": 2 * WIDTH, "num_local_experts": 4, "num_experts_per_tok": 2},
}


class Model(nn.Module):
    def __init__(self, family: str) -> None:
        super().__init__()
        config = transformers.AutoConfig.for_model(
            family,
            vocab_size=128,
            hidden_size=WIDTH,
            num_hidden_layers=2,
            num_attention_heads=HEADS,
            num_key_value_heads=HEADS,
            use_cache=False,
            **FAMILIES[family],
        )
        self.decoder = transformers.AutoModelForCausalLM.from_config(config)
        # transformers' scales suit a width in the thousands. Here they would make runs diverge by
        # more than FP8 does.
        for module in self.modules():
            if isinstance(module, (nn.Embedding, nn.Linear)):
                module.reset_parameters()

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each character from those before it."""
        with torch.autocast(text.device.type, torch.bfloat16):
            logits = self.decoder(text[:, :-1]).logits
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), text[:, 1:].flatten())


def load_text(device: torch.device) -> tuple[Tensor, Tensor]:
    """Batches to train on, and passages that are in none of them."""
    words = " ".join(dict.fromkeys(topics.values())).split()
    text = torch.tensor(list(" ".join(words).encode("ascii", "ignore")))
    passages = text.unfold(0, LENGTH + 1, LENGTH + 1)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    passages = passages[order].to(device)
    return passages[: STEPS * BATCH].unflatten(0, (STEPS, BATCH)), passages[-512:]


def make_model(recipe: fp8rt.torch.Recipe | None, device: torch.device, family: str) -> Model:
    torch.manual_seed(0)
    model: Model = Model(family).to(device)
    return model if recipe is None else fp8rt.torch.convert(model, recipe)


def train(model: Model, batches: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    scalers = fp8rt.torch.Scalers(model)
    model.train()
    for batch in batches:
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        scalers.update()


def evaluate(model: Model, passages: Tensor) -> float:
    with torch.no_grad():
        return float(model.eval()(passages))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--family", choices=FAMILIES, default="llama")
    options = parser.parse_args()
    device = torch.device(options.device)
    batches, held_out = load_text(device)
    print(f"{'recipe':8} {'held-out loss':>14} {'after ' + str(STEPS):>10} {'against bf16':>13}")
    baseline = 0.0
    for recipe in (None, *RECIPES):
        model = make_model(recipe, device, options.family)
        before = evaluate(model, held_out)
        train(model, batches)
        after = evaluate(model, held_out)
        baseline = baseline or after
        print(f"{recipe or 'bf16':8} {before:14.4f} {after:10.4f} {after / baseline - 1:+13.2%}")


if __name__ == "__main__":
    main()
