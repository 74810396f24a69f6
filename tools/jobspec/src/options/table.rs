//! The table of job options. An option is written here once, with all its facets, which [`job_options`]
//! explains.
//!
//! A row defines the option's flag, key in `submit --from`, script directive and `BANYAN_DEFAULT_*` variable.
//! The row's facets define the key of the submit hook, the row of `show`, and the flag of `update`.

use std::convert::identity;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use banyan_sched::{
    Array, Dependency, DeviceBinding, Gpus, Gres, JobKind, JobUpdate, Labels, Memory, Mpi, Per,
    Sharing, Spare, Submission, TimeLimit, Timestamp, Tolerate, WarningSignal, units,
};
use bstr::BString;
use clap::builder::Resettable::Reset;
use clap::builder::{BoolishValueParser, OsStringValueParser, TypedValueParser};
use clap::{Arg, ArgMatches};
use serde_json::{Value, json};

use super::facets::Show::{Mebibytes, NoRow, Row, Time};
use super::facets::Step::{Ignores, Inherits, RunOnly};
use super::facets::{Job, JobOption, job_options};
use super::node_counts::NodeCounts;
use super::size;
use super::threads::Hint;
use crate::hosts::{self, HostSource};
use crate::process::cpu_bind::{self, CpuBind};
use crate::process::devices::{GPUS, MEMORY};
use crate::process::distribution::Methods;
use crate::process::inheritance::{Export, Propagate};
use crate::process::{self, bytes, distribution, streams};
use crate::time_spec::{self, unix_seconds};
use crate::values::{self, Exclusive, count_parser};
use crate::{Error, gres};

