//! `instance`: joining running instances under a parent.

mod token;

use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::federation::{
    FederationInfo, JoinOptions, LinkInfo, LinkState, MAX_ADDRESSES, Secret,
};
use banyan_api::message::{Await, Request};
use banyan_sched::count;
use clap::builder::styling::AnsiColor;
use clap::{Args, Subcommand};

use self::token::InvitationToken;
use crate::failure::{Context, Failure, Outcome};
use crate::table::{Cell, Table};
use crate::{calls, cli, console};

/// The most that is read from standard input for a token. Real tokens are far shorter.
const MAX_TOKEN_BYTES: u64 = 4096;

#[derive(Subcommand)]
pub enum InstanceCommand {
    /// Print a token with which one other instance can become a child of this one
    Invite(InviteArgs),
    /// Offer this instance's nodes to the parent that made a token
    Join(JoinArgs),
    /// Take no more jobs from the parent, and leave it once its running jobs have ended
    Leave(LeaveArgs),
    /// Send a child no more jobs, and disconnect it once the running ones have ended
    Drop {
        /// The child
        name: String,
        #[command(flatten)]
        options: LeaveArgs,
    },
    /// List the children
    List {
        /// Print one JSON document
        #[arg(long)]
        json: bool,
        /// Show this instance's link to its parent instead
        #[arg(long)]
        up: bool,
    },
}

#[derive(Args)]
pub struct InviteArgs {
    /// How long the token is valid
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = cli::parse_timeout)]
    expires: Duration,
    /// The addresses at which the child reaches the voters [default: those that they use among themselves]
    #[arg(long, value_name = "IP:PORT,...", value_delimiter = ',')]
    address: Vec<SocketAddr>,
}

#[derive(Args)]
pub struct JoinArgs {
    /// What `instance invite` printed on the parent, or - to read it from standard input
    token: String,
    /// This instance's name in the parent, where its node n2 appears as NAME/n2
    #[arg(long)]
    name: String,
    /// Let the parent run jobs here as root
    #[arg(long)]
    allow_root: bool,
    /// Let the parent's users give commands here with -M, and make their jobs depend on jobs here
    #[arg(long)]
    allow_calls: bool,
    /// Offer only these partitions [default: all]
    #[arg(short, long, value_name = "NAME,...", value_delimiter = ',')]
    partition: Vec<String>,
}

#[derive(Args)]
pub struct LeaveArgs {
    /// Return only when the running jobs have ended
    #[arg(long, conflicts_with = "force")]
    wait: bool,
    /// End the running jobs now; the parent requeues or fails them, as if their nodes were lost
    #[arg(long)]
    force: bool,
}

/// Runs `banyan instance`.
pub async fn instance(mut client: Client, command: InstanceCommand) -> Outcome {
    let (link, wait) = match command {
        InstanceCommand::Invite(args) => return invite(client, args).await,
        InstanceCommand::Join(args) => return join(client, args).await,
        InstanceCommand::List { json, up } => return list(client, json, up).await,
        InstanceCommand::Leave(options) => {
            (client.leave_parent(options.force).await?, options.wait)
        }
        InstanceCommand::Drop { name, options } => {
            (client.drop_child(name, options.force).await?, options.wait)
        }
    };
    if link.running == 0 || wait {
        return calls::wait(&mut client, Await::Link(link.id)).await;
    }
    let running = count(link.running, "running job");
    console::warn(&format!("the link ends after {running}"));
    Ok(())
}

/// Leaves the parent by force, if there is one. `start` calls this before it shuts a launched instance down,
/// so that the parent does not wait for the instance to return.
pub async fn leave_at_once(client: &mut Client) -> Result<(), Error> {
    if client.federation().await?.parent.is_some() {
        let link = client.leave_parent(true).await?;
        client.call(Request::Await(Await::Link(link.id))).await?;
    }
    Ok(())
}

async fn invite(mut client: Client, InviteArgs { expires, address }: InviteArgs) -> Outcome {
    if address.len() > MAX_ADDRESSES {
        return Err(Failure::usage(format!(
            "a token has at most {MAX_ADDRESSES} addresses"
        )));
    }
    let secret = Secret::generate()?;
    let voters = client.invite_child(secret, expires).await?;
    let addresses = if address.is_empty() { voters } else { address };
    console::print(format!("{}\n", InvitationToken { secret, addresses }))
}

async fn join(mut client: Client, mut args: JoinArgs) -> Outcome {
    if args.token == "-" {
        args.token.clear();
        let mut input = std::io::stdin().take(MAX_TOKEN_BYTES);
        let read = input.read_to_string(&mut args.token);
        read.cannot("read the token")?;
    }
    // Parsed here and not by clap, whose error message would repeat the secret token.
    let InvitationToken { secret, addresses } = args.token.parse().map_err(Failure::new)?;
    let join_options = JoinOptions {
        invitation: secret,
        addresses,
        name: args.name,
        secret: Secret::generate()?,
        allows_root: args.allow_root,
        partitions: args.partition,
        allows_calls: args.allow_calls,
    };
    let link = client.join_parent(join_options).await?;
    calls::wait(&mut client, Await::Link(link.id)).await?;
    if nix::unistd::geteuid().is_root() && !args.allow_root {
        console::warn(
            "joined without --allow-root, so jobs of root from the parent will be refused",
        );
    }
    Ok(())
}

async fn list(mut client: Client, json: bool, up: bool) -> Outcome {
    let FederationInfo { parent, children } = client.federation().await?;
    let (links, parent_link) = match up {
        true => (Vec::from_iter(parent), None),
        false => (children, parent),
    };
    if json {
        return console::print_json(&links);
    }
    let mut table = Table::with_header("NAME STATE NODES CORES PENDING RUNNING");
    for link in &links {
        let colour = match (link.state, link.leaving) {
            (LinkState::Up, false) => AnsiColor::Green,
            (LinkState::Up, true) => AnsiColor::Yellow,
            (LinkState::Unreachable, _) => AnsiColor::Red,
        };
        let counts = [link.nodes.into(), link.cores, link.pending, link.running].map(Cell::new);
        let words = [Cell::new(&link.name), Cell::coloured(state(link), colour)];
        table.push(words.into_iter().chain(counts));
    }
    table.print()?;
    let Some(link) = parent_link else {
        return Ok(());
    };
    let (name, state) = (&link.name, state(&link));
    console::print(format!(
        "\nThis instance is {name} to its parent ({state}).\n"
    ))
}

fn state(link: &LinkInfo) -> String {
    console::json_name(link.state) + if link.leaving { ",leaving" } else { "" }
}
