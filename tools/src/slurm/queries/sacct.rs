//! `sacct`: lists jobs and their steps, also long after they have ended.

use std::ffi::OsString;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::JobFilter;
use banyan_api::report::{Amounts, Parts};
use banyan_sched::{AttemptRecord, EndCause, FailureCause, JobState};
use nix::unistd::geteuid;

use super::accounting_fields::{FIELDS, RAW_ID_WITH_INDEX, Record};
use super::cluster::Cluster;
use super::columns::{Columns, list_of_names};
use super::job::Job;
use super::job_fields::{self, EXPANDS_PATTERNS};
use super::job_list;
use super::sacct_conditions::Conditions;
use super::selection::Selection;
use super::states::State;
use super::step::Step;
use super::syntax::Support::{Accepted, Does, Refused};
use super::syntax::{NO_JSON, Options, Syntax, fatal};
use super::target::{self, Target};
use crate::console;
use crate::failure::{Failure, Outcome};

#[rustfmt::skip]
const SYNTAX: Syntax = Syntax {
    name: "sacct",
    operands: "",
    options: &[
        ("account|accounts=LIST", 'A', "", Does("Only jobs of these accounts")),
        ("allclusters", 'L', "", Accepted),
        ("allocations", 'X', "", Does("List no steps")),
        ("allusers", 'a', "", Does("List the jobs of all users")),
        ("array", ' ', "", Does("Give each pending member of an array its own line")),
        ("associations=LIST", 'x', "", Refused("jobs have no associations")),
        ("batch-script", 'B', "", Does("Print the scripts of the jobs of -j, which are stored until they end")),
        ("brief", 'b', "", Does("Show the id, the state and the exit code")),
        ("clusters|cluster=LIST", 'M', "", Does("The clusters: banyan, or its children")),
        ("completion", 'c', "", Refused("there is no separate log of completed jobs")),
        ("constraints=LIST", 'C', "", Does("Only jobs whose constraint has all these features")),
        ("delimiter=TEXT", ' ', "", Does("What separates the values of -p and -P")),
        ("duplicates", 'D', "", Does("Also list the attempts after which jobs were requeued")),
        ("endtime=TIME", 'E', "", Does("The end of the period")),
        ("env-vars", ' ', "", Refused("a job's environment is not shown")),
        ("expand-patterns", ' ', "", Does("Replace the % symbols in the names of files")),
        ("federation", ' ', "", Accepted),
        ("file=FILE", 'f', "", Refused("there is no separate log of completed jobs")),
        ("flags=LIST", 'F', "", Refused("jobs have no flags")),
        ("format|fields=LIST", 'o', "", Does("The fields, each as NAME[%[-]WIDTH]")),
        ("gid|group=LIST", 'g', "", Does("Only jobs of these groups")),
        ("help", 'h', "", Does("Print this help")),
        ("helpformat", 'e', "", Does("List the fields")),
        ("jobs=LIST", 'j', "", Does("Only these jobs or steps")),
        ("json[=PARSER]", ' ', "", NO_JSON),
        ("local", ' ', "", Accepted),
        ("long", 'l', "", Does("Show many fields")),
        ("name=LIST", ' ', "", Does("Only jobs with these names")),
        ("ncpus=RANGE", 'I', "", Does("Only jobs with this number of CPUs")),
        ("nnodes=RANGE", 'i', "", Does("Only jobs with this number of nodes")),
        ("noconvert", ' ', "", Does("Show sizes in their original units")),
        ("nodelist=HOSTLIST", 'N', "", Does("Only jobs on any of these nodes")),
        ("noheader", 'n', "", Does("Print no header")),
        ("parsable", 'p', "", Does("End each value with |")),
        ("parsable2", 'P', "", Does("Separate the values with |")),
        ("partition=LIST", 'r', "", Does("Only jobs of these partitions")),
        ("qos=LIST", 'q', "", Does("Only jobs with these qualities of service")),
        ("reason=LIST", 'R', "", Does("Only jobs that wait for these reasons")),
        ("starttime=TIME", 'S', "", Does("The start of the period; by default midnight")),
        ("state=LIST", 's', "", Does("Only jobs that had one of these states in the period")),
        ("timelimit-max=TIME", 'K', "", Does("With -k: only jobs with a time limit from -k to this")),
        ("timelimit-min=TIME", 'k', "", Does("Only jobs with this time limit")),
        ("truncate", 'T', "", Does("Cut the jobs' times to the period")),
        ("units=UNIT", ' ', "", Does("Show sizes in K, M, G, T or P")),
        ("use-local-uid", ' ', "", Accepted),
        ("user|uid=LIST", 'u', "", Does("Only the jobs of these users; by default yours")),
        ("wckey|wckeys=LIST", 'W', "", Does("Only jobs with these workload keys")),
        ("whole-hetjob[=YES]", ' ', "", Accepted),
        ("yaml[=PARSER]", ' ', "", NO_JSON),
    ],
};

