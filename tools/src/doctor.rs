//! `doctor`: lists the problems of this node and of the instance, even if no agent answers.

use std::path::{Path, PathBuf};
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::ErrorKind;
use banyan_api::operations::Finding;
use banyan_sched::hostlist;
use clap::Args;
use tokio::time::timeout;

use crate::config::{self, Config};
use crate::failure::{Failure, Outcome};
use crate::table::{Cell, Table};
use crate::{accounts, agent, console};

/// How long this node's agent, and then the leader, may take to answer.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct DoctorArgs {
    /// If no agent answers, check this file and its key [default: /etc/banyan/banyan.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

/// Runs `banyan doctor`. The leader is asked for the other nodes' findings only if there is a quorum.
pub async fn doctor(client: Client, args: DoctorArgs) -> Outcome {
    let mut client = client.on_notice(|_| {});
    let findings = match timeout(RESPONSE_TIMEOUT, client.diagnose()).await {
        Ok(Ok(local)) if local.iter().any(|finding| finding.check == "quorum") => local,
        Ok(Ok(local)) => {
            let mut findings = add_instance_findings(&mut client, local).await;
            // A finding without nodes says that the leader has not answered.
            if !findings.iter().any(|finding| finding.nodes.is_empty()) {
                findings.extend(account_findings(&mut client).await);
            }
            findings
        }
        Ok(Err(error)) => diagnose_without_agent(error.to_string(), args.config),
        Err(_) => diagnose_without_agent(no_answer(), args.config),
    };
    if args.json {
        console::print_json(&findings)?;
    } else if findings.is_empty() {
        console::print("Nothing is wrong.\n")?;
    } else {
        let mut table = Table::with_header("CHECK NODES PROBLEM");
        for finding in &findings {
            table.push([
                Cell::new(&finding.check),
                Cell::hosts(&finding.nodes),
                Cell::new(&finding.problem),
            ]);
        }
        table.print()?;
    }
    findings.is_empty().then_some(()).ok_or(Failure::silent(1))
}

fn no_answer() -> String {
    format!("no answer has come in {} s", RESPONSE_TIMEOUT.as_secs())
}

/// Adds the leader's findings about all nodes, and drops the local findings that are among them.
async fn add_instance_findings(client: &mut Client, mut local: Vec<Finding>) -> Vec<Finding> {
    let unexamined = |problem: String| {
        let problem = format!("the leader could not examine the nodes: {problem}");
        Finding::new("quorum", "", problem)
    };
    match timeout(RESPONSE_TIMEOUT, client.diagnose_all()).await {
        Ok(Ok(all)) => {
            let repeats = |other: &Finding, own: &Finding| {
                other.problem == own.problem
                    && hostlist::expand(&other.nodes).is_ok_and(|names| names.contains(&own.nodes))
            };
            local.retain(|own| !all.iter().any(|other| repeats(other, own)));
            local.extend(all);
        }
        Ok(Err(error)) if error.kind() == Some(ErrorKind::Denied) => console::warn(
            "only this node is examined; an operator can examine all nodes with `banyan doctor`",
        ),
        Ok(Err(error)) => local.push(unexamined(error.to_string())),
        Err(_) => local.push(unexamined(no_answer())),
    }
    local
}

async fn account_findings(client: &mut Client) -> Vec<Finding> {
    let problem = match timeout(RESPONSE_TIMEOUT, accounts::findings(client)).await {
        Ok(Ok(findings)) => return findings,
        Ok(Err(failure)) => failure.message.unwrap_or_default(),
        Err(_) => no_answer(),
    };
    let problem = format!("the accounts could not be examined: {problem}");
    vec![Finding::new("accounts", "", problem)]
}

/// Checks the configuration and the key, either of which could keep an agent from starting.
fn diagnose_without_agent(problem: String, file: Option<PathBuf>) -> Vec<Finding> {
    let mut findings = vec![Finding::new("agent", "", problem)];
    let file = file.or_else(config::default_file);
    match file.map(|path| Config::load(&path)) {
        Some(Err(failure)) => {
            let problem = failure.message.unwrap_or_default();
            findings.push(Finding::new("config", "", problem));
        }
        Some(Ok(Config { key, .. })) => {
            let checked =
                banyan_node::check_key(key.as_deref().unwrap_or(Path::new(agent::DEFAULT_KEY)));
            findings.extend(checked.err().map(|error| Finding::new("key", "", error)));
        }
        None => {}
    }
    findings
}
