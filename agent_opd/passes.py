"""A batch of token lists through a transformers model: packing, caching and precision.

Turns have much text in common: the role, the task, earlier results, often the whole prompt. So
they are laid out as a *prefix tree*, in which a beginning that several share is read once.
None of this changes a result beyond rounding. Axes: R rows, L positions, N reply tokens.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria

from agent_opd import console, memory
from agent_opd.chat import Chat
from agent_opd.loading import is_out_of_memory, logits_of, uses_bfloat16
from agent_opd.settings import Settings
from agent_opd.worlds import InputError

Rows = list[list[int]]
_TREE_ARCHITECTURES = ("gpt2", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3")
_CACHE = "cache" if Version(transformers.__version__).release >= (5, 24) else "past_key_values"
_ACTION_END = re.compile("</(?:action|search|answer|python)>")


class _Sampled(list[int]):
    """A reply's ids, with the log-probabilities that they were drawn with."""

    logprobs: Tensor
    as_trained = True  # False if they came from merged adapters, which round otherwise
    complete = False  # it was stopped after its action, and so has no end token


def _set_sampling_defaults_aside(model: Any) -> Any:
    """generate() fills unset options from the model's own (top-k, top-p, repetition penalty), but
    we must sample from the very distribution that we score. Returns them."""
    own, model.generation_config = model.generation_config, transformers.GenerationConfig()
    return own


class _Sampler:
    """Replies to any number of prompts, in parts as large as memory allows."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self.limit: int | None = None  # of a part, if memory has set one; a run records it

    def batch(self, settings: Settings) -> int:
        return min(self.limit or settings.rollout_batch, settings.rollout_batch)

    def __call__(self, model: Any, prompts: Rows, temperature: float, settings: Settings) -> Rows:
        replies: Rows = []
        decode = self._chat.decode if settings.stop_at_action else None
        while part := prompts[len(replies) :][: self.limit]:
            try:
                replies += generate(model, part, self._chat.end_ids, temperature, settings, decode)
            except Exception as error:
                if len(part) == 1 or not is_out_of_memory(error):
                    raise
                self.limit = len(part) // 2
                console.say(f"Out of memory. Going on with a rollout batch of {self.limit}.")
        return replies


class _AfterAction(StoppingCriteria):
    """Stops a reply once it has closed an action outside a thought."""

    def __init__(self, decode: Callable[[list[int]], str], start: int) -> None:
        self._decode, self._start = decode, start
        self.lengths: dict[int, int] = {}  # of the stopped replies, by row

    def __call__(self, ids: Any, scores: Any, **_: Any) -> Any:
        for row, token in enumerate(ids[:, -1].tolist()):
            if row not in self.lengths and ">" in self._decode([token]):
                reply = ids[row, self._start :].tolist()
                said = re.sub("(?s)<think>.*?(</think>|$)", "", self._decode(reply))
                self.lengths |= {row: len(reply)} if _ACTION_END.search(said) else {}
        return torch.tensor([row in self.lengths for row in range(len(ids))], device=ids.device)


class _Recorder(LogitsProcessor):
    """Notes each sampled token's log-probability, which saves a pass to compute it again."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._latest: Tensor | None = None  # [prompts, vocabulary]
        self.columns: list[Tensor] = []

    def __call__(self, ids: Tensor, logits: Any) -> Any:
        self.note(ids)
        self._latest = (logits / self._temperature).log_softmax(dim=-1)
        return logits

    def note(self, ids: Tensor) -> None:
        if self._latest is not None:
            self.columns.append(self._latest.gather(-1, ids[:, -1:]))


