//! The PMI-1 and PMI-2 server for one attempt's tasks on one node.

mod v1;
mod v2;

use std::collections::{BTreeMap, BTreeSet};

use bstr::BString;
use bytes::Bytes;

use crate::Job;
use crate::fence::MAX_BYTES;
use crate::mapping::process_mapping;
use crate::table::Table;
use crate::wire::{Command, MAX_KEY_BYTES, MAX_VALUE_BYTES, Malformed, Version};

/// How much a task may send while it waits for an answer.
const MAX_BACKLOG_BYTES: usize = 1 << 20;
const MAPPING_KEY: &[u8] = b"PMI_process_mapping";

/// What a task has done that concerns more than its own session.
#[derive(Debug, PartialEq)]
pub enum Event {
    Initialized,
    Finalized,
    Aborted {
        code: i32,
        message: BString,
    },
    /// What it did wrong, as a clause that follows its rank.
    Misbehaved(String),
}

/// What a command comes to.
enum Step {
    Reply(Command),
    Wait(Wait),
    Nothing,
}

#[derive(PartialEq)]
enum Wait {
    Fence,
    Ring,
    Attribute(BString),
}

struct Session {
    version: Version,
    input: Vec<u8>,
    output: Vec<u8>,
    /// With the command that waits.
    wait: Option<(Wait, Command)>,
}

pub struct Server {
    job: Job,
    local_tasks: usize,
    sessions: BTreeMap<u32, Session>,
    /// Those with output.
    speaking: BTreeSet<u32>,
    in_fence: usize,
    table: Table,
    node_attributes: BTreeMap<BString, BString>,
    events: Vec<(u32, Event)>,
}

impl Server {
    pub fn new(job: Job, local_tasks: usize) -> Self {
        let (sessions, speaking, in_fence, table, node_attributes, events) = Default::default();
        Self {
            job,
            local_tasks,
            sessions,
            speaking,
            in_fence,
            table,
            node_attributes,
            events,
        }
    }

    pub fn handle_bytes(&mut self, rank: u32, bytes: &[u8]) {
        let session = self.sessions.entry(rank).or_insert(Session {
            version: Version::One,
            input: Vec::new(),
            output: Vec::new(),
            wait: None,
        });
        session.input.extend_from_slice(bytes);
        if session.wait.is_some() && session.input.len() > MAX_BACKLOG_BYTES {
            let clause = "kept sending PMI commands without waiting for their answers";
            return self.events.push((rank, Event::Misbehaved(clause.into())));
        }
        let attributes = self.node_attributes.len();
        self.serve(rank);
        if self.node_attributes.len() > attributes {
            self.wake(|server, wait| match wait {
                Wait::Attribute(key) => server.node_attributes.contains_key(key),
                Wait::Fence | Wait::Ring => false,
            });
        }
    }

    /// Whether any task waits in a fence.
    pub fn is_fencing(&self) -> bool {
        self.in_fence > 0
    }

    /// How many wait for another task, in a fence or otherwise.
    pub fn waiting(&self) -> usize {
        self.sessions
            .values()
            .filter(|it| it.wait.is_some())
            .count()
    }

    /// What this node brings to the fence, once all of its tasks wait in it.
    pub fn poll_fence(&mut self) -> Option<Vec<Bytes>> {
        (self.in_fence == self.local_tasks).then(|| {
            self.in_fence = 0;
            self.table.take_pieces()
        })
    }

    pub fn handle_fenced(&mut self, chunks: Vec<Bytes>) {
        self.table.extend(chunks);
        self.wake(|_, wait| matches!(wait, Wait::Fence | Wait::Ring));
    }

    pub fn take_events(&mut self) -> Vec<(u32, Event)> {
        std::mem::take(&mut self.events)
    }

    /// Bytes for the task of some rank.
    pub fn poll_output(&mut self) -> Option<(u32, Bytes)> {
        let rank = self.speaking.pop_first()?;
        Some((rank, std::mem::take(&mut self.session(rank).output).into()))
    }

