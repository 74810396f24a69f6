//! The options that say how a job handles failures of its nodes.

use std::time::Duration;

use banyan_sched::{Resilience, Spare, Tolerate};
use clap::Args;

use crate::values;

#[derive(Args)]
pub struct FaultOptions {
    /// Which node failures the job survives: none, those before its start, or all
    #[arg(long, value_name = "none|start|all", default_value = "start", value_parser = tolerate)]
    tolerate: Tolerate,
    /// The same as --tolerate all
    #[arg(short = 'k', long, overrides_with = "tolerate")]
    no_kill: bool,
    /// Prepare more nodes than the job needs, and start on the first that are ready
    #[arg(long, value_name = "COUNT|PERCENT%", default_value = "0")]
    spare: Spare,
    /// Replace a node that is not ready after this long
    #[arg(long, value_name = "DURATION", value_parser = values::parse_timeout)]
    launch_timeout: Option<Duration>,
}

fn tolerate(word: &str) -> Result<Tolerate, &'static str> {
    match &*word.to_ascii_lowercase() {
        "none" => Ok(Tolerate::None),
        "start" => Ok(Tolerate::Start),
        "all" => Ok(Tolerate::All),
        _ => Err("use none, start or all"),
    }
}

impl FaultOptions {
    /// Converts the options. Fails if spares are combined with `--tolerate none`.
    pub fn into_resilience(self) -> Result<Resilience, String> {
        let tolerate = match self.no_kill {
            true => Tolerate::All,
            false => self.tolerate,
        };
        if tolerate == Tolerate::None && self.spare.count_for(1) > 0 {
            return Err(
                "--tolerate none replaces no node, so it has no use for --spare; leave one out"
                    .into(),
            );
        }
        Ok(Resilience {
            tolerate,
            spare: self.spare,
            launch_timeout: self.launch_timeout,
        })
    }
}
