//! Applies changes to reservations, and keeps their nodes up.

use std::time::Duration;

use banyan_api::reservation::ReservationChange;
use banyan_sched::Node;

use crate::State;

/// A start that is no further in the past stays as it is, so that the time which a request takes to arrive does
/// not move the reservation's end.
const MAX_LATENESS: Duration = Duration::from_secs(60);

impl State {
    pub(super) fn change_reservation(&mut self, change: ReservationChange) -> Result<(), String> {
        let spec = match change {
            ReservationChange::Delete(name) => return self.jobs.delete_reservation(&name),
            ReservationChange::Create(spec) if self.jobs.reservation(&spec.name).is_some() => {
                return Err(format!("there is a reservation {:?} already", spec.name));
            }
            ReservationChange::Create(mut spec) => {
                if spec.times.recurrence.is_none()
                    && self.stamp.wall.since(spec.times.start) > MAX_LATENESS
                {
                    spec.times.start = self.stamp.wall;
                }
                spec
            }
            ReservationChange::Update(spec) => {
                self.jobs.require_reservation(&spec.name).map(|_| spec)?
            }
        };
        let nodes = self.nodes_to_reserve();
        self.jobs
            .reserve(self.stamp, &self.settings.rules, *spec, &nodes)
    }

    fn nodes_to_reserve(&self) -> Vec<Node> {
        self.sched_nodes(self.nodes.up())
    }

    /// Call this after an entry that may have changed which nodes take jobs, or which are reserved.
    pub(super) fn replace_reserved_nodes(&mut self) {
        if self
            .jobs
            .has_reserved_nodes_to_replace(|node| self.available_keeper(node).is_some())
        {
            let nodes = self.nodes_to_reserve();
            self.jobs
                .replace_reserved_nodes(self.stamp, &self.settings.rules, &nodes);
        }
    }
}
