//! Turns a run request into the [`Spawn`] that describes this node's tasks, and builds the error messages for
//! a failed spawn.

use std::collections::BTreeSet;

use banyan_pmi::helper::{HELPER_COMMAND, HELPER_RANK};
use banyan_pmi::{LocalTask, Locality, MpiJob, is_fault_tolerant};
use banyan_protocol::slurm::tasks::SlurmKind;
use banyan_protocol::subinstance::{CONFIG_FILE, SCRIPT_FILE};
use banyan_protocol::topology::CpuCore;
use banyan_protocol::{NodeContext, RunRequest, slurm};
use banyan_sched::{Exit, JobKind, Mpi, Role, Stdin, Tolerate, hostlist};
use bstr::BString;

use crate::binding::NodeBinding;
use crate::io::{CgroupLimits, MemoryPolicy, Spawn, SpawnError, StdinSource, Task};
use crate::{output_files, variables};

pub fn build(
    request: &RunRequest,
    context: &NodeContext,
    position: u32,
    binding: &NodeBinding,
) -> Spawn {
    let process = &request.spec.process;
    let job = pmi_job(request, context, position, binding);
    let mpi = match request.spec.kind {
        JobKind::Exec => Mpi::None,
        _ if process.role == Role::Subinstance => Mpi::Pmi,
        // The daemons serve the ranks themselves.
        _ if process.is_launcher => Mpi::None,
        _ => process.mpi,
    };
    let inherited = &request.inherited;
    let script = inherited.script.as_ref().filter(|_| position == 0);
    let files = [
        (SCRIPT_FILE, script),
        (CONFIG_FILE, inherited.config.as_ref()),
    ];
    let file = |(name, text): (_, Option<&BString>)| Some((name, text?.clone()));
    let kind = SlurmKind::of(request, context);
    let task = |(local_rank, task): (_, &LocalTask)| {
        let rank = task.rank;
        let mut environment = variables::for_task(process, task, local_rank, mpi, kind);
        environment.extend_from_slice(&binding.gpu_variables[local_rank]);
        Task {
            rank,
            environment,
            cpus: binding.task_cpus[local_rank].clone(),
            memory: (binding.task_memory.get(local_rank).copied())
                .filter(|_| !context.topology.is_foreign)
                .unwrap_or_default(),
            stdin: stdin_source(request, context, position, rank),
        }
    };
    Spawn {
        attempt: request.attempt,
        user: request.user.clone(),
        cgroup_limits: CgroupLimits {
            cpus: binding.hardware_threads.clone(),
            memory_mib: request.memory_on(context.node),
        },
        command: process.command.clone(),
        // The administrator's mistyped exec must not run what some user has left in the directory.
        searches_directory: request.spec.kind != JobKind::Exec,
        role: process.role,
        is_launcher: process.is_launcher,
        subinstance_files: files.into_iter().filter_map(file).collect(),
        task_prolog: process.task_prolog.clone(),
        task_epilog: process.task_epilog.clone(),
        directory: process.directory.clone(),
        umask: process.umask,
        limits: inherited.limits.clone(),
        environment: variables::for_node(request, context, &job, mpi, binding),
        mpi,
        is_unbuffered: process.is_unbuffered,
        tasks: job.tasks.iter().enumerate().map(task).collect(),
        pmi_job: job,
    }
}

/// The helper has the variables of the node's tasks, which the jobs that it spawns inherit.
pub fn build_helper(
    request: &RunRequest,
    context: &NodeContext,
    position: u32,
    binding: &NodeBinding,
) -> Spawn {
    let tasks = build(request, context, position, binding);
    let helper = Task {
        rank: HELPER_RANK,
        environment: Vec::new(),
        cpus: Vec::new(),
        memory: MemoryPolicy::default(),
        stdin: StdinSource::Null,
    };
    Spawn {
        command: vec![HELPER_COMMAND.into(), tasks.pmi_job.family().into()],
        task_prolog: None,
        task_epilog: None,
        mpi: Mpi::Pmi,
        tasks: vec![helper],
        ..tasks
    }
}

fn stdin_source(
    request: &RunRequest,
    context: &NodeContext,
    position: u32,
    rank: u32,
) -> StdinSource {
    let process = &request.spec.process;
    match (&process.input, process.terminal) {
        _ if process.role == Role::Subinstance && rank > 0 => StdinSource::Null,
        _ if matches!(process.role, Role::Relay(_)) => StdinSource::Pipe,
        (Stdin::File(pattern), _) => {
            let node = request.origin_node_name(&context.name);
            let job = request.identity(context);
            let path = output_files::expand_path(request, &job, pattern, &node, position, rank);
            StdinSource::File(path)
        }
        (Stdin::All, _) if request.spec.kind == JobKind::Exec => StdinSource::Pipe,
        _ if request.spec.kind != JobKind::Foreground => StdinSource::Null,
        (_, Some(window)) if rank == 0 => StdinSource::Terminal(window),
        (Stdin::All, _) => StdinSource::Pipe,
        (&Stdin::Rank(reader), _) if reader == rank => StdinSource::Pipe,
        _ => StdinSource::Null,
    }
}

