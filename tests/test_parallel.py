"""Two CPU processes, on loopback, against one."""

import os
import socket
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tests.helpers import ROOT, SCRIPTS, read_log


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # --multi_gpu only chooses the launcher; without it, CPU processes would need MPI.
    launch = "accelerate.commands.launch --multi_gpu --num_processes 2"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {port} -m"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    results = []
    for front in ([], launch.split()):
        folder = tmp_path_factory.mktemp("processes")
        command = [sys.executable, "-m", *front, "tests.two_processes", str(folder)]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, timeout=600)
        assert done.returncode == 0, done.stderr.decode()[-3000:]
        results.append((folder, done.stdout.decode()))
    return results


@pytest.mark.parametrize("script", [script.__name__ for script in SCRIPTS])
def test_two_processes_give_the_gradients_and_the_logs_of_one(runs, script):
    (one, _), (two, _) = runs
    expected = load_file(one / "0.safetensors")
    first, second = (load_file(two / f"{rank}.safetensors") for rank in (0, 1))
    assert (
        first["turns"] != second["turns"] and first["turns"] + second["turns"] == expected["turns"]
    )
    steps = [name for name in expected if name.startswith(script)]
    assert len(steps) > 2 and first.keys() == expected.keys()
    for name in steps:
        assert (first[name] - expected[name]).norm() < 5e-3 * expected[name].norm()
        assert first[name].equal(second[name])
    for ours, theirs in zip(read_log(two / script), read_log(one / script), strict=True):
        compared = [name for name in theirs if not name.startswith("time/")]
        assert ours.keys() == theirs.keys()
        assert [ours[x] for x in compared] == pytest.approx(
            [theirs[x] for x in compared], 1e-2, 1e-3
        )


def test_they_draw_different_samples_and_one_prints_and_writes(runs):
    (_, alone), (two, printed) = runs
    first, second, *resumed = read_log(two / "sampled", "episodes.jsonl")
    assert first["turns"][0]["prompt"] == second["turns"][0]["prompt"] and len(resumed) == 2
    assert first["turns"][0]["reply_ids"] != second["turns"][0]["reply_ids"]
    assert "in each of 2 processes" in printed and printed.count("Took") == alone.count("Took")
