//! The services `mail` and `stage`: their owner runs the site's programs for the tasks that are due, and reports
//! the results through the log.
//!
//! A replica may be far behind, as after a restart, and would then repeat tasks that were done long ago. So
//! programs start only just after a report of this agent has come back through the log.

mod mail;
mod staging;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use banyan_base::NodeId;
use banyan_protocol::site_programs::{MAX_FAILURE_BYTES, ProgramReport, ProgramResult, SiteTask};
use banyan_sched::BufferStage;
use banyan_state::{Command, Service, State};

use crate::io::{Output, ProgramRun};

/// A report that takes longer to come back does not show that the replica is current.
const BARRIER_TIMEOUT: Duration = Duration::from_secs(5);
/// The most mail programs at a time. Each user has at most one.
const MAX_MAILERS: usize = 4;
/// The most staging programs at a time, and the most of one user.
const MAX_STAGERS: usize = 32;
const MAX_USER_STAGERS: usize = 8;

/// The replica from which the tasks are read.
#[derive(Clone, Copy)]
pub struct OwnerView<'a> {
    pub state: &'a State,
    pub node: NodeId,
    pub uptime: Duration,
}

impl OwnerView<'_> {
    fn epoch(&self, service: Service) -> Option<u64> {
        self.state.council().epoch_if_owner(service, self.node)
    }

    /// The epoch of the task's service, if the task is this node's to do.
    fn epoch_for(&self, task: SiteTask) -> Option<u64> {
        self.epoch(Service::of(task))
            .filter(|_| self.state.awaits_result(task))
    }
}

enum Progress {
    Running,
    /// The driver has been told to kill the program.
    Stopping,
    /// The program has ended with this failure, if any, which the replica does not have yet.
    Ended(Option<String>),
}

/// The last report that was sent.
enum Barrier {
    Sent { number: u64, at: Instant },
    Passed,
}

#[derive(Default)]
pub struct SitePrograms {
    tasks: BTreeMap<SiteTask, Progress>,
    barrier: Option<Barrier>,
    /// Whether to send the report again, as it may have been lost.
    is_repeat_due: bool,
    /// The index of the state that was last looked at, unless something else has changed since.
    reviewed: Option<u64>,
}

impl SitePrograms {
    pub fn handle_applied(&mut self, now: Instant, command: &Command) {
        if let (Command::ProgramsEnded(report), Some(Barrier::Sent { number, at })) =
            (command, &self.barrier)
            && report.barrier == *number
        {
            self.barrier = (now < *at + BARRIER_TIMEOUT).then_some(Barrier::Passed);
        }
    }

    pub fn handle_tick(&mut self) {
        (self.is_repeat_due, self.reviewed) = (true, None);
    }

    pub fn handle_ended(&mut self, task: SiteTask, result: Result<(), String>) {
        self.reviewed = None;
        if let Some(Progress::Running) = self.tasks.remove(&task) {
            self.record_end(task, result);
        }
    }

    fn record_end(&mut self, task: SiteTask, result: Result<(), String>) {
        let failure = result
            .err()
            .map(|text| plain_line(&text, MAX_FAILURE_BYTES));
        if let Some(failure) = &failure {
            tracing::warn!("{task:?}: {failure}");
        }
        self.tasks.insert(task, Progress::Ended(failure));
    }

    /// Stops and starts programs. Returns a report if one is to be sent to the leader. `view` is `None` on a node
    /// without a replica.
    pub fn advance(
        &mut self,
        now: Instant,
        view: Option<OwnerView>,
        rng: &mut fastrand::Rng,
        outputs: &mut VecDeque<Output>,
    ) -> Option<ProgramReport> {
        let index = view.map_or(0, |view| view.state.index());
        if self.reviewed.replace(index) == Some(index) {
            return None;
        }
        self.drop_obsolete_tasks(view, outputs);
        let (is_repeat_due, barrier) =
            (std::mem::take(&mut self.is_repeat_due), self.barrier.take());
        let view = view?;
        let mut startable = self.startable_mail(view);
        startable.extend(self.startable_staging(view));
        if let Some(Barrier::Passed) = barrier {
            for task in startable.drain(..) {
                self.start(task, view, outputs);
            }
        }
        let results = Vec::from_iter(self.tasks.iter().filter_map(
            |(&task, progress)| match progress {
                Progress::Ended(failure) => Some(ProgramResult {
                    task,
                    epoch: view.epoch_for(task)?,
                    failure: failure.clone(),
                }),
                Progress::Running | Progress::Stopping => None,
            },
        ));
        if startable.is_empty() && results.is_empty() {
            return None;
        }
        let (number, at, is_due) = match barrier {
            Some(Barrier::Sent { number, at }) if now < at + BARRIER_TIMEOUT => {
                (number, at, is_repeat_due)
            }
            _ => (rng.u64(..), now, true),
        };
        self.barrier = Some(Barrier::Sent { number, at });
        is_due.then_some(ProgramReport {
            barrier: number,
            results,
        })
    }

