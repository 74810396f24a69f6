//! Urgent, sharing, heterogeneous and growing jobs, suspensions and reservations, for a chaos run.

use banyan_api::message::{Change, Request};
use banyan_api::reservation::ReservationChange;
use banyan_sched::{
    JobId, JobKind, JobSpec, JobState, Memory, PreemptionMode, PreemptionTerms, ReservationSpec,
    ReservationTimes, ReservedNodes, Role, Sharing, Submission, Tolerate,
};
use fastrand::Rng;

use super::pick;
use super::users::Users;
use crate::event_queue::{hostlist_of, random_duration};
use crate::machine::true_wall_time;
use crate::{
    CommandId, Config, Job, Node, SHARED_PARTITION, Sim, SimResult, URGENT_PARTITION, Uid, millis,
    node_name, secs,
};

pub(super) struct PolicyWorkload {
    rng: Rng,
    users: Users,
    /// The name and the user of each reservation that may have been made.
    reservations: Vec<(String, Uid)>,
    commands: Vec<CommandId>,
}

impl PolicyWorkload {
    /// Also gives the instance its partitions.
    pub fn new(config: &mut Config, mut rng: Rng) -> Self {
        use PreemptionMode::{Cancel, Checkpoint, Requeue, Suspend};
        config.add_partitions(PreemptionTerms {
            mode: Some(pick(
                &mut rng,
                &[Cancel, Requeue, Checkpoint, Suspend, Suspend],
            )),
            grace: rng.bool().then(|| secs(rng.u64(1..=2))),
            exempt_time: (rng.u8(..4) == 0).then_some(millis(500)),
        });
        Self {
            users: Users(rng.fork()),
            rng,
            reservations: Vec::new(),
            commands: Vec::new(),
        }
    }

    /// Picks a partition for the user's job, and perhaps a reservation. Most jobs are kept to the first of the
    /// `survivors`, so that they are in each other's way.
    pub fn label(&mut self, sim: &Sim, survivors: &[Node], user: Uid, job: &mut Job) {
        if job.kind == JobKind::Exec {
            return;
        }
        let crowded = &survivors[..survivors
            .len()
            .min(job.request.nodes.unwrap_or(1).max(2) as usize)];
        let others = Vec::from_iter(sim.all_nodes().filter(|node| !crowded.contains(node)));
        if job.request.hosts.is_none()
            && job.request.excluded.is_none()
            && !others.is_empty()
            && self.rng.u8(..8) > 0
        {
            job.request.excluded = Some(hostlist_of(&others));
        }
        if job.time_limit.is_none() && self.rng.bool() {
            job.time_limit = Some(secs(self.rng.u64(1..8)));
        }
        // Little memory lets a job be suspended for another.
        if job.request.memory == Memory::Proportional {
            job.request.memory =
                Memory::PerNode(self.rng.u64(1..=400 * u64::from(sim.config().cores)));
        }
        let own = self.reservations.iter().rfind(|(_, owner)| *owner == user);
        match self.rng.u8(..10) {
            0 => job.partition = Some(URGENT_PARTITION),
            1 | 2 => {
                job.partition = Some(URGENT_PARTITION);
                job.request.tasks = job.request.nodes.map(|nodes| nodes * sim.config().cores);
            }
            3 => {
                job.partition = Some(SHARED_PARTITION);
                (job.request.sharing, job.request.refinements.owner) = (Sharing::default(), None);
            }
            4 if let Some((name, _)) = own.or(self.reservations.last()) => {
                (job.request.refinements.reservation, job.request.excluded) =
                    (Some(name.clone()), None);
            }
            _ if job.array_size.is_none() => {
                job.program.duration += random_duration(&mut self.rng, secs(4))
            }
            _ => {}
        }
    }

    /// Now and then makes a job one from `batch` that lasts long enough to grow, and perhaps gives it components.
    /// All its nodes are among the `survivors`.
    pub fn draw_group(&mut self, survivors: usize, job: &mut Job) {
        if !job.has_client() && job.array_size.is_none() && self.rng.u8(..4) == 0 {
            (job.is_batch, job.components) = (true, self.rng.usize(..survivors.min(3)));
            (job.request.nodes, job.request.tasks, job.request.hosts) = (Some(1), Some(1), None);
            job.request.licenses.clear();
            job.request.excluded.take_if(|_| job.components > 1);
            job.program.duration += secs(2);
            job.resilience.replaces_nodes =
                job.resilience.tolerate == Tolerate::All && job.components == 0;
        }
    }

