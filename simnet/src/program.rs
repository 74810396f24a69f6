//! What simulated tasks do, and the check that their output arrives exactly as written.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use banyan_api::stream::{Chunk, OutputChannel};
use banyan_base::cbor;
use banyan_sched::{AttemptId, JobId};
use bstr::{BString, ByteSlice};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The length of every line that a task writes, including the newline.
pub(crate) const LINE_BYTES: u64 = 40;
/// How long a spawned job outlasts the tasks of its parent.
pub(crate) const SPAWNED_JOB_TIME: Duration = Duration::from_millis(300);

/// The behaviour of each task of a job. It travels in the job's environment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// How long the task runs, unless a full output pipe blocks it.
    pub duration: Duration,
    /// How many lines the task writes, spread over `duration`. Each line has the job, attempt, rank and line
    /// number.
    pub lines: u64,
    /// The exit status of rank 0. The others exit with 0.
    pub status: u8,
    /// If set, rank 0 writes no lines of its own, and copies stdin to its output like `cat`. The client sends
    /// the lines that rank 0 would otherwise write.
    pub copies_input: bool,
    /// The task ignores every signal except SIGKILL.
    #[serde(rename = "is_stubborn")]
    pub ignores_signals: bool,
    /// The program cannot be found.
    pub is_missing: bool,
    /// The PMI fences that the task must complete before it exits.
    pub fences: Fences,
}

/// The PMI fences of a [`Program`]. After each fence, every rank checks some of the other ranks' values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fences {
    /// The number of fences. With 0, the program does not use PMI.
    pub count: u32,
    /// How many values each rank puts before each fence.
    pub keys: u32,
    /// The length of a value.
    pub value_bytes: usize,
    /// Whether the ranks use PMIx and not PMI. Only the first and the last fence are then of the whole job, and
    /// between them come `count` fences of some nodes, and a fetch.
    pub has_groups: bool,
    /// Whether the first rank spawns a job before its first fence. Only a program that uses PMI does.
    pub spawns: bool,
    /// Whether a program with groups asks to be told of lost ranks.
    pub is_fault_tolerant: bool,
}

impl Program {
    /// A program that runs for `duration`, writes `lines` lines and succeeds.
    pub fn lasting(duration: Duration, lines: u64) -> Self {
        Self {
            duration,
            lines,
            ..Self::default()
        }
    }

    /// A program that only goes through `fences` and exits.
    pub fn fencing(fences: Fences) -> Self {
        Self {
            fences,
            ..Self::default()
        }
    }

    pub(crate) fn output_bytes(&self) -> u64 {
        self.lines * LINE_BYTES
    }

    /// The size in bytes of the first `floor(lines × part / parts)` lines.
    pub(crate) fn partial_output_bytes(&self, part: u32, parts: u32) -> u64 {
        self.lines * u64::from(part) / u64::from(parts) * LINE_BYTES
    }

    /// Encodes the program as two letters for each byte of CBOR, since a variable cannot hold every byte.
    pub(crate) fn to_variable(&self) -> BString {
        cbor::encode(self)
            .iter()
            .flat_map(|byte| [b'a' + (byte >> 4), b'a' + (byte & 15)])
            .collect()
    }

    pub(crate) fn from_variable(text: &[u8]) -> Option<Self> {
        let digit = |letter: u8| letter.wrapping_sub(b'a') & 15;
        let (pairs, _) = text.as_chunks();
        let byte = |&[high, low]: &[u8; 2]| digit(high) << 4 | digit(low);
        cbor::decode(&Vec::from_iter(pairs.iter().map(byte))).ok()
    }
}

/// One task of one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TaskId {
    pub attempt: AttemptId,
    pub rank: u32,
}

impl TaskId {
    pub fn new(attempt: AttemptId, rank: u32) -> Self {
        Self { attempt, rank }
    }

    /// Every fourth rank writes to stderr, so that both channels are tested.
    pub fn channel(self) -> OutputChannel {
        if self.rank % 4 == 3 {
            OutputChannel::Stderr
        } else {
            OutputChannel::Stdout
        }
    }

