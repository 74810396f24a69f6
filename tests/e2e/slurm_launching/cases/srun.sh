# Outside a job, the tasks get Slurm's variables.
srun -N 2 --ntasks-per-node 2 ./show | sort
srun -w "$SECOND" -c 2 -J named env | grep -E '^SLURM_(JOB_NAME|JOB_NODELIST|NODELIST|NNODES|JOB_NUM_NODES|NTASKS|NPROCS|CPUS_PER_TASK|JOB_CPUS_PER_NODE|STEP_ID|STEP_NODELIST|STEP_NUM_TASKS|SUBMIT_DIR|SUBMIT_HOST|NODEID|LOCALID|GTIDS|JOB_PARTITION|PRIO_PROCESS)=' | sort
srun /usr/bin/printenv SLURM_JOB_NAME TMPDIR

# All tasks read the input, unless it is for one or none.
echo line | srun -n 2 -l cat | sort
echo line | srun -n 2 -l -i 1 cat
echo line | srun -n 2 --input none cat
echo 'echo from a script' | srun -n1 --cpu-bind=q sh -s

# Output files and labels.
srun -n 2 -o out-%t -e err sh -c 'echo $SLURM_PROCID; [ $SLURM_PROCID = 0 ] || echo error >&2'
cat out-0 out-1 err
SLURM_LABELIO=1 SLURM_NTASKS=2 srun -o named echo x
SLURM_OPEN_MODE=a srun -o named echo y; sort named

# With -u, standard output is a terminal that changes no bytes.
srun -n 2 -u sh -c '[ -t 1 ] && [ ! -t 0 ] && [ ! -t 2 ] && echo terminal' | od -c
srun -u seq 20000 | cksum

# Exit statuses.
try srun -n 2 sh -c 'exit $((SLURM_PROCID + 2))'
try srun sh -c 'kill -SEGV $$'
try srun nonesuch
touch plain; try srun ./plain
try srun
try srun --bogus true
try env SLURM_EXIT_ERROR=9 srun -p none true
try srun -K -n 2 sh -c '[ $SLURM_PROCID = 0 ] || exec sleep 100; exit 3' | sed 's/ [1-9].*/ bad/'

# Each task that fails is named, wherever the output goes.
script 'case $SLURM_PROCID in 0) exit 0 ;; 1) exit 3 ;; 2) exit 1 ;; 3) kill -USR1 $$ ;; esac'
srun -N 2 --ntasks-per-node 2 ./job 2>&1 | sort
srun -N 2 --ntasks-per-node 2 -o out ./job 2>&1 | sort; cat out

# --wait kills the tasks that outlive the first, and says nothing otherwise.
srun -N 2 --wait=1 sh -c '[ $SLURM_PROCID = 0 ] || exec sleep 100' 2>errors
echo "status $?"; grep -E 'First task|Killed' errors
srun -N 2 --wait=0 true 2>&1
srun -N 2 --wait=60 --kill-on-bad-exit=1 true 2>&1

# A task knows its process, its umask and where srun runs, also in a step.
script 'echo $((SLURM_TASK_PID - $$)) $SLURM_UMASK ${SLURM_LAUNCH_NODE_IPADDR%%.*}'
umask 027; srun -N 2 ./job
salloc -Q -N 2 sh -c 'umask 077; srun ./job'
DISPLAY=:7 sbatch -QW -o out --wrap 'echo $DISPLAY ${SLURM_UMASK-none} ${SLURM_LAUNCH_NODE_IPADDR-none}'; cat out

# Error texts.
last_error srun -p none true
last_error srun -w nowhere true
srun --jobid 999 true 2>&1 | head -n 1
SLURM_JOB_ID=999 srun true 2>&1 | head -n 1
srun --test-only true 2>&1 | grep -o 'partition [a-z]*$'
srun --mpi=list 2>&1 | grep -cwE 'none|pmi2'

# A program for each rank.
cat >programs <<'END'
# Ranks, program and arguments.
0 echo a %t %o
1,3 echo b %t %o "x y" '%t z' a\ b
* echo c %t %o
END
srun -n 6 -l --multi-prog programs extra | sort
echo '0-2 echo %t' >three
srun --multi-prog three | sort
try srun -n 4 --multi-prog three
try srun -n 2 --multi-prog three

# Scripts before and after the tasks, and what is exported.
script 'echo "$0 $*" >>log'
cp job before; cp job after
srun --prolog=./before --epilog=./after ./job 1 2; sed 's,.*/,,' log
A=1 B=2 SLURM_TIME_FORMAT=standard srun --export=A,C=3 /bin/sh -c 'echo $A ${B-no} $C $SLURM_TIME_FORMAT'

# A file of hosts places each rank.
printf '%s\n' "$SECOND" "$FIRST" "$SECOND" >hosts
SLURM_HOSTFILE=hosts srun -l printenv SLURMD_NODENAME | sort

# What salloc says, its variables, and its statuses.
salloc -N 2 true 2>&1 | grep -E 'Granted|Relinquishing' | no_ids
salloc -Q -N 2 --exclusive printenv SLURM_TASKS_PER_NODE SLURM_JOB_CPUS_PER_NODE 2>&1
salloc -Q -N 2 --exclusive -c 2 printenv SLURM_TASKS_PER_NODE
salloc -Q -N 2 --mincpus 3 printenv SLURM_TASKS_PER_NODE SLURM_JOB_CPUS_PER_NODE
SALLOC_EXCLUSIVE= salloc -Q printenv SLURM_JOB_CPUS_PER_NODE
try salloc -Q sh -c 'exit 3'
try salloc --bogus
last_error salloc -p none true

# A job without a command takes steps from outside.
id=$(salloc --no-shell -N 2 --ntasks-per-node 2 2>&1 | sed -n 's/.*Granted job allocation //p')
srun --jobid "$id" ./show | sort
SLURM_JOB_ID=$id srun -n 1 -w "$SECOND" ./show
scancel "$id"

# Giving up at once.
salloc -Q -N 2 --exclusive sh -c 'touch held; ./await over' &
./await held
last_error srun -I true
try env SLURM_EXIT_IMMEDIATE=9 salloc -I true
touch over; wait
