//! The edits of one command, which are described, confirmed and then applied together.

use std::collections::BTreeSet;

use banyan_api::Client;
use banyan_sched::{AccountEdit, AssociationInfo, MemberName};

use crate::accounts::user_of;
use crate::console;
use crate::failure::{Context, Failure, Outcome};
use crate::slurm::CLUSTER_NAME;
use crate::slurm::queries::cluster::{Cluster, is_denial};
use crate::slurm::queries::syntax::Options;

/// What one command is about to change.
#[derive(Default)]
pub struct Plan {
    /// The edits, in order.
    pub edits: Vec<AccountEdit>,
    /// The number of the line that each of the first edits comes from, if they come from a dump.
    pub lines: Vec<usize>,
    /// The first line of a dump that changes an `AdminLevel`. A denial does not say which edit it is for.
    pub admin_level_line: Option<usize>,
    /// What the user is told even with `--quiet`.
    pub notices: BTreeSet<&'static str>,
    /// If there are no edits, the command prints this and fails. Tools look for Slurm's words.
    if_empty: Option<&'static str>,
    summary: String,
}

impl Plan {
    /// A plan that prints `text` and fails if it gets no edits.
    pub fn failing_with(text: &'static str) -> Self {
        Self {
            if_empty: Some(text),
            ..Self::default()
        }
    }

    /// Adds a list to the description of the changes, unless the list is empty.
    pub fn describe(&mut self, title: &str, items: impl IntoIterator<Item = impl AsRef<str>>) {
        let lines = items
            .into_iter()
            .map(|item| format!("  {}\n", console::escape(item.as_ref())));
        let lines = String::from_iter(lines);
        if !lines.is_empty() {
            self.summary += &format!(" {title}\n{lines}");
        }
    }

    /// Applies the edits. Without `--immediate` it asks first.
    pub async fn commit(self, options: &Options, cluster: &Cluster) -> Outcome {
        if options.has("readonly") {
            return Err(Failure::new("Can't run this command in readonly mode."));
        }
        self.notices.iter().for_each(|notice| console::warn(notice));
        if let Some(text) = self.if_empty.filter(|_| self.edits.is_empty()) {
            console::print(format!(" {text}\n"))?;
            return Err(Failure::silent(1));
        }
        let asks = !options.has("immediate") && !self.edits.is_empty();
        if asks && !confirm(&self.summary)? {
            return console::print(" Changes Discarded\n");
        }
        if !self.edits.is_empty() {
            let edit = async |client: &mut Client| client.edit_accounts(self.edits).await;
            let answer = cluster.call_outermost(edit).await.map_err(|mut failure| {
                if let Some(line) = self.admin_level_line.filter(|_| is_denial(&failure))
                    && let Some(message) = &mut failure.message
                {
                    *message += &format!("; line {line} is the first that changes an AdminLevel");
                }
                failure
            });
            answer?.map_err(|refusal| {
                Failure::new(match self.lines.get(refusal.index) {
                    Some(line) => format!("line {line}: {refusal}; nothing was changed"),
                    None => format!("{refusal}; nothing was changed"),
                })
            })?;
        }
        match asks || options.has("quiet") {
            true => Ok(()),
            false => console::print(self.summary),
        }
    }
}

fn confirm(summary: &str) -> Outcome<bool> {
    console::print(format!(
        "{summary}Would you like to commit changes?\n(N/y): "
    ))?;
    let mut answer = String::new();
    match (std::io::stdin().read_line(&mut answer)).cannot("read the answer")? {
        0 => Err(Failure::new(
            "there was no answer, so nothing was changed; give -i to commit without asking",
        )),
        _ => Ok(answer.trim_start().starts_with(['y', 'Y'])),
    }
}

/// The name by which edits know a member.
pub fn member_name(member: &AssociationInfo) -> MemberName {
    MemberName {
        user: user_of(member).unwrap_or_default().into(),
        account: member.account.clone(),
        partition: member.partition.clone(),
    }
}

/// Describes a member as Slurm does.
pub fn describe_member(name: &MemberName) -> String {
    let partition = name.partition.as_ref().map(|name| format!(" P = {name}"));
    format!(
        "C = {CLUSTER_NAME:10} A = {:20} U = {:9}{}",
        name.account,
        name.user,
        partition.unwrap_or_default()
    )
}
