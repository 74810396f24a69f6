//! Real workflow tools, unchanged, on Banyan's Slurm commands. `scripts/test-long workflows` installs them.

use std::path::PathBuf;

use banyan_tests::{Network, RunCaptured, Sandbox};

const DRIVERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/workflows");

/// Runs `script` under `banyan start --slurm`, with the tools on PATH, and returns its output. It has a network
/// of its own, because tools also try commands that only a real Slurm has, which would query DNS.
fn run(script: &str) -> String {
    let tools =
        std::env::var_os("BANYAN_TEST_VENV").expect("scripts/test-long sets BANYAN_TEST_VENV");
    let (sandbox, network) = (Sandbox::default(), Network::default());
    sandbox.write("banyan.toml", "[[node]]\nnames = 'n[0-1]'\nmemory = '8G'\n");
    let wrapper = network.wrapper();
    let mut command = sandbox.command(&wrapper[0]);
    command.args(&wrapper[1..]);
    command.args("banyan start --slurm -N 2 --cores 4 --config banyan.toml sh -ec".split(' '));
    command.arg(format!("PATH=$TOOLS:$PATH; {script}"));
    command
        .env("TOOLS", PathBuf::from(tools).join("bin"))
        .env("DRIVERS", DRIVERS);
    command.env("HOME", sandbox.directory()).run().ok()
}

/// Waits until no job is left, and prints the states of all.
const FINAL_STATES: &str =
    "while squeue -h | grep -q .; do sleep 0.1; done; sacct -nXP -o State | sort | xargs";

#[test]
#[ignore = "needs the tools from PyPI"]
fn snakemake_tells_a_completed_job_from_a_failed_one() {
    let snakemake = "snakemake -s \"$DRIVERS/Snakefile\" --executor slurm --jobs 2 --keep-going --scheduler greedy \
        --slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1 >log 2>&1";
    let results = "grep -o \"SLURM status is: '[A-Z]*'\" log | uniq; cat log >&2; cat part-*";
    assert_eq!(
        run(&format!(
            "{snakemake} || echo failed; {results}; {FINAL_STATES}"
        )),
        "failed\nSLURM status is: 'FAILED'\n2 CPUs in step 0\nCOMPLETED FAILED\n"
    );
}

#[test]
#[ignore = "needs the tools from PyPI"]
fn dask_starts_and_ends_its_workers() {
    let output = run(&format!(
        "python \"$DRIVERS/run_dask.py\"; {FINAL_STATES} >/dev/null"
    ));
    assert_eq!(output, "['1', '2']\n55\n");
}

#[test]
#[ignore = "needs the tools from PyPI"]
fn submitit_checkpoints_and_requeues() {
    assert_eq!(
        run("python \"$DRIVERS/run_submitit.py\""),
        "slurm\n[8, 9]\n[(0, 2, 'n0'), (1, 2, 'n1')]\n(2, '1')\n"
    );
}

#[test]
#[ignore = "needs the tools from PyPI"]
fn parsl_spans_a_job_and_cancels_it() {
    assert_eq!(
        run(&format!("python \"$DRIVERS/run_parsl.py\"; {FINAL_STATES}")),
        "['n0', 'n1']\n['RUNNING']\nCANCELLED\n"
    );
}
