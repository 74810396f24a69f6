//! Runs that are a row of phases, and the table of what each cost.

use std::time::Duration;

use banyan_api::message::{Await, Request};
use banyan_sched::JobState;

use crate::{Invariant, Job, Net, Traffic, Verdict, millis};

/// The agents start within this time of each other, in any order.
const START_SPREAD: Duration = millis(500);

pub(super) type Phase = fn(&mut Net) -> Verdict;

pub(super) struct Phases {
    pub lines: Vec<String>,
}

impl Phases {
    pub fn titled(title: String) -> Self {
        let header = format!(
            "{:8}{:>9}{:>24}{:>24}{:>20}",
            "phase", "seconds", "messages max/median", "KiB max/median", "dials max/median"
        );
        Self {
            lines: vec![title, header],
        }
    }

    pub fn run(&mut self, net: &mut Net, phases: &[(&str, Phase)]) -> Verdict {
        for (name, phase) in phases {
            let (began, before) = (net.now(), net.traffic().to_vec());
            phase(net)?;
            let spread = |of: fn(&Traffic) -> u64| {
                let pairs = net.traffic().iter().zip(&before);
                max_and_median(pairs.map(|(now, was)| of(now) - of(was)))
            };
            self.lines.push(format!(
                "{name:8}{:>9.3}{:>24}{:>24}{:>20}",
                (net.now() - began).as_secs_f64(),
                spread(|it| it.messages),
                spread(|it| it.bytes >> 10),
                spread(|it| it.dials),
            ));
        }
        Ok(())
    }
}

pub(super) fn max_and_median(values: impl Iterator<Item = u64>) -> String {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    format!("{}/{}", values[values.len() - 1], values[values.len() / 2])
}

/// A cold start, which ends when `nodes --wait` would.
pub(super) fn start(net: &mut Net) -> Verdict {
    let mut order: Vec<_> = net.all().collect();
    net.shared.rng.shuffle(&mut order);
    let count = order.len() as u32;
    for node in order {
        net.start(node);
        net.run_for(START_SPREAD / count)?;
    }
    net.call(Request::Await(Await::Nodes { count })).map(drop)
}

/// Runs a job that must succeed.
pub(super) fn complete(net: &mut Net, job: Job) -> Verdict {
    let info = net.run(job)?;
    Invariant::Recovery.require(info.state == JobState::Completed, || {
        format!("the job did not complete: {info:?}")
    })
}
