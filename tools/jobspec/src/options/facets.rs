//! The facets that every row of the option table must give, and the macro that turns the rows into code. A
//! facet says how one user of the options, such as `show` or `update`, treats the row's option.

use banyan_sched::{JobUpdate, Submission};
use clap::{Arg, ArgMatches};
use serde_json::Value;

/// A job without what it inherits from its submitter.
pub type Job = Submission<()>;

/// One row of the option table, without the facets that depend on the option's type.
pub struct JobOption {
    /// The option's long name, with `_` for `-`.
    pub id: &'static str,
    /// Reads the option's value back from a job, in a form that the option accepts. The submit hook gets this
    /// value. `None` if the hook must not see it, or if another option gives the same fact, as `--requeue` does
    /// for `--no-requeue`.
    pub get: Option<fn(&Job) -> Value>,
    /// How `show` presents the value.
    pub show: Show,
    /// The variable of sbatch that gives the option's default.
    pub sbatch: Option<&'static str>,
    /// Whether a `run` inside a `batch` or `alloc` job takes that job's value as its default.
    pub step: Step,
}

/// The rows of one file of the table, and what `update` does with them.
pub(super) struct Group {
    pub rows: &'static [JobOption],
    /// Turns a flag of `submit` into the flag of `update`, if the group has the option and `update` does too.
    pub update_flag: fn(&Arg) -> Option<Arg>,
    /// Writes the group's flags into an update.
    pub read_update: fn(&ArgMatches, &mut JobUpdate) -> Result<(), String>,
}

/// How `show` presents an option. An option that has a title also has a key in `show --json`. Scripts rely on
/// these keys: none may be renamed or removed.
#[derive(Clone, Copy, PartialEq)]
pub enum Show {
    /// The option has no row of its own. The rows of the job's status may give its current value.
    NoRow,
    /// In a row with this title, unless the value is null, false or 0.
    Row(&'static str),
    /// As an amount of memory, in a row with this title.
    Mebibytes(&'static str),
    /// As a local time, in a row with this title.
    Time(&'static str),
}

/// Where a job step, which is a `run` inside a `batch` or `alloc` job, gets an option that was not typed.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    /// From the enclosing job's resource request.
    Inherits,
    /// From the usual defaults.
    Ignores,
    /// From the usual defaults. The option is about starting tasks, so `batch` and `alloc` refuse it.
    RunOnly,
}

impl JobOption {
    /// The option's key in JSON, with its value in `job`. `None` if the option has no key of its own.
    pub fn key_and_value(&self, job: &Job) -> Option<(&'static str, Value)> {
        let key = match self.id {
            "job_name" => "name",
            id => id,
        };
        Some((key, self.get?(job)))
    }
}

/// Generates the clap struct of a group of rows, and its [`Group`].
///
/// A row is a clap field followed by its facets, all of them and in this order:
/// - `set` writes the option into a job. If the option has a `get` and is absent, `set` must write the
///   default, because that is how the submit hook unsets an option. Rows are applied in their order.
/// - `get`, `show`, `sbatch` and `step` are the fields of [`JobOption`].
/// - `update` is `[]` if `update` lacks the option. Otherwise it is `[ADAPT, FIELD: VALUE]`. `ADAPT` turns
///   the flag of `submit` into that of `update`, and `VALUE` gives the `FIELD` of `JobUpdate`. If two options
///   share a field, only one of them names it.
///
/// For example, this is a group with one row:
///
/// ```text
/// struct SizeOptions {
///     /// How many tasks
///     #[arg(short = 'n', long, value_name = "COUNT", value_parser = count_parser())]
///     ntasks: Option<u32> {
///         set: |job, options| job.spec.request.tasks = options.ntasks,
///         get: Some(|job| json!(job.spec.request.tasks)),
///         show: NoRow, sbatch: None, step: Inherits,
///         update: [identity, tasks: |given| given.ntasks],
///     }
/// }
/// ```
///
/// The row generates:
/// - The field `SizeOptions::ntasks`, with its help text and clap attributes.
/// - A statement in `SizeOptions::apply` that runs `set` if `is_selected("ntasks")` is true.
/// - An entry of `OPTIONS` with the id `"ntasks"`.
/// - A case of `update_flag`. `identity` gives `update` the same flag as `submit`.
/// - The field `tasks` of the `JobUpdate` that `read_update` builds.
///
/// `set` and `VALUE` only look like closures. Their bodies are pasted into functions that return a `Result`,
/// so they may use `?`. `options` and `given` are the whole group, so a row can read the group's other
/// options.
macro_rules! job_options {
    ($(#[$about:meta])* struct $group:ident {$(
        $(#[$flag:meta])*
        $id:ident: $type:ty {
            set: |$job:ident, $options:ident| $set:expr,
            get: $get:expr,
            show: $show:expr, sbatch: $sbatch:expr, step: $step:expr,
            update: [$($adapt:expr $(, $field:ident: |$given:ident| $value:expr)?)?],
        }
    )*}) => {
        $(#[$about])*
        #[derive(clap::Args, Default)]
        pub struct $group {
            $($(#[$flag])* pub(in crate::options) $id: $type,)*
        }

        impl $group {
            /// Writes into `job` each option for whose id `is_selected` returns true.
            pub fn apply(
                &self,
                job: &mut banyan_sched::Submission,
                is_selected: impl Fn(&str) -> bool,
            ) -> Result<(), crate::Error> {
                $(if is_selected(stringify!($id)) {
                    let ($job, $options) = (&mut *job, self);
                    $set;
                })*
                Ok(())
            }

            #[allow(unused, reason = "`update` has no option of some groups")]
            pub(super) const GROUP: crate::options::facets::Group = crate::options::facets::Group {
                rows: &[$(crate::options::JobOption {
                    id: stringify!($id), get: $get, show: $show, sbatch: $sbatch, step: $step,
                },)*],
                update_flag: |flag| {
                    // The two repetitions are the rows, and the `update` facet unless it is `[]`.
                    $($(if flag.get_id() == stringify!($id) {
                        let adapt: fn(clap::Arg) -> clap::Arg = $adapt;
                        return Some(adapt(flag.clone()));
                    })?)*
                    None
                },
                read_update: |matches, update| {
                    let mut given = Self::default();
                    $($(
                        // This does nothing, but naming `$adapt` limits the repetition to the rows that
                        // `update` has.
                        let _: fn(clap::Arg) -> clap::Arg = $adapt;
                        given.$id = matches.get_one(stringify!($id)).cloned();
                    )?)*
                    $($($(
                        let $given = &given;
                        update.$field = $value;
                    )?)?)*
                    Ok(())
                },
            };
        }
    };
}

pub(super) use job_options;
