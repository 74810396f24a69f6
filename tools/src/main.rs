//! The `banyan` command. It parses and presents; agents do the work.

mod admin;
mod agent;
mod cli;
mod config;
mod console;
mod counted;
mod cron;
mod doctor;
mod events;
mod failure;
mod instance;
mod job;
mod kvs;
mod manual;
mod metrics;
mod nest;
mod nodes;
mod queue;
mod quota;
mod run;
mod seeds;
mod start;
mod sys;
mod table;
mod top;
mod topology;

use std::ffi::OsStr;
use std::process::ExitCode;

use banyan_api::Client;
use banyan_api::client::SOCKET_VARIABLE;

use crate::cli::{Cli, ClientCommand, Command};
use crate::failure::Outcome;
use crate::nest::{Allocation, JobPath, Tunnels};

fn main() -> ExitCode {
    banyan_node::driver::abort_on_panic();
    let outcome = match nest::mpirun::shell_arguments() {
        Some(arguments) => block_on(nest::mpirun::remote_shell(Client::from_env(), arguments)),
        None => Cli::from_arguments().and_then(execute),
    };
    console::clear_progress();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report().into(),
    }
}

fn execute(cli: Cli) -> Outcome {
    let Cli {
        socket,
        parent,
        inside,
        command,
    } = cli;
    match command {
        Command::Start(args) => start::start(args),
        Command::Nest(args) => start::nest(args),
        Command::Relay { directory, .. } => nest::relay(directory),
        Command::Keygen { file } => agent::keygen(&file),
        Command::Agent(args) => agent::agent(args, socket),
        Command::Keeper { state_dir } => agent::keeper(&state_dir),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { directory } => manual::man(&directory),
        Command::PmixHost => agent::pmix_host(),
        Command::Escort { arguments } => banyan_node::driver::run_escort(&arguments),
        Command::Client(command) => {
            let socket = match parent {
                true => Some(Allocation::needed_by("--parent")?.parent_socket),
                false if socket.is_some() || inside.is_some() => socket,
                false => Allocation::own()
                    .filter(|_| command.goes_to_parent())
                    .map(|it| it.parent_socket),
            };
            nest::mpirun::forget();
            if socket.is_some() || inside.is_some() {
                nest::leave();
            }
            let socket = socket.or_else(|| std::env::var_os(SOCKET_VARIABLE));
            block_on(reach(&socket.unwrap_or_default(), inside, command))
        }
    }
}

fn block_on(work: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(work)
}

async fn reach(sockets: &OsStr, inside: Option<JobPath>, command: ClientCommand) -> Outcome {
    let client = |sockets: &OsStr| {
        Client::new(sockets)
            .on_notice(console::warn)
            .on_waiting(console::show_progress)
    };
    let Some(path) = inside else {
        return ask(client(sockets), command).await;
    };
    let mut tunnels = Tunnels::open(sockets, path).await?;
    tokio::select! {
        outcome = ask(client(tunnels.socket().as_os_str()).patient(), command) => outcome,
        failure = tunnels.broken() => Err(failure),
    }
}

async fn ask(client: Client, command: ClientCommand) -> Outcome {
    match command {
        ClientCommand::Run(args) => run::run(client, args).await,
        ClientCommand::Batch(args) => nest::batch(client, args).await,
        ClientCommand::Alloc(args) => nest::alloc(client, args).await,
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