    /// The bytes at `range` of the task's output. They depend only on the task's id, so a receiver can check
    /// what it gets.
    pub fn expected_output(self, range: Range<u64>) -> Bytes {
        let (AttemptId { job, number }, rank) = (self.attempt, self.rank);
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

    /// The task that wrote `line`, according to the line's first three fields.
    fn from_line(line: &[u8]) -> Option<Self> {
        let mut fields = line.to_str().ok()?.split(' ');
        let mut field = || u64::from_str_radix(fields.next()?, 16).ok();
        let (job, number, rank) = (JobId(field()?), field()? as u32, field()? as u32);
        Some(Self::new(AttemptId { job, number }, rank))
    }
}

/// How many bytes of each task's output a receiver has got. Adding bytes fails on a gap or a repeat.
#[derive(Debug, Default)]
pub(crate) struct ReceivedOutput {
    bytes: BTreeMap<TaskId, u64>,
    /// How many of the keepers' lines have said that the job is being stopped.
    pub stop_notices: usize,
    /// How many have said that it starts again.
    pub restart_notices: usize,
    /// How many have said that its grace period has begun.
    pub preemption_notices: usize,
    /// How many have said that the MPI ranks of a node are gone.
    pub shrink_notices: usize,
}

impl ReceivedOutput {
    pub fn bytes_of(&self, task: TaskId) -> u64 {
        self.bytes.get(&task).copied().unwrap_or(0)
    }

    pub fn total_bytes(&self) -> u64 {
        self.bytes.values().sum()
    }

    pub fn add_chunk(&mut self, attempt: AttemptId, chunk: &Chunk) -> Result<(), String> {
        let (rank, channel) = (chunk.task, chunk.channel);
        let task = TaskId { attempt, rank };
        let is_notice =
            is_preemption_notice(attempt.job, &chunk.bytes) || is_shrink_notice(&chunk.bytes);
        if channel == OutputChannel::Stderr && is_notice {
            return self.add_lines(attempt.job, &chunk.bytes);
        } else if channel != task.channel() {
            return Err(format!(
                "rank {rank} of {attempt} never wrote to {channel:?}"
            ));
        }
        self.add(task, &chunk.bytes)
    }

    /// Adds whole lines, which may come from any task of `job`, or be a keeper's notices about that job.
    pub fn add_lines(&mut self, job: JobId, lines: &[u8]) -> Result<(), String> {
        let [stop, restart] =
            ["is being stopped", "starts again"].map(|what| format!("banyan: job {job} {what}: "));
        for line in lines.lines_with_terminator() {
            if line.starts_with_str(&stop) {
                self.stop_notices += 1;
            } else if is_preemption_notice(job, line) {
                self.preemption_notices += 1;
            } else if is_shrink_notice(line) {
                self.shrink_notices += 1;
            } else if line.starts_with_str(&restart) {
                self.restart_notices += 1;
            } else {
                let task = TaskId::from_line(line).filter(|task| task.attempt.job == job);
                let foreign = || format!("no task of job {job} wrote {:?}", line.as_bstr());
                self.add(task.ok_or_else(foreign)?, line)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, task: TaskId, bytes: &[u8]) -> Result<(), String> {
        let offset = self.bytes.entry(task).or_default();
        let range = *offset..*offset + bytes.len() as u64;
        *offset = range.end;
        if task.expected_output(range.clone()) == bytes {
            return Ok(());
        }
        let TaskId { attempt, rank } = task;
        let start = bytes[..bytes.len().min(LINE_BYTES as usize)].as_bstr();
        Err(format!(
            "rank {rank} of {attempt} was at line {:x}, but went on with {start:?}",
            range.start / LINE_BYTES
        ))
    }
}

fn is_shrink_notice(line: &[u8]) -> bool {
    line.starts_with(b"banyan: ")
        && line.contains_str(" are gone, and the others may wait for them; ")
}

fn is_preemption_notice(job: JobId, line: &[u8]) -> bool {
    let rest = line.strip_prefix(b"banyan: job ");
    rest.is_some_and(|rest| rest.starts_with_str(format!("{job} is preempted by job ")))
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
        let mut output = ReceivedOutput::default();
        ranges
            .iter()
            .try_for_each(|range| output.add_lines(JobId(7), &TASK.expected_output(range.clone())))
    }

    #[test]
    fn received_output_rejects_gaps_and_repeats() {
        assert_eq!(check(&[0..80, 80..120]), Ok(()));
        assert!(check(&[0..80, 120..160]).is_err(), "a gap");
        assert!(check(&[0..80, 40..120]).is_err(), "a repeat");
    }
}
