//! What simulated tasks do, and the check that their output arrives as they wrote it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use banyan_api::stream::{Channel, Chunk};
use banyan_overlay::frame;
use banyan_sched::{AttemptId, JobId};
use bstr::{BString, ByteSlice};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub(crate) const LINE_BYTES: u64 = 40;

/// The behaviour of each task of a job. It travels in the job's environment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// How long it runs, unless its output holds it up.
    pub duration: Duration,
    /// How many lines it writes, spread over that time. Each says who wrote it, and its number.
    pub lines: u64,
    /// The exit status of rank 0. The others exit with 0.
    pub status: u8,
    /// Rank 0 copies its input instead, which the client feeds with those same lines.
    pub copies_input: bool,
    /// Only SIGKILL ends it.
    pub is_stubborn: bool,
    /// The program cannot be found.
    pub is_missing: bool,
    /// What it does through PMI, before it may end.
    pub fences: Fences,
}

/// The fences of a [`Program`]. After each, every rank checks some values of the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fences {
    /// How many. With none, it does not use PMI.
    pub count: u32,
    /// How many values each rank puts before each.
    pub keys: u32,
    /// The length of a value.
    pub value_bytes: usize,
}

impl Program {
    /// One that runs for `duration`, writes `lines` lines and succeeds.
    pub fn lasting(duration: Duration, lines: u64) -> Self {
        Self {
            duration,
            lines,
            ..Self::default()
        }
    }

    /// One that only meets the other ranks.
    pub fn fencing(fences: Fences) -> Self {
        Self {
            fences,
            ..Self::default()
        }
    }

    pub(crate) fn output_bytes(&self) -> u64 {
        self.lines * LINE_BYTES
    }

    /// The bytes of the first `part` of `parts` of its lines.
    pub(crate) fn share_bytes(&self, part: u32, parts: u32) -> u64 {
        self.lines * u64::from(part) / u64::from(parts) * LINE_BYTES
    }

    /// As text, since a variable cannot hold every byte.
    pub(crate) fn to_variable(&self) -> BString {
        frame::encode(self)
            .iter()
            .flat_map(|byte| [b'a' + (byte >> 4), b'a' + (byte & 15)])
            .collect()
    }

    pub(crate) fn from_variable(text: &[u8]) -> Option<Self> {
        let digit = |letter: u8| letter.wrapping_sub(b'a') & 15;
        let bytes: Vec<_> = text
            .as_chunks()
            .0
            .iter()
            .map(|&[high, low]| digit(high) << 4 | digit(low))
            .collect();
        frame::decode(&bytes).ok()
    }
}

/// One task of one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TaskId {
    pub attempt: AttemptId,
    pub rank: u32,
}

impl TaskId {
    pub fn channel(self) -> Channel {
        if self.rank % 4 == 3 {
            Channel::Stderr
        } else {
            Channel::Stdout
        }
    }

    /// That part of all that the task ever writes.
    pub fn text(self, range: Range<u64>) -> Bytes {
        let Self {
            attempt: AttemptId { job, number },
            rank,
        } = self;
        let mut line = format!("{:016x} {number:02x} {rank:08x} 0000000000\n", job.0).into_bytes();
        let lines = range.start / LINE_BYTES..range.end.div_ceil(LINE_BYTES);
        let mut text = Vec::with_capacity(((lines.end - lines.start) * LINE_BYTES) as usize);
        for number in lines {
            for (place, digit) in line.iter_mut().rev().skip(1).take(10).enumerate() {
                *digit = b"0123456789abcdef"[(number >> (4 * place)) as usize & 15];
            }
            text.extend_from_slice(&line);
        }
        let skipped = (range.start % LINE_BYTES) as usize;
        Bytes::from(text).slice(skipped..skipped + (range.end - range.start) as usize)
    }

    /// Who wrote a line that starts like this.
    fn of_line(line: &[u8]) -> Option<Self> {
        let mut fields = line
            .to_str()
            .ok()?
            .split(' ')
            .map(|field| u64::from_str_radix(field, 16).ok());
        let attempt = AttemptId {
            job: JobId(fields.next()??),
            number: fields.next()?? as u32,
        };
        Some(Self {
            attempt,
            rank: fields.next()?? as u32,
        })
    }
}

/// How much of each task's output a receiver has had, with no gap and no repeat.
#[derive(Debug, Default)]
pub(crate) struct Transcript(BTreeMap<TaskId, u64>);

impl Transcript {
    pub fn bytes_of(&self, task: TaskId) -> u64 {
        self.0.get(&task).copied().unwrap_or(0)
    }

    pub fn total_bytes(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn add_chunk(&mut self, attempt: AttemptId, chunk: &Chunk) -> Result<(), String> {
        let task = TaskId {
            attempt,
            rank: chunk.task,
        };
        if chunk.channel != task.channel() {
            return Err(format!(
                "rank {} of {attempt} never wrote to {:?}",
                task.rank, chunk.channel
            ));
        }
        self.add(task, &chunk.bytes)
    }

    /// Adds whole lines, of any tasks of `job`.
    pub fn add_lines(&mut self, job: JobId, lines: &[u8]) -> Result<(), String> {
        lines.lines_with_terminator().try_for_each(|line| {
            let task = TaskId::of_line(line).filter(|task| task.attempt.job == job);
            self.add(
                task.ok_or_else(|| format!("no task of job {job} wrote {:?}", line.as_bstr()))?,
                line,
            )
        })
    }

    fn add(&mut self, task: TaskId, bytes: &[u8]) -> Result<(), String> {
        let offset = self.0.entry(task).or_default();
        let range = *offset..*offset + bytes.len() as u64;
        *offset = range.end;
        if task.text(range.clone()) == bytes {
            return Ok(());
        }
        let (rank, attempt, start) = (
            task.rank,
            task.attempt,
            bytes[..bytes.len().min(LINE_BYTES as usize)].as_bstr(),
        );
        Err(format!(
            "rank {rank} of {attempt} was at line {:x}, but went on with {start:?}",
            range.start / LINE_BYTES
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TASK: TaskId = TaskId {
        attempt: AttemptId {
            job: JobId(7),
            number: 2,
        },
        rank: 1,
    };

    fn check(ranges: &[Range<u64>]) -> Result<(), String> {
        let mut transcript = Transcript::default();
        ranges
            .iter()
            .try_for_each(|range| transcript.add_lines(JobId(7), &TASK.text(range.clone())))
    }

    #[test]
    fn a_transcript_takes_only_what_comes_next() {
        assert_eq!(check(&[0..80, 80..120]), Ok(()));
        assert!(check(&[0..80, 120..160]).is_err(), "a gap");
        assert!(check(&[0..80, 40..120]).is_err(), "a repeat");
    }
}
