//! Finds the free cores for ranks that a step spawns.
//!
//! A step usually holds all of its job's CPUs on its nodes, however few tasks it has. The scheduler would therefore
//! never start the new ranks there. So they run as a step with `--overlap`, on the cores that no step holds and those
//! that their first ancestor holds without a task, less those that other spawned steps have taken.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::kvs::{Commit, Kvs};
use banyan_api::message::JobFilter;
use banyan_api::store::{Condition, Op, Txn, Value};
use banyan_api::view::{NodeInfo, NodeState};
use banyan_protocol::slurm::parse_per_node;
use banyan_protocol::subinstance::STEP_ID;
use banyan_sched::{Gpus, JobSpec, Memory, Per, Sharing, Submission, count, hostlist};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::spawn::MAX_WAIT;
use crate::calls;
use crate::failure::{Context, Failure, Outcome};

/// The variable of a spawned step that has its [`Ancestor`], as JSON.
const ANCESTOR_VARIABLE: &str = "BANYAN_SPAWN_ANCESTOR";
const LOCK_KEY: &str = ".mpi-spawning";
/// A lock that has had the same holder for this long is that of a helper which was killed.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The step that was not spawned, from which a family of spawned steps descends.
#[derive(Serialize, Deserialize)]
pub struct Ancestor {
    nodelist: String,
    /// Its tasks on each node, and how many nodes in a row have that many.
    tasks: Vec<(u32, u32)>,
    sharing: Sharing,
}

/// The first ancestor of the steps that this process's step spawns. `None` if this process runs in no step.
pub fn ancestor(own: &JobSpec) -> Option<Ancestor> {
    let variable = |name| std::env::var(name).ok();
    variable(STEP_ID)?;
    match own.process.world.family {
        Some(_) => serde_json::from_str(&variable(ANCESTOR_VARIABLE)?).ok(),
        None => Some(Ancestor {
            nodelist: variable("SLURM_STEP_NODELIST")?,
            tasks: parse_per_node(&variable("SLURM_STEP_TASKS_PER_NODE")?)?,
            sharing: own.request.sharing,
        }),
    }
}

/// Keeps other helpers from choosing cores until the new step is listed. Dropping it releases it.
pub struct PlacementLock {
    /// The value of the key, which tells this holder from others. `None` once it is released.
    token: Option<Bytes>,
}

/// Removes the lock if `token` still holds it.
async fn unlock(store: &mut Kvs, token: Bytes) -> Outcome {
    let removal = Txn {
        conditions: vec![(LOCK_KEY.into(), Condition::Is(Value::Inline(token)))],
        ops: vec![Op::Remove(LOCK_KEY.into())],
    };
    Ok(store.commit(removal).await.map(drop)?)
}

