//! Audits the store: the history that clients have seen, and the blobs on every voter's disk.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::message::{ErrorKind, MaintenanceKind};
use banyan_state::State;
use banyan_store::blob_store::StateImage;
use banyan_store::{Hash, Lookup, Scope, Value, index};
use bytes::Bytes;

use super::{Invariant, SimResult};
use crate::{KvsOp, Sim};

impl Sim {
    /// If the run has damaged blobs, runs a scrub as the administrator would. Nothing else finds the damage
    /// in a blob that nobody reads.
    pub(super) fn repair_blobs(&mut self) -> SimResult {
        if self.shared.checker.has_damaged_blobs {
            self.run_maintenance(MaintenanceKind::Check)?;
        }
        Ok(())
    }

    pub(super) fn audit_kvs_history(&mut self) -> SimResult {
        self.dump()?;
        let state = self.leader_state();
        let watch = KvsOp::Watch {
            scope: Scope::Prefix(String::new()),
            after: 0,
            until: state.map_or(0, |state| state.store().revision()),
            pause: Duration::ZERO,
        };
        let watch = self.begin_kvs_op(&self.any_sockets(), watch);
        if !self.fails_with(watch, ErrorKind::Behind)? {
            self.finish(watch)?;
        }
        self.shared.checker.kvs_history.borrow().check()
    }

    /// Checks that every voter's disk has the blobs that its state needs. A garbage collection runs first,
    /// which writes every blob to disk and removes all that the voter considers garbage.
    pub(super) fn audit_blobs(&mut self) -> SimResult {
        for report in self.run_maintenance(MaintenanceKind::Collect)? {
            let was_complete = report.fetched == 0 && report.lost.count == 0;
            Invariant::WholeBlobs.require(was_complete && report.error.is_none(), || {
                format!("a collection found {report:?}")
            })?;
        }
        for voter in self.voters() {
            if let Some(state) = self.state_of(voter) {
                check_stored_blobs(self.blobs(voter), state)
                    .map_err(|why| Invariant::WholeBlobs.violation(format!("n{voter} {why}")))?;
            }
        }
        Ok(())
    }
}

fn check_stored_blobs(blobs: &BTreeMap<Hash, Bytes>, state: &State) -> Result<(), String> {
    let lacks = |hash| format!("has no sound copy of the blob {hash}");
    let read_intact = |hash| match blobs.get(&hash) {
        Some(bytes) if Hash::of(bytes).has_content_of(&hash) => Ok(bytes.clone()),
        _ => Err(lacks(hash)),
    };
    let version = state.store().version().get().ok_or("has made no index")?;
    let mut fetch = |hash| read_intact(hash).map_or(Lookup::Lost(hash), Lookup::Ready);
    let mut needed = state.blobs();
    for list in state.blob_lists() {
        needed.extend(Hash::all_in(&read_intact(list)?));
    }
    for (key, value) in state.store().keys().with_prefix("") {
        match index::find(version.root, key, &mut fetch) {
            Lookup::Ready(found) if found.as_ref() == Some(value) => {}
            Lookup::Lost(hash) => return Err(lacks(hash)),
            found => return Err(format!("has {found:?} for {key:?} in its index")),
        }
        match *value {
            Value::Inline(_) => {}
            Value::Chunk { hash, .. } => needed.push(hash),
            Value::Chunks { list, .. } => needed.extend(list.chunks(&read_intact(list)?)),
        }
    }
    needed
        .into_iter()
        .try_for_each(|hash| read_intact(hash).map(drop))
}
