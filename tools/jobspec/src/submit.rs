//! The options of `run` and `submit`, and how they become a submission.

use std::path::PathBuf;

use banyan_sched::{JobKind, JobPath, Submission};
use clap::Args;

use crate::options::{BackgroundOptions, ProcessOptions, SchedulingOptions};
use crate::process::inheritance;
use crate::{Error, Frontend, values};

/// The variable that a job with `--x11` has. The client must forward the display for as long as the job runs.
pub const FORWARDS_X11: &str = "BANYAN_X11";

/// The options that `run` and `submit` share.
#[derive(Args)]
#[command(args_override_self = true)]
pub struct JobOptions {
    /// Queue nothing, but say whether the job would be accepted, and when it would start
    #[arg(long)]
    pub test_only: bool,
    /// Changes nothing, as submit prints only the id anyway
    #[arg(long)]
    parsable: bool,
    /// For run and alloc: let the job open windows on your X display
    #[arg(long, value_name = "all", num_args = 0..=1, require_equals = true, default_missing_value = "all")]
    #[arg(value_parser = ["all", "batch", "first", "last"], hide_possible_values = true)]
    x11: Option<String>,
    #[command(flatten)]
    scheduling: SchedulingOptions,
    #[command(flatten, next_help_heading = "Process")]
    process: ProcessOptions,
}

impl JobOptions {
    /// Builds and checks the submission, with what it inherits from this process.
    pub fn into_submission(self, kind: JobKind, frontend: Frontend) -> Result<Submission, Error> {
        let may_be_bare_nice = self.scheduling.may_be_bare_nice();
        let mut submission = inheritance::new_job(kind, frontend);
        self.scheduling
            .apply(&mut submission, |_| true, frontend.warn)?;
        self.process.apply(&mut submission, |_| true)?;
        if may_be_bare_nice
            && let Some(program) = submission.spec.process.command.first()
            && let Ok(points) = program.to_string().parse::<i32>()
        {
            return Err(Error::Usage(format!(
                "{points} would be the job's command; write --nice={points}"
            )));
        }
        if self.x11.is_some() {
            if kind != JobKind::Foreground {
                let message = "--x11 needs a command that waits for the job, such as run or alloc";
                return Err(Error::Usage(message.into()));
            }
            (submission.spec.process.variables).push((FORWARDS_X11.into(), "1".into()));
        }
        submission.spec.request.check()?;
        Ok(submission)
    }
}

/// The options of `run`.
#[derive(Args)]
pub struct RunArgs {
    /// For a step: take only the CPUs that it asks for, and not all of the job's on its nodes, so that other
    /// steps can run beside it; -c and --exclusive imply this
    #[arg(long)]
    exact: bool,
    /// Run as a step of this running `batch` or `alloc` job, like `--in ID`
    #[arg(long, value_name = "ID")]
    jobid: Option<JobPath>,
    /// For a step of a heterogeneous job: run in these components, such as 1 or 0,2-3, as one MPI world [default: 0]
    #[arg(long, value_name = "LIST")]
    het_group: Option<String>,
    /// Take the command for a file, each line of which gives some ranks their program: RANKS PROGRAM [ARG...]
    #[arg(long)]
    multi_prog: bool,
    #[allow(missing_docs, reason = "clap would make it a heading")]
    #[command(flatten)]
    pub job: JobOptions,
}

/// The options of `submit`.
#[derive(Args)]
#[command(mut_arg("command", |arg| arg.required_unless_present("from")))]
pub struct SubmitArgs {
    /// Queue a job for each line of this file, or of '-' for standard input. A line is a JSON
    /// object whose keys are the long options; options given here are its defaults
    #[arg(long, value_name = "FILE", conflicts_with_all = ["command", "key"])]
    pub from: Option<PathBuf>,
    /// Print the result of each line of --from as a line of JSON
    #[arg(long, requires = "from", conflicts_with = "command")]
    pub json: bool,
    #[allow(missing_docs, reason = "clap would make it a heading")]
    #[command(flatten)]
    pub single: SingleJobArgs,
}

/// The options of one job or array.
#[derive(Args)]
pub struct SingleJobArgs {
    /// If you have submitted a job under this key before, print its id and queue nothing
    #[arg(long, value_parser = values::job_name)]
    key: Option<String>,
    /// Also wait for the job to end, as `banyan wait` does
    #[arg(short = 'W', long)]
    wait: bool,
    #[command(flatten)]
    background: BackgroundOptions,
    #[command(flatten)]
    job: JobOptions,
}

/// What `submit` does with a job.
#[derive(Clone, Copy, PartialEq)]
pub enum SubmitMode {
    /// Queue the job and print its id.
    Queue,
    /// Also wait for the job to end, for `--wait`.
    QueueAndWait,
    /// Only report when the job would start, for `--test-only`.
    TestOnly,
}

impl SingleJobArgs {
    /// Builds the submission, and says what to do with it.
    pub fn into_submission(self, frontend: Frontend) -> Result<(Submission, SubmitMode), Error> {
        let submit_mode = match (self.job.test_only, self.wait) {
            (true, _) => SubmitMode::TestOnly,
            (_, true) => SubmitMode::QueueAndWait,
            _ => SubmitMode::Queue,
        };
        let mut submission = self.job.into_submission(JobKind::default(), frontend)?;
        self.background.apply(&mut submission, |_| true)?;
        // An empty key means no key. Otherwise all lines of `--from` with a blank key would count as repeats
        // of the first.
        submission.key = self.key.filter(|key| !key.is_empty());
        Ok((submission, submit_mode))
    }
}
