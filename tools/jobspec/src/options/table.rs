//! The table of the options that the scheduler sees. An option is written here once, with all its facets,
//! which [`job_options`] explains.
//!
//! A row defines the option's flag, key in `submit --from`, script directive and `BANYAN_DEFAULT_*` variable.
//! The row's facets define the key of the submit hook, the row of `show`, and the flag of `update`.

use std::convert::identity;

use banyan_sched::{
    Array, Dependency, Gpus, Gres, JobKind, JobUpdate, Labels, Memory, Per, Sharing, Submission,
    TimeLimit, Timestamp, units,
};
use clap::builder::Resettable::Reset;
use clap::{Arg, ArgMatches};
use serde_json::{Value, json};

use super::facets::Show::{Mebibytes, Row, Status};
use super::facets::Step::{Ignores, Inherits};
use super::facets::{Job, JobOption, job_options};
use crate::gres;
use crate::hosts::HostSource;
use crate::time_spec::{self, unix_seconds};
use crate::values::{self, NodeRange, count_parser};

/// What `--nice` means without a value, as in Slurm.
pub const BARE_NICE: &str = "100";
/// Slurm's accounting and mail options, each with its short form if it has one. `batch` and `alloc` ignore
/// them with a warning. An option that gets a row in the table must leave this list.
pub const ACCOUNTING_OPTIONS: [(&str, Option<char>); 5] = [
    ("account", Some('A')),
    ("qos", Some('q')),
    ("mail-type", None),
    ("mail-user", None),
    ("wckey", None),
];

/// This type alias makes clap parse a list as one value. Clap would treat a plain `Vec` as a repeated option.
type List<T> = Vec<T>;

