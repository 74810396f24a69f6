//! The client's side of a foreground job, from its submission to its exit status: output, input and
//! signals.

use std::sync;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::{Error, Foreground, ForegroundEvent};
use banyan_api::view::{JobInfo, STATUS_FAULT, STATUSES_NOT_EXECUTED};
use banyan_protocol::task_exit::TaskExit;
use banyan_sched::{FailureCause, JobKind, JobState, Role, Submission, hostlist};
use bytes::Bytes;
use nix::sys::signal::Signal;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::printer::Labels;
use super::reporter::{Reporter, TaskReport};
use super::signals::{CaughtSignal, Signals};
use super::stdio::{self, WriterCommand, WriterEvent};
use super::terminal::{self, RawMode};
use crate::failure::{Failure, Outcome};
use crate::{calls, job};

/// How long a job may sit in the queue before the user is told why.
const PENDING_NOTICE_DELAY: Duration = Duration::from_secs(1);

struct ForegroundSession<'a> {
    job: Foreground,
    reporter: &'a mut dyn Reporter,
    state: SessionState,
    /// Whether lines start with the names of their nodes.
    labels_with_node_names: bool,
    is_subinstance: bool,
    /// Whether the reporter has yet to be told of the job's nodes.
    owes_grant: bool,
    /// Whether the user sees the tasks' standard error, which says why a program could not be run.
    shows_stderr: bool,
    has_terminal: bool,
    /// Whether the job has `--immediate` or `--deadline`. As with srun, the status is 1 if it then never starts.
    may_give_up: bool,
    /// Set once a job with a terminal has started. Until then the terminal is not raw, so Ctrl-C cancels
    /// the job.
    raw_mode: Option<RawMode>,
    writer: sync::mpsc::Sender<WriterCommand>,
    /// Why the job is pending, and the time at which to tell the user.
    pending_notice: Option<(String, Instant)>,
    /// The failure with which this process will exit. Once set, it takes precedence over the job's own
    /// status.
    failure: Option<Failure>,
}

#[derive(PartialEq)]
enum SessionState {
    /// The job is pending or running.
    Attached,
    /// The client has asked to cancel the job, and waits for its end.
    Cancelling,
    /// The job has ended or is unreachable, and the last output is being written.
    Finishing,
}

/// Submits a foreground job, relays its input, output and signals, and returns its status as the outcome.
pub async fn run(
    client: Client,
    mut submission: Submission,
    input: mpsc::Receiver<Bytes>,
    reporter: &mut dyn Reporter,
) -> Outcome {
    let has_terminal = submission.spec.process.terminal.is_some();
    submission.spec.process.terminal = has_terminal.then(terminal::window_size);
    let mut signals = Signals::catch(has_terminal)?;
    let (writer, mut writer_events) = stdio::spawn_writer()?;
    let process = &submission.spec.process;
    let labels = Labels::ranks_if(process.label);
    let mut session = ForegroundSession {
        state: SessionState::Attached,
        labels_with_node_names: process.label && submission.spec.kind == JobKind::Exec,
        is_subinstance: process.role == Role::Subinstance,
        owes_grant: true,
        reporter,
        shows_stderr: !process.has_files() && process.error_rank.is_none(),
        has_terminal,
        may_give_up: submission.spec.start_limits.is_set(),
        raw_mode: None,
        job: Foreground::submit(client, submission, input)?,
        writer,
        pending_notice: None,
        failure: None,
    };
    session.write(WriterCommand::Label(labels));
    loop {
        let explain_at = session.pending_notice.as_ref().map(|&(_, time)| time);
        let is_attached = session.state != SessionState::Finishing;
        let report_at = session.reporter.next_task_report().filter(|_| is_attached);
        tokio::select! {
            caught = signals.next() => session.handle_signal(caught)?,
            event = session.job.next_event(), if is_attached => session.handle_event(event),
            writer_event = writer_events.recv() => match writer_event {
                Some(WriterEvent::Written(node, end)) => session.job.written(node, end),
                Some(WriterEvent::Broken(failure)) => session.handle_broken_output(failure)?,
                None => return session.failure.map_or(Ok(()), Err),
            },
            () = sleep_until(explain_at.unwrap_or_else(Instant::now)), if explain_at.is_some() => session.explain_wait(),
            () = sleep_until(report_at.unwrap_or_else(Instant::now)), if report_at.is_some() => session.report_tasks()?,
        }
    }
}

