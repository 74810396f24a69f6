//! The tasks, CPUs, memory and GPUs that a step gets of its job, which are those that `srun` would give it.

use std::collections::BTreeSet;

use banyan_api::Client;
use banyan_api::client::SOCKET_VARIABLE;
use banyan_api::view::{JobDetail, NodeInfo, NodeState};
use banyan_jobspec::options::Job;
use banyan_jobspec::{CommandLine, Layer, RunArgs, values};
use banyan_sched::{
    DeviceBinding, DeviceChoice, Gpus, GroupRole, MAX_OVERCOMMITTED_TASKS, Memory, Per,
    ResourceRequest, Role, Sharing, hostlist, value_of,
};

use super::EnclosingJob;
use super::components::{JobComponent, read_components};
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::instances::Instances;

/// The variable that a job has if it was given `-c`, whose value may be the default of 1.
const CPUS_PER_TASK: &str = "SLURM_CPUS_PER_TASK";
/// The variable that a job has if it was given `-m`.
const DISTRIBUTION: &str = "SLURM_DISTRIBUTION";
/// What is said of a job without a subinstance when a step is to run in it.
pub const TAKES_NO_STEPS: &str =
    "takes no steps, as only the jobs of sbatch, salloc, batch, alloc and `srun --pty SHELL` do";
const GPU_OPTIONS: [&str; 5] = [
    "gpus",
    "gpus_per_node",
    "gpus_per_socket",
    "gpus_per_task",
    "gres",
];
/// If one of these is typed, the other is not inherited.
const CPU_OPTIONS: [&str; 2] = ["cpus_per_task", "cpus_per_gpu"];
const COUNT_OPTIONS: [&str; 3] = ["nodes", "ntasks", "ntasks_per_node"];
/// With any of these options, a step takes only the CPUs that it asks for.
const EXACT_OPTIONS: [&str; 4] = ["exact", "exclusive", "cpus_per_task", "cpus_per_gpu"];

/// The job that a step runs in.
#[derive(Clone)]
pub struct StepJob {
    request: ResourceRequest,
    has_cpus_per_task: bool,
    /// The job's `-m`, if a step inherits it.
    distribution: Option<String>,
    /// The components, if the job is heterogeneous.
    components: Vec<JobComponent>,
    /// The nodes of the components in which the step does not run.
    other_nodes: BTreeSet<String>,
}

/// Where a step finds the counts of tasks, CPUs and memory that were not typed.
#[derive(Clone, Copy, PartialEq)]
pub enum StepDefaults {
    /// In the job's request, as for `banyan run`.
    Job,
    /// In the command line's base layer, into which `srun` has read Slurm's variables. A script may have
    /// changed or removed those.
    Variables,
    /// Nowhere, as for `srun --external-launcher`. The step has one task on each node, which sees all GPUs.
    Launcher,
}

impl StepJob {
    /// The job inside which the default instance runs. Returns `None` for an instance that is no job's.
    pub async fn find(instances: &Instances) -> Outcome<Option<Self>> {
        let socket = std::env::var_os(SOCKET_VARIABLE).unwrap_or_default();
        if let Some(job) = EnclosingJob::current().filter(|_| super::owns_socket(&socket)) {
            let variable = |name: &str| std::env::var(name).ok();
            return Ok(Some(Self::new(
                job.request,
                JobComponent::all_of_enclosing_job(),
                variable,
            )));
        }
        let Some((outer, job)) = instances.default_job().split_last() else {
            return Ok(None);
        };
        let JobDetail { spec, info, .. } = instances.enclosing_job(&outer, job).await?;
        if spec.process.role != Role::Subinstance {
            let job = instances.default_job();
            return Err(Failure::new(format!("job {job} {TAKES_NO_STEPS}")));
        }
        let mut components = Vec::new();
        if let Some(GroupRole::Component { offset: 0, count }) = spec.group {
            let read =
                async |mut client: Client| read_components(&mut client, info.id, count).await;
            components.extend(
                instances
                    .in_instance(&outer, read)
                    .await?
                    .iter()
                    .map(JobComponent::from),
            );
        }
        let variable = |name: &str| Some(value_of(&spec.process.variables, name)?.to_string());
        Ok(Some(Self::new(spec.request, components, variable)))
    }