@torch.no_grad()
def generate(
    model: Any,
    prompts: Rows,
    end_ids: list[int],
    temperature: float,
    settings: Settings,
    _decode: Callable[[list[int]], str] | None = None,
) -> Rows:
    """One reply per prompt, up to and including its first end token or, with `_decode`, the end
    of its action. Temperature 0 is greedy."""
    ids, attended = _pad(prompts, "left", model.device)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
    recorder = _Recorder(settings.temperature)
    stops = [_AfterAction(_decode, ids.shape[1])] if _decode else []
    bfloat16 = uses_bfloat16(settings, model.device)
    with memory._merged_adapters(model, bfloat16) as merged, _autocast(model, settings):
        output = model.generate(
            input_ids=ids,
            attention_mask=attended,
            **{_CACHE: _read_once(model, prompts)},
            stopping_criteria=stops,
            logits_processor=LogitsProcessorList([recorder]),
            max_new_tokens=settings.max_new_tokens,
            eos_token_id=end_ids,
            pad_token_id=end_ids[0],
            **(sampling if temperature > 0 else {"do_sample": False}),
        )
    recorder.note(output)
    logprobs, stopped = torch.cat(recorder.columns, dim=1).cpu(), stops[0].lengths if stops else {}
    replies: Rows = []
    for row, tokens in enumerate(output[:, ids.shape[1] :].tolist()):
        replies.append(reply := _Sampled(_up_to_end(tokens[: stopped.get(row)], end_ids)))
        reply.logprobs = logprobs[row, : len(reply)].clone()
        reply.as_trained, reply.complete = not merged, row in stopped
    return replies


def _known_logprobs(replies: Rows) -> list[Tensor]:
    """Each reply's, if `generate` noted them all as scoring would. Otherwise none."""
    known = [x.logprobs for x in replies if isinstance(x, _Sampled) and x.as_trained]
    return known if len(known) == len(replies) else []


