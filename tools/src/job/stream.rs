//! `submit --from`: submits a job for each line of JSON, as the lines arrive.
//!
//! Only one call is in flight at a time, so that ids follow the order of the lines. Each call carries the
//! lines that arrived during the previous call.

use std::collections::VecDeque;
use std::sync::Arc;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::{MAX_CALL_BYTES, MAX_SUBMISSIONS};
use banyan_base::cbor;
use banyan_jobspec::json::IdJson;
use banyan_jobspec::lines::{Line, Reader};
use banyan_jobspec::{SubmitMode, time_spec};
use banyan_sched::{JobId, JobSelector};
use serde::{Serialize, Serializer};
use tokio::sync::mpsc;

use super::control;
use super::submit::describe_dry_run;
use crate::failure::{Failure, Outcome};
use crate::{calls, console, runtime};

/// Half of the limit on a call's size, which leaves room for what the submit hook adds to each job.
const MAX_BATCH_BYTES: usize = MAX_CALL_BYTES / 2;

/// What became of one line. With `--json` the fields are printed, and scripts rely on their keys: none may be
/// renamed or removed.
#[derive(Serialize)]
#[serde(untagged)]
enum LineResult {
    Queued {
        #[serde(serialize_with = "serialize_id")]
        id: JobId,
    },
    Tested {
        estimated_start: Option<f64>,
        #[serde(skip)]
        description: String,
    },
    Refused {
        error: String,
    },
}

fn serialize_id<S: Serializer>(id: &JobId, serializer: S) -> Result<S::Ok, S::Error> {
    IdJson::from(*id).serialize(serializer)
}

/// A line of output with `--json`.
#[derive(Serialize)]
struct LineJson {
    line: u64,
    #[serde(flatten)]
    result: LineResult,
}

#[derive(Default)]
struct SubmitTotals {
    queued: u64,
    refused: u64,
    /// The queued jobs whose lines ask for `--wait`.
    awaited: Vec<JobSelector>,
}

/// Submits all lines of `reader`, and prints each one's result. Fails if any line was refused.
pub async fn submit(mut client: Client, reader: Reader, as_json: bool) -> Outcome {
    let mut lines = spawn_reader(reader)?;
    let (mut arrived, mut totals) = (VecDeque::new(), SubmitTotals::default());
    loop {
        if arrived.is_empty() {
            arrived.extend(lines.recv().await);
        }
        let room = MAX_SUBMISSIONS - arrived.len();
        arrived.extend(std::iter::from_fn(|| lines.try_recv().ok()).take(room));
        let batch = Vec::from_iter(arrived.drain(..batch_size(&arrived)));
        let (Some(first), Some(last)) = (batch.first(), batch.last()) else {
            break;
        };
        let (first, last) = (first.number, last.number);
        let results = send(&mut client, &batch).await;
        let results = results.map_err(|error| interrupted_failure(&error, first, last))?;
        totals.report(&batch, results, as_json).map_err(|_| {
            Failure::new(format!(
                "the lines up to {last} are submitted, but their ids could not be written to standard output"
            ))
        })?;
    }
    let waited = control::wait_for_all(&mut client, &totals.awaited).await;
    if totals.refused == 0 {
        return waited;
    }
    let _ = waited.map_err(Failure::report);
    Err(Failure::new(format!(
        "{} refused, and {} queued",
        banyan_sched::count(totals.refused, "line"),
        banyan_sched::count(totals.queued, "job"),
    )))
}

/// Reads on a thread, so that lines are parsed while a call is in flight. The process exits without
/// waiting for that thread.
fn spawn_reader(mut reader: Reader) -> Outcome<mpsc::Receiver<Line>> {
    let (sender, lines) = mpsc::channel(MAX_SUBMISSIONS);
    let read = move || reader.all(|line| sender.blocking_send(line).is_ok());
    runtime::spawn_thread(read)?;
    Ok(lines)
}

/// How many lines from the front go into the next call. Their jobs must fit in `MAX_BATCH_BYTES`, and inherit
/// the same environment and limits. An invalid line or a `--test-only` line is a batch by itself.
fn batch_size(lines: &VecDeque<Line>) -> usize {
    let Some(Ok(first)) = lines.front().map(|line| &line.job) else {
        return lines.len().min(1);
    };
    let mut bytes = cbor::encoded_size(&*first.inherited) + first.encoded_bytes;
    let fits = |line: &&Line| {
        line.job.as_ref().is_ok_and(|job| {
            bytes += job.encoded_bytes;
            bytes <= MAX_BATCH_BYTES
                && Arc::ptr_eq(&job.inherited, &first.inherited)
                && ![first.mode, job.mode].contains(&SubmitMode::TestOnly)
        })
    };
    1 + lines.iter().skip(1).take_while(fits).count()
}

/// Returns a result for each line of `batch`, which must not be empty.
async fn send(client: &mut Client, batch: &[Line]) -> Result<Vec<LineResult>, Error> {
    let refused = |error| LineResult::Refused { error };
    let results = match &batch[0].job {
        Err(message) => return Ok(vec![refused(message.clone())]),
        Ok(job) if job.mode == SubmitMode::TestOnly => {
            let tested = client.dry_run(job.submission.clone()).await;
            tested.map(|job| {
                vec![LineResult::Tested {
                    estimated_start: job.estimated_start.map(time_spec::unix_seconds),
                    description: describe_dry_run(&job),
                }]
            })
        }
        Ok(first) => {
            let jobs = batch.iter().flat_map(|line| &line.job);
            let jobs = Vec::from_iter(jobs.map(|job| &job.submission));
            let ids = client.submit_all((*first.inherited).clone(), &jobs).await;
            let result = |id: Result<_, _>| id.map_or_else(refused, |id| LineResult::Queued { id });
            ids.map(|ids| ids.into_iter().map(result).collect())
        }
    };
    match results {
        // After these errors it is certain that no job was queued, so each line counts as refused.
        Err(error) if matches!(error, Error::TooLarge(_)) || calls::is_refusal(&error) => {
            Ok(batch.iter().map(|_| refused(error.to_string())).collect())
        }
        results => results,
    }
}

/// The failure for a call with the lines `first..=last` that got no result.
fn interrupted_failure(error: &Error, first: u64, last: u64) -> Failure {
    Failure::new(match error {
        Error::NoAgent { .. } | Error::NotServed(_) => {
            format!("nothing from line {first} on is queued: {error}")
        }
        _ => format!(
            "lines {first} to {last} may or may not be queued, and no later line is: {error}"
        ),
    })
}

impl SubmitTotals {
    fn report(&mut self, batch: &[Line], results: Vec<LineResult>, as_json: bool) -> Outcome {
        let mut text = String::new();
        for (Line { number, job }, result) in batch.iter().zip(results) {
            if let (LineResult::Queued { id }, Ok(job)) = (&result, job) {
                self.queued += 1;
                if job.mode == SubmitMode::QueueAndWait {
                    self.awaited.push((*id).into());
                }
            }
            self.refused += u64::from(matches!(result, LineResult::Refused { .. }));
            let remark = match result {
                _ if as_json => {
                    let line = *number;
                    text += &(serde_json::to_string(&LineJson { line, result })? + "\n");
                    continue;
                }
                LineResult::Queued { id } => {
                    text += &format!("{id}\n");
                    continue;
                }
                LineResult::Tested { description, .. } => description,
                LineResult::Refused { error } => error,
            };
            // Flush first, so that results stay in line order if both streams go to the same place.
            console::print(std::mem::take(&mut text))?;
            console::warn(&format!("line {number}: {remark}"));
        }
        console::print(text)
    }
}
