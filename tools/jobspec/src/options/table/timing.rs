//! The rows of the option table for a job's start and time limit.

use std::convert::identity;
use std::time::Duration;

use banyan_sched::{Dependency, TimeLimit, Timestamp, units};
use clap::builder::Resettable::Reset;
use serde_json::{Value, json};

use crate::options::facets::Show::{NoRow, Row, Time};
use crate::options::facets::Step::Ignores;
use crate::options::facets::job_options;
use crate::time_spec::unix_seconds;
use crate::{time_spec, values};

/// What `--nice` means without a value, as in Slurm.
pub const BARE_NICE: &str = "100";

job_options! {
    /// The options that say when a job may start, and how long it may run.
    struct TimingOptions {
        /// End the job after this long: 90s, 2h, HH:MM:SS, a number of minutes, or unlimited
        /// [default: the partition's]
        #[arg(short = 't', long, value_name = "DURATION", allow_negative_numbers = true, value_parser = values::time_limit)]
        time: Option<TimeLimit> {
            set: |job, options| job.spec.time_limit = options.time.unwrap_or_default(),
            get: Some(|job| match job.spec.time_limit {
                TimeLimit::Default => Value::Null,
                TimeLimit::Unlimited => json!("unlimited"),
                TimeLimit::Of(limit) => json!(limit.as_secs_f64() / 60.0),
            }),
            // `update` has its own -t, which may be relative to each job's current limit.
            show: NoRow, sbatch: Some("SBATCH_TIMELIMIT"), step: Ignores, update: [],
        }
        /// Accept a time limit as short as this, to start sooner, or if --deadline or a limit allows no more
        #[arg(long, value_name = "DURATION", value_parser = values::time_limit)]
        time_min: Option<TimeLimit> {
            set: |job, options| job.spec.start_limits.min_time = options.time_min.and_then(|limit| limit.or(None)),
            get: Some(|job| json!(job.spec.start_limits.min_time.map(units::format_duration))),
            show: Row("Shortest time limit"), sbatch: None, step: Ignores, update: [],
        }
        /// End by this time, and give up once that is no longer possible
        #[arg(long, value_name = "TIME", value_parser = time_spec::parse_future)]
        deadline: Option<Timestamp> {
            set: |job, options| job.spec.start_limits.deadline = options.deadline,
            get: Some(|job| json!(job.spec.start_limits.deadline.map(unix_seconds))),
            show: Time("Deadline"), sbatch: None, step: Ignores, update: [],
        }
        /// Give up unless the job gets its nodes within this time [without a value: 1 s]
        #[arg(short = 'I', long, value_name = "SECONDS", num_args = 0..=1, require_equals = true)]
        #[arg(default_missing_value = "1", value_parser = units::parse_duration)]
        immediate: Option<Duration> {
            set: |job, options| job.spec.start_limits.max_wait = options.immediate.filter(|wait| !wait.is_zero()),
            get: Some(|job| json!(job.spec.start_limits.max_wait.map(units::format_duration))),
            show: Row("Longest wait"), sbatch: None, step: Ignores, update: [],
        }
        /// Start no earlier than this: now+1hour, 16:00, midnight, tomorrow or YYYY-MM-DD[THH:MM[:SS]]
        #[arg(short = 'b', long, value_name = "TIME", value_parser = time_spec::parse_future)]
        begin: Option<Timestamp> {
            set: |job, options| job.deferral.begin = options.begin,
            get: Some(|job| json!(job.deferral.begin.map(unix_seconds))),
            show: NoRow, sbatch: None, step: Ignores, update: [identity, begin: |given| given.begin],
        }
        /// Start after other jobs: after, afterok, afternotok, afterany or aftercorr with :ID, or
        /// singleton; join them with ',' for all or '?' for any
        #[arg(short = 'd', long, value_name = "LIST")]
        dependency: Option<String> {
            set: |job, options| {
                job.deferral.dependency = dependency(&options.dependency)?.filter(|list| !list.conditions.is_empty());
            },
            get: Some(|job| json!(job.deferral.dependency.as_ref().map(ToString::to_string))),
            show: NoRow, sbatch: None, step: Ignores,
            update: [identity, dependency: |given| dependency(&given.dependency)?],
        }
        /// Start only after `banyan release`
        #[arg(short = 'H', long)]
        hold: bool {
            set: |job, options| job.deferral.is_held = options.hold,
            get: Some(|job| json!(job.deferral.is_held)),
            show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// Order the job as if it were submitted POINTS minutes later [without a value: 100]
        #[arg(long, value_name = "POINTS", num_args = 0..=1, require_equals = true)]
        #[arg(default_missing_value = BARE_NICE)]
        nice: Option<i32> {
            set: |job, options| job.spec.nice = options.nice.unwrap_or_default(),
            get: Some(|job| json!(job.spec.nice)),
            show: Row("Nice"), sbatch: None, step: Ignores,
            update: [
                |flag| flag.help("Order the job as if it were submitted POINTS minutes later").display_order(2)
                    .num_args(1).require_equals(false).default_missing_value(Reset).allow_negative_numbers(true),
                nice: |given| given.nice
            ],
        }
    }
}

/// Clap does not parse a dependency, because the meaning of its ids depends on the instance that the command
/// goes to.
fn dependency(text: &Option<String>) -> Result<Option<Dependency>, String> {
    let parse = |text: &String| {
        text.parse()
            .map_err(|error| format!("invalid value '{text}' for '--dependency': {error}"))
    };
    text.as_ref().map(parse).transpose()
}
