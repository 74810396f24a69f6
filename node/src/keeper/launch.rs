//! From an order to the processes that it means on this node.

use std::ops::Range;

use banyan_sched::{Environment, Exit, JobKind};
use bstr::BString;

use super::io::{Spawn, SpawnError, Task};
use crate::protocol::{Order, Site};

/// Variables that describe the submitter's own job, if it has one, and would mislead this one.
const INHERITED_PREFIXES: [&str; 3] = ["PMI_", "PMIX_", "BANYAN_ARRAY_"];

pub fn spawn(order: &Order, site: &Site, ranks: Range<u32>) -> Spawn {
    let process = &order.spec.process;
    let mut own = vec![
        variable("BANYAN_JOB_ID", order.attempt.job),
        variable("BANYAN_ATTEMPT", order.attempt.number),
        variable("BANYAN_SIZE", order.layout.tasks()),
        variable("BANYAN_NODE", &site.name),
        variable("BANYAN_NODELIST", &order.nodelist),
        ("BANYAN_SOCKET".into(), site.socket.clone()),
        ("PWD".into(), process.directory.clone()),
    ];
    if let Some((array, index)) = order.array {
        own.extend([
            variable("BANYAN_ARRAY_ID", array),
            variable("BANYAN_ARRAY_INDEX", index),
        ]);
    }
    let per_task = |rank: u32| {
        vec![
            variable("BANYAN_RANK", rank),
            variable("BANYAN_LOCAL_RANK", rank - ranks.start),
        ]
    };
    let replaced: Vec<_> = own
        .iter()
        .cloned()
        .chain(per_task(ranks.start))
        .map(|(name, _)| name)
        .collect();
    let is_kept = |name: &BString| {
        !replaced.contains(name)
            && !INHERITED_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix.as_bytes()))
    };
    let environment: Environment = order
        .environment
        .iter()
        .filter(|(name, _)| is_kept(name))
        .cloned()
        .chain(own)
        .collect();
    let has_input = order.spec.kind == JobKind::Foreground;
    let task = |rank| Task {
        rank,
        environment: per_task(rank),
        takes_input: has_input && rank == 0,
    };
    Spawn {
        attempt: order.attempt,
        command: process.command.clone(),
        directory: process.directory.clone(),
        umask: process.umask,
        limits: process.limits.clone(),
        environment,
        tasks: ranks.clone().map(task).collect(),
    }
}

/// The status that a shell would give, and a clause for the user.
pub fn explain(order: &Order, error: &SpawnError) -> (Exit, String) {
    let process = &order.spec.process;
    let program = process.command.first().cloned().unwrap_or_default();
    match error {
        SpawnError::NotFound => (
            Exit::Code(127),
            format!("cannot run {program:?}: command not found"),
        ),
        SpawnError::Other(cause) => (Exit::Code(126), format!("cannot run {program:?}: {cause}")),
        SpawnError::Directory(cause) => (
            Exit::Code(125),
            format!(
                "cannot enter the directory {:?}: {cause}",
                process.directory
            ),
        ),
    }
}

fn variable(name: &str, value: impl ToString) -> (BString, BString) {
    (name.into(), value.to_string().into())
}
