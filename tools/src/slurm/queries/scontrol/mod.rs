//! `scontrol`: shows and changes jobs, nodes, partitions and reservations.

mod control_jobs;
mod control_nodes;
mod control_reservations;
mod partition_accounting;
mod show;
mod show_config;
mod show_jobs;
mod show_topology;
mod update_jobs;

use std::ffi::OsString;
use std::ops::ControlFlow;

use super::cluster::Cluster;
use super::syntax::Support::{Accepted, Does, Refused};
use super::syntax::{NO_JSON, Syntax, complain, keyword, read_commands, unsupported};
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::slurm::CLUSTER_NAME;

#[rustfmt::skip]
const SYNTAX: Syntax = Syntax {
    name: "scontrol",
    operands: "[COMMAND]

Without a command, commands are read from standard input.

  show job|step|node|partition|licenses|reservations|topology [NAME]
  show burstbuffer|config|hostnames|hostlist|hostlistsorted
  hold|uhold|release|requeue|requeuehold|suspend|resume|wait_job JOBS
  update JobId=JOBS|NodeName=NODES|PartitionName=NAME|ReservationName=NAME KEY=VALUE...
  create PartitionName=NAME|Reservation[Name=NAME] KEY=VALUE...
  delete NodeName=NODES|PartitionName=NAME|ReservationName=NAME
  reboot|cancel_reboot|getaddrs NODES
  write batch_script JOB [FILE|-]
  completing|ping|shutdown|version",
    options: &[
        ("all", 'a', "", Accepted),
        ("clusters|cluster=NAME", 'M', "SLURM_CLUSTERS", Does("The cluster: banyan, or a child")),
        ("details", 'd', "", Does("Show more, such as what a job has on each node")),
        ("federation", ' ', "", Accepted),
        ("future", 'F', "", Accepted),
        ("help", 'h', "", Does("Print this help")),
        ("hide", ' ', "", Accepted),
        ("json[=PARSER]", ' ', "", NO_JSON),
        ("local", ' ', "", Accepted),
        ("oneliner", 'o', "", Does("Print each record on one line")),
        ("quiet", 'Q', "", Does("Do not say that there is nothing to show")),
        ("sibling", ' ', "", Accepted),
        ("uid=USER", 'u', "", Refused("run the command as that user")),
        ("yaml[=PARSER]", ' ', "", NO_JSON),
    ],
};

/// Each command, with the fewest letters that it may be shortened to.
#[rustfmt::skip]
const COMMANDS: &[(&str, usize)] = &[
    ("all", 2), ("cancel_reboot", 3), ("cluster", 2), ("completing", 2), ("create", 2), ("delete", 3),
    ("details", 1), ("errnumstr", 2), ("exit", 1), ("fsdampeningfactor", 3), ("getaddrs", 8), ("getent", 6),
    ("help", 2), ("hide", 2), ("hold", 4), ("listjobs", 5), ("listpids", 1), ("liststeps", 5), ("notify", 1),
    ("oneliner", 1), ("pidinfo", 3), ("ping", 3), ("power", 2), ("quiet", 4), ("quit", 4), ("reboot", 3),
    ("reconfigure", 3), ("release", 3), ("requeue", 3), ("requeuehold", 8), ("resume", 3), ("schedloglevel", 3),
    ("setdebug", 2), ("setdebugflags", 9), ("show", 3), ("shutdown", 8), ("suspend", 2), ("takeover", 8),
    ("token", 5), ("top", 3), ("uhold", 5), ("update", 1), ("verbose", 4), ("version", 4), ("wait_job", 2),
    ("write", 5),
];

/// The cluster, and how its records are shown.
struct Session {
    cluster: Cluster,
    is_one_line: bool,
    has_details: bool,
    is_quiet: bool,
}

/// One `KEY=VALUE` of a command.
struct Assignment<'a> {
    key: &'a str,
    value: &'a str,
}

