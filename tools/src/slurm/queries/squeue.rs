//! `squeue`: lists jobs or steps.

use std::ffi::OsString;
use std::sync::atomic::Ordering;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::JobFilter;
use banyan_api::report::Parts;
use banyan_sched::{JobState, units};

use super::cluster::{Cluster, INVALID_JOB, failure_of, recent_jobs};
use super::format::{Field, Format, Order};
use super::job::Job;
use super::job_fields::{self, EXPANDS_PATTERNS, JOB_FIELDS, Needs, STEP_FIELDS};
use super::job_list;
use super::selection::Selection;
use super::states::State;
use super::step::Step;
use super::syntax::Support::{Accepted, Does};
use super::syntax::{NO_JSON, Options, Syntax, report_error, split_list};
use super::target::{self, Target};
use crate::failure::{Failure, Outcome};

#[rustfmt::skip]
const SYNTAX: Syntax = Syntax {
    name: "squeue",
    operands: "",
    options: &[
        ("account|accounts=LIST", 'A', "SQUEUE_ACCOUNT", Does("Only jobs of these accounts")),
        ("all", 'a', "", Accepted),
        ("array", 'r', "SQUEUE_ARRAY", Does("Give each pending member of an array its own line")),
        ("clusters|cluster=LIST", 'M', "SLURM_CLUSTERS", Does("The clusters: banyan, or its children")),
        ("expand-patterns", ' ', "", Does("Replace the % symbols in the names of files")),
        ("federation", ' ', "", Accepted),
        ("format=FORMAT", 'o', "", Does("The fields by letter, each as %[[.]WIDTH]LETTER")),
        ("Format=FORMAT", 'O', "", Does("The fields by name, each as NAME[:[.][WIDTH][SUFFIX]]")),
        ("hide", ' ', "", Accepted),
        ("iterate=SECONDS", 'i', "", Does("Repeat the listing at this interval")),
        ("jobs[=LIST]", 'j', "", Does("Only these jobs")),
        ("json[=PARSER]", ' ', "", NO_JSON),
        ("licenses=LIST", 'L', "SQUEUE_LICENSES", Does("Only jobs that ask for one of these licences")),
        ("local", ' ', "", Accepted),
        ("long", 'l', "", Does("Also show the time limit")),
        ("me", ' ', "", Does("Only your jobs")),
        ("name=LIST", 'n', "SQUEUE_NAMES", Does("Only jobs with these names")),
        ("noconvert", ' ', "", Does("Show sizes in MiB")),
        ("nodelist|node|nodes=HOSTLIST", 'w', "", Does("Only jobs on any of these nodes")),
        ("noheader", 'h', "", Does("Print no header")),
        ("notme", ' ', "", Does("Only the jobs of other users")),
        ("only-job-state", ' ', "", Does("Show only the id and the state")),
        ("partition|partitions=LIST", 'p', "SQUEUE_PARTITION", Does("Only jobs of these partitions")),
        ("priority", 'P', "SQUEUE_PRIORITY", Does("List a pending job once for each of its partitions")),
        ("qos=LIST", 'q', "SQUEUE_QOS", Does("Only jobs with these qualities of service")),
        ("reservation=LIST", 'R', "", Does("Only jobs in these reservations")),
        ("running-over=TIME", ' ', "", Does("Only jobs that have run for longer than this")),
        ("running-under=TIME", ' ', "", Does("Only jobs that have run for less than this")),
        ("sibling", ' ', "", Accepted),
        ("sort=FIELDS", 'S', "SQUEUE_SORT", Does("Sort by these letters of -o; a - reverses one")),
        ("start", ' ', "", Does("List pending jobs with their expected starts")),
        ("states=LIST", 't', "SQUEUE_STATES", Does("Only jobs in these states, or all")),
        ("steps[=LIST]", 's', "", Does("List all steps, or these")),
        ("user|users=LIST", 'u', "SQUEUE_USERS", Does("Only the jobs of these users")),
        ("yaml[=PARSER]", ' ', "", NO_JSON),
    ],
};

