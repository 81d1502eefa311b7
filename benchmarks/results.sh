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
  compare uniopsd "UniOPSD 1: uniopsd.py --gamma 0.85 --teacher-rate 0" \
    "UniOPSD 2: uniopsd.py --gamma 0.85 --teacher-rate 1" --sweep u=0.1,0.5 "${flags[@]}"
  compare ppo "PPO 1: recipes/ppo.py --gamma 0.9" "PPO 2: recipes/ppo.py --gamma 0.7" \
    --sweep gae-lambda=0.8,0.4 "${flags[@]}"
  compare replay "Replay 1: recipes/replay.py --replays 32" "Replay 2: recipes/replay.py --replays 64" \
    --sweep replay-advantage=0.5,1 "${flags[@]}"
}

workshop() {
  local flags=(--env workshop --first-seed 100)
  compare methods "GRPO: grpo.py" "GiGPO: grpo.py --gigpo" "GraphOPD: graphopd.py" "SMRC-SD: smrc_sd.py" \
    "UniOPSD: uniopsd.py" "PPO: recipes/ppo.py" "Replay: recipes/replay.py" "${flags[@]}" --seeds 20
  # Replay adds up to 64 episodes to an update, and so do 16 more tasks.
  compare controls "path only: smrc_sd.py --context plain" "FullPath-SD: smrc_sd.py --context plain --routing all" \
    "other path: smrc_sd.py --path other_task" "shuffled: graphopd.py --ablation shuffled" \
    "other peer: uniopsd.py --context other_task" "no critic: recipes/ppo.py --critic-steps 0" \
    "more episodes: grpo.py --tasks-per-update 48" "${flags[@]}" --seeds 10
  compare collapse "live: smrc_sd.py --teacher-rate 1" "token mask: smrc_sd.py --skip-special-tokens" \
    "${flags[@]}" --seeds 5
  for seed in 100 101 102; do
    once imitator$seed warmstart --env workshop --model models/workshop --no-reading --steps 200 --seed $seed
    once evaluated/imitation/seed$seed evaluate --env workshop --model "$out/imitator$seed" --seed $seed
  done
  local reading=(teacher --env workshop --scripts smrc_sd.py --tasks 136)
  once judged/start "${reading[@]}"
  once judged/trained "${reading[@]}" --model "$out/methods/arms/grpo/seed100/model"
}

hint_from_seed() {
  once reader warmstart --scripts benchmarks/hint_rule.py --env workshop
  compare runs "GRPO: grpo.py" "hint: benchmarks/hint_rule.py" "false hint: benchmarks/hint_rule.py --false-hint" \
    --env workshop --model "$out/reader" --first-seed "$1" --seeds 5
}
hint() { hint_from_seed 0; }
hint-again() { hint_from_seed 1000; }

# Generated ALFWorld games. Tuning has seed 50, and the tables have seeds from 200.

searching="smrc_sd.py --paths searching --loss exact"

alfworld-tuning() {
  local flags=(--env alfworld --eval-split validation --first-seed 50 --seeds 1 --updates 12 --eval-every 6)
  compare grpo "GRPO 1: grpo.py --minibatch-turns 256" "GRPO 2: grpo.py --minibatch-turns 64" \
    --sweep learning-rate=2e-4,5e-4 "${flags[@]}"
  compare smrc "SMRC-SD 1: $searching --distill-coef 1 --updates 18" "SMRC-SD 2: $searching --distill-coef 10" \
    "SMRC-SD 3: $searching --distill-coef 3 --learning-rate 5e-4" \
    "SMRC-SD 4: $searching --distill-coef 3 --minibatch-turns 64" "${flags[@]}"
}

alfworld() {
  local flags=(--env alfworld --first-seed 200)
  # A comparison gives every script the shared defaults, so a script's own are spelt out here.
  local of_graphopd=(--updates 38 --minibatch-turns 960 --learning-rate 8e-4 --eval-every 38)
  local of_smrc=(--updates 12 --eval-every 6)
  compare grpo "GRPO: grpo.py" "${flags[@]}" --seeds 10
  compare graphopd "large steps: grpo.py" "GraphOPD: graphopd.py" "${of_graphopd[@]}" "${flags[@]}" --seeds 5
  compare smrc "SMRC-SD: $searching --distill-coef 1" "${of_smrc[@]}" "${flags[@]}" --seeds 10
  compare controls "other path: $searching --distill-coef 1 --path other_task" \
    "${of_smrc[@]}" "${flags[@]}" --seeds 5
  for seed in 200 201 202 203 204; do
    once imitator$seed warmstart --env alfworld --model tiny --no-reading --seed $seed
    once evaluated/imitation/seed$seed evaluate --env alfworld --model "$out/imitator$seed" --seed $seed
  done
  once judged/audit.json audit "$out/graphopd/arms/graphopd/seed200" --start --rollouts 96
}

