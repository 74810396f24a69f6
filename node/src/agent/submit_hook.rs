//! Runs the site's submit hook. The agent limits how many copies of the hook run at once.

use std::path::PathBuf;
use std::time::Duration;

use banyan_agent::Input;
use banyan_agent::io::{FilterTask, UpdateToFilter};
use banyan_sched::{JobUpdate, Submission, User};
use tokio::process::Command;
use tokio::sync::mpsc;

use super::script::{self, MAX_OUTPUT_BYTES};

/// The longest rejection message. The messages for all jobs of one call must fit into that call's frame.
const MAX_REJECTION_BYTES: usize = 600;

type Job = Submission<()>;

/// Runs the hook with this standard input, and applies its output to the job. The error is a refusal.
type RunHook<'a> = &'a dyn Fn(&[u8], &mut Job) -> Result<(), String>;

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
    /// Decides about an update, with a function that runs the program. Returns the update as the program wants
    /// it, or why it is refused.
    pub filter_update: fn(&UpdateToFilter, RunHook) -> Result<JobUpdate, String>,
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
        let run = |hook: SubmitHook| {
            let input = (hook.encode_input)(&user, &job);
            hook.run("the job", &input, &user, &mut job)
        };
        if let Some(Err(rejection)) = hook.map(run) {
            job.hook_refusal = Some(shorten(rejection));
        }
        let _ = results.send(Input::SubmissionFiltered(task, job));
    });
}

/// Like [`start`], for an update.
pub fn start_update(
    hook: Option<SubmitHook>,
    task: FilterTask,
    update: Box<UpdateToFilter>,
    results: mpsc::UnboundedSender<Input>,
) {
    tokio::task::spawn_blocking(move || {
        let (owner, subject) = (
            &update.preview.owner,
            format!("the update of job {}", update.preview.id.0),
        );
        let result = match hook {
            Some(hook) => {
                (hook.filter_update)(&update, &|input, job| hook.run(&subject, input, owner, job))
            }
            None => Ok(update.update),
        };
        let _ = results.send(Input::UpdateFiltered(
            task,
            result.map(Box::new).map_err(shorten),
        ));
    });
}

fn shorten(mut rejection: String) -> String {
    rejection.truncate(rejection.floor_char_boundary(MAX_REJECTION_BYTES));
    rejection
}

impl SubmitHook {
    /// Runs the program, and applies its output to `job`. `subject` names what a refusal is about.
    fn run(&self, subject: &str, input: &[u8], user: &User, job: &mut Job) -> Result<(), String> {
        let broken = |fault: String| {
            let program = self.program.display();
            tracing::warn!("the submit hook {program} {}", fault.escape_debug());
            format!("the submit hook {program} {fault}; tell an administrator")
        };
        let output =
            script::run(Command::new(&self.program), input, self.timeout).map_err(broken)?;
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
                "the submit hook refuses {subject}, with status {code} and no reason"
            )),
            _ => Err(format!("the submit hook refuses {subject}: {reason}")),
        }
    }
}
