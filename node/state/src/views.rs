//! Read-only views of the state, for clients' queries and for the scheduler.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::message::{Error, ErrorKind, Query, Response};
use banyan_api::operations::NodeHealth;
use banyan_api::reservation::ReservationInfo;
use banyan_api::view::{
    AllocationInfo, BufferSpaceInfo, LicenseInfo, NodeInfo, PartitionInfo, QueueInfo, ServiceInfo,
    TreeEdge,
};
use banyan_base::{NodeId, NodeSet, cbor};
use banyan_protocol::health::HealthReport;
use banyan_sched::{
    AssociationId, AssociationInfo, BufferStage, JobId, Node, NodeCatalog, Partition, PlanInput,
    Profile, QosId, Reservation, ReservationTimes, ResourceRequest, Resources, Stamp, TimeLimit,
    Tolerate, hostlist,
};
use banyan_store::check_key;

use crate::federation::NodeStatus;
use crate::pages::fill_page;
use crate::{BlobResult, Fetch, Service, State, ViewContext};

/// An upper bound on the encoded size of one GRES entry of a node.
const GRES_BYTES: usize = 200;

/// An upper bound on the encoded size of one limit with its value.
const LIMIT_BYTES: usize = 48;

/// The tree parent of each attached node, or `None` for the root. This is the leader's soft state.
pub type TreeParents = BTreeMap<NodeId, Option<NodeId>>;

/// The encoded size of an association's texts and lists.
fn association_bytes(info: &AssociationInfo) -> usize {
    let names = [
        &info.coordinators,
        &info.granted_qos,
        &info.revoked_qos,
        &info.qos,
    ];
    let wckey = info.user.iter().flat_map(|(_, defaults)| &defaults.wckey);
    let texts = names
        .into_iter()
        .flatten()
        .chain([&info.description, &info.organization])
        .chain(wckey);
    let limits = info.limits.iter().len() + info.inherited_limits.iter().len();
    texts.map(|text| text.len() + 2).sum::<usize>() + limits * LIMIT_BYTES
}

impl State {
    /// This instance's own nodes, for the scheduler. The `keeper` field is set only for nodes that are
    /// `usable` and not drained, and only those nodes take jobs.
    pub fn sched_nodes(&self, usable: &NodeSet) -> Vec<Node> {
        let mut nodes = self.nodes.sched_nodes();
        for node in &mut nodes {
            let keeper = self.available_keeper(node.id);
            node.keeper = keeper.filter(|_| usable.contains(node.id));
            node.free = self.jobs.free_resources(node.id, &node.profile.capacity);
        }
        nodes
    }

    /// What the planners read at the time `now`, apart from the nodes. The `blocked` jobs
    /// must not start yet.
    pub fn plan_input<'a>(&'a self, now: Stamp, blocked: &'a BTreeSet<JobId>) -> PlanInput<'a> {
        PlanInput {
            now,
            rules: &self.settings.rules,
            table: &self.jobs,
            blocked,
        }
    }

    /// The named partitions, or all partitions if `names` is empty. Fails if a name is unknown.
    pub fn find_partitions(&self, names: &[String]) -> Result<Vec<String>, Error> {
        let rules = &self.settings.rules;
        let known = names
            .iter()
            .try_for_each(|name| rules.require_partition(name).map(drop));
        known.map_err(|message| Error::new(ErrorKind::NotFound, message))?;
        let mut found = Vec::from_iter(rules.partitions.iter().map(|known| known.name.clone()));
        found.retain(|name| names.is_empty() || names.contains(name));
        Ok(found)
    }

