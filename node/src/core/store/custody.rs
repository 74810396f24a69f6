//! Keeping a holder's blobs in step with its log.
//!
//! A checkpoint is written only once its blobs are durable, and a leader's snapshot is accepted
//! only once they have been fetched as well. Each holder collects by itself, right after a
//! checkpoint: what readers and writers still need is pinned in the state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use banyan_api::message::CallId;
use banyan_api::view::Upkept;
use banyan_kvs::Mark;
use banyan_overlay::{Contact, frame};
use banyan_store::archive::{Chore, Health, Outcome, Ticket};
use tracing::info;

use super::Blobs;
use super::loading::{Loaded, Loading};
use super::mending::Mending;
use super::upkeep::Upkeep;
use crate::core::log::LogCopy;
use crate::protocol::UpkeepOrder;
use crate::state::State;

/// How often a nearly full disk is searched for garbage, if anything has changed.
const SCAVENGE_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Custody {
    saving: Option<Saving>,
    /// This node's own checkpoint. Until it is loaded, no entry is applied.
    own: Option<Loading>,
    /// A leader's snapshot, with its index: while it loads, and then until it replaces the state.
    offered: Option<(u64, Loading)>,
    accepted: Option<(u64, State)>,
    upkeep: Upkeep,
    /// When garbage was last sought for want of room, and at what index.
    scavenged: Option<(Instant, u64)>,
    news: Vec<News>,
}

struct Saving {
    index: u64,
    state: Arc<State>,
    step: Save,
}

enum Save {
    /// Without a ticket it has failed, and is tried again on the beat.
    Sealing(Mark, Option<Ticket>),
    Writing {
        is_collection_due: bool,
    },
}

pub enum News {
    Upkept(Contact, CallId, Box<Upkept>),
    /// The checkpoint is of no use, and there is a leader to replace it.
    Unreadable,
}

impl Custody {
    pub fn mendings(&mut self) -> impl Iterator<Item = &mut Mending> {
        let offered = self.offered.as_mut().map(|(_, loading)| loading);
        let loadings = self.own.iter_mut().chain(offered);
        loadings
            .filter_map(Loading::mending)
            .chain(self.upkeep.mending())
    }

    /// The state of a leader's snapshot, while its blobs are being fetched.
    pub fn offered_state(&self) -> Option<&State> {
        self.offered.as_ref().map(|(_, loading)| loading.state())
    }

    /// How many nodes of the index could not be read, or `None` while that is not known.
    pub fn lost_index_nodes(&self) -> Option<u64> {
        let own = self.own.as_ref();
        own.map_or(Some(0), |own| Some(own.missing()?.len() as u64))
    }

    /// What keeps the disk from giving the keys, although it may have them all.
    pub fn load_failure(&self) -> Option<&str> {
        self.own.as_ref()?.failure()
    }

    pub fn handle_order(&mut self, from: Contact, order: UpkeepOrder) {
        let report = self.upkeep.handle_order(from, order);
        self.news
            .extend(report.map(|it| News::Upkept(from, order.call, Box::new(it))));
    }

    fn is_loading(&self) -> bool {
        self.own.is_some() || self.offered.is_some() || self.accepted.is_some()
    }
}

impl LogCopy {
    pub fn handle_want_image(&mut self, blobs: &mut Blobs, mark: Mark) {
        let state = Arc::new(self.state.clone());
        let ticket = blobs.begin(Chore::Save(state.clone()));
        self.custody.saving = Some(Saving {
            index: self.replica.applied(),
            state,
            step: Save::Sealing(mark, Some(ticket)),
        });
    }

    /// Nothing may be collected while blobs come in for a state that is not yet this copy's.
    pub fn handle_checkpointed(&mut self, blobs: &mut Blobs, index: u64, is_recovering: bool) {
        let custody = &mut self.custody;
        let is_written =
            |it: &mut Saving| it.index == index && matches!(it.step, Save::Writing { .. });
        if let Some(Saving {
            state,
            step: Save::Writing { is_collection_due },
            ..
        }) = custody.saving.take_if(is_written)
            && !custody.is_loading()
            && !is_recovering
        {
            let checkpoint = (index, state);
            custody
                .upkeep
                .handle_checkpointed(blobs, checkpoint, &self.state, is_collection_due);
        }
    }

    pub fn handle_offered(&mut self, index: u64, bytes: &[u8]) -> Result<(), frame::Malformed> {
        self.custody.offered = Some((index, Loading::of_offer(frame::decode(bytes)?)));
        Ok(())
    }

    pub fn handle_restore(
        &mut self,
        blobs: &mut Blobs,
        index: u64,
        bytes: &[u8],
    ) -> Result<(), frame::Malformed> {
        let custody = &mut self.custody;
        self.state = match custody.accepted.take().filter(|it| it.0 == index) {
            Some((_, state)) => state,
            None => frame::decode(bytes)?,
        };
        custody.own = (!self.state.store.is_loaded())
            .then(|| Loading::of_checkpoint(blobs, self.state.clone()));
        self.replica.set_paused(custody.own.is_some());
        // It runs once the keys are loaded.
        custody.upkeep.survey();
        Ok(())
    }

