#!/bin/bash
# Builds each variant on one of the job's nodes, and leaves all of them in every node's store:
#
#   sbatch --nodes=8 prewarm.sbatch --file ops.toml
#
# The arguments are those of `opkiln prewarm`. Export OPKILN_REMOTE and OPKILN_SIGNING_KEY first.

#SBATCH --job-name=opkiln-prewarm
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=30

# The tasks must outlive one that dies, since they build what it left.
exec srun --label --kill-on-bad-exit=0 --wait=0 opkiln prewarm "$@"
