//! Random days at a site with tiers, reservations, shared cores, shards and groups, at which operators suspend
//! jobs and users cancel them. The checks sum up what the jobs have, and read no ledger.

use std::collections::{BTreeMap, BTreeSet};

use banyan_base::NodeId;
use banyan_sched::*;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{LICENSES, ModelResources, capacity, fits, policies, requests};
use crate::cluster::*;

const PARTITIONS: [&str; 3] = ["low", "middle", "high"];
const SHARDS_PER_GPU: u64 = 3;

#[derive(Clone, Debug)]
enum Step {
    Submit(u32, Box<Submission<()>>),
    Wait(u64),
    Finish(Index),
    Cancel(Index),
    Suspend(Index),
    Resume(Index),
    Extend(Index),
    Prolong(Index, u64),
    Reserve(Box<ReservationSpec>),
}

fn specs(has_extras: bool) -> impl Strategy<Value = JobSpec> {
    let extra = if has_extras { 0..14_u64 } else { 13..14 };
    (
        requests(),
        select(&PARTITIONS[..]),
        option::weighted(0.9, 1..20_u64),
        extra,
    )
        .prop_map(|(mut request, partition, limit, extra)| {
            let mut start_limits = Sparse::<StartLimits>::default();
            match extra {
                0 | 1 => request.refinements.reservation = Some(format!("r{extra}")),
                2 => request.licenses.push(gres("l", 2)),
                3 | 4 => request.refinements.oversubscribes = true,
                5 | 6 => {
                    (request.gpus, request.refinements.shares_gpu) = (None, true);
                    request.gres.push(gres(SHARD, extra - 4));
                }
                7 => request.refinements.owner = Some(0),
                8 => start_limits.min_time = Some(minutes(1)),
                9 => request.refinements.is_contiguous = true,
                _ => {}
            }
            let spec = JobSpec {
                time_limit: limit.map(minutes).into(),
                start_limits,
                ..job(request)
            };
            scripted(in_partition(partition, spec))
        })
}

fn reservations() -> impl Strategy<Value = ReservationSpec> {
    (
        0..2,
        0..3_u32,
        option::weighted(0.3, 1..3_u32),
        0..25_u64,
        2..15_u64,
        any::<[bool; 3]>(),
    )
        .prop_map(
            |(number, nodes, cores, start, length, [is_automatic, is_hourly, is_maintenance])| {
                let wanted = if nodes == 0 {
                    ReservedNodes::None
                } else {
                    ReservedNodes::Count(nodes)
                };
                let mut spec = reservation(&format!("r{number}"), wanted, start, length);
                spec.times.recurrence = is_hourly.then_some(Recurrence::Hourly);
                spec.licenses.extend((nodes == 0).then(|| gres("l", 2)));
                spec.cores_per_node = cores.filter(|_| nodes > 0);
                (spec.is_automatic, spec.is_maintenance) = (
                    is_automatic,
                    is_maintenance && nodes == 2 && cores.is_none(),
                );
                spec
            },
        )
}

fn steps(has_extras: bool) -> impl Strategy<Value = Vec<Step>> {
    let weight = u32::from(has_extras);
    let submission = |(uid, spec, components)| {
        Step::Submit(
            uid,
            Box::new(Submission {
                spec,
                components,
                ..Submission::default()
            }),
        )
    };
    let step = prop_oneof![
        10 => (1..3_u32, specs(has_extras), Just(Vec::new())).prop_map(submission),
        weight => (1..3_u32, specs(true), vec(specs(true), 1..3)).prop_map(submission),
        4 => (1..5_u64).prop_map(Step::Wait),
        2 => any::<Index>().prop_map(Step::Finish),
        1 => any::<Index>().prop_map(Step::Cancel),
        weight => any::<Index>().prop_map(Step::Suspend),
        weight => any::<Index>().prop_map(Step::Resume),
        weight => any::<Index>().prop_map(Step::Extend),
        weight => (any::<Index>(), 1..40_u64).prop_map(|(job, limit)| Step::Prolong(job, limit)),
        2 * weight => reservations().prop_map(|spec| Step::Reserve(spec.into())),
    ];
    vec(step, 1..60)
}