const DEFAULT_FORMAT: &str = "jobid,jobname,partition,account,alloccpus,state,exitcode";
const LONG_FORMAT: &str = "jobid,jobidraw,jobname,partition,maxvmsize,maxvmsizenode,maxvmsizetask,avevmsize,\
    maxrss,maxrssnode,maxrsstask,averss,maxpages,maxpagesnode,maxpagestask,avepages,mincpu,mincpunode,\
    mincputask,avecpu,ntasks,alloccpus,elapsed,state,exitcode,avecpufreq,reqcpufreqmin,reqcpufreqmax,\
    reqcpufreqgov,reqmem,consumedenergy,maxdiskread,maxdiskreadnode,maxdiskreadtask,avediskread,maxdiskwrite,\
    maxdiskwritenode,maxdiskwritetask,avediskwrite,reqtres,alloctres,tresusageinave,tresusageinmax,\
    tresusageinmaxnode,tresusageinmaxtask,tresusageinmin,tresusageinminnode,tresusageinmintask,tresusageintot,\
    tresusageoutmax,tresusageoutmaxnode,tresusageoutmaxtask,tresusageoutave,tresusageouttot";

/// Runs `sacct`.
pub fn sacct(words: Vec<OsString>) -> Outcome {
    SYNTAX.run(words, async |options, cluster| {
        if let Some(operand) = options.operands.first() {
            return Err(Failure::new(format!("Unknown arguments: {operand}")));
        } else if options.has("helpformat") {
            return console::print(list_of_names(&Vec::from_iter(FIELDS)));
        }
        EXPANDS_PATTERNS.store(options.has("expand-patterns"), Ordering::Relaxed);
        let invalid = |id: &str| fatal(&format!("Bad job/step specified: {id}"));
        let targets = cluster.targets(options.list("jobs"), invalid)?;
        let (columns, conditions) = (
            chosen_columns(&options)?,
            Conditions::new(&options, &targets)?,
        );
        let selection = chosen_selection(&options, &targets)?;
        let needed = job_fields::parts(columns.fields().map(|field| field.needs));
        let has_steps = !options.has("allocations");
        let parts = Parts {
            texts: needed.texts || options.has("constraints"),
            steps: needed.steps || has_steps,
            attempts: has_steps || options.has("duplicates"),
            ..Parts::default()
        };
        let filter = selection.narrowing(JobFilter {
            all: true,
            since: conditions.start,
            until: conditions.end,
            ..JobFilter::default()
        });
        let mut jobs = cluster
            .jobs_with_components(&targets, filter, parts)
            .await?;
        if options.has("batch-script") {
            return print_scripts(&cluster, &targets, &jobs).await;
        } else if !options.has("array") {
            jobs = job_list::fold(jobs, target::are_whole(&targets));
        }
        let mut text = String::new();
        columns.push_header(&mut text)?;
        for job in jobs {
            for (mut job, state) in attempts(job, options.has("duplicates")) {
                if selection.includes(&job) && conditions.includes(&job, state) {
                    if options.has("truncate") {
                        conditions.truncate(&mut job);
                    }
                    push_job(
                        &mut text,
                        &columns,
                        (Rc::new(job), state),
                        &targets,
                        has_steps,
                    )?;
                }
            }
        }
        console::print(text)
    })
}

/// Appends the lines of a job and its steps. If `targets` name only steps of the job, the others and the job's
/// own line are left out.
fn push_job(
    text: &mut String,
    columns: &Columns,
    (job, state): (Rc<Job>, State),
    targets: &[Target],
    has_steps: bool,
) -> Outcome {
    let is_whole = targets.iter().all(|target| target.step.is_none())
        || targets
            .iter()
            .any(|target| target.step.is_none() && job.has_name(&target.job));
    if is_whole || !has_steps {
        columns.push(text, &Record::Job(&job, state))?;
    }
    for step in has_steps.then(|| Step::all_of(&job)).into_iter().flatten() {
        if is_whole || targets.iter().any(|target| step.is_in(target)) {
            columns.push(text, &Record::Step(&step))?;
        }
    }
    Ok(())
}

