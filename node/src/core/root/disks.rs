//! Voters whose disks are full or failing. Without a sound majority, changes fail at once and say why.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::message::{Change, Error, ErrorKind};
use banyan_overlay::{Contact, PeerId};
use banyan_sched::hostlist;
use banyan_store::archive::Health;

use super::Context;
use super::room::nearly_full;

/// A holder in trouble says so on every beat.
const MEMORY: Duration = Duration::from_secs(3);
/// A leader whose disk fails waits this long for others to say that theirs do too. Voting takes a
/// write, so with a majority of those nobody could be elected in its place.
const HAND_OVER_AFTER: Duration = Duration::from_millis(500);

struct Report {
    health: Health,
    /// Of the agent that made it. The next one says nothing if its disk is sound.
    boot: u64,
    at: Instant,
}

#[derive(Default)]
pub struct Disks {
    troubles: BTreeMap<PeerId, Report>,
    /// Since when the leader's own disk fails.
    failing_since: Option<Instant>,
}

fn is_failing(health: &Health) -> bool {
    matches!(health, Health::Failing(_))
}

/// A holder tells the leader of each boot, even one that the log cannot take for lack of a majority.
fn has_restarted(cx: &Context, peer: PeerId, report: &Report) -> bool {
    (cx.book.entries()).any(|(_, holder)| holder.peer == peer && holder.boot > report.boot)
}

impl Disks {
    pub fn handle_health(&mut self, cx: &mut Context, from: Contact, health: Health) {
        let (boot, at) = (from.boot, cx.now);
        self.troubles.insert(from.peer, Report { health, boot, at });
        self.review(cx);
    }

    /// Passes the lead on if that helps, and else holds on to it.
    pub fn review(&mut self, cx: &mut Context) {
        self.troubles.retain(|&peer, report| {
            report.health != Health::Sound
                && cx.now < report.at + MEMORY
                && !has_restarted(cx, peer, report)
        });
        let is_hopeless = self.blockers(cx, is_failing).is_some();
        cx.replica.set_irreplaceable(is_hopeless);
        let fails =
            |peer| (self.troubles.get(&peer)).is_some_and(|report| is_failing(&report.health));
        self.failing_since =
            fails(cx.overlay.contact().peer).then(|| self.failing_since.unwrap_or(cx.now));
        if !is_hopeless
            && self
                .failing_since
                .is_some_and(|since| cx.now >= since + HAND_OVER_AFTER)
        {
            let seats = cx.state.council.seats().iter();
            let mut sound =
                seats.filter(|(_, it)| it.votes && it.peer.is_some_and(|it| !fails(it)));
            if let Some((&heir, _)) = sound.find(|&(&id, _)| cx.replica.is_caught_up(id)) {
                cx.replica.hand_over(heir);
            }
        }
    }

    /// Why `change` cannot be made now. Whatever frees room gets the last of it.
    pub fn objection(&self, cx: &Context, change: &Change) -> Option<Error> {
        let adds = matches!(change, Change::Store(update) if update.adds());
        let (nodes, worst) = self.blockers(cx, |health| adds || is_failing(health))?;
        let Health::Failing(cause) = worst else {
            return Some(nearly_full(&nodes));
        };
        let message = format!(
            "cannot write to the disk of {nodes}: {cause}; changes resume once it has room, and this one may then take effect"
        );
        Some(Error::new(ErrorKind::Disk, message))
    }

    /// The voters whose trouble `counts`, and the worst of it, if the others are no majority.
    fn blockers(
        &self,
        cx: &Context,
        counts: impl Fn(&Health) -> bool,
    ) -> Option<(String, &Health)> {
        self.troubles.first_key_value()?;
        let nodes = &cx.state.nodes;
        let (mut troubled, mut sound) = (Vec::new(), 0);
        for peer in cx.state.council.voters() {
            let Some(rank) = nodes.of_peer(peer) else {
                continue;
            };
            let report = self.troubles.get(&peer);
            match report.filter(|report| counts(&report.health) && !has_restarted(cx, peer, report))
            {
                Some(report) => troubled.push((nodes.name(rank), &report.health)),
                None => sound += usize::from(nodes.up().contains(rank)),
            }
        }
        troubled.sort_by(|(one, _), (other, _)| hostlist::natural_order(one, other));
        // A node has two seats while its lost log is being replaced.
        troubled.dedup();
        let worst = troubled.iter().map(|&(_, health)| health).max()?;
        let names = hostlist::fold(troubled.iter().map(|&(name, _)| name));
        (2 * sound <= cx.replica.membership().voters.len()).then_some((names, worst))
    }
}
