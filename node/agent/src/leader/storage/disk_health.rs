//! Tracks the voters whose disks are full or failing. Without a healthy majority, a change is refused at once
//! with the reason.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::message::{Change, Error, ErrorKind};
use banyan_overlay::{Contact, PeerId};
use banyan_sched::hostlist;
use banyan_store::blob_store::StorageHealth;

use super::disk_space::nearly_full_error;
use crate::leader::context::Context;

/// How long a report counts. A replica with an unhealthy disk repeats its report on every tick.
const REPORT_TTL: Duration = Duration::from_secs(3);
/// A leader whose disk fails waits this long for reports that other disks fail too. Voting takes a write, so
/// if a majority of the disks fail, no other leader could be elected.
const HAND_OVER_AFTER: Duration = Duration::from_millis(500);

struct DiskReport {
    health: StorageHealth,
    /// The reporter's boot number. A restart voids the report, as a healthy agent sends none to replace it.
    boot: u64,
    received_at: Instant,
}

#[derive(Default)]
pub struct DiskHealthTracker {
    unhealthy: BTreeMap<PeerId, DiskReport>,
    /// When the leader's own disk began to fail.
    failing_since: Option<Instant>,
}

fn is_failing(health: &StorageHealth) -> bool {
    matches!(health, StorageHealth::Failing(_))
}

impl DiskHealthTracker {
    /// What is wrong with the disk of `peer`, unless its agent has restarted since it said so. The address
    /// book shows a restart, as a replica announces each boot even when no majority can record the boot in
    /// the log.
    fn problem_of(&self, cx: &Context, peer: PeerId) -> Option<&StorageHealth> {
        let report = self.unhealthy.get(&peer)?;
        let mut heard = cx.addresses.entries();
        let has_restarted =
            heard.any(|(_, contact)| contact.peer == peer && contact.boot > report.boot);
        (!has_restarted).then_some(&report.health)
    }

    fn has_failing_disk(&self, cx: &Context, peer: PeerId) -> bool {
        self.problem_of(cx, peer).is_some_and(is_failing)
    }

    pub fn handle_health(&mut self, cx: &mut Context, from: Contact, health: StorageHealth) {
        let report = DiskReport {
            health,
            boot: from.boot,
            received_at: cx.now,
        };
        self.unhealthy.insert(from.peer, report);
        self.hand_over_if_failing(cx);
    }

    /// Hands over the lead if the leader's disk fails and the healthy voters are a majority. If they are
    /// not, the leader stays.
    pub fn hand_over_if_failing(&mut self, cx: &mut Context) {
        self.unhealthy.retain(|_, report| {
            report.health != StorageHealth::Healthy && cx.now < report.received_at + REPORT_TTL
        });
        let lacks_healthy_majority = self.blocking_voters(cx, is_failing).is_some();
        cx.replica.set_irreplaceable(lacks_healthy_majority);
        let own_fails = self.has_failing_disk(cx, cx.overlay.contact().peer);
        self.failing_since = own_fails.then(|| self.failing_since.unwrap_or(cx.now));
        if !lacks_healthy_majority
            && let Some(since) = self.failing_since
            && cx.now >= since + HAND_OVER_AFTER
        {
            let is_sound = |peer| !self.has_failing_disk(cx, peer);
            let members = cx.state.council().members().iter();
            let mut healthy =
                members.filter(|(_, member)| member.is_voter && member.peer.is_some_and(is_sound));
            if let Some((&transferee, _)) = healthy.find(|&(&id, _)| cx.replica.is_caught_up(id)) {
                cx.replica.transfer_leader(transferee);
            }
        }
    }

    /// Why `change` cannot be made now, if it cannot. A nearly full disk blocks only changes that may grow
    /// the store, so that the remaining space is left for changes that free space.
    pub fn refusal(&self, cx: &Context, change: &Change) -> Option<Error> {
        let may_grow = matches!(change, Change::Store(update) if update.may_grow());
        let (nodes, worst) = self.blocking_voters(cx, |health| may_grow || is_failing(health))?;
        let StorageHealth::Failing(cause) = worst else {
            return Some(nearly_full_error(&nodes));
        };
        let message = format!(
            "cannot write to the disk of {nodes}: {cause}; changes resume once it has room, and this one may then take effect"
        );
        Some(Error::new(ErrorKind::Disk, message))
    }

    /// The hostlist of the voters whose health `is_blocking`, and the worst health among them. `None` if
    /// there are none, or if the other voters that are up form a majority.
    fn blocking_voters(
        &self,
        cx: &Context,
        is_blocking: impl Fn(&StorageHealth) -> bool,
    ) -> Option<(String, &StorageHealth)> {
        if self.unhealthy.is_empty() {
            return None;
        }
        let node_table = cx.state.nodes();
        let (mut blocking, mut healthy) = (Vec::new(), 0);
        for peer in cx.state.council().voters() {
            let Some(node) = node_table.node_of_peer(peer) else {
                continue;
            };
            match self.problem_of(cx, peer) {
                Some(health) if is_blocking(health) => {
                    blocking.push((node_table.name(node), health))
                }
                _ => healthy += usize::from(node_table.is_up(node)),
            }
        }
        blocking.sort_by(|(one, _), (other, _)| hostlist::natural_order(one, other));
        let worst = blocking.iter().map(|&(_, health)| health).max()?;
        let names = hostlist::fold(blocking.iter().map(|&(name, _)| name));
        (2 * healthy <= cx.replica.membership().voters.len()).then_some((names, worst))
    }
}
