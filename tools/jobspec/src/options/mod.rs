//! The options of a job, and the views of them that the submit hook and `update` have.

mod facets;
mod node_counts;
mod size;
mod table;
mod threads;

use banyan_sched::{DeviceChoice, JobUpdate, Submission, Tolerate};
use clap::builder::Resettable::Reset;
use clap::{ArgMatches, Args, Command, FromArgMatches};

pub use self::facets::{Job, JobOption, Show, Step};
pub(crate) use self::node_counts::NodeCounts;
pub use self::table::OPTIONS;
use self::table::{
    BARE_NICE, FaultOptions, NamingOptions, PlacementOptions, ServiceOptions, SizeOptions,
    TimingOptions,
};
pub(crate) use self::table::{BackgroundOptions, ProcessOptions, shape_options};
use crate::Error;

/// The options that every job has and that the scheduler sees.
#[derive(Args)]
pub(crate) struct SchedulingOptions {
    #[command(flatten)]
    naming: NamingOptions,
    #[command(flatten, next_help_heading = "Size")]
    size: SizeOptions,
    #[command(flatten, next_help_heading = "Place")]
    placement: PlacementOptions,
    #[command(flatten, next_help_heading = "Time")]
    timing: TimingOptions,
    #[command(flatten, next_help_heading = "Faults")]
    faults: FaultOptions,
    #[command(flatten, next_help_heading = "Mail and staging")]
    services: ServiceOptions,
}

impl SchedulingOptions {
    /// Whether `--nice` may have been given without a value. In `--nice 5`, clap takes 5 for the command.
    pub fn may_be_bare_nice(&self) -> bool {
        self.timing.nice == BARE_NICE.parse().ok()
    }

    /// Writes into `job` each option for whose id `is_selected` returns true.
    pub fn apply(
        mut self,
        job: &mut Submission,
        is_selected: impl Fn(&str) -> bool,
        warn: fn(&str),
    ) -> Result<(), Error> {
        self.size.complete(warn)?;
        self.naming.apply(job, &is_selected)?;
        self.size.apply(job, &is_selected)?;
        self.placement.apply(job, &is_selected)?;
        self.timing.apply(job, &is_selected)?;
        self.faults.apply(job, &is_selected)?;
        self.services.apply(job, &is_selected)?;
        let resilience = &job.spec.resilience;
        if resilience.tolerate == Tolerate::None && resilience.spare.count_for(1) > 0 {
            return Err(Error::Usage(
                "--tolerate none replaces no node, so it cannot be combined with --spare".into(),
            ));
        }
        let (min_time, limit) = (job.spec.start_limits.min_time, job.spec.time_limit.or(None));
        if limit.is_some() && min_time > limit {
            return Err(Error::Usage(
                "--time-min is longer than the time limit".into(),
            ));
        }
        if let Some(tasks) = self.size.ntasks_per_gpu {
            let binding = job
                .spec
                .request
                .refinements
                .gpu_binding
                .get_or_insert_default();
            if binding.choice == DeviceChoice::Default {
                binding.choice = DeviceChoice::Shared(tasks);
            }
        }
        // `complete` may have derived the GPUs from `--gres`, and the node and task counts from the GPUs. Such
        // derived values apply even if their own options are not selected.
        if let Some(gpus) = self.size.gpu_request() {
            let (request, size) = (&mut job.spec.request, self.size);
            request.gpus = Some(gpus);
            request.nodes = size.nodes.map(|counts| counts.min).or(request.nodes);
            request.tasks = size.ntasks.or(request.tasks);
            request.tasks_per_node = size.ntasks_per_node.or(request.tasks_per_node);
        }
        Ok(())
    }
}

/// The options of the table that `update` takes. Flatten it into a clap command.
pub struct UpdateOptions(ArgMatches);

impl UpdateOptions {
    /// Builds the update, and reads any files of hosts. The caller must fill in `time_limit` and `throttle`.
    pub fn to_update(&self) -> Result<JobUpdate, String> {
        table::read_update(&self.0)
    }
}

impl Args for UpdateOptions {
    fn augment_args(command: Command) -> Command {
        let submit = SchedulingOptions::augment_args(Command::new("submit"));
        let flags = submit.get_arguments().cloned();
        let flags = flags.map(|flag| flag.help_heading(Reset).display_order(Reset));
        command.args(flags.filter_map(table::update_flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for UpdateOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|options| *self = options)
    }
}
