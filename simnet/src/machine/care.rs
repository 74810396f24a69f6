//! A machine's vital signs, its health script and its reboot command.

use std::time::Duration;

use banyan_node::core::{Input, Probe, Probed};
use banyan_node::vitals::Outfit;
use banyan_sched::ClusterVersion;

use super::{Event, Machine, Shared};
use crate::{Time, agenda, secs};

/// How long a machine is off when it reboots.
pub(crate) const REBOOT_TIME: Duration = secs(20);

/// What an agent finds on its machine.
#[derive(Clone, Debug, Default)]
pub struct Condition {
    /// It holds from the agent's next start.
    pub outfit: Outfit,
    /// The version of an older release that its agent pretends to be, from its next start.
    pub older_release: Option<ClusterVersion>,
    /// What its health script fails with.
    pub sickness: Option<String>,
    /// Whether its reboot command fails.
    pub resists_reboot: bool,
}

impl Machine {
    pub(super) fn probe(&mut self, shared: &mut Shared, now: Time, probe: Probe) {
        let result = match probe {
            Probe::Measure => Probed::Measure(Default::default()),
            Probe::Examine => Probed::Examine(Default::default()),
            Probe::Health => Probed::Health(self.condition.sickness.clone().map_or(Ok(()), Err)),
            Probe::Reboot if self.condition.resists_reboot => {
                Probed::Reboot("the reboot command failed".into())
            }
            Probe::Reboot => {
                return shared
                    .agenda
                    .plan(now, agenda::Event::Machine(self.node, Event::PowerOff));
            }
        };
        self.tell_agent(&mut shared.agenda, Input::Probed(result));
    }
}
