"""Delayed scaling under transformers' Trainer."""

from types import SimpleNamespace

import pytest
import torch
from torch_support import assert_same
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerState, TrainingArguments

from fp8rt.torch import Scalers, convert
from fp8rt.transformers import ScalerCallback


def train(folder, device, resume=None, callbacks=(ScalerCallback,), **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 50}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    config._attn_implementation = "eager"
    model = convert(LlamaForCausalLM(config), "delayed")
    data = [{"input_ids": it, "labels": it} for it in torch.randint(50, (32, 12))]
    arguments = TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=device.type == "cpu",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[it() for it in callbacks])
    trainer.train(resume and str(resume))
    return model


@pytest.mark.parametrize("restores", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(device, restores, tmp_path):
    options = {"restore_callback_states_from_checkpoint": restores}
    whole = train(tmp_path / "whole", device)
    assert (whole.lm_head.scalers["input"].history > 0).sum() == 6
    resumed = train(tmp_path / "resumed", device, tmp_path / "whole/checkpoint-3", **options)
    assert_same(resumed.state_dict(), whole.state_dict())
    assert_same(Scalers(resumed).state_dict(), Scalers(whole).state_dict())


def test_a_checkpoint_without_scalers_gives_a_warning(tmp_path):
    cpu = torch.device("cpu")
    train(tmp_path, cpu, callbacks=())
    with pytest.warns(UserWarning, match="has no FP8 scalers"):
        train(tmp_path / "resumed", cpu, tmp_path / "checkpoint-3")


@pytest.mark.parametrize(
    ("was_skipped", "gradient", "entries"), [(False, 1, 1), (True, 1, 0), (False, torch.inf, 0)]
)
def test_a_skipped_step_leaves_no_history(device, was_skipped, gradient, entries):
    model, callback = convert(torch.nn.Linear(8, 8).to(device), "delayed"), ScalerCallback()
    event = SimpleNamespace(fp16=True), TrainerState(), None
    objects = {"model": model, "optimizer": SimpleNamespace(step_was_skipped=was_skipped)}
    callback.on_train_begin(*event, **objects)
    model(torch.ones(2, 8, device=device)).sum().backward()
    model.bias.grad[0] = gradient
    callback.on_pre_optimizer_step(*event, **objects)
    callback.on_step_end(*event, **objects)
    assert (model.scalers["input"].history > 0).sum() == entries