fn modes() -> impl Strategy<Value = [PreemptionMode; 2]> {
    use PreemptionMode::*;
    [
        select(&[Cancel, Requeue, Checkpoint, Suspend][..]),
        select(&[Off, Requeue, Suspend][..]),
    ]
}

fn site_nodes() -> impl Strategy<Value = Vec<Hardware>> {
    let node = (1..7_u32, 0..3_u32).prop_map(|(cores, gpus)| Hardware {
        gpus,
        gres: vec![gres(SHARD, SHARDS_PER_GPU * u64::from(gpus))],
        ..hardware(cores)
    });
    vec(node, 2..6)
}

struct Site {
    cluster: Cluster,
    nodes: Vec<Hardware>,
    /// The jobs that have preempted others, and have neither started nor been cancelled.
    preemptors: BTreeSet<JobId>,
    checks_victims: bool,
}

impl Site {
    fn new(
        policy: Policy,
        modes: [PreemptionMode; 2],
        nodes: Vec<Hardware>,
        checks_victims: bool,
    ) -> Self {
        let modes = [modes[0], modes[1], PreemptionMode::Off];
        let partition = |level: usize| Partition {
            sharing: SharingLevel::OnRequest(level as u32 + 2),
            ..tier(PARTITIONS[level], level as u16, modes[level])
        };
        let rules = Rules {
            policy,
            partitions: (0..3).map(partition).collect(),
            licenses: [("l".into(), LICENSES)].into(),
            ..Rules::default()
        };
        let cluster = Cluster::with_hardware(rules, nodes.clone());
        Self {
            cluster,
            nodes,
            preemptors: BTreeSet::new(),
            checks_victims,
        }
    }

    fn take(&mut self, step: Step) {
        let cluster = &mut self.cluster;
        let unended = Vec::from_iter(cluster.table.active().chain(cluster.table.pending()));
        let running = Vec::from_iter(cluster.table.running().map(|attempt| attempt.id.job));
        let pick = |index: &Index, jobs: &[JobId]| (!jobs.is_empty()).then(|| *index.get(jobs));
        match &step {
            Step::Submit(uid, submission) => {
                cluster.uid = *uid;
                _ = cluster.try_submit(Submission::clone(submission));
            }
            &Step::Wait(count) => (0..count).for_each(|_| self.tick()),
            Step::Reserve(spec) => {
                let mut spec = ReservationSpec::clone(spec);
                spec.times.start = spec.times.start.after(cluster.now);
                _ = cluster.reserve(spec);
            }
            Step::Cancel(index) => {
                if let Some(job) = pick(index, &unended) {
                    cluster.change(|table, stamp, _| {
                        table.end_with_cause(stamp, job, EndCause::Cancelled, "asked".into())
                    });
                }
            }
            Step::Finish(index)
            | Step::Suspend(index)
            | Step::Resume(index)
            | Step::Extend(index)
            | Step::Prolong(index, _) => {
                if let Some(job) = pick(index, &running) {
                    self.take_for(job, &step);
                }
            }
        }
        self.settle();
    }

    fn take_for(&mut self, job: JobId, step: &Step) {
        let cluster = &mut self.cluster;
        match *step {
            Step::Suspend(_) => {
                _ = cluster.change(|table, stamp, _| table.suspend(stamp, job, "asked".into()))
            }
            Step::Resume(_) => _ = cluster.change(|table, _, _| table.resume(job)),
            Step::Extend(_) => {
                let (_, definition) = cluster.table.get(job).unwrap();
                let (spec, uid) = (
                    definition.spec.extension(job, 1, [1, 1]),
                    definition.user.uid,
                );
                cluster.uid = uid;
                _ = cluster.try_submit(Submission {
                    spec,
                    ..Submission::default()
                });
            }
            Step::Prolong(_, limit) => {
                let (rules, nodes) = (cluster.rules.clone(), cluster.nodes());
                let update = JobUpdate {
                    time_limit: Some(TimeLimit::Of(minutes(limit))),
                    ..JobUpdate::default()
                };
                let mut admission = Admission::new(&rules, &nodes, cluster.table.accounts());
                _ = cluster.change(|table, stamp, _| {
                    table.update(stamp, &mut admission, &NoHistory, &[job], &update)
                });
            }
            _ => self.finish_if_running(job),
        }
    }

