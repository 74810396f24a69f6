//! `jobs --follow`: prints a line for each change of a job's state.

use std::collections::BTreeSet;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::JobFilter;
use banyan_api::view::JobChange;
use banyan_jobspec::json::ChangeJson;
use banyan_sched::JobId;

use super::list::{describe_exit, selector};
use crate::console;
use crate::failure::Outcome;

/// The jobs that were named on the command line. The command exits once they have all ended.
struct FollowedJobs {
    all: BTreeSet<JobId>,
    /// The jobs whose end has not been seen yet.
    active: BTreeSet<JobId>,
    /// The cursor (position in the list of state changes) just after the jobs were looked up. The command
    /// must read this far, to print the ends of jobs that had already ended by then.
    cursor: u64,
}

/// Prints the changes after the cursor `since`, or from now on if there is none.
pub async fn follow(
    mut client: Client,
    filter: &JobFilter,
    since: Option<u64>,
    as_json: bool,
) -> Outcome {
    let mut cursor = match since {
        Some(cursor) => cursor,
        None => client.job_changes(None).await?.cursor,
    };
    let mut followed = FollowedJobs::find(&mut client, filter).await?;
    let users = Vec::from_iter(filter.users.iter().map(|user| user_name(user)));
    while !followed.as_ref().is_some_and(|jobs| jobs.are_done(cursor)) {
        let page = client.job_changes(Some(cursor)).await?;
        cursor = page.cursor;
        let mut text = String::new();
        for change in page.changes {
            if let Some(jobs) = &mut followed
                && change.state.has_ended()
            {
                jobs.active.remove(&change.id);
            }
            let is_named = |jobs: &FollowedJobs| jobs.all.contains(&change.id);
            if followed.as_ref().is_none_or(is_named)
                && matches_filter(&users, &change.user)
                && matches_filter(&filter.names, &change.name)
                && matches_filter(&filter.states, &change.state)
            {
                text += &match as_json {
                    true => serde_json::to_string(&ChangeJson::from(change))?,
                    false => format_change(&change),
                };
                text.push('\n');
            }
        }
        console::print(text)?;
    }
    Ok(())
}

impl FollowedJobs {
    /// Returns `None` if `filter` names no jobs.
    async fn find(client: &mut Client, filter: &JobFilter) -> Result<Option<Self>, Error> {
        if filter.named.is_empty() {
            return Ok(None);
        }
        let jobs = client.jobs(&JobFilter::named(&*filter.named)).await?;
        let active = jobs.iter().filter(|job| !job.state.has_ended());
        Ok(Some(Self {
            all: jobs.iter().map(|job| job.id).collect(),
            active: active.map(|job| job.id).collect(),
            cursor: client.job_changes(None).await?.cursor,
        }))
    }

    /// Whether a reader at `cursor` has seen the end of every job.
    fn are_done(&self, cursor: u64) -> bool {
        self.active.is_empty() && cursor >= self.cursor
    }
}

/// Converts a uid to a user's name, as a [`JobChange`] has only the name. Other text is returned as is.
fn user_name(user: &str) -> String {
    let name = user.parse().ok().and_then(console::user_name);
    name.unwrap_or(user.to_owned())
}

/// Whether `value` is among `wanted`. An empty list matches everything.
pub fn matches_filter<T: PartialEq>(wanted: &[T], value: &T) -> bool {
    wanted.is_empty() || wanted.contains(value)
}

fn format_change(change: &JobChange) -> String {
    let exit = change.exit.filter(|exit| exit.status() != 0);
    let how = (exit.map(describe_exit)).or(change.cause.map(console::json_name));
    format!(
        "{}  {}  job {} ({}) {}{}",
        change.cursor,
        console::local_time(change.time),
        selector(change.id, change.array),
        console::escape(&change.name),
        console::json_name(change.state),
        how.map(|how| format!(": {how}")).unwrap_or_default()
    )
}
