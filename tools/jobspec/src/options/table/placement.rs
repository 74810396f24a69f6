//! The rows of the option table for the choice of nodes.

use std::convert::identity;
use std::path::PathBuf;

use banyan_sched::Sharing;
use serde_json::json;

use super::{List, non_empty};
use crate::hosts::HostSource;
use crate::options::facets::Show::{NoRow, Row};
use crate::options::facets::Step::{Ignores, RunOnly};
use crate::options::facets::job_options;
use crate::values::Exclusive;
use crate::{hosts, values};

job_options! {
    /// The options that say where a job may run. An empty value means no restriction.
    struct PlacementOptions {
        /// Run in whichever of these partitions can start the job first
        #[arg(short = 'p', long, value_name = "NAME,...", value_parser = values::partitions)]
        partition: Option<List<String>> {
            set: |job, options| job.spec.partitions = options.partition.clone().unwrap_or_default(),
            get: Some(|job| json!(non_empty(Some(job.spec.partitions.join(","))))),
            show: NoRow, sbatch: Some("SBATCH_PARTITION"), step: Ignores,
            update: [identity, partitions: |given| given.partition.clone()],
        }
        /// Use these nodes; a value with a '/' names a file that lists them
        #[arg(short = 'w', long, value_name = "HOSTLIST|FILE", value_parser = HostSource::parse)]
        nodelist: Option<HostSource> {
            set: |job, options| job.spec.request.hosts = non_empty(hostlist(&options.nodelist)?),
            get: Some(|job| json!(job.spec.request.hosts)),
            show: NoRow, sbatch: None, step: Ignores,
            update: [identity, hosts: |given| hostlist(&given.nodelist)?],
        }
        /// Use the nodes that this file lists
        #[arg(short = 'F', long, value_name = "FILE", overrides_with = "nodelist")]
        nodefile: Option<PathBuf> {
            set: |job, options| if let Some(path) = &options.nodefile { job.spec.request.hosts = Some(hosts::read_file(path)?) },
            get: None,
            show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// Avoid these nodes; a value with a '/' names a file that lists them
        #[arg(short = 'x', long, value_name = "HOSTLIST|FILE", value_parser = HostSource::parse)]
        exclude: Option<HostSource> {
            set: |job, options| job.spec.request.excluded = non_empty(hostlist(&options.exclude)?),
            get: Some(|job| json!(job.spec.request.excluded)),
            show: Row("Excluded"), sbatch: None, step: Ignores,
            update: [identity, excluded: |given| hostlist(&given.exclude)?],
        }
        /// Use nodes with these features, such as 'ib&(intel|amd)'
        #[arg(short = 'C', long, value_name = "FEATURES", value_parser = values::constraint)]
        constraint: Option<String> {
            set: |job, options| job.spec.request.constraint = non_empty(options.constraint.clone()),
            get: Some(|job| json!(job.spec.request.constraint)),
            show: Row("Constraint"), sbatch: Some("SBATCH_CONSTRAINT"), step: Ignores,
            update: [identity, constraint: |given| given.constraint.clone()],
        }
        /// Share the nodes with no other job, or with =user only with your other such jobs
        #[arg(long, value_name = "user", num_args = 0..=1, require_equals = true, default_missing_value = "yes")]
        #[arg(value_parser = Exclusive::parse)]
        exclusive: Option<Exclusive> {
            set: |job, options| {
                job.spec.request.sharing = options.sharing();
                // The instance fills in the real uid.
                job.spec.request.refinements.owner = (options.exclusive == Some(Exclusive::User)).then_some(0);
            },
            get: Some(|job| match job.spec.request.refinements.owner {
                Some(_) => json!("user"),
                None => json!(job.spec.request.sharing == Sharing::Exclusive),
            }),
            show: Row("Exclusive"), sbatch: Some("SBATCH_EXCLUSIVE"), step: Ignores, update: [],
        }
        /// Changes nothing, as no partition gives one core to several jobs
        #[arg(short = 's', long, conflicts_with = "exclusive")]
        oversubscribe: bool {
            set: |_job, options| _ = options.oversubscribe,
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// Allocate no resources, and run alongside other jobs on the nodes
        #[arg(long, conflicts_with = "exclusive")]
        overlap: bool {
            set: |job, options| job.spec.request.sharing = options.sharing(),
            get: Some(|job| json!(job.spec.request.sharing == Sharing::Overlap)),
            show: Row("Overlap"), sbatch: None, step: RunOnly, update: [],
        }
    }
}

impl PlacementOptions {
    fn sharing(&self) -> Sharing {
        match (self.exclusive, self.overlap) {
            (Some(Exclusive::Job), _) => Sharing::Exclusive,
            (_, true) => Sharing::Overlap,
            _ => Sharing::Shared,
        }
    }
}

fn hostlist(source: &Option<HostSource>) -> Result<Option<String>, String> {
    source.as_ref().map(HostSource::read).transpose()
}