    fn tick(&mut self) {
        self.cluster.advance(minutes(1));
        self.settle();
    }

    /// Ends the attempts that are over, as their nodes would, and starts whatever can start.
    fn settle(&mut self) {
        loop {
            let cluster = &mut self.cluster;
            let is_over = |attempt: &&Attempt| {
                let desired = &attempt.desired_state;
                desired.stop
                    || desired.is_subinstance_over
                    || desired
                        .time_limit
                        .is_some_and(|limit| attempt.elapsed(cluster.now) >= limit)
            };
            let over = cluster
                .table
                .running()
                .find(is_over)
                .map(|attempt| attempt.id.job);
            if let Some(job) = over {
                cluster.finish(job, 0);
                continue;
            }
            for (id, node) in
                Vec::from_iter(cluster.table.epilog_allocations().map(|own| (own.0, own.1)))
            {
                cluster.change(|table, _, _| table.free_epilog_allocation(id, node));
            }
            cluster.follow_up();
            self.check();
            let placements = self.cluster.plan();
            for placement in &placements {
                self.check_victims(placement);
                self.cluster.launch_at_once(placement);
                self.preemptors
                    .extend((!placement.victims.is_empty()).then_some(placement.job));
                self.check();
            }
            if placements.is_empty() && !self.cluster.planner.needs_full_pass() {
                return;
            }
        }
    }

    /// Each share of each attempt, with the attempt's job.
    fn shares(&self) -> impl Iterator<Item = (&Job, &Attempt, NodeId, &Resources)> {
        self.cluster.table.running().flat_map(|attempt| {
            let job = self.cluster.job(attempt.id.job);
            attempt
                .remaining
                .iter()
                .map(move |(&node, (_, held))| (job, attempt, node, held))
        })
    }

    fn check(&mut self) {
        self.check_capacity();
        self.check_reservations();
        let cluster = &self.cluster;
        self.preemptors.retain(|&id| {
            // An extension goes back to the queue if its primary is suspended.
            let is_excused = cluster.table.primary_of(id).is_some();
            assert!(
                cluster.state(id) != JobState::Pending || is_excused,
                "job {id} has preempted in vain"
            );
            cluster.state(id) == JobState::Starting
        });
        for primary in cluster.table.running().map(|attempt| attempt.id.job) {
            let attempts = cluster
                .table
                .group_of(primary)
                .into_iter()
                .filter_map(|id| cluster.job(id).attempt());
            let nodes = Vec::from_iter(attempts.flat_map(|attempt| attempt.remaining.keys()));
            assert_eq!(
                nodes.len(),
                BTreeSet::from_iter(&nodes).len(),
                "a group has a node twice"
            );
        }
    }

    fn check_capacity(&self) {
        for (index, hardware) in self.nodes.iter().enumerate() {
            let here = Vec::from_iter(self.shares().filter(|share| share.2.0 as usize == index));
            let (mut whole, mut shared, mut memory, mut gpus) = (0, 0.0, 0, 0);
            let (mut shards, mut owners) = (BTreeMap::new(), BTreeSet::new());
            for (_, attempt, _, held) in here {
                let refinements = &self
                    .cluster
                    .table
                    .get(attempt.id.job)
                    .unwrap()
                    .1
                    .spec
                    .request
                    .refinements;
                (memory, gpus) = (memory + held.memory, gpus + held.gpus);
                held.fractions
                    .shards
                    .iter()
                    .for_each(|(gpu, count)| *shards.entry(gpu).or_insert(0) += count);
                if attempt
                    .suspension
                    .as_ref()
                    .is_none_or(|suspension| !suspension.is_confirmed)
                {
                    owners.extend((held.cores > 0).then_some(refinements.owner));
                    match refinements.jobs_per_core {
                        Some(jobs) => shared += f64::from(held.cores) / f64::from(jobs),
                        None => whole += held.cores,
                    }
                }
            }
            assert!(
                whole <= hardware.cores && shared <= f64::from(hardware.cores) + 1e-9,
                "a core is given twice"
            );
            assert!(
                whole == 0 || shared == 0.0,
                "a job that has not offered to shares its cores"
            );
            assert!(owners.len() <= 1, "a user's node has a stranger");
            assert!(memory <= hardware.memory, "memory is given twice");
            assert!(
                gpus + shards.len() as u32 <= hardware.gpus,
                "a GPU is given twice"
            );
            assert!(
                shards.values().all(|&count| count <= SHARDS_PER_GPU),
                "a shard is given twice"
            );
        }
    }

