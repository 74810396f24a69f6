# The line with the id, the default file, the name, and the script's arguments and status.
script 'echo "$SLURM_JOB_NAME $1 $2 $ENVIRONMENT $TMPDIR"; echo error >&2; exit 7'
try sbatch -W job -N 'a b' >said
no_ids <said
cat "slurm-$(awk 'NR == 1 { print $4 }' said).out"

# A script on standard input, as /dev/stdin, wrapped, and on PATH.
script 'squeue -h -j $SLURM_JOB_ID -o %j'
sbatch -Q -W -o 1 <job &
cat job | sbatch --parsable -W -o 2 /dev/stdin | no_ids &
sbatch -Q -W -o 3 --wrap 'echo $SLURM_JOB_NAME $#' &
mkdir tools; cp job tools/found
PATH=$PATH:$PWD/tools sbatch -Q -W -o 4 found
wait; cat 1 2 3 4

# Directives have prefixes, clusters, quotes and comments. Variables override them, and options both.
script '#SBATCH --job=directive --out "a b" -Wn2 # a comment' '#SBATCH --cpus-per-t 2 --ntasks-per-n=1' \
    'echo $SLURM_JOB_NAME $SLURM_NTASKS $SLURM_CPUS_PER_TASK $SLURM_JOB_NODELIST $SLURM_TASKS_PER_NODE'
sbatch -Q job; cat 'a b'
SBATCH_JOB_NAME=variable SBATCH_OUTPUT=2 sbatch -Q job &
SBATCH_JOB_NAME=variable sbatch -Q -J typed -o 3 job
wait; cat 2 3

# An array's files and variables, and the highest status of its members.
script 'echo $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_MIN-$SLURM_ARRAY_TASK_MAX; exit $SLURM_ARRAY_TASK_ID'
id=$(sbatch --parsable -W -a 1-5:2%2 job); echo "status $?"
cat "slurm-${id}_1.out" "slurm-${id}_3.out" "slurm-${id}_5.out"

# Files, directories and input.
mkdir sub; echo old >sub/named.out; echo input >sub/in
sbatch -Q -W -D sub -J named -o %x.out -e %x.err -i in --open-mode=append --wrap 'cat; pwd; echo $SLURM_SUBMIT_DIR >&2'
cat sub/named.out sub/named.err

# What --export passes on. Slurm's own settings always pass, and a step inherits the option.
script 'echo ${A-no} ${B-no} ${C-no} $SLURM_TIME_FORMAT $SLURM_EXPORT_ENV'
export A=1 B=2 SLURM_TIME_FORMAT=standard
sbatch -Q -W -o 1 --export=ALL,C=3 job &
sbatch -Q -W -o 2 --export=PATH,A,C=3 job &
sbatch -Q -W -o 3 --export=PATH,A --wrap 'export B=5; srun ./job; srun --export=ALL ./job' &
printf 'C=x y\0' >variables
sbatch -Q -W -o 4 --export-file=variables --wrap 'echo ${A-no} $C'
wait; cat 1 2 3 4

# A job that is cancelled, a dependency, and a successor that a job submits.
# Slurm may signal a shell's child first, and the shell then exits by itself. So this shell waits for none.
try sbatch -Q -W -o /dev/null --wrap 'scancel $SLURM_JOB_ID & exec sleep 100'
script '#SBATCH -o %x' 'echo $SLURM_JOB_NAME; touch $SLURM_JOB_NAME.done'
sbatch -Q -o /dev/null --wrap 'sbatch -J next -d afterok:$SLURM_JOB_ID job'
./await next.done; cat next

# Options that change nothing here.
sbatch -Q -W -o out --ignore-pbs --kill-on-invalid-dep=yes --wait-all-nodes=1 --acctg-freq=task=30 \
    --profile=none --no-kill=off --use-min-nodes -N 1-2 --wrap 'echo $SLURM_NNODES'
cat out

# The errors of getopt.
sbatch --bogus 2>&1; echo "status $?"
sbatch -y 2>&1; echo "status $?"
sbatch -N 2>&1; echo "status $?"
sbatch --hold=1 2>&1; echo "status $?"

# The statuses of bad options and scripts.
try sbatch -t x --wrap true
try sbatch -n x --wrap true
try sbatch /dev/null
echo true >plain; try sbatch plain
script '#SBATCH --bogus'; try sbatch job
script '#SBATCH -J a b'; try sbatch job

# The error texts that tools match.
last_error sbatch missing
last_error sbatch --wrap true argument
last_error sbatch -p none --wrap true
last_error sbatch -w nowhere --wrap true
last_error sbatch -C lacking --wrap true
last_error sbatch -L lacking --wrap true
last_error sbatch --mem 100T --wrap true

# The words of --test-only, and the shape of --version.
sbatch --test-only -n 2 --wrap true 2>&1 | awk '{ print $1, $2, $4, $5, $6, length($7), $8, $9, $10, $11, $12, $14, $15, $16 }'
sbatch --version | grep -cE '^slurm(-wlm)? [0-9]+\.[0-9]+\.[0-9]+'
sbatch --usage | head -c 14
sbatch --help | grep -c -e '-N, --nodes='
