//! What `srun` does when single tasks exit: it names those that have failed, and carries out `--wait`.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_pmi::describe_exit;
use banyan_protocol::task_exit::TaskExit;
use banyan_sched::Exit;
use tokio::time::Instant;

use crate::run::TaskReport;
use crate::sys;

/// The tasks of a node that fail in the same way within this time share a line.
const GATHERING_TIME: Duration = Duration::from_millis(100);

/// The exits of one step's tasks. It keeps a few bytes for each task that has failed.
#[derive(Default)]
pub struct TaskExits {
    /// The value of `--wait`, until the first task has exited.
    wait: Option<Duration>,
    /// When the remaining tasks are killed, and how long that is after the first exit.
    kill: Option<(Instant, Duration)>,
    /// The ranks that have yet to be named, by their node and the words for their exit.
    unnamed: BTreeMap<(String, String), Vec<u32>>,
    name_at: Option<Instant>,
    failed: Vec<(u32, Exit)>,
}

impl TaskExits {
    /// `wait` is how long the other tasks may run after the first has exited.
    pub fn new(wait: Option<Duration>) -> Self {
        Self {
            wait,
            ..Self::default()
        }
    }

    /// Records an exit.
    pub fn add(&mut self, now: Instant, TaskExit { node, rank, exit }: TaskExit) {
        if let Some(wait) = self.wait.take() {
            self.kill = Some((now + wait, wait));
        }
        let how = match exit {
            Exit::Code(0) => return,
            Exit::Code(code) => format!("Exited with exit code {code}"),
            Exit::Signal(signal) => sys::signal_description(signal),
        };
        self.unnamed.entry((node, how)).or_default().push(rank);
        self.name_at.get_or_insert(now + GATHERING_TIME);
        self.failed.push((rank, exit));
    }

    /// When to call [`Self::report`].
    pub fn next_report(&self) -> Option<Instant> {
        let kill_at = self.kill.map(|(time, _)| time);
        self.name_at.into_iter().chain(kill_at).min()
    }

    /// Names the tasks that have failed since the last call, and says whether `--wait` has run out.
    pub fn report(&mut self, now: Instant) -> TaskReport {
        self.name_at = None;
        let unnamed = std::mem::take(&mut self.unnamed).into_iter();
        let mut lines = Vec::from_iter(
            unnamed.map(|((node, how), ranks)| format!("error: {node}: {}: {how}", name(ranks))),
        );
        let kill = self.kill.take_if(|(time, _)| *time <= now);
        lines.extend(kill.map(|(_, wait)| format!("First task exited {}s ago", wait.as_secs())));
        TaskReport {
            lines,
            kills_tasks: kill.is_some(),
        }
    }

    /// Whether a job's `reason` says no more than that one of the recorded tasks has failed.
    pub fn explains(&self, reason: &str) -> bool {
        let mut failed = self.failed.iter();
        failed.any(|&(rank, exit)| reason.ends_with(&describe_exit(rank, exit)))
    }
}

/// Names ranks as `task 3`, or as `tasks 0-2,5`.
fn name(mut ranks: Vec<u32>) -> String {
    ranks.sort_unstable();
    let ranges = ranks.chunk_by(|low, high| high - low == 1);
    let ranges = ranges.map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    let noun = if ranks.len() == 1 { "task" } else { "tasks" };
    format!("{noun} {}", Vec::from_iter(ranges).join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exit_of(node: &str, rank: u32, exit: Exit) -> TaskExit {
        let node = node.into();
        TaskExit { node, rank, exit }
    }

    #[test]
    fn the_tasks_of_a_node_that_fail_alike_share_a_line() {
        let (now, mut exits) = (Instant::now(), TaskExits::new(None));
        for (node, rank, code) in [("a", 5, 1), ("a", 1, 1), ("b", 6, 1), ("a", 0, 1)] {
            exits.add(now, exit_of(node, rank, Exit::Code(code)));
        }
        exits.add(now, exit_of("a", 2, Exit::Signal(9)));
        exits.add(now, exit_of("a", 3, Exit::Code(0)));
        let expected = [
            "error: a: tasks 0-1,5: Exited with exit code 1",
            "error: a: task 2: Killed",
            "error: b: task 6: Exited with exit code 1",
        ];
        assert_eq!(exits.report(now).lines, expected);
        assert_eq!(exits.next_report(), None);
    }

    #[test]
    fn the_wait_counts_from_the_first_exit() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut exits = TaskExits::new(Some(2 * second));
        assert_eq!(exits.next_report(), None);
        exits.add(start, exit_of("a", 0, Exit::Code(0)));
        exits.add(start + second, exit_of("a", 1, Exit::Code(1)));
        assert!(!exits.report(start + second).kills_tasks);
        assert_eq!(exits.next_report(), Some(start + 2 * second));
        assert!(exits.report(start + 2 * second).kills_tasks);
    }
}
