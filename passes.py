"""A batch of token lists through a transformers model: padding, caching and precision.

None of this changes a result beyond rounding. Axes: B rows, L positions, N reply tokens.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from loading import logits_of, uses_bfloat16
from settings import Settings
from worlds import InputError

Rows = list[list[int]]


@torch.no_grad()
def generate(
    model: Any, prompts: Rows, end_ids: list[int], temperature: float, settings: Settings
) -> Rows:
    """One reply per prompt, up to and including its first end token. Temperature 0 is greedy."""
    ids, attended = _pad(prompts, "left", model.device)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
    with _autocast(model, settings):
        output = model.generate(
            input_ids=ids,
            attention_mask=attended,
            cache=_read_once(model, ids[:, :-1], attended[:, :-1]),
            max_new_tokens=settings.max_new_tokens,
            eos_token_id=end_ids,
            pad_token_id=end_ids[0],
            **(sampling if temperature > 0 else {"do_sample": False}),
        )
    return [_up_to_end(row, end_ids) for row in output[:, ids.shape[1] :].tolist()]


def hidden_states(model: Any, prompts: Rows, replies: Rows, settings: Settings) -> Tensor:
    """[N, width]: for each reply token, the last layer's state at the position that predicts it.
    Prompts are padded on the left and replies on the right, so all replies start in one column."""
    length = max(len(prompt) + len(reply) for prompt, reply in zip(prompts, replies, strict=True))
    if length > getattr(model.config, "max_position_embeddings", length):  # only a teacher's can
        raise InputError(f"a teacher cannot read {length} tokens. Lower --max-prompt-tokens.")
    prompt_ids, in_prompt = _pad(prompts, "left", model.device)
    reply_ids, in_reply = _pad(replies, "right", model.device)
    # Position i predicts token i + 1, so the last token need not be fed.
    ids = torch.cat([prompt_ids, reply_ids], dim=1)[:, :-1]  # [B, L]
    attended = torch.cat([in_prompt, in_reply], dim=1)[:, :-1]
    # A checkpointed layer runs twice, and would write to a cache twice.
    recomputed = settings.gradient_checkpointing and torch.is_grad_enabled()
    cached = 0 if recomputed else prompt_ids.shape[1] - 1  # columns
    with _autocast(model, settings):
        cache = _read_once(model, ids[:, :cached], attended[:, :cached]) if cached else None
        output = _decode(model, ids[:, cached:], attended, cache=cache, use_cache=bool(cached))
    return output.last_hidden_state[:, -reply_ids.shape[1] :][in_reply.bool()]


def logits(model: Any, hidden: Tensor, settings: Settings) -> Tensor:
    with _autocast(model, settings):
        return logits_of(model, hidden).float()


def _read_once(model: Any, ids: Tensor, attended: Tensor) -> Any:
    """The rows' keys and values. A group's prompts are often equal, and are then read once."""
    distinct, copies = torch.cat([ids, attended], dim=1).unique(dim=0, return_inverse=True)
    cache = _decode(model, *distinct.chunk(2, dim=1), use_cache=True).cache
    cache.reorder_cache(copies)
    return cache


def _decode(model: Any, ids: Tensor, attended: Tensor, **options: Any) -> Any:
    """The model without its output layer. `attended` also covers what a cache holds."""
    positions = (attended.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    inputs = {"input_ids": ids, "attention_mask": attended, "position_ids": positions}
    return model.get_decoder()(**inputs, **options)


def _pad(rows: Rows, side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and a mask of the real ones. The mask comes from lengths, so no pad id is needed."""
    tensors = [torch.tensor(row) for row in rows]
    ids = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side).to(device)
    return ids.clamp(min=0), (ids >= 0).long()


def _up_to_end(row: list[int], end_ids: list[int]) -> list[int]:
    ends = [index for index, token in enumerate(row) if token in end_ids]
    return row[: ends[0] + 1] if ends else row


def _autocast(model: Any, settings: Settings) -> torch.autocast:
    enabled = uses_bfloat16(settings, model.device)
    return torch.autocast(model.device.type, torch.bfloat16, enabled=enabled)
