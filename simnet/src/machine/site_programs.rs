//! The site's programs for mail and for burst buffers. They die with the agent that has started them.

use std::collections::BTreeMap;

use banyan_agent::Input;
use banyan_agent::io::ProgramRun;
use banyan_protocol::site_programs::SiteTask;
use banyan_sched::{BurstBuffer, BurstBufferRules, MailRequest};

use super::{Event, Machine};
use crate::event_queue::random_duration;
use crate::sim::Shared;
use crate::{Config, Invariant, Sabotage, Time, Uid, millis, private_text, secs};

/// The simulated mail program. One run in eight fails.
pub const MAIL_PROGRAM: &str = "/site/mail";
/// The simulated program that stages a burst buffer in.
pub const STAGE_IN_PROGRAM: &str = "/site/stage-in";
/// The simulated program that stages a burst buffer out.
pub const STAGE_OUT_PROGRAM: &str = "/site/stage-out";

/// Each program, with the time at which it ends.
pub(crate) type RunningPrograms = BTreeMap<SiteTask, (Time, Box<ProgramRun>)>;

impl Config {
    /// Gives the instance a mail program, and a burst buffer of `capacity` MiB.
    pub fn add_site_programs(&mut self, capacity: u64) {
        self.settings.mail_program = Some(MAIL_PROGRAM.into());
        self.settings.rules.burst_buffer = Some(BurstBufferRules {
            capacity,
            max_per_user: None,
            stage_in: STAGE_IN_PROGRAM.into(),
            stage_out: STAGE_OUT_PROGRAM.into(),
            timeout: secs(3600),
        });
    }
}

pub(crate) fn mail_request(types: &str, user: Uid) -> Box<MailRequest> {
    let types = types.parse().expect("the types of mail are known");
    Box::new(MailRequest {
        types,
        recipients: format!("{}x@example.org", private_text(user)),
    })
}

pub(crate) fn buffer_request(size: u64, user: Uid) -> Box<BurstBuffer> {
    Box::new(BurstBuffer {
        size,
        directives: private_text(user),
    })
}

impl Machine {
    pub(super) fn start_program(
        &mut self,
        shared: &mut Shared,
        task: SiteTask,
        run: Box<ProgramRun>,
    ) {
        let Some(agent) = &mut self.agent else { return };
        if matches!(shared.config.sabotage, Sabotage::SkippedProgram(path) if path == run.program) {
            return agent.send(&mut shared.events, Input::ProgramEnded(task, Ok(())));
        }
        if let SiteTask::Stage(job, _) = task {
            let is_alone = !agent
                .programs
                .keys()
                .any(|other| matches!(other, SiteTask::Stage(busy, _) if *busy == job));
            shared.record_result(
                Invariant::Staged
                    .require(is_alone, || format!("two programs stage job {job} at once")),
            );
        }
        let now = shared.now();
        shared.checker.site_programs.begin(now, &run);
        let end = now + self.config.program_delay + random_duration(&mut self.rng, millis(200));
        agent.programs.insert(task, (end, run));
        shared
            .events
            .schedule_machine(end, self.node, Event::ProgramDone);
    }

    pub(super) fn kill_program(&mut self, shared: &mut Shared, task: SiteTask) {
        if let Some(agent) = &mut self.agent
            && agent.programs.remove(&task).is_some()
        {
            agent.send(
                &mut shared.events,
                Input::ProgramEnded(task, Err("it was killed".into())),
            );
        }
    }

    pub(super) fn end_due_programs(&mut self, shared: &mut Shared) {
        let (now, Some(agent)) = (shared.now(), &mut self.agent) else {
            return;
        };
        for (task, (_, run)) in
            Vec::from_iter(agent.programs.extract_if(.., |_, (end, _)| *end <= now))
        {
            let mut result = Err("it is broken".into());
            if !self.config.programs_fail && (run.program != MAIL_PROGRAM || self.rng.u8(..8) > 0) {
                shared.checker.site_programs.succeed(now, &run);
                result = Ok(());
            }
            agent.send(&mut shared.events, Input::ProgramEnded(task, result));
        }
    }
}
