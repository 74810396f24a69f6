//! Tasks whose output shows any gap, repeat or restart.

use crate::{Sandbox, wait_for};

const SCRIPT: &str = r#"
echo $$ >> "counter-$BANYAN_RANK.pids"
count=0
until [ -e counters.stop ]; do
    echo "$BANYAN_RANK $count"
    count=$((count + 1))
    sleep 0.02
done
echo "$BANYAN_RANK $count end $$"
exit 7
"#;

/// The tasks of one job, each of which prints its rank and a count until it is told to stop.
pub struct CounterTasks {
    tasks: usize,
}

impl CounterTasks {
    /// The command that each task must run.
    pub const COMMAND: &str = "sh counter.sh";
    /// The exit status of each task once it is told to stop.
    pub const STATUS: i32 = 7;

    /// Writes the script into the sandbox, for a job with `tasks` tasks.
    pub fn prepare(sandbox: &Sandbox, tasks: usize) -> Self {
        sandbox.write("counter.sh", SCRIPT);
        Self { tasks }
    }

    /// Waits until every task has started, and gives their pids by rank.
    #[track_caller]
    pub fn await_pids(&self, sandbox: &Sandbox) -> Vec<u32> {
        let pid = |rank| {
            sandbox
                .read(&format!("counter-{rank}.pids"))
                .lines()
                .next()?
                .parse()
                .ok()
        };
        wait_for("the counters to start", || {
            (0..self.tasks).map(pid).collect()
        })
    }

    /// Tells the tasks to end.
    pub fn stop(&self, sandbox: &Sandbox) {
        sandbox.write("counters.stop", "");
    }

    /// Checks that each task started once, and that `output` has all its lines once and in order.
    pub fn check(&self, sandbox: &Sandbox, output: &str) -> Result<(), String> {
        for rank in 0..self.tasks {
            let prefix = format!("{rank} ");
            let lines: Vec<_> = output
                .lines()
                .filter_map(|line| line.strip_prefix(&prefix))
                .collect();
            let pids = sandbox.read(&format!("counter-{rank}.pids"));
            let counted = lines.len().saturating_sub(1);
            let end = format!("{counted} end {}", pids.trim_end());
            let expected = (0..counted).map(|count| count.to_string()).chain([end]);
            for (index, expected) in expected.enumerate() {
                let found = lines.get(index);
                if found != Some(&expected.as_str()) {
                    return Err(format!(
                        "rank {rank} printed {found:?} in place of {expected:?}"
                    ));
                }
            }
        }
        Ok(())
    }
}
