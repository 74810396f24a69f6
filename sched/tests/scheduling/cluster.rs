//! A job table, a planner and some nodes, with a clock that the test moves.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use banyan_base::NodeId;
use banyan_sched::*;

pub struct Profiles(pub Vec<Arc<Profile>>);

impl NodeCatalog for Profiles {
    fn profile(&self, node: NodeId) -> Option<&Arc<Profile>> {
        self.0.get(node.0 as usize)
    }
}

/// An empty history, for a table whose jobs are forgotten as they leave.
pub struct NoHistory;

impl JobHistory for NoHistory {
    fn has_completed(&self, _: JobId) -> Option<bool> {
        None
    }

    fn ended_by(&self, _: JobId) -> Option<Timestamp> {
        None
    }

    fn array(&self, _: JobId) -> Option<&ArraySummary> {
        None
    }
}

pub struct Cluster {
    pub rules: Rules,
    pub profiles: Profiles,
    pub drained: Vec<usize>,
    pub table: JobTable,
    pub planner: Planner,
    pub now: Duration,
    /// The user who submits jobs.
    pub uid: u32,
    /// The id and the size of the environment that submitted jobs inherit.
    pub environment: (EnvironmentId, u64),
}

/// A node with 1 GiB of memory for each core.
pub fn hardware(cores: u32) -> Hardware {
    Hardware {
        cores,
        memory: 1024 * u64::from(cores),
        details: Some(NodeDetails::default()),
        ..Hardware::default()
    }
}

impl Cluster {
    pub fn new(cores: &[u32]) -> Self {
        Self::with_rules(Rules::default(), cores)
    }

    pub fn with_rules(rules: Rules, cores: &[u32]) -> Self {
        Self::with_hardware(rules, cores.iter().copied().map(hardware))
    }

    pub fn with_hardware(rules: Rules, nodes: impl IntoIterator<Item = Hardware>) -> Self {
        let profile =
            |(index, hardware)| Arc::new(Profile::new(&format!("n{index}"), &hardware, &rules));
        let mut table = JobTable::default();
        table.upgrade(ClusterVersion::LATEST);
        table.follow_tiers(&rules);
        Self {
            profiles: Profiles(nodes.into_iter().enumerate().map(profile).collect()),
            rules,
            drained: Vec::new(),
            table,
            planner: Planner::default(),
            now: Duration::ZERO,
            uid: 1,
            environment: Default::default(),
        }
    }

    /// Checks the table's invariants, unless its queue is too long to check after every step.
    pub fn check(&self) {
        if self.table.pending().len() <= 200 {
            assert_eq!(self.table.check_invariants(), Ok(()));
        }
    }

    /// Retires all ended jobs.
    pub fn retire_all(&mut self) -> Vec<RetiredJob> {
        let ended = self.table.ended_count_and_oldest().0;
        let retired = (0..ended).filter_map(|_| self.table.retire()).collect();
        self.check();
        retired
    }

    pub fn stamp(&self) -> Stamp {
        Stamp {
            wall: Timestamp(0).after(self.now),
            uptime: self.now,
        }
    }

    pub fn nodes(&self) -> Vec<Node> {
        let node = |(index, profile): (usize, &Arc<Profile>)| Node {
            id: NodeId(index as u32),
            profile: profile.clone(),
            keeper: (!self.drained.contains(&index)).then_some(KeeperId(7)),
            free: self
                .table
                .free_resources(NodeId(index as u32), &profile.capacity),
        };
        self.profiles.0.iter().enumerate().map(node).collect()
    }

    /// The user who submits jobs. Accounts name that user by the uid.
    pub fn user(&self) -> User {
        User {
            uid: self.uid,
            name: "u".into(),
            ..User::default()
        }
    }

    pub fn is_idle(&self) -> bool {
        self.nodes()
            .iter()
            .all(|node| node.free == node.profile.capacity)
    }

    pub fn try_submit(&mut self, mut submission: Submission<()>) -> Result<JobId, String> {
        let (stamp, nodes) = (self.stamp(), self.nodes());
        let process = &mut submission.spec.process;
        (process.command, process.directory) = (vec!["true".into()], "/".into());
        // The check is for users' jobs, which have no origin.
        let origin = submission.spec.remote_origin.take();
        submission.check()?;
        submission.spec.remote_origin = origin;
        let (user, mut admission) = (
            self.user(),
            Admission::new(&self.rules, &nodes, self.table.accounts()),
        );
        let submitter_info = SubmitterInfo {
            priority: self
                .table
                .admit(self.now, &mut admission, &mut submission, &user)?,
            user,
            node: NodeId(0),
            environment: self.environment.0,
            environment_bytes: self.environment.1,
            disk_bytes: None,
        };
        let id = self
            .table
            .submit(stamp, &self.rules, &NoHistory, submission, submitter_info);
        self.table.flush_effects(stamp, &self.profiles);
        self.check();
        id
    }

