//! The table of job options. An option is written here once, with all its facets, which `job_options!` in `facets.rs`
//! explains.
//!
//! A row defines the option's flag, key in `submit --from`, script directive and `BANYAN_DEFAULT_*` variable.
//! The row's facets define the key of the submit hook, the row of `show`, and the flag of `update`.

mod background;
mod faults;
mod naming;
mod placement;
mod process;
mod services;
mod size;
mod timing;

use std::sync::LazyLock;

use banyan_sched::JobUpdate;
use clap::{Arg, ArgMatches};

pub use self::background::BackgroundOptions;
pub use self::faults::FaultOptions;
pub use self::naming::NamingOptions;
pub use self::placement::PlacementOptions;
pub use self::process::ProcessOptions;
pub use self::services::ServiceOptions;
pub use self::size::SizeOptions;
pub(super) use self::size::count_of;
pub use self::timing::{BARE_NICE, TimingOptions};
use super::facets::{Group, JobOption};

const GROUPS: [Group; 8] = [
    BackgroundOptions::GROUP,
    NamingOptions::GROUP,
    SizeOptions::GROUP,
    PlacementOptions::GROUP,
    TimingOptions::GROUP,
    FaultOptions::GROUP,
    ServiceOptions::GROUP,
    ProcessOptions::GROUP,
];

/// Every option of the table, in the order of `--help`.
pub static OPTIONS: LazyLock<Vec<&JobOption>> =
    LazyLock::new(|| GROUPS.iter().flat_map(|group| group.rows).collect());

/// The options that give a job's size and choose its nodes.
pub fn shape_options() -> impl Iterator<Item = &'static JobOption> {
    SizeOptions::GROUP
        .rows
        .iter()
        .chain(PlacementOptions::GROUP.rows)
}

/// This type alias makes clap parse a list as one value. Clap would treat a plain `Vec` as a repeated option.
type List<T> = Vec<T>;

/// Turns a flag of `submit` into the flag of `update`, if `update` has the option.
pub(super) fn update_flag(flag: Arg) -> Option<Arg> {
    GROUPS.iter().find_map(|group| (group.update_flag)(&flag))
}

/// Builds an update from the flags of [`update_flag`].
pub(super) fn read_update(matches: &ArgMatches) -> Result<JobUpdate, String> {
    let mut update = JobUpdate::default();
    for group in GROUPS {
        (group.read_update)(matches, &mut update)?;
    }
    Ok(update)
}

fn non_empty(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}
