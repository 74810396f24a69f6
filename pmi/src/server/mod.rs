//! The PMI-1 and PMI-2 server for one attempt's tasks on one node.

mod calls;
mod v1;
mod v2;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use banyan_sched::Environment;
use bstr::BString;
use bytes::Bytes;

use crate::MpiJob;
use crate::fence::MAX_BYTES;
use crate::helper::{Call, SpawnedProgram};
use crate::mapping::process_mapping;
use crate::table::KeyValueTable;
use crate::wire::{Command, MAX_KEY_BYTES, MAX_VALUE_BYTES, Malformed, Version};

/// How much a task may send while it waits for an answer.
const MAX_BACKLOG_BYTES: usize = 1 << 20;
const MAPPING_KEY: &[u8] = b"PMI_process_mapping";

/// Something that a task has done which matters beyond its own connection.
#[derive(Debug, PartialEq)]
pub enum Event {
    Initialized,
    Finalized,
    Aborted {
        code: i32,
        message: BString,
    },
    /// The task waits for [`Server::handle_answer`].
    Call(Call),
    /// The task has asked for this, and has been refused.
    NotOffered(&'static str),
    /// The task broke the protocol or a limit. The text completes a message that begins with "rank N".
    ProtocolError(String),
}

/// The result of handling one command.
enum CommandOutcome {
    Reply(Command),
    Wait(Wait),
    Nothing,
}

/// What a task's command waits for.
enum Wait {
    Fence,
    /// The fence that implements Slurm's ring exchange (`PMIX_Ring`), in which each rank gets a value from
    /// each of its two neighbours.
    Ring,
    /// A node attribute with this key, which another local task has yet to put.
    Attribute(BString),
    /// The answer to an [`Event::Call`].
    Call,
}

#[derive(Default)]
struct TaskConnection {
    version: Version,
    input: Vec<u8>,
    output: Vec<u8>,
    /// What the task waits for, and the command that is still to be answered.
    wait: Option<(Wait, Command)>,
    /// The programs of a spawn whose last command has yet to come.
    spawned: Vec<SpawnedProgram>,
    /// The keys and values that the first command of that spawn leaves for the new job.
    values_for_spawned: Environment,
}

/// Answers the PMI commands of one node's tasks, without I/O.
///
/// Pass each task's bytes to [`Self::handle_bytes`], and then take the replies and the events. When
/// [`Self::poll_fence`] gives pieces, run a fence with them and pass its result to [`Self::handle_fenced`].
pub struct Server {
    pub job: MpiJob,
    connections: BTreeMap<u32, TaskConnection>,
    /// The ranks whose connection has bytes to send.
    ranks_with_output: BTreeSet<u32>,
    /// How many local tasks wait in a fence that this node has not entered yet.
    in_fence: usize,
    table: KeyValueTable,
    node_attributes: BTreeMap<BString, BString>,
    events: VecDeque<(u32, Event)>,
}

impl Server {
    pub fn new(job: MpiJob) -> Self {
        Self {
            job,
            connections: BTreeMap::new(),
            ranks_with_output: BTreeSet::new(),
            in_fence: 0,
            table: KeyValueTable::default(),
            node_attributes: BTreeMap::new(),
            events: VecDeque::new(),
        }
    }

    pub fn handle_bytes(&mut self, rank: u32, bytes: &[u8]) {
        let connection = self.connections.entry(rank).or_default();
        connection.input.extend_from_slice(bytes);
        if connection.wait.is_some() && connection.input.len() > MAX_BACKLOG_BYTES {
            let message = "kept sending PMI commands without waiting for their answers";
            return self.report_error(rank, message.into());
        }
        let attributes = self.node_attributes.len();
        self.serve(rank);
        if self.node_attributes.len() > attributes {
            self.wake(|server, wait| match wait {
                Wait::Attribute(key) => server.node_attributes.contains_key(key),
                Wait::Fence | Wait::Ring | Wait::Call => false,
            });
        }
    }

    /// Whether some local task waits in a fence that this node has not entered yet.
    pub fn is_fencing(&self) -> bool {
        self.in_fence > 0
    }

    /// How many local tasks wait for other tasks, in a fence or for a node attribute.
    pub fn waiting_count(&self) -> usize {
        let waits = self
            .connections
            .values()
            .filter_map(|connection| connection.wait.as_ref());
        waits
            .filter(|(wait, _)| !matches!(wait, Wait::Call))
            .count()
    }

    /// This node's pieces for the next fence, once all local tasks wait in it.
    pub fn poll_fence(&mut self) -> Option<Vec<Bytes>> {
        (self.in_fence == self.job.tasks.len()).then(|| {
            self.in_fence = 0;
            self.table.take_pieces()
        })
    }

    pub fn handle_fenced(&mut self, chunks: Vec<Bytes>) {
        self.table.extend(chunks);
        self.wake(|_, wait| matches!(wait, Wait::Fence | Wait::Ring));
    }

