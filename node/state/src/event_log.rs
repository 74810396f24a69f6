//! The event log: the latest events of the instance and its nodes, such as joins, drains and reboots.

use banyan_api::operations::ClusterEventInfo;
use banyan_base::{NodeSet, cbor};
use banyan_sched::{Timestamp, hostlist};
use imbl::Vector;
use serde::{Deserialize, Serialize};

use crate::invariant::ensure;
use crate::pages::PAGE_BYTES;
use crate::vectors::{iter_from, partition_point};
use crate::{NodeReason, NodeTable};

/// When the events take more bytes than this, the oldest are dropped.
const MAX_BYTES: usize = 2 << 20;
/// The size that is counted for an event in addition to its strings.
const EVENT_OVERHEAD_BYTES: usize = 64;
/// If an event's hostlist would be longer than this, the event is split into several, each with at most
/// `NAMES_PER_EVENT` nodes.
const MAX_HOSTLIST_BYTES: usize = 4 << 10;
const NAMES_PER_EVENT: usize = 64;

/// An event that the leader proposes for the event log, because no other log entry implies it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterEvent {
    /// One word for what happened, as in [`ClusterEventInfo::event`].
    pub event: String,
    /// The nodes that it happened to.
    #[serde(rename = "ranks")]
    pub nodes: NodeSet,
    /// Why it happened.
    pub cause: String,
}

impl ClusterEvent {
    /// An event of this kind on these nodes.
    pub fn new(event: &str, nodes: impl Into<NodeSet>, cause: impl Into<String>) -> Self {
        Self {
            event: event.into(),
            nodes: nodes.into(),
            cause: cause.into(),
        }
    }
}

/// The latest events, oldest first. They are appended as log entries are applied, so every replica has the
/// same events. Clients page through them by cursor with [`Self::read`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClusterEventLog {
    events: Vector<LoggedEvent>,
    /// The last cursor that was given out or skipped.
    last: u64,
    bytes: usize,
}

/// A [`ClusterEventInfo`] as it is stored. Its cause is turned into text only when the event is read.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct LoggedEvent {
    cursor: u64,
    time: Timestamp,
    event: String,
    nodes: String,
    cause: NodeReason,
}

/// An event's size. It decides which events are kept, so it must not depend on how a release turns a
/// `NodeFact` into text.
fn event_bytes(LoggedEvent { nodes, cause, .. }: &LoggedEvent) -> usize {
    let cause_bytes = (cause.as_text()).map_or_else(|| cbor::encoded_size(cause), str::len);
    EVENT_OVERHEAD_BYTES + nodes.len() + cause_bytes
}

impl ClusterEventLog {
    /// The events after the cursor `after`, as many as fit in one message.
    pub fn read(&self, after: u64) -> Vec<ClusterEventInfo> {
        let first = partition_point(&self.events, |event| event.cursor <= after);
        let mut bytes = 0;
        let worded = iter_from(&self.events, first).map(|event| ClusterEventInfo {
            cursor: event.cursor,
            time: event.time,
            event: event.event.clone(),
            nodes: event.nodes.clone(),
            cause: event.cause.to_string(),
        });
        let page = worded.take_while(|event| {
            bytes += EVENT_OVERHEAD_BYTES + event.nodes.len() + event.cause.len();
            bytes <= PAGE_BYTES
        });
        page.collect()
    }

    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        let bytes: usize = self.events.iter().map(event_bytes).sum();
        ensure(bytes == self.bytes, "the size of the event log is wrong")
    }

    /// Skips `count` cursors after a forced recovery, as the lost entries may have given them out.
    pub(crate) fn skip_cursors(&mut self, count: u64) {
        self.last += count;
    }

    /// Appends an event about `nodes`, whose names are in `table`. Does nothing if `nodes` is empty.
    pub(crate) fn record(
        &mut self,
        time: Timestamp,
        event: &str,
        nodes: &NodeSet,
        cause: &NodeReason,
        table: &NodeTable,
    ) {
        if nodes.is_empty() {
            return;
        }
        let names = Vec::from_iter(table.sorted_by_name(nodes).map(|node| table.name(node)));
        let fold = |names: &[&str]| hostlist::fold(names.iter().copied());
        let lists = match fold(&names) {
            list if list.len() <= MAX_HOSTLIST_BYTES => vec![list],
            _ => names.chunks(NAMES_PER_EVENT).map(fold).collect(),
        };
        for nodes in lists.into_iter().filter(|list| !list.is_empty()) {
            self.push(LoggedEvent {
                cursor: self.last + 1,
                time,
                event: event.into(),
                nodes,
                cause: cause.clone(),
            });
        }
    }

    fn push(&mut self, event: LoggedEvent) {
        (self.last, self.bytes) = (event.cursor, self.bytes + event_bytes(&event));
        self.events.push_back(event);
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.events.pop_front()
        {
            self.bytes -= event_bytes(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_events_are_read_in_pages_and_the_oldest_are_forgotten() {
        let mut log = ClusterEventLog::default();
        for cursor in 1..=5000 {
            let (time, event, nodes) = Default::default();
            let cause = "x".repeat(1024 - EVENT_OVERHEAD_BYTES).into();
            log.push(LoggedEvent {
                cursor,
                time,
                event,
                nodes,
                cause,
            });
        }
        let mut read: Vec<u64> = Vec::new();
        while let page @ [_, ..] = &log.read(read.last().copied().unwrap_or(0))[..] {
            assert!(page.len() <= PAGE_BYTES / 1024);
            read.extend(page.iter().map(|event| event.cursor));
        }
        assert_eq!(read, Vec::from_iter(5001 - MAX_BYTES as u64 / 1024..=5000));
    }

    #[test]
    fn an_event_of_format_1_is_read_and_written_unchanged() {
        let old = ClusterEventInfo {
            cursor: 1,
            time: Timestamp(2),
            event: "down".into(),
            nodes: "n1".into(),
            cause: "not responding".into(),
        };
        let mut log = ClusterEventLog::default();
        log.push(cbor::decode(&cbor::encode(&old)).unwrap());
        assert_eq!(cbor::encode(&log.events[0]), cbor::encode(&old));
        assert_eq!(log.bytes, EVENT_OVERHEAD_BYTES + "n1not responding".len());
        assert_eq!(log.read(0), [old]);
    }
}
