//! When a process gets to run. While it is busy its inputs gather, and it takes them together.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Event, Role};
use crate::agenda::{self, Agenda, up_to};
use crate::{Node, Time};

/// How starved a machine is.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    /// How many others share its CPU.
    pub rivals: u32,
    /// The longest that a process waits for the CPU.
    pub lag: Duration,
}

pub(crate) struct Process<I> {
    node: Node,
    role: Role,
    pub inbox: VecDeque<I>,
    pub load: Load,
    pub is_frozen: bool,
    busy_until: Time,
    deadline: Option<Time>,
    /// When the events that count are planned. Others are left over, and are ignored.
    turn_at: Option<Time>,
    alarm_at: Option<Time>,
    rng: fastrand::Rng,
}

impl<I> Process<I> {
    pub fn new(node: Node, role: Role, load: Load, rng: fastrand::Rng) -> Self {
        Self {
            node,
            role,
            inbox: VecDeque::new(),
            load,
            is_frozen: false,
            busy_until: Time::ZERO,
            deadline: None,
            turn_at: None,
            alarm_at: None,
            rng,
        }
    }

    pub fn push(&mut self, agenda: &mut Agenda, input: I) {
        self.inbox.push_back(input);
        self.wake(agenda);
    }

    pub fn wake(&mut self, agenda: &mut Agenda) {
        if self.turn_at.is_none() && !self.is_frozen {
            let at = agenda.now().max(self.busy_until) + up_to(&mut self.rng, self.load.lag);
            self.turn_at = Some(at);
            agenda.plan(
                at,
                agenda::Event::Machine(self.node, Event::Turn(self.role)),
            );
        }
    }

    pub fn set_frozen(&mut self, agenda: &mut Agenda, is_frozen: bool) {
        self.is_frozen = is_frozen;
        self.wake(agenda);
    }

    pub fn handle_alarm(&mut self, agenda: &mut Agenda) {
        let now = agenda.now();
        if self.alarm_at.take_if(|at| *at <= now).is_some() {
            if self.is_due(now) {
                self.wake(agenda);
            } else {
                self.set_alarm(agenda);
            }
        }
    }

    /// Whether the process is to run now.
    pub fn begin_turn(&mut self, now: Time) -> bool {
        self.turn_at.take_if(|at| *at <= now).is_some() && !self.is_frozen
    }

    /// When work that takes an idle machine `cost` is done, if it begins at `start`.
    pub fn after(&self, start: Time, cost: Duration) -> Time {
        start + cost * (1 + self.load.rivals)
    }

    pub fn end_turn(&mut self, agenda: &mut Agenda, busy_until: Time, deadline: Option<Time>) {
        (self.busy_until, self.deadline) = (busy_until, deadline);
        if !self.inbox.is_empty() {
            self.wake(agenda);
        }
        self.set_alarm(agenda);
    }

    pub fn is_due(&self, now: Time) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    fn set_alarm(&mut self, agenda: &mut Agenda) {
        if let Some(deadline) = self
            .deadline
            .filter(|&deadline| self.alarm_at.is_none_or(|at| deadline < at))
        {
            self.alarm_at = Some(deadline);
            agenda.plan(
                deadline,
                agenda::Event::Machine(self.node, Event::Alarm(self.role)),
            );
        }
    }
}