/// Describes the job for PMI. The job's PMI name includes the random id of its first node's keeper, so that
/// the name differs from those of other instances' jobs on the same host. A job that spans instances uses a
/// number that all its parts share (`nonce`) instead.
fn pmi_job(
    request: &RunRequest,
    context: &NodeContext,
    position: u32,
    binding: &NodeBinding,
) -> MpiJob {
    let origin = request.spec.remote_origin.as_ref();
    let first_keeper = request
        .layout
        .share(0)
        .and_then(|share| share.runner.keeper());
    let (unique_id, attempt) = match origin.and_then(|origin| origin.span.as_ref()) {
        Some(span) => (span.nonce, request.origin_attempt),
        None => (first_keeper.map_or(0, |keeper| keeper.0), request.attempt),
    };
    let process = &request.spec.process;
    let name = match &process.world.family {
        Some(family) => MpiJob::spawned_name(family, request.origin_attempt.job),
        None => format!("banyan-{unique_id:x}.{}.{}", attempt.job, attempt.number),
    };
    let mut job = MpiJob::new(
        name,
        request.layout.rank_map(process),
        hostlist::flattened(&request.nodelist),
        position,
    );
    for (task, cpus) in job.tasks.iter_mut().zip(&binding.task_cpus) {
        task.program = process.world.program_of(task.rank);
        task.locality = (!cpus.is_empty()).then(|| locality(binding, cpus));
    }
    let slots = slurm::total_slots(&context.allocation).filter(|_| request.is_step(context));
    MpiJob {
        program_count: process.world.program_count(),
        universe_size: job.universe_size.max(slots.unwrap_or(0)),
        parent_values: process.world.parent_values.clone(),
        tolerates_losses: request.spec.resilience.tolerate == Tolerate::All
            && is_fault_tolerant([&request.inherited.environment, &process.variables]),
        has_old_keepers: request.has_old_keepers,
        ..job
    }
}

/// Where in the node the hardware threads `cpus` are.
fn locality(binding: &NodeBinding, cpus: &[u32]) -> Locality {
    let threads = BTreeSet::from_iter(cpus.iter().copied());
    let cores = binding.assignment.slots.iter().map(|slot| &slot.core);
    let cores = Vec::from_iter(
        cores.filter(|core| core.threads.iter().any(|thread| threads.contains(thread))),
    );
    let numbers = |number: fn(&CpuCore) -> Option<u32>| {
        Vec::from_iter(BTreeSet::from_iter(
            cores.iter().filter_map(|core| number(core)),
        ))
    };
    Locality {
        sockets: numbers(|core| Some(core.socket)),
        numa_nodes: numbers(|core| Some(core.numa_node)),
        cores: numbers(|core| core.threads.first().copied()),
        threads: threads.into_iter().collect(),
    }
}

/// The exit status that a shell would give for this error, and a message for the user.
pub fn explain_error(request: &RunRequest, error: &SpawnError) -> (Exit, String) {
    let process = &request.spec.process;
    let program = process.command.first().cloned().unwrap_or_default();
    let cannot_run = |cause: &str| format!("cannot run {program:?}: {cause}");
    let (code, message) = match error {
        SpawnError::NotFound if program.contains(&b'/') => {
            let hint =
                "if it is a script, check the interpreter in its first line, which CRLF spoils";
            (127, cannot_run(&format!("command not found; {hint}")))
        }
        SpawnError::NotFound => (127, cannot_run("command not found")),
        SpawnError::Pmix(message) => (125, message.clone()),
        SpawnError::Stdin(cause) => {
            let file = match &process.input {
                Stdin::File(pattern) => pattern.clone(),
                _ => BString::default(),
            };
            (125, format!("cannot read the input file {file:?}: {cause}"))
        }
        SpawnError::Other(cause) => (126, cannot_run(cause)),
        SpawnError::Directory(cause) => (125, cannot_enter_message(&process.directory, cause)),
    };
    (Exit::Code(code), message)
}

pub fn cannot_enter_message(directory: &BString, cause: &str) -> String {
    format!("cannot enter the directory {directory:?}: {cause}")
}
