//! The fields that `squeue` prints of jobs and steps, for both `-o` and `-O`.

use std::sync::atomic::{AtomicBool, Ordering};

use banyan_api::report::Parts;
use banyan_sched::{Exit, JobState, Per};

use self::Needs::{Nothing, Steps, Texts};
use super::format::{Field, field};
use super::job::{Job, Stream};
use super::sizes;
use super::states::State;
use super::step::Step;
use super::values::{self, NOT_APPLICABLE, NULL, Value};
use crate::slurm::cluster_name;

/// Whether `--expand-patterns` was given.
pub static EXPANDS_PATTERNS: AtomicBool = AtomicBool::new(false);

/// Which larger part of a listing a field needs.
#[derive(Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "each is a field of `Parts`")]
pub enum Needs {
    Nothing,
    Texts,
    Steps,
}

/// The parts that a listing must have for fields with these needs.
pub fn parts(needs: impl Iterator<Item = Needs>) -> Parts {
    needs.fold(Parts::default(), |parts, needs| Parts {
        texts: parts.texts || needs == Texts,
        steps: parts.steps || needs == Steps,
        ..parts
    })
}

/// The fields of jobs. A field for something that Banyan lacks has the value that Slurm prints when it is not
/// set.
#[rustfmt::skip]
pub const JOB_FIELDS: &[Field<Job, Needs>] = &[
    field('a', "Account", "ACCOUNT", Nothing, |job| Value::or_null(job.info.labels.account.as_ref())),
    field(' ', "AccrueTime", "ACCRUE_TIME", Nothing, |job| Value::time_or(job.extras.eligible_time, "N/A")),
    field(' ', "admin_comment", "ADMIN_COMMENT", Nothing, |_| NULL),
    field(' ', "AllocNodes", "ALLOC_NODES", Texts, |job| Value::or_null(submit_host(job))),
    field(' ', "AllocSID", "ALLOC_SID", Nothing, |_| 0.into()),
    field('F', "ArrayJobID", "ARRAY_JOB_ID", Nothing, |job| job.array_id().into()),
    field('K', "ArrayTaskID", "ARRAY_TASK_ID", Nothing, |job| Value::number_or(job.indices(), "N/A")),
    field(' ', "AssocID", "ASSOC_ID", Nothing, |_| 0.into()),
    field(' ', "BatchFlag", "BATCH_FLAG", Nothing, |job| u32::from(job.is_background()).into()),
    field('B', "BatchHost", "EXEC_HOST", Nothing, |job| Value::number_or(job.first_node(), "n/a")),
    field(' ', "BoardsPerNode", "BOARDS_PER_NODE", Nothing, |_| 0.into()),
    field(' ', "BurstBuffer", "BURST_BUFFER", Nothing, |job| Value::or_null(job.burst_buffer())),
    field(' ', "BurstBufferState", "BURST_BUFFER_STATE", Nothing, |_| NULL),
    field(' ', "Cluster", "CLUSTER", Nothing, |_| cluster_name().into()),
    field(' ', "ClusterFeature", "CLUSTER_FEATURES", Nothing, |_| NULL),
    field('o', "Command", "COMMAND", Texts, |job| Value::or_null(job.command())),
    field('k', "Comment", "COMMENT", Nothing, |job| Value::or_null(job.info.labels.comment.as_ref())),
    field(' ', "Container", "CONTAINER", Nothing, |_| NULL),
    field(' ', "ContainerID", "CONTAINERID", Nothing, |_| NULL),
    field('O', "Contiguous", "CONTIGUOUS", Nothing, |job| u32::from(job.extras.request.refinements.is_contiguous).into()),
    field('I', "Cores", "CORES_PER_SOCKET", Nothing, |job| Value::number_or(job.extras.request.refinements.min_cores_per_socket, "*")),
    field('X', "CoreSpec", "CORE_SPEC", Nothing, |_| NOT_APPLICABLE),
    field(' ', "cpus-per-task", "CPUS_PER_TASK", Nothing, |job| job.extras.request.cpus_per_task.into()),
    field(' ', "cpus-per-tres", "CPUS_PER_TRES", Nothing, |job| per_gpu(job.extras.request.refinements.cpus_per_gpu.map(u64::from))),
    field(' ', "Deadline", "DEADLINE", Nothing, |job| Value::time_or(job.extras.deadline, "N/A")),
    field(' ', "DelayBoot", "DELAY_BOOT", Nothing, |_| "0:00".into()),
    field('E', "Dependency", "DEPENDENCY", Texts, |job| Value::or_null(job.dependency())),
    field(' ', "DerivedEC", "DERIVED_EC", Steps, |job| values::exit_code(derived_exit(job)).into()),
    field(' ', "EligibleTime", "ELIGIBLE_TIME", Nothing, |job| Value::time_or(job.extras.eligible_time, "N/A")),
    field('e', "EndTime", "END_TIME", Nothing, |job| Value::time_or(job.end(), job.start().map_or("N/A", |_| "NONE"))),
    field(' ', "Exclusive", "EXCLUSIVE", Nothing, |job| job.exclusive().into()),
    field('x', "ExcNodes", "EXC_NODES", Texts, |job| job.extras.request.excluded.as_deref().unwrap_or_default().into()),
    field(' ', "exit_code", "EXIT_CODE", Nothing, |job| values::exit_code(job.info.exit).into()),
    field('f', "Feature", "FEATURES", Texts, |job| Value::or_null(job.extras.request.constraint.as_ref())),
    field('G', "GroupID", "GROUP", Nothing, |job| job.extras.gid.into()),
    field('g', "GroupName", "GROUP", Nothing, |job| values::group_name(job.extras.gid).into()),
    field(' ', "HetJobID", "HET_JOB_ID", Nothing, |job| Value::number_or(job.component().map(|own| own.primary), "N/A")),
    field(' ', "HetJobIDSet", "HET_JOB_ID_SET", Nothing, |job| Value::number_or(job.component().map(|own| own.ids), "N/A")),
    field(' ', "HetJobOffset", "HET_JOB_OFFSET", Nothing, |job| Value::number_or(job.component().map(|own| u32::from(own.offset)), "N/A")),
    field('i', "JobArrayID", "JOBID", Nothing, |job| Value::ranked(job.info.id.0, job.id())),
    field('A', "JobID", "JOBID", Nothing, |job| Value::ranked(job.info.id.0, job.raw_id())),
    field(' ', "LastSchedEval", "LAST_SCHED_EVAL", Nothing, |job| Value::time_or(job.info.start_time, "N/A")),
    field('W', "Licenses", "LICENSES", Nothing, |job| Value::or_null(job.licenses())),
    field(' ', "LicensesAlloc", "LICENSES_ALLOC", Nothing, |job| Value::or_null(job.info.start_time.and(job.licenses()))),
    field(' ', "MaxCPUs", "MAX_CPUS", Nothing, |job| job.tres().cpus.into()),
    field(' ', "MaxNodes", "MAX_NODES", Nothing, |job| job.extras.request.max_nodes.unwrap_or(job.info.nodes).into()),
    field(' ', "MCSLabel", "MCSLABEL", Nothing, |_| NULL),
    field(' ', "mem-per-tres", "MEM_PER_TRES", Nothing, |job| per_gpu(job.extras.request.refinements.memory_per_gpu)),
    field('c', "MinCpus", "MIN_CPUS", Nothing, |job| job.min_cpus().into()),
    field('m', "MinMemory", "MIN_MEMORY", Nothing, |job| size(job.min_memory())),
    field(' ', "MinTime", "TIME_MIN", Nothing, |job| Value::duration_or(job.extras.min_time, "0:00")),
    field('d', "MinTmpDisk", "MIN_TMP_DISK", Nothing, |job| size(job.extras.request.refinements.min_tmp.unwrap_or(0))),
    field('j', "Name", "NAME", Nothing, |job| job.info.name.as_str().into()),
    field(' ', "Network", "NETWORK", Nothing, |_| NULL),
    field('y', "Nice", "NICE", Nothing, |job| job.extras.nice.into()),
    field('N', "NodeList", "NODELIST", Nothing, |job| job.info.nodelist.as_str().into()),
    field(' ', "NTPerBoard", "NTASKS_PER_BOARD", Nothing, |_| 0.into()),
    field(' ', "NTPerCore", "NTASKS_PER_CORE", Nothing, |job| Value::number_or(job.extras.request.refinements.tasks_per_core, "N/A")),
    field(' ', "NTPerNode", "NTASKS_PER_NODE", Nothing, |job| job.extras.request.tasks_per_node.unwrap_or(0).into()),
    field(' ', "NTPerSocket", "NTASKS_PER_SOCKET", Nothing, |job| Value::number_or(job.extras.request.refinements.tasks_per_socket, "N/A")),
    field('C', "NumCPUs", "CPUS", Nothing, |job| job.tres().cpus.into()),
    field('D', "NumNodes", "NODES", Nothing, |job| job.info.nodes.into()),
    field(' ', "NumTasks", "TASKS", Nothing, |job| job.info.tasks.into()),
    field(' ', "Origin", "ORIGIN", Nothing, |_| "NA".into()),
    field(' ', "OriginRaw", "ORIGIN_RAW", Nothing, |_| "NA".into()),
    field('h', "OverSubscribe", "OVER_SUBSCRIBE", Nothing, |job| job.oversubscribe().into()),
    field('P', "Partition", "PARTITION", Nothing, |job| job.info.partition.as_str().into()),
    field(' ', "PendingTime", "PENDING_TIME", Nothing, |job| job.waited_since(job.info.submit_time).as_secs().into()),
    field(' ', "PreemptTime", "PREEMPT_TIME", Nothing, |job| Value::time_or(job.info.preemption.map(|preemption| preemption.time.wall), "N/A")),
    field(' ', "Prefer", "PREFER", Texts, |job| Value::or_null(job.extras.request.refinements.preferred.as_ref())),
    field('p', "Priority", "PRIORITY", Nothing, |job| job.priority_fraction()),
    field('Q', "PriorityLong", "PRIORITY", Nothing, |job| job.priority_value()),
    field(' ', "Profile", "PROFILE", Nothing, |_| "NotSet".into()),
    field('q', "QOS", "QOS", Nothing, |job| Value::or_null(job.info.labels.qos.as_ref())),
    field('r', "Reason", "REASON", Nothing, |job| job.reason().into()),
    field('R', "ReasonList", "NODELIST(REASON)", Nothing, reason_or_nodes),
    field(' ', "Reboot", "REBOOT", Nothing, |_| 0.into()),
    field('n', "ReqNodes", "REQ_NODES", Texts, |job| job.extras.request.hosts.as_deref().unwrap_or_default().into()),
    field(' ', "ReqSwitch", "REQ_SWITCH", Nothing, |job| job.extras.request.refinements.max_switches.unwrap_or(0).into()),
    field(' ', "Requeue", "REQUEUE", Nothing, |job| u32::from(job.requeues()).into()),
    field('v', "Reservation", "RESERVATION", Nothing, |job| Value::or_null(job.info.reservation.as_ref())),
    field(' ', "ResizeTime", "RESIZE_TIME", Nothing, |_| NOT_APPLICABLE),
    field(' ', "RestartCnt", "RESTART_COUNT", Nothing, |job| job.info.attempt.saturating_sub(1).into()),
    field('Y', "SchedNodes", "SCHEDNODES", Nothing, |_| NULL),
    field('z', "SCT", "S:C:T", Nothing, |job| sockets_cores_threads(job).into()),
    field(' ', "SegmentSize", "SEGMENT_SIZE", Nothing, |_| NOT_APPLICABLE),
    field(' ', "SiblingsActive", "ACTIVE_SIBLINGS", Nothing, |_| "NA".into()),
    field(' ', "SiblingsActiveRaw", "ACTIVE_SIBLINGS_RAW", Nothing, |_| "NA".into()),
    field(' ', "SiblingsViable", "VIABLE_SIBLINGS", Nothing, |_| "NA".into()),
    field(' ', "SiblingsViableRaw", "VIALBLE_SIBLINGS_RAW", Nothing, |_| "NA".into()),
    field('s', "Sluid", "SLUID", Nothing, |_| NOT_APPLICABLE),
    field('H', "Sockets", "SOCKETS_PER_NODE", Nothing, |job| Value::number_or(job.extras.request.refinements.min_sockets, "*")),
    field(' ', "SPerBoard", "SOCKETS_PER_BOARD", Nothing, |_| 0.into()),
    field('S', "StartTime", "START_TIME", Nothing, |job| Value::time_or(job.start(), "N/A")),
    field('T', "State", "STATE", Nothing, |job| job.state().name.into()),
    field('t', "StateCompact", "ST", Nothing, |job| job.state().code.into()),
    field(' ', "StdErr", "STDERR", Texts, |job| file(job, Stream::Error)),
    field(' ', "StdIn", "STDIN", Texts, |job| file(job, Stream::Input)),
    field(' ', "StdOut", "STDOUT", Texts, |job| file(job, Stream::Output)),
    field('V', "SubmitTime", "SUBMIT_TIME", Nothing, |job| Value::time_or(Some(job.info.submit_time), "")),
    field(' ', "system_comment", "SYSTEM_COMMENT", Nothing, |_| NULL),
    field('J', "Threads", "THREADS_PER_CORE", Nothing, |job| Value::number_or(job.extras.request.threads_per_core, "*")),
    field('L', "TimeLeft", "TIME_LEFT", Nothing, |job| Value::duration_or(job.time_left(), "UNLIMITED")),
    field('l', "TimeLimit", "TIME_LIMIT", Nothing, |job| Value::duration_or(job.info.time_limit, "UNLIMITED")),
    field('M', "TimeUsed", "TIME", Nothing, |job| Value::duration_or(Some(job.elapsed()), "")),
    field(' ', "tres-alloc", "TRES_ALLOC", Nothing, |job| job.tres().list().into()),
    field(' ', "tres-bind", "TRES_BIND", Nothing, |_| NOT_APPLICABLE),
    field(' ', "tres-freq", "TRES_FREQ", Nothing, |_| NOT_APPLICABLE),
    field(' ', "tres-per-job", "TRES_PER_JOB", Nothing, |job| Value::number_or(job.gres_per(Per::Job), "N/A")),
    field('b', "tres-per-node", "TRES_PER_NODE", Nothing, |job| Value::number_or(job.gres_per(Per::Node), "N/A")),
    field(' ', "tres-per-socket", "TRES_PER_SOCKET", Nothing, |_| NOT_APPLICABLE),
    field(' ', "tres-per-task", "TRES_PER_TASK", Nothing, |job| Value::number_or(job.gres_per(Per::Task), "N/A")),
    field(' ', "gres", "TRES_PER_NODE", Nothing, |job| Value::number_or(job.gres_per(Per::Node), "N/A")),
    field(' ', "tres", "TRES_ALLOC", Nothing, |job| job.tres().list().into()),
    field('U', "UserID", "UID", Nothing, |job| job.extras.uid.into()),
    field('u', "UserName", "USER", Nothing, |job| job.info.user.as_str().into()),
    field(' ', "Wait4Switch", "WAIT4SWITCH", Nothing, |job| Value::duration_or(job.extras.request.refinements.switch_wait, "0:00")),
    field('w', "WCKey", "WCKEY", Nothing, |job| Value::or_null(job.info.labels.wckey.as_ref())),
    field('Z', "WorkDir", "WORK_DIR", Texts, |job| Value::or_null(job.directory())),
];

