//! Makes, breaks and repairs the links between the instances of a chaos run.

use banyan_api::federation::{FederationChange, JoinOptions, LinkInfo, LinkState};
use banyan_api::message::{Change, Request};
use fastrand::Rng;

use super::pick;
use crate::event_queue::random_duration;
use crate::{CommandId, InstanceIndex, Invariant, Sim, SimResult, Time, millis, secs};

const REPAIR_DEADLINE: Time = secs(120);

pub(super) struct LinkFaults {
    rng: Rng,
    /// The parent of each instance after the first.
    parents: Vec<InstanceIndex>,
    /// Invitations that were made before the faults began, each with the child that it is for.
    unused_invitations: Vec<(InstanceIndex, JoinOptions)>,
    /// Whether, in this run, children may leave their parents and parents may drop their children.
    may_unlink: bool,
    heals_at: Option<Time>,
    commands: Vec<CommandId>,
}

impl LinkFaults {
    /// Picks a random parent for each of the `others` instances that follow the first.
    pub fn new(others: usize, mut rng: Rng) -> Self {
        let parents = Vec::from_iter((1..=others).map(|child| InstanceIndex(rng.usize(..child))));
        Self {
            may_unlink: rng.u8(..3) == 0,
            rng,
            parents,
            unused_invitations: Vec::new(),
            heals_at: None,
            commands: Vec::new(),
        }
    }

    /// Every link, as `(child, parent)`.
    pub fn links(&self) -> Vec<(InstanceIndex, InstanceIndex)> {
        let children = (1..).map(InstanceIndex);
        children.zip(self.parents.iter().copied()).collect()
    }

    /// The path from `top` down to `instance`, without `top` itself. `None` if `instance` is neither `top`
    /// nor one of its descendants.
    pub fn path(&self, top: InstanceIndex, instance: InstanceIndex) -> Option<Vec<InstanceIndex>> {
        if instance == top {
            return Some(Vec::new());
        }
        let parent = *self.parents.get(instance.0.checked_sub(1)?)?;
        Some([self.path(top, parent)?, vec![instance]].concat())
    }

    pub fn join_all(&mut self, sim: &mut Sim) -> SimResult {
        for (child, parent) in self.links() {
            sim.switch_to(parent).accept_child(child)?;
            for _ in 0..3 {
                let invitation = sim.invite(child)?.map(|options| (child, options));
                self.unused_invitations.extend(invitation);
            }
        }
        Ok(())
    }

    pub fn inject(&mut self, sim: &mut Sim) {
        let Some((child, parent)) = self.rng.choice(self.links()) else {
            return;
        };
        let (force, name) = (self.rng.bool(), Sim::instance_name(child));
        let (instance, change) = match self.rng.u8(..6) {
            0 if self.may_unlink => (child, FederationChange::Leave { force }),
            1 if self.may_unlink => (parent, FederationChange::Drop { name, force }),
            2 | 3 if let Some((child, options)) = self.rng.choice(&self.unused_invitations) => {
                (*child, FederationChange::Join(Box::new(options.clone())))
            }
            _ => {
                let longest = pick(&mut self.rng, &[millis(100), secs(3), secs(14)]);
                self.heals_at = Some(sim.now() + random_duration(&mut self.rng, longest));
                return sim.isolate(child);
            }
        };
        let sockets = sim.switch_to(instance).any_sockets();
        if !sockets.is_empty() {
            self.commands
                .push(sim.begin(&sockets, Request::Change(Change::Federation(change))));
        }
    }

    pub fn undo_due(&mut self, sim: &mut Sim) {
        if self.heals_at.take_if(|at| *at <= sim.now()).is_some() {
            sim.heal();
        }
    }

    /// Restores every link. Call it once faults have stopped.
    ///
    /// A link that has ended is made again. If the agents at both ends of a link have moved to new ports
    /// while the two instances could not reach each other, the link is ended by force and then made again, as
    /// an operator would have to do. Returns whether any link had to be ended in that way.
    pub fn repair_links(&mut self, sim: &mut Sim) -> SimResult<bool> {
        let mut has_ended_link = false;
        for id in self.commands.drain(..) {
            _ = sim.outcome(id)?;
        }
        for (child, parent) in self.links() {
            let (deadline, name) = (sim.now() + REPAIR_DEADLINE, Sim::instance_name(child));
            loop {
                let above = sim.switch_to(child).federation()?.parent;
                let children = sim.switch_to(parent).federation()?.children;
                let below = children.into_iter().find(|link| link.name == name);
                let is_up = |link: &LinkInfo| link.state == LinkState::Up && !link.leaving;
                match (&above, &below) {
                    (Some(above), Some(below)) if is_up(above) && is_up(below) => break,
                    (None, None) if sim.accept_child(child).is_ok() => continue,
                    _ if sim.now() > deadline - REPAIR_DEADLINE / 2
                        && sim.have_stale_addresses(parent, child) =>
                    {
                        let (name, force) = (name.clone(), true);
                        sim.switch_to(parent);
                        _ = sim.change_link(FederationChange::Drop { name, force })?;
                        sim.switch_to(child);
                        _ = sim.change_link(FederationChange::Leave { force })?;
                        has_ended_link = true;
                    }
                    _ => sim.run_for(secs(1))?,
                }
                Invariant::Recovery.require(sim.now() < deadline, || {
                    format!("{name} sees {above:?}, and its parent {below:?}")
                })?;
            }
        }
        Ok(has_ended_link)
    }
}
