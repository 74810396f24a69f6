//! Random workloads under each policy, checked against a model that tries every choice of nodes. The model
//! does its own accounting, and shares no arithmetic with the scheduler.

mod site;

use std::collections::BTreeMap;
use std::ops::Range;

use banyan_sched::*;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use crate::cluster::*;

const LICENSES: u64 = 3;
/// A time by which every job with a limit has ended.
const NEVER: u64 = 1 << 40;

/// Cores, MiB and GPUs.
type ModelResources = [u64; 3];

pub fn nodes(count: Range<usize>) -> impl Strategy<Value = Vec<Hardware>> {
    vec(
        (0..7_u32, 0..3_u32).prop_map(|(cores, gpus)| Hardware {
            gpus,
            ..hardware(cores)
        }),
        count,
    )
}

pub fn requests() -> impl Strategy<Value = ResourceRequest> {
    let memory = prop_oneof![
        3 => Just(Memory::Proportional),
        1 => (1..3000_u64).prop_map(Memory::PerNode),
        1 => (1..2000_u64).prop_map(Memory::PerCpu),
    ];
    let gpus =
        prop_oneof![4 => Just(None), 1 => Just(gpus(1, Per::Node)), 1 => Just(gpus(1, Per::Task))];
    let sharing = prop_oneof![5 => Just(Sharing::Shared), 1 => Just(Sharing::Exclusive)];
    (
        option::of(1..4_u32),
        0..4_u32,
        1..3_u32,
        memory,
        gpus,
        sharing,
    )
        .prop_map(
            |(nodes, more, cpus_per_task, memory, gpus, sharing)| ResourceRequest {
                cpus_per_task,
                memory,
                gpus,
                sharing,
                ..request(nodes, Some(nodes.unwrap_or(1) + more), None)
            },
        )
}

/// A job, with all times in minutes.
#[derive(Clone, Debug)]
struct ModelJob {
    request: ResourceRequest,
    /// The time between the previous job's submission and this one's.
    gap: u64,
    runtime: u64,
    limit: Option<u64>,
}

fn workloads(limits: impl Strategy<Value = Option<u64>>) -> impl Strategy<Value = Vec<ModelJob>> {
    let licenses = prop_oneof![4 => Just(0), 1 => 1..=LICENSES];
    let model_job = (requests(), licenses, 0..3_u64, 1..12_u64, limits).prop_map(
        |(mut request, licenses, gap, runtime, margin)| {
            request
                .licenses
                .extend((licenses > 0).then(|| gres("l", licenses)));
            ModelJob {
                request,
                gap,
                runtime,
                limit: margin.map(|margin| runtime + margin),
            }
        },
    );
    vec(model_job, 1..24)
}

fn any_limits() -> impl Strategy<Value = Option<u64>> {
    option::weighted(0.7, 0..6_u64)
}

fn capacity(node: &Hardware) -> ModelResources {
    [node.cores.into(), node.memory, node.gpus.into()]
}

/// What `tasks` tasks take of a node, or `None` if the node lacks the cores or GPUs even when idle.
fn resources_for(request: &ResourceRequest, node: &Hardware, tasks: u64) -> Option<ModelResources> {
    let cpus = tasks * u64::from(request.cpus_per_task);
    let gpus = request
        .gpus
        .as_ref()
        .map_or(0, |wanted| if wanted.per == Per::Task { tasks } else { 1 });
    let [all_cores, _, all_gpus] = capacity(node);
    let (cores, allocated_gpus) = match request.sharing {
        Sharing::Exclusive => (all_cores, all_gpus),
        _ => (cpus, gpus),
    };
    let memory = match request.memory {
        Memory::PerNode(memory) => memory,
        Memory::PerCpu(memory) => memory * cpus,
        _ => 1024 * cores,
    };
    (cpus <= all_cores && gpus <= all_gpus).then_some([cores, memory, allocated_gpus])
}

/// Whether any choice of nodes has room.
fn fits(request: &ResourceRequest, nodes: &[Hardware], free: &[ModelResources]) -> bool {
    let tasks = u64::from(request.tasks.unwrap());
    let slots = |index: usize| {
        let fits =
            |room: ModelResources| room.iter().zip(free[index]).all(|(&need, has)| need <= has);
        (1..=tasks)
            .filter(|&count| resources_for(request, &nodes[index], count).is_some_and(fits))
            .count() as u64
    };
    (1_u32..1 << nodes.len()).any(|choice| {
        let slots = Vec::from_iter(
            (0..nodes.len())
                .filter(|index| choice >> index & 1 == 1)
                .map(slots),
        );
        request
            .nodes
            .is_none_or(|nodes| nodes as usize == slots.len())
            && slots.len() as u64 <= tasks
            && !slots.contains(&0)
            && slots.iter().sum::<u64>() >= tasks
    })
}

/// A workload as it goes through a cluster.
struct Trial {
    cluster: Cluster,
    nodes: Vec<Hardware>,
    minute: u64,
    jobs: BTreeMap<JobId, ModelJob>,
    waiting: Vec<JobId>,
    starts: BTreeMap<JobId, u64>,
    running: BTreeMap<JobId, Vec<NodeShare>>,
}