job_options! {
    /// The options that only a queued job has, and a foreground job lacks.
    struct BackgroundOptions {
        /// Queue an array with these indices, such as 1-1000, 0,6,16-32 or 0-15:4; append %5 to run at
        /// most five at once
        #[arg(short = 'a', long, value_name = "INDICES", value_parser = units::parse_array)]
        array: Option<Array> {
            set: |job, options| job.array = options.array.clone(),
            get: Some(|job| json!(job.array.as_ref().map(values::format_array))),
            show: Status, sbatch: Some("SBATCH_ARRAY_INX"), step: Ignores, update: [],
        }
        /// Run the job again if it loses a node (the default)
        #[arg(long, overrides_with = "no_requeue")]
        requeue: bool {
            set: |job, options| options.set_requeue(&mut job.spec.kind),
            get: Some(|job| json!(job.spec.kind == JobKind::Background { requeue: true })),
            show: Status, sbatch: Some("SBATCH_REQUEUE"), step: Ignores, update: [],
        }
        /// Start the job at most once
        #[arg(long)]
        no_requeue: bool {
            set: |job, options| options.set_requeue(&mut job.spec.kind),
            get: None,
            show: Status, sbatch: Some("SBATCH_NO_REQUEUE"), step: Ignores, update: [],
        }
    }

    /// The options that describe a job to people.
    struct NamingOptions {
        /// The job's name [default: the command's]
        #[arg(short = 'J', long, value_name = "NAME", value_parser = values::job_name)]
        job_name: Option<String> {
            // A job always has a name, so the hook cannot unset it.
            set: |job, options| if let Some(name) = non_empty(options.job_name.clone()) { job.spec.name = name },
            get: Some(|job| json!(job.spec.name)),
            show: Status, sbatch: Some("SBATCH_JOB_NAME"), step: Ignores,
            update: [
                |flag| flag.help("The job's new name").display_order(0),
                name: |given| match given.job_name.as_deref() {
                    Some("") => return Err("a job's name cannot be empty".into()),
                    _ => given.job_name.clone(),
                }
            ],
        }
        /// A note that `show` and `jobs --json` give with the job, of at most 1024 bytes
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = values::label)]
        comment: Option<String> {
            set: |job, options| job.spec.labels.comment = non_empty(options.comment.clone()),
            get: Some(|job| json!(job.spec.labels.comment)),
            show: Row("Comment"), sbatch: None, step: Ignores,
            update: [
                |flag| flag.help("The job's new comment; an empty one removes it"),
                labels: |given| Labels { comment: given.comment.clone() }
            ],
        }
    }

    /// The options that say how many nodes, tasks, CPUs, GPUs and other resources a job needs.
    struct SizeOptions {
        /// How many nodes, with one task each unless -n says more; with a range, as many as are free
        #[arg(short = 'N', long, value_name = "MIN[-MAX]", value_parser = values::node_range)]
        nodes: Option<NodeRange> {
            set: |job, options| {
                job.spec.request.nodes = options.nodes.map(|(min, _)| min);
                job.spec.request.max_nodes = options.nodes.and_then(|(_, max)| max);
            },
            get: Some(|job| match job.spec.request.nodes.zip(job.spec.request.max_nodes) {
                Some((min, max)) => json!(format!("{min}-{max}")),
                None => json!(job.spec.request.nodes),
            }),
            show: Status, sbatch: None, step: Inherits,
            update: [|flag| flag.help("How many nodes"), nodes: |given| given.nodes],
        }
        /// How many tasks
        #[arg(short = 'n', long, value_name = "COUNT", value_parser = count_parser())]
        ntasks: Option<u32> {
            set: |job, options| job.spec.request.tasks = options.ntasks,
            get: Some(|job| json!(job.spec.request.tasks)),
            show: Status, sbatch: None, step: Inherits, update: [identity, tasks: |given| given.ntasks],
        }
        /// Tasks on each node; with -n, the maximum on any node
        #[arg(long, alias = "tasks-per-node", value_name = "COUNT", value_parser = count_parser())]
        ntasks_per_node: Option<u32> {
            set: |job, options| job.spec.request.tasks_per_node = options.ntasks_per_node,
            get: Some(|job| json!(job.spec.request.tasks_per_node)),
            show: Row("Tasks per node"), sbatch: None, step: Inherits, update: [],
        }
        /// CPUs for each task; a CPU is a whole core unless --threads-per-core is given [default: 1]
        #[arg(short = 'c', long, value_name = "COUNT", value_parser = count_parser())]
        cpus_per_task: Option<u32> {
            set: |job, options| job.spec.request.cpus_per_task = options.cpus_per_task.unwrap_or(1),
            get: Some(|job| json!(job.spec.request.cpus_per_task)),
            show: Row("CPUs per task"), sbatch: None, step: Inherits,
            update: [|flag| flag.help("CPUs for each task"), cpus_per_task: |given| given.cpus_per_task],
        }
        /// Use only nodes with at least COUNT hardware threads per core, and count COUNT threads of each
        /// core as CPUs
        #[arg(long, value_name = "COUNT", value_parser = count_parser())]
        threads_per_core: Option<u32> {
            set: |job, options| job.spec.request.threads_per_core = options.threads_per_core,
            get: Some(|job| json!(job.spec.request.threads_per_core)),
            show: Row("Threads per core"), sbatch: Some("SBATCH_THREADS_PER_CORE"), step: Inherits, update: [],
        }
        /// Memory on each node, in MiB or with K, M, G or T; 0 means all of it
        #[arg(long, value_name = "SIZE", value_parser = units::parse_mebibytes)]
        mem: Option<u64> {
            set: |job, options| job.spec.request.memory = options.memory().unwrap_or_default(),
            get: Some(|job| match job.spec.request.memory {
                Memory::All => json!(0),
                Memory::PerNode(size) => json!(size),
                Memory::Proportional | Memory::PerCpu(_) => Value::Null,
            }),
            show: Mebibytes("Memory per node"), sbatch: Some("SBATCH_MEM_PER_NODE"), step: Ignores,
            update: [identity, memory: |given| given.memory()],
        }
        /// Memory for each CPU
        #[arg(long, value_name = "SIZE", conflicts_with = "mem", value_parser = units::parse_mebibytes)]
        mem_per_cpu: Option<u64> {
            set: |job, options| job.spec.request.memory = options.memory().unwrap_or_default(),
            get: Some(|job| match job.spec.request.memory {
                Memory::PerCpu(size) => json!(size),
                Memory::Proportional | Memory::All | Memory::PerNode(_) => Value::Null,
            }),
            show: Mebibytes("Memory per CPU"), sbatch: Some("SBATCH_MEM_PER_CPU"), step: Ignores, update: [identity],
        }
        /// GPUs for the whole job, with at least one on each node
        #[arg(short = 'G', long, value_name = "[MODEL:]COUNT", value_parser = gres::parse_gpus)]
        gpus: Option<Gres> {
            set: |job, options| job.spec.request.gpus = options.gpu_request(),
            get: Some(|job| gpu_count(job, Per::Job)),
            show: Row("GPUs"), sbatch: Some("SBATCH_GPUS"), step: Inherits, update: [],
        }
        /// GPUs on each node
        #[arg(long, value_name = "[MODEL:]COUNT", value_parser = gres::parse_gpus)]
        gpus_per_node: Option<Gres> {
            set: |job, options| job.spec.request.gpus = options.gpu_request(),
            get: Some(|job| gpu_count(job, Per::Node)),
            show: Row("GPUs per node"), sbatch: Some("SBATCH_GPUS_PER_NODE"), step: Inherits, update: [],
        }
        /// GPUs for each task
        #[arg(long, value_name = "[MODEL:]COUNT", value_parser = gres::parse_gpus)]
        gpus_per_task: Option<Gres> {
            set: |job, options| job.spec.request.gpus = options.gpu_request(),
            get: Some(|job| gpu_count(job, Per::Task)),
            show: Row("GPUs per task"), sbatch: Some("SBATCH_GPUS_PER_TASK"), step: Inherits, update: [],
        }
        /// Generic resources on each node, such as gpu:a100:2,fpga
        #[arg(long, value_name = "LIST", value_parser = gres::parse)]
        gres: Option<List<Gres>> {
            set: |job, options| job.spec.request.gres = options.gres.clone().unwrap_or_default(),
            get: Some(|job| json!(non_empty(Some(gres::format(&job.spec.request.gres))))),
            show: Row("Gres"), sbatch: Some("SBATCH_GRES"), step: Ignores, update: [],
        }
        /// Licences for the whole job, such as matlab:2,ansys
        #[arg(short = 'L', long, value_name = "LIST", value_parser = gres::parse_licenses)]
        licenses: Option<List<Gres>> {
            set: |job, options| job.spec.request.licenses = options.licenses.clone().unwrap_or_default(),
            get: Some(|job| json!(non_empty(Some(gres::format(&job.spec.request.licenses))))),
            show: Row("Licences"), sbatch: None, step: Ignores, update: [],
        }
    }

    /// The options that say where a job may run. An empty value means no restriction.
    struct PlacementOptions {
        /// Run in whichever of these partitions can start the job first
        #[arg(short = 'p', long, value_name = "NAME,...", value_parser = values::partitions)]
        partition: Option<List<String>> {
            set: |job, options| job.spec.partitions = options.partition.clone().unwrap_or_default(),
            get: Some(|job| json!(non_empty(Some(job.spec.partitions.join(","))))),
            show: Status, sbatch: Some("SBATCH_PARTITION"), step: Ignores,
            update: [identity, partitions: |given| given.partition.clone()],
        }
        /// Use these nodes; a value with a '/' names a file that lists them
        #[arg(short = 'w', long, value_name = "HOSTLIST|FILE", value_parser = HostSource::parse)]
        nodelist: Option<HostSource> {
            set: |job, options| job.spec.request.hosts = non_empty(hostlist(&options.nodelist)?),
            get: Some(|job| json!(job.spec.request.hosts)),
            show: Status, sbatch: None, step: Ignores,
            update: [identity, hosts: |given| hostlist(&given.nodelist)?],
        }
        /// Avoid these nodes; a value with a '/' names a file that lists them
        #[arg(short = 'x', long, value_name = "HOSTLIST|FILE", value_parser = HostSource::parse)]
        exclude: Option<HostSource> {
            set: |job, options| job.spec.request.excluded = non_empty(hostlist(&options.exclude)?),
            get: Some(|job| json!(job.spec.request.excluded)),
            show: Row("Excluded"), sbatch: None, step: Ignores,
            update: [identity, excluded: |given| hostlist(&given.exclude)?],
        }
        /// Use nodes with these features, such as 'ib&(intel|amd)'
        #[arg(short = 'C', long, value_name = "FEATURES", value_parser = values::constraint)]
        constraint: Option<String> {
            set: |job, options| job.spec.request.constraint = non_empty(options.constraint.clone()),
            get: Some(|job| json!(job.spec.request.constraint)),
            show: Row("Constraint"), sbatch: Some("SBATCH_CONSTRAINT"), step: Ignores,
            update: [identity, constraint: |given| given.constraint.clone()],
        }
        /// Share the nodes with no other job
        #[arg(long)]
        exclusive: bool {
            set: |job, options| job.spec.request.sharing = options.sharing(),
            get: Some(|job| json!(job.spec.request.sharing == Sharing::Exclusive)),
            show: Row("Exclusive"), sbatch: Some("SBATCH_EXCLUSIVE"), step: Ignores, update: [],
        }
        /// Allocate no resources, and run alongside other jobs on the nodes
        #[arg(long, conflicts_with = "exclusive")]
        overlap: bool {
            set: |job, options| job.spec.request.sharing = options.sharing(),
            get: Some(|job| json!(job.spec.request.sharing == Sharing::Overlap)),
            show: Row("Overlap"), sbatch: None, step: Ignores, update: [],
        }
    }

    /// The options that say when a job may start, and how long it may run.
    struct TimingOptions {
        /// End the job after this long: 90s, 2h, HH:MM:SS, a number of minutes, or unlimited
        /// [default: the partition's]
        #[arg(short = 't', long, value_name = "DURATION", value_parser = values::time_limit)]
        time: Option<TimeLimit> {
            set: |job, options| job.spec.time_limit = options.time.unwrap_or_default(),
            get: Some(|job| match job.spec.time_limit {
                TimeLimit::Default => Value::Null,
                TimeLimit::Unlimited => json!("unlimited"),
                TimeLimit::Of(limit) => json!(limit.as_secs_f64() / 60.0),
            }),
            // `update` has its own -t, which may be relative to each job's current limit.
            show: Status, sbatch: Some("SBATCH_TIMELIMIT"), step: Ignores, update: [],
        }
        /// Start no earlier than this: now+1hour, 16:00, midnight, tomorrow or YYYY-MM-DD[THH:MM[:SS]]
        #[arg(short = 'b', long, value_name = "TIME", value_parser = time_spec::parse_future)]
        begin: Option<Timestamp> {
            set: |job, options| job.deferral.begin = options.begin,
            get: Some(|job| json!(job.deferral.begin.map(unix_seconds))),
            show: Status, sbatch: None, step: Ignores, update: [identity, begin: |given| given.begin],
        }
        /// Start after other jobs: after, afterok, afternotok, afterany or aftercorr with :ID, or
        /// singleton; join them with ',' for all or '?' for any
        #[arg(short = 'd', long, value_name = "LIST")]
        dependency: Option<Dependency> {
            set: |job, options| {
                job.deferral.dependency = options.dependency.clone().filter(|list| !list.conditions.is_empty());
            },
            get: Some(|job| json!(job.deferral.dependency.as_ref().map(ToString::to_string))),
            show: Status, sbatch: None, step: Ignores,
            update: [identity, dependency: |given| given.dependency.clone()],
        }
        /// Start only after `banyan release`
        #[arg(short = 'H', long)]
        hold: bool {
            set: |job, options| job.deferral.is_held = options.hold,
            get: Some(|job| json!(job.deferral.is_held)),
            show: Status, sbatch: None, step: Ignores, update: [],
        }
        /// Order the job as if it were submitted POINTS minutes later [without a value: 100]
        #[arg(long, value_name = "POINTS", num_args = 0..=1, require_equals = true)]
        #[arg(default_missing_value = BARE_NICE)]
        nice: Option<i32> {
            set: |job, options| job.spec.nice = options.nice.unwrap_or_default(),
            get: Some(|job| json!(job.spec.nice)),
            show: Row("Nice"), sbatch: None, step: Ignores,
            update: [
                |flag| flag.help("Order the job as if it were submitted POINTS minutes later").display_order(2)
                    .num_args(1).require_equals(false).default_missing_value(Reset).allow_negative_numbers(true),
                nice: |given| given.nice
            ],
        }
    }
}

