"""What keeps a large model within memory. None of it changes the loss or its gradient."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 1 << 26  # 256 MB in float32: 441 positions of Qwen's vocabulary


def in_chunks(function: Callable[[slice], Tensor], positions: int, vocabulary: int) -> Tensor:
    """function(all positions), for one that passes through [positions, vocabulary] tensors.
    A chunk's are dropped at once, and computed again in the backward pass."""
    size = max(CHUNK_LOGITS // vocabulary, 1)
    if positions <= size:
        return function(slice(None))
    starts = range(0, positions, size)
    return torch.cat([_recomputed(function, slice(start, start + size)) for start in starts])


def checkpoint_layers(model: Any) -> None:
    """Keep only each layer's input, and run the layer again in the backward pass. The switch in
    transformers does nothing in eval mode, where we stay to keep dropout off."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(_recomputed, layer.forward)  # type: ignore[method-assign]


def _recomputed(function: Callable, *arguments: Any, **named: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*arguments, **named)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False, **named)


def trainable_copy(model: Any) -> Any:
    """Only the weights that train are copied. Under LoRA, the base is shared."""
    kept = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, memo=kept)


def frozen_copy(model: Any, bfloat16: bool) -> Any:
    snapshot = trainable_copy(model).requires_grad_(False)
    return narrow(snapshot) if bfloat16 else snapshot


def narrow(model: Any) -> Any:
    """Store frozen linear layers in bfloat16. Autocast would round them so at every use."""
    embedding = model.get_input_embeddings().weight  # the output layer may share it
    for name, layer in model.named_modules():
        frozen = isinstance(layer, torch.nn.Linear) and not layer.weight.requires_grad
        if frozen and layer.weight is not embedding and "lora_" not in name:
            layer.weight.data = layer.weight.data.to(torch.bfloat16)
    return model


@contextmanager
def _merged_adapters(model: Any, bfloat16: bool) -> Iterator[bool]:
    """For a while, plain layers that hold weight + adapter stand in for LoRA's: a GPU's decode
    step takes as long as it has operations. They are copies, since merging in place would round
    the base. In float32 they would not fit a small card. Yields whether there are any."""
    layers = [(x, name, layer) for x in model.modules() for name, layer in x.named_children()]
    replaced = [place for place in layers if bfloat16 and _is_plain_lora(place[2])]
    head = model.get_output_embeddings()
    if replaced and isinstance(head, torch.nn.Linear):  # or autocast would round it at every step
        replaced += [place for place in layers if place[2] is head]
    try:
        for parent, name, layer in replaced:
            base = getattr(layer, "base_layer", layer)
            deltas = (layer.get_delta_weight(adapter) for adapter in getattr(layer, "lora_A", ()))
            plain = torch.nn.Linear(1, 1, device="meta")
            plain.weight = torch.nn.Parameter(sum(deltas, base.weight).bfloat16(), False)
            plain.bias = base.bias
            setattr(parent, name, plain)
        yield bool(replaced)
    finally:
        for parent, name, layer in replaced:
            setattr(parent, name, layer)


def _is_plain_lora(layer: Any) -> bool:
    """Not DoRA, for one, which is more than a sum."""
    linear = isinstance(getattr(layer, "base_layer", None), torch.nn.Linear)
    return linear and not (layer.lora_variant or any(layer.lora_bias.values()))
