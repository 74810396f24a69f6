//! The state as clients and the scheduler read it.

use std::collections::BTreeMap;

use banyan_api::message::{Error, ErrorKind, Page, Query, Response};
use banyan_api::operations::NodeHealth;
use banyan_api::view::{
    Allotment, LicenseInfo, NodeInfo, PartitionInfo, QueueInfo, ServiceInfo, TreeEdge,
};
use banyan_overlay::{Rank, RankSet};
use banyan_sched::{JobId, Node, Profile, Shape, TimeLimit, hostlist};
use banyan_store::check_key;

use super::kin::{Abroad, Sight};
use super::{Fetch, Outlook, Service, Stall, State};
use crate::protocol::{node_of, rank_of};
use crate::vitals::Vitals;

/// A page takes no further item once it has about this many bytes.
pub(super) const PAGE_BYTES: usize = 512 << 10;
/// More than any item's fields but its texts.
const ITEM_BYTES: usize = 800;

/// More than one counted resource of a node.
const GRES_BYTES: usize = 200;

/// The parents of the nodes that are attached, which only the leader knows.
pub type Parents = BTreeMap<Rank, Option<Rank>>;

/// How each node was last doing, which only the leader knows too.
pub type Pulses = BTreeMap<Rank, Vitals>;

impl State {
    /// All nodes for the scheduler, of which the `usable` ones take jobs unless they are drained.
    pub fn resources(&self, usable: &RankSet) -> Vec<Node> {
        let mut nodes = self.nodes.idle();
        for node in &mut nodes {
            let rank = rank_of(node.id);
            node.keeper = self.working_keeper(rank).filter(|_| usable.contains(rank));
            node.free = self.jobs.free_of(node.id, &node.profile.capacity);
        }
        nodes
    }

    /// The named partitions, or with no names all.
    pub fn find_partitions(&self, names: &[String]) -> Result<Vec<String>, Error> {
        let rules = &self.settings.rules;
        let known = names
            .iter()
            .try_for_each(|name| rules.look_up(name).map(drop));
        known.map_err(|message| Error::new(ErrorKind::NotFound, message))?;
        let all = rules.partitions.iter().map(|it| it.name.clone());
        Ok(all
            .filter(|name| names.is_empty() || names.contains(name))
            .collect())
    }

