#!/usr/bin/env bash
# The comparisons in docs/results.md: bash benchmarks/comparisons.sh TABLE...
# Tables of one environment share a folder, and so their runs. $OUT moves the folders.
set -euo pipefail
out="${OUT:-runs/comparisons}"
compare() {  # the last two arguments are --out and its folder
  python -m lab compare "$@"
  for kind in md png json; do cp "${!#}/comparison.$kind" "$out/$table.$kind"; done
}
short=(--env alfworld --updates 3 --learning-rate 2e-4)
tested=("${short[@]}" --eval-tasks 512 --out "$out/alfworld")

# What the two tuning tables chose.
gigpo="GiGPO: grpo.py --gigpo --omega 2"
sdar="SDAR: sdar.py --distill-coef 1"
graphopd="GraphOPD: graphopd.py --distill-coef 0.05"
smrc="smrc_sd.py --distill-coef 1"
uniopsd="uniopsd.py --omega 2"
methods=("$graphopd" "SMRC-SD: $smrc" "UniOPSD: $uniopsd")
privileged="graphopd.py --teacher privileged --distill-coef 0.05"
top="top-k: $privileged --ablation topk_kl --mask-turns 3"
random="random-k: $privileged --ablation random_k --mask-turns 3"

for table in "$@"; do
  case "$table" in
  tune-rate)
    compare "grpo.py --learning-rate "{5e-5,1e-4,2e-4} \
      --env alfworld --updates 3 --eval-split validation --seeds 2 --out "$out/tune-rate" ;;
  tune)
    compare "grpo.py --gigpo --omega "{1,0.5,2} "sdar.py --distill-coef "{0.01,0.1,1} \
      "smrc_sd.py --distill-coef "{0.01,0.1,1} "graphopd.py --distill-coef "{0.05,0.5,5} \
      "uniopsd.py --omega "{0.5,1,2} \
      "${short[@]}" --eval-split validation --seeds 2 --out "$out/tune" ;;
  alfworld)
    compare "GRPO: grpo.py" "$gigpo" \
      "centred GiGPO: grpo.py --gigpo --omega 2 --gamma 1 --no-divide-by-std" \
      "$sdar" "${methods[@]}" --seeds 5 "${tested[@]}" ;;
  webshop)
    compare "GRPO: grpo.py" "${methods[@]}" \
      --env webshop --updates 3 --tasks-per-update 4 --out "$out/webshop" ;;
  searchqa)
    compare "GRPO: grpo.py" "${methods[@]}" \
      --env searchqa --updates 3 --out "$out/searchqa" ;;
  python)
    compare "GRPO: grpo.py" "$sdar" "$graphopd" \
      --env python --updates 3 --tasks-per-update 4 --out "$out/python" ;;
  smrc_sd)
    compare "SMRC-SD: $smrc" "FullPath-SD: $smrc --routing all --context plain" \
      "routing only: $smrc --context plain" "context only: $smrc --routing all" \
      "random routing: $smrc --routing random --context plain" "${tested[@]}" ;;
  uniopsd)
    compare "UniOPSD: $uniopsd" "invvar: $uniopsd --weights invvar" \
      "frozen: $uniopsd --weights frozen" "other task: $uniopsd --context other_task" \
      "${tested[@]}" ;;
  graphopd)
    compare "privileged: $privileged" "divergence only: $privileged --ablation divergence_only" \
      "structure only: $privileged --ablation structure_only" \
      "shuffled: $privileged --ablation shuffled" "$top" "$random" "${tested[@]}" ;;
  top-k)
    compare "$random" "$top" "${tested[@]}" ;;
  *)
    echo "There is no table $table." >&2
    exit 2 ;;
  esac
done
