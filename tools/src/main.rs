//! The `banyan` command. It parses arguments and presents results; the agents do the work.

mod accounts;
mod admin;
mod agent;
mod calls;
mod cli;
mod config;
mod console;
mod cron;
mod csv;
mod doctor;
mod events;
mod failure;
mod instance;
mod instances;
mod job;
mod kvs;
mod manual;
mod metrics;
mod mpi_helper;
mod nodes;
mod queue;
mod quota;
mod reservations;
mod run;
mod runtime;
mod seeds;
mod slurm;
mod start;
mod subinstance;
mod sys;
mod table;
mod top;
mod topology;
mod usage;

use std::ffi::OsString;
use std::process::ExitCode;

use banyan_api::Client;
use banyan_sched::JobPath;

use crate::cli::{Cli, ClientCommand, Command, JobCommand};
use crate::failure::{Context, Failure, Outcome};
use crate::instances::Instances;
use crate::runtime::block_on;
use crate::subinstance::{EnclosingJob, mpirun};

fn main() -> ExitCode {
    banyan_node::abort_on_panic();
    let outcome = match slurm::invocation() {
        Some(words) => slurm::run(words),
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
        Command::Relay { directory, job } if job == start::DETAILS_REQUEST => {
            start::print_primary_details(directory)
        }
        Command::Relay { directory, .. } => subinstance::relay(directory),
        Command::Keygen { file } => Ok(banyan_node::write_key(&file)?),
        Command::Agent(args) => agent::agent(args, cli.socket),
        Command::Keeper { state_dir } => agent::keeper(&state_dir),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { directory } => manual::man(&directory),
        Command::PmixHost => banyan_pmix::run_host().cannot("serve PMIx"),
        Command::MpiHelper { family } => mpi_helper::run(family),
        Command::TaskWrapper { arguments } => banyan_node::run_task_wrapper(&arguments),
        Command::Slurm { words } => slurm::run(words),
        Command::Run(command_line) => {
            let job = command_line
                .layer()
                .text("jobid")
                .and_then(|id| id.parse().ok());
            let instances = choose_instances(cli.socket, cli.parent, job.or(cli.inside), false)?;
            if cli.child.is_some() {
                return Err(Failure::usage(
                    "`run` does not take -M; use `submit`, or run this command in the child itself",
                ));
            }
            block_on(run::run(&instances, command_line))
        }
        Command::Client(command) => {
            let prefers_parent = command.targets_enclosing_instance();
            let is_outermost = command.targets_outermost_instance() && cli.inside.is_none();
            let instances = choose_instances(cli.socket, cli.parent, cli.inside, prefers_parent)?;
            let instances = choose_child(instances, cli.child);
            let job = match is_outermost {
                true => JobPath::ROOT,
                false => instances.default_job().clone(),
            };
            block_on(instances.in_instance(&job, async |client| {
                run_client_command(client, command).await
            }))
        }
        Command::Job(command) => {
            let instances = choose_instances(cli.socket, cli.parent, cli.inside, false)?;
            block_on(run_job_command(
                &choose_child(instances, cli.child),
                command,
            ))
        }
    }
}

/// Applies `--socket`, `--parent` and `--in`. Without any of them, `prefers_parent` has the effect of
/// `--parent` if this process runs inside a job.
fn choose_instances(
    socket: Option<OsString>,
    parent: bool,
    inside: Option<JobPath>,
    prefers_parent: bool,
) -> Outcome<Instances> {
    let is_elsewhere = socket.is_some() || inside.is_some();
    let around = match parent {
        true => Some(EnclosingJob::required_by("--parent")?),
        false => EnclosingJob::current().filter(|_| prefers_parent && !is_elsewhere),
    };
    let is_elsewhere = is_elsewhere || around.is_some();
    let instances = around.map_or_else(|| Instances::new(socket), Instances::around);
    mpirun::unset_variables();
    if is_elsewhere {
        subinstance::clear_environment();
    }
    Ok(match inside {
        Some(job) => instances.confined_to(job),
        None => instances,
    })
}

/// Applies `-M`. The variables of this process's job mean nothing in the child.
fn choose_child(instances: Instances, child: Option<String>) -> Instances {
    if child.is_some() {
        subinstance::clear_environment();
        sys::unset_variables(|name| name == banyan_protocol::subinstance::LOCAL_JOB_ID);
    }
    instances.or_child(child)
}

async fn run_job_command(instances: &Instances, mut command: JobCommand) -> Outcome {
    instances.resolve(command.ids_mut()).await;
    match command {
        JobCommand::Jobs(args) => job::jobs(instances, args).await,
        JobCommand::Show(args) => job::show(instances, args).await,
        JobCommand::Logs(args) => job::logs(instances, args).await,
        JobCommand::Wait(args) => job::wait(instances, args).await,
        JobCommand::Cancel(args) => job::cancel(instances, args).await,
        JobCommand::Attach(args) => job::attach(instances, args).await,
        JobCommand::Requeue(args) => job::requeue(instances, args).await,
        JobCommand::Suspend(ids) => job::suspend(instances, ids, true).await,
        JobCommand::Resume(ids) => job::suspend(instances, ids, false).await,
        JobCommand::Signal(args) => job::signal(instances, args).await,
        JobCommand::Update(args) => job::update(instances, args).await,
        JobCommand::Grow(args) => subinstance::grow(instances, args).await,
        JobCommand::Hold(ids) => job::hold(instances, ids, true).await,
        JobCommand::Release(ids) => job::hold(instances, ids, false).await,
        JobCommand::Timeleft(args) => job::timeleft(instances, args).await,
    }
}

async fn run_client_command(client: Client, command: ClientCommand) -> Outcome {
    match command {
        ClientCommand::Batch(args) => subinstance::batch(client, args).await,
        ClientCommand::Alloc(args) => subinstance::alloc(client, args).await,
        ClientCommand::Submit(args) => job::submit(client, args).await,
        ClientCommand::Quota(args) => quota::quota(client, args).await,
        ClientCommand::Account(args) => accounts::account(client, args).await,
        ClientCommand::Qos(args) => accounts::qos(client, args).await,
        ClientCommand::Share(args) => accounts::share(client, args).await,
        ClientCommand::Usage(args) => usage::usage(client, args).await,
        ClientCommand::Queue(args) => queue::queue(client, args).await,
        ClientCommand::Reservation(args) => reservations::reservation(client, args).await,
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