def _rounding_noise(policy: Any, turns: list[Any]) -> float:
    """The largest mean gap that rounding alone gives a turn, found by scoring some again in other
    company than they were sampled in. The weights must not have moved. It is 0 in float32."""
    if not uses_bfloat16(policy.settings, policy.model.device):
        return 0.0
    some = turns[:: len(turns) // 32 + 1]
    again = zip(some, policy.score(some), strict=True)
    return max((logprobs - turn.logprobs).abs().mean().item() for turn, logprobs in again)


def hidden_states(model: Any, prompts: Rows, replies: Rows, settings: Settings) -> Tensor:
    """[N, width]: for each reply token, the last layer's state at the position that predicts it."""
    hidden, _, copies = _predictions(model, prompts, replies, settings)
    return hidden[copies]


def _predictions(
    model: Any, prompts: Rows, replies: Rows, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """The same without repeats: states, the token after each, and [N] indices into both."""
    pairs = list(zip(prompts, replies, strict=True))
    length = max(len(prompt) + len(reply) for prompt, reply in pairs)
    if length > getattr(model.config, "max_position_embeddings", length):  # only a teacher's can
        raise InputError(f"a teacher cannot read {length} tokens. Lower --max-prompt-tokens.")
    # Position i predicts token i + 1, so the last token need not be fed.
    tree = _tree(model, [(prompt + reply)[:-1] for prompt, reply in pairs])
    with _autocast(model, settings):
        hidden = model.get_decoder()(**tree.inputs, use_cache=False).last_hidden_state
    predictions = [
        prediction
        for (prompt, reply), path in zip(pairs, tree.paths, strict=True)
        for prediction in zip(path[len(prompt) - 1 :], reply, strict=True)
    ]
    numbers: dict[tuple[int, int], int] = {}
    copies = [numbers.setdefault(prediction, len(numbers)) for prediction in predictions]
    places, tokens = torch.tensor(list(numbers), device=hidden.device).T
    return hidden.flatten(0, 1)[places], tokens, torch.tensor(copies, device=hidden.device)


def logits(model: Any, hidden: Tensor, settings: Settings) -> Tensor:
    with _autocast(model, settings):
        return logits_of(model, hidden).float()


def _read_once(model: Any, prompts: Rows) -> Any:
    """Keys and values of all but each prompt's last token, as if read with padding on the left."""
    if not _follows_mask(model):
        return None
    tree = _tree(model, [prompt[:-1] for prompt in prompts])
    cache = getattr(model.get_decoder()(**tree.inputs, use_cache=True), _CACHE)
    places, _ = _pad(tree.paths, "left", model.device)
    columns = tree.inputs["input_ids"].shape[1]
    for layer in cache.layers:  # [R, heads, L, size] -> [prompts, heads, longest, size]
        layer.keys, layer.values = (
            x[places // columns, :, places % columns].transpose(1, 2).contiguous()
            for x in (layer.keys, layer.values)
        )
    return cache


@dataclass
class _Tree:
    inputs: dict[str, Tensor]  # for the model
    paths: Rows  # per sequence: where its tokens stand in the flattened [R · L]


def _tree(model: Any, sequences: Rows) -> _Tree:
    """Sorted, each sequence adds to its row what it does not share with the one before. A token
    keeps its position in its own sequence, and attends only to its ancestors."""
    if not _follows_mask(model):  # a row each; padding on the right is never attended to
        ids, attended = _pad(sequences, "right", model.device)
        starts = range(0, ids.numel(), ids.shape[1])
        paths = [[*range(at, at + len(x))] for at, x in zip(starts, sequences, strict=True)]
        return _Tree({"input_ids": ids, "attention_mask": attended}, paths)

    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    ordered = [sequences[index] for index in order]
    shared = [0, *(len(commonprefix(pair)) for pair in pairwise(ordered))]
    width = model.config.hidden_size
    rows, columns = _cheapest_rows(list(map(len, ordered)), shared, width)

    ids, positions = torch.zeros(2, len(rows) * columns, dtype=torch.long)
    last_child = torch.arange(len(ids))  # the last token that descends from each
    paths = [[] for _ in sequences]
    for number, row in enumerate(rows):
        path, free = list[int](), number * columns
        for k in row:
            path = path[: shared[k]]
            new = slice(free, free := free + len(ordered[k]) - len(path))
            ids[new] = torch.tensor(ordered[k][len(path) :])
            positions[new] = torch.arange(len(path), len(ordered[k]))
            paths[order[k]] = path = path + [*range(new.start, new.stop)]
            last_child[path] = free - 1
    ids, positions, last_child, place = (
        x.view(len(rows), columns).to(model.device)
        for x in (ids, positions, last_child, torch.arange(len(ids)))
    )
    query = place[:, None, :, None]
    sees = (place[:, None, None] <= query) & (query <= last_child[:, None, None])  # [R, 1, L, L]
    mask = torch.where(sees, 0.0, -torch.inf)
    return _Tree({"input_ids": ids, "position_ids": positions, "attention_mask": mask}, paths)


def _cheapest_rows(lengths: list[int], shared: list[int], width: int) -> tuple[Rows, int]:
    """The sequences of each row, and the longest row's length. A longer row shares more, but
    attention costs as much as the rest of a layer once a row has about 4 · width tokens."""

    def fill(limit: int) -> tuple[Rows, int]:
        rows, sizes = [[0]], [lengths[0]]
        for k in range(1, len(lengths)):
            if sizes[-1] + lengths[k] - shared[k] <= limit:
                rows[-1].append(k)
                sizes[-1] += lengths[k] - shared[k]
            else:
                rows.append([k])
                sizes.append(lengths[k])
        return rows, max(sizes)

    layouts = (fill(int(max(lengths) * 1.1**step)) for step in range(30))
    return min(layouts, key=lambda x: len(x[0]) * x[1] * (4 * width + x[1]))


def _follows_mask(model: Any) -> bool:
    """Recurrent layers, sliding windows and distance biases go by a token's place in its row, and
    would be wrong in a tree. So only architectures that we test get one."""
    windowed = getattr(model.config, "sliding_window", None)
    return model.config.model_type in _TREE_ARCHITECTURES and not windowed


def _pad(rows: Rows, side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and a mask of the real ones. The mask comes from lengths, so no pad id is needed."""
    tensors = [torch.tensor(row) for row in rows]
    ids = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)
    if _lacks_flash_attention(device):  # with no padding, it would get the slowest attention kernel
        ids = torch.nn.functional.pad(ids, (1, 0) if side == "left" else (0, 1), value=-1)
    return ids.clamp(min=0).to(device), (ids >= 0).long().to(device)


def _lacks_flash_attention(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8


def _up_to_end(row: list[int], end_ids: list[int]) -> list[int]:
    ends = [index for index, token in enumerate(row) if token in end_ids]
    return row[: ends[0] + 1] if ends else row


def _autocast(model: Any, settings: Settings) -> torch.autocast:
    enabled = uses_bfloat16(settings, model.device)
    return torch.autocast(model.device.type, torch.bfloat16, enabled=enabled)
