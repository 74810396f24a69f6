//! Runs the site's submit hook. The agent limits how many copies of the hook run at once.

use std::path::PathBuf;
use std::time::Duration;

use banyan_agent::Input;
use banyan_agent::io::FilterTask;
use banyan_sched::{Submission, User};
use tokio::process::Command;
use tokio::sync::mpsc;

use super::script::{self, MAX_OUTPUT_BYTES};

/// The longest rejection message. The messages for all jobs of one call must fit into that call's frame.
const MAX_REJECTION_BYTES: usize = 600;

type Job = Submission<()>;

/// A program that may change or refuse each job, with the functions that convert its input and output.
#[derive(Clone, Debug)]
pub struct SubmitHook {
    /// The absolute path of the program.
    pub program: PathBuf,
    /// How long the program may run.
    pub timeout: Duration,
    /// Encodes a job as the program's standard input.
    pub encode_input: fn(&User, &Job) -> Vec<u8>,
    /// Applies the program's standard output to the job, or says what is wrong with that output.
    pub apply_output: fn(&User, &mut Job, &[u8]) -> Result<(), String>,
}

/// Runs the hook on a separate thread, as starting a program reads it from a file system that may hang. The
/// job then goes to `results`, changed or refused.
pub fn start(
    hook: Option<SubmitHook>,
    task: FilterTask,
    user: User,
    mut job: Box<Job>,
    results: mpsc::UnboundedSender<Input>,
) {
    tokio::task::spawn_blocking(move || {
        if let Some(Err(mut rejection)) = hook.map(|hook| hook.run(&user, &mut job)) {
            rejection.truncate(rejection.floor_char_boundary(MAX_REJECTION_BYTES));
            job.hook_refusal = Some(rejection);
        }
        let _ = results.send(Input::SubmissionFiltered(task, job));
    });
}

impl SubmitHook {
    fn run(&self, user: &User, job: &mut Job) -> Result<(), String> {
        let broken = |fault: String| {
            let program = self.program.display();
            tracing::warn!("the submit hook {program} {}", fault.escape_debug());
            format!("the submit hook {program} {fault}; tell an administrator")
        };
        let input = (self.encode_input)(user, job);
        let output =
            script::run(Command::new(&self.program), &input, self.timeout).map_err(broken)?;
        if output.stdout.len() > MAX_OUTPUT_BYTES {
            return Err(broken(format!(
                "printed more than {MAX_OUTPUT_BYTES} bytes"
            )));
        }
        let stderr = String::from_utf8_lossy(&output.stderr);
        let reason = Vec::from_iter(stderr.split_whitespace()).join(" ");
        match output.code {
            0 => (self.apply_output)(user, job, &output.stdout)
                .map_err(|fault| broken(format!("gave a bad answer: {fault}"))),
            code if reason.is_empty() => Err(format!(
                "the submit hook refuses the job, with status {code} and no reason"
            )),
            _ => Err(format!("the submit hook refuses the job: {reason}")),
        }
    }
}
