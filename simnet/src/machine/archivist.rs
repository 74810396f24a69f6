//! The thread on which an agent runs the production [`Archive`]. It dies with the agent.

use std::collections::VecDeque;
use std::time::Duration;

use banyan_store::archive::{Archive, Report, Task};

use super::Event;
use super::disk::Disk;
use crate::agenda::{self, Agenda, micros};
use crate::{Node, Time};

const TASK_COST: Duration = micros(20);

pub(crate) struct Archivist {
    node: Node,
    archive: Archive,
    queue: VecDeque<Task>,
    /// When the task under way ends, and what it will report.
    current: Option<(Time, Vec<Report>)>,
}

impl Archivist {
    pub fn new(node: Node) -> Self {
        Self {
            node,
            archive: Archive::default(),
            queue: VecDeque::new(),
            current: None,
        }
    }

    pub fn push(&mut self, agenda: &mut Agenda, disk: &mut Disk, now: Time, task: Task) {
        self.queue.push_back(task);
        self.begin_next(agenda, disk, now);
    }

    pub fn handle_done(&mut self, agenda: &mut Agenda, disk: &mut Disk) -> Vec<Report> {
        let Some((_, reports)) = self.current.take_if(|(at, _)| *at <= agenda.now()) else {
            return Vec::new();
        };
        disk.shelf.finish_task();
        self.begin_next(agenda, disk, agenda.now());
        reports
    }

    fn begin_next(&mut self, agenda: &mut Agenda, disk: &mut Disk, now: Time) {
        if self.current.is_none()
            && let Some(task) = self.queue.pop_front()
        {
            let reports = self.archive.perform(&mut disk.shelf, task);
            let effort = disk.shelf.take_effort();
            let at = now + TASK_COST + disk.time_for(effort.syncs, effort.bytes);
            self.current = Some((at, reports));
            agenda.plan(at, agenda::Event::Machine(self.node, Event::ArchiveDone));
        }
    }
}
