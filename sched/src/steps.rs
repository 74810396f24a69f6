//! The record of the jobs that ran inside a `batch` or `alloc` job. It stays with that job, and goes into the
//! history.

use std::ops::Range;
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::footprint::STRING_OVERHEAD_BYTES;
use crate::{Exit, FailureCause, JobState, Timestamp, Usage};

/// The largest [footprint](StepLog::footprint) of one job's log. About 100 usual steps fit.
pub const MAX_STEP_LOG_BYTES: u64 = 32 << 10;
/// The longest text in a record. [`StepLog::insert`] cuts longer ones.
const MAX_TEXT_BYTES: usize = 256;
/// What a record counts for, in addition to its texts.
const RECORD_BYTES: u64 = 128;
/// The footprint of a record whose four texts are as long as they may be.
const MAX_RECORD_BYTES: u64 = RECORD_BYTES + 4 * (STRING_OVERHEAD_BYTES + MAX_TEXT_BYTES as u64);
/// The start of the year 9999. Calendars end soon after that.
const LAST_TIME: Timestamp = Timestamp(253_370_764_800_000_000);

/// One step, or any other job of the instance inside a job.
///
/// Many jobs have many records, so the stored names are single letters.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepRecord {
    /// The number after the dot of the step's id.
    #[serde(rename = "i")]
    pub number: u64,
    /// For a member of an array: the array's step number, and the member's index.
    #[serde(rename = "a")]
    pub array: Option<(u64, u32)>,
    /// The step's name.
    #[serde(rename = "j")]
    pub name: String,
    /// The step's command, as a shell would take it.
    #[serde(rename = "k")]
    pub command: String,
    /// How many nodes the step has.
    #[serde(rename = "n")]
    pub nodes: u32,
    /// Those nodes, as a hostlist. Empty if the hostlist is longer than 256 bytes.
    #[serde(rename = "l")]
    pub nodelist: String,
    /// How many tasks the step has.
    #[serde(rename = "t")]
    pub tasks: u32,
    /// The cores that the step held on all its nodes. A step with `--overlap` holds none, and has those of its
    /// tasks here.
    #[serde(rename = "c")]
    pub cores: u64,
    /// When the step was submitted.
    #[serde(rename = "q")]
    pub submitted: Timestamp,
    /// When the step started.
    #[serde(rename = "b")]
    pub began: Option<Timestamp>,
    /// When the step ended.
    #[serde(rename = "e")]
    pub ended: Option<Timestamp>,
    /// For how many seconds the step has been suspended with its job. Only a view of the log has this.
    #[serde(rename = "p")]
    pub suspended_seconds: u32,
    /// The step's state.
    #[serde(rename = "s")]
    pub state: JobState,
    /// Why the step failed.
    #[serde(rename = "w")]
    pub cause: Option<FailureCause>,
    /// What went wrong, as a phrase.
    #[serde(rename = "r")]
    pub reason: Option<String>,
    /// The worst exit of any task.
    #[serde(rename = "x")]
    pub exit: Option<Exit>,
    /// What the tasks used.
    #[serde(rename = "u")]
    pub usage: Usage,
    /// Where the step's output went, if to files. Left out if a path is longer than 256 bytes.
    #[serde(rename = "f")]
    pub files: Option<Box<StepFiles>>,
}

/// What the names of a step's output files follow from.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepFiles {
    /// The step's [working directory](crate::Process::directory).
    #[serde(rename = "d")]
    pub directory: BString,
    /// The pattern for standard output.
    #[serde(rename = "o")]
    pub output: Option<BString>,
    /// The pattern for standard error.
    #[serde(rename = "e")]
    pub error: Option<BString>,
    /// Whether symbols such as `%j` stand for the inner job itself, and not for the enclosing job.
    #[serde(rename = "w")]
    pub has_own_id: bool,
}

impl StepFiles {
    fn lengths(&self) -> impl Iterator<Item = usize> {
        let paths = self
            .output
            .iter()
            .chain(&self.error)
            .chain([&self.directory]);
        paths.map(|path| path.len())
    }
}

impl StepRecord {
    /// Whether the step has ended without completing.
    pub fn has_failed(&self) -> bool {
        self.state.has_ended() && self.state != JobState::Completed
    }

    fn footprint(&self) -> u64 {
        let texts = [&self.name, &self.command, &self.nodelist];
        let lengths = texts.into_iter().chain(&self.reason).map(String::len);
        let lengths = lengths.chain(self.files.iter().flat_map(|files| files.lengths()));
        RECORD_BYTES
            + lengths
                .map(|length| STRING_OVERHEAD_BYTES + length as u64)
                .sum::<u64>()
    }

