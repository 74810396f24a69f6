//! The records of ended jobs, and their encoding in the blob of a history segment.

use std::sync::Arc;

use banyan_base::cbor;
use banyan_sched::{Event, Job, JobId, JobSpec, Process, ResourceRequest, RetiredJob, User};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::output::JobOutput;

/// A longer record is truncated, so that its segment fits in a frame.
const MAX_RECORD_BYTES: usize = 384 << 10;
const TRUNCATED_COMMAND_BYTES: usize = 4 << 10;
/// The most bytes that come before a record in its blob.
const HEADER_BYTES: usize = 5;

/// An ended job that has left the job table.
pub struct JobRecord {
    /// The job's id.
    pub id: JobId,
    /// The job's outcome and events.
    pub job: Job,
    /// What the job ran, and what it asked for.
    pub spec: Arc<JobSpec>,
    /// The user who submitted the job.
    pub user: User,
    /// The job's stored output. Long output stays in `State::output`, which takes precedence.
    pub(crate) output: Option<JobOutput>,
    /// The record's place in its segment. An evicted record leaves an empty one behind, so that a listing
    /// can continue from a place.
    pub(crate) position: usize,
}

/// A [`JobRecord`] as it is encoded.
#[derive(Serialize, Deserialize)]
struct StoredRecord {
    id: JobId,
    job: Job,
    /// `None` if both are the same as in the previous record, as is usual within an array.
    #[serde(rename = "asked", default, skip_serializing_if = "Option::is_none")]
    spec_and_user: Option<(Arc<JobSpec>, User)>,
    #[serde(rename = "log", default, skip_serializing_if = "Option::is_none")]
    output: Option<JobOutput>,
}

/// Encodes the records of one segment.
#[derive(Default)]
pub(super) struct RecordWriter {
    pub records: Vec<Bytes>,
    pub bytes: usize,
    /// The spec and user of the previous record.
    last: Option<(Arc<JobSpec>, User)>,
}

impl RecordWriter {
    /// Appends a record, and returns the bytes that it adds to the blob.
    pub fn push(&mut self, retired: RetiredJob, output: Option<JobOutput>) -> usize {
        let spec_and_user = Some((retired.spec, retired.user));
        let mut stored = StoredRecord {
            id: retired.id,
            job: retired.job,
            spec_and_user: spec_and_user.filter(|current| self.last.as_ref() != Some(current)),
            output,
        };
        let mut record = cbor::encode(&stored);
        if record.len() > MAX_RECORD_BYTES {
            stored.truncate();
            record = cbor::encode(&stored);
        }
        self.last = stored.spec_and_user.or(self.last.take());
        let bytes = record.len();
        self.bytes += bytes;
        self.records.push(record);
        bytes + HEADER_BYTES
    }
}

impl StoredRecord {
    /// Shrinks the record, keeping only what a listing shows and the first bytes of the command.
    fn truncate(&mut self) {
        let events = &mut self.job.events;
        let last_start = events
            .iter()
            .rposition(|(_, event)| matches!(event, Event::Start { .. }));
        let mut indices = 0..;
        events.retain(|(_, event)| {
            indices.next() == last_start
                || matches!(event, Event::Submit | Event::Resize { .. } | Event::End)
        });
        let Some((spec, _)) = &mut self.spec_and_user else {
            return;
        };
        let mut room = TRUNCATED_COMMAND_BYTES;
        let command = spec.process.command.iter().map_while(|word| {
            let kept = word[..word.len().min(room.checked_sub(1)?)].into();
            room = room.saturating_sub(word.len() + 1);
            Some(kept)
        });
        *spec = Arc::new(JobSpec {
            name: spec.name.clone(),
            labels: spec.labels.clone(),
            kind: spec.kind,
            request: ResourceRequest {
                nodes: spec.request.nodes,
                tasks: spec.request.tasks,
                tasks_per_node: spec.request.tasks_per_node,
                cpus_per_task: spec.request.cpus_per_task,
                ..ResourceRequest::default()
            },
            partitions: spec.partitions.clone(),
            time_limit: spec.time_limit,
            process: Process {
                command: command.chain(["...".into()]).collect(),
                label: spec.process.label,
                ..Process::default()
            },
            ..JobSpec::default()
        });
    }
}

pub(super) fn decode_records(records: &[Bytes]) -> Option<Vec<JobRecord>> {
    let mut last = None;
    let present = (records.iter().enumerate()).filter(|(_, bytes)| !bytes.is_empty());
    let records = present.map(|(position, bytes)| {
        let stored: StoredRecord = cbor::decode(bytes).ok()?;
        last = stored.spec_and_user.or(last.take());
        let (spec, user) = last.clone()?;
        Some(JobRecord {
            id: stored.id,
            job: stored.job,
            spec,
            user,
            output: stored.output,
            position,
        })
    });
    records.collect()
}