impl PlacementLock {
    async fn acquire(store: &mut Kvs) -> Outcome<Self> {
        let token = Bytes::from(getrandom::u64().cannot("get a random number")?.to_string());
        let (mut holder, mut since) = (None, Instant::now());
        loop {
            let lock = Txn {
                conditions: vec![(LOCK_KEY.into(), Condition::Absent)],
                ops: vec![Op::Put(LOCK_KEY.into(), token.clone())],
            };
            if let Commit::Done { .. } = store.commit(lock).await? {
                return Ok(Self { token: Some(token) });
            }
            while let Some(current) = store.get(LOCK_KEY).await? {
                if holder.replace(current.clone()).as_ref() != Some(&current) {
                    since = Instant::now();
                } else if since.elapsed() > LOCK_TIMEOUT {
                    unlock(store, current).await?;
                }
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// Unlike dropping, this waits until the lock is free.
    async fn release(mut self, store: &mut Kvs) -> Outcome {
        unlock(store, self.token.take().unwrap_or_default()).await
    }
}

impl Drop for PlacementLock {
    fn drop(&mut self) {
        if let Some(token) = self.token.take() {
            tokio::spawn(async { unlock(&mut Kvs::new(Client::from_env()), token).await });
        }
    }
}

/// Makes `step` an overlapping step on free cores, or fails if there are too few for [`MAX_WAIT`].
pub async fn place(
    client: &mut Client,
    ancestor: &Ancestor,
    step: &mut Submission,
) -> Outcome<PlacementLock> {
    let (request, deadline) = (&step.spec.request, Instant::now() + MAX_WAIT);
    let (wanted, named) = (
        request.tasks.unwrap_or(1),
        request.hosts.as_deref().map(hostlist::expand).transpose()?,
    );
    let mut store = Kvs::new(Client::from_env().patient());
    let (lock, rooms) = loop {
        let lock = PlacementLock::acquire(&mut store).await?;
        let mut rooms = find_rooms(client, ancestor, &step.spec).await?;
        rooms.retain(|room| {
            named
                .as_ref()
                .is_none_or(|names| names.contains(&room.node.name))
        });
        let (free, capacity) = rooms.iter().fold((0, 0), |(free, all), room| {
            (free + room.tasks, all + room.capacity)
        });
        if free >= wanted {
            break (lock, rooms);
        }
        lock.release(&mut store).await?;
        if capacity < wanted || Instant::now() > deadline {
            return Err(Failure::new(format!(
                "it asks for {}, but the free cores of the job{} have room for {free}; give the job more tasks than its first step",
                count(wanted, "rank"),
                named.map_or(String::new(), |names| format!(" on {}", names.join(","))),
            )));
        }
        sleep(5 * POLL_INTERVAL).await;
    };
    let (request, mut lacking, mut nodes) = (&mut step.spec.request, wanted, Vec::new());
    for room in rooms {
        let tasks = room.tasks.min(lacking);
        if tasks > 0 {
            lacking -= tasks;
            request.host_tasks.push(tasks);
            nodes.push(room.node);
        }
    }
    request.nodes = Some(nodes.len() as u32);
    request.hosts = Some(hostlist::fold(nodes.iter().map(|node| &*node.name)));
    (request.sharing, request.memory) = (Sharing::Overlap, Memory::PerNode(0));
    let count = nodes
        .iter()
        .map(|node| node.gpus)
        .min()
        .filter(|&count| count > 0);
    request.gpus = count.map(|count| {
        Box::new(Gpus {
            count,
            per: Per::Node,
            model: None,
        })
    });
    (step.inherited.environment).push((
        ANCESTOR_VARIABLE.into(),
        serde_json::to_string(ancestor)?.into(),
    ));
    Ok(lock)
}

/// How many of the new tasks fit on one node.
struct Room {
    node: NodeInfo,
    tasks: u32,
    /// How many would fit beside the ancestor alone.
    capacity: u32,
}

async fn find_rooms(
    client: &mut Client,
    ancestor: &Ancestor,
    step: &JobSpec,
) -> Outcome<Vec<Room>> {
    let (cpus_per_task, threads) = (
        step.request.cpus_per_task,
        step.request.threads_per_core.unwrap_or(1),
    );
    let counts = ancestor
        .tasks
        .iter()
        .flat_map(|&(tasks, nodes)| std::iter::repeat_n(tasks, nodes as usize));
    let of_ancestor = BTreeMap::from_iter(
        hostlist::expand(&ancestor.nodelist)?
            .into_iter()
            .zip(counts),
    );
    let mut spawned_cpus = BTreeMap::<String, u32>::new();
    for job in client.jobs(&JobFilter::default()).await? {
        // A spawned step has its nodes before the lock is released.
        if job.nodelist.is_empty() {
            continue;
        }
        let spec = match client.job(job.id.into()).await {
            Err(error) if calls::is_refusal(&error) => continue,
            detail => detail?.spec,
        };
        if spec.process.world.family.is_some() && spec.request.sharing == Sharing::Overlap {
            let hosts = hostlist::expand(spec.request.hosts.as_deref().unwrap_or_default())?;
            for (host, tasks) in hosts.into_iter().zip(&spec.request.host_tasks) {
                *spawned_cpus.entry(host).or_default() += tasks * spec.request.cpus_per_task;
            }
        }
    }
    let room = |node: NodeInfo| {
        let (all, unheld) = (node.cores * threads, node.free_cores * threads);
        let used = of_ancestor
            .get(&node.name)
            .map_or(0, |tasks| tasks * cpus_per_task);
        let free = match ancestor.sharing {
            Sharing::Exclusive if used > 0 => all.saturating_sub(used),
            Sharing::Overlap => unheld.saturating_sub(used),
            _ => unheld,
        };
        Room {
            tasks: free.saturating_sub(spawned_cpus.get(&node.name).copied().unwrap_or(0))
                / cpus_per_task,
            capacity: all.saturating_sub(used) / cpus_per_task,
            node,
        }
    };
    let nodes = client.nodes().await?.into_iter();
    Ok(nodes
        .filter(|node| node.state == NodeState::Up && !node.drained)
        .map(room)
        .collect())
}
