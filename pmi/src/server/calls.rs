//! The PMI commands that concern other jobs, and so become calls for the helper: names, and spawn.

use std::time::Duration;

use bstr::BString;

use super::{
    CommandOutcome, Event, MAX_BACKLOG_BYTES, Server, TaskConnection, Wait, malformed, required,
    v1, v2,
};
use crate::helper::{Answer, Call, SpawnedProgram};
use crate::wire::{Command, Malformed, Version};

/// What a spawn counts for each program and each word, beside the text.
const OVERHEAD_BYTES: usize = 128;

/// The values of the fields `PREFIXn`, from `n` = `first` on.
fn numbered<'a>(
    command: &'a Command,
    prefix: &'a str,
    first: usize,
) -> impl Iterator<Item = BString> {
    let mut fields = command.fields();
    // A client sends them in order, so one pass finds them all.
    (first..).map_while(move |number| {
        let wanted = format!("{prefix}{number}");
        fields
            .find(|(name, _)| *name == wanted)
            .map(|(_, value)| value.clone())
    })
}

impl Server {
    /// Publishes, removes or looks up the name that is in `field`.
    pub(super) fn call_about_name(
        &mut self,
        rank: u32,
        command: &Command,
        field: &str,
    ) -> Result<CommandOutcome, Malformed> {
        let name = required(command, field)?.into();
        let call = match required(command, "cmd")? {
            b"lookup_name" | b"name-lookup" => Call::Lookup(name, Duration::ZERO),
            b"unpublish_name" | b"name-unpublish" => Call::Unpublish(name),
            _ => Call::Publish {
                name,
                value: required(command, "port")?.to_vec().into(),
                is_read_once: false,
            },
        };
        self.events.push_back((rank, Event::Call(call)));
        Ok(CommandOutcome::Wait(Wait::Call))
    }

    /// A spawn of several programs is one command for each, and only the last is answered.
    pub(super) fn spawn(
        &mut self,
        rank: u32,
        command: &Command,
    ) -> Result<CommandOutcome, Malformed> {
        let infos = Vec::from_iter(numbered(command, "info_key_", 0).zip(numbered(
            command,
            "info_val_",
            0,
        )));
        let info = |wanted: &str| {
            infos
                .iter()
                .find(|(key, _)| key == wanted)
                .map(|(_, value)| value.clone())
        };
        let tasks = command
            .number("nprocs")
            .and_then(|count| count.try_into().ok());
        let program = std::iter::once(required(command, "execname")?.into());
        let TaskConnection {
            spawned,
            values_for_spawned,
            ..
        } = self.connection(rank);
        if spawned.is_empty() {
            *values_for_spawned = numbered(command, "preput_key_", 0)
                .zip(numbered(command, "preput_val_", 0))
                .collect();
        }
        spawned.push(SpawnedProgram {
            command: program.chain(numbered(command, "arg", 1)).collect(),
            tasks: tasks.ok_or_else(|| malformed(command))?,
            directory: info("wdir"),
            hosts: info("host").or_else(|| info("hosts")),
            variables: Vec::new(),
        });
        let texts = (spawned.iter())
            .flat_map(|own| own.command.iter().chain(&own.directory).chain(&own.hosts));
        if texts.map(|text| text.len() + OVERHEAD_BYTES).sum::<usize>() > MAX_BACKLOG_BYTES {
            spawned.clear();
            return Err(Malformed::SpawnTooLong);
        } else if command.number("spawnssofar") < command.number("totspawns") {
            return Ok(CommandOutcome::Nothing);
        }
        let call = Call::Spawn {
            programs: std::mem::take(spawned),
            values: std::mem::take(values_for_spawned),
        };
        self.events.push_back((rank, Event::Call(call)));
        Ok(CommandOutcome::Wait(Wait::Call))
    }

    /// Handles the answer to the rank's [`Event::Call`].
    pub fn handle_answer(&mut self, rank: u32, answer: Answer) {
        let connection = self.connection(rank);
        let Some((_, command)) = connection.wait.take() else {
            return;
        };
        let (version, name) = (connection.version, command.get("cmd").unwrap_or_default());
        let v1_name = match name {
            b"publish_name" => "publish_result",
            b"unpublish_name" => "unpublish_result",
            b"lookup_name" => "lookup_result",
            _ => "spawn_result",
        };
        let reply = match (version, answer) {
            (Version::One, Answer::Done(port)) if name == b"lookup_name" => {
                v1::done(v1_name).with("port", port)
            }
            (Version::One, Answer::Done(_)) => v1::done(v1_name),
            (Version::One, Answer::NotFound) => v1::failed(v1_name, "name_not_found"),
            (Version::One, Answer::Failed) => v1::failed(v1_name, "refused"),
            // Clients differ in the field from which they read the port.
            (Version::Two, Answer::Done(port)) if name == b"name-lookup" => {
                v2::found(&command, Some(&port)).with("port", port)
            }
            (Version::Two, Answer::Done(_)) => v2::done(&command),
            (Version::Two, Answer::NotFound) => v2::failed(&command, "there is no such name"),
            (Version::Two, Answer::Failed) => v2::failed(&command, "refused"),
        };
        self.reply(rank, version, &reply);
        self.handle_bytes(rank, &[]);
    }
}