    pub fn handle_done(&mut self, done: Ticket, result: Result<Outcome, String>) {
        let custody = &mut self.custody;
        let is_saved =
            |it: &mut Saving| matches!(it.step, Save::Sealing(_, of) if of == Some(done));
        let offered = custody.offered.as_mut().map(|(_, loading)| loading);
        let loadings = custody.own.iter_mut().chain(offered);
        if let Some(mending) = (loadings.filter_map(Loading::mending)).find(|it| it.awaits(done)) {
            mending.handle_done(result);
        } else if let Some(saving) = custody.saving.take_if(is_saved) {
            self.handle_saved(saving, result);
        } else if let Some(own) = custody.own.as_mut().filter(|it| it.awaits(done)) {
            let loaded = own.handle_done(result);
            loaded.into_iter().for_each(|it| self.handle_own_loaded(it));
        } else if let Some((_, offer)) = custody.offered.as_mut().filter(|it| it.1.awaits(done)) {
            let loaded = offer.handle_done(result);
            (loaded.into_iter()).for_each(|it| self.handle_offer_loaded(it));
        } else {
            custody.upkeep.handle_done(done, result);
        }
    }

    fn handle_saved(&mut self, mut saving: Saving, result: Result<Outcome, String>) {
        let Save::Sealing(mark, _) = saving.step else {
            return;
        };
        saving.step = match result {
            Ok(Outcome::Saved {
                bytes,
                is_collection_due,
            }) => {
                self.replica.checkpoint(mark, bytes);
                Save::Writing { is_collection_due }
            }
            failure => {
                self.custody
                    .upkeep
                    .handle_unsaved(&failure.err().unwrap_or_default());
                Save::Sealing(mark, None)
            }
        };
        self.custody.saving = Some(saving);
    }

    fn handle_own_loaded(&mut self, loaded: Loaded) {
        match loaded {
            Loaded::Whole(store) => {
                self.state.store = *store;
                self.custody.own = None;
                self.replica.set_paused(false);
            }
            // For a recovery to start from.
            Loaded::Partial(store) => self.state.store = *store,
            Loaded::Unreadable if self.replica.leader().is_some() => {
                self.custody.news.push(News::Unreadable)
            }
            Loaded::Unreadable => {}
        }
    }

    fn handle_offer_loaded(&mut self, loaded: Loaded) {
        let offered = self.custody.offered.take();
        let Some((index, loading)) = offered.filter(|it| self.replica.offer() == Some(it.0)) else {
            return;
        };
        if let Loaded::Whole(store) = loaded {
            self.custody.accepted = Some((index, loading.finish(*store)));
            self.replica.accept_offer();
        } else {
            info!("the leader's snapshot is out of date; waiting for a later one");
            self.replica.decline_offer();
        }
    }

    pub(super) fn beat_custody(&mut self, now: Instant, blobs: &mut Blobs, health: &Health) {
        let custody = &mut self.custody;
        // It was not needed after all, or it would be the state by now.
        custody.accepted = None;
        if let Some(Saving {
            state,
            step: Save::Sealing(_, ticket @ None),
            ..
        }) = &mut custody.saving
        {
            *ticket = Some(blobs.begin(Chore::Save(state.clone())));
        }
        (custody.mendings()).for_each(|mending| mending.handle_beat(now, blobs));
        custody.own.iter_mut().for_each(Loading::handle_beat);
        custody.offered.iter_mut().for_each(|it| it.1.handle_beat());
        custody.upkeep.handle_beat(&mut self.replica);
        let index = self.replica.applied();
        let is_due = |(at, then): (Instant, u64)| now >= at + SCAVENGE_EVERY && then < index;
        if *health == Health::NearlyFull && custody.scavenged.is_none_or(is_due) {
            custody.scavenged = Some((now, index));
            custody.upkeep.collect(&mut self.replica);
        }
    }

    /// A node that does not vote yet fetches no blobs into a disk that `is_short` of room.
    pub(super) fn advance(&mut self, now: Instant, blobs: &mut Blobs, is_short: bool) -> Vec<News> {
        let may_fetch = !is_short
            || self
                .replica
                .membership()
                .voters
                .contains(&self.replica.id());
        let custody = &mut self.custody;
        custody
            .offered
            .take_if(|(index, _)| self.replica.offer() != Some(*index));
        let offered = custody.offered.as_mut().map(|(_, loading)| loading);
        for loading in custody.own.iter_mut().chain(offered.filter(|_| may_fetch)) {
            loading.advance(now, blobs);
        }
        if !custody.is_loading()
            && let Some((to, call, report)) =
                custody
                    .upkeep
                    .advance(now, blobs, &mut self.replica, &self.state)
        {
            custody.news.push(News::Upkept(to, call, Box::new(report)));
        }
        std::mem::take(&mut custody.news)
    }
}
