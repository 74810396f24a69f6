//! The commands of PMI-2, with Slurm's ring exchange (`PMIX_Ring`), in which each rank gets a value from each
//! of its two neighbours.

use super::{CommandOutcome, Event, MAPPING_KEY, Server, Wait, fits, malformed, required};
use crate::wire::{Command, MAX_KEY_BYTES, Malformed, Version};

const MAX_NODE_ATTRIBUTES: usize = 65_536;
const TOO_LONG: &str = "the key or value is too long";

/// The start of the reply to `command`. It echoes `thrid`, by which a client with threads matches replies.
fn response(command: &Command, code: &str) -> Command {
    let name = [command.get("cmd").unwrap_or_default(), b"-response"].concat();
    let response = match command.get("thrid") {
        Some(thread) => Command::named(name).with("thrid", thread),
        None => Command::named(name),
    };
    response.with("rc", code)
}

pub(super) fn done(command: &Command) -> Command {
    response(command, "0")
}

pub(super) fn failed(command: &Command, message: &str) -> Command {
    response(command, "-1").with("errmsg", message)
}

pub(super) fn found(command: &Command, value: Option<impl AsRef<[u8]>>) -> Command {
    match value {
        Some(value) => done(command).with("found", "TRUE").with("value", value),
        None => done(command).with("found", "FALSE"),
    }
}

/// The key of the value that `rank` gives to its left or right neighbour in the ring. The ring exchange is an
/// ordinary fence. Its keys are padded beyond `MAX_KEY_BYTES`, so that no task can put the same key.
fn ring_key(side: &str, rank: u32) -> Vec<u8> {
    format!("{side}{rank:MAX_KEY_BYTES$}").into_bytes()
}

impl Server {
    pub(super) fn handle_v2_command(
        &mut self,
        rank: u32,
        command: &Command,
    ) -> Result<CommandOutcome, Malformed> {
        let field = |name| required(command, name);
        Ok(CommandOutcome::Reply(match field("cmd")? {
            b"fullinit" => done(command)
                .with("pmi-version", "2")
                .with("pmi-subversion", "0")
                .with("rank", rank.to_string())
                .with("size", self.job.rank_map.size().to_string())
                .with("appnum", self.job.program_of(rank).to_string())
                .with("debugged", "FALSE")
                .with("pmiverbose", "FALSE"),
            b"job-getid" => done(command).with("jobid", &self.job.name),
            b"info-getjobattr" => match field("key")? {
                b"universeSize" => found(command, Some(self.job.universe_size.to_string())),
                MAPPING_KEY => found(command, self.get(MAPPING_KEY)),
                _ => found(command, None::<&str>),
            },
            b"kvs-put" => match self.put(rank, field("key")?, field("value")?) {
                true => done(command),
                false => failed(command, TOO_LONG),
            },
            b"kvs-get" => found(command, self.get(field("key")?)),
            b"kvs-fence" => return Ok(CommandOutcome::Wait(Wait::Fence)),
            b"info-putnodeattr" => self.put_attribute(command, field("key")?, field("value")?),
            b"info-getnodeattr" => match self.node_attributes.get(field("key")?) {
                None if command
                    .get("wait")
                    .is_some_and(|flag| flag.eq_ignore_ascii_case(b"true")) =>
                {
                    return Ok(CommandOutcome::Wait(Wait::Attribute(field("key")?.into())));
                }
                value => found(command, value),
            },
            b"ring" if fits(&[], field("ring-left")?) && fits(&[], field("ring-right")?) => {
                for side in ["ring-left", "ring-right"] {
                    self.table.put(&ring_key(side, rank), field(side)?);
                }
                return Ok(CommandOutcome::Wait(Wait::Ring));
            }
            b"ring" => failed(command, TOO_LONG),
            b"abort" => return Ok(self.abort(rank, command)),
            b"finalize" => {
                // The task may run another program, and every client sends its `init` in PMI-1.
                self.connection(rank).version = Version::One;
                self.events.push_back((rank, Event::Finalized));
                done(command)
            }
            b"name-publish" | b"name-unpublish" | b"name-lookup" => {
                return self.call_about_name(rank, command, "name");
            }
            b"spawn" | b"job-connect" | b"job-disconnect" => {
                let event = Event::NotOffered("spawning or connecting jobs over PMI-2");
                self.events.push_back((rank, event));
                failed(command, "not supported")
            }
            _ => return Err(malformed(command)),
        }))
    }

    /// The reply to `command`, now that its wait is over.
    pub(super) fn answer_wait(&mut self, rank: u32, wait: &Wait, command: &Command) -> Command {
        match wait {
            Wait::Fence | Wait::Call => done(command),
            Wait::Attribute(key) => found(command, self.node_attributes.get(key)),
            Wait::Ring => {
                let size = self.job.rank_map.size();
                let left = self.get(&ring_key("ring-right", (rank + size - 1) % size));
                let right = self.get(&ring_key("ring-left", (rank + 1) % size));
                match left.zip(right) {
                    Some((left, right)) => done(command)
                        .with("ring-count", rank.to_string())
                        .with("ring-left", left)
                        .with("ring-right", right),
                    None => failed(command, "a neighbour is in a fence and not in the ring"),
                }
            }
        }
    }

    fn put_attribute(&mut self, command: &Command, key: &[u8], value: &[u8]) -> Command {
        if !fits(key, value) {
            return failed(command, TOO_LONG);
        }
        if self.node_attributes.len() == MAX_NODE_ATTRIBUTES
            && !self.node_attributes.contains_key(key)
        {
            return failed(command, "the node has too many attributes");
        }
        self.node_attributes.insert(key.into(), value.into());
        done(command)
    }
}