    /// Answers a client's query. After [`Pending`](crate::BlobReadError::Pending), call it again when a blob
    /// has arrived.
    pub fn query(
        &self,
        query: &Query,
        view_context: ViewContext,
        parents: &TreeParents,
        fetch: Fetch,
    ) -> BlobResult<Response> {
        let nodes_from = |from: u64| {
            let keyed = self.nodes.all().iter().map(|node| (node.0.into(), node));
            keyed.filter(move |&(key, _)| key >= from)
        };
        Ok(match query {
            // `Position` needs no data. The leader answers the other two queries without this function:
            // `Version` once the blob store has built the index, and `Trial` from a copy of the state.
            Query::Position | Query::Version(_) | Query::Trial(_) => Response::Done,
            Query::Get(key) => {
                check_key(key).map_err(Error::refused)?;
                Response::Value {
                    revision: self.store.revision(),
                    value: self.store.keys().get(key).cloned(),
                }
            }
            Query::Nodes { from } => {
                let nodes = nodes_from(*from)
                    .filter_map(|(key, node)| Some((key, self.node_info(node, view_context)?)));
                let nodes = nodes.chain(self.remote_nodes(*from, view_context.peer_views));
                Response::Nodes(fill_page(nodes, |node| {
                    let names = node.features.iter().chain(&node.partitions);
                    names.map(|name| name.len() + 2).sum::<usize>() + node.gres.len() * GRES_BYTES
                }))
            }
            Query::Tree { from } => {
                let name = |node| self.nodes.name(node).to_owned();
                let edges = nodes_from(*from).filter_map(|(key, node)| {
                    let (name, parent) = (name(node), parents.get(&node)?.map(name));
                    Some((key, TreeEdge { name, parent }))
                });
                Response::Tree(fill_page(edges, |_| 0))
            }
            Query::Services => {
                let services = Service::ALL.into_iter().filter_map(|service| {
                    let service_owner = self.council.owner(service)?;
                    Some(ServiceInfo {
                        name: service.name().into(),
                        owner: self.nodes.name(service_owner.owner).into(),
                        epoch: service_owner.epoch,
                    })
                });
                Response::Services(services.collect())
            }
            Query::Allocation { job, node } => {
                Response::Allocation(Box::new(self.allocation_info(*job, node)?))
            }
            Query::Federation => {
                Response::Federation(Box::new(self.federation_info(view_context.peer_views)))
            }
            Query::Quotas => Response::Quotas(self.user_quotas(view_context.restricted_uid)),
            Query::Settings => Response::Settings(Box::new(self.settings.clone())),
            Query::Crontab { from } => {
                Response::Crontab(fill_page(self.crontab.list(*from), |entry| {
                    let texts = [&entry.name, &entry.schedule.pattern].into_iter();
                    let texts = texts.chain(&entry.command).chain(&entry.status.skip_reason);
                    texts.map(String::len).sum()
                }))
            }
            &Query::Associations { from } => {
                let first = AssociationId(from.try_into().unwrap_or(u32::MAX));
                let listed = self.jobs.associations(first, view_context.now.uptime);
                Response::Associations(fill_page(
                    listed.map(|item| (item.id.0.into(), item)),
                    association_bytes,
                ))
            }
            &Query::Qos { from } => {
                let first = QosId(from.try_into().unwrap_or(u32::MAX));
                let listed = self.jobs.qos(first, view_context.now.uptime);
                Response::Qos(fill_page(listed.map(|qos| (qos.id.0.into(), qos)), |qos| {
                    qos.description.len() + qos.limits.iter().len() * LIMIT_BYTES
                }))
            }
            Query::Usage { request, from } => {
                Response::Usage(self.usage_page(request, from, view_context.now, fetch)?)
            }
            &Query::Reservations { from } => {
                let listed = (0..).zip(self.jobs.reservations()).skip(from as usize);
                let listed = listed.filter_map(|(key, own)| {
                    Some((key, self.reservation_info(own, view_context.now)?))
                });
                Response::Reservations(fill_page(listed, |info| {
                    info.nodelist.len() + cbor::encode(&info.spec).len()
                }))
            }
            Query::Queue => Response::Queue(Box::new(self.queue_info())),
            Query::Jobs { filter, from } => {
                Response::Jobs(self.list_jobs(filter, *from, view_context, fetch)?)
            }
            Query::Reports {
                filter,
                parts,
                from,
            } => Response::Reports(self.report_jobs(filter, *parts, *from, view_context, fetch)?),
            Query::Script(name) => Response::Script(self.script(*name, fetch)?),
            Query::Job(name) => {
                Response::Job(Box::new(self.show_job(*name, view_context, fetch)?))
            }
        })
    }

