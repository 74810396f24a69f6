//! The rows of the option table for the choice of nodes.

use std::convert::identity;
use std::path::PathBuf;

use banyan_sched::{Sharing, units};
use serde_json::json;

use super::{List, non_empty};
use crate::hosts::HostSource;
use crate::options::facets::Show::{NoRow, Row};
use crate::options::facets::Step::{Ignores, RunOnly};
use crate::options::facets::job_options;
use crate::values::{Exclusive, Switches};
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
        /// Use nodes with these features, such as 'ib&(intel|amd)'; 'big*2' asks for at least two such nodes
        #[arg(short = 'C', long, value_name = "FEATURES", value_parser = values::constraint)]
        constraint: Option<String> {
            set: |job, options| job.spec.request.constraint = non_empty(options.constraint.clone()),
            get: Some(|job| json!(job.spec.request.constraint)),
            show: Row("Constraint"), sbatch: Some("SBATCH_CONSTRAINT"), step: Ignores,
            update: [identity, constraint: |given| given.constraint.clone()],
        }
        /// Use nodes with these features in place of those of -C, if that lets the job start as soon
        #[arg(long, value_name = "FEATURES", value_parser = values::constraint)]
        prefer: Option<String> {
            set: |job, options| job.spec.request.refinements.preferred = non_empty(options.prefer.clone()),
            get: Some(|job| json!(job.spec.request.refinements.preferred)),
            show: Row("Preferred"), sbatch: None, step: Ignores, update: [],
        }
        /// Use nodes that are consecutive in the order of their names
        #[arg(long)]
        contiguous: bool {
            set: |job, options| job.spec.request.refinements.is_contiguous = options.contiguous,
            get: Some(|job| json!(job.spec.request.refinements.is_contiguous)),
            show: Row("Contiguous"), sbatch: None, step: Ignores, update: [],
        }
        /// Wait up to WAIT for nodes under at most COUNT leaf switches, and then take any
        #[arg(long, value_name = "COUNT[@WAIT]", value_parser = Switches::parse)]
        switches: Option<Switches> {
            set: |job, options| {
                let switches = options.switches.filter(|switches| switches.count > 0);
                job.spec.request.refinements.max_switches = switches.map(|switches| switches.count);
                job.spec.request.refinements.switch_wait = switches.and_then(|switches| switches.wait);
            },
            get: Some(|job| {
                let refinements = &job.spec.request.refinements;
                json!(refinements.max_switches.map(|count| match refinements.switch_wait {
                    Some(wait) if wait.is_zero() => json!(format!("{count}@0")),
                    Some(wait) => json!(format!("{count}@{}", units::format_duration(wait))),
                    None => json!(count),
                }))
            }),
            show: Row("Switches"), sbatch: Some("SBATCH_REQ_SWITCH"), step: Ignores, update: [],
        }
        /// Run in this reservation
        #[arg(long, value_name = "NAME", value_parser = values::reservation)]
        reservation: Option<String> {
            set: |job, options| job.spec.request.refinements.reservation = non_empty(options.reservation.clone()),
            get: Some(|job| json!(job.spec.request.refinements.reservation)),
            show: Row("Reservation"), sbatch: Some("SBATCH_RESERVATION"), step: Ignores,
            update: [identity, reservation: |given| given.reservation.clone()],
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
        /// Share cores with other such jobs, in a partition that allows it
        #[arg(short = 's', long, conflicts_with = "exclusive")]
        oversubscribe: bool {
            set: |job, options| job.spec.request.refinements.oversubscribes = options.oversubscribe,
            get: Some(|job| json!(job.spec.request.refinements.oversubscribes)),
            show: Row("Oversubscribe"), sbatch: None, step: Ignores, update: [],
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