    /// Asks for one more node for a job from `batch`, as its owner.
    pub fn grow(&mut self, sim: &mut Sim, sockets: &[Node], submission: CommandId) {
        let command = sim.command(submission);
        if let Some(id) = command
            .job_id
            .filter(|_| command.job.as_ref().is_some_and(|job| job.is_batch))
        {
            let mut spec = JobSpec::default();
            (spec.process.role, spec.process.command) = (Role::Subinstance, vec!["true".into()]);
            let extension = Submission {
                spec: spec.extension(id, 1, [1, 0]),
                ..Submission::default()
            };
            let (user, request) = (
                command.user,
                Request::Change(Change::Submit(Box::new(extension))),
            );
            self.commands
                .push(sim.as_user(user, |sim| sim.begin(sockets, request)));
        }
    }

    /// Now and then suspends or resumes `job`, or makes or deletes a reservation.
    pub fn step(&mut self, sim: &mut Sim, sockets: &[Node], job: Option<JobId>) {
        let change = match (self.rng.u8(..40), job) {
            (0..4, Some(job)) => Change::Suspend {
                jobs: vec![job.into()],
                is_suspended: self.rng.bool(),
            },
            (4..8, _) => Change::Reservation(ReservationChange::Create(Box::new(
                self.draw_reservation(sim),
            ))),
            (8, _) if let Some((name, _)) = self.rng.choice(&self.reservations) => {
                Change::Reservation(ReservationChange::Delete(name.clone()))
            }
            _ => return,
        };
        let request = Request::Change(change);
        let user = self.users.draw_caller(&request, None);
        self.commands
            .push(sim.as_user(user, |sim| sim.begin(sockets, request)));
    }

    fn draw_reservation(&mut self, sim: &Sim) -> ReservationSpec {
        let (name, user) = (format!("r{}", self.reservations.len()), self.users.draw());
        self.reservations.push((name.clone(), user));
        let rng = &mut self.rng;
        ReservationSpec {
            name,
            times: ReservationTimes {
                start: true_wall_time(sim.now() + random_duration(rng, secs(4))),
                duration: Some(secs(rng.u64(2..10))),
                recurrence: None,
            },
            nodes: match rng.bool() {
                true => ReservedNodes::Named(node_name(rng.usize(sim.all_nodes()))),
                false => ReservedNodes::Count(rng.u32(1..=3)),
            },
            cores_per_node: (rng.u8(..4) == 0).then_some(1),
            users: vec![user.to_string()],
            is_maintenance: rng.u8(..6) == 0,
            is_automatic: rng.u8(..3) == 0,
            ignores_jobs: rng.u8(..3) == 0,
            ..ReservationSpec::default()
        }
    }

    /// Waits for the commands that are in flight.
    pub fn finish(&mut self, sim: &mut Sim) -> SimResult {
        self.commands
            .iter()
            .try_for_each(|&id| sim.outcome(id).map(drop))
    }

    /// Resumes the suspended jobs, deletes the reservations, and cancels the jobs that wait for one of their own.
    pub fn unblock_jobs(&self, sim: &mut Sim) -> SimResult {
        let mut changes = Vec::new();
        for job in sim.jobs(false)? {
            let submitted = job
                .name
                .parse()
                .ok()
                .and_then(|tag| sim.command(CommandId(tag)).job.as_ref());
            let names_reservation =
                submitted.is_some_and(|job| job.request.refinements.reservation.is_some());
            let jobs = vec![job.id.into()];
            match job.state {
                JobState::Suspended => changes.push(Change::Suspend {
                    jobs,
                    is_suspended: false,
                }),
                JobState::Pending if names_reservation => changes.push(Change::Cancel(jobs)),
                _ => {}
            }
        }
        let names = self.reservations.iter().map(|(name, _)| name.clone());
        for change in changes.into_iter().chain(
            names
                .map(ReservationChange::Delete)
                .map(Change::Reservation),
        ) {
            sim.begin(&sim.any_sockets(), Request::Change(change));
        }
        Ok(())
    }
}
