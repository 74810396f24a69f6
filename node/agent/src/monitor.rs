//! Measures the node's load, runs its health script, and reports both to the leader. Also runs the reboot
//! command when the leader asks.

use std::time::{Duration, Instant};

use banyan_api::operations::Containment;
use banyan_protocol::ToLeader;
use banyan_protocol::health::{HealthReport, LoadSample};

use crate::io::{Probe, Setup};
use crate::sending::{Overlay, SendRouted};

const MEASURE_EVERY_TICKS: u64 = 5;
/// A load that has hardly changed is reported only this often.
const RESEND_AFTER: Duration = Duration::from_secs(60);

pub struct HealthMonitor {
    health_report: HealthReport,
    /// The sample that was last sent to the leader, and when.
    last_sent: (LoadSample, Instant),
    ticks: u64,
    /// When the health script runs next, unless it is running.
    next_check_at: Option<Instant>,
    /// The log index of the last reboot request, and the reason if the command has failed.
    reboot: Option<(u64, Option<String>)>,
    probes: Vec<Probe>,
}

fn differs_much(a: LoadSample, b: LoadSample) -> bool {
    (a.load - b.load).abs() > (a.load / 10.0).max(0.25)
        || a.available_mib.abs_diff(b.available_mib) > a.available_mib / 20
}

impl HealthMonitor {
    pub fn new(now: Instant, setup: &Setup) -> Self {
        let health = setup.capabilities.health_interval.map(|_| Probe::Health);
        Self {
            health_report: HealthReport {
                serial: (setup.boot, 0),
                version: setup.version,
                capabilities: setup.capabilities,
                ..HealthReport::default()
            },
            last_sent: (LoadSample::default(), now),
            ticks: 0,
            next_check_at: None,
            reboot: None,
            probes: health.into_iter().chain([Probe::Measure]).collect(),
        }
    }

    pub fn poll_probe(&mut self) -> Option<Probe> {
        self.probes.pop()
    }

    /// Returns the report with a new serial number, and counts it as sent. `containment` comes from the
    /// keeper.
    pub fn next_report(&mut self, now: Instant, containment: Containment) -> HealthReport {
        self.health_report.containment = containment;
        self.health_report.serial.1 += 1;
        self.last_sent = (self.health_report.sample, now);
        self.health_report.clone()
    }

    pub fn handle_tick(&mut self, now: Instant) {
        self.ticks += 1;
        if self.ticks.is_multiple_of(MEASURE_EVERY_TICKS) {
            self.probes.push(Probe::Measure);
        }
        if self.next_check_at.take_if(|at| *at <= now).is_some() {
            self.probes.push(Probe::Health);
        }
    }

    pub fn handle_sample(&mut self, now: Instant, sample: LoadSample, overlay: &mut Overlay) {
        self.health_report.sample = sample;
        if differs_much(self.last_sent.0, sample) || now >= self.last_sent.1 + RESEND_AFTER {
            self.send_report(now, overlay);
        }
    }

    pub fn handle_check_result(
        &mut self,
        now: Instant,
        result: Result<(), String>,
        overlay: &mut Overlay,
    ) {
        let interval = self.health_report.capabilities.health_interval;
        self.next_check_at = interval.map(|interval| now + interval);
        if self.health_report.script_result.replace(result) != self.health_report.script_result {
            self.send_report(now, overlay);
        }
    }

    /// Runs the reboot command once for each request, which `index` identifies. The leader repeats its
    /// request until the node is back, or until it hears of a failure.
    pub fn handle_reboot(&mut self, index: u64, overlay: &mut Overlay) {
        match &self.reboot {
            Some((known, Some(failure))) if *known == index => {
                overlay.send_to_leader(ToLeader::RebootFailed(index, failure.clone()))
            }
            Some((known, _)) if *known >= index => {}
            _ => {
                self.reboot = Some((index, None));
                self.probes.push(Probe::Reboot);
            }
        }
    }

    pub fn handle_reboot_failure(&mut self, reason: String) {
        if let Some((_, failure)) = &mut self.reboot {
            *failure = Some(reason);
        }
    }

    /// Sends nothing without a path to the leader, as each new path begins with a report anyway.
    fn send_report(&mut self, now: Instant, overlay: &mut Overlay) {
        if overlay.is_attached() {
            let health_report = self.next_report(now, self.health_report.containment);
            overlay.send_to_leader(ToLeader::Health(Box::new(health_report)));
        }
    }
}
