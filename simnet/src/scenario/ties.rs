//! The links between the instances of a chaos run: making them, breaking them, and mending them.

use banyan_api::kin::{Joining, KinChange, LinkState};
use banyan_api::message::{Change, Request};
use fastrand::Rng;

use crate::agenda::up_to;
use crate::{Id, Invariant, Net, Site, Time, Verdict, millis, secs};

const MEND_TIME: Time = secs(120);

pub(super) struct Ties {
    rng: Rng,
    /// The parent of each instance after the first.
    parents: Vec<Site>,
    /// Invitations that were made in good time, each with its child.
    spares: Vec<(Site, Joining)>,
    /// Whether links are left and dropped in this run.
    is_fickle: bool,
    heals_at: Option<Time>,
    changes: Vec<Id>,
}

impl Ties {
    /// For the first instance and so many more.
    pub fn new(others: usize, mut rng: Rng) -> Self {
        let parents = (1..=others).map(|site| Site(rng.usize(..site))).collect();
        Self {
            is_fickle: rng.u8(..3) == 0,
            rng,
            parents,
            spares: Vec::new(),
            heals_at: None,
            changes: Vec::new(),
        }
    }

    fn links(&self) -> Vec<(Site, Site)> {
        (1..).map(Site).zip(self.parents.iter().copied()).collect()
    }

    /// The children that lead from `top` down to `site`, if it is there.
    pub fn path(&self, top: Site, site: Site) -> Option<Vec<Site>> {
        if site == top {
            return Some(Vec::new());
        }
        let above = self.path(top, *self.parents.get(site.0.checked_sub(1)?)?)?;
        Some([above, vec![site]].concat())
    }

    pub fn join_all(&mut self, net: &mut Net) -> Verdict {
        for (child, parent) in self.links() {
            net.at(parent).adopt(child)?;
            for _ in 0..3 {
                self.spares
                    .extend(net.invite(child)?.map(|joining| (child, joining)));
            }
        }
        Ok(())
    }

    pub fn strike(&mut self, net: &mut Net) {
        let Some((child, parent)) = self.rng.choice(self.links()) else {
            return;
        };
        let force = self.rng.bool();
        let (site, change) = match self.rng.u8(..6) {
            0 if self.is_fickle => (child, KinChange::Leave { force }),
            1 if self.is_fickle => (
                parent,
                KinChange::Drop {
                    name: Net::name_of_site(child),
                    force,
                },
            ),
            2 | 3 if let Some((child, joining)) = self.rng.choice(&self.spares) => {
                (*child, KinChange::Join(Box::new(joining.clone())))
            }
            _ => {
                let longest = [millis(100), secs(3), secs(14)][self.rng.usize(..3)];
                self.heals_at = Some(net.now() + up_to(&mut self.rng, longest));
                return net.isolate(child);
            }
        };
        let sockets = net.at(site).any_sockets();
        if !sockets.is_empty() {
            self.changes
                .push(net.begin(&sockets, Request::Change(Change::Kin(change))));
        }
    }

    pub fn mend_what_is_due(&mut self, net: &mut Net) {
        if self.heals_at.take_if(|at| *at <= net.now()).is_some() {
            net.heal();
        }
    }

    /// To be called when faults have stopped. Any link that has ended is made anew. One is made anew too
    /// if both its ends have moved to new ports while they were apart, as an operator would have to.
    /// Says whether it has had to end a link for that.
    pub fn mend(&mut self, net: &mut Net) -> Verdict<bool> {
        let mut has_ended_link = false;
        std::mem::take(&mut self.changes)
            .into_iter()
            .try_for_each(|id| net.outcome(id).map(drop))?;
        for (child, parent) in self.links() {
            let (deadline, name) = (net.now() + MEND_TIME, Net::name_of_site(child));
            loop {
                let above = net.at(child).family()?.parent;
                let below = net
                    .at(parent)
                    .family()?
                    .children
                    .into_iter()
                    .find(|it| it.name == name);
                match (&above, &below) {
                    (Some(above), Some(below))
                        if [above, below]
                            .iter()
                            .all(|it| it.state == LinkState::Up && !it.leaving) =>
                    {
                        break;
                    }
                    (None, None) if net.adopt(child).is_ok() => continue,
                    _ if net.now() > deadline - MEND_TIME / 2
                        && net.have_lost_each_other(parent, child) =>
                    {
                        _ = net.at(parent).change_link(KinChange::Drop {
                            name: name.clone(),
                            force: true,
                        })?;
                        _ = net
                            .at(child)
                            .change_link(KinChange::Leave { force: true })?;
                        has_ended_link = true;
                    }
                    _ => net.run_for(secs(1))?,
                }
                Invariant::Recovery.require(net.now() < deadline, || {
                    format!("{name} sees {above:?}, and its parent {below:?}")
                })?;
            }
        }
        Ok(has_ended_link)
    }
}