    fn session(&mut self, rank: u32) -> &mut Session {
        let session = self.sessions.get_mut(&rank);
        session.expect("a session begins with its first bytes")
    }

    /// Carries out commands until one waits.
    fn serve(&mut self, rank: u32) {
        let mut input = std::mem::take(&mut self.session(rank).input);
        let mut rest = &input[..];
        while self.session(rank).wait.is_none() {
            let version = self.session(rank).version;
            let step = version.parse(&mut rest).and_then(|command| {
                let step = |command: Command| match version {
                    Version::One => Ok((self.obey_v1(rank, &command)?, command)),
                    Version::Two => Ok((self.obey_v2(rank, &command)?, command)),
                };
                command.map(step).transpose()
            });
            match step {
                Ok(None) => break,
                Ok(Some((Step::Nothing, _))) => {}
                Ok(Some((Step::Reply(reply), _))) => self.reply(rank, version, &reply),
                Ok(Some((Step::Wait(wait), command))) => {
                    self.in_fence += usize::from(matches!(wait, Wait::Fence | Wait::Ring));
                    self.session(rank).wait = Some((wait, command));
                }
                Err(error) => {
                    let event = Event::Misbehaved(format!("sent {error}"));
                    return self.events.push((rank, event));
                }
            }
        }
        input.drain(..input.len() - rest.len());
        self.session(rank).input = input;
    }

    /// Answers the commands whose wait `is_over`, and goes on with those behind them.
    fn wake(&mut self, is_over: impl Fn(&Self, &Wait) -> bool) {
        let is_woken = |it: &Session| it.wait.as_ref().is_some_and(|it| is_over(self, &it.0));
        let woken = self
            .sessions
            .iter()
            .filter(|(_, session)| is_woken(session));
        for rank in Vec::from_iter(woken.map(|(&rank, _)| rank)) {
            let Some((wait, command)) = self.session(rank).wait.take() else {
                continue;
            };
            let version = self.session(rank).version;
            let reply = match version {
                Version::One => v1::fenced(),
                Version::Two => self.answer_wait(rank, &wait, &command),
            };
            self.reply(rank, version, &reply);
            self.handle_bytes(rank, &[]);
        }
    }

    fn reply(&mut self, rank: u32, version: Version, reply: &Command) {
        version.encode(reply, &mut self.session(rank).output);
        self.speaking.insert(rank);
    }

    /// Says whether the key and value are within their limits.
    fn put(&mut self, rank: u32, key: &[u8], value: &[u8]) -> bool {
        let fits = fits(key, value);
        if self.table.bytes() > MAX_BYTES {
            let clause = format!("put more than {} GiB of PMI values", MAX_BYTES >> 30);
            self.events.push((rank, Event::Misbehaved(clause)));
        } else if fits {
            self.table.put(key, value);
        }
        fits
    }

    fn get(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        match key {
            MAPPING_KEY => process_mapping(&self.job.map).map(String::into_bytes),
            _ => self.table.get(key).map(<[u8]>::to_vec),
        }
    }

    fn abort(&mut self, rank: u32, command: &Command) -> Step {
        let mut texts = ["msg", "message", "error_msg"].into_iter();
        let message = texts.find_map(|it| command.get(it)).unwrap_or_default();
        let event = Event::Aborted {
            code: command.number("exitcode").unwrap_or(1),
            message: message.into(),
        };
        self.events.push((rank, event));
        Step::Nothing
    }
}

fn fits(key: &[u8], value: &[u8]) -> bool {
    key.len() <= MAX_KEY_BYTES && value.len() <= MAX_VALUE_BYTES
}

/// A field without which the command makes no sense.
fn required<'a>(command: &'a Command, field: &str) -> Result<&'a [u8], Malformed> {
    command.get(field).ok_or_else(|| malformed(command))
}

fn malformed(command: &Command) -> Malformed {
    let mut text = Vec::new();
    Version::One.encode(command, &mut text);
    Malformed::quoting(text.trim_ascii_end())
}
