//! Delta encoding for lists: each item is written as its difference from the previous one.
//!
//! Neighbouring jobs are much alike, and a listing may have hundreds of thousands of them. So each item is a
//! map with only the fields that have changed. The first item is compared with the default value.

use std::sync::Arc;
use std::time::Duration;

use banyan_base::cbor;
use banyan_sched::{
    AttemptRecord, BillingWeights, Exit, FailureCause, GroupRole, JobId, JobKind, JobState, Labels,
    MailRequest, Preemption, PriorityFactors, ResourceRequest, Role, StepLog, Timestamp, Usage,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::message::Page;
use crate::report::{Amounts, JobExtras, JobPaths, JobReport, WaitReason};
use crate::view::{JobChange, JobInfo};

/// An upper bound on the encoded size of one field's name and value, not counting the contents of a string.
const FIELD_BYTES: usize = 48;

/// Deserializes a field and wraps it in `Some`, so that a null value can be told from an absent field.
fn deserialize_some<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// An item of a delta-encoded list.
pub trait Differing: Clone + Default {
    /// The fields in which one item differs from another.
    type Delta: Serialize + for<'de> Deserialize<'de>;

    /// The fields in which this item differs from `before`.
    fn delta(&self, before: &Self) -> Self::Delta;

    /// Turns this item into the next one, by applying that item's delta.
    fn advance(&mut self, delta: Self::Delta);

    /// An upper bound on the encoded size of this item when it follows `before`.
    fn bytes_after(&self, before: &Self) -> usize;
}

/// A field whose encoded size has no small bound.
trait Text {
    /// An upper bound on what the field's value adds to [`FIELD_BYTES`].
    fn text_bytes(&self) -> usize;
}

impl Text for String {
    fn text_bytes(&self) -> usize {
        self.len()
    }
}

impl Text for Option<String> {
    fn text_bytes(&self) -> usize {
        self.as_ref().map_or(0, String::len)
    }
}

impl Text for Labels {
    fn text_bytes(&self) -> usize {
        self.texts().map(|text| FIELD_BYTES + text.len()).sum()
    }
}

impl<T: Serialize> Text for Arc<T> {
    fn text_bytes(&self) -> usize {
        cbor::encoded_size(self)
    }
}

impl<T: Serialize> Text for Option<Arc<T>> {
    fn text_bytes(&self) -> usize {
        cbor::encoded_size(self)
    }
}

impl<T: Serialize> Text for Vec<T> {
    fn text_bytes(&self) -> usize {
        cbor::encoded_size(self)
    }
}

impl Text for Option<Amounts> {
    fn text_bytes(&self) -> usize {
        cbor::encoded_size(self)
    }
}

impl Text for Option<Preemption> {
    fn text_bytes(&self) -> usize {
        cbor::encoded_size(self)
    }
}

impl Text for BillingWeights {
    fn text_bytes(&self) -> usize {
        cbor::encoded_size(self)
    }
}

impl Text for Option<PriorityFactors> {
    fn text_bytes(&self) -> usize {
        cbor::encoded_size(self)
    }
}

/// Implements [`Differing`] for a struct, given all its fields. `texts` names the fields that hold strings.
macro_rules! differing {
    ($item:ident as $delta:ident { $($field:ident: $type:ty),* } texts { $($text:ident),* }) => {
        #[derive(Serialize, Deserialize)]
        #[doc(hidden)]
        pub struct $delta {
            $(
                #[serde(default, deserialize_with = "deserialize_some", skip_serializing_if = "Option::is_none")]
                $field: Option<$type>,
            )*
        }

        impl Differing for $item {
            type Delta = $delta;

            fn delta(&self, before: &Self) -> $delta {
                let Self { $($field),* } = self;
                $delta { $($field: (*$field != before.$field).then(|| Clone::clone($field))),* }
            }

            fn advance(&mut self, delta: $delta) {
                $(if let Some(value) = delta.$field { self.$field = value })*
            }

            fn bytes_after(&self, before: &Self) -> usize {
                let changed = 1 $(+ usize::from(self.$field != before.$field))*;
                changed * FIELD_BYTES
                    $(+ if self.$text == before.$text { 0 } else { self.$text.text_bytes() })*
            }
        }
    };
}

differing!(JobInfo as JobDelta {
    id: JobId, name: String, labels: Labels, user: String, state: JobState, reason: Option<String>,
    cause: Option<FailureCause>, nodes: u32, tasks: u32, nodelist: String, exit: Option<Exit>, attempt: u32,
    array: Option<(JobId, u32)>, submit_time: Timestamp, start_time: Option<Timestamp>,
    end_time: Option<Timestamp>, time_limit: Option<Duration>, time_left: Option<Duration>,
    partition: String, is_held: bool, priority: Option<i64>, estimated_start: Option<Timestamp>,
    usage: Option<Usage>, reservation: Option<String>, group: Option<GroupRole>, preemption: Option<Preemption>,
    suspended_time: Duration
} texts { name, labels, user, reason, nodelist, partition, reservation, preemption });

differing!(JobChange as ChangeDelta {
    cursor: u64, time: Timestamp, id: JobId, array: Option<(JobId, u32)>, name: String, user: String,
    state: JobState, attempt: u32, cause: Option<FailureCause>, exit: Option<Exit>
} texts { name, user });

differing!(JobExtras as ExtrasDelta {
    uid: u32, gid: u32, kind: JobKind, role: Role, wait: Option<WaitReason>, is_stopping: bool,
    eligible_time: Option<Timestamp>, nice: i32, deadline: Option<Timestamp>, min_time: Option<Duration>,
    throttle: Option<u32>, update_id: u64,
    request: Arc<ResourceRequest>, held: Option<Amounts>, billing_weights: BillingWeights,
    dependency: Option<String>,
    paths: Option<Arc<JobPaths>>, steps: Option<Arc<StepLog>>, earlier_attempts: Vec<AttemptRecord>,
    shares: Vec<(u32, Amounts)>, priority: Option<PriorityFactors>, is_staging_out: bool,
    suspend_time: Option<Timestamp>, buffer_size: Option<u64>, mail: Option<Arc<MailRequest>>
} texts { request, held, billing_weights, dependency, paths, steps, earlier_attempts, shares, priority, mail });

impl Differing for JobReport {
    type Delta = (JobDelta, ExtrasDelta);

    fn delta(&self, before: &Self) -> Self::Delta {
        (
            self.info.delta(&before.info),
            self.extras.delta(&before.extras),
        )
    }

    fn advance(&mut self, (info, extras): Self::Delta) {
        self.info.advance(info);
        self.extras.advance(extras);
    }

    fn bytes_after(&self, before: &Self) -> usize {
        self.info.bytes_after(&before.info) + self.extras.bytes_after(&before.extras)
    }
}

/// Writes a delta-encoded list. For use with `#[serde(with)]`.
pub fn serialize<T: Differing, S: Serializer>(
    items: &[T],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let first = T::default();
    let befores = std::iter::once(&first).chain(items);
    let pairs = items.iter().zip(befores);
    serializer.collect_seq(pairs.map(|(item, before)| item.delta(before)))
}

/// Reads a delta-encoded list. For use with `#[serde(with)]`.
pub fn deserialize<'de, T: Differing, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    let (deltas, mut item) = (Vec::<T::Delta>::deserialize(deserializer)?, T::default());
    let items = deltas.into_iter().map(|delta| {
        item.advance(delta);
        item.clone()
    });
    Ok(items.collect())
}

