//! Admission: decides whether a job is accepted, and in which partitions it may run.

mod accounting;
mod fitting;
mod sharing;

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::time::Duration;

use self::accounting::Candidate;
use self::sharing::split_by_sharing;
use crate::matcher::NodeMatcher;
use crate::units::format_duration;
use crate::{
    Accounts, JobSpec, Node, Partition, Profile, ResourceRequest, Resources, Rules, Sharing,
    TimeLimit, User, count, policy,
};

impl Rules {
    /// The index in [`Rules::partitions`] of the partition called `name`.
    pub fn partition_index(&self, name: &str) -> Option<usize> {
        self.partitions
            .iter()
            .position(|partition| partition.name == name)
    }

    /// Like [`Self::partition_index`], but gives an error message for the user if the name is unknown.
    pub fn require_partition(&self, name: &str) -> Result<usize, String> {
        self.partition_index(name).ok_or_else(|| {
            let quoted = |known: &Partition| format!("{:?}", known.name);
            let known = Vec::from_iter(self.partitions.iter().map(quoted)).join(", ");
            format!("there is no partition {name:?}; choose one of: {known}")
        })
    }

    pub(crate) fn all_licenses(&self) -> Resources {
        Resources::from_counts(self.licenses.iter().map(|(name, &count)| (name, count)))
    }

    /// The index of the partition that takes jobs which name none.
    pub fn default_partition(&self) -> usize {
        let is_default = |partition: &Partition| partition.is_default;
        self.partitions.iter().position(is_default).unwrap_or(0)
    }
}

impl Partition {
    /// The effective time limit, in this partition, of a job that asked for `asked`. `None` is unlimited.
    pub fn time_limit(&self, asked: TimeLimit) -> Option<Duration> {
        asked.or(self.default_time.or(self.max_time))
    }

    /// The most nodes that a job may have in this partition.
    pub(crate) fn max_nodes_for(&self, request: &ResourceRequest) -> Option<u32> {
        let own = self
            .max_nodes
            .filter(|_| !request.refinements.exceeds_partition_nodes);
        own.into_iter().chain(request.refinements.node_limit).min()
    }

    /// Refuses a time limit that is longer than the partition's `max_time`.
    pub fn check_time(&self, asked: TimeLimit) -> Result<(), String> {
        let asked = self.time_limit(asked);
        match self.max_time {
            Some(max_time) if asked.is_none_or(|limit| limit > max_time) => Err(format!(
                "the job asks for {}, but partition {:?} allows {}; ask for less",
                asked.map_or("unlimited time".into(), format_duration),
                self.name,
                format_duration(max_time)
            )),
            _ => Ok(()),
        }
    }
}

/// Checks new or updated jobs against one view of the instance's rules and nodes.
///
/// Create one for a batch of jobs, and call [`Self::admit`] for each.
pub struct Admission<'a> {
    rules: &'a Rules,
    nodes: &'a [Node],
    accounts: Accounts,
    total_cores: u64,
    /// One profile for each kind of node, gathered on first use.
    profiles: OnceCell<Vec<&'a Profile>>,
    /// The last request that fitted, and the index of its partition. Consecutive jobs often have the same
    /// request, so this saves most searches.
    last_fit: Option<(ResourceRequest, usize)>,
}

impl<'a> Admission<'a> {
    /// Creates a checker. `nodes` must include the nodes that are down or drained.
    pub fn new(rules: &'a Rules, nodes: &'a [Node], accounts: &Accounts) -> Self {
        let cores = |node: &Node| u64::from(node.profile.capacity.cores);
        Self {
            rules,
            nodes,
            accounts: accounts.clone(),
            profiles: OnceCell::new(),
            total_cores: nodes.iter().map(cores).sum(),
            last_fit: None,
        }
    }