    fn check_reservations(&self) {
        let (table, now) = (&self.cluster.table, self.cluster.stamp().wall);
        let holding = Vec::from_iter(
            table
                .reservations()
                .filter(|own| own.spec.times.span_at(now).is_some()),
        );
        let reservation_of = |job: &Job| job.allocation.as_ref().unwrap().reservation.clone();
        let is_maintenance = |name: &str| {
            table
                .reservation(name)
                .is_some_and(|own| own.spec.is_maintenance)
        };
        let running = Vec::from_iter(self.shares().filter(|share| share.1.suspension.is_none()));
        for &(job, attempt, node, _) in &running {
            if let Some(name) = reservation_of(job) {
                let own = holding
                    .iter()
                    .find(|own| own.spec.name == name)
                    .expect("a job outlives its reservation");
                assert!(
                    own.nodes.is_empty() || own.nodes.contains(node),
                    "a job leaves its reservation"
                );
                assert_eq!(table.get(attempt.id.job).unwrap().1.user.uid, 2);
            }
        }
        for Reservation { spec, nodes, .. } in holding {
            let is_outside = |job: &Job| {
                reservation_of(job).is_none_or(|name| name != spec.name && !is_maintenance(&name))
            };
            for node in nodes.iter() {
                let outside = running
                    .iter()
                    .filter(|share| share.2 == node && is_outside(share.0));
                let all = self.nodes[node.0 as usize].cores;
                let taken: u32 = outside.map(|share| share.3.cores).sum();
                assert!(
                    taken + spec.cores_per_node.unwrap_or(all) <= all,
                    "a job runs in {spec:?}"
                );
            }
            // A suspended job keeps its licences, and so may have them for longer than was planned.
            let was_suspended = |job: &&Job| {
                job.events
                    .iter()
                    .any(|(_, event)| matches!(event, Event::Suspend(_)))
            };
            let jobs = table
                .running()
                .map(|attempt| self.cluster.job(attempt.id.job))
                .filter(|job| !was_suspended(job));
            let taken: u64 = jobs
                .filter(|job| is_outside(job))
                .map(|job| job.allocation.as_ref().unwrap().licenses.count_of("l"))
                .sum();
            assert!(
                taken + spec.licenses.iter().map(|own| own.count).sum::<u64>() <= LICENSES,
                "a reserved licence is taken"
            );
        }
    }

