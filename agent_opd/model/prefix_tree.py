"""The fast path through a model: text that several sequences begin with is read only once.

Turns have much text in common: the role, the task, often the whole prompt. So we lay them out as a
*prefix tree*, in which "a b c" and "a b d" become the single row "a b c d". Each token keeps the
position that it had in its own sequence, and the attention mask lets it see only its ancestors:

    token      a  b  c  d
    position   0  1  2  2        d sees a, b and itself, but not c.

The results are those of Policy.hidden_states() in common.py, up to rounding.
In shapes, R counts rows, L the places in a row, H the hidden state's size, and N reply tokens.
"""

from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from agent_opd.model import kv_cache, tiny_forward

# Recurrent layers, sliding windows and distance biases go by a token's place in its row, and would
# be wrong in a tree. So only the architectures that we test get one.
ARCHITECTURES = ("gpt2", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3")

# transformers 5.24 renamed the argument that takes a KV cache.
_MINOR_VERSION = int(transformers.__version__.split(".")[1])
_CACHE_ARGUMENT = "cache" if _MINOR_VERSION >= 24 else "past_key_values"


def supports(model: Any) -> bool:
    has_sliding_window = getattr(model.config, "sliding_window", None)
    return model.config.model_type in ARCHITECTURES and not has_sliding_window


def hidden_states(model: Any, prompts: list[list[int]], replies: list[list[int]]) -> Tensor:
    """Run the transformer, and return the [N, H] hidden states that predict reply tokens."""
    # The state at position i predicts token i + 1, so a sequence's last token need not be read.
    sequences = [(prompt + reply)[:-1] for prompt, reply in zip(prompts, replies, strict=True)]
    tree = _build_tree(model, sequences)

    predicting = []
    for prompt, path in zip(prompts, tree.paths, strict=True):
        predicting += path[len(prompt) - 1 :]
    places = torch.tensor(predicting, device=model.device)  # [N]

    decoder = model.get_decoder()
    if tiny_forward.supports(model):
        return tiny_forward.hidden_states(decoder, tree.inputs, places)
    hidden = decoder(**tree.inputs, use_cache=False).last_hidden_state  # [R, L, H]
    return hidden.flatten(0, 1)[places]


def prompt_cache(model: Any, prompts: list[list[int]], bfloat16: bool) -> dict[str, Any]:
    """Return the argument for generate() that holds the prompts' KV cache, padded on the left.
    It leaves out each prompt's last token, which generate() reads to sample the first new one."""
    tree = _build_tree(model, [prompt[:-1] for prompt in prompts])
    cache = kv_cache.new_cache(bfloat16)
    decoder = model.get_decoder()
    if tiny_forward.supports(model):
        tiny_forward.fill_cache(decoder, tree.inputs, cache)
    else:
        decoder(**tree.inputs, **{_CACHE_ARGUMENT: cache}, use_cache=True)

    # Give each prompt a row of its own. The padding copies place 0, which generate() masks out.
    longest = max(len(path) for path in tree.paths)
    padded = np.array([[0] * (longest - len(path)) + path for path in tree.paths])
    places = torch.from_numpy(padded).to(model.device)  # [prompts, longest]
    row_length = tree.inputs["input_ids"].shape[1]
    rows = places // row_length
    columns = places % row_length
    for layer in cache.layers:  # [R, heads, L, size] becomes [prompts, heads, longest, size].
        layer.rearrange(rows, columns)
    return {_CACHE_ARGUMENT: cache}


@dataclass
class _Tree:
    inputs: dict[str, Tensor]  # the model's arguments
    paths: list[list[int]]  # for each sequence, the places of its tokens among all R · L


@dataclass
class _Layout:
    rows: list[list[int]]  # the indices of the sequences in each row
    row_length: int  # L


def _build_tree(model: Any, sequences: list[list[int]]) -> _Tree:
    """In sorted order, each sequence adds the tokens that it does not share with the one before."""
    ordered = sorted({tuple(sequence) for sequence in sequences})
    shared_lengths = [0] + [len(commonprefix(pair)) for pair in pairwise(ordered)]
    lengths = [len(sequence) for sequence in ordered]
    layout = _cheapest_layout(lengths, shared_lengths, model.config.hidden_size)

    shape = (len(layout.rows), layout.row_length)
    size = shape[0] * shape[1]
    tokens = np.zeros(size, dtype=np.int64)
    positions = np.zeros(size, dtype=np.int64)
    last_descendant = np.arange(size)  # A token's descendants lie between it and this place.
    path_of = {}
    for row_number, row in enumerate(layout.rows):
        path: list[int] = []
        start = row_number * layout.row_length
        for index in row:
            sequence = ordered[index]
            shared = path[: shared_lengths[index]]  # This is empty for a row's first sequence.
            end = start + len(sequence) - len(shared)
            tokens[start:end] = sequence[len(shared) :]
            positions[start:end] = np.arange(len(shared), len(sequence))
            path = shared + list(range(start, end))
            last_descendant[path] = end - 1
            path_of[sequence] = path
            start = end

    inputs = {
        "input_ids": torch.from_numpy(tokens).view(shape).to(model.device),
        "position_ids": torch.from_numpy(positions).view(shape).to(model.device),
        "attention_mask": _mask(torch.from_numpy(last_descendant).view(shape).to(model.device)),
    }
    return _Tree(inputs, [path_of[tuple(sequence)] for sequence in sequences])


def _mask(last_descendant: Tensor) -> Tensor:
    """Build the [R, 1, L, L] mask under which a token sees only itself and its ancestors."""
    row_length = last_descendant.shape[1]
    key = torch.arange(row_length, device=last_descendant.device)  # [L] the columns of a row
    query = key[:, None]  # [L, 1]
    causal = torch.where(key <= query, 0.0, -torch.inf)  # [L, L], the same for every row
    # A key is seen only up to the end of its branch. Places count through all rows, so the
    # remainder gives the column of that end.
    branch_end = last_descendant % row_length  # [R, L]
    is_in_branch = query <= branch_end[:, None, None, :]  # [R, 1, L, L]
    return torch.where(is_in_branch, causal, -torch.inf)


def _cheapest_layout(lengths: list[int], shared_lengths: list[int], hidden_size: int) -> _Layout:
    """Try several limits on a row's length. Longer rows share more, but attention costs more."""
    limits = [int(max(lengths) * 1.3**step) for step in range(11)]
    layouts = [_fill_rows(lengths, shared_lengths, limit) for limit in limits]
    return min(layouts, key=lambda layout: _cost(layout, hidden_size))


def _cost(layout: _Layout, hidden_size: int) -> int:
    """Attention costs as much as the rest of a layer once a row has about 4 · H tokens."""
    token_count = len(layout.rows) * layout.row_length
    return token_count * (4 * hidden_size + layout.row_length)


def _fill_rows(lengths: list[int], shared_lengths: list[int], limit: int) -> _Layout:
    """Put the sorted sequences into rows, and begin a new row when one would pass the limit."""
    rows = [[0]]
    row_lengths = [lengths[0]]
    for index in range(1, len(lengths)):
        new_tokens = lengths[index] - shared_lengths[index]
        if row_lengths[-1] + new_tokens <= limit:
            rows[-1].append(index)
            row_lengths[-1] += new_tokens
        else:
            rows.append([index])
            row_lengths.append(lengths[index])
    return _Layout(rows, max(row_lengths))
