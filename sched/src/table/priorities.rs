//! Keeps fair share and the order of the queue up to date, and says what a job's priority is made of.

use std::sync::Arc;
use std::time::Duration;

use super::JobTable;
use crate::queue::hash;
use crate::ranking::Ranking;
use crate::{
    Admission, ClusterVersion, Job, JobDefinition, JobId, PriorityFactors, PriorityKey, Rules,
    Stamp, policy,
};

impl JobTable {
    /// Whether the order of the queue can change with no change to any job.
    pub fn has_changing_priorities(&self, rules: &Rules) -> bool {
        self.version >= ClusterVersion::V2
            && (self.accounts.is_enforced()
                || rules.priority.max_age.is_some()
                || self.priority_rules != rules.priority)
    }

    /// Whether [`Self::update_priorities`] would do anything at the uptime `now`.
    pub fn needs_priority_update(&self, rules: &Rules, now: Duration) -> bool {
        self.has_changing_priorities(rules)
            && (now >= self.priorities_updated + rules.priority.interval
                || self.priority_rules != rules.priority)
    }

    /// If it is time: brings fair share up to date, sorts the queue again, and stops the jobs that have run
    /// out of budget.
    pub fn update_priorities(&mut self, stamp: Stamp, rules: &Rules) {
        let now = stamp.uptime;
        if !self.needs_priority_update(rules, now) {
            return;
        }
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.priorities_updated, now));
        self.priority_rules = rules.priority.clone();
        if self.accounts.is_enforced() {
            self.recount(now);
            let half_life = rules.priority.half_life;
            self.accounts
                .update_usage(&self.loads.sums, now, elapsed, half_life);
            self.accounts.rank_members();
            self.stop_jobs_over_budget(stamp);
        }
        self.rank_queue();
    }

    /// Sorts the queue by the tiers of these rules from now on.
    pub fn follow_tiers(&mut self, rules: &Rules) {
        let raised = rules
            .partitions
            .iter()
            .filter(|partition| partition.tier > 0);
        let tiers = raised
            .map(|partition| (partition.name.clone(), partition.tier))
            .collect();
        if std::mem::replace(&mut self.tiers, tiers) != self.tiers {
            self.rank_queue();
        }
    }

    pub(super) fn rank_queue(&mut self) {
        let tiers = Vec::from_iter(self.tiers.iter().map(|(name, &tier)| (hash(name), tier)));
        let ranking = Ranking::new(
            &self.priority_rules,
            &tiers,
            &self.accounts,
            self.priorities_updated,
        );
        self.queue.rank(ranking);
    }

    /// Follows a change of the rules from `old` to those of `admission`. If priorities are weighed
    /// differently now, the unended jobs get new ones.
    pub fn apply_rules(&mut self, old: &Rules, admission: &Admission) {
        let rules = admission.rules();
        self.reindex_launch_partitions(rules);
        self.follow_tiers(rules);
        self.has_buffer_news = true;
        if self.accounts.follow_partitions(rules) {
            self.loads = self.build_loads();
        }
        if self.version < ClusterVersion::V2 || policy::weighs_alike(old, rules) {
            return;
        }
        for id in Vec::from_iter(self.pending().chain(self.active())) {
            if let Some((job, definition)) = self
                .get(id)
                .filter(|_| id.is_listed() && self.span(id).is_none())
                && let Some(initial) = admission.initial_priority(definition.spec)
                && let key = PriorityKey::new(definition.waiting_since(job), initial)
                && let Some(job) = self.jobs.get_mut(&id).filter(|job| job.priority_key != key)
            {
                Arc::make_mut(job).priority_key = key;
            }
        }
        self.queue = self.build_queue();
    }

    /// The priority of a job that waits, at the uptime `now`.
    pub fn priority(&self, job: &Job, definition: &JobDefinition, now: Duration) -> i64 {
        let (factors, initial) = self.changing_factors(job, definition, now);
        initial + (factors.age + factors.fair_share + factors.qos) as i64
    }

    /// The terms of [`Self::priority`].
    pub fn priority_factors(
        &self,
        id: JobId,
        rules: &Rules,
        now: Duration,
    ) -> Option<PriorityFactors> {
        let (job, definition) = self.get(id)?;
        let (mut factors, initial) = self.changing_factors(job, &definition, now);
        let first = definition
            .spec
            .partitions
            .first()
            .and_then(|name| rules.partition_index(name));
        let partition = first.map_or(0, |index| {
            policy::partition_points(rules, &rules.partitions[index])
        });
        let nice = policy::nice_points(rules, definition.spec);
        (factors.partition, factors.nice) = (partition as f64, nice as f64);
        // The size was weighed against the cores that the instance had then.
        match policy::goes_first(definition.spec) || self.span(id).is_some() {
            true => factors.boost = (initial - partition - nice) as f64,
            false => factors.size = (initial - partition - nice) as f64,
        }
        Some(factors)
    }

    /// The factors that change while a job waits, and the sum of the others.
    fn changing_factors(
        &self,
        job: &Job,
        definition: &JobDefinition,
        now: Duration,
    ) -> (PriorityFactors, i64) {
        let since = definition.waiting_since(job);
        let factors = self
            .queue
            .ranking()
            .factors(now.saturating_sub(since), definition.spec.membership());
        (factors, job.priority_key.initial_priority(since))
    }
}