    fn allocation_info(&self, id: JobId, name: &str) -> Result<AllocationInfo, Error> {
        let node = self.nodes.find(name)?;
        let build_info = || {
            let ((job, definition), (member, record)) = (self.jobs.get(id)?, self.nodes.get(node)?);
            let (attempt, profile) = (job.attempt()?, &record.profile);
            let (_, held) = attempt.remaining.get(&node)?;
            let share = attempt.layout.shares().find(|share| share.node == node)?;
            let mut request = ResourceRequest {
                hosts: None,
                host_tasks: Vec::new(),
                excluded: None,
                ..definition.spec.request.clone()
            };
            let mut prefix = "";
            // A part of a job that spans instances is described in terms of the whole job.
            if let Some(origin) = &definition.spec.remote_origin
                && let Some(span) = &origin.span
            {
                prefix = &origin.prefix;
                request.nodes = Some(span.whole.tasks.len() as u32);
                request.tasks = Some(span.whole.tasks.iter().sum());
            }
            Some(AllocationInfo {
                name: hostlist::flattened(&format!("{prefix}{name}")),
                kill_grace: self.settings.rules.kill_grace,
                tasks: share.tasks,
                cores: request.usable_cores(share, held.cores),
                threads_per_core: profile.threads_per_core,
                memory_mib: held.memory,
                // The jobs inside share the one GPU that the shards are on.
                gres: profile.gres(&Resources {
                    gpus: held.counted_gpus(),
                    ..held.clone()
                }),
                features: profile.features.clone(),
                address: member.contact.address.ip(),
                request,
                attempt: job.attempt_number(),
                survives_node_loss: self.jobs.tolerate(id) == Tolerate::All,
                first_step: (definition.spec.remote_origin.as_ref())
                    .map_or(job.next_step(), |origin| origin.first_step),
            })
        };
        build_info().ok_or_else(|| Error::refused(format!("job {id} is not running on {name}")))
    }

    /// `None` if the reservation has just ended for good.
    fn reservation_info(&self, reservation: &Reservation, now: Stamp) -> Option<ReservationInfo> {
        let span = reservation.spec.times.spans_after(now.wall).next()?;
        let profiles = reservation
            .nodes
            .iter()
            .filter_map(|node| self.nodes.profile(node));
        Some(ReservationInfo {
            spec: reservation.spec.clone(),
            nodelist: self
                .nodes
                .hostlist(&(&reservation.nodes & self.nodes.all())),
            nodes: (&reservation.nodes & self.nodes.all()).len() as u32,
            cores: profiles
                .map(|profile| u64::from(reservation.share_of(&profile.capacity).cores))
                .sum(),
            start: span.start,
            end: Some(span.end).filter(|&end| end < ReservationTimes::NEVER),
            is_active: span.start <= now.wall,
        })
    }