other-environments() {
  for env in searchqa python webshop; do
    compare $env "$env: grpo.py" --env $env --first-seed 200 --seeds 3
  done
}

# ALFWorld's official games.

official() {
  local games_flags=(--env alfworld --data "$games")
  local start=(--model models/alfworld-real)
  once teacher warmstart "${games_flags[@]}" "${start[@]}" --no-reading
  # These are the recipe's own defaults, which a comparison would replace by the shared ones.
  local own="--updates 60 --tasks-per-update 64 --group-size 1 --minibatch-turns 16 --learning-rate 1e-3"
  own+=" --kl-coef 0 --entropy-coef 0 --eval-every 20"
  compare runs "OPD: recipes/opd.py --teacher-model $out/teacher $own" "${games_flags[@]}" "${start[@]}" \
    --first-seed 100 --seeds 3

  local unseen=(evaluate "${games_flags[@]}" --eval-split valid_unseen)
  once evaluated/teacher/seed0 evaluate "${games_flags[@]}" --eval-split valid_seen --model "$out/teacher"
  once evaluated/teacher-unseen/seed0 "${unseen[@]}" --model "$out/teacher"
  once evaluated/start-unseen/seed0 "${unseen[@]}" "${start[@]}"
  for seed in 100 101 102; do
    once evaluated/OPD-unseen/seed$seed "${unseen[@]}" --model "$out/runs/arms/opd/seed$seed/model" --seed $seed
  done
}

official-smrc() {  # Each method gets four trials with seed 50. Its fourth then runs on seeds from 200.
  local on_games=(--env alfworld --data "$games")
  local start=(--model models/alfworld-real)
  local reader=(--model "$out/reader")
  once reader warmstart "${on_games[@]}" "${start[@]}" --scripts "smrc_sd.py --paths searching"

  local flags=("${on_games[@]}" --kl-coef 0 --entropy-coef 0)
  local trial=("${flags[@]}" --eval-split validation --first-seed 50 --seeds 1 --updates 24 --eval-every 12)
  local small=(--tasks-per-update 16 --group-size 4)
  local large=(--tasks-per-update 32 --group-size 4 --minibatch-turns 1024)
  compare grpo1 "GRPO 1: grpo.py" "${trial[@]}" "${start[@]}" --learning-rate 2e-4 "${small[@]}"
  compare grpo2 "GRPO 2: grpo.py" "${trial[@]}" "${start[@]}" --learning-rate 2e-4 "${large[@]}"
  compare grpo3 "GRPO 3: grpo.py" "${trial[@]}" "${start[@]}" --learning-rate 5e-4 "${large[@]}"
  compare grpo4 "GRPO 4: grpo.py" "${trial[@]}" "${reader[@]}" --learning-rate 2e-4 "${large[@]}"
  trial+=("${reader[@]}")
  compare smrc1 "SMRC-SD 1: $searching --distill-coef 1" "${trial[@]}" --learning-rate 5e-4 "${small[@]}"
  compare smrc2 "SMRC-SD 2: $searching --distill-coef 30" "${trial[@]}" --learning-rate 5e-4 \
    --tasks-per-update 32 --group-size 2 --minibatch-turns 128
  compare smrc3 "SMRC-SD 3: $searching --distill-coef 1 --teacher-rate 0.05" "${trial[@]}" \
    --learning-rate 3e-4 "${small[@]}" --minibatch-turns 512
  local fading="$searching --distill-coef 1 --fade-updates 24"
  compare smrc4 "SMRC-SD 4: $fading" "${trial[@]}" --learning-rate 2e-4 "${large[@]}"

  flags+=("${reader[@]}" --learning-rate 2e-4 "${large[@]}" --eval-every 24 --first-seed 200 --seeds 3)
  compare smrc "SMRC-SD: $fading" "${flags[@]}" --updates 24
  compare grpo "GRPO: grpo.py" "${flags[@]}" --updates 72
}

real-teachers() {  # Each task gives two turns. With --routing all, unmatched turns get a hint too.
  for size in 135M 360M 1.7B; do
    local judge=(teacher --env alfworld --data "$games" --model HuggingFaceTB/SmolLM2-$size-Instruct --tasks 100)
    once judged/SMRC-SD-$size "${judge[@]}" --scripts "smrc_sd.py --routing all"
    once judged/UniOPSD-$size "${judge[@]}" --scripts uniopsd.py
  done
}

for experiment in "$@"; do
  case "$experiment" in
  tuning | workshop | hint | hint-again | alfworld-tuning | alfworld | other-environments | official | \
    official-smrc | real-teachers)
    out="${OUT:-runs/results}/$experiment"
    "$experiment"
    python -m benchmarks.tables collect "$out" ;;
  *)
    echo "There is no experiment $experiment." >&2
    exit 2 ;;
  esac
done
