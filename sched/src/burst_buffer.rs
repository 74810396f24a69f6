//! Burst buffers: scratch space that a job gets before it takes its cores, and gives back after it has freed
//! them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The longest [`BurstBuffer::directives`].
pub const MAX_DIRECTIVE_BYTES: usize = 4096;

/// A site's scratch space, and its programs for staging.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BurstBufferRules {
    /// The MiB of space.
    pub capacity: u64,
    /// The most MiB that the jobs of one user hold together.
    pub max_per_user: Option<u64>,
    /// The program that prepares a job's buffer.
    pub stage_in: String,
    /// The program that saves what a job has written, and removes the buffer.
    pub stage_out: String,
    /// How long either program may run.
    pub timeout: Duration,
}

/// The scratch space that a job asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BurstBuffer {
    /// The size in MiB.
    pub size: u64,
    /// What the user has written for the site's programs. Banyan does not interpret it.
    pub directives: String,
}

impl BurstBuffer {
    /// Refuses a buffer that the site could never give.
    pub(crate) fn check(&self, rules: Option<&BurstBufferRules>) -> Result<(), String> {
        let rules = rules.ok_or("this instance has no burst buffer")?;
        let most = rules.capacity.min(rules.max_per_user.unwrap_or(u64::MAX));
        if self.directives.len() > MAX_DIRECTIVE_BYTES || self.directives.contains('\0') {
            Err(format!(
                "a job's burst buffer directives are text of at most {MAX_DIRECTIVE_BYTES} bytes"
            ))
        } else if !(1..=most).contains(&self.size) {
            let size = self.size;
            Err(format!(
                "the job asks for a burst buffer of {size} MiB, but may have from 1 to {most} MiB"
            ))
        } else {
            Ok(())
        }
    }
}