impl BackgroundOptions {
    fn set_requeue(&self, kind: &mut JobKind) {
        if *kind != JobKind::Foreground {
            let requeue = !self.no_requeue;
            *kind = JobKind::Background { requeue };
        }
    }
}

impl SizeOptions {
    /// The memory that was asked for, or `None` if neither option was given.
    fn memory(&self) -> Option<Memory> {
        match (self.mem, self.mem_per_cpu) {
            (Some(0), _) | (_, Some(0)) => Some(Memory::All),
            (per_node, per_cpu) => (per_node.map(Memory::PerNode)).or(per_cpu.map(Memory::PerCpu)),
        }
    }

    /// The first GPU count that was given of these: per task, per node, per job. The other counts follow from
    /// the numbers of nodes and tasks.
    pub(super) fn gpu_request(&self) -> Option<Box<Gpus>> {
        let asked = [&self.gpus_per_task, &self.gpus_per_node, &self.gpus];
        let model = (asked.into_iter().flatten()).find_map(|gpus| gpus.model.clone());
        let mut counts = asked.into_iter().zip([Per::Task, Per::Node, Per::Job]);
        let (count, per) = counts.find_map(|(gpus, per)| Some((count_of(gpus)?, per)))?;
        Some(Box::new(Gpus { count, per, model }))
    }
}

impl PlacementOptions {
    fn sharing(&self) -> Sharing {
        match (self.exclusive, self.overlap) {
            (true, _) => Sharing::Exclusive,
            (_, true) => Sharing::Overlap,
            _ => Sharing::Shared,
        }
    }
}

/// The count of a GPU option. `ResourceRequest::check` later refuses one that is too large.
pub(super) fn count_of(gpus: &Option<Gres>) -> Option<u32> {
    Some(u32::try_from(gpus.as_ref()?.count).unwrap_or(u32::MAX))
}

/// The job's GPUs if they are counted `per` that unit: a plain number, or the string `MODEL:COUNT`.
fn gpu_count(job: &Job, per: Per) -> Value {
    let gpus = (job.spec.request.gpus.as_ref()).filter(|gpus| gpus.per == per);
    json!(gpus.map(|gpus| match &gpus.model {
        Some(model) => json!(format!("{model}:{}", gpus.count)),
        None => json!(gpus.count),
    }))
}

fn hostlist(source: &Option<HostSource>) -> Result<Option<String>, String> {
    source.as_ref().map(HostSource::read).transpose()
}

fn non_empty(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}
