//! The commands of PMI-1.1.

use super::{CommandOutcome, Event, Server, Wait, malformed, required};
use crate::wire::{Command, MAX_KEY_BYTES, MAX_VALUE_BYTES, Malformed, Version};

const MAX_NAME_BYTES: usize = 256;

pub(super) fn done(name: &str) -> Command {
    Command::named(name).with("rc", "0")
}

/// An error reply. `message` must have no spaces, as clients cannot parse those.
pub(super) fn failed(name: &str, message: &str) -> Command {
    Command::named(name).with("rc", "-1").with("msg", message)
}

impl Server {
    pub(super) fn handle_v1_command(
        &mut self,
        rank: u32,
        command: &Command,
    ) -> Result<CommandOutcome, Malformed> {
        Ok(CommandOutcome::Reply(match required(command, "cmd")? {
            b"init" => self.init(rank, command),
            b"get_maxes" => done("maxes")
                .with("kvsname_max", MAX_NAME_BYTES.to_string())
                .with("keylen_max", MAX_KEY_BYTES.to_string())
                .with("vallen_max", MAX_VALUE_BYTES.to_string()),
            b"get_appnum" => done("appnum").with("appnum", self.job.program_of(rank).to_string()),
            b"get_my_kvsname" => done("my_kvsname").with("kvsname", &self.job.name),
            b"get_universe_size" => {
                done("universe_size").with("size", self.job.universe_size.to_string())
            }
            b"put" => {
                match self.put(rank, required(command, "key")?, required(command, "value")?) {
                    true => done("put_result"),
                    false => failed("put_result", "key_or_value_too_long"),
                }
            }
            b"get" => match self.get(required(command, "key")?) {
                Some(value) => done("get_result").with("value", value),
                None => failed("get_result", "key_not_found"),
            },
            b"barrier_in" => return Ok(CommandOutcome::Wait(Wait::Fence)),
            b"abort" => return Ok(self.abort(rank, command)),
            b"finalize" => {
                self.events.push_back((rank, Event::Finalized));
                done("finalize_ack")
            }
            b"publish_name" | b"unpublish_name" | b"lookup_name" => {
                return self.call_about_name(rank, command, "service");
            }
            b"spawn" => return self.spawn(rank, command),
            _ => return Err(malformed(command)),
        }))
    }

    fn init(&mut self, rank: u32, command: &Command) -> Command {
        let wanted = command.number("pmi_version");
        let (version, major, minor) = match wanted {
            Some(2) => (Version::Two, "2", "0"),
            _ => (Version::One, "1", "1"),
        };
        self.connection(rank).version = version;
        let is_served = matches!(wanted, Some(1 | 2));
        if is_served {
            self.events.push_back((rank, Event::Initialized));
        }
        // Slurm's library reads the fields in this order.
        Command::named("response_to_init")
            .with("rc", if is_served { "0" } else { "-1" })
            .with("pmi_version", major)
            .with("pmi_subversion", minor)
    }
}