/// What `--nice` means without a value, as in Slurm.
pub const BARE_NICE: &str = "100";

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
            show: NoRow, sbatch: Some("SBATCH_ARRAY_INX"), step: Ignores, update: [],
        }
        /// Run the job again if it loses a node (the default)
        #[arg(long, overrides_with = "no_requeue")]
        requeue: bool {
            set: |job, options| options.set_requeue(&mut job.spec.kind),
            get: Some(|job| json!(job.spec.kind == JobKind::Background { requeue: true })),
            show: NoRow, sbatch: Some("SBATCH_REQUEUE"), step: Ignores, update: [],
        }
        /// Start the job at most once
        #[arg(long)]
        no_requeue: bool {
            set: |job, options| options.set_requeue(&mut job.spec.kind),
            get: None,
            show: NoRow, sbatch: Some("SBATCH_NO_REQUEUE"), step: Ignores, update: [],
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
            show: NoRow, sbatch: Some("SBATCH_JOB_NAME"), step: Ignores,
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
                labels: |given| given.labels()
            ],
        }
        /// The account to record with the job
        #[arg(short = 'A', long, value_name = "NAME", value_parser = values::label)]
        account: Option<String> {
            set: |job, options| job.spec.labels.account = non_empty(options.account.clone()),
            get: Some(|job| json!(job.spec.labels.account)),
            show: Row("Account"), sbatch: Some("SBATCH_ACCOUNT"), step: Ignores,
            update: [|flag| flag.help("The job's new account; an empty one removes it")],
        }
        /// The quality of service to record with the job
        #[arg(short = 'q', long, value_name = "NAME", value_parser = values::label)]
        qos: Option<String> {
            set: |job, options| job.spec.labels.qos = non_empty(options.qos.clone()),
            get: Some(|job| json!(job.spec.labels.qos)),
            show: Row("QOS"), sbatch: Some("SBATCH_QOS"), step: Ignores,
            update: [|flag| flag.help("The job's new QOS; an empty one removes it")],
        }
        /// The workload key to record with the job
        #[arg(long, value_name = "KEY", value_parser = values::label)]
        wckey: Option<String> {
            set: |job, options| job.spec.labels.wckey = non_empty(options.wckey.clone()),
            get: Some(|job| json!(job.spec.labels.wckey)),
            show: Row("Workload key"), sbatch: Some("SBATCH_WCKEY"), step: Ignores,
            update: [|flag| flag.help("The job's new workload key; an empty one removes it")],
        }
    }

    /// The options that say how many nodes, tasks, CPUs, GPUs and other resources a job needs.
    struct SizeOptions {
        /// How many nodes, with one task each unless -n says more; with a range, or a list such as 1,2,4 or
        /// 1-9:4, as many as are free
        #[arg(short = 'N', long, value_name = "MIN[-MAX]", value_parser = NodeCounts::parse)]
        nodes: Option<NodeCounts> {
            set: |job, options| NodeCounts::apply(options.nodes.as_ref(), &mut job.spec.request),
            get: Some(|job| NodeCounts::to_json(&job.spec.request)),
            show: NoRow, sbatch: None, step: Inherits,
            update: [
                |flag| flag.help("How many nodes"),
                nodes: |given| given.nodes.as_ref().map(NodeCounts::plain_range).transpose()?
            ],
        }
        /// How many tasks
        #[arg(short = 'n', long, value_name = "COUNT", value_parser = count_parser())]
        ntasks: Option<u32> {
            set: |job, options| job.spec.request.tasks = options.ntasks,
            get: Some(|job| json!(job.spec.request.tasks)),
            show: NoRow, sbatch: None, step: Inherits, update: [identity, tasks: |given| given.ntasks],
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
            set: |job, options| options.set_threads(&mut job.spec.request),
            get: Some(|job| json!(job.spec.request.threads_per_core)),
            show: Row("Threads per core"), sbatch: Some("SBATCH_THREADS_PER_CORE"), step: Inherits, update: [],
        }
        /// Count every hardware thread as a CPU (multithread), or use one thread of each core (nomultithread,
        /// compute_bound), and also spread the tasks over the sockets (memory_bound)
        #[arg(long, value_name = "HINT", overrides_with = "threads_per_core", value_parser = Hint::parse)]
        hint: Option<Hint> {
            set: |job, options| options.set_threads(&mut job.spec.request),
            get: Some(|job| json!(Hint::name_in(&job.spec.request))),
            show: Row("Hint"), sbatch: Some("SBATCH_HINT"), step: Ignores, update: [],
        }
        /// At most this many tasks on each core; above 1, hardware threads count as CPUs
        #[arg(long, value_name = "COUNT", value_parser = count_parser())]
        ntasks_per_core: Option<u32> {
            set: |job, options| {
                job.spec.request.refinements.tasks_per_core = options.ntasks_per_core;
                options.set_max_threads(&mut job.spec.request);
            },
            get: Some(|job| json!(job.spec.request.refinements.tasks_per_core)),
            show: Row("Tasks per core"), sbatch: None, step: Inherits, update: [],
        }
        /// At most this many tasks on each socket
        #[arg(long, value_name = "COUNT", value_parser = count_parser())]
        ntasks_per_socket: Option<u32> {
            set: |job, options| job.spec.request.refinements.tasks_per_socket = options.ntasks_per_socket,
            get: Some(|job| json!(job.spec.request.refinements.tasks_per_socket)),
            show: Row("Tasks per socket"), sbatch: None, step: Ignores, update: [],
        }
        /// Use only nodes with at least this many sockets
        #[arg(long, value_name = "COUNT", value_parser = count_parser())]
        sockets_per_node: Option<u32> {
            set: |job, options| job.spec.request.refinements.min_sockets = options.sockets_per_node,
            get: Some(|job| json!(job.spec.request.refinements.min_sockets)),
            show: Row("Sockets per node"), sbatch: None, step: Ignores, update: [],
        }
        /// Use only nodes with at least this many cores in each socket
        #[arg(long, value_name = "COUNT", value_parser = count_parser())]
        cores_per_socket: Option<u32> {
            set: |job, options| job.spec.request.refinements.min_cores_per_socket = options.cores_per_socket,
            get: Some(|job| json!(job.spec.request.refinements.min_cores_per_socket)),
            show: Row("Cores per socket"), sbatch: None, step: Ignores, update: [],
        }
        /// Short for --sockets-per-node, --cores-per-socket and --threads-per-core; * leaves one out
        #[arg(short = 'B', long, value_name = "SOCKETS[:CORES[:THREADS]]", value_parser = size::parse_node_info)]
        extra_node_info: Option<[Option<u32>; 3]> {
            set: |job, options| options.set_node_info(&mut job.spec.request),
            get: None,
            show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// At least this many CPUs on each node
        #[arg(long, value_name = "COUNT", value_parser = count_parser())]
        mincpus: Option<u32> {
            set: |job, options| job.spec.request.refinements.min_cpus = options.mincpus,
            get: Some(|job| json!(job.spec.request.refinements.min_cpus)),
            show: Row("CPUs per node"), sbatch: None, step: Ignores, update: [],
        }
        /// Allocate the CPUs of only one task on each node, and run all the tasks on those
        #[arg(short = 'O', long)]
        overcommit: bool {
            set: |job, options| job.spec.request.refinements.overcommits = options.overcommit,
            get: Some(|job| json!(job.spec.request.refinements.overcommits)),
            show: Row("Overcommit"), sbatch: Some("SBATCH_OVERCOMMIT"), step: Inherits, update: [],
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
            show: Mebibytes("Memory per node"), sbatch: Some("SBATCH_MEM_PER_NODE"), step: Inherits,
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
            show: Mebibytes("Memory per CPU"), sbatch: Some("SBATCH_MEM_PER_CPU"), step: Inherits, update: [identity],
        }
        /// Memory for each GPU
        #[arg(long, value_name = "SIZE", conflicts_with_all = ["mem", "mem_per_cpu"], value_parser = units::parse_mebibytes)]
        mem_per_gpu: Option<u64> {
            set: |job, options| {
                job.spec.request.refinements.memory_per_gpu = options.mem_per_gpu.filter(|&size| size > 0);
                if options.mem_per_gpu.is_some() {
                    job.spec.request.memory = options.memory().unwrap_or_default();
                }
            },
            get: Some(|job| {
                let request = &job.spec.request;
                json!(request.refinements.memory_per_gpu.filter(|_| request.memory == Memory::Proportional))
            }),
            show: Mebibytes("Memory per GPU"), sbatch: Some("SBATCH_MEM_PER_GPU"), step: Inherits, update: [],
        }
        /// Use only nodes whose file system for temporary files has at least this size
        #[arg(long, value_name = "SIZE", value_parser = units::parse_mebibytes)]
        tmp: Option<u64> {
            set: |job, options| job.spec.request.refinements.min_tmp = options.tmp.filter(|&size| size > 0),
            get: Some(|job| json!(job.spec.request.refinements.min_tmp)),
            show: Mebibytes("Temporary space"), sbatch: None, step: Ignores, update: [],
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
        /// GPUs on each node, for each socket of --sockets-per-node
        #[arg(long, value_name = "[MODEL:]COUNT", value_parser = gres::parse_gpus)]
        gpus_per_socket: Option<Gres> {
            set: |job, options| job.spec.request.gpus = options.gpu_request(),
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// GPUs for each task
        #[arg(long, value_name = "[MODEL:]COUNT", value_parser = gres::parse_gpus)]
        gpus_per_task: Option<Gres> {
            set: |job, options| job.spec.request.gpus = options.gpu_request(),
            get: Some(|job| gpu_count(job, Per::Task)),
            show: Row("GPUs per task"), sbatch: Some("SBATCH_GPUS_PER_TASK"), step: Inherits, update: [],
        }
        /// At least this many CPUs for each GPU
        #[arg(long, value_name = "COUNT", value_parser = count_parser())]
        cpus_per_gpu: Option<u32> {
            set: |job, options| job.spec.request.refinements.cpus_per_gpu = options.cpus_per_gpu,
            get: Some(|job| json!(job.spec.request.refinements.cpus_per_gpu)),
            show: Row("CPUs per GPU"), sbatch: Some("SBATCH_CPUS_PER_GPU"), step: Inherits, update: [],
        }
        /// Tasks for each GPU, which then see only that GPU; give either the GPUs or -n
        #[arg(long, value_name = "COUNT", value_parser = count_parser(), conflicts_with = "gpus_per_task")]
        ntasks_per_gpu: Option<u32> {
            set: |job, options| job.spec.request.refinements.tasks_per_gpu = options.ntasks_per_gpu,
            get: Some(|job| json!(job.spec.request.refinements.tasks_per_gpu)),
            show: Row("Tasks per GPU"), sbatch: None, step: Ignores, update: [],
        }
        /// Which GPUs each task sees: closest, single:TASKS, per_task:GPUS, map_gpu:LIST, mask_gpu:LIST or none
        #[arg(long, value_name = "[verbose,]TYPE", value_parser = |text: &str| GPUS.parse(text))]
        gpu_bind: Option<DeviceBinding> {
            set: |job, options| job.spec.request.refinements.gpu_binding = options.gpu_bind.clone(),
            get: Some(|job| json!(GPUS.format(&job.spec.request.refinements.gpu_binding))),
            show: Row("GPU binding"), sbatch: Some("SBATCH_GPU_BIND"), step: Inherits, update: [],
        }
        /// Which NUMA nodes each task's memory comes from: local, rank, map_mem:LIST, mask_mem:LIST or none;
        /// prefer allows others once the first is full
        #[arg(long, value_name = "[verbose,]TYPE", value_parser = |text: &str| MEMORY.parse(text))]
        mem_bind: Option<DeviceBinding> {
            set: |job, options| job.spec.request.refinements.memory_binding = options.mem_bind.clone(),
            get: Some(|job| json!(MEMORY.format(&job.spec.request.refinements.memory_binding))),
            show: Row("Memory binding"), sbatch: Some("SBATCH_MEM_BIND"), step: Inherits, update: [],
        }
        /// Generic resources on each node, such as gpu:a100:2,fpga
        #[arg(long, value_name = "LIST", value_parser = gres::parse)]
        gres: Option<List<Gres>> {
            set: |job, options| job.spec.request.gres = options.gres.clone().unwrap_or_default(),
            get: Some(|job| json!(non_empty(Some(gres::format(&job.spec.request.gres))))),
            show: Row("Gres"), sbatch: Some("SBATCH_GRES"), step: Inherits, update: [],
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
            show: NoRow, sbatch: Some("SBATCH_PARTITION"), step: Ignores,
            update: [identity, partitions: |given| given.partition.clone()],
        }
        /// Use these nodes; a value with a '/' names a file that lists them
        #[arg(short = 'w', long, value_name = "HOSTLIST|FILE", value_parser = HostSource::parse)]
        nodelist: Option<HostSource> {
            set: |job, options| job.spec.request.hosts = non_empty(hostlist(&options.nodelist)?),
            get: Some(|job| json!(job.spec.request.hosts)),
            show: NoRow, sbatch: None, step: Ignores,
            update: [identity, hosts: |given| hostlist(&given.nodelist)?],
        }
        /// Use the nodes that this file lists
        #[arg(short = 'F', long, value_name = "FILE", overrides_with = "nodelist")]
        nodefile: Option<PathBuf> {
            set: |job, options| if let Some(path) = &options.nodefile { job.spec.request.hosts = Some(hosts::read_file(path)?) },
            get: None,
            show: NoRow, sbatch: None, step: Ignores, update: [],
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
        /// Share the nodes with no other job, or with =user only with your other such jobs
        #[arg(long, value_name = "user", num_args = 0..=1, require_equals = true, default_missing_value = "yes")]
        #[arg(value_parser = Exclusive::parse)]
        exclusive: Option<Exclusive> {
            set: |job, options| {
                job.spec.request.sharing = options.sharing();
                // The instance fills in the real uid.
                job.spec.request.refinements.owner = (options.exclusive == Some(Exclusive::User)).then_some(0);
            },
            get: Some(|job| match job.spec.request.refinements.owner {
                Some(_) => json!("user"),
                None => json!(job.spec.request.sharing == Sharing::Exclusive),
            }),
            show: Row("Exclusive"), sbatch: Some("SBATCH_EXCLUSIVE"), step: Ignores, update: [],
        }
        /// Changes nothing, as no partition gives one core to several jobs
        #[arg(short = 's', long, conflicts_with = "exclusive")]
        oversubscribe: bool {
            set: |_job, options| _ = options.oversubscribe,
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// Allocate no resources, and run alongside other jobs on the nodes
        #[arg(long, conflicts_with = "exclusive")]
        overlap: bool {
            set: |job, options| job.spec.request.sharing = options.sharing(),
            get: Some(|job| json!(job.spec.request.sharing == Sharing::Overlap)),
            show: Row("Overlap"), sbatch: None, step: RunOnly, update: [],
        }
    }

    /// The options that say when a job may start, and how long it may run.
    struct TimingOptions {
        /// End the job after this long: 90s, 2h, HH:MM:SS, a number of minutes, or unlimited
        /// [default: the partition's]
        #[arg(short = 't', long, value_name = "DURATION", allow_negative_numbers = true, value_parser = values::time_limit)]
        time: Option<TimeLimit> {
            set: |job, options| job.spec.time_limit = options.time.unwrap_or_default(),
            get: Some(|job| match job.spec.time_limit {
                TimeLimit::Default => Value::Null,
                TimeLimit::Unlimited => json!("unlimited"),
                TimeLimit::Of(limit) => json!(limit.as_secs_f64() / 60.0),
            }),
            // `update` has its own -t, which may be relative to each job's current limit.
            show: NoRow, sbatch: Some("SBATCH_TIMELIMIT"), step: Ignores, update: [],
        }
        /// Accept a time limit as short as this, if --deadline or the partition allows no more
        #[arg(long, value_name = "DURATION", value_parser = values::time_limit)]
        time_min: Option<TimeLimit> {
            set: |job, options| job.spec.start_limits.min_time = options.time_min.and_then(|limit| limit.or(None)),
            get: Some(|job| json!(job.spec.start_limits.min_time.map(units::format_duration))),
            show: Row("Shortest time limit"), sbatch: None, step: Ignores, update: [],
        }
        /// End by this time, and give up once that is no longer possible
        #[arg(long, value_name = "TIME", value_parser = time_spec::parse_future)]
        deadline: Option<Timestamp> {
            set: |job, options| job.spec.start_limits.deadline = options.deadline,
            get: Some(|job| json!(job.spec.start_limits.deadline.map(unix_seconds))),
            show: Time("Deadline"), sbatch: None, step: Ignores, update: [],
        }
        /// Give up unless the job gets its nodes within this time [without a value: 1 s]
        #[arg(short = 'I', long, value_name = "SECONDS", num_args = 0..=1, require_equals = true)]
        #[arg(default_missing_value = "1", value_parser = units::parse_duration)]
        immediate: Option<Duration> {
            set: |job, options| job.spec.start_limits.max_wait = options.immediate.filter(|wait| !wait.is_zero()),
            get: Some(|job| json!(job.spec.start_limits.max_wait.map(units::format_duration))),
            show: Row("Longest wait"), sbatch: None, step: Ignores, update: [],
        }
        /// Start no earlier than this: now+1hour, 16:00, midnight, tomorrow or YYYY-MM-DD[THH:MM[:SS]]
        #[arg(short = 'b', long, value_name = "TIME", value_parser = time_spec::parse_future)]
        begin: Option<Timestamp> {
            set: |job, options| job.deferral.begin = options.begin,
            get: Some(|job| json!(job.deferral.begin.map(unix_seconds))),
            show: NoRow, sbatch: None, step: Ignores, update: [identity, begin: |given| given.begin],
        }
        /// Start after other jobs: after, afterok, afternotok, afterany or aftercorr with :ID, or
        /// singleton; join them with ',' for all or '?' for any
        #[arg(short = 'd', long, value_name = "LIST")]
        dependency: Option<String> {
            set: |job, options| {
                job.deferral.dependency = dependency(&options.dependency)?.filter(|list| !list.conditions.is_empty());
            },
            get: Some(|job| json!(job.deferral.dependency.as_ref().map(ToString::to_string))),
            show: NoRow, sbatch: None, step: Ignores,
            update: [identity, dependency: |given| dependency(&given.dependency)?],
        }
        /// Start only after `banyan release`
        #[arg(short = 'H', long)]
        hold: bool {
            set: |job, options| job.deferral.is_held = options.hold,
            get: Some(|job| json!(job.deferral.is_held)),
            show: NoRow, sbatch: None, step: Ignores, update: [],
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

    /// The options that say how a job handles failures of its nodes.
    struct FaultOptions {
        /// Which node failures the job survives: none, those before its start, or all [default: start]
        #[arg(long, value_name = "none|start|all", value_parser = values::tolerate)]
        tolerate: Option<Tolerate> {
            set: |job, options| job.spec.resilience.tolerate = options.tolerate(),
            get: Some(|job| json!(job.spec.resilience.tolerate)),
            show: Row("Tolerate"), sbatch: None, step: Ignores, update: [],
        }
        /// The same as --tolerate all
        #[arg(short = 'k', long, value_name = "off", num_args = 0..=1, require_equals = true, overrides_with = "tolerate")]
        #[arg(default_missing_value = "on", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
        no_kill: Option<bool> {
            set: |job, options| job.spec.resilience.tolerate = options.tolerate(),
            get: None, show: NoRow, sbatch: Some("SBATCH_NO_KILL"), step: Ignores, update: [],
        }
        /// Prepare more nodes than the job needs, and start on the first that are ready [default: 0]
        #[arg(long, value_name = "COUNT|PERCENT%")]
        spare: Option<Spare> {
            set: |job, options| job.spec.resilience.spare = options.spare.unwrap_or_default(),
            get: Some(|job| match job.spec.resilience.spare {
                Spare::Count(count) => json!(count),
                Spare::Percent(percent) => json!(format!("{percent}%")),
            }),
            show: Row("Spare nodes"), sbatch: None, step: Ignores, update: [],
        }
        /// Replace a node that is not ready after this long
        #[arg(long, value_name = "DURATION", value_parser = values::parse_timeout)]
        launch_timeout: Option<Duration> {
            set: |job, options| job.spec.resilience.launch_timeout = options.launch_timeout,
            get: Some(|job| json!(job.spec.resilience.launch_timeout.map(units::format_duration))),
            show: Row("Launch timeout"), sbatch: None, step: Ignores, update: [],
        }
    }

    /// The options that say how a job's tasks are started. The submit hook neither gets nor sets them. They
    /// are applied last, because `-m arbitrary` may complete the resource request.
    struct ProcessOptions {
        /// How ranks are placed on nodes: block, cyclic, plane=SIZE, or arbitrary for one per entry of -w; then
        /// on sockets and cores, as in block:cyclic; ,Pack fills each node first
        #[arg(short = 'm', long, value_name = "METHOD", default_value = "block", value_parser = distribution::parse)]
        distribution: Methods {
            set: |job, options| options.distribution.apply(&mut job.spec)?,
            get: None, show: NoRow, sbatch: Some("SBATCH_DISTRIBUTION"), step: Ignores, update: [],
        }
        /// Bind tasks to CPUs: none, threads, cores, sockets, ldoms, map_cpu:LIST or mask_cpu:LIST;
        /// verbose reports each binding
        #[arg(long, value_name = "[verbose,]TYPE", value_parser = cpu_bind::parse)]
        cpu_bind: Option<CpuBind> {
            set: |job, options| {
                let CpuBind { binding, numa_binding, is_verbose } = options.cpu_bind.clone().unwrap_or_default();
                (job.spec.process.binding, job.spec.process.shows_binding) = (binding, is_verbose);
                job.spec.request.refinements.numa_binding = numa_binding;
            },
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// The interface offered to MPI libraries: auto, pmi, pmix or none
        #[arg(long, value_name = "KIND", default_value = "auto", value_parser = process::parse_mpi)]
        mpi: Mpi {
            set: |job, options| job.spec.process.mpi = options.mpi,
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Send this signal SECONDS before the time limit, by default 60; with B:, the tasks' children
        /// do not get it
        #[arg(long, value_name = "[B:]SIGNAL[@SECONDS]", value_parser = process::parse_warning_signal)]
        signal: Option<WarningSignal> {
            set: |job, options| job.spec.process.warning = options.signal,
            get: None, show: NoRow, sbatch: Some("SBATCH_SIGNAL"), step: Ignores, update: [],
        }
        /// End the job as soon as a task fails
        #[arg(short = 'K', long, value_name = "0|1", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
        #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
        kill_on_bad_exit: Option<bool> {
            set: |job, options| job.spec.process.kill_on_bad_exit = options.kill_on_bad_exit == Some(true),
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        // Clap reads srun's -K0 and -K1 as -K followed by the flag -0 or -1.
        #[arg(short = '0', hide = true, requires = "kill_on_bad_exit")]
        k0: bool {
            set: |job, options| job.spec.process.kill_on_bad_exit &= !options.k0,
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        #[arg(short = '1', hide = true, requires = "kill_on_bad_exit")]
        k1: bool {
            set: |job, options| job.spec.process.kill_on_bad_exit |= options.k1,
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// The tasks' working directory [default: this one]
        #[arg(short = 'D', long, value_name = "DIR")]
        chdir: Option<PathBuf> {
            set: |job, options| process::set_directory(job, options.chdir.as_deref())?,
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// Which variables tasks get: ALL, NONE, NIL, or a list of ALL, NAME and NAME=VALUE [default: ALL]
        #[arg(long, value_name = "LIST", value_parser = OsStringValueParser::new().map(bytes).try_map(Export::parse))]
        export: Option<Export> {
            set: |job, options| if let Some(export) = options.export.clone() {
                job.spec.process.variables = export.apply(job.spec.kind, &mut job.inherited.environment);
            },
            get: None, show: NoRow, sbatch: Some("SBATCH_EXPORT"), step: Ignores, update: [],
        }
        /// Which soft limits tasks get: ALL, NONE, or a list such as STACK,MEMLOCK [default: all but MEMLOCK]
        #[arg(long, value_name = "LIST", num_args = 0..=1, require_equals = true, default_missing_value = "ALL")]
        #[arg(value_parser = Propagate::parse)]
        propagate: Option<Propagate> {
            set: |job, options| if let Some(list) = &options.propagate { job.inherited.limits = list.limits() },
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// A file for each task's standard input; or, for `run`, which tasks get its input: all, none or
        /// a rank [default: 0]
        #[arg(short = 'i', long, value_name = "PATTERN", value_parser = streams::file_pattern())]
        input: Option<BString> {
            set: |job, options| streams::set_input(&mut job.spec, options.input.as_ref())?,
            get: None, show: NoRow, sbatch: Some("SBATCH_INPUT"), step: Ignores, update: [],
        }
        /// Write standard output, and without -e standard error, to this file, such as out-%j.txt; none
        /// discards it, and for `run` a rank keeps only that rank's output
        #[arg(short = 'o', long, value_name = "PATTERN", value_parser = streams::file_pattern())]
        output: Option<BString> {
            set: |job, options| streams::set_output(&mut job.spec, options.output.as_ref())?,
            get: None, show: NoRow, sbatch: Some("SBATCH_OUTPUT"), step: Ignores, update: [],
        }
        /// Like --output, for standard error
        #[arg(short = 'e', long, value_name = "PATTERN", value_parser = streams::file_pattern())]
        error: Option<BString> {
            set: |job, options| streams::set_error(&mut job.spec, options.error.as_ref())?,
            get: None, show: NoRow, sbatch: Some("SBATCH_ERROR"), step: Ignores, update: [],
        }
        /// Whether the output files are emptied first [default: only in the job's first attempt]
        #[arg(long, value_name = "append|truncate", value_parser = streams::parse_open_mode)]
        open_mode: Option<bool> {
            set: |job, options| job.spec.process.truncate = options.open_mode,
            get: None, show: NoRow, sbatch: Some("SBATCH_OPEN_MODE"), step: Ignores, update: [],
        }
        /// Start each line of output with its task's rank
        #[arg(short = 'l', long)]
        label: bool {
            set: |job, options| job.spec.process.label = options.label,
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Make each task's standard output a terminal, so that programs write each line at once
        #[arg(short = 'u', long)]
        unbuffered: bool {
            set: |job, options| job.spec.process.is_unbuffered = options.unbuffered,
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Run rank 0 on a terminal that is connected to this one, and discard the other ranks' output
        #[arg(long, conflicts_with_all = ["input", "output", "error", "label"])]
        pty: bool {
            set: |job, options| if options.pty { streams::set_terminal(&mut job.spec)? },
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Run this before each task; it may print `export NAME=VALUE`, `unset NAME` and `print TEXT` lines
        #[arg(long, value_name = "PROGRAM")]
        task_prolog: Option<PathBuf> {
            set: |job, options| job.spec.process.task_prolog = process::in_directory(job, &options.task_prolog),
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Run this after each task, for at most 5 s
        #[arg(long, value_name = "PROGRAM")]
        task_epilog: Option<PathBuf> {
            set: |job, options| job.spec.process.task_epilog = process::in_directory(job, &options.task_epilog),
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Run this line with /bin/sh instead of a COMMAND
        #[arg(long, value_name = "LINE", conflicts_with = "command")]
        wrap: Option<OsString> {
            set: |job, options| if let Some(line) = &options.wrap { process::set_shell_line(&mut job.spec, line) },
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// The program that each task runs, and its arguments
        #[arg(required_unless_present = "wrap", trailing_var_arg = true)]
        command: Vec<OsString> {
            set: |job, options| if options.wrap.is_none() { process::set_command(&mut job.spec, &options.command) },
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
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

impl NamingOptions {
    fn labels(&self) -> Labels {
        Labels {
            comment: self.comment.clone(),
            account: self.account.clone(),
            qos: self.qos.clone(),
            wckey: self.wckey.clone(),
        }
    }
}

impl SizeOptions {
    /// The memory that was asked for, or `None` if that is nothing or an amount for each GPU.
    fn memory(&self) -> Option<Memory> {
        match (self.mem, self.mem_per_cpu) {
            _ if self.mem_per_gpu == Some(0) => Some(Memory::All),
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
            (Some(Exclusive::Job), _) => Sharing::Exclusive,
            (_, true) => Sharing::Overlap,
            _ => Sharing::Shared,
        }
    }
}

impl FaultOptions {
    fn tolerate(&self) -> Tolerate {
        match self.no_kill {
            Some(true) => Tolerate::All,
            Some(false) | None => self.tolerate.unwrap_or_default(),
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

/// Clap does not parse a dependency, because the meaning of its ids depends on the instance that the command
/// goes to.
fn dependency(text: &Option<String>) -> Result<Option<Dependency>, String> {
    let parse = |text: &String| {
        text.parse()
            .map_err(|error| format!("invalid value '{text}' for '--dependency': {error}"))
    };
    text.as_ref().map(parse).transpose()
}

fn hostlist(source: &Option<HostSource>) -> Result<Option<String>, String> {
    source.as_ref().map(HostSource::read).transpose()
}

fn non_empty(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}