    /// Answers a query.
    pub fn query(
        &self,
        query: &Query,
        outlook: Outlook,
        parents: &Parents,
        fetch: Fetch,
    ) -> Result<Response, Stall> {
        let ranks_from = |from: u64| {
            self.nodes
                .all()
                .iter()
                .map(|rank| (u64::from(rank.0), rank))
                .filter(move |&(key, _)| key >= from)
        };
        Ok(match query {
            // The leader answers for a version once the archive has sealed it, and for a trial from
            // another state.
            Query::Position | Query::Version(_) | Query::Trial(_) => Response::Done,
            Query::Get(key) => {
                check_key(key).map_err(Error::refused)?;
                Response::Value {
                    revision: self.store.revision(),
                    value: self.store.keys().get(key).cloned(),
                }
            }
            Query::Nodes { from } => {
                let nodes = ranks_from(*from)
                    .filter_map(|(key, rank)| Some((key, self.node_info(rank, outlook)?)));
                Response::Nodes(page(
                    nodes.chain(self.far_nodes(*from, outlook.abroad)),
                    |node| {
                        let names = node.features.iter().chain(&node.partitions);
                        names.map(|name| name.len() + 2).sum::<usize>()
                            + node.gres.len() * GRES_BYTES
                    },
                ))
            }
            Query::Tree { from } => {
                let name = |rank| self.nodes.name(rank).to_owned();
                let edge = |rank| {
                    Some(TreeEdge {
                        name: name(rank),
                        parent: parents.get(&rank)?.map(name),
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
            Query::Allotment { job, node } => {
                Response::Allotment(Box::new(self.allotment(*job, node)?))
            }
            Query::Family => Response::Family(Box::new(self.family(outlook.abroad))),
            Query::Accounts => Response::Accounts(self.accounts(outlook.viewer)),
            Query::Settings => Response::Settings(Box::new(self.settings.clone())),
            Query::Crontab { from } => Response::Crontab(page(self.crontab.list(*from), |it| {
                let texts = it
                    .command
                    .iter()
                    .chain(&it.firings.trouble)
                    .chain([&it.name, &it.schedule.pattern]);
                texts.map(String::len).sum()
            })),
            Query::Queue => Response::Queue(Box::new(self.queue_info())),
            Query::Jobs { filter, from } => {
                Response::Jobs(self.list_jobs(filter, *from, outlook, fetch)?)
            }
            Query::Job(name) => Response::Job(Box::new(self.show_job(*name, outlook, fetch)?)),
        })
    }

    fn allotment(&self, id: JobId, name: &str) -> Result<Allotment, Error> {
        let rank = self.nodes.find(name)?;
        let allotment = || {
            let ((job, of), (member, record)) = (self.jobs.get(id)?, self.nodes.get(rank)?);
            let (attempt, profile) = (job.attempt()?, &record.profile);
            let (_, held) = attempt.remaining.get(&node_of(rank))?;
            let guest = of.spec.guest.as_deref().filter(|it| it.span.is_some());
            let whole = guest
                .and_then(|it| it.span.as_ref())
                .map(|it| &it.whole.tasks);
            Some(Allotment {
                name: hostlist::flattened(&format!("{}{name}", guest.map_or("", |it| &it.prefix))),
                kill_grace: self.settings.rules.kill_grace,
                tasks: attempt
                    .layout
                    .shares()
                    .find(|it| it.node == node_of(rank))?
                    .tasks,
                cores: held.cores,
                threads_per_core: profile.threads_per_core,
                memory_mib: held.memory,
                gres: profile.gres(held),
                features: profile.features.clone(),
                address: member.contact.address.ip(),
                shape: Shape {
                    nodes: whole.map(|it| it.len() as u32).or(of.spec.shape.nodes),
                    tasks: whole.map(|it| it.iter().sum()).or(of.spec.shape.tasks),
                    hosts: None,
                    host_tasks: Vec::new(),
                    excluded: None,
                    ..of.spec.shape.clone()
                },
            })
        };
        allotment().ok_or_else(|| Error::refused(format!("job {id} is not running on {name}")))
    }

    fn queue_info(&self) -> QueueInfo {
        let (rules, nodes) = (&self.settings.rules, self.all_nodes());
        let partitions = rules.partitions.iter().enumerate().map(|(at, partition)| {
            let members = nodes
                .iter()
                .map(|node| &node.profile)
                .filter(|it| it.is_in(at));
            let load = self.jobs.partition_load(&partition.name);
            PartitionInfo {
                name: partition.name.clone(),
                is_default: at == rules.default_partition(),
                state: load.state,
                nodes: members.clone().count() as u32,
                nodelist: hostlist::fold(members.map(|it| &*it.name)),
                default_time: partition.time_limit(TimeLimit::Default),
                max_time: partition.max_time,
                max_nodes: partition.max_nodes,
                priority: partition.priority,
                pending: load.pending.into(),
                running: load.active.into(),
            }
        });
        let free = self.jobs.free_licenses(rules);
        let licenses = rules.licenses.iter().map(|(name, &total)| LicenseInfo {
            name: name.clone(),
            total,
            free: free.other(name),
        });
        QueueInfo {
            policy: rules.policy,
            partitions: partitions.collect(),
            licenses: licenses.collect(),
        }
    }

    fn node_info(&self, rank: Rank, outlook: Outlook) -> Option<NodeInfo> {
        let (member, record) = self.nodes.get(rank)?;
        let info = self.info_of(&record.profile, self.sight(rank, outlook.usable)?);
        let vitals = outlook.pulses.get(&rank).filter(|_| member.up);
        let health = vitals.and_then(Vitals::health);
        let unchecked = (health == Some(NodeHealth::Unchecked))
            .then(|| "its health script has yet to pass".into());
        Some(NodeInfo {
            council: member.voter,
            pid: record.pid,
            address: member.contact.address.to_string(),
            reason: info.reason.or(unchecked),
            load: vitals.map(|it| it.sample.load),
            available_memory_mib: vitals.map(|it| it.sample.available_mib),
            health,
            containment: vitals.map(|it| it.containment),
            ..info
        })
    }

    /// The children's nodes. Their keys are a link's number and a place, and so come after any rank.
    fn far_nodes<'a>(
        &'a self,
        from: u64,
        abroad: &'a Abroad,
    ) -> impl Iterator<Item = (u64, NodeInfo)> {
        self.kin.children().flat_map(move |(id, link)| {
            let first = from.saturating_sub(id.0 << 32);
            let sights = link.sights(abroad.get(&id), first as usize);
            ((id.0 << 32) + first..)
                .zip(sights.map(|(profile, sight)| self.info_of(profile, sight)))
        })
    }

    fn info_of(
        &self,
        profile: &Profile,
        Sight {
            state,
            drained,
            reason,
            free,
            ..
        }: Sight,
    ) -> NodeInfo {
        let (all, rules) = (&profile.capacity, &self.settings.rules);
        let partitions = rules
            .partitions
            .iter()
            .enumerate()
            .filter(|&(at, _)| profile.is_in(at));
        NodeInfo {
            name: profile.name.clone(),
            state,
            drained,
            reason,
            council: false,
            cores: all.cores,
            free_cores: free.cores,
            threads_per_core: profile.threads_per_core,
            memory_mib: all.memory,
            free_memory_mib: free.memory,
            gpus: all.gpus,
            free_gpus: free.gpus,
            gres: profile.gres(all),
            features: profile.features.clone(),
            weight: profile.weight,
            switch: (profile
                .switch
                .and_then(|at| rules.switches.get(at as usize)))
            .map(|it| it.name.clone()),
            partitions: partitions.map(|(_, it)| it.name.clone()).collect(),
            pid: 0,
            address: String::new(),
            load: None,
            available_memory_mib: None,
            health: None,
            containment: None,
        }
    }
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