    /// Gives up the tasks that are done, are no longer wanted, or have passed to another owner.
    fn drop_obsolete_tasks(&mut self, view: Option<OwnerView>, outputs: &mut VecDeque<Output>) {
        self.tasks.retain(|&task, progress| {
            let is_own = view.is_some_and(|view| view.epoch_for(task).is_some());
            if !is_own && matches!(progress, Progress::Running) {
                *progress = Progress::Stopping;
                outputs.push_back(Output::KillProgram(task));
            }
            is_own || matches!(progress, Progress::Stopping)
        });
    }

    /// The users take turns.
    fn startable_mail(&self, view: OwnerView) -> Vec<SiteTask> {
        let is_mail = |task: &&SiteTask| matches!(task, SiteTask::Mail { .. });
        let room = MAX_MAILERS.saturating_sub(self.tasks.keys().filter(is_mail).count());
        if room == 0 || view.epoch(Service::Mail).is_none() {
            return Vec::new();
        }
        let due = view.state.mail().tasks(view.uptime);
        let mut due = Vec::from_iter(due.filter(|task| !self.tasks.contains_key(task)));
        due.sort_unstable();
        due.truncate(room);
        due
    }

    /// The users with the fewest programs come first, and then the oldest jobs.
    fn startable_staging(&self, view: OwnerView) -> Vec<SiteTask> {
        let busy = Vec::from_iter(self.tasks.keys().filter_map(|task| match task {
            SiteTask::Stage(job, _) => Some(*job),
            SiteTask::Mail { .. } => None,
        }));
        let (table, room) = (view.state.jobs(), MAX_STAGERS.saturating_sub(busy.len()));
        if room == 0 || view.epoch(Service::Stage).is_none() {
            return Vec::new();
        }
        let mut counts = BTreeMap::<u32, usize>::new();
        for buffer in busy.iter().filter_map(|&job| table.buffer(job)) {
            *counts.entry(buffer.user.uid).or_default() += 1;
        }
        let mut due = Vec::new();
        for (job, buffer) in table
            .buffers()
            .filter(|(_, buffer)| buffer.stage != BufferStage::Ready)
        {
            let count = counts.entry(buffer.user.uid).or_default();
            if *count < MAX_USER_STAGERS && !busy.contains(&job) {
                due.push((*count, SiteTask::Stage(job, buffer.stage)));
                *count += 1;
            }
        }
        due.sort_unstable();
        due.into_iter().take(room).map(|(_, task)| task).collect()
    }

    fn start(&mut self, task: SiteTask, view: OwnerView, outputs: &mut VecDeque<Output>) {
        match program_for(task, view) {
            Some(Ok(run)) => {
                self.tasks.insert(task, Progress::Running);
                outputs.push_back(Output::RunProgram(task, Box::new(run)));
            }
            Some(Err(failure)) => self.record_end(task, Err(failure)),
            None => self.record_end(task, Err("no program is configured".into())),
        }
    }
}

fn program_for(task: SiteTask, view: OwnerView) -> Option<Result<ProgramRun, String>> {
    let (state, settings) = (view.state, view.state.settings());
    Some(match task {
        SiteTask::Mail { turn, uid } => mail::program_run(
            settings.mail_program.as_ref()?,
            state.mail().first(uid, turn)?,
        ),
        SiteTask::Stage(job, _) => {
            let (rules, buffer) = (
                settings.rules.burst_buffer.as_ref()?,
                state.jobs().buffer(job)?,
            );
            Ok(staging::program_run(
                rules,
                job,
                buffer,
                view.epoch_for(task)?,
            ))
        }
    })
}

/// `text` as one line of at most `max_bytes`. Characters that end a line, control a terminal or reorder text
/// become spaces.
fn plain_line(text: &str, max_bytes: usize) -> String {
    let is_special = |character: char| {
        character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text[..text.floor_char_boundary(max_bytes)].replace(is_special, " ")
}
