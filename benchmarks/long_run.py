"""Does a long run leak? Watch a laptop run's memory, child processes and open files.

python -m benchmarks.long_run
"""

import statistics
import subprocess
import sys
import tempfile

import psutil
import tyro


def main(script: str = "graphopd", env: str = "alfworld", updates: int = 200) -> None:
    samples = []
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", script, "--preset", "laptop", "--env", env, "--out", out]
        command += ["--updates", str(updates), "--eval-every", "25"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
            process = psutil.Process(run.pid)
            for line in run.stdout or ():
                if line.startswith("update"):
                    children = len(process.children(recursive=True))
                    samples.append((process.memory_info().rss >> 20, children, process.num_fds()))
                elif line.startswith("evaluation"):
                    print(line, end="", flush=True)
    if run.returncode:
        sys.exit(run.returncode)
    size = max(updates // 5, 1)
    for start in range(0, updates, size):
        megabytes, children_counts, files = zip(*samples[start : start + size], strict=True)
        print(
            f"updates {start + 1} to {start + len(files)}: median "
            f"{statistics.median(megabytes):.0f} MB, at most {max(children_counts)} child "
            f"processes and {max(files)} open files"
        )


if __name__ == "__main__":
    tyro.cli(main)
