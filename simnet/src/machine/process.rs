//! Decides when an agent or keeper gets the CPU. While a process is busy its inputs queue up, and it then
//! handles them together in one turn.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Event, ProcessKind};
use crate::event_queue::{EventQueue, random_duration};
use crate::{Node, Time};

/// The competition for a machine's CPU.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CpuLoad {
    /// How many other processes share the CPU.
    pub competitors: u32,
    /// The longest that a process waits for the CPU.
    pub max_lag: Duration,
}

/// The inbox and timer of one process, whose inputs have type `I`.
pub(crate) struct Process<I> {
    node: Node,
    kind: ProcessKind,
    pub inbox: VecDeque<I>,
    pub load: CpuLoad,
    pub is_frozen: bool,
    busy_until: Time,
    deadline: Option<Time>,
    /// When the current `Turn` and `Alarm` events are due. The event queue cannot cancel an event, so an
    /// event that comes before the time stored here is stale and is ignored.
    turn_at: Option<Time>,
    alarm_at: Option<Time>,
    rng: fastrand::Rng,
}

impl<I> Process<I> {
    pub fn new(node: Node, kind: ProcessKind, load: CpuLoad, rng: fastrand::Rng) -> Self {
        Self {
            node,
            kind,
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

    pub fn push(&mut self, events: &mut EventQueue, input: I) {
        self.inbox.push_back(input);
        self.wake(events);
    }

    /// Schedules a turn, unless one is already scheduled or the process is frozen.
    pub fn wake(&mut self, events: &mut EventQueue) {
        if self.turn_at.is_none() && !self.is_frozen {
            let lag = random_duration(&mut self.rng, self.load.max_lag);
            let at = events.now().max(self.busy_until) + lag;
            self.turn_at = Some(at);
            events.schedule_machine(at, self.node, Event::Turn(self.kind));
        }
    }

    pub fn set_frozen(&mut self, events: &mut EventQueue, is_frozen: bool) {
        self.is_frozen = is_frozen;
        self.wake(events);
    }

    pub fn handle_alarm(&mut self, events: &mut EventQueue) {
        let now = events.now();
        if self.alarm_at.take_if(|at| *at <= now).is_some() {
            if self.is_due(now) {
                self.wake(events);
            } else {
                self.set_alarm(events);
            }
        }
    }

    /// Called on a `Turn` event. Returns false if the event is stale or the process is frozen.
    pub fn begin_turn(&mut self, now: Time) -> bool {
        self.turn_at.take_if(|at| *at <= now).is_some() && !self.is_frozen
    }

    /// When work that begins at `start` is done, if it would take `cost` on an idle machine.
    pub fn finish_time(&self, start: Time, cost: Duration) -> Time {
        start + cost * (1 + self.load.competitors)
    }

    pub fn end_turn(&mut self, events: &mut EventQueue, busy_until: Time, deadline: Option<Time>) {
        (self.busy_until, self.deadline) = (busy_until, deadline);
        if !self.inbox.is_empty() {
            self.wake(events);
        }
        self.set_alarm(events);
    }

    pub fn is_due(&self, now: Time) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    fn set_alarm(&mut self, events: &mut EventQueue) {
        if let Some(deadline) = self.deadline
            && self.alarm_at.is_none_or(|at| deadline < at)
        {
            self.alarm_at = Some(deadline);
            events.schedule_machine(deadline, self.node, Event::Alarm(self.kind));
        }
    }
}