    pub fn submit(&mut self, spec: JobSpec) -> JobId {
        self.try_submit(Submission {
            spec,
            ..Submission::default()
        })
        .unwrap()
    }

    pub fn refusal(&mut self, spec: JobSpec) -> String {
        self.try_submit(Submission {
            spec,
            ..Submission::default()
        })
        .unwrap_err()
    }

    pub fn plan(&mut self) -> Vec<Placement> {
        let (nodes, blocked) = (self.nodes(), BTreeSet::new());
        let input = PlanInput {
            now: self.stamp(),
            rules: &self.rules,
            table: &self.table,
            blocked: &blocked,
        };
        self.planner.plan(&input, || nodes)
    }

    pub fn forecast(&self) -> Forecast {
        let blocked = BTreeSet::new();
        let input = PlanInput {
            now: self.stamp(),
            rules: &self.rules,
            table: &self.table,
            blocked: &blocked,
        };
        Forecast::new(&input, self.nodes())
    }

    pub fn prepare(&mut self, placement: &Placement) {
        self.table
            .begin_launch(self.stamp(), &self.rules, placement, &self.profiles);
        self.check();
    }

    /// Starts the job and its components, unless it has to wait for its victims.
    pub fn launch_at_once(&mut self, placement: &Placement) {
        self.prepare(placement);
        for own in [placement].into_iter().chain(&placement.components) {
            if !self.launch(own.job).awaits_room {
                assert_eq!(
                    self.complete_launch(own.job),
                    own.layout,
                    "a launch with no faults keeps its layout"
                );
            }
        }
    }

    pub fn complete_launch(&mut self, job: JobId) -> Layout {
        let (stamp, launch) = (self.stamp(), self.launch(job));
        let request = &self.table.get(job).unwrap().1.spec.request;
        let layout =
            distribute_tasks(request, launch, &self.rules, &self.profiles, |_| true).unwrap();
        self.table.complete_launch(
            stamp,
            &self.rules,
            launch.id,
            layout.clone(),
            &self.profiles,
        );
        self.check();
        layout
    }

    /// Does what nodes and the leader would do at once: confirms suspensions, and starts the launches that have
    /// room.
    pub fn follow_up(&mut self) {
        let unconfirmed = self.table.unconfirmed_suspensions();
        let unconfirmed =
            Vec::from_iter(unconfirmed.map(|attempt| (attempt.id, attempt.desired_state.revision)));
        self.change(|table, _, _| {
            unconfirmed
                .iter()
                .for_each(|&(id, revision)| table.confirm_suspension(id, revision))
        });
        let ready = self.table.launches().filter(|launch| !launch.awaits_room);
        for job in Vec::from_iter(ready.map(|launch| launch.id.job)) {
            self.complete_launch(job);
        }
        self.change(|_, _, _| ());
    }

    /// Moves the clock on, and does what falls due.
    pub fn advance(&mut self, time: Duration) {
        self.now += time;
        self.change(|table, stamp, _| table.end_overdue_jobs(stamp));
    }

    pub fn reserve(&mut self, spec: ReservationSpec) -> Result<(), String> {
        let (rules, nodes) = (self.rules.clone(), self.nodes());
        self.change(|table, stamp, _| table.reserve(stamp, &rules, spec, &nodes))
    }

    pub fn state(&self, job: JobId) -> JobState {
        self.job(job).state()
    }

    /// Plans until no more jobs can start, and returns the jobs that started.
    pub fn pass(&mut self) -> Vec<JobId> {
        let mut started = Vec::new();
        loop {
            for placement in self.plan() {
                self.launch_at_once(&placement);
                started.push(placement.job);
            }
            if self.table.has_dependencies() && !started.is_empty() {
                self.change(|_, _, _| ());
                started.extend(self.pass());
            }
            if !self.planner.needs_full_pass() {
                return started;
            }
        }
    }

    /// Changes the table and invalidates the planner. Use this for any change but a submission or a start.
    pub fn change<T>(&mut self, change: impl FnOnce(&mut JobTable, Stamp, &Profiles) -> T) -> T {
        let stamp = self.stamp();
        let result = change(&mut self.table, stamp, &self.profiles);
        self.table.flush_effects(stamp, &self.profiles);
        self.check();
        self.planner.invalidate();
        result
    }

    /// Edits as the user `uid`. Only root is an operator.
    pub fn try_edit(&mut self, uid: u32, edits: &[AccountEdit]) -> Result<(), EditRefusal> {
        let (rules, nodes, user) = (
            self.rules.clone(),
            self.nodes(),
            User { uid, ..self.user() },
        );
        let editor = Editor {
            user: &user,
            is_operator: uid == 0,
            is_administrator: uid == 0,
        };
        self.change(|table, stamp, _| {
            table.edit_accounts(stamp.uptime, &rules, editor, edits, &nodes)
        })
    }

