//! The runs that `banyan-sim` offers.

mod boot;
mod chaos;
mod copying;
mod errands;
mod fence;
mod launch;
mod phases;
mod rate;
mod storm;
mod streams;
mod ties;
mod users;
mod workload;

pub use self::boot::boot;
pub use self::chaos::chaos;
pub use self::fence::fence;
pub use self::launch::launch;
pub use self::rate::rate;
pub use self::streams::streams;
use crate::{Net, Verdict};

/// What came of a run. It depends on nothing but the run's arguments.
#[derive(Debug, PartialEq)]
pub struct Report {
    /// What happened, for people.
    pub lines: Vec<String>,
    /// Whether every invariant held.
    pub verdict: Verdict,
    /// Stands for the whole trace.
    pub digest: String,
}

impl Report {
    fn new(net: &Net, mut lines: Vec<String>, verdict: Verdict) -> Self {
        if let Err(violation) = &verdict {
            lines.push(format!(
                "FAILED at {:.6} s: {violation}",
                net.now().as_secs_f64()
            ));
        }
        Self {
            lines,
            verdict,
            digest: net.digest(),
        }
    }
}
