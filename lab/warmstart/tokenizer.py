"""The tiny model's tokenizer. Time follows token count, so whole phrases are single tokens."""

import re
from collections import Counter
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_MAX_PIECES = 4000
SPECIAL = ["<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def any_of(words: Iterable[str]) -> str:
    return "|".join(sorted(map(re.escape, words), key=lambda word: (-len(word), word)))


def build_tokenizer(texts: Iterable[str], varying: str) -> PreTrainedTokenizerFast:
    """Each match of the pattern `varying` is a token, and so is each stretch of a line between
    them that `texts` hold more than once. Any other text falls back to bytes."""
    boundary = Regex(rf"{varying}|\n\d+\.")
    splitter = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\n[^\n]*"), "isolated"),
            pre_tokenizers.Split(boundary, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    counts = Counter(piece for text in texts for piece, _ in splitter.pre_tokenize_str(text))
    pieces = {piece for piece, count in counts.most_common(_MAX_PIECES) if count > 1}
    pieces |= set(pre_tokenizers.ByteLevel.alphabet())
    # With equal scores, a unigram model spells a text in the fewest tokens.
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in [*SPECIAL, *sorted(pieces)]]))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )
