//! Detecting the PMI launcher that has started this process, and finding out the process's rank and its part
//! of the node's resources.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::net::IpAddr;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::SOCKET_VARIABLE;
use banyan_api::view::AllocationInfo;
use banyan_node::LauncherShare;
use banyan_protocol::subinstance;
use banyan_sched::{GPU, JobId, JobPath, Memory, ResourceRequest};

use super::slurm;
use crate::failure::{Context, Failure, Outcome};
use crate::sys;

/// Prefixes of the variables that describe one task. They are removed, because neither the agent nor the
/// command is that task.
const TASK_VARIABLES: [&str; 5] = [
    "BANYAN_RANK",
    "BANYAN_SIZE",
    "BANYAN_LOCAL_",
    "BANYAN_NODE_INDEX",
    "BANYAN_CPUS_PER_TASK",
];

/// The launcher that has started this process as one of its tasks.
pub struct Launcher {
    /// The connection to the launcher's PMI server.
    pub pmi: File,
    /// This process's rank.
    pub rank: u32,
    /// The number of ranks, which is the number of nodes of the new instance.
    pub size: u32,
    /// The launcher's name for this node, if the launcher is Banyan or Slurm.
    pub node_name: Option<String>,
    /// The job that this process runs in, if the launcher is Banyan.
    pub parent: Option<ParentJob>,
}

/// The Banyan job that has started this process.
pub struct ParentJob {
    /// The job's id in this node's instance. For a remote job it differs from `BANYAN_JOB_ID`.
    pub job: JobId,
    /// The job that this node's instance runs in, or the root.
    pub enclosing: JobPath,
    /// The job's full id, as its user knows it.
    pub path: JobPath,
    /// The value for [`subinstance::ENCLOSING_SOCKETS`], if the job has step ids.
    pub enclosing_sockets: Option<OsString>,
    /// The socket of the agent that runs the job on this node.
    pub socket: OsString,
    /// Whether this process represents all the job's tasks on its node, instead of being one of them.
    pub is_subinstance: bool,
    /// If the job is a secondary: the primary of its group.
    pub primary: Option<JobId>,
    /// If the job leads a heterogeneous job: the number of components. Otherwise 0.
    pub component_count: u16,
    local_rank: u32,
}

/// What the launcher says about the node of this process's agent.
#[derive(Default)]
pub struct LocalNode {
    /// The resources that the agent may offer.
    pub share: LauncherShare,
    /// What the node is called, if the launcher says.
    pub name: Option<String>,
    /// How many tasks of the launcher's job the agent stands for: in a subinstance all of the job's tasks on
    /// this node, and otherwise 1.
    pub tasks: u32,
    /// The IP address to listen on, if the launcher is Banyan.
    pub address: Option<IpAddr>,
    /// The resource request of the enclosing job, if this is a subinstance.
    pub request: Option<ResourceRequest>,
    /// The `kill_grace` of the launching instance, if the launcher is Banyan.
    pub kill_grace: Option<Duration>,
    /// The job's memory request under Slurm. Only rank 0 looks it up, and it applies to all agents.
    pub memory: Option<Memory>,
    /// The number of the first step, if this is a subinstance.
    pub first_step: u64,
    /// The number of the enclosing job's attempt, if this is a subinstance.
    pub attempt: u32,
    /// Whether the enclosing job runs on if it loses a node.
    pub survives_node_loss: bool,
}

