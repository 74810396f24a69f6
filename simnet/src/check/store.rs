//! The audit of the store: what clients find in it, and what every voter has on its disk.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::message::{ErrorKind, Upkeep};
use banyan_node::state::State;
use banyan_store::archive::Image;
use banyan_store::{Hash, Lookup, Scope, Value, index};
use bytes::Bytes;

use super::{Invariant, Verdict};
use crate::{Errand, Failure, Net};

impl Net {
    /// Has damage repaired as an operator would, as nothing finds it in a blob that nobody reads.
    pub(super) fn repair_blobs(&mut self) -> Verdict {
        if self.shared.ledger.has_damaged_blobs {
            self.upkeep(Upkeep::Check)?;
        }
        Ok(())
    }

    pub(super) fn audit_history(&mut self) -> Verdict {
        self.dump()?;
        let state = self.leader().and_then(|leader| self.inspect(leader)?.state);
        let watch = Errand::Watch {
            scope: Scope::Prefix(String::new()),
            after: 0,
            until: state.map_or(0, |state| state.store.revision()),
            pause: Duration::ZERO,
        };
        let watch = self.begin_errand(&self.any_sockets(), watch);
        if !matches!(self.outcome(watch)?, Err(Failure::Error(it)) if it.kind == ErrorKind::Behind)
        {
            self.finish(watch)?;
        }
        self.shared.ledger.history.borrow().check()
    }

    /// A collection puts every blob on the shelves, and removes all that it may.
    pub(super) fn audit_blobs(&mut self) -> Verdict {
        for report in self.upkeep(Upkeep::Collect)? {
            let was_whole = report.fetched == 0 && report.lost.count == 0;
            Invariant::WholeBlobs.require(was_whole && report.trouble.is_none(), || {
                format!("a collection found {report:?}")
            })?;
        }
        for voter in self.voters() {
            if let Some(state) = self.inspect(voter).and_then(|agent| agent.state) {
                check_shelf(self.blobs(voter), state)
                    .map_err(|why| Invariant::WholeBlobs.broken(format!("n{voter} {why}")))?;
            }
        }
        Ok(())
    }
}

fn check_shelf(shelf: &BTreeMap<Hash, Bytes>, state: &State) -> Result<(), String> {
    let lacks = |hash| format!("has no sound copy of the blob {hash}");
    let sound = |hash| {
        let bytes = shelf
            .get(&hash)
            .filter(|bytes| Hash::of(bytes).has_content_of(&hash));
        bytes.cloned().ok_or_else(|| lacks(hash))
    };
    let version = state.store.version().get().ok_or("has made no index")?;
    let mut fetch = |hash| sound(hash).map_or(Lookup::Gone(hash), Lookup::Here);
    let mut needed = state.blobs();
    for list in state.lists() {
        needed.extend(Hash::all_in(&sound(list)?));
    }
    for (key, value) in state.store.keys().under("") {
        match index::find(version.root, key, &mut fetch) {
            Lookup::Here(found) if found.as_ref() == Some(value) => {}
            Lookup::Gone(hash) => return Err(lacks(hash)),
            found => return Err(format!("has {found:?} for {key:?} in its index")),
        }
        match *value {
            Value::Inline(_) => {}
            Value::Chunk { hash, .. } => needed.push(hash),
            Value::Chunks { list, .. } => needed.extend(list.chunks(&sound(list)?)),
        }
    }
    needed.into_iter().try_for_each(|it| sound(it).map(drop))
}
