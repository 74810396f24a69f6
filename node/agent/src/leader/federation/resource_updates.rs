//! Reports the status of this instance's nodes to the parent, and applies the same reports from children.

use std::iter::repeat_n;
use std::time::{Duration, Instant};

use banyan_base::NodeSet;
use banyan_overlay::net::ConnectionId;
use banyan_state::federation::{PeerView, PeerViews};
use banyan_state::links::Link;

use super::connections::send;
use super::wire::{ResourceUpdate, WireMessage};
use crate::leader::context::Context;

/// The time between two updates is at least `MIN_INTERVAL + INTERVAL_PER_NODE × nodes`.
const MIN_INTERVAL: Duration = Duration::from_millis(20);
const INTERVAL_PER_NODE: Duration = Duration::from_micros(20);
const NODES_PER_PAGE: usize = 512;

#[derive(Default)]
pub struct ResourceReporter {
    /// The pages that were sent on the current connection. A page has the statuses of up to `NODES_PER_PAGE`
    /// nodes. `None` marks a page that must be sent again.
    sent_pages: Vec<Option<ResourceUpdate>>,
    ticks: usize,
    throttled_until: Option<Instant>,
    is_dirty: bool,
}

impl ResourceReporter {
    pub fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    /// Marks one page to be sent again, a different one on each tick. A page may have been lost, or overtaken
    /// by an older one on another connection.
    pub fn handle_tick(&mut self) {
        self.ticks += 1;
        if let Some(number) = self.ticks.checked_rem(self.sent_pages.len()) {
            self.sent_pages[number] = None;
        }
    }

    pub fn handle_new_connection(&mut self) {
        *self = Self::default();
        self.mark_dirty();
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.throttled_until.filter(|_| self.is_dirty)
    }

    /// Sends the pages that have changed.
    pub fn send_changed_pages(
        &mut self,
        cx: &mut Context,
        parent: Option<(&Link, ConnectionId)>,
        usable: &NodeSet,
        accepts_jobs: bool,
        peer_views: &PeerViews,
    ) {
        self.throttled_until.take_if(|until| cx.now >= *until);
        let is_due = self.throttled_until.is_none() && std::mem::take(&mut self.is_dirty);
        let Some((link, connection)) = parent.filter(|_| is_due) else {
            return;
        };
        let jobs = cx.state.jobs();
        let mut statuses = cx.state.offered_statuses(usable, peer_views);
        for status in &mut statuses {
            status.accepts_jobs &= accepts_jobs;
        }
        let own = match jobs.has_queued_jobs() {
            true => jobs.pending().len() as u64,
            false => 0,
        };
        let children = cx.state.federation().children();
        let queued = children
            .filter_map(|(id, _)| peer_views.get(&id))
            .fold(own, |sum, view| sum.saturating_add(view.queued));
        self.throttled_until =
            Some(cx.now + MIN_INTERVAL + INTERVAL_PER_NODE * statuses.len() as u32);
        let empty_page = statuses.is_empty().then_some(&[][..]);
        let sent_pages = std::mem::take(&mut self.sent_pages);
        let pages = statuses.chunks(NODES_PER_PAGE).chain(empty_page);
        for (number, page) in pages.enumerate() {
            let runs = page.chunk_by(PartialEq::eq);
            let update = ResourceUpdate {
                inventory_version: link.inventory_version(),
                queued: if number == 0 { queued } else { 0 },
                first: number * NODES_PER_PAGE,
                runs: runs.map(|run| (run.len(), run[0].clone())).collect(),
            };
            if sent_pages.get(number).and_then(Option::as_ref) != Some(&update) {
                send(cx, connection, &WireMessage::ResourceUpdate(update.clone()));
            }
            self.sent_pages.push(Some(update));
        }
    }
}

/// Applies one page from a child. A new inventory version clears the view, and its pages must then come in
/// order: a page that would leave a gap is ignored.
pub fn apply_update(view: &mut PeerView, update: ResourceUpdate) {
    let (inventory_version, first) = (update.inventory_version, update.first);
    if std::mem::replace(&mut view.inventory_version, inventory_version) != inventory_version {
        view.statuses.clear();
    }
    if first == 0 {
        view.queued = update.queued;
    }
    let runs = update.runs.into_iter();
    let statuses = runs.flat_map(|(count, status)| repeat_n(status, count));
    for (index, status) in (first..PeerView::MAX_STATUSES).zip(statuses.take(NODES_PER_PAGE)) {
        match index.cmp(&view.statuses.len()) {
            std::cmp::Ordering::Less => view.statuses[index] = status,
            std::cmp::Ordering::Equal => view.statuses.push(status),
            std::cmp::Ordering::Greater => return,
        }
    }
}
