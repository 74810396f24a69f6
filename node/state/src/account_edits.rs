//! Collects the parts of a list of edits that is too long for one call.

use std::sync::Arc;
use std::time::Duration;

use banyan_api::accounts::{EditPart, MAX_EDIT_PARTS};
use banyan_api::message::Error;
use banyan_sched::AccountEdit;
use serde::{Deserialize, Serialize};

/// A list whose next part has not come in this time is dropped.
const PART_TIMEOUT: Duration = Duration::from_secs(300);

/// The parts so far of the one list that is under way.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct PartialEdits {
    list: u64,
    parts: Vec<Arc<Vec<AccountEdit>>>,
    /// The instance's uptime when the last part came.
    extended_at: Duration,
}

impl PartialEdits {
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn is_abandoned(&self, now: Duration) -> bool {
        !self.is_empty() && now >= self.extended_at + PART_TIMEOUT
    }

    /// Adds a part, and returns the whole list once it is complete.
    pub fn add(
        &mut self,
        now: Duration,
        part: EditPart,
        edits: Vec<AccountEdit>,
    ) -> Result<Option<Vec<AccountEdit>>, Error> {
        if part.number == 0 {
            (self.list, self.parts) = (part.list, Vec::new());
        } else if (part.list, part.number as usize) != (self.list, self.parts.len())
            || part.number >= MAX_EDIT_PARTS
        {
            return Err(Error::refused(
                "another long list of changes came in between; nothing was changed, so try again",
            ));
        }
        self.parts.push(Arc::new(edits));
        self.extended_at = now;
        let whole = || {
            std::mem::take(self)
                .parts
                .into_iter()
                .flat_map(Arc::unwrap_or_clone)
                .collect()
        };
        Ok(part.is_last.then(whole))
    }
}