/// The fields of steps.
#[rustfmt::skip]
pub const STEP_FIELDS: &[Field<Step, Needs>] = &[
    field(' ', "ArrayJobID", "ARRAY_JOB_ID", Nothing, |step| step.job.array_id().into()),
    field(' ', "ArrayTaskID", "ARRAY_TASK_ID", Nothing, |step| Value::number_or(step.job.indices(), "N/A")),
    field(' ', "Cluster", "CLUSTER", Nothing, |_| cluster_name().into()),
    field(' ', "Container", "CONTAINER", Nothing, |_| NULL),
    field(' ', "ContainerID", "CONTAINERID", Nothing, |_| NULL),
    field(' ', "CPUFreq", "CPU_FREQ", Nothing, |_| "Unknown".into()),
    field(' ', "JobID", "JOB_ID", Nothing, |step| step.job.raw_id().into()),
    field(' ', "Network", "NETWORK", Nothing, |_| NULL),
    field('N', "Nodes", "NODELIST", Nothing, |step| step.record.nodelist.as_str().into()),
    field(' ', "NumCPUs", "NUM_CPUS", Nothing, |step| step.tres().cpus.into()),
    field('A', "NumTasks", "TASKS", Nothing, |step| step.record.tasks.into()),
    field('P', "Partition", "PARTITION", Nothing, |step| step.job.info.partition.as_str().into()),
    field(' ', "ResvPort", "RESERVED_PORTS", Nothing, |_| NULL),
    field('S', "StartTime", "START_TIME", Nothing, |step| Value::time_or(step.record.began, "N/A")),
    field('i', "StepID", "STEPID", Nothing, |step| Value::ranked(step.job.info.id.0, step.id())),
    field('j', "StepName", "NAME", Nothing, |step| step.record.name.as_str().into()),
    field(' ', "Name", "NAME", Nothing, |step| step.record.name.as_str().into()),
    field(' ', "StepState", "STATE", Nothing, |step| step.state().name.into()),
    field('l', "TimeLimit", "TIME_LIMIT", Nothing, |_| "UNLIMITED".into()),
    field('M', "TimeUsed", "TIME", Nothing, |step| Value::duration_or(Some(step.elapsed()), "")),
    field('U', "UserID", "UID", Nothing, |step| step.job.extras.uid.into()),
    field('u', "UserName", "USER", Nothing, |step| step.job.info.user.as_str().into()),
];

