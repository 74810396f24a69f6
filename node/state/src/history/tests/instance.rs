//! A replicated state with one node, to which the history's tests and its benchmark apply a leader's entries.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use banyan_api::message::{CallId, Change, Error, JobFilter, LogPosition, Query, Response};
use banyan_api::settings::Settings;
use banyan_api::stream::{Chunk, OutputChannel};
use banyan_api::view::JobInfo;
use banyan_base::{NodeId, NodeSet};
use banyan_overlay::{Contact, InstanceId, PeerId};
use banyan_protocol::{JoinRequest, Privilege};
use banyan_sched::{
    AttemptId, Choice, ClusterVersion, Exit, Hardware, JobId, KeeperId, Layout, NodeShare,
    Placement, Runner, ShareEnd, Stamp, Submission, Timestamp, Usage, User,
};
use banyan_state::{
    BlobReadError, Command, EndedShares, Entry, HistoryEviction, LaunchStep, NodeUp, Service,
    State, StateEffect, ViewContext,
};
use banyan_store::{BlobWork, Hash, Lookup};
use bytes::Bytes;

const NODE: NodeId = NodeId(0);
const KEEPER: KeeperId = KeeperId(1);
/// The wall time when the instance's uptime is 0.
const FOUNDED: Timestamp = Timestamp(1_767_225_600_000_000);

/// Blobs in a temporary file, where they take no memory.
pub struct Blobs {
    file: File,
    end: u64,
    /// The offset and the length of each blob.
    pub places: BTreeMap<Hash, (u64, usize)>,
    /// The blobs that have been fetched.
    pub fetched: BTreeSet<Hash>,
}

impl Blobs {
    pub fn fetch(&mut self, hash: Hash) -> Lookup<Bytes> {
        let Some(&(offset, length)) = self.places.get(&hash) else {
            return Lookup::Lost(hash);
        };
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, offset).unwrap();
        self.fetched.insert(hash);
        Lookup::Ready(bytes.into())
    }

    fn put(&mut self, hash: Hash, bytes: &[u8]) {
        self.places.entry(hash).or_insert_with(|| {
            self.file.write_all(bytes).unwrap();
            self.end += bytes.len() as u64;
            (self.end - bytes.len() as u64, bytes.len())
        });
    }
}

pub struct Instance {
    pub state: State,
    pub blobs: Blobs,
    pub eviction: HistoryEviction,
    pub uptime: Duration,
}

pub fn user(uid: u32) -> User {
    User {
        uid,
        name: format!("user{uid}"),
        gid: uid,
        ..User::default()
    }
}

/// A job of one task, whose command has about this many bytes.
pub fn job(command_bytes: usize) -> Submission {
    let mut job: Submission = Submission::default();
    job.spec.name = "simulate".into();
    job.spec.process.command = vec!["./simulate".into(), vec![b'x'; command_bytes].into()];
    job.spec.process.directory = "/home/someone/project".into();
    job
}

impl Instance {
    pub fn new(settings: Settings, version: ClusterVersion) -> Self {
        let mut instance = Self {
            state: State::default(),
            blobs: Blobs {
                file: tempfile::tempfile().unwrap(),
                end: 0,
                places: BTreeMap::new(),
                fetched: BTreeSet::new(),
            },
            eviction: HistoryEviction::default(),
            uptime: Duration::ZERO,
        };
        let contact = Contact {
            peer: PeerId([1; 32]),
            boot: 1,
            address: SocketAddr::from(([127, 0, 0, 1], 1)),
        };
        let hardware = Hardware {
            cores: 1024,
            memory: 1 << 20,
            ..Hardware::default()
        };
        let commands = [
            Command::Found {
                instance: InstanceId(1),
                settings: Box::new(settings),
                founders: Vec::new(),
            },
            Command::Upgrade(version),
            Command::Admit(vec![JoinRequest {
                name: "n0".into(),
                contact,
                hardware,
                pid: 1,
                has_replica: true,
            }]),
            Command::NodesUp(vec![NodeUp {
                node: NODE,
                contact,
                keeper: KEEPER,
                details: None,
            }]),
            Command::AssignService {
                service: Service::Sched,
                owner: NODE,
                pinned: false,
            },
        ];
        for command in commands {
            instance.apply(command);
        }
        instance
    }

    pub fn stamp(&self) -> Stamp {
        Stamp {
            wall: FOUNDED.after(self.uptime),
            uptime: self.uptime,
        }
    }

