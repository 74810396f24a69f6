//! The rows of the option table for queued jobs.

use banyan_sched::{Array, JobKind, units};
use serde_json::json;

use crate::options::facets::Show::NoRow;
use crate::options::facets::Step::Ignores;
use crate::options::facets::job_options;
use crate::values;

job_options! {
    /// The options that only a queued job has, and a foreground job lacks.
    struct BackgroundOptions {
        /// Queue an array with these indices, such as 1-1000, 0,6,16-32 or 0-15:4; append %5 to run at
        /// most five at once
        #[arg(short = 'a', long, value_name = "INDICES", value_parser = units::parse_array)]
        array: Option<Array> {
            set: |job, options| job.array = options.array.clone(),
            get: Some(|job| json!(job.array.as_ref().map(values::format_array))),
            show: NoRow, sbatch: Some("SBATCH_ARRAY_INX"), step: Ignores, update: [],
        }
        /// Run the job again if it loses a node (the default)
        #[arg(long, overrides_with = "no_requeue")]
        requeue: bool {
            set: |job, options| options.set_requeue(&mut job.spec.kind),
            get: Some(|job| json!(job.spec.kind == JobKind::Background { requeue: true })),
            show: NoRow, sbatch: Some("SBATCH_REQUEUE"), step: Ignores, update: [],
        }
        /// Start the job at most once
        #[arg(long)]
        no_requeue: bool {
            set: |job, options| options.set_requeue(&mut job.spec.kind),
            get: None,
            show: NoRow, sbatch: Some("SBATCH_NO_REQUEUE"), step: Ignores, update: [],
        }
    }
}

impl BackgroundOptions {
    fn set_requeue(&self, kind: &mut JobKind) {
        if *kind != JobKind::Foreground {
            let requeue = !self.no_requeue;
            *kind = JobKind::Background { requeue };
        }
    }
}
