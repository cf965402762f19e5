#!/usr/bin/env bash
# UNTESTED: this has never been run on a Slurm cluster.
# Two trainer hosts and one rollout host, with eight GPUs each. Submit it from a shared folder:
#   sbatch examples/slurm.sh --recipe gsm8k --model_id Qwen/Qwen3-8B --dataset train.jsonl
# If you pass --task or --reward, add them to tandem-rollout's line too.
# Ten minutes before the time limit the trainer is told to save. Submit the job again to resume.
#SBATCH --nodes=3
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
set -euo pipefail

TANDEM_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export TANDEM_TOKEN
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# shellcheck disable=SC2016  # each task expands its own SLURM_LOCALID
srun --nodes=1 --ntasks=8 --nodelist="${hosts[2]}" \
    bash -c 'exec tandem-rollout --platform gpu --trainer "$0" --worker_index "$SLURM_LOCALID"' \
    "${hosts[0]}:7700" &

# Under Slurm, JAX finds its peers by itself and gives each process one GPU.
srun --nodes=2 --ntasks-per-node=8 --nodelist="${hosts[0]},${hosts[1]}" --kill-on-bad-exit \
    tandem-trainer --platform gpu --coordinator auto --listen 0.0.0.0:7700 --local_workers 0 "$@"
wait