    pub(crate) fn rules(&self) -> &'a Rules {
        self.rules
    }

    pub(crate) fn nodes(&self) -> &'a [Node] {
        self.nodes
    }

    /// Admits a job, and returns its initial priority.
    ///
    /// Reduces `spec.partitions` to those in which the job could ever run, highest priority first, and fills
    /// in the partition's default node count if the job gives no size. Gives the job its account and QOS, if
    /// the instance has accounts. A partition for which `is_closed` is
    /// true takes no new jobs. If every partition refuses the job, the error is the refusal of the partition
    /// with the highest priority.
    pub fn admit(
        &mut self,
        spec: &mut JobSpec,
        user: &User,
        is_closed: impl Fn(&str) -> bool,
    ) -> Result<i64, String> {
        let rules = self.rules;
        self.check_licenses(&spec.request)?;
        let mut indices = Vec::new();
        for name in &spec.partitions {
            indices.push(rules.require_partition(name)?);
        }
        if indices.is_empty() {
            indices.push(rules.default_partition());
        }
        let precedence = |partition: &Partition| Reverse((partition.tier, partition.priority));
        indices.sort_by_key(|&index| (precedence(&rules.partitions[index]), index));
        indices.dedup();
        spec.accounting = None;
        if spec.request.refinements.is_set() && !spec.is_local_part() {
            let refinements = &mut *spec.request.refinements;
            refinements.exceeds_partition_nodes = false;
            if spec.remote_origin.is_none() {
                (refinements.node_limit, refinements.per_node_limits) = (None, None);
                if std::mem::take(&mut refinements.is_exclusive_by_partition) {
                    spec.request.sharing = Sharing::Shared;
                }
            }
        }
        let candidates = self.candidates(spec, user, indices)?.into_iter();
        let mut candidates =
            Vec::from_iter(candidates.flat_map(|both| split_by_sharing(rules, spec, both)));
        let last = candidates.pop().unwrap_or_default();
        for candidate in candidates {
            let mut trial = spec.clone();
            if let Ok(priority) = self.admit_to(&mut trial, user, candidate, &is_closed) {
                *spec = trial;
                return Ok(priority);
            }
        }
        self.admit_to(spec, user, last, &is_closed)
    }

    /// The initial priority of a job that has been admitted.
    pub(crate) fn initial_priority(&self, spec: &JobSpec) -> Option<i64> {
        let best = &self.rules.partitions[self.rules.partition_index(spec.partitions.first()?)?];
        Some(policy::initial_priority(
            self.rules,
            spec,
            best,
            self.total_cores,
        ))
    }

    fn admit_to(
        &mut self,
        spec: &mut JobSpec,
        user: &User,
        (membership, mut indices): Candidate,
        is_closed: impl Fn(&str) -> bool,
    ) -> Result<i64, String> {
        let rules = self.rules;
        if !spec.request.has_size() {
            spec.request.nodes = rules.partitions[indices[0]].default_nodes;
        }
        rules.partitions[indices[0]].sharing.apply_to(spec);
        // The parent has made these choices for a remote job, and has chosen nodes by them.
        if spec.remote_origin.is_none() {
            self.choose_threads_per_core(&mut spec.request, &indices);
            if spec.needs_details() {
                spec.request.refinements.needs_details = true;
            }
        }
        if let Some(membership) = membership {
            let profiles = self.set_membership(spec, user, membership, &indices);
            self.fit_to_limits(spec, user.uid, &indices, &profiles);
        }
        let is_time_exempt = self.accounts.exempts_from_max_time(spec);
        if spec.remote_origin.is_none() && !is_time_exempt {
            self.lower_time_limit(spec, &indices);
        }
        let mut refusal = None;
        indices.retain(|&index| {
            let partition = &rules.partitions[index];
            let result = match is_closed(&partition.name) {
                true => Err(format!(
                    "partition {:?} is draining, and takes no new jobs",
                    partition.name
                )),
                false => (partition.check_time(spec.time_limit))
                    .or_else(|refusal| is_time_exempt.then_some(()).ok_or(refusal))
                    .and_then(|()| self.check_account_rules(spec, user, partition))
                    .and_then(|()| self.check_fit_within_limits(spec, user.uid, index)),
            };
            result.map_err(|error| refusal.get_or_insert(error)).is_ok()
        });
        let best = indices
            .first()
            .ok_or_else(|| refusal.clone().unwrap_or_default())?;
        let partition = |&index: &usize| &rules.partitions[index];
        spec.partitions = Vec::from_iter(indices.iter().map(|index| partition(index).name.clone()));
        // The nodes of the partitions that were dropped may have been smaller.
        if let Some(membership) = membership.filter(|_| refusal.is_some()) {
            self.set_membership(spec, user, membership, &indices);
        }
        if spec.start_limits.is_set() && spec.remote_origin.is_none() {
            let limit_in = |index| partition(index).time_limit(spec.time_limit);
            let shortest = indices.iter().filter_map(limit_in).min();
            spec.start_limits.set_latest_start(shortest);
        }
        let priority = policy::initial_priority(rules, spec, partition(best), self.total_cores);
        Ok(priority)
    }

    /// For a job that leaves that to the instance, decides how many threads of each core count as CPUs.
    fn choose_threads_per_core(&self, request: &mut ResourceRequest, partitions: &[usize]) {
        if let Some(most) = request.refinements.max_threads_per_core {
            let profiles = self.nodes.iter().map(|node| &node.profile);
            let usable = profiles.filter(|profile| {
                partitions
                    .iter()
                    .any(|&index| profile.is_in_partition(index))
            });
            let fewest = usable.map(|profile| profile.threads_per_core).min();
            request.threads_per_core = Some(fewest.unwrap_or(1).min(most));
        }
    }

    /// Lowers a time limit that none of the partitions allows, if the job accepts a limit that one does.
    fn lower_time_limit(&self, spec: &mut JobSpec, partitions: &[usize]) {
        let Some(min_time) = spec.start_limits.min_time else {
            return;
        };
        let partitions = || {
            partitions
                .iter()
                .map(|&index| &self.rules.partitions[index])
        };
        let longest = partitions()
            .filter_map(|partition| partition.max_time)
            .max();
        if let Some(limit) = longest.filter(|&limit| limit >= min_time)
            && partitions().all(|partition| partition.check_time(spec.time_limit).is_err())
        {
            spec.time_limit = TimeLimit::Of(limit);
        }
    }

    fn check_licenses(&self, request: &ResourceRequest) -> Result<(), String> {
        for license in &request.licenses {
            let name = &license.name;
            let total = (self.rules.licenses.get(name)).ok_or_else(|| {
                format!("there is no licence {name:?}; `banyan queue` lists them")
            })?;
            if license.count > *total {
                let wanted = count(license.count, "licence");
                return Err(format!(
                    "the job needs {wanted} for {name:?}, but the instance has {total}; ask for less"
                ));
            }
        }
        Ok(())
    }

    /// Refuses a request that could not run in the partition at `index`, even if all nodes were idle.
    fn check_fit(&mut self, request: &ResourceRequest, index: usize) -> Result<(), String> {
        if (self.last_fit.as_ref())
            .is_some_and(|(known, known_index)| (known, *known_index) == (request, index))
        {
            return Ok(());
        }
        let partition = &self.rules.partitions[index];
        let mut matcher = NodeMatcher::new(request, self.nodes);
        let owner = match *self.rules.partitions == *Rules::default().partitions {
            true => "the instance".to_owned(),
            false => format!("partition {:?}", partition.name),
        };
        let mut refusal = None;
        let names = std::slice::from_ref(&partition.name);
        let found = matcher.find_choice(names, self.rules, |matcher| {
            let result = matcher.check_fit(self.nodes, &owner);
            let is_required = !matcher.is_preference(matcher.choice);
            result
                .map_err(|error| is_required.then(|| refusal.get_or_insert(error)))
                .ok()
        });
        found.ok_or_else(|| refusal.unwrap_or_default())?;
        self.last_fit = Some((request.clone(), index));
        Ok(())
    }
}