/// Runs `scontrol`.
pub fn scontrol(words: Vec<OsString>) -> Outcome {
    SYNTAX.run(words, async |options, cluster| {
        let mut session = Session {
            cluster,
            is_one_line: options.has("oneliner"),
            has_details: options.has("details"),
            is_quiet: options.has("quiet"),
        };
        match options.operands.is_empty() {
            true => session.read_commands().await,
            false => session.execute(&options.operands).await,
        }
    })
}

impl Session {
    /// Runs each line of standard input as a command. The status is that of the last failure.
    async fn read_commands(&mut self) -> Outcome {
        let execute = async |words: &[String]| match keyword(&words[0], COMMANDS) {
            Some("exit" | "quit") => Ok(ControlFlow::Break(())),
            _ => self.execute(words).await.map(ControlFlow::Continue),
        };
        read_commands(SYNTAX.name, execute).await
    }

    async fn execute(&mut self, words: &[String]) -> Outcome {
        let words = Vec::from_iter(words.iter().map(String::as_str));
        let (word, arguments) = words.split_first().unwrap_or((&"", &[]));
        let command =
            keyword(word, COMMANDS).ok_or_else(|| complain(&format!("invalid keyword: {word}")))?;
        let cluster = &self.cluster;
        match (command, arguments) {
            ("all" | "hide" | "verbose" | "exit" | "quit", []) | ("cluster", [CLUSTER_NAME]) => {
                Ok(())
            }
            ("details" | "oneliner" | "quiet", []) => {
                self.has_details |= command == "details";
                self.is_one_line |= command == "oneliner";
                self.is_quiet |= command == "quiet";
                Ok(())
            }
            ("help", []) => console::print(SYNTAX.help()),
            ("version", []) => crate::slurm::print_version(),
            ("ping", []) => show_config::ping(cluster).await,
            ("completing", []) => show_jobs::completing(cluster).await,
            ("getaddrs", [nodes]) => show::addresses(cluster, nodes).await,
            ("show", [entity, names @ ..]) => self.show(entity, names).await,
            ("hold" | "uhold" | "release", [_, ..]) => {
                control_jobs::hold(cluster, command, arguments).await
            }
            ("requeue" | "requeuehold", [_, ..]) => {
                control_jobs::requeue(cluster, arguments, command != "requeue").await
            }
            ("suspend" | "resume", [_, ..]) => {
                control_jobs::suspend(cluster, arguments, command == "suspend").await
            }
            ("wait_job", [id]) => control_jobs::wait_until_ready(cluster, id).await,
            ("write", [what, rest @ ..]) => {
                match (keyword(what, &[("batch_script", 5), ("config", 6)]), rest) {
                    (Some("batch_script"), [id]) => {
                        control_jobs::write_script(cluster, id, None).await
                    }
                    (Some("batch_script"), [id, file]) => {
                        control_jobs::write_script(cluster, id, Some(file)).await
                    }
                    (Some("config"), _) => Err(Failure::new(
                        "write config is not supported: use `banyan config show`",
                    )),
                    _ => Err(complain("usage: write batch_script JOB [FILE|-]")),
                }
            }
            ("update" | "create" | "delete", [_, ..]) => self.change(command, arguments).await,
            ("reboot", [_, ..]) => control_nodes::reboot(cluster, arguments).await,
            ("cancel_reboot", [nodes]) => control_nodes::cancel_reboot(cluster, nodes).await,
            ("shutdown", []) => control_nodes::shutdown(cluster).await,
            ("reconfigure", _) => Err(Failure::new(
                "reconfigure is not supported: use `banyan config apply FILE`",
            )),
            (
                "errnumstr" | "fsdampeningfactor" | "getent" | "listjobs" | "listpids"
                | "liststeps" | "notify" | "pidinfo" | "power" | "schedloglevel" | "setdebug"
                | "setdebugflags" | "takeover" | "token" | "top",
                _,
            ) => Err(unsupported(command)),
            (_, []) => Err(complain(&format!("too few arguments for keyword:{word}"))),
            _ => Err(complain(&format!("too many arguments for keyword:{word}"))),
        }
    }

