#!/bin/sh
# sbatch examples/slurm_cohort.sh SCANS OUT [options of sgunet segment]
# After a failure, submit the whole array again: it does only what is missing.
#SBATCH --job-name=sgunet
#SBATCH --array=1-20
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=01:00:00
set -eu
scans=$1 output=$2
shift 2
exec sgunet segment "$scans" -o "$output" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "$@"
