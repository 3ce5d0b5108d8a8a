"""PyTorch's own modules that read a linear layer's weight instead of calling the layer."""

from collections.abc import Set

import torch

# What checkpoint_wrapper adds to a module's name, but not to the keys of its state_dict.
CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module"


def bypassed_layers(model: torch.nn.Module) -> set[torch.nn.Module]:
    """Those that are never called, so that converting them would change nothing but their name."""
    attentions = (each for each in model.modules() if isinstance(each, torch.nn.MultiheadAttention))
    return {attention.out_proj for attention in attentions}


def disable_fused_paths(model: torch.nn.Module, layers: Set[torch.nn.Module]) -> None:
    """For inference an encoder has one kernel for a whole block, which would skip `layers`."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            if not layers.isdisjoint(module.children()):
                # It serves only to choose that kernel; `activation` is what runs otherwise.
                module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder) and not layers.isdisjoint(
            module.modules()
        ):
            module.use_nested_tensor = False
