#!/usr/bin/env bash
# The tables in docs/results.md: bash benchmarks/results.sh TABLE...
# Repeated, it continues. $OUT moves the folders, $JOBS sets the runs at a time, and $GAMES names
# the folder that holds the official games, which are otherwise fetched. $QUESTIONS names a folder
# of real questions with their corpus.
set -euo pipefail
out="${OUT:-runs/results}" games="${GAMES:-official}"
lab() { python -m lab "$@"; }
once() {  # the last two arguments are --out and its folder
  [ -n "$(ls -A "${!#}" 2>/dev/null)" ] || lab "$@"
}
compare() { lab compare "$@" --preset laptop --jobs "${JOBS:-0}"; }
five=(grpo.py sdar.py graphopd.py smrc_sd.py uniopsd.py)
smol=(--model HuggingFaceTB/SmolLM2-135M-Instruct)
few=("${smol[@]}" --env searchqa --demonstrations 4)
start=(--env searchqa --model "$out/start")
default_start() { once warmstart "${few[@]}" --out "$out/start"; }
short=(--env searchqa --model "$out/short-start")
short_start() { once warmstart "${few[@]}" --steps 40 --out "$out/short-start"; }
early=(--model models/alfworld-early)
study=("${early[@]}" --updates 12 --eval-split validation --eval-tasks 192 --out "$out/readings")
braked=("GRPO: grpo.py" "GraphOPD: graphopd.py" "shuffled: graphopd.py --ablation shuffled")
real=(--env alfworld --model models/alfworld-real --data "$games")
smrc_ablations() {  # the method with its weight, and a folder
  compare "SMRC-SD: $1" "routing only: $1 --context plain" "context only: $1 --routing all" \
    "FullPath-SD: $1 --routing all --context plain" "random routing: $1 --routing random --context plain" \
    "${early[@]}" --updates 12 --out "$2"
}
uniopsd_ablations() {
  compare "UniOPSD: $1" "invvar: $1 --weights invvar" "frozen: $1 --weights frozen" \
    "no teacher: $1 --weights no_teacher" "other task: $1 --context other_task" \
    "${early[@]}" --updates 12 --out "$2"
}

for table in "$@"; do
  case "$table" in
  workshop)
    compare "GRPO: grpo.py" "GiGPO: grpo.py --gigpo" "GraphOPD: graphopd.py" "SMRC-SD: smrc_sd.py" "UniOPSD: uniopsd.py" \
      --env workshop --seeds 5 --out "$out/workshop" ;;
  workshop-controls)
    compare "SMRC-SD: smrc_sd.py" "live: smrc_sd.py --teacher-rate 1" "other task: smrc_sd.py --path other_task" \
      "FullPath-SD: smrc_sd.py --routing all --context plain" "random routing: smrc_sd.py --routing random --context plain" \
      --env workshop --seeds 5 --out "$out/workshop"
    once warmstart --env workshop --model models/workshop --no-reading --steps 1000 --learning-rate 1e-3 --out "$out/workshop-imitation"
    once evaluate --env workshop --model "$out/workshop-imitation" --out "$out/workshop-imitation-test" ;;
  graphopd)
    default_start
    compare graphopd.py "${start[@]}" --out "$out/searchqa" ;;
  imitation)
    once warmstart "${few[@]}" --steps "${STEPS:-200}" --out "$out/imitation"
    once evaluate --env searchqa --model "$out/imitation" --out "$out/imitation-test" ;;
  searchqa)
    default_start
    compare "${five[@]}" "${start[@]}" --out "$out/searchqa" ;;
  short)
    short_start
    compare "${five[@]}" "${short[@]}" --seeds 1 --out "$out/short" ;;
  questions)
    task=(--env searchqa --data "${QUESTIONS:?must name a folder of questions}" --dtype float32)
    once warmstart "${smol[@]}" "${task[@]}" --eval-tasks 24 --out "$out/questions-start"
    task+=(--model "$out/questions-start")
    compare "GRPO: grpo.py" "GraphOPD: graphopd.py" "UniOPSD: uniopsd.py" "${task[@]}" \
      --micro-batch 4 --seeds 1 --out "$out/questions"
    once teacher --eval-split test "${task[@]}" --tasks 24 --out "$out/teacher-questions" ;;
  rooms)
    task=(--env alfworld --dtype float32)
    once warmstart "${smol[@]}" "${task[@]}" --demonstrations 12 --eval-tasks 12 --out "$out/rooms-start"
    task+=(--model "$out/rooms-start")
    compare "GRPO: grpo.py" "SMRC-SD: smrc_sd.py" "UniOPSD: uniopsd.py" "${task[@]}" \
      --updates 4 --eval-tasks 48 --seeds 1 --out "$out/rooms"
    once teacher --eval-split test "${task[@]}" --tasks 12 --out "$out/teacher-rooms" ;;
  teacher)
    default_start
    once teacher --eval-split test "${start[@]}" --tasks 24 --out "$out/teacher-start"
    once teacher --eval-split test "${early[@]}" --out "$out/teacher-early"
    once teacher --eval-split valid_seen "${real[@]}" --out "$out/teacher-real"
    once teacher --env workshop --out "$out/teacher-workshop" ;;
  methods)
    compare "GRPO: grpo.py" "GiGPO: grpo.py --gigpo" "SDAR: sdar.py --distill-coef 0.01" \
      "GraphOPD: graphopd.py" "SMRC-SD: smrc_sd.py --distill-coef 0.01" "UniOPSD: uniopsd.py" \
      "${early[@]}" --updates 12 --seeds 5 --out "$out/methods" ;;
  weights)
    compare "GRPO: grpo.py" "GiGPO 2: grpo.py --gigpo --omega 2" "SDAR 1: sdar.py --distill-coef 1" \
      "SMRC-SD 0.1: smrc_sd.py" "SMRC-SD 1: smrc_sd.py --distill-coef 1" "UniOPSD 2: uniopsd.py --omega 2" \
      "${early[@]}" --updates 12 --out "$out/methods" ;;
  baselines)
    compare "GRPO: grpo.py" "OPSD: sdar.py --pg-coef 0 --distill-coef 0.01" \
      "Skill-GRPO: grpo.py --skill-prompt training" "GRPO+OPSD: sdar.py --gate-beta 0 --distill-coef 0.01" \
      "Skill-SD: recipes/skill_sd.py" "RLSD: recipes/rlsd.py" \
      "${early[@]}" --updates 12 --out "$out/methods" ;;
  readings)
    compare "GRPO: grpo.py" "graphopd.py --"{"kl-estimator k3","kl-estimator k1","teacher privileged"} \
      "${study[@]}" --seeds 5 ;;
  masks)
    compare "GRPO: grpo.py" "graphopd.py --"{"kl-estimator k3","kl-estimator k1","teacher privileged"}{," --distill-coef 0.5"}{," --ablation "{shuffled,uniform}} \
      "${study[@]}" ;;
  graphopd-ablations)
    arm="graphopd.py --ablation"
    compare "GraphOPD: graphopd.py" "divergence only: $arm divergence_only" "structure only: $arm structure_only" \
      "top-k: $arm topk_kl --mask-turns 3" "random-k: $arm random_k --mask-turns 3" \
      "${early[@]}" --updates 12 --out "$out/ablations" ;;
  smrc-ablations)
    smrc_ablations "smrc_sd.py --distill-coef 0.01" "$out/ablations"
    smrc_ablations "smrc_sd.py --distill-coef 1" "$out/ablations-tuned" ;;
  uniopsd-ablations)
    uniopsd_ablations "uniopsd.py" "$out/ablations"
    uniopsd_ablations "uniopsd.py --omega 2" "$out/ablations-tuned" ;;
  early)
    compare "${braked[@]}" "${early[@]}" --updates 24 --eval-every 12 --seeds 5 --out "$out/early" ;;
  long)
    compare "${braked[@]}" "${early[@]}" --eval-every 12 --out "$out/long" ;;
  opd)
    compare "GRPO: grpo.py" "${early[@]}" --updates 24 --eval-every 12 --out "$out/early"
    compare "opd: recipes/opd.py --teacher-model $out/early/arms/grpo/seed0/model --group-size 1" \
      "${early[@]}" --tasks-per-update 32 --updates 12 --eval-every 3 --out "$out/opd" ;;
  larger)
    short_start
    once warmstart --model HuggingFaceTB/SmolLM2-360M-Instruct --env searchqa --demonstrations 32 \
      --steps 24 --no-reading --eval-tasks 8 --out "$out/larger-teacher"
    once evaluate --env searchqa --model "$out/larger-teacher" --eval-tasks 48 --out "$out/larger-test"
    compare "opd: recipes/opd.py --teacher-model $out/larger-teacher --group-size 1" "${short[@]}" \
      --tasks-per-update 16 --minibatch-turns 12 --updates 4 --eval-tasks 48 --seeds 1 --out "$out/larger" ;;
  games)
    compare "GRPO: grpo.py" "GraphOPD: graphopd.py" "SMRC-SD: smrc_sd.py --distill-coef 0.01" "UniOPSD: uniopsd.py" \
      "${real[@]}" --updates 24 --tasks-per-update 16 --minibatch-turns 512 --max-turns 25 --temperature 1.2 \
      --kl-coef 0 --entropy-coef 0 --invalid-penalty 0 --eval-every 0 --out "$out/games" ;;
  games-official)  # after `games`
    once evaluate --env alfworld --data "$games" --model "$out/games/arms/grpo/seed0/model" --engine official \
      --eval-split valid_seen --max-turns 25 --out "$out/games-official" ;;
  games-imitation)
    once warmstart --env alfworld --data "$games" --steps 2000 --out "$out/all-games"
    once warmstart --env alfworld --data "$games" --demonstrations 100 --steps 2800 --out "$out/more-imitation"
    once evaluate --env alfworld --data "$games" --model "$out/more-imitation" \
      --eval-split valid_seen --max-turns 25 --out "$out/more-imitation-seen"
    for model in models/alfworld-real "$out/all-games"; do
      for split in valid_seen valid_unseen; do
        once evaluate --env alfworld --data "$games" --model "$model" --eval-split $split --out "$out/${model##*/}-$split"
      done
    done ;;
  *)
    echo "There is no table $table." >&2
    exit 2 ;;
  esac
done
