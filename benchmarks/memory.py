"""A run's memory estimate beside its measured peak, and the estimates for the Qwen presets.

python -m benchmarks.memory --env searchqa --model runs/start --updates 2

With flags, it trains grpo.py with them in this process. Without, it prints the Qwen models' table.
"""

import sys
import tempfile
from dataclasses import replace

import psutil

import grpo
from agent_opd import estimate, loading
from agent_opd.estimate import GIB
from agent_opd.settings import make_settings, parse_settings
from lab.check.command import peak_bytes
from lab.check.stand_in import SHAPES

_ENVS = ("alfworld", "webshop", "searchqa", "python")
_COLUMNS = (("gpu", 16, True), ("gpu", 16, False), ("paper", 16, True), ("paper", 0, True))


def measure(flags: list[str]) -> None:
    """On a CPU, the peak is the process's, less what it held before the model was loaded."""
    settings = parse_settings(grpo.Settings, flags)
    device, plan, noted = loading.choose_device(settings.device), estimate.plan, []

    def noting(*arguments):  # type: ignore[no-untyped-def]
        noted.append((plan(*arguments), psutil.Process().memory_info().rss))
        return noted[0][0]

    estimate.plan = noting
    with tempfile.TemporaryDirectory() as folder:
        grpo.main(replace(settings, out=folder))
    needs, before = noted[0]
    peak = peak_bytes(device) - before * (device.type == "cpu")
    print(f"Measured {peak / GIB:.2f} GiB; the estimate is {needs.peak / peak:.2f} times that.")


def table() -> None:
    for name, config in SHAPES.items():
        for preset, rank, bfloat16 in _COLUMNS:
            every = (make_settings(grpo.Settings, preset, env=x, rollout_batch=8) for x in _ENVS)
            found = [estimate.needs(config, settings, bfloat16, rank) for settings in every]
            print(
                f"{name} {preset}, rank {rank}, bfloat16 {bfloat16}: "
                f"{found[0].peak / GIB:.1f} GiB on ALFWorld, at most "
                f"{max(x.peak for x in found) / GIB:.1f}; disk {found[0].disk / GIB:.0f}"
            )


if __name__ == "__main__":
    measure(sys.argv[1:]) if sys.argv[1:] else table()
