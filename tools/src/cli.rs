//! The top-level command line. Each command's own options are defined next to its code.

use std::ffi::OsString;
use std::path::PathBuf;

use banyan_jobspec::batch::{AllocArgs, BatchArgs};
use banyan_jobspec::values::error_message;
pub use banyan_jobspec::values::{parse_bool, parse_choice, parse_hostlist, parse_timeout};
use banyan_jobspec::{CommandLine, RunArgs, SubmitArgs};
use banyan_sched::JobPath;
use clap::error::ErrorKind;
use clap::{Args, Parser, Subcommand};

use crate::failure::{Failure, Outcome};
use crate::{
    accounts, admin, agent, config, cron, doctor, events, instance, job, kvs, nodes, queue,
    reservations, run, start, subinstance, top, topology, usage,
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
    /// Inside an allocation, send the command to the enclosing instance
    #[arg(long, global = true, conflicts_with = "socket", display_order = 100)]
    pub parent: bool,
    /// Send the command to the instance inside this job of `batch` or `alloc`; its jobs are ID.0, ID.1 and so on
    #[arg(long = "in", global = true, value_name = "ID", display_order = 100)]
    pub inside: Option<JobPath>,
    /// Send the command to this child instance, which has joined with --allow-calls
    #[arg(
        short = 'M',
        long,
        global = true,
        value_name = "NAME",
        conflicts_with = "inside",
        display_order = 100
    )]
    pub child: Option<String>,
    #[command(subcommand)]
    pub command: Command,
}

// With `defer`, only the chosen command builds its options. Building all takes longer than most commands do.
#[derive(Subcommand)]
#[command(defer = true)]
#[allow(clippy::large_enum_variant, reason = "a process has only one")]
pub enum Command {
    /// Start an instance on this machine or under a launcher, run a command in it, and stop it
    Start(start::StartArgs),
    /// Run a job, or a step of a job, in the foreground
    Run(CommandLine<RunArgs>),
    #[command(flatten)]
    Client(ClientCommand),
    #[command(flatten)]
    Job(JobCommand),
    /// Run one of Slurm's commands, such as sbatch or squeue; `link DIR` writes links for them all
    #[command(disable_help_flag = true)]
    Slurm {
        /// The command's name, and its arguments
        #[arg(
            required = true,
            trailing_var_arg = true,
            allow_hyphen_values = true,
            value_name = "COMMAND"
        )]
        words: Vec<OsString>,
    },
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
    /// Start and supervise an agent's tasks; agents run this themselves
    #[command(hide = true)]
    Keeper { state_dir: PathBuf },
    /// Serve PMIx to one job on one node; keepers run this themselves
    #[command(hide = true, name = banyan_pmix::HOST_COMMAND)]
    PmixHost,
    /// Spawn jobs and publish names for one job's ranks on one node; keepers run this themselves
    #[command(hide = true, name = banyan_pmi::helper::HELPER_COMMAND)]
    MpiHelper { family: String },
    /// Run one node of a subinstance; keepers run this themselves
    #[command(hide = true, name = banyan_protocol::subinstance::SUBINSTANCE_COMMAND)]
    Subinstance(start::SubinstanceArgs),
    /// Connect standard input and output to a subinstance's agent; keepers run this themselves
    #[command(hide = true, name = banyan_protocol::subinstance::RELAY_COMMAND)]
    Relay { directory: PathBuf, job: OsString },
    /// Run a task between its prolog and epilog; keepers run this themselves
    #[command(hide = true, name = banyan_node::TASK_WRAPPER_COMMAND)]
    TaskWrapper { arguments: Vec<OsString> },
}

/// The commands that send requests to one instance.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum ClientCommand {
    /// Queue a job, an array or a stream of jobs, and print the ids
    Submit(CommandLine<SubmitArgs>),
    /// Queue a script, which runs in an instance of its own, and print its id
    Batch(CommandLine<BatchArgs>),
    /// Run a command in the foreground, in an instance of its own
    Alloc(CommandLine<AllocArgs>),
    /// List the partitions and licences, or stop, start or drain the queue
    Queue(queue::QueueArgs),
    /// List, make, change or delete reservations of nodes, cores and licences
    Reservation(reservations::ReservationArgs),
    /// List and change the accounts, with their members and limits
    Account(accounts::AccountArgs),
    /// List and change the qualities of service
    Qos(accounts::QosArgs),
    /// Show where accounts and users stand in fair share
    Share(accounts::ShareArgs),
    /// Show your storage use and quotas; the administrator sees every user's
    Quota(JsonArgs),
    /// Report what jobs have used in a period, or how the nodes' time was spent
    Usage(usage::UsageArgs),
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
    /// Report problems with this node and the instance; exit with 1 if there are any
    Doctor(doctor::DoctorArgs),
    /// Show, check or apply the instance's settings
    Config(config::command::ConfigArgs),
    /// Show the tree as it is connected now
    Tree(topology::TreeArgs),
    /// List services and their owners
    Services(JsonArgs),
    /// Manage services
    #[command(subcommand)]
    Service(topology::ServiceCommand),
    /// Time round trips to a node through the tree
    Ping(topology::PingArgs),
    /// Start no more jobs on some nodes
    Drain(admin::DrainArgs),
    /// Let drained nodes take jobs again
    Undrain(admin::HostsArgs),
    /// Reboot nodes, mark them down, remove them, or release them from an allocation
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

