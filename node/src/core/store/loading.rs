//! Making a decoded state usable: getting its blobs, and reading its keys back from their index.

use std::time::Instant;

use banyan_store::archive::{Chore, Outcome, Ticket};
use banyan_store::{Hash, Store};
use tracing::error;

use super::Blobs;
use super::mending::Mending;
use crate::state::State;

pub struct Loading {
    state: State,
    step: Step,
    /// The index nodes that could not be read when that was last tried.
    missing: Option<Vec<Hash>>,
    /// Why the last try failed, if the disk is at fault and no blob.
    failure: Option<String>,
}

enum Step {
    Mending(Mending),
    Reading {
        ticket: Ticket,
        is_mended: bool,
    },
    /// Until the next beat.
    Resting,
}

/// The store as far as it could be read.
pub enum Loaded {
    Whole(Box<Store>),
    /// Other nodes are being asked for the rest.
    Partial(Box<Store>),
    /// They have been asked in vain.
    Unreadable,
}

impl Loading {
    /// For this node's own checkpoint, whose blobs it should have.
    pub fn of_checkpoint(blobs: &mut Blobs, state: State) -> Self {
        let step = read(blobs, &state, false);
        Self {
            state,
            step,
            missing: None,
            failure: None,
        }
    }

    /// For a leader's snapshot.
    pub fn of_offer(state: State) -> Self {
        Self {
            state,
            step: Step::Mending(Mending::distrustful()),
            missing: None,
            failure: None,
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn missing(&self) -> Option<&[Hash]> {
        self.missing.as_deref()
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    pub fn finish(self, store: Store) -> State {
        let mut state = self.state;
        state.store = store;
        state
    }

    pub fn mending(&mut self) -> Option<&mut Mending> {
        match &mut self.step {
            Step::Mending(mending) => Some(mending),
            Step::Reading { .. } | Step::Resting => None,
        }
    }

    pub fn awaits(&self, done: Ticket) -> bool {
        matches!(self.step, Step::Reading { ticket, .. } if ticket == done)
    }

    pub fn handle_done(&mut self, outcome: Result<Outcome, String>) -> Option<Loaded> {
        let step = std::mem::replace(&mut self.step, Step::Resting);
        let known = std::mem::replace(&mut self.failure, outcome.as_ref().err().cloned());
        if let (None, Some(cause)) = (known, &self.failure) {
            error!("cannot load the store's keys: {cause}; trying again until it works");
        }
        let Ok(Outcome::Loaded { store, missing }) = outcome else {
            return None;
        };
        let Some(&first) = missing.first() else {
            return Some(Loaded::Whole(store));
        };
        let is_news = self.missing.replace(missing).is_none();
        if matches!(
            step,
            Step::Reading {
                is_mended: true,
                ..
            }
        ) {
            return Some(Loaded::Unreadable);
        }
        if is_news {
            error!(
                "this node lacks the blob {first} of the store's index, and waits for another to have it; if none does, `banyan recover` goes on without its keys"
            );
        }
        self.step = Step::Mending(Mending::default());
        Some(Loaded::Partial(store))
    }

    pub fn handle_beat(&mut self) {
        if matches!(self.step, Step::Resting) {
            self.step = Step::Mending(Mending::default());
        }
    }

    pub fn advance(&mut self, now: Instant, blobs: &mut Blobs) {
        // A blob that the leader lacks is one that later entries have made garbage, or is lost.
        if let Step::Mending(mending) = &mut self.step
            && let Some(end) = mending.advance(now, blobs, &self.state)
        {
            self.step = end.map_or(Step::Resting, |_| read(blobs, &self.state, true));
        }
    }
}

fn read(blobs: &mut Blobs, state: &State, is_mended: bool) -> Step {
    let ticket = blobs.begin(Chore::Load(Box::new(state.store.clone())));
    Step::Reading { ticket, is_mended }
}
