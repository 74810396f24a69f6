//! The node's vital signs and its health script, which go to the root on the beat, and its reboot.

use std::time::{Duration, Instant};

use banyan_api::operations::Containment;
use banyan_overlay::Overlay;
use banyan_sched::ClusterVersion;

use super::io::Probe;
use super::post::Post;
use crate::protocol::{Direct, ToRoot};
use crate::vitals::{Outfit, Sample, Vitals};

const MEASURE_EVERY_BEATS: u64 = 5;
/// Signs that have hardly changed are sent this often.
const REPEAT_AFTER: Duration = Duration::from_secs(60);

pub struct Monitor {
    vitals: Vitals,
    /// What the root was last told, and when.
    told: (Sample, Instant),
    beats: u64,
    /// When the health script runs next, unless it is running.
    check_at: Option<Instant>,
    /// The last order to reboot, and why it has failed.
    reboot: Option<(u64, Option<String>)>,
    probes: Vec<Probe>,
}

fn differs_much(a: Sample, b: Sample) -> bool {
    (a.load - b.load).abs() > (a.load / 10.0).max(0.25)
        || a.available_mib.abs_diff(b.available_mib) > a.available_mib / 20
}

impl Monitor {
    pub fn new(now: Instant, boot: u64, version: ClusterVersion, outfit: Outfit) -> Self {
        let health = outfit.health_interval.map(|_| Probe::Health);
        Self {
            vitals: Vitals {
                serial: (boot, 0),
                version,
                outfit,
                ..Vitals::default()
            },
            told: (Sample::default(), now),
            beats: 0,
            check_at: None,
            reboot: None,
            probes: health.into_iter().chain([Probe::Measure]).collect(),
        }
    }

    pub fn poll_probe(&mut self) -> Option<Probe> {
        self.probes.pop()
    }

    /// The signs, for a report that is being sent with what the keeper has said.
    pub fn report(&mut self, now: Instant, containment: Containment) -> Vitals {
        self.vitals.containment = containment;
        self.vitals.serial.1 += 1;
        self.told = (self.vitals.sample, now);
        self.vitals.clone()
    }

    pub fn handle_beat(&mut self, now: Instant) {
        self.beats += 1;
        self.probes.extend(
            self.beats
                .is_multiple_of(MEASURE_EVERY_BEATS)
                .then_some(Probe::Measure),
        );
        self.probes.extend(
            self.check_at
                .take_if(|at| *at <= now)
                .map(|_| Probe::Health),
        );
    }

    pub fn handle_sample(&mut self, now: Instant, sample: Sample, overlay: &mut Overlay<Direct>) {
        self.vitals.sample = sample;
        if differs_much(self.told.0, sample) || now >= self.told.1 + REPEAT_AFTER {
            self.tell(now, overlay);
        }
    }

    pub fn handle_verdict(
        &mut self,
        now: Instant,
        verdict: Result<(), String>,
        overlay: &mut Overlay<Direct>,
    ) {
        self.check_at = self
            .vitals
            .outfit
            .health_interval
            .map(|interval| now + interval);
        if self.vitals.verdict.replace(verdict) != self.vitals.verdict {
            self.tell(now, overlay);
        }
    }

    /// The root repeats its order until the node is back, or it hears of a failure.
    pub fn handle_reboot(&mut self, order: u64, overlay: &mut Overlay<Direct>) {
        match &self.reboot {
            Some((known, Some(failure))) if *known == order => {
                overlay.tell_root(ToRoot::NoReboot(order, failure.clone()))
            }
            Some((known, _)) if *known >= order => {}
            _ => {
                self.reboot = Some((order, None));
                self.probes.push(Probe::Reboot);
            }
        }
    }

    pub fn handle_no_reboot(&mut self, clause: String) {
        if let Some((_, failure)) = &mut self.reboot {
            *failure = Some(clause);
        }
    }

    /// Without a path it says nothing, as each new path begins with a report.
    fn tell(&mut self, now: Instant, overlay: &mut Overlay<Direct>) {
        if overlay.is_attached() {
            let vitals = self.report(now, self.vitals.containment);
            overlay.tell_root(ToRoot::Vitals(Box::new(vitals)));
        }
    }
}
