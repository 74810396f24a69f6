//! From an order to the processes that it means on this node.

use banyan_pmi::Job;
use banyan_sched::{Exit, JobKind, Mpi, Role, Stdin, hostlist};
use bstr::BString;

use super::binding::Placement;
use super::io::{Bounds, Source, Spawn, SpawnError, Task};
use super::{files, variables};
use crate::nest::{CONFIG_FILE, SCRIPT_FILE};
use crate::protocol::{Order, Site};
use crate::slurm::tasks::Kind;

pub fn spawn(order: &Order, site: &Site, position: u32, placement: &Placement) -> Spawn {
    let process = &order.spec.process;
    let job = job(order, position);
    let mpi = match order.spec.kind {
        JobKind::Exec => Mpi::None,
        _ if process.role == Role::Nest => Mpi::Pmi,
        _ => process.mpi,
    };
    let script = order.inherited.script.as_ref().filter(|_| position == 0);
    let files = [
        (SCRIPT_FILE, script),
        (CONFIG_FILE, order.inherited.config.as_ref()),
    ];
    let kind = Kind::of(order, site);
    let task = |(local_rank, rank)| {
        let mut environment = variables::of_task(rank, local_rank, mpi, kind);
        environment.extend_from_slice(&placement.gpu_variables[local_rank]);
        Task {
            rank,
            environment,
            cpus: placement.cpus[local_rank].clone(),
            input: source(order, site, position, rank),
        }
    };
    Spawn {
        attempt: order.attempt,
        user: order.user.clone(),
        bounds: Bounds {
            cpus: placement.threads.clone(),
            memory_mib: order.memory_on(site.node),
        },
        command: process.command.clone(),
        role: process.role,
        files: (files
            .into_iter()
            .filter_map(|(name, text)| Some((name, text?.clone()))))
        .collect(),
        task_prolog: process.task_prolog.clone(),
        task_epilog: process.task_epilog.clone(),
        directory: process.directory.clone(),
        umask: process.umask,
        limits: order.inherited.limits.clone(),
        environment: variables::of_share(order, site, &job, mpi, placement),
        mpi,
        tasks: job
            .map
            .ranks_of(position)
            .into_iter()
            .enumerate()
            .map(task)
            .collect(),
        job,
    }
}

fn source(order: &Order, site: &Site, position: u32, rank: u32) -> Source {
    let process = &order.spec.process;
    match (&process.input, process.terminal) {
        _ if process.role == Role::Nest && rank > 0 => Source::Null,
        _ if matches!(process.role, Role::Relay(_)) => Source::Keeper,
        (Stdin::File(pattern), _) => Source::File(files::path(
            order,
            pattern,
            &order.name_of(&site.name),
            position,
            rank,
        )),
        _ if order.spec.kind != JobKind::Foreground => Source::Null,
        (_, Some(window)) if rank == 0 => Source::Terminal(window),
        (Stdin::All, _) => Source::Keeper,
        (&Stdin::Rank(reader), _) if reader == rank => Source::Keeper,
        _ => Source::Null,
    }
}

/// The first keeper's random id tells this attempt from that of another instance on the same host.
fn job(order: &Order, position: u32) -> Job {
    let first = order.layout.shares().next().map_or(0, |it| it.keeper.0);
    let span = order
        .spec
        .guest
        .as_ref()
        .and_then(|guest| guest.span.as_ref());
    let (first, attempt) = span.map_or((first, order.attempt), |it| (it.nonce, order.known_as));
    Job {
        name: format!("banyan-{first:x}.{}.{}", attempt.job, attempt.number),
        map: order.layout.rank_map(&order.spec.process),
        nodelist: hostlist::flattened(&order.nodelist),
        position,
    }
}

/// The status that a shell would give, and a clause for the user.
pub fn explain(order: &Order, error: &SpawnError) -> (Exit, String) {
    let process = &order.spec.process;
    let program = process.command.first().cloned().unwrap_or_default();
    match error {
        SpawnError::NotFound if program.contains(&b'/') => (
            Exit::Code(127),
            format!(
                "cannot run {program:?}: command not found; if it is a script, check the interpreter in its first line, which CRLF spoils"
            ),
        ),
        SpawnError::NotFound => (
            Exit::Code(127),
            format!("cannot run {program:?}: command not found"),
        ),
        SpawnError::Pmix(clause) => (Exit::Code(125), clause.clone()),
        SpawnError::Input(cause) => {
            let file = match &process.input {
                Stdin::File(pattern) => pattern.clone(),
                _ => BString::default(),
            };
            (
                Exit::Code(125),
                format!("cannot read the input file {file:?}: {cause}"),
            )
        }
        SpawnError::Other(cause) => (Exit::Code(126), format!("cannot run {program:?}: {cause}")),
        SpawnError::Directory(cause) => (Exit::Code(125), cannot_enter(&process.directory, cause)),
    }
}

pub fn cannot_enter(directory: &BString, cause: &str) -> String {
    format!("cannot enter the directory {directory:?}: {cause}")
}
