//! The list of commands. Each one's options stand next to its code.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use banyan_sched::{hostlist, units};
use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

use crate::failure::{Failure, Outcome};
use crate::{
    admin, agent, config, cron, doctor, events, instance, job, kvs, nest, nodes, queue, quota, run,
    start, top, topology,
};

/// A resource manager and parallel launcher in which no node is special
#[derive(Parser)]
#[command(
    name = "banyan",
    version,
    after_help = "Try: banyan start -N 4 -- banyan run -N 4 hostname"
)]
pub struct Cli {
    /// The agent's socket; a client takes several, separated by ':'
    /// [default: for a client $BANYAN_SOCKET, else /run/banyan/agent.sock]
    #[arg(long, global = true, value_name = "PATH", display_order = 100)]
    pub socket: Option<OsString>,
    /// Address the instance around the allocation that this runs in
    #[arg(long, global = true, conflicts_with = "socket", display_order = 100)]
    pub parent: bool,
    /// Address the instance inside this job of `batch` or `alloc`; 812/3 is job 3 inside 812
    #[arg(long = "in", global = true, value_name = "ID", display_order = 100)]
    pub inside: Option<nest::JobPath>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start an instance on this machine or under a launcher, run a command in it, and stop it
    Start(start::StartArgs),
    #[command(flatten)]
    Client(ClientCommand),
    /// Write a new cluster key
    Keygen {
        /// Where to write it; an existing file is never overwritten
        file: PathBuf,
    },
    /// Run one node's agent in the foreground
    Agent(agent::AgentArgs),
    /// Print a shell's completions
    Completions {
        /// Which shell
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command
    Man {
        /// Where to write them, such as /usr/local/share/man/man1
        directory: PathBuf,
    },
    /// Keep an agent's tasks; agents run this themselves
    #[command(hide = true)]
    Keeper { state_dir: PathBuf },
    /// Serve PMIx to one job on one node; keepers run this themselves
    #[command(hide = true, name = banyan_pmi::pmix::HOST_COMMAND)]
    PmixHost,
    /// Run one node of the instance inside a job; keepers run this themselves
    #[command(hide = true, name = banyan_node::nest::NEST_COMMAND)]
    Nest(start::NestArgs),
    /// Join standard input and output to that node; keepers run this themselves
    #[command(hide = true, name = banyan_node::nest::RELAY_COMMAND)]
    Relay { directory: PathBuf, job: OsString },
    /// Run a task between its prolog and epilog; keepers run this themselves
    #[command(hide = true, name = banyan_node::driver::ESCORT_COMMAND)]
    Escort { arguments: Vec<OsString> },
}

/// The commands that ask an agent.
#[derive(Subcommand)]
pub enum ClientCommand {
    /// Run a job in the foreground
    Run(job::Typed<job::JobOptions>),
    /// Queue a job, an array or a stream of jobs, and print the ids
    Submit(job::Typed<job::SubmitArgs>),
    /// Queue a script, which runs in an instance of its own, and print its id
    Batch(job::Typed<nest::BatchArgs>),
    /// Run a command in the foreground, in an instance of its own
    Alloc(job::Typed<nest::AllocArgs>),
    /// List jobs, or follow their changes
    Jobs(job::JobsArgs),
    /// Describe a job in full, with its events
    Show(job::ShowArgs),
    /// Print or delete a job's stored output
    Logs(job::LogsArgs),
    /// Wait until jobs end
    Wait(job::WaitArgs),
    /// End jobs: SIGTERM, and SIGKILL after a grace
    Cancel(job::CancelArgs),
    /// Send a signal to all processes of running jobs
    Signal(job::SignalArgs),
    /// Keep pending jobs from starting
    Hold(job::Ids),
    /// Let held jobs start
    Release(job::Ids),
    /// Change jobs
    Update(job::UpdateArgs),
    /// Print how many seconds a job has left
    Timeleft(job::TimeleftArgs),
    /// List the partitions and licences, or stop, start or drain the queue
    Queue(queue::QueueArgs),
    /// Show what you have stored and may store; for the administrator, every user's
    Quota(quota::QuotaArgs),
    /// Submit jobs on a schedule
    Cron(cron::CronArgs),
    /// Run a command once on each node, outside the queue
    Exec(run::ExecArgs),
    /// List nodes
    Nodes(nodes::NodesArgs),
    /// Watch the nodes, the queue, the tree and the services
    Top(top::TopArgs),
    /// List what has happened to the nodes and services, and why
    Events(events::EventsArgs),
    /// Say what is wrong with this node and the instance; exits 1 if anything is
    Doctor(doctor::DoctorArgs),
    /// Show, check or apply the instance's settings
    Config(config::command::ConfigArgs),
    /// Show the tree as it is connected now
    Tree(topology::TreeArgs),
    /// List services and their owners
    Services(topology::ServicesArgs),
    /// Manage services
    #[command(subcommand)]
    Service(topology::ServiceCommand),
    /// Time round trips to a node through the tree
    Ping(topology::PingArgs),
    /// Start no more jobs on some nodes
    Drain(admin::DrainArgs),
    /// Let drained nodes take jobs again
    Undrain(admin::Hosts),
    /// Reboot nodes, give up on them, forget them, or give them back
    #[command(subcommand)]
    Node(admin::NodeCommand),
    /// Stop the whole instance, keeping queued jobs
    Shutdown(admin::ShutdownArgs),
    /// Rebuild the council from this agent, after most voters are lost for good
    Recover(admin::RecoverArgs),
    /// Join running instances under a parent
    #[command(subcommand)]
    Instance(instance::InstanceCommand),
    /// Read and write the key-value store
    #[command(subcommand)]
    Kvs(kvs::KvsCommand),
}

impl ClientCommand {
    /// Whether, inside an allocation, it is for the instance outside. A script's successor must
    /// outlast that script.
    pub fn goes_to_parent(&self) -> bool {
        matches!(self, Self::Batch(typed) if !typed.layer().has("here"))
    }
}

impl Cli {
    /// Reads this process's arguments. Exits after printing help or the version.
    pub fn from_arguments() -> Outcome<Self> {
        Self::try_parse().map_err(|error| match error.kind() {
            ErrorKind::DisplayHelp
            | ErrorKind::DisplayVersion
            | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => error.exit(),
            _ => Failure::usage(one_sentence(&error)),
        })
    }
}

/// Clap's complaint and any spelling that it suggests, without the usage that follows.
fn one_sentence(error: &clap::Error) -> String {
    let text = error.to_string();
    let tip = text.lines().find_map(|line| {
        line.trim()
            .strip_prefix("tip: ")
            .filter(|tip| tip.contains("similar"))
    });
    format!("{}; {}", complaint(error), tip.unwrap_or("see --help"))
}

/// What clap finds wrong, on one line.
pub fn complaint(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().map(str::trim);
    Vec::from_iter(lines.take_while(|line| !line.is_empty())).join(" ")
}

/// The one of `known` that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> &'a str {
    // No known word is long, and the distance costs the product of the lengths.
    let word = format!("{word:.64}").to_lowercase();
    let distance = |known: &&str| strsim::damerau_levenshtein(&word, known);
    known.into_iter().min_by_key(distance).unwrap_or_default()
}

