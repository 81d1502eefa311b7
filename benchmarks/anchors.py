"""Time to find similar anchors among real search results, against difflib alone.

python -m benchmarks.anchors --searchqa FOLDER

Each episode searches three times, for a few words of one question and of what it was last shown.
"""

import random
import time
from difflib import SequenceMatcher

import tyro

import common
from chat import Prompt
from envs import SearchQA


def _episode(env: SearchQA, rng: random.Random) -> common.Episode:
    episode = common.Episode(env.tasks("test")[0], group=0)
    seen = env.reset(episode.task)
    for _ in range(4):
        words = [*episode.task.text.split(), *rng.choices(seen.text.split(), k=4)]
        action = f"<search>{' '.join(rng.choices(words, k=3))}</search>"
        outcome = env.step(action)
        episode.turns.append(common.Turn(seen, Prompt("", "", []), [], "", action, True, outcome))
        seen = outcome
    return episode


def _by_difflib(batch: list[common.Episode], similarity: float) -> list[int]:
    known, numbers = dict[str, int](), []
    for text in (turn.observation.text for turn in common.turns_of(batch)):
        alike = (x for x in known if SequenceMatcher(None, text, x).ratio() >= similarity)
        numbers.append(known.setdefault(next(alike, text), len(known)))
    return numbers


def main(searchqa: str, group_sizes: tuple[int, ...] = (8, 80), similarity: float = 0.9) -> None:
    env, rng = SearchQA(searchqa), random.Random(0)
    for size in group_sizes:
        batch, began = [_episode(env, rng) for _ in range(size)], time.process_time()
        ours, middle = common.anchors(batch, similarity), time.process_time()
        assert ours == _by_difflib(batch, similarity)
        slow = time.process_time() - middle
        print(
            f"A group of {size}: the same {max(ours) + 1} anchors in "
            f"{(middle - began) / slow:.3f} of difflib's {slow:.1f} s."
        )


if __name__ == "__main__":
    tyro.cli(main)