/// The commands that take job ids, each of which says which instance to address.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum JobCommand {
    /// List jobs, or follow their changes
    Jobs(job::JobsArgs),
    /// Describe a job in full, with its events
    Show(job::ShowArgs),
    /// Print a job's stored output and output files, or delete its stored output
    Logs(job::LogsArgs),
    /// Follow the output of a running job or step, and exit with its status
    Attach(job::AttachArgs),
    /// Wait until jobs end
    Wait(job::WaitArgs),
    /// End jobs with SIGTERM, and with SIGKILL after a grace period
    Cancel(job::CancelArgs),
    /// Stop running jobs, and queue them again under the same ids
    Requeue(job::RequeueArgs),
    /// Stop the processes of running jobs, and their clocks; other jobs may use their cores
    Suspend(job::JobIdsArgs),
    /// Let suspended jobs run on, once their cores are free
    Resume(job::JobIdsArgs),
    /// Send a signal to all processes of running jobs
    Signal(job::SignalArgs),
    /// Keep pending jobs from starting
    Hold(job::JobIdsArgs),
    /// Let held jobs start
    Release(job::JobIdsArgs),
    /// Change jobs
    Update(job::UpdateArgs),
    /// Ask for more nodes for a running job of `batch` or `alloc`
    Grow(subinstance::GrowArgs),
    /// Print how many seconds a job has left
    Timeleft(job::TimeleftArgs),
}

// The options of a listing whose only option is `--json`. Clap would take a doc comment for help text.
#[derive(Args)]
pub struct JsonArgs {
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
}

impl JobCommand {
    /// The ids on the command line.
    pub fn ids_mut(&mut self) -> &mut [job::JobName] {
        match self {
            Self::Jobs(job::JobsArgs { jobs, .. })
            | Self::Logs(job::LogsArgs { jobs, .. })
            | Self::Wait(job::WaitArgs { jobs, .. })
            | Self::Cancel(job::CancelArgs { jobs, .. })
            | Self::Requeue(job::RequeueArgs { jobs, .. })
            | Self::Signal(job::SignalArgs { jobs, .. })
            | Self::Suspend(job::JobIdsArgs { jobs })
            | Self::Resume(job::JobIdsArgs { jobs })
            | Self::Hold(job::JobIdsArgs { jobs })
            | Self::Release(job::JobIdsArgs { jobs }) => jobs,
            Self::Update(args) => &mut args.ids.jobs,
            Self::Show(job::ShowArgs { job, .. }) | Self::Attach(job::AttachArgs { job, .. }) => {
                std::slice::from_mut(job)
            }
            Self::Grow(args) => args.job.as_mut_slice(),
            Self::Timeleft(args) => args.job.as_mut_slice(),
        }
    }
}

impl ClientCommand {
    /// Whether the command goes to the enclosing instance when it is run inside a subinstance. Only `batch`
    /// without `--here` does, so that a script can queue a successor job that outlives the subinstance.
    pub fn targets_enclosing_instance(&self) -> bool {
        matches!(self, Self::Batch(command_line) if !command_line.layer().has("here"))
    }

    /// Whether the command goes to the outermost instance, which has the accounts, unless `--in` names another.
    pub fn targets_outermost_instance(&self) -> bool {
        matches!(
            self,
            Self::Account(_) | Self::Qos(_) | Self::Share(_) | Self::Usage(_)
        )
    }
}

impl Cli {
    /// Reads this process's arguments. Exits after printing help or the version.
    pub fn from_arguments() -> Outcome<Self> {
        Self::try_parse().map_err(|error| match error.kind() {
            ErrorKind::DisplayHelp
            | ErrorKind::DisplayVersion
            | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => error.exit(),
            _ => Failure::usage(usage_message(&error)),
        })
    }
}

/// Clap's error message on one line, followed by its spelling suggestion or a pointer to `--help`.
fn usage_message(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text.lines().map(str::trim);
    let mut tips = lines.filter_map(|line| line.strip_prefix("tip: "));
    let tip = tips.find(|tip| tip.contains("similar"));
    format!("{}; {}", error_message(error), tip.unwrap_or("see --help"))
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
    fn a_commands_own_help_has_the_description_from_the_list_of_commands() {
        let (listed, mut built) = (Cli::command(), Cli::command());
        built.build();
        for (listed, built) in listed.get_subcommands().zip(built.get_subcommands()) {
            assert_eq!(listed.get_about(), built.get_about());
            assert_eq!(listed.get_long_about(), built.get_long_about());
        }
    }

    #[test]
    fn a_usage_error_is_one_line_with_the_suggestion() {
        let error = Cli::try_parse_from(["banyan", "run", "--node", "2", "true"])
            .err()
            .unwrap();
        let message = usage_message(&error);
        assert!(
            message.starts_with("unexpected argument '--node' found; "),
            "{message}"
        );
        assert!(
            message.ends_with("'--nodes'") && !message.contains('\n'),
            "{message}"
        );
    }
}