    pub fn apply(&mut self, command: Command) -> Vec<StateEffect> {
        let stamp = self.stamp();
        let effects = (self.state).apply(self.state.index() + 1, Entry { stamp, command });
        for work in self.state.take_blob_work() {
            if let BlobWork::Put(blob) = work {
                self.blobs.put(blob.hash(), blob.bytes());
            }
        }
        effects
    }

    pub fn submit(&mut self, uid: u32, job: Submission) -> Result<JobId, Error> {
        let index = self.state.index();
        let effects = self.apply(Command::Change {
            id: CallId(0, index),
            since: LogPosition(index),
            user: user(uid),
            privilege: Privilege::User,
            origin: NODE,
            change: Change::Submit(Box::new(job)),
        });
        let answer = effects.into_iter().find_map(|effect| match effect {
            StateEffect::Answer(_, answer) => Some(answer),
            _ => None,
        });
        match answer.unwrap()? {
            Response::Submitted { id, .. } => Ok(id),
            other => panic!("{other:?}"),
        }
    }

    /// Starts a pending job, has it print `output_bytes` bytes, and ends it with `status`.
    pub fn run(&mut self, job: JobId, output_bytes: usize, status: u8) {
        let layout = Layout::from_iter([NodeShare {
            node: NODE,
            runner: Runner::Keeper(KEEPER),
            tasks: 1,
            gpus: 0,
        }]);
        let placement = Placement {
            job,
            update_id: 0,
            choice: Choice {
                partition: 0,
                alternative: 0,
            },
            layout: layout.clone(),
            ..Placement::default()
        };
        self.apply(Command::Start {
            epoch: self.state.council().owner(Service::Sched).unwrap().epoch,
            placements: vec![placement],
        });
        let launch = self.state.jobs().get(job).unwrap().0.launch().unwrap().id;
        self.apply(Command::Launch(vec![(launch, LaunchStep::Start(layout))]));
        let attempt = self.state.jobs().get(job).unwrap().0.attempt().unwrap().id;
        self.print(attempt, output_bytes);
        self.apply(Command::Ended(vec![EndedShares {
            attempt,
            end: ShareEnd {
                exit: Some(Exit::Code(status)),
                ..ShareEnd::default()
            },
            nodes: [(NODE, Usage::default())].into(),
            held_ms: Default::default(),
        }]));
    }

    /// Stores output that no other job has.
    fn print(&mut self, attempt: AttemptId, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let text = Vec::from_iter(attempt.job.0.to_be_bytes().into_iter().cycle().take(bytes));
        let chunks = text.chunks(16 << 10).map(|bytes| Chunk {
            task: 0,
            channel: OutputChannel::Stdout,
            bytes: Bytes::copy_from_slice(bytes),
        });
        self.apply(Command::Output {
            attempt,
            node: NODE,
            offset: 0,
            chunks: chunks.collect(),
        });
    }

    pub fn next_eviction(&mut self) -> Option<Command> {
        (self.eviction)
            .next_evictions(self.state.history(), &mut |hash| self.blobs.fetch(hash))
            .map(Command::Evict)
    }

    /// Applies the housekeeping and the evictions that the leader would propose now.
    pub fn settle(&mut self) {
        loop {
            // The first call may only find that a pass is over.
            if let Some(command) = self.next_eviction().or_else(|| self.next_eviction()) {
                self.apply(command);
            } else if self.state.needs_housekeeping(self.stamp()) {
                self.apply(Command::Housekeeping);
            } else {
                return;
            }
        }
    }

    pub fn query(&mut self, query: &Query) -> Result<Response, Error> {
        let view_context = ViewContext {
            now: self.stamp(),
            usable_nodes: &NodeSet::default(),
            health_reports: &Default::default(),
            peer_views: &Default::default(),
            forecast: None,
            restricted_uid: None,
        };
        let fetch = &mut |hash| self.blobs.fetch(hash);
        let result = (self.state).query(query, view_context, &Default::default(), fetch);
        BlobReadError::if_ready(result).unwrap()
    }

    /// All pages of a listing, from the cursor `from` on.
    pub fn list(&mut self, filter: &JobFilter, from: u64) -> Vec<JobInfo> {
        let (mut jobs, mut next) = (Vec::new(), Some(from));
        while let Some(from) = next {
            let filter = Box::new(filter.clone());
            let Ok(Response::Jobs(page)) = self.query(&Query::Jobs { filter, from }) else {
                panic!("a listing fails");
            };
            jobs.extend(page.items);
            next = page.next;
        }
        jobs
    }
}