    fn queue_info(&self) -> QueueInfo {
        let (rules, nodes) = (&self.settings.rules, self.all_nodes());
        let mut suspended = BTreeMap::<&str, u64>::new();
        let attempts = self.jobs.running();
        for attempt in attempts.filter(|attempt| attempt.suspension.is_some()) {
            let job = self.jobs.get(attempt.id.job);
            if let Some(record) = job.and_then(|(job, _)| job.records.last()) {
                *suspended.entry(&record.partition).or_default() += 1;
            }
        }
        let partition_info = |(index, partition): (usize, &Partition)| {
            let profiles = nodes.iter().map(|node| &node.profile);
            let members = profiles.filter(|profile| profile.is_in_partition(index));
            let load = self.jobs.partition_load(&partition.name);
            PartitionInfo {
                name: partition.name.clone(),
                is_default: index == rules.default_partition(),
                state: load.state,
                nodes: members.clone().count() as u32,
                nodelist: hostlist::fold(members.map(|profile| &*profile.name)),
                default_time: partition.time_limit(TimeLimit::Default),
                max_time: partition.max_time,
                max_nodes: partition.max_nodes,
                priority: partition.priority,
                pending: load.pending.into(),
                running: load.active.into(),
                suspended: suspended.get(&*partition.name).copied().unwrap_or(0),
                tier: partition.tier,
                preemption: partition.preemption,
                sharing: partition.sharing,
                accounting: partition.accounting.clone(),
            }
        };
        let partitions = rules.partitions.iter().enumerate().map(partition_info);
        let free = self.jobs.free_licenses(rules);
        let licenses = rules.licenses.iter().map(|(name, &total)| LicenseInfo {
            name: name.clone(),
            total,
            free: free.count_of(name),
        });
        QueueInfo {
            policy: rules.policy,
            partitions: partitions.collect(),
            licenses: licenses.collect(),
            burst_buffer: self.buffer_space(),
        }
    }

    fn buffer_space(&self) -> Option<BufferSpaceInfo> {
        let buffers = || self.jobs.buffers().map(|(_, buffer)| buffer);
        let count = |stage| buffers().filter(|buffer| buffer.stage == stage).count() as u64;
        Some(BufferSpaceInfo {
            capacity_mib: self.settings.rules.burst_buffer.as_ref()?.capacity,
            used_mib: buffers().map(|buffer| buffer.request.size).sum(),
            staging_in: count(BufferStage::StagingIn),
            ready: count(BufferStage::Ready),
            staging_out: count(BufferStage::StagingOut),
        })
    }

    fn node_info(&self, node: NodeId, view_context: ViewContext) -> Option<NodeInfo> {
        let (member, record) = self.nodes.get(node)?;
        let status = self.node_status(node, view_context.usable_nodes)?;
        let info = self.build_node_info(&record.profile, status);
        let health_report = view_context.health_reports.get(&node).filter(|_| member.up);
        let health = health_report.and_then(HealthReport::health);
        let unchecked = (health == Some(NodeHealth::Unchecked))
            .then(|| "its health script has yet to pass".into());
        Some(NodeInfo {
            council: member.voter,
            pid: record.pid,
            address: member.contact.address.to_string(),
            reason: info.reason.or(unchecked),
            load: health_report.map(|report| report.sample.load),
            available_memory_mib: health_report.map(|report| report.sample.available_mib),
            health,
            containment: health_report.map(|report| report.containment),
            ..info
        })
    }

    pub(crate) fn build_node_info(&self, profile: &Profile, status: NodeStatus) -> NodeInfo {
        let (capacity, rules) = (&profile.capacity, &self.settings.rules);
        let switch = profile
            .switch
            .and_then(|index| rules.switches.get(index as usize));
        let partitions = rules.partitions.iter().enumerate();
        let partitions = partitions.filter(|&(index, _)| profile.is_in_partition(index));
        NodeInfo {
            name: profile.name.clone(),
            state: status.state,
            drained: status.drained,
            reason: status.reason,
            council: false,
            cores: capacity.cores,
            free_cores: status.free.cores,
            threads_per_core: profile.threads_per_core,
            sockets: profile.sockets(),
            tmp_mib: profile.tmp(),
            memory_mib: capacity.memory,
            free_memory_mib: status.free.memory,
            gpus: capacity.gpus,
            free_gpus: status.free.gpus,
            gres: profile.gres(capacity),
            features: profile.features.clone(),
            weight: profile.weight,
            switch: switch.map(|switch| switch.name.clone()),
            partitions: Vec::from_iter(partitions.map(|(_, partition)| partition.name.clone())),
            pid: 0,
            address: String::new(),
            load: None,
            available_memory_mib: None,
            health: None,
            containment: None,
        }
    }
}