    /// Checks that each victim may be preempted, and that the job would not fit without it. Only the first job
    /// of the queue is free of other jobs' backfill slots.
    fn check_victims(&self, placement: &Placement) {
        let (table, rules) = (&self.cluster.table, &self.cluster.rules);
        let tier_of = |job: &Job| {
            rules
                .partition_index(&job.allocation.as_ref().unwrap().partition)
                .unwrap()
        };
        let mode_of = |job: &Job| rules.partitions[tier_of(job)].preemption.mode.unwrap();
        let is_leaving =
            |attempt: &Attempt| attempt.desired_state.stop || attempt.preemption.is_some();
        let is_suspended_for_it = |job: &Job, attempt: &Attempt| {
            attempt.suspension.is_some()
                && mode_of(job) == PreemptionMode::Suspend
                && tier_of(job) < placement.choice.partition
        };
        for &victim in &placement.victims {
            let (job, attempt) = (self.cluster.job(victim.job), table.attempt(victim).unwrap());
            if is_leaving(attempt) || is_suspended_for_it(job, attempt) {
                continue;
            }
            assert!(
                tier_of(job) < placement.choice.partition && mode_of(job) != PreemptionMode::Off
            );
            if !self.checks_victims || table.first_queue_pos().unwrap().1 != placement.job {
                continue;
            }
            let mut used = vec![[0; 3]; self.nodes.len()];
            let mut add = |node: NodeId, held: ModelResources| {
                (0..3).for_each(|kind| used[node.0 as usize][kind] += held[kind])
            };
            for (job, attempt, node, held) in self.shares() {
                let is_taken = attempt.id != victim && placement.victims.contains(&attempt.id);
                if is_leaving(attempt) || (is_taken && mode_of(job) != PreemptionMode::Suspend) {
                    continue;
                }
                let keeps_cores = !is_taken && !is_suspended_for_it(job, attempt);
                add(
                    node,
                    [
                        u64::from(held.cores) * u64::from(keeps_cores),
                        held.memory,
                        held.gpus.into(),
                    ],
                );
            }
            for (&node, own) in table.launches().flat_map(|launch| &launch.candidates) {
                add(
                    node,
                    [
                        own.resources.cores.into(),
                        own.resources.memory,
                        own.resources.gpus.into(),
                    ],
                );
            }
            let left = |(node, used): (&Hardware, &ModelResources)| {
                [0, 1, 2].map(|kind| capacity(node)[kind].saturating_sub(used[kind]))
            };
            let free = Vec::from_iter(self.nodes.iter().zip(&used).map(left));
            let request = &table.get(placement.job).unwrap().1.spec.request;
            assert!(
                !fits(request, &self.nodes, &free),
                "job {} could have been spared",
                victim.job
            );
        }
    }

    /// Lets every job run to its end, once nothing is reserved or suspended any more.
    fn drain(mut self) {
        for _ in 0..400 {
            let table = &self.cluster.table;
            let (jobs, names) = (
                Vec::from_iter(table.active().chain(table.pending())),
                Vec::from_iter(table.reservations().map(|own| own.spec.name.clone())),
            );
            if jobs.is_empty() {
                return assert!(self.cluster.is_idle());
            }
            for job in jobs {
                if self
                    .cluster
                    .table
                    .get(job)
                    .unwrap()
                    .1
                    .spec
                    .request
                    .refinements
                    .reservation
                    .is_some()
                {
                    self.cluster.change(|table, stamp, _| {
                        table.end_with_cause(stamp, job, EndCause::Cancelled, "asked".into())
                    });
                }
                _ = self.cluster.change(|table, _, _| table.resume(job));
            }
            names.iter().for_each(|name| {
                _ = self
                    .cluster
                    .change(|table, _, _| table.delete_reservation(name))
            });
            self.tick();
            for job in Vec::from_iter(self.cluster.table.running().map(|attempt| attempt.id.job)) {
                self.finish_if_running(job);
            }
            self.settle();
        }
        let table = &self.cluster.table;
        panic!(
            "jobs never end: {:?}",
            Vec::from_iter(
                table
                    .active()
                    .chain(table.pending())
                    .map(|id| (id, self.cluster.state(id)))
            )
        );
    }

    fn finish_if_running(&mut self, job: JobId) {
        if self.cluster.table.primary_of(job).is_none()
            && self.cluster.state(job) == JobState::Running
        {
            self.cluster.finish(job, 0);
        }
    }
}

proptest! {
    #[test]
    fn no_victim_could_be_spared_and_none_is_preempted_in_vain(
        policy in policies(), modes in modes(), nodes in site_nodes(), steps in steps(false),
    ) {
        // Under the other policies, the slots of later jobs may be in the first job's way.
        let mut site = Site::new(policy, modes, nodes, matches!(policy, Policy::Fcfs | Policy::Easy));
        steps.into_iter().for_each(|step| site.take(step));
        site.drain();
    }

    #[test]
    fn no_job_runs_in_anothers_reservation_and_nothing_is_given_twice(
        policy in policies(), modes in modes(), nodes in site_nodes(), steps in steps(true),
    ) {
        let mut site = Site::new(policy, modes, nodes, false);
        steps.into_iter().for_each(|step| site.take(step));
        site.drain();
    }
}
