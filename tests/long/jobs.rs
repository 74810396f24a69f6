//! What to expect of jobs. Each task notes in files of its own that it started and what it printed, so
//! an audit need not take Banyan's word for either.

use std::collections::BTreeMap;
use std::fs;
use std::time::SystemTime;

use banyan_tests::{Finished, RunCaptured, Running, Sandbox, node_number, wait_for, wait_until};
use serde_json::Value;

use crate::client::Client;
use crate::faults::{FaultLog, InterruptedAttempt};

/// `task.sh NAME LINES STATUS` prints at least LINES lines, and goes on while `NAME/linger` exists.
const TASK: &str = r#"
task=$BANYAN_ATTEMPT.$BANYAN_RANK
echo "$BANYAN_NODE" >> "jobs/$1/start.$task"
count=0
while [ $count -lt $2 ] || [ -e "jobs/$1/linger" ]; do
    echo "$1 $task $count"
    count=$((count + 1))
    [ $((count % 5)) != 0 ] || sleep 0.5
done
echo $count > "jobs/$1/end.$task"
exit $3
"#;

pub fn prepare(sandbox: &Sandbox) {
    sandbox.write("task.sh", TASK);
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Output {
    #[default]
    Stored,
    File,
    /// Sent to the waiting client of `run`.
    Live,
}

/// What is asked for.
#[derive(Clone, Debug, Default)]
pub struct TestJobSpec {
    /// No other job has it.
    pub name: String,
    /// Each has one task.
    pub nodes: u32,
    /// Each task prints ten a second.
    pub lines: u32,
    pub status: i32,
    pub output: Output,
    pub may_requeue: bool,
    /// Whether it runs until [`Job::let_end`].
    pub lingers: bool,
    pub options: String,
}

/// A job that the instance has taken.
pub struct Job {
    spec: TestJobSpec,
    client: Client,
    submitted: SystemTime,
    handle: Handle,
    /// What the first audit found.
    ending: Option<Ending>,
}

enum Handle {
    Id(u64),
    Attached(Option<Running>),
}

/// What Banyan says of a job that has ended.
#[derive(Debug, PartialEq)]
struct Ending {
    /// `None` if it lost a node.
    status: Option<i32>,
    output: String,
}

/// What the tasks of one attempt have noted.
struct Attempt {
    start: SystemTime,
    nodes: Vec<usize>,
}

/// How a job ran. Any result but `RanOnce` must be explained by a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AuditResult {
    RanOnce,
    RanAgain,
    Lost,
}

impl TestJobSpec {
    #[track_caller]
    pub fn submit(self, client: &Client) -> Job {
        let Self {
            name,
            nodes,
            lines,
            status,
            options,
            ..
        } = &self;
        fs::create_dir_all(client.path(&format!("jobs/{name}"))).unwrap();
        if self.lingers {
            fs::write(client.path(&format!("jobs/{name}/linger")), "").unwrap();
        }
        let job = format!("-J {name} -N {nodes} {options} sh task.sh {name} {lines} {status}");
        let requeue = if self.may_requeue {
            "--requeue"
        } else {
            "--no-requeue"
        };
        let submit = |file: &str| {
            let id = client.run(&format!("submit {requeue} {file} {job}")).ok();
            Handle::Id(id.trim_end().parse().unwrap())
        };
        let submitted = SystemTime::now();
        let handle = match self.output {
            Output::Stored => submit(""),
            Output::File => submit(&format!("-o jobs/{name}/output")),
            Output::Live => Handle::Attached(Some(client.command(&format!("run {job}")).start())),
        };
        Job {
            spec: self,
            client: client.clone(),
            submitted,
            handle,
            ending: None,
        }
    }
}

impl Job {
    pub fn id(&self) -> u64 {
        match self.handle {
            Handle::Id(id) => id,
            Handle::Attached(_) => panic!("`run` prints no id"),
        }
    }

    #[track_caller]
    pub fn await_start(&self) {
        wait_until(&format!("{} to start", self.spec.name), || {
            let first = |rank| self.read(&format!("start.1.{rank}"));
            (0..self.spec.nodes).all(|rank| !first(rank).is_empty())
        });
    }

    pub fn has_started(&self) -> bool {
        !self.attempts().is_empty()
    }

    pub fn let_end(&self) {
        fs::remove_file(self.path("linger")).unwrap();
    }

