"""Time each kind of documented command at its usual size, and at ten times that.

    python -m benchmarks.commands [--games FOLDER] [--questions FOLDER] [WORD ...]

With words, only the commands that contain one of them run. --games names the folder of ALFWorld's
official games, which are otherwise fetched. --questions adds a run on a Search-QA data folder.

The times are by the clock, so leave a core idle. If one grows more than tenfold, the command has a
step that does not scale. Memory should hardly grow, since a run works through its batch in parts.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

# All updates of a run cost about the same. So only the first command below gets more updates. The
# other training commands run a single update, and get more tasks in it.
ONE_UPDATE = "--preset laptop --updates 1 --eval-tasks 8 --seed 7 --out {out} --tasks-per-update"
OFFICIAL = "--env alfworld --data {games} --model models/alfworld-real"
WARM_START = "-m lab warmstart --env workshop --seed 7 --out {out}"

# Each command ends with a flag, and the number after the colon is that flag's usual value.
# {first} is the run folder of the first command. A command that reads it cannot run without that.
SIZES = {
    "grpo.py --env workshop --preset laptop --seed 7 --out {first} --updates": 40,
    "-m lab report {first} --update": 1,
    "-m lab evaluate --model {first}/model --out {out} --repeats": 2,
    "-m lab audit {first} --start --rollouts": 10,
    "grpo.py --resume --out {first} --updates": 41,
    f"grpo.py --env alfworld {ONE_UPDATE}": 32,
    f"sdar.py --env alfworld {ONE_UPDATE}": 32,
    f"smrc_sd.py --env alfworld {ONE_UPDATE}": 32,
    f"graphopd.py --env alfworld {ONE_UPDATE}": 32,
    f"uniopsd.py --env alfworld {ONE_UPDATE}": 32,
    f"grpo.py --env webshop {ONE_UPDATE}": 12,
    f"grpo.py --env searchqa {ONE_UPDATE}": 16,
    # The tiny model spells real passages letter by letter, so these prompts are the longest.
    # The usual 16 tasks would take minutes, so this command starts from 2.
    f"grpo.py --env searchqa --data {{questions}} {ONE_UPDATE}": 2,
    f"grpo.py --env python {ONE_UPDATE}": 32,
    f"-m recipes.opd {OFFICIAL} --teacher-model models/alfworld-real {ONE_UPDATE}": 64,
    "-m lab compare grpo.py --env workshop --preset laptop --updates 10 --out {out} --seeds": 2,
    f"-m lab teacher {OFFICIAL} --scripts smrc_sd.py --eval-split train --tasks": 48,
    f"{WARM_START} --steps": 200,
    # These two usually take 1,200 steps, which is their larger size here.
    f"-m lab warmstart {OFFICIAL} --no-reading --out {{out}} --steps": 120,
    f"{WARM_START} --scripts benchmarks/hint_rule.py --steps": 120,
}


@dataclass
class Cost:
    seconds: float
    memory: int  # the peak of the command's main process, in the system's unit


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--games", default="official")
    parser.add_argument("--questions")
    parser.add_argument("words", nargs="*", default=[""])
    options = parser.parse_args()

    print("  usual  tenfold   time  memory  command")
    with tempfile.TemporaryDirectory() as scratch:
        for number, (command, size) in enumerate(SIZES.items()):
            if not any(word in command for word in options.words):
                continue
            if "{questions}" in command and not options.questions:
                continue
            costs = []
            for scale in (1, 10):
                places = {
                    "first": Path(scratch, f"first-{scale}"),
                    "out": Path(scratch, f"{number}-{scale}"),
                    "games": options.games,
                    "questions": options.questions,
                }
                words = [word.format(**places) for word in shlex.split(command)]
                costs.append(measure([*words, str(scale * size)]))
            usual, tenfold = costs
            print_row(f"{command} {size}", usual, tenfold)


def measure(words: list[str]) -> Cost:
    start = time.perf_counter()
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen([sys.executable, *words], env=one_thread, stdout=subprocess.DEVNULL)
    _pid, status, usage = os.wait4(process.pid, 0)  # Unlike wait(), this also gives the memory.
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"This command failed: python {shlex.join(words)}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss)


def print_row(command: str, usual: Cost, tenfold: Cost) -> None:
    seconds = f"{usual.seconds:5.0f} s {tenfold.seconds:6.0f} s"
    time_ratio = tenfold.seconds / usual.seconds
    memory_ratio = tenfold.memory / usual.memory
    print(f"{seconds} {time_ratio:5.1f}× {memory_ratio:6.1f}×  {command}", flush=True)


if __name__ == "__main__":
    main()