    pub fn poll_event(&mut self) -> Option<(u32, Event)> {
        self.events.pop_front()
    }

    /// The next bytes to write to a task, with that task's rank.
    pub fn poll_output(&mut self) -> Option<(u32, Bytes)> {
        let rank = self.ranks_with_output.pop_first()?;
        let output = std::mem::take(&mut self.connection(rank).output);
        Some((rank, output.into()))
    }

    fn connection(&mut self, rank: u32) -> &mut TaskConnection {
        let connection = self.connections.get_mut(&rank);
        connection.expect("a session begins with its first bytes")
    }

    /// Handles the task's buffered commands, until one has to wait or no whole command is left.
    fn serve(&mut self, rank: u32) {
        let mut input = std::mem::take(&mut self.connection(rank).input);
        let mut rest = &input[..];
        if let Err(error) = self.handle_commands(rank, &mut rest) {
            return self.report_error(rank, format!("sent {error}"));
        }
        input.drain(..input.len() - rest.len());
        self.connection(rank).input = input;
    }

    fn handle_commands(&mut self, rank: u32, input: &mut &[u8]) -> Result<(), Malformed> {
        while self.connection(rank).wait.is_none()
            && let version = self.connection(rank).version
            && let Some(command) = version.parse(input)?
        {
            let outcome = match version {
                Version::One => self.handle_v1_command(rank, &command)?,
                Version::Two => self.handle_v2_command(rank, &command)?,
            };
            match outcome {
                CommandOutcome::Nothing => {}
                CommandOutcome::Reply(reply) => self.reply(rank, version, &reply),
                CommandOutcome::Wait(wait) => {
                    self.in_fence += usize::from(matches!(wait, Wait::Fence | Wait::Ring));
                    self.connection(rank).wait = Some((wait, command));
                }
            }
        }
        Ok(())
    }

    /// Answers each waiting command whose wait `is_over` accepts, and then handles the later commands of the
    /// same task.
    fn wake(&mut self, is_over: impl Fn(&Self, &Wait) -> bool) {
        let woken = self.connections.iter().filter_map(|(&rank, connection)| {
            let (wait, _) = connection.wait.as_ref()?;
            is_over(self, wait).then_some(rank)
        });
        for rank in Vec::from_iter(woken) {
            let Some((wait, command)) = self.connection(rank).wait.take() else {
                continue;
            };
            let version = self.connection(rank).version;
            let reply = match version {
                Version::One => v1::done("barrier_out"),
                Version::Two => self.answer_wait(rank, &wait, &command),
            };
            self.reply(rank, version, &reply);
            self.handle_bytes(rank, &[]);
        }
    }

    fn reply(&mut self, rank: u32, version: Version, reply: &Command) {
        version.encode(reply, &mut self.connection(rank).output);
        self.ranks_with_output.insert(rank);
    }

    fn report_error(&mut self, rank: u32, message: String) {
        self.events.push_back((rank, Event::ProtocolError(message)));
    }

    /// Stores a key and its value if both are within their length limits, and returns whether they are. If
    /// the table is full, this stores nothing and reports a protocol error.
    fn put(&mut self, rank: u32, key: &[u8], value: &[u8]) -> bool {
        let fits = fits(key, value);
        if self.table.bytes() > MAX_BYTES {
            let message = format!("put more than {} GiB of PMI values", MAX_BYTES >> 30);
            self.report_error(rank, message);
        } else if fits {
            self.table.put(key, value);
        }
        fits
    }

    fn get(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        match key {
            MAPPING_KEY => process_mapping(&self.job.rank_map).map(String::into_bytes),
            _ => {
                let mut of_parent = self.job.parent_values.iter();
                let of_parent = || {
                    of_parent
                        .find(|(name, _)| name == key)
                        .map(|(_, value)| value.to_vec())
                };
                self.table.get(key).map(<[u8]>::to_vec).or_else(of_parent)
            }
        }
    }

    fn abort(&mut self, rank: u32, command: &Command) -> CommandOutcome {
        let fields = ["msg", "message", "error_msg"];
        let message = fields.iter().find_map(|field| command.get(field));
        let event = Event::Aborted {
            code: command.number("exitcode").unwrap_or(1),
            message: message.unwrap_or_default().into(),
        };
        self.events.push_back((rank, event));
        CommandOutcome::Nothing
    }
}

fn fits(key: &[u8], value: &[u8]) -> bool {
    key.len() <= MAX_KEY_BYTES && value.len() <= MAX_VALUE_BYTES
}

/// The value of `field`, or an error that quotes the command if it has no such field.
fn required<'a>(command: &'a Command, field: &str) -> Result<&'a [u8], Malformed> {
    command.get(field).ok_or_else(|| malformed(command))
}

fn malformed(command: &Command) -> Malformed {
    let mut text = Vec::new();
    Version::One.encode(command, &mut text);
    Malformed::quoting(text.trim_ascii_end())
}
