//! End-to-end tests of the real binary, one module for each topic.

mod accounts;
mod administration;
mod bad_input;
mod copied_state;
mod council;
mod endings;
mod federation;
mod formats;
mod founding;
mod healing;
mod joining;
mod kvs;
mod large_jobs;
mod launches;
mod lost_nodes;
mod mpi;
mod operating;
mod output;
mod partitions;
mod preemption;
mod processes;
mod queue;
mod restarts;
mod scheduling;
mod site_programs;
mod slurm_launching;
mod slurm_queries;
mod start;
mod subinstances;
mod tasks;
mod users;

use std::path::{Path, PathBuf};

/// A command that prints `ready`, waits until the file `go` exists, and prints `done`.
const GATED: &str = "sh -c 'echo ready; until [ -e go ]; do sleep 0.02; done; echo done'";

fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../examples")
        .join(name)
}
