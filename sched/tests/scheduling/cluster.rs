//! A job table, a planner and some nodes, with a clock that the test moves.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use banyan_sched::*;

pub struct Profiles(pub Vec<Arc<Profile>>);

impl Catalog for Profiles {
    fn profile(&self, node: NodeId) -> Option<&Arc<Profile>> {
        self.0.get(node.0 as usize)
    }
}

pub struct Cluster {
    pub rules: Rules,
    pub profiles: Profiles,
    pub drained: Vec<usize>,
    pub table: JobTable,
    pub planner: Planner,
    pub now: Duration,
    /// Who submits.
    pub uid: u32,
    /// The name and the size of what their jobs inherit.
    pub environment: (EnvironmentId, u64),
}

/// With 1 GiB for each core.
pub fn hardware(cores: u32) -> Hardware {
    Hardware {
        cores,
        memory: 1024 * u64::from(cores),
        ..Hardware::default()
    }
}

impl Cluster {
    pub fn new(cores: &[u32]) -> Self {
        Self::with(Rules::default(), cores)
    }

    pub fn with(rules: Rules, cores: &[u32]) -> Self {
        Self::of(rules, cores.iter().copied().map(hardware))
    }

    pub fn of(rules: Rules, nodes: impl IntoIterator<Item = Hardware>) -> Self {
        let profile = |(at, hardware)| Arc::new(Profile::new(&format!("n{at}"), &hardware, &rules));
        let mut table = JobTable::default();
        table.upgrade(ClusterVersion::LATEST);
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

    pub fn stamp(&self) -> Stamp {
        Stamp {
            wall: Timestamp(0).after(self.now),
            uptime: self.now,
        }
    }

    pub fn nodes(&self) -> Vec<Node> {
        let node = |(at, profile): (usize, &Arc<Profile>)| Node {
            id: NodeId(at as u32),
            profile: profile.clone(),
            keeper: (!self.drained.contains(&at)).then_some(KeeperId(7)),
            free: self.table.free_of(NodeId(at as u32), &profile.capacity),
        };
        self.profiles.0.iter().enumerate().map(node).collect()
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
        submission.check()?;
        let is_closed = |name: &str| self.table.queue_state(name) == QueueState::Draining;
        let origin = Origin {
            points: Admission::new(&self.rules, &nodes).admit(&mut submission.spec, is_closed)?,
            user: User {
                uid: self.uid,
                name: "u".into(),
                ..User::default()
            },
            node: NodeId(0),
            environment: self.environment.0,
            environment_bytes: self.environment.1,
            disk_bytes: None,
        };
        let id = self
            .table
            .submit(stamp, &self.rules, &(), submission, origin);
        self.table.settle(stamp, &self.profiles);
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
        let (nodes, held) = (self.nodes(), BTreeSet::new());
        let at = Situation {
            now: self.now,
            rules: &self.rules,
            table: &self.table,
            held: &held,
        };
        self.planner.plan(&at, || nodes)
    }

    pub fn forecast(&self) -> Forecast {
        let held = BTreeSet::new();
        let at = Situation {
            now: self.now,
            rules: &self.rules,
            table: &self.table,
            held: &held,
        };
        Forecast::new(&at, self.nodes())
    }

    pub fn prepare(&mut self, placement: &Placement) {
        self.table
            .prepare(self.stamp(), &self.rules, placement, &self.profiles);
    }

    pub fn launch_at_once(&mut self, placement: &Placement) {
        self.prepare(placement);
        let (stamp, launch) = (self.stamp(), self.launch(placement.job));
        let shape = &self.table.get(placement.job).unwrap().1.spec.shape;
        let layout = deal(shape, launch, &self.rules, &self.profiles, |_| true).unwrap();
        assert_eq!(
            layout, placement.layout,
            "a launch with no faults keeps its layout"
        );
        self.table.go(stamp, launch.id, layout, &self.profiles);
    }

    /// Plans until nothing more comes of it, and gives the jobs that started.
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
            if !self.planner.is_disturbed() {
                return started;
            }
        }
    }

    /// Any change but a submission or a start.
    pub fn change<T>(&mut self, change: impl FnOnce(&mut JobTable, Stamp, &Profiles) -> T) -> T {
        let stamp = self.stamp();
        let result = change(&mut self.table, stamp, &self.profiles);
        self.table.settle(stamp, &self.profiles);
        self.planner.disturb();
        result
    }

    pub fn launch(&self, job: JobId) -> &Launch {
        self.job(job)
            .launch()
            .expect("what the planner proposes can be applied")
    }

    pub fn job(&self, job: JobId) -> &Job {
        self.table.get(job).unwrap().0
    }

    pub fn shares(&self, job: JobId) -> Vec<Share> {
        self.job(job).attempt().unwrap().layout.shares().collect()
    }

    /// Each node of a running job, with its tasks.
    pub fn layout(&self, job: JobId) -> Vec<(u32, u32)> {
        self.shares(job)
            .iter()
            .map(|it| (it.node.0, it.tasks))
            .collect()
    }

    /// Submits a job that starts at once, and gives its nodes.
    pub fn start(&mut self, spec: JobSpec) -> Vec<u32> {
        let job = self.submit(spec);
        assert_eq!(self.pass(), [job]);
        self.layout(job).iter().map(|it| it.0).collect()
    }

    pub fn end(&mut self, job: JobId, node: u32, end: ShareEnd) {
        let attempt = AttemptId {
            job,
            number: self.job(job).attempts,
        };
        self.change(|it, stamp, names| it.end_share(stamp, attempt, NodeId(node), end, names));
    }

    pub fn finish(&mut self, job: JobId, code: u8) {
        (self.layout(job).iter()).for_each(|&(node, _)| self.end(job, node, exited(code)));
    }
}

pub fn shape(nodes: Option<u32>, tasks: Option<u32>, hosts: Option<&str>) -> Shape {
    Shape {
        nodes,
        tasks,
        hosts: hosts.map(Into::into),
        ..Shape::default()
    }
}

pub fn exited(code: u8) -> ShareEnd {
    ShareEnd {
        exit: Some(Exit::Code(code)),
        ..ShareEnd::default()
    }
}

pub fn lost() -> ShareEnd {
    ShareEnd::troubled(Trouble::NodeLost, "lost".into())
}

pub fn job(shape: Shape) -> JobSpec {
    JobSpec {
        shape,
        ..JobSpec::default()
    }
}

/// One task on each of so many nodes, for so many minutes or with 0 for no limit.
pub fn timed(nodes: u32, limit: u64) -> JobSpec {
    JobSpec {
        time_limit: (limit > 0).then(|| minutes(limit)).into(),
        ..job(shape(Some(nodes), None, None))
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

pub fn counted(name: &str, count: u64) -> Counted {
    Counted {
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
