//! A task's end of `PMI_FD`: it speaks PMI-1 as MPICH does, and checks every answer.

use std::collections::VecDeque;

use bstr::ByteSlice;
use bytes::Bytes;

use crate::program::{Fences, TaskId};

pub(crate) struct PmiClient {
    task: TaskId,
    size: u32,
    fences: Fences,
    /// How many fences it has entered.
    entered: u32,
    /// Requests yet to be written, and a part of each reply yet to come.
    unsent: Vec<String>,
    expected: VecDeque<String>,
}

impl PmiClient {
    pub fn new(task: TaskId, size: u32, fences: Fences) -> Self {
        let mut client = Self {
            task,
            size,
            fences,
            entered: 0,
            unsent: Vec::new(),
            expected: VecDeque::new(),
        };
        if fences.count > 0 {
            client.ask("init pmi_version=1 pmi_subversion=1", "rc=0");
            client.enter();
        }
        client
    }

    pub fn is_finished(&self) -> bool {
        self.expected.is_empty()
    }

    pub fn has_requests(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn take_requests(&mut self) -> impl Iterator<Item = Bytes> {
        self.unsent.drain(..).map(Bytes::from)
    }

    /// Fails unless these are the right replies.
    pub fn hear(&mut self, replies: &[u8]) -> Result<(), String> {
        for reply in replies.lines() {
            let expected = self.expected.pop_front();
            if expected.as_ref().is_none_or(|it| !reply.contains_str(it)) {
                let (task, reply) = (self.task, reply.as_bstr());
                return Err(format!("{task:?} was told {reply:?}, not {expected:?}"));
            }
            if reply.starts_with(b"cmd=barrier_out") {
                self.leave();
            }
        }
        Ok(())
    }

    fn enter(&mut self) {
        self.entered += 1;
        for index in 0..self.fences.keys {
            let (key, value) = self.entry(self.task.rank, index);
            self.ask(&format!("put key={key} value={value}"), "rc=0");
        }
        self.ask("barrier_in", "cmd=barrier_out rc=0");
    }

    /// Between them, the ranks read the first and the last key of every rank.
    fn leave(&mut self) {
        let Self { task, size, .. } = *self;
        if let Some(last) = self.fences.keys.checked_sub(1) {
            for (rank, index) in [((task.rank + 1) % size, 0), (size - 1 - task.rank, last)] {
                let (key, value) = self.entry(rank, index);
                self.ask(&format!("get key={key}"), &format!("value={value}"));
            }
        }
        match self.entered < self.fences.count {
            true => self.enter(),
            false => self.ask("finalize", "cmd=finalize_ack"),
        }
    }

    /// What a rank puts before the current fence.
    fn entry(&self, rank: u32, index: u32) -> (String, String) {
        let key = format!("{rank:x}-{:x}-{index:x}", self.entered);
        let attempt = self.task.attempt;
        let unit = format!("{key}.{}.{}/", attempt.job, attempt.number);
        let value = unit.chars().cycle().take(self.fences.value_bytes);
        (key, value.collect())
    }

    fn ask(&mut self, request: &str, reply: &str) {
        self.unsent.push(format!("cmd={request}\n"));
        self.expected.push_back(reply.into());
    }
}

#[cfg(test)]
mod tests {
    use banyan_sched::{AttemptId, JobId};

    use super::*;

    #[test]
    fn a_value_of_another_attempt_is_refused() {
        let read = |value: &str| {
            let attempt = AttemptId {
                job: JobId(7),
                number: 2,
            };
            let fences = Fences {
                count: 1,
                keys: 1,
                value_bytes: 9,
            };
            let mut client = PmiClient::new(TaskId { attempt, rank: 0 }, 1, fences);
            client.hear(format!("rc=0\nrc=0\ncmd=barrier_out rc=0\nvalue={value}\n").as_bytes())
        };
        assert_eq!(read("0-1-0.7.2"), Ok(()));
        assert!(read("0-1-0.7.1").is_err());
    }
}