    /// Waits for its end, and compares what Banyan says with what its tasks have noted.
    pub fn audit(&mut self, fault_log: &FaultLog) -> AuditResult {
        let ending = self.await_ending();
        let (test_job_spec, attempts) = (&self.spec, self.attempts());
        assert!(
            test_job_spec.may_requeue || attempts.len() <= 1,
            "{test_job_spec:?} ran again"
        );
        let assert_explained = |attempt: Option<&Attempt>, end| {
            let interrupted = InterruptedAttempt {
                nodes: (attempt.map(|attempt| attempt.nodes.clone()))
                    .filter(|nodes| nodes.len() == test_job_spec.nodes as usize),
                start: attempt.map_or(self.submitted, |attempt| attempt.start),
                end,
                may_requeue: test_job_spec.may_requeue,
            };
            assert!(
                fault_log.explains(&interrupted),
                "no fault excuses {interrupted:?} of {test_job_spec:?}"
            );
        };
        for (attempt, next) in attempts.values().zip(attempts.values().skip(1)) {
            assert_explained(Some(attempt), next.start);
        }
        let printed = self.count_lines(&ending.output);
        let last = attempts.last_key_value();
        let audit_result = if let Some(status) = ending.status {
            assert_eq!(
                status, test_job_spec.status,
                "the status of {test_job_spec:?}"
            );
            let (number, _) =
                last.unwrap_or_else(|| panic!("{test_job_spec:?} ended, but never ran"));
            for rank in 0..test_job_spec.nodes {
                let task = format!("{number}.{rank}");
                let noted = self.read(&format!("end.{task}")).trim_end().parse().ok();
                let kept = printed.get(&task).copied().unwrap_or(0);
                assert_eq!(
                    Some(kept),
                    noted,
                    "the lines of task {task} of {test_job_spec:?}"
                );
            }
            if attempts.len() == 1 {
                AuditResult::RanOnce
            } else {
                AuditResult::RanAgain
            }
        } else {
            assert_explained(last.map(|(_, attempt)| attempt), SystemTime::now());
            AuditResult::Lost
        };
        self.ending = Some(ending);
        audit_result
    }

    /// Checks that Banyan still says what it said at the audit, and that no task has run twice since.
    pub fn audit_again(&mut self) {
        self.attempts();
        if self.spec.output != Output::Live {
            assert_eq!(Some(self.await_ending()), self.ending, "{:?}", self.spec);
        }
    }

    fn await_ending(&mut self) -> Ending {
        let id = match &mut self.handle {
            Handle::Id(id) => *id,
            Handle::Attached(run) => return Ending::of_run(run.take().unwrap().finish()),
        };
        let entry: Value = wait_for(&format!("the end of {:?}", self.spec), || {
            self.client.run(&format!("wait {id}"));
            let entry = self.client.run(&format!("jobs --json {id}")).json()[0].take();
            Some(entry).filter(|entry| !entry["end_time"].is_null())
        });
        assert_eq!(entry["name"], self.spec.name, "job {id}");
        let status = match (entry["state"].as_str(), entry["cause"].as_str()) {
            (Some("failed"), Some("node_lost")) => None,
            (Some("completed"), None) | (Some("failed"), Some("exit")) => {
                Some(entry["exit_code"].as_i64().unwrap() as i32)
            }
            _ => panic!("{:?} ended as {entry}", self.spec),
        };
        // Each attempt that loses a node brings another, up to the fifth.
        let may_be_lost = !self.spec.may_requeue || entry["attempt"] == 5;
        assert!(status.is_some() || may_be_lost, "not requeued: {entry}");
        let output = match self.spec.output {
            Output::File => self.read("output"),
            _ => self.client.run(&format!("logs {id}")).ok(),
        };
        Ending { status, output }
    }

    /// How many lines each task has in `output`, after checking that all are its own and in order.
    fn count_lines(&self, output: &str) -> BTreeMap<String, u32> {
        let mut counts = BTreeMap::new();
        let is_notice = |line: &str| {
            let notices = [" is being stopped: ", " starts again: "];
            line.starts_with("banyan: job ") && notices.iter().any(|notice| line.contains(notice))
        };
        for line in output.lines().filter(|line| !is_notice(line)) {
            let task = line.split(' ').nth(1).unwrap_or_default();
            let count = counts.entry(task.to_owned()).or_insert(0);
            let expected = format!("{} {task} {count}", self.spec.name);
            assert_eq!(
                line, expected,
                "a gap or a repeat in the output of {:?}",
                self.spec
            );
            *count += 1;
        }
        counts
    }

    /// The attempts that started a task, by number. Panics if any task started twice.
    fn attempts(&self) -> BTreeMap<u32, Attempt> {
        let mut attempts = BTreeMap::new();
        for file in fs::read_dir(self.path("")).unwrap().map(Result::unwrap) {
            let name = file.file_name().into_string().unwrap();
            let ["start", attempt, _rank] = Vec::from_iter(name.split('.'))[..] else {
                continue;
            };
            let (nodes, start) = (
                self.read(&name),
                file.metadata().unwrap().modified().unwrap(),
            );
            assert!(
                nodes.lines().count() <= 1,
                "{name} of {:?} came twice",
                self.spec
            );
            let attempt = (attempts.entry(attempt.parse().unwrap())).or_insert(Attempt {
                start,
                nodes: Vec::new(),
            });
            attempt.start = attempt.start.min(start);
            attempt
                .nodes
                .extend(nodes.lines().map(|node| node_number(&node.into())));
        }
        attempts
    }

    fn path(&self, file: &str) -> std::path::PathBuf {
        self.client.path(&format!("jobs/{}/{file}", self.spec.name))
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap_or_default()
    }
}

impl Ending {
    fn of_run(run: Finished) -> Self {
        Self {
            status: Some(run.status).filter(|&status| status != 125),
            output: run.text(),
        }
    }
}