    /// `variable` looks up one of the job's Slurm variables.
    fn new(
        request: ResourceRequest,
        components: Vec<JobComponent>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let distribution = match (variable(DISTRIBUTION), variable("SLURM_DIST_PLANESIZE")) {
            (Some(method), Some(size)) if method.starts_with("plane") => {
                Some(format!("plane={size}"))
            }
            // The job's list of nodes would not suit a step of another size.
            (method, _) => {
                method.filter(|text| !text.to_ascii_lowercase().starts_with("arbitrary"))
            }
        };
        Self {
            has_cpus_per_task: variable(CPUS_PER_TASK).is_some() || request.cpus_per_task > 1,
            distribution,
            request,
            components,
            other_nodes: BTreeSet::new(),
        }
    }

    /// Whether the job has several components.
    pub fn is_heterogeneous(&self) -> bool {
        !self.components.is_empty()
    }

    /// The job as a step in the component `index` sees it. The nodes of extensions count as the first
    /// component's. `client` leads to the instance inside the job.
    pub async fn component(&self, client: &mut Client, index: usize) -> Outcome<Self> {
        let last = self.components.len().saturating_sub(1);
        if index > last {
            return Err(Failure::new(format!(
                "the job has no component {index}; its last is {last}"
            )));
        }
        let mut job = self.clone();
        if !self.is_heterogeneous() {
            return Ok(job);
        }
        let mut listed = BTreeSet::new();
        for component in if index == 0 {
            &self.components[1..]
        } else {
            &self.components[index..=index]
        } {
            listed.extend(hostlist::expand(&component.nodelist)?);
        }
        let names = client.nodes().await?.into_iter().map(|node| node.name);
        job.other_nodes = names
            .filter(|name| listed.contains(name) == (index == 0))
            .collect();
        if index > 0 {
            job.request = self.components[index].request.clone();
            job.has_cpus_per_task = job.request.cpus_per_task > 1;
        }
        Ok(job)
    }

    /// Adds to `command_line` what the step inherits. `client` leads to the instance inside the job.
    pub async fn apply_defaults(
        &self,
        client: &mut Client,
        command_line: &mut CommandLine<RunArgs>,
        defaults: StepDefaults,
    ) -> Outcome {
        let typed = command_line.layer();
        let is_typed = COUNT_OPTIONS.map(|id| typed.has(id));
        let implies_counts = typed.has("ntasks_per_gpu")
            || (typed.has("gpus") && (typed.has("gpus_per_task") || typed.has("gpus_per_node")));
        // Unless they are a total, the GPUs say how many tasks each node has, and not how many nodes there are.
        let implies_nodes = typed.has("gpus");
        let typed_cpus = CPU_OPTIONS.map(|id| typed.has(id));
        // Scripts start thousands of one-task steps, which need no list of the nodes.
        let is_single_task = typed.text("ntasks") == Some("1") && self.request.gpus.is_none();
        let mut nodes = match is_single_task {
            true => Vec::new(),
            false => client.nodes().await?,
        };
        nodes.retain(|node| {
            node.state != NodeState::Down && !node.drained && !self.other_nodes.contains(&node.name)
        });

        command_line.raise_base_layer();
        if let Some(method) = &self.distribution
            && defaults == StepDefaults::Job
        {
            command_line.set_if_absent("distribution", [method]);
        }
        let inherits_gpus = !GPU_OPTIONS.iter().any(|id| command_line.layer().has(id));
        let has_own_cpus = command_line.layer().has("cpus_per_task");
        let mut job = Job::default();
        job.spec.request = self.inherited_request(&nodes, defaults);
        job.spec.request.gpus = None;
        command_line.inherit_from(&job).map_err(Failure::usage)?;
        if !(has_own_cpus || (self.has_cpus_per_task && defaults == StepDefaults::Job)) {
            command_line.remove("cpus_per_task");
        }
        match typed_cpus {
            [true, false] => command_line.remove(CPU_OPTIONS[1]),
            [false, true] => command_line.remove(CPU_OPTIONS[0]),
            _ => {}
        }
        let is_arbitrary = (command_line.layer().text("distribution"))
            .is_some_and(|method| method.starts_with("arbitrary"));
        for (id, is_typed) in COUNT_OPTIONS.into_iter().zip(is_typed) {
            let is_launcher = defaults == StepDefaults::Launcher && id != "nodes";
            if !is_typed && (is_arbitrary || implies_counts || is_launcher) {
                command_line.remove(id);
            }
        }
        if !is_arbitrary && !implies_counts {
            complete_counts(command_line, is_typed, &nodes);
        } else if !is_arbitrary && !implies_nodes && !command_line.layer().has("ntasks") {
            command_line.set_if_absent("nodes", [nodes.len().to_string()]);
        }
        if inherits_gpus {
            self.inherit_gpus(command_line, &nodes, defaults);
        }
        Ok(())
    }

