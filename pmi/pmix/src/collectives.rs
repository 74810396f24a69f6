//! The calls that several ranks make together, other than a fence of the whole job: fences of some ranks, groups, and
//! connecting jobs.
//!
//! All are carried out alike. The nodes that have participants of this job exchange their data in a subset fence. If
//! other jobs take part, the first of those nodes then swaps the result with them through published names, and passes
//! what it gets to the other nodes in a second subset fence.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::channel;
use std::time::Duration;

use banyan_base::cbor;
use banyan_pmi::helper::{Answer, Call};
use banyan_pmi::pmix::Request;
use bstr::BString;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::abi::{self, Proc};
use crate::host::Host;
use crate::keeper::{Awaited, lock};
use crate::{registration, wire};

/// How long a job waits for another to connect. The two have just exchanged their ports, so the other has failed.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Serialize)]
pub enum Kind {
    Fence,
    /// Afterwards each participant can get the data of the others.
    Connect,
    Disconnect,
    ConstructGroup(BString),
    DestructGroup(BString),
}

/// One call, in which all local participants wait.
pub struct Collective {
    kind: Kind,
    /// The participants of each job. `None` stands for all its ranks.
    jobs: BTreeMap<BString, Option<BTreeSet<u32>>>,
    /// The same on every node of every job that takes part, and different for every call.
    pub id: u64,
}

/// What one node brings to a collective.
#[derive(Serialize, Deserialize)]
struct Contribution {
    job: BString,
    job_size: u32,
    /// What libpmix wants passed to the other nodes.
    data: Bytes,
    /// For [`Kind::Connect`]: the data that each local participant has committed.
    rank_data: Vec<(u32, Bytes)>,
}

fn hash(value: &impl Serialize) -> u64 {
    let mut bytes = [0; 8];
    blake3::Hasher::new()
        .update(&cbor::encode(value))
        .finalize_xof()
        .fill(&mut bytes);
    u64::from_be_bytes(bytes)
}

fn into_bytes(answer: Answer) -> Option<Bytes> {
    match answer {
        Answer::Done(bytes) => Some(bytes),
        Answer::NotFound | Answer::Failed => None,
    }
}

impl Collective {
    /// Calls of the same kind and participants are told apart by their order. So call this as each arrives.
    pub fn new(host: &Host, kind: Kind, participants: &[Proc]) -> Self {
        let mut jobs = BTreeMap::new();
        for proc in participants {
            let ranks = jobs
                .entry(proc.namespace.as_bytes().into())
                .or_insert(Some(BTreeSet::new()));
            match ranks {
                Some(ranks) if proc.rank != abi::RANK_WILDCARD => _ = ranks.insert(proc.rank),
                _ => *ranks = None,
            }
        }
        let signature = hash(&(&kind, &jobs));
        let mut counts = lock(&host.collective_counts);
        let count = counts.entry(signature).or_default();
        *count += 1;
        let id = hash(&(signature, *count));
        Self { kind, jobs, id }
    }

    /// Whether the participants are the ranks of this job, all of them and no others.
    pub fn is_whole_job(&self, host: &Host) -> bool {
        let is_all = |ranks: &BTreeSet<u32>| ranks.iter().copied().eq(0..host.job.rank_map.size());
        self.jobs
            .iter()
            .all(|(name, ranks)| *name == host.job.name && ranks.as_ref().is_none_or(is_all))
    }