/// The states of the jobs that have not ended.
const ACTIVE: [State; 6] = [
    State::PENDING,
    State::CONFIGURING,
    State::RUNNING,
    State::SUSPENDED,
    State::COMPLETING,
    State::STAGE_OUT,
];

/// Which jobs to list.
struct Listing<'a> {
    cluster: &'a Cluster,
    targets: Vec<Target>,
    selection: Selection,
    states: Vec<State>,
    longer_than: Option<Duration>,
    shorter_than: Option<Duration>,
}

/// Runs `squeue`.
pub fn squeue(words: Vec<OsString>) -> Outcome {
    SYNTAX.run(words, async |options, cluster| {
        EXPANDS_PATTERNS.store(options.has("expand-patterns"), Ordering::Relaxed);
        let listing = Listing::new(&options, &cluster).await?;
        match options.has("steps") {
            true => list_steps(&options, listing).await,
            false => list_jobs(&options, &listing).await,
        }
    })
}

async fn list_jobs(options: &Options, listing: &Listing<'_>) -> Outcome {
    let (default_format, default_order) = match () {
        _ if options.has("start") => ("%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R", "S"),
        _ if options.has("only-job-state") => ("%.18i %.2t", "P,t,-Q"),
        _ if options.has("long") => ("%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R", "P,t,-Q"),
        _ => ("%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R", "P,t,-Q"),
    };
    let format = chosen_format(options, JOB_FIELDS, default_format).reported();
    let order = Order::parse(JOB_FIELDS, options.value("sort").unwrap_or(default_order))?;
    let parts = job_fields::parts(format.fields().chain(order.fields()).map(|field| field.tag));
    let render = async |preface| {
        let mut jobs = listing.jobs(parts).await?;
        if !options.has("array") {
            jobs = job_list::fold(jobs, target::are_whole(&listing.targets));
        }
        if options.has("priority") {
            jobs = jobs.iter().flat_map(job_list::in_each_partition).collect();
            jobs.retain(|job| listing.selection.includes(job));
        }
        format.print(preface, order.sorted(&jobs), !options.has("noheader"))
    };
    options.print_listing(render).await
}

async fn list_steps(options: &Options, mut listing: Listing<'_>) -> Outcome {
    let names = std::mem::take(&mut listing.selection.names);
    let format = chosen_format(options, STEP_FIELDS, "%.15i %.8j %.9P %.8u %.9M %N").reported();
    let order = Order::parse(STEP_FIELDS, options.value("sort").unwrap_or("P,i"))?;
    let parts = Parts {
        steps: true,
        ..Parts::default()
    };
    let render = async |preface| {
        let (jobs, targets) = (listing.jobs(parts).await?, &listing.targets);
        let mut steps = Vec::from_iter(jobs.into_iter().flat_map(Step::active_in));
        steps.retain(|step| names.is_empty() || names.contains(&step.record.name));
        steps.retain(|step| targets.is_empty() || targets.iter().any(|target| step.is_in(target)));
        format.print(preface, order.sorted(&steps), !options.has("noheader"))
    };
    options.print_listing(render).await
}

/// The format of `-o` or `-O`. The input variables count only if no option has chosen `default`.
fn chosen_format<R>(
    options: &Options,
    fields: &'static [Field<R, Needs>],
    default: &str,
) -> Format<R, Needs> {
    let is_plain = options
        .last_of(&["long", "start", "steps", "only-job-state"])
        .is_none();
    let variable = |name| {
        std::env::var(name)
            .ok()
            .filter(|text| is_plain && !text.is_empty())
    };
    let given = options.last_of(&["format", "Format"]);
    match (given, variable("SQUEUE_FORMAT"), variable("SQUEUE_FORMAT2")) {
        (Some(("format", text)), ..) => Format::from_letters(fields, text),
        (Some((_, text)), ..) => Format::from_names(fields, text),
        (None, Some(text), _) => Format::from_letters(fields, &text),
        (None, None, Some(text)) => Format::from_names(fields, &text),
        (None, None, None) => Format::from_letters(fields, default),
    }
}

