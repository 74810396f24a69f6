//! The state as clients and the scheduler read it.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use banyan_api::message::{Error, ErrorKind, Page, Query, Response};
use banyan_api::view::{JobDetail, JobEvent, JobInfo, NodeInfo, NodeState, ServiceInfo, TreeEdge};
use banyan_overlay::{Rank, RankSet};
use banyan_sched::{
    Batch, Event, Job, JobId, JobName, JobState, Node, Phase, Trouble, check_fit, hostlist,
    is_in_reach,
};
use banyan_store::check_key;

use super::{Service, State};
use crate::protocol::{node_of, rank_of};

/// A page takes no further item once it has about this many bytes.
const PAGE_BYTES: usize = 512 << 10;
/// More than any item's fields but its texts.
const ITEM_BYTES: usize = 600;
const MAX_NOTICES: usize = 32;

/// What only the leader knows of the nodes.
pub struct Liveness<'a> {
    /// Those that can be given jobs, unless they are drained.
    pub usable: &'a RankSet,
    /// The parents of those that are attached.
    pub parents: &'a BTreeMap<Rank, Option<Rank>>,
}

/// Describes jobs, working out what the queue waits for only if one of them has not started.
pub struct Describer<'a> {
    state: &'a State,
    usable: &'a RankSet,
    resources: OnceCell<Vec<Node<'a>>>,
    prospect: Option<Prospect>,
}

/// What holds for all jobs of one submission that have not started.
struct Prospect {
    batch: JobId,
    nodes: u32,
    waiting_for: &'static str,
}

impl Describer<'_> {
    /// One job in brief.
    pub fn describe(&mut self, id: JobId) -> Option<JobInfo> {
        let (job, batch) = self.state.jobs.get(id)?;
        let (shape, start) = (&batch.spec.shape, job.last_start());
        let (reason, cause, exit) = match &job.phase {
            Phase::Pending => (
                Some(self.prospect(job, batch).waiting_for.into()),
                None,
                None,
            ),
            Phase::Starting(_) => (
                Some("waiting for its nodes to get ready".into()),
                None,
                None,
            ),
            Phase::Running(attempt) => {
                let down: RankSet = attempt
                    .remaining
                    .keys()
                    .map(|&node| rank_of(node))
                    .filter(|&rank| !self.state.nodes.up().contains(rank))
                    .collect();
                let waiting = (!down.is_empty()).then(|| {
                    format!(
                        "waiting for {}, which is down",
                        self.state.nodes.hostlist(&down)
                    )
                });
                (
                    attempt
                        .trouble
                        .clone()
                        .map(|(_, reason)| reason)
                        .or(waiting),
                    None,
                    None,
                )
            }
            Phase::Ended(outcome) => (outcome.reason.clone(), outcome.cause, outcome.exit),
        };
        let width = start
            .map(|(_, nodes, _)| nodes)
            .or(job.launch().map(|it| it.width));
        let nodes = width.unwrap_or_else(|| self.prospect(job, batch).nodes);
        Some(JobInfo {
            id,
            name: batch.spec.name.clone(),
            user: batch.user.name.clone(),
            state: job.state(),
            reason,
            cause,
            nodes,
            tasks: shape.tasks.unwrap_or(nodes),
            nodelist: start.map_or("", |(_, _, nodelist)| nodelist).into(),
            exit,
            attempt: job.attempts + u32::from(start.is_none()),
            array: job.index.map(|index| (job.batch, index)),
            submit_time: job.events.first()?.0,
            start_time: start.map(|(time, ..)| time),
            end_time: job
                .events
                .last()
                .filter(|_| job.state().has_ended())
                .map(|&(time, _)| time),
            time_limit: batch.spec.time_limit,
        })
    }

    fn prospect(&mut self, job: &Job, batch: &Batch) -> &Prospect {
        self.prospect.take_if(|known| known.batch != job.batch);
        self.prospect.get_or_insert_with(|| {
            let shape = &batch.spec.shape;
            let resources = self
                .resources
                .get_or_init(|| self.state.resources(self.usable));
            let hosts = shape
                .hosts
                .as_deref()
                .and_then(|hosts| hostlist::expand(hosts).ok());
            let named = hosts.map(|hosts| BTreeSet::from_iter(hosts).len() as u32);
            let nodes = shape
                .nodes
                .or(named)
                .unwrap_or(1)
                .min(shape.tasks.unwrap_or(u32::MAX));
            let waiting_for = if is_in_reach(job, shape, resources) {
                "waiting for free cores"
            } else if check_fit(shape, resources).is_ok() {
                "waiting for nodes that are down or drained"
            } else {
                "waiting for nodes to join, as those that it needs were removed"
            };
            Prospect {
                batch: job.batch,
                nodes,
                waiting_for,
            }
        })
    }
}

