#!/usr/bin/env bash
# The experiments behind docs/results.md: bash benchmarks/results.sh EXPERIMENT...
# Repeated, it continues. Each experiment ends by storing its rows in results.csv, from which
# `python -m benchmarks.tables redraw` rewrites the docs.
# $OUT moves the folders, $JOBS sets the runs at a time, and $GAMES names the folder that holds the
# official games, which are otherwise fetched.
set -euo pipefail
games="${GAMES:-official}"

# compare FOLDER ARMS... FLAGS...
compare() { python -m lab compare "${@:2}" --preset laptop --jobs "${JOBS:-0}" --out "$out/$1"; }
# once OUTPUT COMMAND FLAGS... runs a command of the lab, unless it has already finished.
once() { [ -e "$out/$1.jobs.jsonl" ] || python -m benchmarks.receipt "${@:2}" --out "$out/$1"; }

# The workshop. Tuning has seeds 0 to 2, and the tables have seeds from 100.

tuning() {  # Every method gets four trials of three seeds.
  local flags=(--env workshop --eval-split validation --eval-every 0 --seeds 3)
  compare grpo "GRPO 1: grpo.py" "GRPO 2: grpo.py --no-divide-by-std --invalid-penalty 0.1" \
    --sweep learning-rate=1e-3,2e-3 "${flags[@]}"
  compare gigpo "GiGPO: grpo.py --gigpo" --sweep gamma=0.95,0.85,0.7,0.5 "${flags[@]}"
  compare graphopd "GraphOPD: graphopd.py" --sweep distill-coef=0.05,0.2,0.5,2 "${flags[@]}"
  compare smrc "SMRC-SD: smrc_sd.py" --sweep distill-coef=0.1,0.3,1,3 "${flags[@]}"
  compare ppo "PPO 1: recipes/ppo.py --gamma 0.9" "PPO 2: recipes/ppo.py --gamma 0.7" \
    --sweep gae-lambda=0.8,0.4 "${flags[@]}"
  compare replay "Replay 1: recipes/replay.py --replays 32" "Replay 2: recipes/replay.py --replays 64" \
    --sweep replay-advantage=0.5,1 "${flags[@]}"
}