    /// Waits for the other nodes, and returns the `data` of all nodes, one after another. `None` is a failure.
    pub fn run(&self, host: &Host, data: Bytes) -> Option<Vec<u8>> {
        let job = &host.job;
        let own_ranks = self.jobs.get(job.name.as_bytes())?.as_ref();
        let (nodes, awaited) = match own_ranks {
            None => (Vec::from_iter(0..job.rank_map.nodes()), Awaited::All),
            Some(ranks) => {
                let nodes: Option<BTreeSet<u32>> =
                    ranks.iter().map(|&rank| host.node_of(rank)).collect();
                (
                    Vec::from_iter(nodes?),
                    Awaited::Ranks(Vec::from_iter(ranks.iter().copied())),
                )
            }
        };
        let fence = |round: u8, data| {
            let (id, nodes) = (hash(&(self.id, round)), nodes.clone());
            into_bytes(
                host.keeper
                    .request(Request::SubsetFence { id, nodes }, data, &awaited),
            )
        };
        let local_ranks = job.tasks.iter().map(|task| task.rank);
        let local_ranks =
            local_ranks.filter(|rank| own_ranks.is_none_or(|ranks| ranks.contains(rank)));
        let read = |rank| {
            let (sender, data) = channel();
            host.library
                .read_data(&Proc::new(&job.name, rank), move |data| {
                    _ = sender.send(data)
                });
            Some((rank, data.recv().ok()??))
        };
        let contribution = Contribution {
            job: job.name.as_str().into(),
            job_size: job.rank_map.size(),
            data,
            rank_data: match self.kind {
                Kind::Connect if self.jobs.len() > 1 => local_ranks.filter_map(read).collect(),
                _ => Vec::new(),
            },
        };
        let own = fence(0, cbor::encode_frame(&contribution).into())?;
        let mut others = Bytes::new();
        if self.jobs.len() > 1 {
            // A failed swap gives no bytes, from which all nodes learn of the failure.
            let swapped = (nodes[0] == job.position)
                .then(|| self.swap(host, &own))
                .flatten();
            others = fence(1, swapped.unwrap_or_default()).filter(|others| !others.is_empty())?;
        }
        let mut all = Vec::new();
        for mut frames in [&own[..], &others] {
            while !frames.is_empty() {
                let contribution: Contribution = wire::read(&mut frames).ok()?;
                all.extend_from_slice(&contribution.data);
                if contribution.job != job.name {
                    remember_other_job(host, contribution)?;
                }
            }
        }
        Some(all)
    }

    /// Gives this job's contributions to each of the other jobs, and returns theirs.
    fn swap(&self, host: &Host, own: &Bytes) -> Option<Bytes> {
        let own_name = BString::from(host.job.name.as_str());
        let other_names = || self.jobs.keys().filter(|&name| *name != own_name);
        let name =
            |from: &BString, to: &BString| format!("{:x} from {from} to {to}", self.id).into();
        let publish = |other, value| {
            into_bytes(host.keeper.call(Call::Publish {
                name: name(&own_name, other),
                value,
                is_read_once: true,
            }))
        };
        if !other_names().all(|other| publish(other, own.clone()).is_some()) {
            // An empty value makes the other jobs fail too, where they would wait.
            other_names().for_each(|other| drop(publish(other, Bytes::new())));
            return None;
        }
        let wait = match self.kind {
            Kind::Connect => CONNECT_TIMEOUT,
            _ => Duration::MAX,
        };
        let lookup = |other| {
            into_bytes(host.keeper.call(Call::Lookup(name(other, &own_name), wait)))
                .filter(|theirs| !theirs.is_empty())
        };
        Some(
            other_names()
                .map(lookup)
                .collect::<Option<Vec<_>>>()?
                .concat()
                .into(),
        )
    }
}

fn remember_other_job(host: &Host, contribution: Contribution) -> Option<()> {
    let Contribution {
        job,
        job_size,
        rank_data,
        ..
    } = contribution;
    // The lock makes another collective with the same job wait for the registration.
    let mut known = lock(&host.other_jobs);
    if known.insert(job.clone()) {
        registration::register_other_job(&host.library, &job, job_size).ok()?;
    }
    let entries = rank_data
        .into_iter()
        .map(|(rank, data)| ((job.clone(), rank), data));
    lock(&host.other_ranks).extend(entries);
    Some(())
}