/// The value of an environment variable, unless it is unset or empty.
pub fn env_text(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The value of an environment variable, if it is a number.
pub fn env_number<T: std::str::FromStr>(name: &str) -> Option<T> {
    env_text(name)?.parse().ok()
}

impl Launcher {
    /// Returns the launcher if this process has PMI variables, and then removes the launcher's variables
    /// from the environment.
    pub fn detect(is_subinstance: bool) -> Outcome<Option<Self>> {
        let (rank, size) = (env_number("PMI_RANK"), env_number("PMI_SIZE"));
        let (Some(fd), Some(rank), Some(size)) = (env_number("PMI_FD"), rank, size) else {
            return Ok(None);
        };
        if rank >= size {
            return Err(Failure::new(format!(
                "the launcher's PMI_RANK={rank} is not below its PMI_SIZE={size}"
            )));
        }
        let pmi = sys::take_inherited_fd(fd).cannot(format!("use the launcher's PMI_FD={fd}"))?;
        // Under `mpiexec` inside a Banyan or Slurm job, that job's variables describe some other task.
        let is_launched_by = |rank_variable, size_variable| {
            (env_number(rank_variable), env_number(size_variable)) == (Some(rank), Some(size))
                && env_text("MPI_LOCALNRANKS").is_none()
        };
        let job = env_number::<JobPath>(subinstance::LOCAL_JOB_ID);
        let parent = job.zip(std::env::var_os(SOCKET_VARIABLE));
        let parent =
            parent.filter(|_| is_subinstance || is_launched_by("BANYAN_RANK", "BANYAN_SIZE"));
        let parent = parent.and_then(|(job, socket)| {
            Some(ParentJob {
                job: job.jobs().last()?.id,
                enclosing: env_number(subinstance::ALLOC_ID).unwrap_or_default(),
                path: env_number(subinstance::JOB_PATH).or(env_number(subinstance::JOB_ID))?,
                enclosing_sockets: enclosing_sockets(&socket),
                socket,
                is_subinstance,
                primary: env_number(subinstance::PRIMARY_ID)
                    .map(JobId)
                    .filter(|_| is_subinstance),
                component_count: env_number(subinstance::COMPONENT_COUNT)
                    .filter(|_| is_subinstance)
                    .unwrap_or(0),
                local_rank: env_number("BANYAN_LOCAL_RANK").unwrap_or(0),
            })
        });
        let node_name = match parent {
            // A remote job uses its origin's names for nodes, such as `east/n2`. Keep only the last part.
            Some(_) => {
                env_text("BANYAN_NODE").and_then(|path| Some(path.rsplit('/').next()?.into()))
            }
            None => env_text("SLURMD_NODENAME")
                .filter(|_| is_launched_by("SLURM_PROCID", "SLURM_NTASKS")),
        };
        sys::unset_variables(|name| {
            TASK_VARIABLES.iter().any(|prefix| name.starts_with(prefix))
                || banyan_pmi::is_launcher_variable(name.as_bytes())
        });
        Ok(Some(Self {
            pmi: pmi.into(),
            rank,
            size,
            node_name,
            parent,
        }))
    }

    /// Finds out this node's name and resources, from the agent that runs the enclosing job, or from Slurm.
    pub async fn local_node(&self) -> Outcome<LocalNode> {
        if let (Some(parent), Some(node)) = (&self.parent, &self.node_name) {
            let mut client = Client::new(&parent.socket).patient();
            let allocation = client.allocation(parent.job, node.clone()).await?;
            return Ok(local_node_from_parent(allocation, parent));
        }
        let is_slurm = self.node_name.is_some();
        Ok(LocalNode {
            share: LauncherShare {
                cpus: is_slurm.then(slurm::cpus),
                ..LauncherShare::default()
            },
            name: self.node_name.clone(),
            tasks: 1,
            memory: (is_slurm && self.rank == 0).then(slurm::memory).flatten(),
            ..LocalNode::default()
        })
    }
}

/// Appends `socket`, which leads to the instance that runs this process's job, to the sockets of the
/// instances around that. Returns `None` unless this job and all jobs around it have step ids.
fn enclosing_sockets(socket: &OsStr) -> Option<OsString> {
    std::env::var_os(subinstance::HAS_STEP_IDS)?;
    match std::env::var_os(subinstance::ALLOC_ID) {
        None => Some(socket.into()),
        Some(_) => Some(
            [&*std::env::var_os(subinstance::ENCLOSING_SOCKETS)?, socket].join(OsStr::new(":")),
        ),
    }
}

fn local_node_from_parent(mut info: AllocationInfo, parent: &ParentJob) -> LocalNode {
    let (own_tasks, agents) = match parent.is_subinstance {
        true => (info.tasks, 1),
        false => (1, info.tasks),
    };
    // If AMD's variable is set, it has the GPUs' real names, and CUDA's variable only counts from 0.
    let names = env_text("ROCR_VISIBLE_DEVICES").or_else(|| env_text("CUDA_VISIBLE_DEVICES"));
    let names = names.unwrap_or_default();
    let mut gpu_names = Vec::from_iter(names.split_terminator(',').map(str::to_owned));
    for resource in &mut info.gres {
        resource.count /= u64::from(agents);
    }
    // If all tasks see all the job's GPUs on this node, each task's agent must offer different ones.
    let gpus = info.gres.iter().find(|resource| resource.name == GPU);
    let gpus = gpus.map_or(0, |resource| resource.count as usize);
    if gpu_names.len() > gpus {
        gpu_names.drain(..gpu_names.len().min(parent.local_rank as usize * gpus));
    }
    let share = LauncherShare {
        // A job with --overlap holds no cores, but its agent needs at least one.
        cores: Some((info.cores / agents).max(1)),
        threads_per_core: Some(info.threads_per_core),
        memory: Some(info.memory_mib / u64::from(agents)),
        gres: Some(info.gres),
        gpu_names,
        features: info.features,
        ..LauncherShare::default()
    };
    LocalNode {
        share,
        name: Some(info.name),
        tasks: own_tasks,
        address: Some(info.address),
        request: parent.is_subinstance.then_some(info.request),
        memory: None,
        first_step: if parent.enclosing_sockets.is_some() {
            info.first_step
        } else {
            0
        },
        attempt: info.attempt,
        survives_node_loss: info.survives_node_loss,
        kill_grace: Some(info.kill_grace),
    }
}
