//! Answers an agent's `Probe` requests, which concern its own machine and not the mesh: measurements,
//! diagnostics, the health script and the reboot command.

use std::time::Duration;

use banyan_agent::{Input, Probe, ProbeResult};
use banyan_protocol::health::Capabilities;
use banyan_sched::ClusterVersion;

use super::{Event, Machine};
use crate::event_queue::EventQueue;
use crate::{Time, secs};

/// How long a machine is off when it reboots.
pub(crate) const REBOOT_TIME: Duration = secs(20);

/// The properties of one machine that a story can change.
#[derive(Clone, Debug, Default)]
pub struct MachineConfig {
    /// The capabilities that the agent reports. A change takes effect at the agent's next start.
    pub capabilities: Capabilities,
    /// If set, the agent pretends to be an older release with this cluster version, from its next start.
    pub older_release: Option<ClusterVersion>,
    /// If set, the health script fails with this message.
    pub health_error: Option<String>,
    /// Whether the reboot command fails.
    pub reboot_fails: bool,
    /// How much longer than usual the site's programs for mail and staging take.
    pub program_delay: Duration,
    /// Whether those programs fail.
    pub programs_fail: bool,
}

impl Machine {
    pub(super) fn probe(&mut self, events: &mut EventQueue, now: Time, probe: Probe) {
        let result = match probe {
            Probe::Measure => ProbeResult::Measure(Default::default()),
            Probe::Diagnose => ProbeResult::Diagnose(Default::default()),
            Probe::Health => {
                ProbeResult::Health(self.config.health_error.clone().map_or(Ok(()), Err))
            }
            Probe::Reboot if self.config.reboot_fails => {
                ProbeResult::Reboot("the reboot command failed".into())
            }
            Probe::Reboot => return events.schedule_machine(now, self.node, Event::PowerOff),
        };
        self.send_to_agent(events, Input::ProbeResult(result));
    }
}