    /// The job's request, as far as it gives defaults to a step. `nodes` are those that the job can still use.
    fn inherited_request(&self, nodes: &[NodeInfo], defaults: StepDefaults) -> ResourceRequest {
        let mut request = self.request.clone();
        (request.nodes, request.max_nodes) = (None, None);
        if defaults == StepDefaults::Launcher {
            request.refinements = Default::default();
        }
        if defaults != StepDefaults::Job {
            request.refinements.memory_per_gpu = None;
            (request.tasks, request.tasks_per_node) = (None, None);
            request.memory = Memory::default();
            return request;
        }
        // The tasks of nodes that are down, drained or released are left out.
        let threads = request.threads_per_core.unwrap_or(1);
        let per_node = |node| match request.refinements.overcommits {
            true => MAX_OVERCOMMITTED_TASKS,
            false => room(node, threads, request.cpus_per_task),
        };
        let room: u32 = nodes.iter().map(per_node).fold(0, u32::saturating_add);
        let by_nodes =
            (request.tasks_per_node).map(|tasks| tasks.saturating_mul(nodes.len() as u32));
        let tasks = [request.tasks, by_nodes].into_iter().flatten().min();
        request.tasks = tasks.map(|tasks| tasks.min(room).max(1));
        request
    }

    fn inherit_gpus(
        &self,
        command_line: &mut CommandLine<RunArgs>,
        nodes: &[NodeInfo],
        defaults: StepDefaults,
    ) {
        let Some(&Gpus { count, per, .. }) = self.request.gpus.as_deref() else {
            return;
        };
        let has_all_nodes = number(command_line.layer(), "nodes") == Some(nodes.len() as u32);
        let fewest = nodes.iter().map(|node| node.gpus).min().unwrap_or(0);
        let total: u32 = nodes
            .iter()
            .map(|node| node.gpus)
            .fold(0, u32::saturating_add);
        let (id, count) = match per {
            Per::Node => ("gpus_per_node", count),
            Per::Task if defaults != StepDefaults::Launcher => ("gpus_per_task", count),
            Per::Task if has_all_nodes => ("gpus", total),
            Per::Job if has_all_nodes => ("gpus", count.min(total)),
            // A count for the whole job does not suit a step with fewer nodes.
            Per::Task | Per::Job => ("gpus_per_node", fewest),
        };
        command_line.set_if_absent(id, [count.to_string()]);
    }

