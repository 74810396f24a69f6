# The tasks and CPUs of steps in a job that gives its number of tasks.
script 'for options in "" -N2 -n1 -n2 "-N1 -n2" "-n1 -w $SECOND" "-w $SECOND" -c1 "-n1 --exact" "-n2 --exclusive" \
    "-n1 --overlap" "-r1 -n1" "-N1 -n1 -c2" "-n2 --ntasks-per-node 1" "--ntasks-per-node 1" "-m cyclic" \
    "-n8 -O" -n5 -c2 -N3; do' 'echo "[$options]"; srun $options ./show >tasks; echo "status $?"; sort tasks; done'
salloc -Q -N 2 -n 4 --ntasks-per-node 2 ./job

# The same in an exclusive job that does not.
script 'for options in "" -N1 -n3 -c2 "-n2 --exact" "--ntasks-per-node 3"; do' \
    'echo "[$options]"; srun $options ./show | sort; done'
salloc -Q -N 2 --exclusive ./job

# Which steps run beside which.
script 'srun -n1 $1 sh -c "touch started; ./await over" &' './await started' \
    'srun -I2 -n1 $2 true; echo "[$1] [$2] $?"' 'touch over; wait; rm started over'
salloc -Q -n 2 sh -c './job "" --exact; ./job --exact --exact; ./job --exclusive -c1; ./job "" --overlap; ./job --overlap ""'
salloc -Q -n 2 --mem 100 sh -c './job --exact --exact; ./job "--exact --mem 50" "--exact --mem 50"; ./job "--exact --mem 0" --exact'

# A step reads the variables as the script has left them, and needs only the job's id.
script 'SLURM_NTASKS=1 srun ./show' \
    '(unset SLURM_NTASKS SLURM_NPROCS; srun ./show)' \
    'id=$SLURM_JOB_ID; for name in $(env | grep -o "^SLURM_[A-Z_]*" | grep -v CONF); do unset $name; done' \
    'SLURM_JOB_ID=$id srun -n1 --cpu-bind=q --cpus-per-task=2 --nodes=1 sh -c "./show; [ \$SLURM_JOB_ID = $id ] && echo same job"'
salloc -Q -n 3 -w "$FIRST" ./job

# The tasks get the job's variables as the script has left them.
script 'export SLURM_ARRAY_TASK_ID=$((SLURM_ARRAY_TASK_ID + 1000)) SLURM_JOB_SCRATCH=mine; unset SLURM_NTASKS_PER_NODE' \
    'say="echo \$SLURM_ARRAY_TASK_ID \$SLURM_JOB_SCRATCH \${SLURM_NTASKS_PER_NODE-unset} \$SLURM_JOB_NAME"' \
    'srun sh -c "$say"; SLURM_JOB_NAME=bash srun --export=NONE /bin/sh -c "$say"; srun -J inner sh -c "$say"'
sbatch -Q -W -a 3 --ntasks-per-node 1 -o out -J outer job; cat out
SLURM_ARRAY_TASK_ID=7 sbatch -Q -W -o out job; cat out
SLURM_ARRAY_TASK_ID=7 SLURM_JOB_PARTITION=other srun printenv SLURM_ARRAY_TASK_ID SLURM_JOB_PARTITION

# An exclusive job's tasks are where its steps put them.
script 'echo $SLURM_TASKS_PER_NODE; srun ./show | sort'
salloc -Q -n 6 --exclusive ./job

# Options of an allocation mean nothing to a step. The step's options become variables.
script 'srun -n1 -p none -A none -d afterok:999 -H echo ran' \
    'srun -n2 --ntasks-per-node 2 -c1 printenv SLURM_NTASKS_PER_NODE SLURM_CPUS_PER_TASK SLURM_STEP_ID | sort' \
    'srun -n1 -E printenv SLURM_NTASKS' 'srun -n1 -o %x-%s.out -J step echo in a file; cat ./*.out'
salloc -Q -n 2 -J name ./job

# The error of a step that is too large.
salloc -Q -n 2 srun -n 3 true 2>&1 | tail -n 1 | no_ids

# A job's signal spares the script and srun.
script '#SBATCH -o out -W' \
    "srun sh -c 'trap \"echo warned; exit 0\" USR2; touch ready; while :; do sleep 0.05; done' 2>/dev/null; echo status \$?"
sbatch --parsable job >id &
./await ready; scancel --signal USR2 "$(cat id)"; wait; cat out

# Copying a file to the nodes.
printf 'bytes\0' >source; chmod 751 source; touch -d 2020-02-02 source
script 'sbcast source copy; echo "status $?"; stat -c "%a %s" copy' 'sbcast source copy; echo "status $?"' \
    'sbcast -fp source copy; cmp source copy && date -r copy +%F' 'sbcast missing other; echo "status $?"' \
    'srun printenv SLURM_STEP_ID'
salloc -Q ./job
last_error sbcast source copy

# Attaching to a step.
script "srun -n 3 sh -c 'touch started; ./await over; echo from \$SLURM_PROCID'"
id=$(sbatch --parsable -N 2 -n 3 -m cyclic -o out job)
./await started
sattach --layout "$id.0"
touch over
last_error sattach 999.0
try sattach 999 | tail -n 1