/// The encoding of a [`Page`] of jobs, whose items are delta-encoded.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Page<JobInfo>")]
pub(crate) struct JobPage {
    #[serde(with = "self")]
    items: Vec<JobInfo>,
    next: Option<u64>,
}

/// Like [`JobPage`], for a long listing.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Page<JobReport>")]
pub(crate) struct ReportPage {
    #[serde(with = "self")]
    items: Vec<JobReport>,
    next: Option<u64>,
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::option;
    use proptest::prelude::*;

    use super::*;
    use crate::message::Response;

    fn jobs() -> impl Strategy<Value = JobInfo> {
        (
            any::<u64>(),
            option::of("a{0,2}|b{900}"),
            option::of(0..2_i64),
        )
            .prop_map(|(id, reason, end)| JobInfo {
                id: JobId(id),
                reason,
                end_time: end.map(Timestamp),
                usage: end.map(|_| Usage {
                    cpu_us: u64::MAX,
                    peak_kib: u64::MAX,
                }),
                ..JobInfo::default()
            })
    }

    fn reports() -> impl Strategy<Value = JobReport> {
        (jobs(), "a|b{900}", 0..40_usize, any::<u64>()).prop_map(|(info, text, count, cores)| {
            let amounts = Amounts {
                cores,
                gpus: cores,
                memory_mib: cores,
            };
            let extras = JobExtras {
                request: Arc::new(ResourceRequest {
                    hosts: Some(text.clone()),
                    ..ResourceRequest::default()
                }),
                held: Some(amounts),
                dependency: Some(text.clone()),
                paths: Some(Arc::new(JobPaths {
                    directory: text,
                    ..JobPaths::default()
                })),
                earlier_attempts: vec![
                    AttemptRecord {
                        cores,
                        ..AttemptRecord::default()
                    };
                    count
                ],
                shares: vec![(1, amounts); count],
                priority: Some(PriorityFactors {
                    age: cores as f64 / 7.0,
                    ..PriorityFactors::default()
                }),
                ..JobExtras::default()
            };
            JobReport { info, extras }
        })
    }

    fn check<T: Differing>(
        items: Vec<T>,
        response: fn(Page<T>) -> Response,
    ) -> Result<(), TestCaseError> {
        let befores = std::iter::once(T::default()).chain(items.clone());
        let sizes = items
            .iter()
            .zip(befores)
            .map(|(item, before)| item.bytes_after(&before));
        let estimate: usize = sizes.sum();
        let (sent, mut bytes) = (response(Page { items, next: None }), Vec::new());
        ciborium::into_writer(&sent, &mut bytes).unwrap();
        prop_assert!(bytes.len() <= estimate);
        prop_assert_eq!(
            ciborium::from_reader::<Response, _>(&bytes[..]).unwrap(),
            sent
        );
        Ok(())
    }

    proptest! {
        #[test]
        fn a_list_reads_back_and_keeps_within_its_estimate(jobs in vec(jobs(), 1..8), reports in vec(reports(), 1..8)) {
            check(jobs, Response::Jobs)?;
            check(reports, Response::Reports)?;
        }
    }
}