impl State {
    /// All nodes for the scheduler, of which the `usable` ones take jobs unless they are drained.
    pub fn resources(&self, usable: &RankSet) -> Vec<Node<'_>> {
        let nodes = self.nodes.in_order(self.nodes.all()).filter_map(|rank| {
            let (member, record) = self.nodes.get(rank)?;
            let keeper = record
                .keeper
                .filter(|_| member.up && record.drained.is_none() && usable.contains(rank));
            let free_cores = record
                .cores
                .saturating_sub(self.jobs.busy_cores(node_of(rank)));
            Some(Node {
                id: node_of(rank),
                name: &member.name,
                keeper,
                cores: record.cores,
                free_cores,
            })
        });
        nodes.collect()
    }

    /// See [`Describer`].
    pub fn describer<'a>(&'a self, usable: &'a RankSet) -> Describer<'a> {
        Describer {
            state: self,
            usable,
            resources: OnceCell::new(),
            prospect: None,
        }
    }

    /// The latest faults that a job has outlived, as sentences for whoever runs it.
    pub fn notices(&self, id: JobId) -> Vec<String> {
        let events = self
            .jobs
            .get(id)
            .into_iter()
            .flat_map(|(job, _)| &job.events);
        let notices = events.rev().filter_map(|(_, event)| match event {
            Event::Replace(clause) => Some(format!("job {id} replaces {clause}")),
            Event::PutBack => Some(format!(
                "job {id} goes back to the queue, as no free node can stand in"
            )),
            Event::Survive(clause) => Some(format!("job {id} runs on, but {clause}")),
            _ => None,
        });
        let mut notices = Vec::from_iter(notices.take(MAX_NOTICES));
        notices.reverse();
        notices
    }

    /// The jobs that the names stand for, each once and in order.
    pub fn find_jobs(&self, names: &[JobName]) -> Result<Vec<JobId>, Error> {
        let mut ranges = names
            .iter()
            .map(|&name| self.resolve(name))
            .collect::<Result<Vec<_>, _>>()?;
        ranges.sort_by_key(|ids| ids.start);
        let mut covered = 0;
        let ranges = ranges.into_iter().map(|ids| {
            let new = ids.start.max(covered)..ids.end;
            covered = covered.max(ids.end);
            new
        });
        Ok(ranges
            .flat_map(|ids| self.jobs.range(ids))
            .map(|(id, _)| id)
            .collect())
    }

    /// The one job of that name.
    pub fn find_job(&self, name: JobName) -> Result<JobId, Error> {
        let id = JobId(self.resolve(name)?.start);
        if name.index.is_none() && id != name.id {
            return Err(Error::new(
                ErrorKind::IsArray,
                format!("{name} is an array; name one member, as {name}_INDEX"),
            ));
        }
        Ok(id)
    }

    /// Answers a query.
    pub fn query(&self, query: &Query, liveness: &Liveness) -> Result<Response, Error> {
        let ranks_from = |from: u64| {
            self.nodes
                .all()
                .iter()
                .map(|rank| (u64::from(rank.0), rank))
                .filter(move |&(key, _)| key >= from)
        };
        Ok(match query {
            // The leader answers for a version, once the archive has sealed it.
            Query::Position | Query::Version(_) => Response::Done,
            Query::Get(key) => {
                check_key(key).map_err(Error::refused)?;
                Response::Value {
                    revision: self.store.revision(),
                    value: self.store.keys().get(key).cloned(),
                }
            }
            Query::Nodes { from } => {
                let nodes = ranks_from(*from)
                    .filter_map(|(key, rank)| Some((key, self.node_info(rank, liveness)?)));
                Response::Nodes(page(nodes, |_| 0))
            }
            Query::Tree { from } => {
                let name = |rank| self.nodes.name(rank).to_owned();
                let edge = |rank| {
                    Some(TreeEdge {
                        name: name(rank),
                        parent: liveness.parents.get(&rank)?.map(name),
                    })
                };
                Response::Tree(page(
                    ranks_from(*from).filter_map(|(key, rank)| Some((key, edge(rank)?))),
                    |_| 0,
                ))
            }
            Query::Services => {
                let services = Service::ALL.into_iter().filter_map(|service| {
                    let ownership = self.council.owner(service)?;
                    Some(ServiceInfo {
                        name: service.name().into(),
                        owner: self.nodes.name(ownership.owner).into(),
                        epoch: ownership.epoch,
                    })
                });
                Response::Services(services.collect())
            }
            Query::Jobs { named, all, from } => {
                let ids: Box<dyn Iterator<Item = JobId>> = if named.is_empty() {
                    Box::new(
                        self.jobs
                            .listed(*from)
                            .filter(|(_, job)| *all || !job.state().has_ended())
                            .map(|(id, _)| id),
                    )
                } else {
                    Box::new(
                        self.find_jobs(named)?
                            .into_iter()
                            .filter(|id| id.0 >= *from),
                    )
                };
                let mut describer = self.describer(liveness.usable);
                let jobs = ids.filter_map(|id| Some((id.0, describer.describe(id)?)));
                Response::Jobs(page(jobs, |job| {
                    job.nodelist.len() + job.reason.as_ref().map_or(0, String::len)
                }))
            }
            Query::Job(name) => {
                let id = self.find_job(*name)?;
                let found = self
                    .describer(liveness.usable)
                    .describe(id)
                    .zip(self.jobs.get(id));
                let (info, (job, batch)) = found.ok_or_else(|| no_job(*name))?;
                let events = job.events.iter().map(|(time, event)| {
                    let (event, detail) = explain(event, job.state());
                    JobEvent {
                        time: *time,
                        event: event.into(),
                        detail,
                    }
                });
                Response::Job(Box::new(JobDetail {
                    info,
                    spec: (*batch.spec).clone(),
                    events: events.collect(),
                }))
            }
        })
    }

    fn resolve(&self, name: JobName) -> Result<Range<u64>, Error> {
        self.jobs.resolve(name).ok_or_else(|| no_job(name))
    }

    fn node_info(&self, rank: Rank, liveness: &Liveness) -> Option<NodeInfo> {
        let (member, record) = self.nodes.get(rank)?;
        Some(NodeInfo {
            name: member.name.clone(),
            state: match (member.up, liveness.usable.contains(rank)) {
                (false, _) => NodeState::Down,
                (true, false) => NodeState::Suspect,
                (true, true) => NodeState::Up,
            },
            drained: record.drained.is_some(),
            reason: record
                .drained
                .as_ref()
                .and_then(|drain| drain.reason.clone())
                .or_else(|| record.down_reason.clone()),
            council: member.voter,
            cores: record.cores,
            free_cores: record
                .cores
                .saturating_sub(self.jobs.busy_cores(node_of(rank))),
            pid: record.pid,
            address: member.contact.address.to_string(),
        })
    }
}

