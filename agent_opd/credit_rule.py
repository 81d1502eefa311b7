"""Slips in what a user's credit() returns, each named before it is learnt from."""

import json
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from agent_opd.worlds import InputError
from common import Episode, turns_of

RETURN_A_PAIR = "credit() must return a pair: a dictionary from turn to Credit, and the state."


def check_result(batch: list[Episode], credits: Any, state: Any) -> None:
    if not isinstance(credits, Mapping):
        raise InputError(RETURN_A_PAIR)
    for turn in turns_of(batch):
        check_credit(credits.get(turn), len(turn.reply_ids))
    try:
        survives = json.loads(json.dumps(state)) == state
    except (TypeError, ValueError):
        survives = False
    if not survives:
        raise InputError(
            "credit(): the state is saved as JSON, so it needs text keys and plain Python "
            "values. Convert tensors and arrays with .tolist(), and use lists, not tuples."
        )


def check_credit(credit: Any, tokens: int) -> None:
    def per_token(values: Any) -> bool:
        return isinstance(values, Tensor) and values.shape == (tokens,)

    if not per_token(getattr(credit, "advantages", None)):
        raise InputError(
            "credit() must give every turn a Credit whose advantages are a tensor with one "
            "value per reply token. common.uniform_credit(turn, advantage) makes one."
        )
    if not (credit.teacher_logprobs is None or per_token(credit.teacher_logprobs)):
        raise InputError(
            "credit(): teacher_logprobs must be a tensor with one value per reply token, as "
            "score() gives for that turn."
        )
    for name in ("advantages", "teacher_logprobs", "importance", "weight"):
        if getattr(getattr(credit, name), "requires_grad", False):
            raise InputError(f"credit(): {name} must not need a gradient. Use .detach().")
    if not credit.advantages.isfinite().all():
        raise InputError(
            "credit() gave advantages that are NaN or infinite. Look for a division by 0, such as "
            "by the deviation of a group whose rewards tie."
        )
    numbers = {f"the diagnostic {name}": value for name, value in credit.diagnostics.items()}
    for name, value in (numbers | {"importance": credit.importance}).items():
        try:
            math.isfinite(value)  # takes whatever stands for one number
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"credit(): {name} must be a number.") from None
