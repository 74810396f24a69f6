//! The rows of the option table for the resources of a job.

use std::convert::identity;

use banyan_sched::{DeviceBinding, Gpus, Gres, Memory, Per, SHARD, units};
use serde_json::{Value, json};

use super::{List, non_empty};
use crate::gres;
use crate::options::facets::Show::{Mebibytes, NoRow, Row};
use crate::options::facets::Step::{Ignores, Inherits};
use crate::options::facets::{Job, job_options};
use crate::options::node_counts::NodeCounts;
use crate::options::size;
use crate::options::threads::Hint;
use crate::process::devices::{GPUS, MEMORY};
use crate::values::count_parser;

job_options! {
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
        /// Generic resources on each node, such as gpu:a100:2,fpga; shard:COUNT is a part of one GPU
        #[arg(long, value_name = "LIST", value_parser = gres::parse)]
        gres: Option<List<Gres>> {
            set: |job, options| {
                let request = &mut job.spec.request;
                request.gres = options.gres.clone().unwrap_or_default();
                request.refinements.shares_gpu = request.gres.iter().any(|resource| resource.name == SHARD);
            },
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
    pub(in crate::options) fn gpu_request(&self) -> Option<Box<Gpus>> {
        let asked = [&self.gpus_per_task, &self.gpus_per_node, &self.gpus];
        let model = (asked.into_iter().flatten()).find_map(|gpus| gpus.model.clone());
        let mut counts = asked.into_iter().zip([Per::Task, Per::Node, Per::Job]);
        let (count, per) = counts.find_map(|(gpus, per)| Some((count_of(gpus)?, per)))?;
        Some(Box::new(Gpus { count, per, model }))
    }
}

/// The count of a GPU option. `ResourceRequest::check` later refuses one that is too large.
pub(in crate::options) fn count_of(gpus: &Option<Gres>) -> Option<u32> {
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