impl<'a> Listing<'a> {
    async fn new(options: &Options, cluster: &'a Cluster) -> Outcome<Self> {
        // `-j` and `-s` have optional values, so a list in the next word is an operand.
        let takes_operand = options.has("jobs") || options.has("steps");
        if let Some(operand) = options.operands.get(usize::from(takes_operand)) {
            return Err(Failure::new(format!("Unrecognized option: {operand}")));
        }
        let operands = options.operands.iter().flat_map(|list| split_list(list));
        let ids = [
            options.list("jobs"),
            options.list("steps"),
            operands.collect(),
        ]
        .concat();
        // An empty list, as from a variable that is not set, must not stand for all jobs.
        if ids.is_empty() && !options.operands.is_empty() {
            return Err(Failure::new("Invalid job id: "));
        }
        let invalid = |id: &str| Failure::new(format!("Invalid job id: {id}"));
        let targets = match options.has("steps") {
            true => cluster.targets(ids, invalid)?,
            false => cluster.job_targets(ids, invalid).await?,
        };
        let selection = Selection::new(options)?;
        for user in selection.unknown_users() {
            report_error(&format!("Invalid user: {user}"));
        }
        if !selection.nodes.is_empty() {
            let known = cluster
                .call(Client::nodes)
                .await
                .map_err(failure_of("slurm_load_node"))?;
            let mut unknown = selection.nodes.clone();
            known.iter().for_each(|node| _ = unknown.remove(&node.name));
            if let Some(name) = unknown.first() {
                return Err(Failure::new(format!("Invalid node name {name}")));
            }
        }
        let time = |name| {
            let time = options.parsed(name, units::parse_time_limit)?;
            Outcome::Ok(time.map(Option::unwrap_or_default))
        };
        Ok(Self {
            cluster,
            targets,
            selection,
            states: chosen_states(options)?,
            longer_than: time("running-over")?,
            shorter_than: time("running-under")?,
        })
    }

    async fn jobs(&self, parts: Parts) -> Outcome<Vec<Job>> {
        // Named jobs are fetched in any state, to tell an unknown job from one that is not selected.
        let filter = match self.states.iter().all(|state| ACTIVE.contains(state)) {
            _ if !self.targets.is_empty() => recent_jobs(),
            true => self.selection.narrowing(JobFilter::default()),
            false => self.selection.narrowing(recent_jobs()),
        };
        let jobs = self
            .cluster
            .jobs_with_components(&self.targets, filter, parts)
            .await;
        let mut jobs = jobs
            .and_then(|jobs| match self.targets.len() == 1 && jobs.is_empty() {
                true => Err(Failure::new(INVALID_JOB)),
                false => Ok(jobs),
            })
            .map_err(failure_of("slurm_load_jobs"))?;
        jobs.retain(|job| {
            let run_time = || (job.info.state == JobState::Running).then(|| job.elapsed());
            self.states.contains(&job.state())
                && self.selection.includes(job)
                && self.longer_than.is_none_or(|time| run_time() > Some(time))
                && self
                    .shorter_than
                    .is_none_or(|time| run_time().is_some_and(|own| own < time))
        });
        Ok(jobs)
    }
}

fn chosen_states(options: &Options) -> Outcome<Vec<State>> {
    let words = options.list("states");
    if words.iter().any(|word| word.eq_ignore_ascii_case("all")) {
        return Ok(State::ALL.into());
    } else if words.is_empty() {
        return Ok(match options.has("start") {
            true => vec![State::PENDING],
            false => ACTIVE.into(),
        });
    }
    let parse = |word| {
        State::parse(word).ok_or_else(|| {
            report_error(&format!("Invalid job state specified: {word}"));
            let names = Vec::from_iter(State::ALL.iter().map(|state| state.name));
            Failure::new(format!("Valid job states include: {}", names.join(",")))
        })
    };
    words.into_iter().map(parse).collect()
}