fn no_job(name: JobName) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("there is no job {name}; `banyan jobs --all` lists them"),
    )
}

/// As many of the keyed items as suit one message. `long_texts` gives an item's unbounded bytes.
fn page<T>(mut items: impl Iterator<Item = (u64, T)>, long_texts: impl Fn(&T) -> usize) -> Page<T> {
    let (mut taken, mut size) = (Vec::new(), 0);
    while size < PAGE_BYTES
        && let Some((_, item)) = items.next()
    {
        size += ITEM_BYTES + long_texts(&item);
        taken.push(item);
    }
    Page {
        items: taken,
        next: items.next().map(|(key, _)| key),
    }
}

fn explain(event: &Event, state: JobState) -> (&'static str, String) {
    match event {
        Event::Submit => ("submit", String::new()),
        Event::Prepare(nodes) => ("prepare", nodes.clone()),
        Event::Spare(nodes) => ("spare", nodes.clone()),
        Event::Replace(clause) => ("replace", clause.clone()),
        Event::PutBack => ("put_back", "no free node can stand in".into()),
        Event::Prune(nodes) => ("prune", nodes.clone()),
        Event::Start { nodelist, .. } => ("start", nodelist.clone()),
        Event::Release(nodes) => ("release", nodes.clone()),
        Event::Survive(clause) => ("node_lost", clause.clone()),
        Event::Resize { nodelist, .. } => ("resize", nodelist.clone()),
        Event::Drain(clause) => ("drain", clause.clone()),
        Event::Signal(signal) => ("signal", signal.to_string()),
        Event::NodeDown(name) => ("node_down", name.clone()),
        Event::NodeBack(name) => ("node_back", name.clone()),
        Event::Trouble(trouble, reason) => {
            let word = match trouble {
                Trouble::Spawn => "launch_failed",
                Trouble::Mpi => "mpi_failed",
                Trouble::NodeLost => "node_lost",
                Trouble::Output => "output_failed",
                Trouble::Timeout => "timeout",
                Trouble::Cancelled => "cancel",
            };
            (word, reason.clone())
        }
        Event::Requeue => ("requeue", String::new()),
        Event::End => ("end", format!("{state:?}").to_lowercase()),
    }
}
