"""Run a command of the lab, and keep a receipt of it, as `lab compare` does for each of its runs.

    python -m benchmarks.receipt evaluate --env workshop --out runs/a

The last argument names the command's output. The receipt lies beside that, and holds the command,
the commit and the CPU seconds, for benchmarks/results.csv.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from lab.compare.arms import receipts_of
from lab.compare.jobs import current_commit


def main(words: list[str]) -> None:
    output = Path(words[-1])
    output.parent.mkdir(parents=True, exist_ok=True)
    status = subprocess.call([sys.executable, "-m", "lab", *words])
    if status != 0:
        sys.exit(status)

    times = os.times()
    receipt = {
        "command": ["lab", *words],
        "commit": current_commit(),
        "cpu_seconds": round(times.children_user + times.children_system, 1),
    }
    receipts_of(output).write_text(json.dumps(receipt) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