/// The value that `words` has for `text`, in any case, and with '-' or '_'.
pub fn choice<T: Copy>(text: &str, words: &[(&str, T)]) -> Result<T, String> {
    let plain = text.trim().to_ascii_lowercase().replace('-', "_");
    let found = words.iter().find(|(word, _)| *word == plain);
    found.map(|&(_, value)| value).ok_or_else(|| {
        let words = Vec::from_iter(words.iter().map(|&(word, _)| word));
        format!("{text:?} is not one of {}", words.join(", "))
    })
}

/// Yes or no, where a flag cannot simply be left out.
pub fn truth(text: &str) -> Result<bool, String> {
    let (yes, no) = (["true", "yes", "1"], ["false", "no", "0"]);
    let words = [yes.map(|word| (word, true)), no.map(|word| (word, false))];
    choice(text, words.as_flattened())
}

/// Checks a hostlist argument, which the agent expands again.
pub fn hosts(list: &str) -> Result<String, String> {
    match hostlist::expand(list) {
        Ok(names) if names.is_empty() => Err("the hostlist names no node".to_owned()),
        Ok(_) => Ok(list.to_owned()),
        Err(error) => Err(error.to_string()),
    }
}

/// A duration that is a limit.
pub fn timeout(text: &str) -> Result<Duration, String> {
    match units::parse_duration(text).map_err(|error| error.to_string())? {
        Duration::ZERO => Err("it must be longer than 0".to_owned()),
        limit => Ok(limit),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_definitions_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn a_usage_error_is_one_line_with_the_suggestion() {
        let error = Cli::try_parse_from(["banyan", "run", "--node", "2", "true"])
            .err()
            .unwrap();
        let sentence = one_sentence(&error);
        assert!(
            sentence.starts_with("unexpected argument '--node' found; "),
            "{sentence}"
        );
        assert!(
            sentence.ends_with("'--nodes'") && !sentence.contains('\n'),
            "{sentence}"
        );
    }
}
