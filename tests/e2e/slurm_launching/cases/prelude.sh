# Runs a command, and prints its status.
try() {
    "$@"
    echo "status $?"
}
# Runs a command, and prints the last line of its error output and its status.
last_error() {
    "$@" 2>errors
    echo "status $?: $(tail -n 1 errors)"
}
# Replaces the ids of jobs, which differ.
no_ids() {
    sed -E 's/[0-9]+/ID/'
}
# Writes the script `job` with the arguments as its lines.
script() {
    printf '%s\n' '#!/bin/sh' "$@" >job
    chmod +x job
}
# `./show` says what a task has. `./await FILE` waits for a file.
cat >show <<'END'
#!/bin/sh
echo "$SLURM_PROCID/$SLURM_NTASKS on $SLURMD_NODENAME: $SLURM_CPUS_ON_NODE CPUs, $SLURM_TASKS_PER_NODE"
END
cat >await <<'END'
#!/bin/sh
until [ -e "$1" ]; do sleep 0.05; done
END
chmod +x show await