impl Trial {
    fn new(policy: Policy, selection: NodeSelection, nodes: &[Hardware]) -> Self {
        let licenses = [("l".into(), LICENSES)].into();
        let rules = Rules {
            policy,
            selection,
            backfill_slots: 2,
            licenses,
            ..Rules::default()
        };
        let (minute, jobs, waiting, starts, running) = Default::default();
        let cluster = Cluster::with_hardware(rules, nodes.to_vec());
        Self {
            cluster,
            nodes: nodes.into(),
            minute,
            jobs,
            waiting,
            starts,
            running,
        }
    }

    fn submit(&mut self, model_job: &ModelJob) -> Option<JobId> {
        let spec = JobSpec {
            time_limit: model_job.limit.map(minutes).into(),
            ..job(model_job.request.clone())
        };
        let id = self
            .cluster
            .try_submit(Submission {
                spec,
                ..Submission::default()
            })
            .ok();
        let all = Vec::from_iter(self.nodes.iter().map(capacity));
        assert_eq!(
            id.is_some(),
            fits(&model_job.request, &self.nodes, &all),
            "{model_job:?}"
        );
        self.jobs.insert(id?, model_job.clone());
        self.waiting.extend(id);
        id
    }

    /// When the job ends at the latest.
    fn deadline(&self, id: JobId) -> u64 {
        self.starts[&id] + self.jobs[&id].limit.unwrap_or(NEVER)
    }

    /// Whether the job fits beside the running jobs that `is_counted` accepts. Panics if those do not fit
    /// themselves.
    fn fits_beside(&self, id: Option<JobId>, is_counted: impl Fn(JobId) -> bool) -> bool {
        let licenses = |id: &JobId| {
            self.jobs[id]
                .request
                .licenses
                .first()
                .map_or(0, |license| license.count)
        };
        let (mut free, mut left) = (Vec::from_iter(self.nodes.iter().map(capacity)), LICENSES);
        for (id, shares) in self.running.iter().filter(|entry| is_counted(*entry.0)) {
            left = left
                .checked_sub(licenses(id))
                .expect("no licence is given twice");
            for share in shares {
                let index = share.node.0 as usize;
                let room = resources_for(
                    &self.jobs[id].request,
                    &self.nodes[index],
                    share.tasks.into(),
                )
                .unwrap();
                assert_eq!(room[2], share.gpus.into());
                for (free, need) in free[index].iter_mut().zip(room) {
                    *free = free
                        .checked_sub(need)
                        .expect("nothing of a node is given twice");
                }
            }
        }
        id.is_some_and(|id| {
            licenses(&id) <= left && fits(&self.jobs[&id].request, &self.nodes, &free)
        })
    }

    /// The earliest time at which the job fits, if the running jobs that `is_counted` accepts run to their
    /// limits.
    fn shadow_time(&self, id: JobId, is_counted: impl Fn(JobId) -> bool) -> u64 {
        let times = self
            .running
            .keys()
            .map(|&other| self.deadline(other))
            .chain([self.minute]);
        let fits_at = |&time: &u64| {
            self.fits_beside(Some(id), |other| {
                is_counted(other) && self.deadline(other) > time
            })
        };
        times.filter(fits_at).min().unwrap()
    }

    /// Starts the jobs that the scheduler places, and returns them.
    fn pass(&mut self) -> Vec<JobId> {
        let started = self.cluster.pass();
        for &id in &started {
            let (shares, request) = (self.cluster.shares(id), &self.jobs[&id].request);
            assert_eq!(
                Some(shares.iter().map(|share| share.tasks).sum()),
                request.tasks
            );
            assert!(shares.iter().all(|share| share.tasks > 0));
            assert!(
                request
                    .nodes
                    .is_none_or(|nodes| nodes as usize == shares.len())
            );
            self.running.insert(id, shares);
            self.starts.insert(id, self.minute);
        }
        self.waiting.retain(|id| !started.contains(id));
        self.fits_beside(None, |_| true);
        started
    }

    fn tick(&mut self) {
        self.minute += 1;
        self.cluster.now = minutes(self.minute);
        let is_over = |id: &JobId| self.starts[id] + self.jobs[id].runtime <= self.minute;
        for id in Vec::from_iter(self.running.keys().copied().filter(is_over)) {
            self.cluster.finish(id, 0);
            self.running.remove(&id);
        }
    }

    /// Runs all jobs to their ends, and lets `check` see each pass with the jobs that it started.
    fn run(&mut self, workload: &[ModelJob], mut check: impl FnMut(&Self, &[JobId])) {
        let mut pass = |trial: &mut Self| {
            let started = trial.pass();
            check(trial, &started);
        };
        for model_job in workload {
            for _ in 0..model_job.gap {
                self.tick();
                pass(self);
            }
            self.submit(model_job);
            pass(self);
        }
        while !self.running.is_empty() {
            self.tick();
            pass(self);
        }
        assert!(self.waiting.is_empty() && self.cluster.is_idle());
    }
}