fn chosen_columns(options: &Options) -> Outcome<Columns> {
    if options.has("format") && options.has("long") {
        return Err(fatal(
            "Options -o(--format) and -l(--long) are mutually exclusive. Please remove one and retry.",
        ));
    }
    let lists = options
        .all_of(&["format", "brief", "long"])
        .map(|option| match option {
            ("brief", _) => "jobid,state,exitcode",
            ("long", _) => LONG_FORMAT,
            (_, list) => list,
        });
    let format = match Vec::from_iter(lists).join(",") {
        format if format.is_empty() => {
            let variable = std::env::var("SACCT_FORMAT").ok();
            (variable.filter(|format| !format.is_empty())).unwrap_or(DEFAULT_FORMAT.into())
        }
        format => format,
    };
    let mut columns = Columns::new(&Vec::from_iter(FIELDS), &format, options)?;
    // Snakemake lists its jobs by name, and looks for a member as `7_3` and then as `7` among the raw ids. In
    // Slurm `7` is also the raw id of one member. Here it is not, so the listing must have `7_3`.
    if options.has("name")
        && !options.has("jobs")
        && columns.fields().all(|field| field.name != "JobID")
    {
        columns.replace("JobIDRaw", &RAW_ID_WITH_INDEX);
    }
    Ok(columns)
}

fn chosen_selection(options: &Options, targets: &[Target]) -> Outcome<Selection> {
    let mut selection = Selection::new(options)?;
    if options.has("allusers") || selection.users == ["-1"] {
        selection.users.clear();
    } else if selection.users.is_empty() && targets.is_empty() && !geteuid().is_root() {
        selection.users.push(geteuid().to_string());
    }
    if let Some(user) = selection.unknown_users().next() {
        return Err(Failure::new(format!("Invalid user id: {user}")));
    }
    Ok(selection)
}

/// The job with its state, and with `has_earlier` before that each attempt after which it was requeued.
fn attempts(job: Job, has_earlier: bool) -> Vec<(Job, State)> {
    let records = job
        .extras
        .earlier_attempts
        .iter()
        .enumerate()
        .filter(|_| has_earlier);
    let mut attempts =
        Vec::from_iter(records.map(|(position, record)| earlier_attempt(&job, position, record)));
    let state = job.recorded_state();
    attempts.push((job, state));
    attempts
}

/// The job as it was at the end of the attempt at `position`.
fn earlier_attempt(job: &Job, position: usize, record: &AttemptRecord) -> (Job, State) {
    let mut job = job.clone();
    let (info, extras) = (&mut job.info, &mut job.extras);
    let state;
    (state, info.state, info.cause) = match record.end_cause {
        Some(EndCause::NodeLost) => (
            State::NODE_FAIL,
            JobState::Failed,
            Some(FailureCause::NodeLost),
        ),
        Some(cause) if cause.is_preemption() => (State::PREEMPTED, JobState::Preempted, None),
        _ => (State::REQUEUED, JobState::Cancelled, None),
    };
    info.reservation = record.reservation.as_deref().map(String::from);
    info.suspended_time = Duration::from_secs(record.suspended_seconds.into());
    (info.attempt, info.exit, info.usage) = (record.number, record.exit, Some(record.usage));
    (info.start_time, info.end_time) = (Some(record.began), record.ended);
    (info.nodes, info.nodelist) = (record.nodes, record.nodelist.clone());
    (info.partition, info.is_held, extras.wait) = (record.partition.clone(), false, None);
    let held = Amounts {
        cores: record.cores,
        gpus: record.gpus,
        memory_mib: record.memory,
    };
    extras.held = (held.cores > 0).then_some(held);
    extras.billing_weights = *record.billing_weights.clone().unwrap_or_default();
    extras.earlier_attempts.truncate(position);
    let requeued = extras
        .earlier_attempts
        .last()
        .and_then(|earlier| earlier.ended);
    extras.eligible_time = requeued.or(Some(info.submit_time));
    if let Some(log) = extras.steps.as_mut().map(Arc::make_mut) {
        log.records
            .retain(|step| Some(step.submitted) <= record.ended);
        log.usage = Default::default();
        log.records
            .iter()
            .for_each(|step| log.usage.add(step.usage));
    }
    (job, state)
}

async fn print_scripts(cluster: &Cluster, targets: &[Target], jobs: &[Job]) -> Outcome {
    if targets.is_empty() {
        return Err(fatal(
            "When requesting the batch script you must also request specific jobs with the '-j' option.",
        ));
    }
    let mut jobs = Vec::from_iter(jobs);
    // The members of an array have one script, which any that has not ended can give.
    jobs.sort_by_key(|job| {
        (
            job.info.array.map_or(job.info.id, |(array, _)| array),
            job.info.state.has_ended(),
        )
    });
    jobs.dedup_by_key(|job| job.array_id());
    for job in jobs {
        let read = async |client: &mut Client| client.script(job.info.id.into()).await;
        let script = cluster.call_in(&job.instance, read).await?;
        console::print(format!(
            "Batch Script for {}\n{}\n",
            job.array_id(),
            "-".repeat(80)
        ))?;
        crate::job::print_script(script.as_deref().unwrap_or(b"NONE\n"))?;
        console::print("\n")?;
    }
    Ok(())
}
