//! The options of `qos` that concern preemption, and how listings show the terms of a QOS or a partition.

use std::time::Duration;

use banyan_sched::{PreemptionMode, PreemptionTerms, QosChange, QosUpdate, units};
use clap::Args;
use serde::Serialize;

use crate::config::accounting::{parse_list, parse_name};
use crate::table::Cell;

/// These aliases make clap parse one word into a whole value.
type PreemptedList = Vec<String>;
type ModeSetting = Option<PreemptionMode>;
type DurationSetting = Option<Duration>;

#[derive(Args)]
pub struct PreemptionOptions {
    /// The QOS whose jobs its jobs may preempt, or none
    #[arg(long, value_name = "QOS,...", value_parser = parse_preempted)]
    preempt: Option<PreemptedList>,
    /// How its own jobs are preempted: off, cancel, requeue, checkpoint or suspend; none leaves it to the partition
    #[arg(long, value_name = "MODE", value_parser = parse_mode)]
    preempt_mode: Option<ModeSetting>,
    /// How long its jobs run on after they are preempted, or none
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    preempt_grace: Option<DurationSetting>,
    /// How long its jobs run before they can be preempted, or none
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    preempt_exempt: Option<DurationSetting>,
}

fn parse_preempted(list: &str) -> Result<PreemptedList, String> {
    parse_list(if list == "none" { "" } else { list }, parse_name)
}

fn parse_mode(text: &str) -> Result<ModeSetting, String> {
    (text != "none").then(|| text.parse()).transpose()
}

fn parse_duration(text: &str) -> Result<DurationSetting, units::Error> {
    (text != "none")
        .then(|| units::parse_duration(text))
        .transpose()
}

impl PreemptionOptions {
    /// An update that changes what these options give, and nothing else.
    pub fn into_update(self) -> QosUpdate {
        let replace = |names: PreemptedList| {
            [QosChange::Clear]
                .into_iter()
                .chain(names.into_iter().map(QosChange::Grant))
        };
        QosUpdate {
            preempts: self.preempt.into_iter().flat_map(replace).collect(),
            preempt_mode: self.preempt_mode,
            preempt_grace: self.preempt_grace,
            preempt_exempt_time: self.preempt_exempt,
            ..QosUpdate::default()
        }
    }
}

/// How the jobs of a QOS or a partition are preempted. Scripts rely on these keys.
#[derive(Serialize)]
pub struct PreemptionTermsJson {
    preempt_mode: Option<PreemptionMode>,
    preempt_grace: Option<f64>,
    preempt_exempt: Option<f64>,
}

impl From<PreemptionTerms> for PreemptionTermsJson {
    fn from(terms: PreemptionTerms) -> Self {
        Self {
            preempt_mode: terms.mode,
            preempt_grace: terms.grace.as_ref().map(Duration::as_secs_f64),
            preempt_exempt: terms.exempt_time.as_ref().map(Duration::as_secs_f64),
        }
    }
}

/// The terms in a table, as in `requeue, grace 30s, exempt 5m`.
pub fn preemption_cell(terms: PreemptionTerms) -> Cell {
    let time =
        |word, time: Option<Duration>| Some(format!("{word} {}", units::format_duration(time?)));
    let parts = [
        terms.mode.map(|mode| mode.name().to_owned()),
        time("grace", terms.grace),
        time("exempt", terms.exempt_time),
    ];
    let parts = Vec::from_iter(parts.into_iter().flatten());
    Cell::or_dash((!parts.is_empty()).then(|| parts.join(", ")))
}
