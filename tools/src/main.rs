//! The `banyan` command. It parses arguments and presents results; the agents do the work.

mod admin;
mod agent;
mod calls;
mod cli;
mod config;
mod console;
mod cron;
mod doctor;
mod events;
mod failure;
mod instance;
mod job;
mod kvs;
mod manual;
mod metrics;
mod nodes;
mod queue;
mod quota;
mod run;
mod runtime;
mod seeds;
mod start;
mod subinstance;
mod sys;
mod table;
mod top;
mod topology;

use std::ffi::OsStr;
use std::process::ExitCode;

use banyan_api::Client;
use banyan_api::client::SOCKET_VARIABLE;

use crate::cli::{Cli, ClientCommand, Command};
use crate::failure::{Context, Outcome};
use crate::runtime::block_on;
use crate::subinstance::{EnclosingJob, mpirun};

fn main() -> ExitCode {
    banyan_node::abort_on_panic();
    let outcome = match mpirun::shell_arguments() {
        Some(arguments) => block_on(mpirun::remote_shell(Client::from_env(), arguments)),
        None => Cli::from_arguments().and_then(execute),
    };
    console::clear_progress();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report().into(),
    }
}

fn execute(cli: Cli) -> Outcome {
    match cli.command {
        Command::Start(args) => start::start(args),
        Command::Subinstance(args) => start::run_subinstance(args),
        Command::Relay { directory, .. } => subinstance::relay(directory),
        Command::Keygen { file } => Ok(banyan_node::write_key(&file)?),
        Command::Agent(args) => agent::agent(args, cli.socket),
        Command::Keeper { state_dir } => agent::keeper(&state_dir),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { directory } => manual::man(&directory),
        Command::PmixHost => banyan_pmix::run_host().cannot("serve PMIx"),
        Command::TaskWrapper { arguments } => banyan_node::run_task_wrapper(&arguments),
        Command::Client(command) => {
            let socket = match cli.parent {
                true => Some(EnclosingJob::required_by("--parent")?.parent_socket),
                false if cli.socket.is_some() || cli.inside.is_some() => cli.socket,
                false => EnclosingJob::current()
                    .filter(|_| command.targets_enclosing_instance())
                    .map(|job| job.parent_socket),
            };
            mpirun::unset_variables();
            if socket.is_some() || cli.inside.is_some() {
                subinstance::clear_environment();
            }
            let socket = socket.or_else(|| std::env::var_os(SOCKET_VARIABLE));
            let sockets = socket.unwrap_or_default();
            match cli.inside {
                None => block_on(run_client_command(client(&sockets), command)),
                Some(path) => block_on(subinstance::run_inside(&sockets, path, async |socket| {
                    run_client_command(client(socket).patient(), command).await
                })),
            }
        }
    }
}

/// A client of the agents at `sockets` that shows notices and progress on standard error.
fn client(sockets: &OsStr) -> Client {
    Client::new(sockets)
        .on_notice(console::warn)
        .on_waiting(console::show_progress)
}

async fn run_client_command(client: Client, command: ClientCommand) -> Outcome {
    match command {
        ClientCommand::Run(args) => run::run(client, args).await,
        ClientCommand::Batch(args) => subinstance::batch(client, args).await,
        ClientCommand::Alloc(args) => subinstance::alloc(client, args).await,
        ClientCommand::Submit(args) => job::submit(client, args).await,
        ClientCommand::Jobs(args) => job::jobs(client, args).await,
        ClientCommand::Show(args) => job::show(client, args).await,
        ClientCommand::Quota(args) => quota::quota(client, args).await,
        ClientCommand::Logs(args) => job::logs(client, args).await,
        ClientCommand::Wait(args) => job::wait(client, args).await,
        ClientCommand::Cancel(args) => job::cancel(client, args).await,
        ClientCommand::Signal(args) => job::signal(client, args).await,
        ClientCommand::Update(args) => job::update(client, args).await,
        ClientCommand::Hold(ids) => job::hold(client, ids, true).await,
        ClientCommand::Release(ids) => job::hold(client, ids, false).await,
        ClientCommand::Timeleft(args) => job::timeleft(client, args).await,
        ClientCommand::Queue(args) => queue::queue(client, args).await,
        ClientCommand::Exec(args) => run::exec(client, args).await,
        ClientCommand::Nodes(args) => nodes::nodes(client, args).await,
        ClientCommand::Top(args) => top::top(client, args).await,
        ClientCommand::Events(args) => events::events(client, args).await,
        ClientCommand::Doctor(args) => doctor::doctor(client, args).await,
        ClientCommand::Config(args) => config::command::config(client, args).await,
        ClientCommand::Cron(args) => cron::cron(client, args).await,
        ClientCommand::Tree(args) => topology::tree(client, args).await,
        ClientCommand::Services(args) => topology::services(client, args).await,
        ClientCommand::Service(command) => topology::service(client, command).await,
        ClientCommand::Ping(args) => topology::ping(client, args).await,
        ClientCommand::Drain(args) => admin::drain(client, args).await,
        ClientCommand::Undrain(args) => admin::undrain(client, args).await,
        ClientCommand::Node(command) => admin::node(client, command).await,
        ClientCommand::Shutdown(args) => admin::shutdown(client, args).await,
        ClientCommand::Recover(args) => admin::recover(client, args).await,
        ClientCommand::Instance(command) => instance::instance(client, command).await,
        ClientCommand::Kvs(command) => kvs::kvs(client, command).await,
    }
}