    /// Decides what the step holds. `options` are its merged options, from which `request` was built.
    pub fn finish(&self, request: &mut ResourceRequest, options: &Layer) {
        if !self.other_nodes.is_empty() {
            let others = hostlist::fold(self.other_nodes.iter().map(String::as_str));
            request.excluded =
                Some(Vec::from_iter(request.excluded.take().into_iter().chain([others])).join(","));
        }
        if request.sharing != Sharing::Overlap {
            request.sharing = match EXACT_OPTIONS.iter().any(|id| options.has(id)) {
                true => Sharing::Shared,
                false => Sharing::Exclusive,
            };
        }
        // A job with shards has only the GPU that they are on, and a step that inherits them must see it.
        if request.sharing == Sharing::Exclusive && request.shards().is_none() {
            request.refinements.hides_other_gpus = true;
        }
        // The job's `--ntasks-per-gpu` binds the step's tasks too, but does not fix their number.
        if let Some(tasks) = self.request.refinements.tasks_per_gpu
            && request
                .gpus
                .as_ref()
                .is_some_and(|gpus| gpus.per != Per::Task)
            && !["gpu_bind", "ntasks_per_gpu"]
                .iter()
                .any(|id| options.has(id))
        {
            request.refinements.gpu_binding = Some(DeviceBinding {
                choice: DeviceChoice::Shared(tasks),
                ..DeviceBinding::default()
            });
        }
        // In a step, `--exclusive=user` is only `--exclusive`.
        if request.refinements.owner.is_some() {
            request.refinements.owner = None;
        }
        request.memory = match request.memory {
            // With `--mem=0`, a step may use all of the job's memory, and keeps none from other steps.
            Memory::All => Memory::PerNode(0),
            // This is the same amount, unless the job has more CPUs than it asked memory for.
            Memory::PerCpu(_) if request.memory == self.request.memory => Memory::Proportional,
            memory => memory,
        };
    }
}

fn number(layer: &Layer, id: &str) -> Option<u32> {
    layer.text(id)?.parse().ok()
}

/// How many tasks of `cpus_per_task` CPUs fit on a node, if `threads` threads of each core count.
fn room(node: &NodeInfo, threads: u32, cpus_per_task: u32) -> u32 {
    node.cores.saturating_mul(threads) / cpus_per_task.max(1)
}

/// Gives the step its number of nodes, and makes the inherited counts agree with the typed ones. `is_typed`
/// says which of the [`COUNT_OPTIONS`] were typed.
fn complete_counts(
    command_line: &mut CommandLine<RunArgs>,
    is_typed: [bool; 3],
    nodes: &[NodeInfo],
) {
    let [is_nodes_typed, is_tasks_typed, is_per_node_typed] = is_typed;
    let layer = command_line.layer();
    let (mut tasks, per_node) = (number(layer, "ntasks"), number(layer, "ntasks_per_node"));
    let (cpus, threads) = (
        number(layer, "cpus_per_task"),
        number(layer, "threads_per_core"),
    );
    let range = match layer.text("nodes").map(values::node_range) {
        // The parser reports this.
        Some(Err(_)) => return,
        range => range.and_then(Result::ok),
    };
    let mut node_count = range.map_or(u32::MAX, |(min, max)| max.unwrap_or(min));
    let is_packed = (layer.text("distribution"))
        .is_some_and(|method| method.to_ascii_lowercase().ends_with(",pack"));
    if !is_nodes_typed && is_packed && tasks.is_some() {
        command_line.remove("nodes");
    } else if !is_nodes_typed {
        node_count = (node_count
            .min(nodes.len() as u32)
            .min(tasks.unwrap_or(u32::MAX)))
        .max(1);
        command_line.set("nodes", [node_count.to_string()]);
    } else if per_node.is_some() && !is_tasks_typed {
        tasks = None;
        command_line.remove("ntasks");
    }
    match (tasks, per_node, cpus) {
        (Some(tasks), Some(per_node), _) if tasks > node_count.saturating_mul(per_node) => {
            command_line.remove("ntasks_per_node");
            if is_per_node_typed {
                console::warn(&format!(
                    "ignoring --ntasks-per-node {per_node}, which is too small for {tasks} tasks on {node_count} nodes; give -n too"
                ));
            }
        }
        // With only `-c`, the tasks fill the nodes.
        (None, None, Some(cpus)) => {
            let room = |node| room(node, threads.unwrap_or(1), cpus).max(1);
            let mut rooms = Vec::from_iter(nodes.iter().map(room));
            rooms.sort_unstable();
            if let Some(smallest) = rooms.get(..node_count as usize) {
                let tasks = smallest.iter().copied().fold(0, u32::saturating_add);
                command_line.set("ntasks", [tasks.to_string()]);
            }
        }
        _ => {}
    }
}