    /// Runs `update`, `create` or `delete`. One of the `words` says what is changed, and may be anywhere.
    async fn change(&self, command: &str, mut words: &[&str]) -> Outcome {
        const ENTITIES: &[(&str, usize)] = &[
            ("JobId", 3),
            ("StepId", 4),
            ("ReservationName", 3),
            ("NodeName", 3),
            ("PartitionName", 3),
        ];
        let mut assignments = Vec::new();
        let is_reservation = |key: &str| keyword(key, &[("ReservationName", 3)]).is_some();
        // In `create reservation ReservationName=NAME`, the first word says nothing more.
        if let [first, rest @ ..] = words
            && is_reservation(first)
            && rest.iter().any(|word| {
                word.split_once('=')
                    .is_some_and(|(key, _)| is_reservation(key))
            })
        {
            words = rest;
        }
        // The first key and its value may be two words, as in `update job 7`.
        if let [key, value, rest @ ..] = words
            && !key.contains('=')
            && !value.contains('=')
        {
            assignments.push(Assignment { key, value });
            words = rest;
        }
        for word in words {
            let (key, value) = word.split_once('=').unwrap_or((word, ""));
            assignments.push(Assignment { key, value });
        }
        // The order decides, because `Reservation` is also a key of a job, and `Partition` one of both.
        let found = ENTITIES.iter().find_map(|entity| {
            let names = |assignment: &Assignment| keyword(assignment.key, &[*entity]).is_some();
            Some((entity.0, assignments.iter().position(names)?))
        });
        let (entity, position) =
            found.ok_or_else(|| complain(&format!("No valid entity in {command} command")))?;
        let (name, cluster) = (assignments.remove(position).value, &self.cluster);
        match (command, entity) {
            ("update", "JobId") => update_jobs::update(cluster, name, &assignments).await,
            ("update", "NodeName") => {
                control_nodes::update_nodes(cluster, name, &assignments).await
            }
            ("update", "PartitionName") => {
                control_nodes::update_partition(cluster, name, &assignments, false).await
            }
            ("create", "PartitionName") => {
                control_nodes::update_partition(cluster, name, &assignments, true).await
            }
            ("delete", "NodeName") if assignments.is_empty() => {
                control_nodes::delete_nodes(cluster, name).await
            }
            ("delete", "PartitionName") if assignments.is_empty() => {
                control_nodes::delete_partition(cluster, name).await
            }
            ("create", "ReservationName") => {
                control_reservations::create(cluster, name, &assignments).await
            }
            ("update", "ReservationName") => {
                control_reservations::update(cluster, name, &assignments).await
            }
            ("delete", "ReservationName") if assignments.is_empty() => {
                control_reservations::delete(cluster, name).await
            }
            _ => Err(unsupported(&format!("{command} {entity}"))),
        }
    }

    /// Prints records, each of which is a list of lines. If there are none, it prints `otherwise`.
    fn print_records(
        &self,
        records: impl IntoIterator<Item = Vec<String>>,
        otherwise: &str,
    ) -> Outcome {
        let (separator, end) = if self.is_one_line {
            (" ", "\n")
        } else {
            ("\n   ", "\n\n")
        };
        let text = String::from_iter(records.into_iter().map(|lines| {
            Vec::from_iter(lines.iter().map(|line| console::escape(line))).join(separator) + end
        }));
        match text.is_empty() && !self.is_quiet {
            true => console::print(format!("{otherwise}\n")),
            false => console::print(text),
        }
    }

    /// The failure for a name that has no record. Slurm says so on standard output.
    fn not_found(&self, kind: &str, name: &str) -> Failure {
        let printed = self.print_records([], &console::escape(&format!("{kind} {name} not found")));
        printed.err().unwrap_or(Failure::silent(1))
    }
}

impl Assignment<'_> {
    /// The failure for a key that cannot be changed.
    fn unsupported(&self) -> Failure {
        complain(&format!(
            "Update of this parameter is not supported: {}={}",
            self.key, self.value
        ));
        complain("Request aborted")
    }

    /// Parses the value.
    fn parse<T, E: std::fmt::Display>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Outcome<T> {
        parse(self.value).map_err(|error| {
            Failure::new(format!(
                "Invalid {} value {}: {error}",
                self.key, self.value
            ))
        })
    }
}
