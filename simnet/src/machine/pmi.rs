//! Models a task's end of `PMI_FD`. It speaks PMI-1 as MPICH does, and checks every reply.

use std::collections::VecDeque;

use bstr::ByteSlice;
use bytes::Bytes;

use crate::program::{Fences, TaskId};

pub(crate) struct PmiClient {
    task: TaskId,
    size: u32,
    fences: Fences,
    /// How many fences the task has entered.
    fences_entered: u32,
    /// Requests that the keeper has not yet read.
    unsent: Vec<String>,
    /// For each reply that is still to come, a substring that the reply must contain.
    expected: VecDeque<String>,
}

impl PmiClient {
    pub fn new(task: TaskId, size: u32, fences: Fences) -> Self {
        let mut client = Self {
            task,
            size,
            fences,
            fences_entered: 0,
            unsent: Vec::new(),
            expected: VecDeque::new(),
        };
        if fences.count > 0 && !fences.has_groups {
            client.queue_request("init pmi_version=1 pmi_subversion=1", "rc=0");
            if fences.spawns && task.rank == 0 {
                client
                    .unsent
                    .push("mcmd=spawn\nnprocs=1\nexecname=child\nendcmd\n".into());
                client.expected.push_back("cmd=spawn_result rc=".into());
            } else {
                client.enter_fence();
            }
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

    /// Fails unless each line of `replies` is the expected one.
    pub fn handle_replies(&mut self, replies: &[u8]) -> Result<(), String> {
        for reply in replies.lines() {
            let expected = self.expected.pop_front();
            let is_in_reply = |substring: &String| reply.contains_str(substring);
            if !expected.as_ref().is_some_and(is_in_reply) {
                let (task, reply) = (self.task, reply.as_bstr());
                return Err(format!("{task:?} was told {reply:?}, not {expected:?}"));
            }
            if reply.starts_with(b"cmd=barrier_out") {
                self.leave_fence();
            } else if reply.starts_with(b"cmd=spawn_result") {
                self.enter_fence();
            }
        }
        Ok(())
    }

    fn enter_fence(&mut self) {
        self.fences_entered += 1;
        for index in 0..self.fences.keys {
            let (key, value) = self.key_and_value(self.task.rank, index);
            self.queue_request(&format!("put key={key} value={value}"), "rc=0");
        }
        self.queue_request("barrier_in", "cmd=barrier_out rc=0");
    }

    /// Reads two values: the first key of the next rank, and the last key of rank `size - 1 - rank`. So the
    /// first and last key of every rank are each read by some rank.
    fn leave_fence(&mut self) {
        let Self { task, size, .. } = *self;
        if let Some(last) = self.fences.keys.checked_sub(1) {
            for (rank, index) in [((task.rank + 1) % size, 0), (size - 1 - task.rank, last)] {
                let (key, value) = self.key_and_value(rank, index);
                self.queue_request(&format!("get key={key}"), &format!("value={value}"));
            }
        }
        match self.fences_entered < self.fences.count {
            true => self.enter_fence(),
            false => self.queue_request("finalize", "cmd=finalize_ack"),
        }
    }

    /// The `index`-th key and value that `rank` puts before the current fence.
    fn key_and_value(&self, rank: u32, index: u32) -> (String, String) {
        let key = format!("{rank:x}-{:x}-{index:x}", self.fences_entered);
        let attempt = self.task.attempt;
        let unit = format!("{key}.{}.{}/", attempt.job, attempt.number);
        let value = unit.chars().cycle().take(self.fences.value_bytes);
        (key, value.collect())
    }

    fn queue_request(&mut self, request: &str, reply: &str) {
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
                ..Fences::default()
            };
            let mut client = PmiClient::new(TaskId { attempt, rank: 0 }, 1, fences);
            client.handle_replies(
                format!("rc=0\nrc=0\ncmd=barrier_out rc=0\nvalue={value}\n").as_bytes(),
            )
        };
        assert_eq!(read("0-1-0.7.2"), Ok(()));
        assert!(read("0-1-0.7.1").is_err());
    }
}
