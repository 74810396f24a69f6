//! The rows of the option table for failures of nodes.

use std::time::Duration;

use banyan_sched::{Spare, Tolerate, units};
use clap::builder::BoolishValueParser;
use serde_json::json;

use crate::options::facets::Show::{NoRow, Row};
use crate::options::facets::Step::Ignores;
use crate::options::facets::job_options;
use crate::values;

job_options! {
    /// The options that say how a job handles failures of its nodes.
    struct FaultOptions {
        /// Which node failures the job survives: none, those before its start, or all [default: start]
        #[arg(long, value_name = "none|start|all", value_parser = values::tolerate)]
        tolerate: Option<Tolerate> {
            set: |job, options| job.spec.resilience.tolerate = options.tolerate(),
            get: Some(|job| json!(job.spec.resilience.tolerate)),
            show: Row("Tolerate"), sbatch: None, step: Ignores, update: [],
        }
        /// The same as --tolerate all
        #[arg(short = 'k', long, value_name = "off", num_args = 0..=1, require_equals = true, overrides_with = "tolerate")]
        #[arg(default_missing_value = "on", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
        no_kill: Option<bool> {
            set: |job, options| job.spec.resilience.tolerate = options.tolerate(),
            get: None, show: NoRow, sbatch: Some("SBATCH_NO_KILL"), step: Ignores, update: [],
        }
        /// For batch and alloc with --tolerate all: ask for a new node in place of each that is lost
        #[arg(long)]
        replace_nodes: bool {
            set: |job, options| job.spec.resilience.replaces_nodes = options.replace_nodes,
            get: Some(|job| json!(job.spec.resilience.replaces_nodes)),
            show: Row("Replace nodes"), sbatch: None, step: Ignores, update: [],
        }
        /// Prepare more nodes than the job needs, and start on the first that are ready [default: 0]
        #[arg(long, value_name = "COUNT|PERCENT%")]
        spare: Option<Spare> {
            set: |job, options| job.spec.resilience.spare = options.spare.unwrap_or_default(),
            get: Some(|job| match job.spec.resilience.spare {
                Spare::Count(count) => json!(count),
                Spare::Percent(percent) => json!(format!("{percent}%")),
            }),
            show: Row("Spare nodes"), sbatch: None, step: Ignores, update: [],
        }
        /// Replace a node that is not ready after this long
        #[arg(long, value_name = "DURATION", value_parser = values::parse_timeout)]
        launch_timeout: Option<Duration> {
            set: |job, options| job.spec.resilience.launch_timeout = options.launch_timeout,
            get: Some(|job| json!(job.spec.resilience.launch_timeout.map(units::format_duration))),
            show: Row("Launch timeout"), sbatch: None, step: Ignores, update: [],
        }
    }
}

impl FaultOptions {
    fn tolerate(&self) -> Tolerate {
        match self.no_kill {
            Some(true) => Tolerate::All,
            Some(false) | None => self.tolerate.unwrap_or_default(),
        }
    }
}
