//! The rows of the option table for a job's name and labels.

use banyan_sched::Labels;
use serde_json::json;

use super::non_empty;
use crate::options::facets::Show::{NoRow, Row};
use crate::options::facets::Step::Ignores;
use crate::options::facets::job_options;
use crate::values;

job_options! {
    /// The options that describe a job to people.
    struct NamingOptions {
        /// The job's name [default: the command's]
        #[arg(short = 'J', long, value_name = "NAME", value_parser = values::job_name)]
        job_name: Option<String> {
            // A job always has a name, so the hook cannot unset it.
            set: |job, options| if let Some(name) = non_empty(options.job_name.clone()) { job.spec.name = name },
            get: Some(|job| json!(job.spec.name)),
            show: NoRow, sbatch: Some("SBATCH_JOB_NAME"), step: Ignores,
            update: [
                |flag| flag.help("The job's new name").display_order(0),
                name: |given| match given.job_name.as_deref() {
                    Some("") => return Err("a job's name cannot be empty".into()),
                    _ => given.job_name.clone(),
                }
            ],
        }
        /// A note that `show` and `jobs --json` give with the job, of at most 1024 bytes
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = values::label)]
        comment: Option<String> {
            set: |job, options| job.spec.labels.comment = non_empty(options.comment.clone()),
            get: Some(|job| json!(job.spec.labels.comment)),
            show: Row("Comment"), sbatch: None, step: Ignores,
            update: [
                |flag| flag.help("The job's new comment; an empty one removes it"),
                labels: |given| given.labels()
            ],
        }
        /// The account to record with the job
        #[arg(short = 'A', long, value_name = "NAME", value_parser = values::label)]
        account: Option<String> {
            set: |job, options| job.spec.labels.account = non_empty(options.account.clone()),
            get: Some(|job| json!(job.spec.labels.account)),
            show: Row("Account"), sbatch: Some("SBATCH_ACCOUNT"), step: Ignores,
            update: [|flag| flag.help("The job's new account; an empty one removes it")],
        }
        /// The quality of service to record with the job
        #[arg(short = 'q', long, value_name = "NAME", value_parser = values::label)]
        qos: Option<String> {
            set: |job, options| job.spec.labels.qos = non_empty(options.qos.clone()),
            get: Some(|job| json!(job.spec.labels.qos)),
            show: Row("QOS"), sbatch: Some("SBATCH_QOS"), step: Ignores,
            update: [|flag| flag.help("The job's new QOS; an empty one removes it")],
        }
        /// The workload key to record with the job
        #[arg(long, value_name = "KEY", value_parser = values::label)]
        wckey: Option<String> {
            set: |job, options| job.spec.labels.wckey = non_empty(options.wckey.clone()),
            get: Some(|job| json!(job.spec.labels.wckey)),
            show: Row("Workload key"), sbatch: Some("SBATCH_WCKEY"), step: Ignores,
            update: [|flag| flag.help("The job's new workload key; an empty one removes it")],
        }
    }
}

impl NamingOptions {
    fn labels(&self) -> Labels {
        Labels {
            comment: self.comment.clone(),
            account: self.account.clone(),
            qos: self.qos.clone(),
            wckey: self.wckey.clone(),
        }
    }
}