    pub fn edit(&mut self, edits: &[AccountEdit]) {
        self.try_edit(0, edits).unwrap();
    }

    pub fn launch(&self, job: JobId) -> &Launch {
        self.job(job)
            .launch()
            .expect("what the planner proposes can be applied")
    }

    pub fn job(&self, job: JobId) -> &Job {
        self.table.get(job).unwrap().0
    }

    pub fn priority(&self, id: JobId) -> i64 {
        let (job, definition) = self.table.get(id).unwrap();
        self.table.priority(job, &definition, self.now)
    }

    pub fn shares(&self, job: JobId) -> Vec<NodeShare> {
        self.job(job).attempt().unwrap().layout.shares().collect()
    }

    /// Each node of a running job, with its tasks.
    pub fn layout(&self, job: JobId) -> Vec<(u32, u32)> {
        self.shares(job)
            .iter()
            .map(|share| (share.node.0, share.tasks))
            .collect()
    }

    /// Submits a job that must start at once, and returns its nodes.
    pub fn start(&mut self, spec: JobSpec) -> Vec<u32> {
        let job = self.submit(spec);
        assert_eq!(self.pass(), [job]);
        self.layout(job).iter().map(|entry| entry.0).collect()
    }

    pub fn end(&mut self, job: JobId, node: u32, end: ShareEnd) {
        let attempt = AttemptId {
            job,
            number: self.job(job).attempts,
        };
        self.change(|table, stamp, catalog| {
            table.end_share(stamp, attempt, NodeId(node), end, catalog)
        });
    }

    pub fn finish(&mut self, job: JobId, code: u8) {
        (self.layout(job).iter()).for_each(|&(node, _)| self.end(job, node, exited(code)));
    }
}

pub fn request(nodes: Option<u32>, tasks: Option<u32>, hosts: Option<&str>) -> ResourceRequest {
    ResourceRequest {
        nodes,
        tasks,
        hosts: hosts.map(Into::into),
        ..ResourceRequest::default()
    }
}

pub fn exited(code: u8) -> ShareEnd {
    ShareEnd {
        exit: Some(Exit::Code(code)),
        ..ShareEnd::default()
    }
}

pub fn lost() -> ShareEnd {
    ShareEnd::with_cause(EndCause::NodeLost, "lost".into())
}

pub fn job(request: ResourceRequest) -> JobSpec {
    JobSpec {
        request,
        ..JobSpec::default()
    }
}

/// A job with one task on each of `nodes` nodes, and a time limit of `limit` minutes. 0 means no limit.
pub fn timed(nodes: u32, limit: u64) -> JobSpec {
    JobSpec {
        time_limit: (limit > 0).then(|| minutes(limit)).into(),
        ..job(request(Some(nodes), None, None))
    }
}

pub fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}

pub fn hosts(list: &str) -> HostSet {
    list.to_owned().try_into().unwrap()
}

pub fn partition(name: &str, nodes: &str) -> Partition {
    Partition {
        name: name.into(),
        nodes: Some(hosts(nodes)),
        ..Partition::default()
    }
}

pub fn gres(name: &str, count: u64) -> Gres {
    Gres {
        name: name.into(),
        model: None,
        count,
    }
}

pub fn gpus(count: u32, per: Per) -> Option<Box<Gpus>> {
    Some(Box::new(Gpus {
        count,
        per,
        model: None,
    }))
}

/// A reservation for the user with uid 2, from the minute `start` for `length` minutes.
pub fn reservation(name: &str, nodes: ReservedNodes, start: u64, length: u64) -> ReservationSpec {
    ReservationSpec {
        name: name.into(),
        times: ReservationTimes {
            start: Timestamp(0).after(minutes(start)),
            duration: Some(minutes(length)),
            recurrence: None,
        },
        nodes,
        users: vec!["2".into()],
        ..ReservationSpec::default()
    }
}

/// A partition of all nodes, whose jobs are preempted in this mode after a minute's grace.
pub fn tier(name: &str, tier: u16, mode: PreemptionMode) -> Partition {
    Partition {
        name: name.into(),
        tier,
        preemption: PreemptionTerms {
            mode: Some(mode),
            grace: Some(minutes(1)),
            exempt_time: None,
        },
        ..Partition::default()
    }
}

pub fn in_partition(name: &str, spec: JobSpec) -> JobSpec {
    JobSpec {
        partitions: vec![name.into()],
        ..spec
    }
}

/// The job as `batch` would submit it.
pub fn scripted(mut spec: JobSpec) -> JobSpec {
    spec.process.role = Role::Subinstance;
    (spec.process.command, spec.process.directory) = (vec!["true".into()], "/".into());
    spec
}