fn policies() -> impl Strategy<Value = Policy> {
    prop::sample::select(
        &[
            Policy::Fcfs,
            Policy::Easy,
            Policy::Hybrid,
            Policy::Conservative,
        ][..],
    )
}

fn selections() -> impl Strategy<Value = NodeSelection> {
    prop::sample::select(
        &[
            NodeSelection::FirstFit,
            NodeSelection::BestFit,
            NodeSelection::LeastLoaded,
        ][..],
    )
}

proptest! {
    #[test]
    fn nothing_is_allocated_twice_and_the_first_job_starts_when_it_fits(
        policy in policies(), selection in selections(), nodes in nodes(1..6), workload in workloads(any_limits()),
    ) {
        Trial::new(policy, selection, &nodes).run(&workload, |trial, started| {
            let first = trial.waiting.first().copied();
            // If several jobs have backfill slots, those of later jobs may be in the first job's way.
            if matches!(policy, Policy::Fcfs | Policy::Easy) {
                assert!(!trial.fits_beside(first, |_| true));
            }
            assert!(policy != Policy::Fcfs || started.iter().all(|&id| first.is_none_or(|first_id| id < first_id)));
        });
    }

    #[test]
    fn easy_never_delays_the_first_waiting_job(
        selection in selections(), nodes in nodes(2..6), workload in workloads(any_limits()),
    ) {
        let mut promised = BTreeMap::new();
        let mut trial = Trial::new(Policy::Easy, selection, &nodes);
        trial.run(&workload, |trial, started| {
            if let Some(&first) = trial.waiting.first() {
                let without_backfill = trial.shadow_time(first, |id| id < first || !started.contains(&id));
                assert_eq!(trial.shadow_time(first, |_| true), without_backfill);
                assert!(without_backfill <= *promised.entry(first).or_insert(without_backfill));
            }
        });
        prop_assert!(promised.iter().all(|(id, &time)| trial.starts[id] <= time));
    }

    #[test]
    fn easy_starts_whatever_fits_and_ends_before_the_first_waiting_job_can_start(
        nodes in nodes(2..6), workload in workloads(any_limits()),
    ) {
        Trial::new(Policy::Easy, NodeSelection::FirstFit, &nodes).run(&workload, |trial, _| {
            if let Some((&first, others)) = trial.waiting.split_first() {
                let window = trial.shadow_time(first, |_| true) - trial.minute;
                let short = others.iter().filter(|id| trial.jobs[id].limit.is_some_and(|limit| limit <= window));
                short.for_each(|&id| assert!(!trial.fits_beside(Some(id), |_| true)));
            }
        });
    }

    #[test]
    fn conservative_delays_no_job_past_the_start_that_it_was_first_given(
        selection in selections(), nodes in nodes(2..6), workload in workloads((0..6_u64).prop_map(Some)),
    ) {
        let mut promised = BTreeMap::new();
        let mut trial = Trial::new(Policy::Conservative, selection, &nodes);
        trial.run(&workload, |trial, _| {
            let slot_starts = trial.cluster.planner.slot_starts();
            // A full cluster is not worth planning for.
            let is_full = trial.cluster.nodes().iter().all(|node| node.free.cores == 0);
            assert!(is_full || trial.waiting.iter().all(|id| slot_starts.contains_key(id)));
            for (id, start) in slot_starts {
                let before = promised.insert(id, start);
                assert!(before.is_none_or(|before| start <= before), "job {id}");
            }
        });
        prop_assert!(promised.iter().all(|(id, &time)| minutes(trial.starts[id]) <= time));
    }

    #[test]
    fn a_wide_job_starts_although_small_ones_keep_coming(
        policy in policies(), selection in selections(), nodes in nodes(2..6), wide in requests(),
        mut small in workloads(any_limits()), has_limits: bool,
    ) {
        small.iter_mut().for_each(|model_job| model_job.limit = model_job.limit.filter(|_| has_limits));
        let (mut trial, mut stream) = (Trial::new(policy, selection, &nodes), small.iter().cycle());
        stream.by_ref().take(4).for_each(|model_job| _ = trial.submit(model_job));
        trial.pass();
        let Some(wide) = trial.submit(&ModelJob { request: wide, gap: 0, runtime: 1, limit: None }) else {
            return Ok(());
        };
        // Allow two run times for each of the four earlier jobs and for the wide one: one for the running
        // jobs to end, and one for any jobs that are backfilled meanwhile.
        let longest = small.iter().map(|model_job| model_job.limit.unwrap_or(model_job.runtime)).max().unwrap();
        for _ in 0..=5 * 2 * longest {
            trial.tick();
            stream.by_ref().take(2).for_each(|model_job| _ = trial.submit(model_job));
            if trial.pass().contains(&wide) {
                return Ok(());
            }
        }
        prop_assert!(false, "job {} starves", wide);
    }
}