    /// Whether the texts are as [`Self::cut_texts`] leaves them, and the times are dates.
    fn is_valid(&self) -> bool {
        let mut cut = self.clone();
        cut.cut_texts();
        let mut times = [self.submitted]
            .into_iter()
            .chain(self.began)
            .chain(self.ended);
        cut == *self && times.all(|time| (Timestamp(0)..LAST_TIME).contains(&time))
    }

    fn cut_texts(&mut self) {
        (self.files).take_if(|files| files.lengths().any(|length| length > MAX_TEXT_BYTES));
        // Part of a hostlist would be no hostlist.
        if self.nodelist.len() > MAX_TEXT_BYTES || self.nodelist.contains(char::is_control) {
            self.nodelist.clear();
        }
        for text in [&mut self.name, &mut self.command]
            .into_iter()
            .chain(&mut self.reason)
        {
            if text.len() > MAX_TEXT_BYTES {
                text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES - 3));
                text.push_str("...");
            }
        }
    }
}

/// The totals over all steps of a job, and the records of as many steps as fit. It covers all attempts of the
/// job.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepLog {
    /// The lowest step number that has not been given out. The job's next attempt continues from here.
    pub next: u64,
    /// Numbers below this one may be given out before the next report. If the attempt ends without another
    /// report, they are skipped, so that no two steps have the same id.
    pub reserved: u64,
    /// The steps with lower numbers belong to attempts that have ended, so only this log knows of them.
    pub first_current: u64,
    /// How many steps have ended.
    pub ended: u64,
    /// How many of those did not complete.
    pub failed: u64,
    /// What the steps that have ended have used.
    pub usage: Usage,
    /// The records, in the order of their numbers.
    pub records: Vec<StepRecord>,
}

impl StepLog {
    /// The estimated memory of the log, in bytes.
    pub fn footprint(&self) -> u64 {
        self.records.iter().map(StepRecord::footprint).sum()
    }

    /// Whether [`Self::insert`] may store this step's record. That does not depend on the record's texts. If not, the
    /// step's command need not be looked up.
    pub fn keeps(&self, record: &StepRecord) -> bool {
        self.footprint() + MAX_RECORD_BYTES <= MAX_STEP_LOG_BYTES
            || (self.records.iter()).any(|other| {
                other.number == record.number || keep_order(other) > keep_order(record)
            })
    }

    /// Adds or replaces a step's record. A step that has ended counts toward the totals, so insert it only
    /// once. If the log is full, it keeps the earliest steps that failed, and then the earliest others.
    pub fn insert(&mut self, record: StepRecord) {
        self.next = self.next.max(record.number.saturating_add(1));
        if record.state.has_ended() {
            self.ended = self.ended.saturating_add(1);
            self.failed = self.failed.saturating_add(record.has_failed().into());
            self.usage.add(record.usage);
        }
        self.store(record);
    }

    /// Adds the log of a later attempt that began with an empty log.
    pub(crate) fn append(&mut self, later: &Self) {
        self.next = self.next.max(later.next);
        self.ended = self.ended.saturating_add(later.ended);
        self.failed = self.failed.saturating_add(later.failed);
        self.usage.add(later.usage);
        (later.records.iter().cloned()).for_each(|record| self.store(record));
    }

    fn store(&mut self, mut record: StepRecord) {
        if !self.keeps(&record) {
            return;
        }
        record.cut_texts();
        match (self.records).binary_search_by_key(&record.number, |other| other.number) {
            Ok(position) => self.records[position] = record,
            Err(position) => self.records.insert(position, record),
        }
        self.shrink_to(MAX_STEP_LOG_BYTES);
    }

    /// Drops records, in the order that [`Self::insert`] gives, until the footprint is at most `bytes`.
    pub(crate) fn shrink_to(&mut self, bytes: u64) {
        let mut footprint = self.footprint();
        while footprint > bytes
            && let Some(position) =
                (0..self.records.len()).max_by_key(|&position| keep_order(&self.records[position]))
        {
            footprint -= self.records.remove(position).footprint();
        }
    }

    /// Sets each step's `suspended_seconds` from the periods for which the job was suspended.
    pub fn count_suspensions(&mut self, periods: &[Range<Timestamp>]) {
        for record in &mut self.records {
            let overlap = |period: &Range<Timestamp>| {
                let end = record
                    .ended
                    .map_or(period.end, |ended| ended.min(period.end));
                Some(end.since(record.began?.max(period.start)))
            };
            let time: Duration = periods.iter().filter_map(overlap).sum();
            record.suspended_seconds = time.as_secs_f64().round() as u32;
        }
    }