fn reason_or_nodes(job: &Job) -> Value<'_> {
    let has_failed = matches!(job.info.state, JobState::Failed | JobState::Timeout);
    match job.state() {
        State::CANCELLED | State::NODE_FAIL => job.info.nodelist.as_str().into(),
        state if state == State::PENDING || has_failed => format!("({})", job.reason()).into(),
        _ => job.info.nodelist.as_str().into(),
    }
}

fn file(job: &Job, stream: Stream) -> Value<'_> {
    Value::or_null(job.file(stream, EXPANDS_PATTERNS.load(Ordering::Relaxed)))
}

/// The host from which the job was submitted, if that is known.
pub fn submit_host(job: &Job) -> Option<&str> {
    job.extras.paths.as_ref()?.submit_host.as_deref()
}

fn sockets_cores_threads(job: &Job) -> String {
    let request = &job.extras.request;
    let counts = [
        request.refinements.min_sockets,
        request.refinements.min_cores_per_socket,
        request.threads_per_core,
    ];
    counts
        .map(|count| Value::number_or(count, "*").text)
        .join(":")
}

fn per_gpu(amount: Option<u64>) -> Value<'static> {
    Value::number_or(amount.map(|amount| format!("gres/gpu:{amount}")), "N/A")
}

fn size(mebibytes: u64) -> Value<'static> {
    Value::ranked(mebibytes, sizes::mebibytes(mebibytes))
}

/// The worst exit of any recorded step of the job.
pub fn derived_exit(job: &Job) -> Option<Exit> {
    let records = job.extras.steps.iter().flat_map(|log| &log.records);
    records.fold(None, |worst, record| Exit::worse(worst, record.exit))
}
