//! Adds mail and burst buffers to the scenario `chaos`.

use fastrand::Rng;

use super::pick;
use crate::{Config, Job, Sim};

/// In MiB. A few jobs fill it.
const CAPACITY: u64 = 8;

/// Half of the instances have the site's programs.
pub fn draw_settings(config: &mut Config, rng: &mut Rng) {
    if rng.bool() {
        config.add_site_programs(CAPACITY);
    }
}

/// `hosts` are the nodes for which the job may be meant.
pub fn draw_requests(sim: &Sim, hosts: &[String], job: &mut Job, rng: &mut Rng) {
    if sim.config().settings.mail_program.is_none() {
        return;
    }
    job.mail_types = pick(
        rng,
        &[
            None,
            Some("FAIL,TIME_LIMIT_50"),
            Some("ALL,TIME_LIMIT"),
            Some("ALL,ARRAY_TASKS"),
        ],
    );
    // A job with a buffer is never delegated.
    let is_local = hosts.iter().all(|host| !host.contains('/'));
    job.buffer_size = (is_local && rng.u8(..4) == 0).then(|| rng.u64(1..=CAPACITY));
}
