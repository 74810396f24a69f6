//! What the launcher that has started this process says: its rank, and its part of the node.

use std::ffi::OsString;
use std::fs::File;
use std::net::IpAddr;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::{Error, SOCKET_VARIABLE};
use banyan_api::message::{Query, Request, Response};
use banyan_api::view::Allotment;
use banyan_node::driver::Given;
use banyan_node::nest;
use banyan_sched::{GPU, JobId, Memory, Shape};

use super::slurm;
use crate::failure::{Context, Outcome};
use crate::sys;

/// These say which task this is, which the agent and the command are not.
const OF_TASK: [&str; 5] = [
    "BANYAN_RANK",
    "BANYAN_SIZE",
    "BANYAN_LOCAL_",
    "BANYAN_NODE_INDEX",
    "BANYAN_CPUS_PER_TASK",
];

pub struct Launcher {
    pub pmi: File,
    pub rank: u32,
    pub size: u32,
    /// What the launcher calls this node.
    pub node: Option<String>,
    /// If the launcher is Banyan.
    pub parent: Option<Parent>,
}

pub struct Parent {
    pub job: JobId,
    /// Of that job.
    pub path: String,
    pub socket: OsString,
    /// Whether this process stands for all the job's tasks on its node, and is not one of them.
    pub is_nest: bool,
    local_rank: u32,
}

/// This agent's part of its node.
pub struct Part {
    pub given: Given,
    /// What the node is called, if the launcher says.
    pub name: Option<String>,
    /// For how many of the launcher's tasks it stands.
    pub tasks: u32,
    pub address: Option<IpAddr>,
    /// That of the job, in a nest.
    pub shape: Option<Shape>,
    pub kill_grace: Option<Duration>,
    /// What all agents have, if the launcher tells only the first.
    pub memory: Option<Memory>,
}

pub fn text(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|it| !it.is_empty())
}

pub fn number<T: std::str::FromStr>(name: &str) -> Option<T> {
    text(name)?.parse().ok()
}

impl Launcher {
    /// Takes its variables out of the environment, if there is one.
    pub fn find(is_nest: bool) -> Outcome<Option<Self>> {
        let (Some(fd), Some(rank), Some(size)) =
            (number("PMI_FD"), number("PMI_RANK"), number("PMI_SIZE"))
        else {
            return Ok(None);
        };
        let pmi = sys::adopt(fd)
            .cannot(format!("use the launcher's PMI_FD={fd}"))?
            .into();
        // Under `mpiexec` in a job of Banyan's or Slurm's, their variables are about some other task.
        let is_launched_by = |rank_variable, size_variable| {
            (number(rank_variable), number(size_variable)) == (Some(rank), Some(size))
                && text("MPI_LOCALNRANKS").is_none()
        };
        let parent = number(nest::LOCAL_JOB_ID).zip(std::env::var_os(SOCKET_VARIABLE));
        let parent = parent.filter(|_| is_nest || is_launched_by("BANYAN_RANK", "BANYAN_SIZE"));
        let parent = parent.map(|(job, socket)| Parent {
            job: JobId(job),
            path: text(nest::JOB_PATH).unwrap_or(job.to_string()),
            socket,
            is_nest,
            local_rank: number("BANYAN_LOCAL_RANK").unwrap_or(0),
        });
        let node = match parent {
            // A job that a parent has lent has that parent's names for its nodes.
            Some(_) => text("BANYAN_NODE").and_then(|path| Some(path.rsplit('/').next()?.into())),
            None => {
                text("SLURMD_NODENAME").filter(|_| is_launched_by("SLURM_PROCID", "SLURM_NTASKS"))
            }
        };
        sys::unset_variables(|name| {
            OF_TASK.iter().any(|prefix| name.starts_with(prefix))
                || banyan_pmi::is_of_connection(name.as_bytes())
        });
        Ok(Some(Self {
            pmi,
            rank,
            size,
            node,
            parent,
        }))
    }

    pub async fn part(&self) -> Outcome<Part> {
        let (parent, node) = match (&self.parent, &self.node) {
            (Some(parent), Some(node)) => (parent, node.clone()),
            (_, node) => {
                let is_slurm = node.is_some();
                let given = Given {
                    cpus: is_slurm.then(slurm::cpus),
                    ..Given::default()
                };
                return Ok(Part {
                    given,
                    name: node.clone(),
                    tasks: 1,
                    address: None,
                    shape: None,
                    kill_grace: None,
                    memory: (is_slurm && self.rank == 0).then(slurm::memory).flatten(),
                });
            }
        };
        let query = Request::Query(Query::Allotment {
            job: parent.job,
            node,
        });
        match Client::new(&parent.socket).patient().call(query).await? {
            Response::Allotment(allotment) => Ok(banyans_part(*allotment, parent)),
            _ => Err(Error::Unexpected.into()),
        }
    }
}

fn banyans_part(
    allotment: Allotment,
    &Parent {
        is_nest,
        local_rank,
        ..
    }: &Parent,
) -> Part {
    let Allotment {
        name,
        kill_grace,
        tasks,
        cores,
        threads_per_core,
        memory_mib,
        mut gres,
        features,
        address,
        shape,
    } = allotment;
    let (own_tasks, agents) = if is_nest { (tasks, 1) } else { (1, tasks) };
    // Beside AMD's variable, CUDA's only counts from 0.
    let names = text("ROCR_VISIBLE_DEVICES").or_else(|| text("CUDA_VISIBLE_DEVICES"));
    let names = names.unwrap_or_default();
    let mut gpu_names = Vec::from_iter(names.split_terminator(',').map(str::to_owned));
    gres.iter_mut().for_each(|it| it.count /= u64::from(agents));
    // Tasks that all see the job's GPUs on their node must not all give out the same.
    let gpus = gres
        .iter()
        .find(|it| it.name == GPU)
        .map_or(0, |it| it.count as usize);
    if gpu_names.len() > gpus {
        gpu_names = gpu_names
            .into_iter()
            .skip(local_rank as usize * gpus)
            .collect();
    }
    let given = Given {
        // A job that overlaps others holds none.
        cores: Some((cores / agents).max(1)),
        threads_per_core: Some(threads_per_core),
        memory: Some(memory_mib / u64::from(agents)),
        gres: Some(gres),
        gpu_names,
        features,
        ..Given::default()
    };
    Part {
        given,
        name: Some(name),
        tasks: own_tasks,
        address: Some(address),
        shape: is_nest.then_some(shape),
        memory: None,
        kill_grace: Some(kill_grace),
    }
}