impl ForegroundSession<'_> {
    fn write(&self, command: WriterCommand) {
        // The writer thread runs until `Finish`, which is the last command, so sending cannot fail.
        let _ = self.writer.send(command);
    }

    fn handle_event(&mut self, event: Result<ForegroundEvent, Error>) {
        if self.has_terminal && self.raw_mode.is_none() && self.job.has_started() {
            self.raw_mode = RawMode::enter();
        }
        match event {
            Ok(ForegroundEvent::Submitted { nodes, skipped, .. })
                if self.labels_with_node_names =>
            {
                let names = hostlist::expand(&nodes).unwrap_or_default();
                self.write(WriterCommand::Label(Labels::Nodes(names)));
                if !skipped.is_empty() {
                    self.write(WriterCommand::Warn(format!("skipping {skipped}: not up")));
                }
            }
            Ok(ForegroundEvent::Submitted { .. }) => {}
            Ok(ForegroundEvent::Started) => {
                self.job.id().inspect(|&id| self.reporter.running(id));
                self.announce_grant(self.job.nodelist().to_owned())
            }
            Ok(ForegroundEvent::Waiting(reason)) => {
                self.pending_notice = Some((reason, Instant::now() + PENDING_NOTICE_DELAY))
            }
            Ok(ForegroundEvent::Notice(message)) => self.warn(message),
            Ok(ForegroundEvent::Output(mut delivery)) => {
                for exit in TaskExit::extract_from(&mut delivery.chunks) {
                    self.reporter.task_exited(exit);
                }
                self.write(WriterCommand::Print(delivery))
            }
            Ok(ForegroundEvent::Ended(ended)) => {
                if let Some(job) = &ended.worst {
                    if job.start_time.is_some() {
                        self.reporter.running(job.id);
                    }
                    self.announce_grant(job.nodelist.clone());
                }
                let failure = ended.worst.and_then(|job| {
                    let failure = self.job_failure(&job)?;
                    Some(self.reporter.failed(&job, failure))
                });
                self.finish(failure)
            }
            Err(error) if self.job.id().is_none() => {
                let failure = self.reporter.refused(client_failure(error));
                self.finish(Some(failure))
            }
            Err(error) => self.finish(Some(client_failure(error))),
        }
    }

    fn warn(&self, message: String) {
        self.write(WriterCommand::Warn(message));
        if self.raw_mode.is_some() {
            self.write(WriterCommand::CarriageReturn);
        }
    }

    /// Reports the job's start. A very short job may end before its start is reported.
    fn announce_grant(&mut self, nodelist: String) {
        if let Some(id) = self.job.id().filter(|_| !nodelist.is_empty())
            && std::mem::take(&mut self.owes_grant)
        {
            let lines = self.reporter.started(id, &nodelist);
            lines.into_iter().for_each(|line| self.warn(line));
        }
    }

    fn report_tasks(&mut self) -> Outcome {
        let TaskReport { lines, kills_tasks } = self.reporter.report_tasks();
        lines.into_iter().for_each(|line| self.warn(line));
        if kills_tasks {
            let signal = (Signal::SIGKILL as u8).into();
            self.job.signal(signal).map_err(client_failure)?;
        }
        Ok(())
    }

    fn finish(&mut self, failure: Option<Failure>) {
        let lines = self.reporter.report_tasks().lines;
        lines.into_iter().for_each(|line| self.warn(line));
        self.failure = self.failure.take().or(failure);
        self.state = SessionState::Finishing;
        self.write(WriterCommand::Finish);
    }

    /// The failure for an ended job, or `None` for status 0. The failure has no message if the job has no
    /// ranks to name, or if its output says that its program could not be run.
    fn job_failure(&self, job: &JobInfo) -> Option<Failure> {
        let has_given_up = self.may_give_up && job.start_time.is_none();
        let status = if has_given_up { 1 } else { job.exit_status() };
        let is_self_explanatory = job.state == JobState::Failed
            && match job.cause {
                Some(FailureCause::Exit | FailureCause::Signal) => job.reason.is_none(),
                Some(FailureCause::Launch) => {
                    self.shows_stderr && STATUSES_NOT_EXECUTED.contains(&status)
                }
                Some(FailureCause::Oom | FailureCause::NodeLost | FailureCause::Dependency)
                | None => false,
            };
        (status != 0).then(|| match is_self_explanatory {
            true => Failure::silent(status),
            false => Failure::new(job::describe_end(job)).with_status(status),
        })
    }

    fn explain_wait(&mut self) {
        if let Some((reason, _)) = self.pending_notice.take()
            && let Some(id) = self.job.id()
            && !self.job.has_started()
            && self.state == SessionState::Attached
        {
            let lines = self.reporter.waiting(id, reason);
            lines.into_iter().for_each(|line| self.warn(line));
        }
    }

    /// Forwards a signal to the job, or cancels the job. An error makes the process exit at once, and the
    /// closed connection then ends the job.
    fn handle_signal(&mut self, caught: CaughtSignal) -> Outcome {
        let signal = caught.signal;
        let interrupted = Failure::signalled(signal as i32);
        let is_request_to_stop = !matches!(signal, Signal::SIGUSR1 | Signal::SIGUSR2);
        match (&self.state, self.job.id()) {
            _ if matches!(signal, Signal::SIGWINCH | Signal::SIGCONT) => {
                self.raw_mode.iter().for_each(RawMode::reapply);
                self.job.resize(terminal::window_size());
                Ok(())
            }
            (_, None) => Err(interrupted),
            (SessionState::Cancelling | SessionState::Finishing, _) if is_request_to_stop => {
                Err(interrupted)
            }
            (SessionState::Cancelling | SessionState::Finishing, _) => Ok(()),
            (SessionState::Attached, Some(id)) if !self.job.has_started() => {
                let failure = Failure::new(format!("job {id} was cancelled before it started"));
                self.failure = Some(failure.with_status(interrupted.status));
                self.cancel()
            }
            (SessionState::Attached, _) if caught.is_repeated => self.cancel(),
            (SessionState::Attached, _) => {
                let signal = banyan_sched::Signal {
                    skips_children: self.is_subinstance,
                    ..(signal as u8).into()
                };
                self.job.signal(signal).map_err(client_failure)
            }
        }
    }

    fn handle_broken_output(&mut self, mut failure: Failure) -> Outcome {
        // The only failure without a message is a closed pipe, which keeps the status 128 + SIGPIPE.
        if failure.message.is_some() {
            failure.status = STATUS_FAULT;
        }
        self.failure = Some(failure);
        if self.state == SessionState::Attached {
            self.cancel()?;
        }
        Ok(())
    }

    fn cancel(&mut self) -> Outcome {
        self.state = SessionState::Cancelling;
        self.job.cancel().map_err(client_failure)
    }
}

/// A refused request gives status 1, as in other commands. Any other error is Banyan's own fault, and
/// gives [`STATUS_FAULT`].
fn client_failure(error: Error) -> Failure {
    let is_refused = matches!(error, Error::NotServed(_)) || calls::is_refusal(&error);
    Failure::from(error).with_status(if is_refused { 1 } else { STATUS_FAULT })
}
