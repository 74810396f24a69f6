//! The panels that `top` shows, and how they share the screen's lines.

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::JobFilter;
use banyan_api::operations::ClusterEventInfo;
use banyan_api::view::{JobInfo, NodeInfo, NodeState, QueueInfo};
use banyan_sched::JobState;

use crate::{events, job, nodes, queue, reservations, topology};

/// The most events, running jobs or pending jobs that are kept. More would fit on no screen.
const MAX_ROWS: usize = 200;

/// Which panels are shown below the totals.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum View {
    /// The panels of all other views, except the summary of the nodes.
    #[default]
    All,
    /// The nodes and their summary.
    Nodes,
    /// The partitions and the jobs.
    Jobs,
    /// The overlay tree.
    Tree,
    /// The latest events.
    Events,
}

/// Gathers the panels, and remembers the events that it has seen.
#[derive(Default)]
pub struct Panels {
    events: Vec<ClusterEventInfo>,
}

impl Panels {
    /// Fetches the text of each panel of `view`. The first panel always has the totals and the services.
    pub async fn gather(&mut self, client: &mut Client, view: View) -> Result<Vec<String>, Error> {
        let (nodes, queue) = (client.nodes().await?, client.queue().await?);
        let services = client.services().await?;
        let owners = services
            .iter()
            .map(|service| format!("{} on {}", service.name, service.owner));
        let owners = Vec::from_iter(owners).join(", ");
        let mut panels = vec![format!("{}\nServices: {owners}\n", totals(&nodes))];
        let shows = |panel| view == panel || view == View::All;
        if shows(View::Nodes) {
            let reserved = reservations::by_node(client).await?;
            panels.push(nodes::table(&nodes, &reserved).text());
            if view == View::Nodes {
                panels.push(nodes::summary(&nodes, &reserved).text());
            }
        }
        if shows(View::Jobs) {
            panels.push(queue::partitions(&queue).text());
            panels.push(job::table(&first_jobs(client, &queue).await?, false).text());
        }
        if shows(View::Tree) {
            let outline = topology::outline(&client.tree().await?);
            panels.push(format!("TREE\n{outline}"));
        }
        if shows(View::Events) {
            let after = self.events.last().map_or(0, |event| event.cursor);
            self.events.extend(events::since(client, after).await?);
            self.events
                .drain(..self.events.len().saturating_sub(MAX_ROWS));
            panels.push(events::table(self.events.iter().rev()).text());
        }
        Ok(panels)
    }
}

fn totals(nodes: &[NodeInfo]) -> String {
    let [up, suspect, down] = [NodeState::Up, NodeState::Suspect, NodeState::Down]
        .map(|state| nodes.iter().filter(|node| node.state == state).count());
    let drained = nodes.iter().filter(|node| node.drained).count();
    let cores =
        |count: fn(&NodeInfo) -> u32| nodes.iter().map(|node| u64::from(count(node))).sum::<u64>();
    let busy = cores(|node| node.cores.saturating_sub(node.free_cores));
    let total = cores(|node| node.cores);
    format!(
        "Nodes: {up} up, {suspect} suspect, {down} down, {drained} drained   Cores: {busy} of {total} busy"
    )
}

/// Fetches one page of running jobs and one of pending jobs, however long the queue is.
async fn first_jobs(client: &mut Client, queue: &QueueInfo) -> Result<Vec<JobInfo>, Error> {
    let mut jobs = Vec::new();
    let mut running = vec![JobState::Starting, JobState::Running];
    // A leader of release 0.1 cannot read a filter with this state.
    if queue
        .partitions
        .iter()
        .any(|partition| partition.suspended > 0)
    {
        running.push(JobState::Suspended);
    }
    for states in [running, vec![JobState::Pending]] {
        let filter = JobFilter {
            states,
            ..JobFilter::default()
        };
        let mut page = client.jobs_page(&filter, 0).await?;
        page.items.sort_by_key(|job| job.id);
        jobs.extend(page.items.into_iter().take(MAX_ROWS));
    }
    Ok(jobs)
}

/// Lays the panels out in at most `rows` lines. Short panels are shown in full, and the long ones share the
/// remaining lines equally.
pub fn fit(panels: &[String], rows: usize) -> Vec<String> {
    let lengths = Vec::from_iter(panels.iter().map(|panel| panel.lines().count()));
    // A blank line follows each panel but the last.
    let fits = |&max_height: &usize| {
        let heights = lengths.iter().map(|&length| length.min(max_height) + 1);
        heights.sum::<usize>() <= rows + 1
    };
    let max_height = (2..=rows).rfind(fits).unwrap_or(2);
    let mut lines = Vec::new();
    for (panel, length) in panels.iter().zip(lengths) {
        let is_cut = length > max_height;
        let shown = if is_cut { max_height - 1 } else { length };
        lines.extend(panel.lines().take(shown).map(str::to_owned));
        lines.extend(is_cut.then(|| "...".to_owned()));
        lines.push(String::new());
    }
    lines.pop();
    lines.truncate(rows);
    lines
}

#[cfg(test)]
mod tests {
    #[test]
    fn long_panels_give_way_to_short_ones() {
        let panels = ["a\nb\n".to_owned(), "c\n".repeat(50), "d\n".repeat(50)];
        assert_eq!(
            super::fit(&panels, 10),
            ["a", "b", "", "c", "c", "...", "", "d", "d", "..."]
        );
        assert_eq!(super::fit(&panels, 1), ["a"]);
    }
}