    /// The highest peak of memory among the recorded steps of the current attempt.
    pub(crate) fn current_peak_kib(&self) -> u64 {
        let current = self
            .records
            .iter()
            .filter(|step| step.number >= self.first_current);
        current.map(|step| step.usage.peak_kib).max().unwrap_or(0)
    }

    /// Ends the steps that were still running when their instance went away, at the end of an attempt.
    pub(crate) fn end_running(&mut self, now: Timestamp) {
        self.next = self.next.max(std::mem::take(&mut self.reserved));
        self.first_current = self.next;
        for record in &mut self.records {
            if !record.state.has_ended() {
                (record.state, record.ended) = (JobState::Cancelled, Some(now));
                self.ended = self.ended.saturating_add(1);
                self.failed = self.failed.saturating_add(1);
            }
        }
    }

    /// Refuses a log that no series of calls of [`Self::insert`] gives.
    pub fn check(&self) -> Result<(), String> {
        if self.footprint() > MAX_STEP_LOG_BYTES {
            Err(format!(
                "a job's steps take at most {MAX_STEP_LOG_BYTES} bytes"
            ))
        } else if !(self.records).is_sorted_by(|a, b| a.number < b.number)
            || (self.records.last()).is_some_and(|last| last.number >= self.next)
            || self.first_current > self.next
            || self.next.max(self.reserved) >= crate::JobId::FIRST_UNLISTED.0 / 2
        {
            Err("the numbers of a job's steps are out of order, or too large".into())
        } else if self.failed > self.ended {
            Err("more of a job's steps have failed than have ended".into())
        } else if let Some(record) = self.records.iter().find(|record| !record.is_valid()) {
            Err(format!(
                "step {} has a text or a time that no step can have",
                record.number
            ))
        } else {
            Ok(())
        }
    }
}

/// Of two records, a full log keeps the one for which this is lower.
fn keep_order(record: &StepRecord) -> (bool, u64) {
    (!record.has_failed(), record.number)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn ended(number: u64, has_failed: bool, command: &str) -> StepRecord {
        StepRecord {
            number,
            command: command.into(),
            state: if has_failed {
                JobState::Failed
            } else {
                JobState::Completed
            },
            usage: Usage {
                cpu_us: 2,
                peak_kib: number,
            },
            ..StepRecord::default()
        }
    }

    #[test]
    fn a_full_log_keeps_the_totals_the_failures_and_the_first_steps() {
        let mut log = StepLog::default();
        (0..10_000).for_each(|number| log.insert(ended(number, number % 4000 == 3999, "./step")));
        assert_eq!((log.next, log.ended, log.failed), (10_000, 10_000, 2));
        assert_eq!((log.usage.cpu_us, log.usage.peak_kib), (20_000, 9_999));
        let numbers = Vec::from_iter(log.records.iter().map(|record| record.number));
        let (first, failures) = numbers.split_at(numbers.len() - 2);
        assert!(first.len() > 100 && first.iter().copied().eq(0..first.len() as u64));
        assert_eq!(failures, [3999, 7999]);
    }

    #[test]
    fn the_numbers_that_the_last_report_reserved_are_skipped() {
        let mut log = StepLog::default();
        log.insert(ended(6, false, ""));
        log.reserved = 2007;
        log.end_running(Timestamp::default());
        assert_eq!((log.next, log.first_current, log.reserved), (2007, 2007, 0));
    }

    #[test]
    fn a_log_that_no_steps_could_give_is_refused() {
        let changes: [fn(&mut StepLog); 7] = [
            |log| log.records[0].name = "x".repeat(MAX_TEXT_BYTES + 1),
            |log| log.records[0].nodelist = "n\x1b".into(),
            |log| log.records[0].files.get_or_insert_default().directory = vec![b'/'; 300].into(),
            |log| log.records[0].began = Some(Timestamp(i64::MIN)),
            |log| log.records[0].ended = Some(Timestamp(i64::MAX)),
            |log| log.first_current = 2,
            |log| log.failed = 2,
        ];
        for change in changes {
            let mut log = StepLog::default();
            log.insert(ended(0, true, "./step"));
            assert_eq!(log.check(), Ok(()));
            change(&mut log);
            assert!(log.check().is_err(), "{log:?}");
        }
    }

    proptest! {
        #[test]
        fn a_log_stays_valid(steps in prop::collection::vec((0..300_u64, any::<bool>(), "é{0,400}"), 0..150)) {
            let mut log = StepLog::default();
            for (number, has_failed, command) in steps {
                let (kept, earlier) = (log.keeps(&ended(number, has_failed, "")), log.records.clone());
                log.insert(ended(number, has_failed, &command));
                prop_assert!(kept || log.records == earlier);
                prop_assert_eq!(log.check(), Ok(()));
            }
        }
    }
}
