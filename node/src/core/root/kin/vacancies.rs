//! Telling the parent how the nodes stand, and hearing that of children.

use std::iter::repeat_n;
use std::time::{Duration, Instant};

use banyan_overlay::RankSet;
use banyan_overlay::net::ConnectionId;

use super::lines::send;
use super::wire::{Message, Vacancy};
use crate::core::root::Context;
use crate::state::kin::{Abroad, Link, View};

/// The least time between two looks at the nodes, and what each node adds to it.
const PAUSE: Duration = Duration::from_millis(20);
const PAUSE_FOR_EACH_NODE: Duration = Duration::from_micros(20);
const NODES_PER_PAGE: usize = 512;

#[derive(Default)]
pub struct Vacancies {
    /// The pages that the parent has had on the present line.
    told: Vec<Option<Vacancy>>,
    beats: usize,
    rests_until: Option<Instant>,
    has_news: bool,
}

impl Vacancies {
    pub fn handle_change(&mut self) {
        self.has_news = true;
    }

    /// A page may be lost, or overtaken by an older one on another line. So each is repeated in turn.
    pub fn handle_beat(&mut self) {
        self.beats += 1;
        if let Some(number) = self.beats.checked_rem(self.told.len()) {
            self.told[number] = None;
        }
    }

    pub fn handle_new_line(&mut self) {
        *self = Self {
            has_news: true,
            ..Self::default()
        };
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.rests_until.filter(|_| self.has_news)
    }

    /// Sends the pages that have changed.
    pub fn settle(
        &mut self,
        cx: &mut Context,
        parent: Option<(&Link, ConnectionId)>,
        (usable, takes_jobs): (&RankSet, bool),
        abroad: &Abroad,
    ) {
        self.rests_until.take_if(|until| cx.now >= *until);
        let is_due = self.rests_until.is_none() && std::mem::take(&mut self.has_news);
        let Some((link, line)) = parent.filter(|_| is_due) else {
            return;
        };
        let (jobs, mut sights) = (&cx.state.jobs, cx.state.offer(usable, abroad));
        sights
            .iter_mut()
            .for_each(|sight| sight.is_open &= takes_jobs);
        let own = if jobs.has_queue() {
            jobs.pending().len() as u64
        } else {
            0
        };
        let queued = cx
            .state
            .kin
            .children()
            .filter_map(|(id, _)| abroad.get(&id))
            .fold(own, |sum, it| sum.saturating_add(it.queued));
        self.rests_until = Some(cx.now + PAUSE + PAUSE_FOR_EACH_NODE * sights.len() as u32);
        let pages = sights
            .chunks(NODES_PER_PAGE)
            .chain(sights.is_empty().then_some(&[][..]));
        let pages = Vec::from_iter(pages.enumerate().map(|(number, page)| {
            Vacancy {
                census: link.census,
                queued: if number == 0 { queued } else { 0 },
                first: number * NODES_PER_PAGE,
                runs: page
                    .chunk_by(PartialEq::eq)
                    .map(|run| (run.len(), run[0].clone()))
                    .collect(),
            }
        }));
        for (number, page) in pages.iter().enumerate() {
            if self.told.get(number).and_then(Option::as_ref) != Some(page) {
                send(cx, line, &Message::Vacancy(page.clone()));
            }
        }
        self.told = pages.into_iter().map(Some).collect();
    }
}

/// The pages of a new census come in order.
pub fn hear(
    view: &mut View,
    Vacancy {
        census,
        queued,
        first,
        runs,
    }: Vacancy,
) {
    if std::mem::replace(&mut view.census, census) != census {
        view.sights.clear();
    }
    if first == 0 {
        view.queued = queued;
    }
    let sights = runs
        .into_iter()
        .flat_map(|(count, sight)| repeat_n(sight, count));
    for (at, sight) in (first..View::MAX_SIGHTS).zip(sights.take(NODES_PER_PAGE)) {
        match at.cmp(&view.sights.len()) {
            std::cmp::Ordering::Less => view.sights[at] = sight,
            std::cmp::Ordering::Equal => view.sights.push(sight),
            std::cmp::Ordering::Greater => return,
        }
    }
}
