//! `show` and `timeleft`.

use std::io::IsTerminal;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::{ErrorKind, JobFilter};
use banyan_api::view::{JobDetail, JobInfo};
use banyan_jobspec::json::DetailJson;
use banyan_jobspec::options::{Job, JobOption, OPTIONS, Show};
use banyan_sched::{
    GroupRole, JobId, JobPath, JobSelector, JobState, PriorityFactors, Timestamp, units,
};
use bstr::BString;
use clap::Args;
use serde::Serialize;
use serde_json::Value;

use super::{JobName, files, list, steps};
use crate::accounts::ShareExplanation;
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::instances::Instances;
use crate::subinstance::EnclosingJob;
use crate::table::{Cell, Table};

#[derive(Args)]
pub struct ShowArgs {
    /// A job, a member such as 7_3, or an array for all its members
    #[arg(value_name = "ID")]
    pub job: JobName,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Print the script of a batch job instead; it is stored until the job ends
    #[arg(long, conflicts_with = "json")]
    script: bool,
}

#[derive(Args)]
pub struct TimeleftArgs {
    /// A job, or a member such as 7_3 [default: the job and the allocation that this runs in]
    #[arg(value_name = "ID")]
    pub job: Option<JobName>,
    /// Print one JSON document, which also says whether the job has been preempted
    #[arg(long)]
    json: bool,
}

/// The output of `timeleft --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
struct TimeleftJson {
    time_left: Option<u64>,
    deadline: Option<f64>,
    preempted: bool,
}

/// A job in `show --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
struct ShownJob {
    #[serde(flatten)]
    job: DetailJson,
    fair_share: Option<ShareExplanation>,
}

/// Runs `banyan show`.
pub async fn show(instances: &Instances, args: ShowArgs) -> Outcome {
    if args.script {
        return instances.for_each(vec![args.job], show_script).await;
    }
    let (mut documents, count) = (Vec::new(), std::cell::Cell::new(0));
    let mut is_list = args.job.selector().is_none();
    let enclosing = files::enclosing_identity(instances, &args.job.instance).await;
    let mut add = |mut job: JobDetail| -> Outcome {
        let fair_share = job.deciding_level.as_deref().map(ShareExplanation::new);
        files::expand_file_names(&mut job, enclosing.as_ref());
        count.set(count.get() + 1);
        if args.json {
            let job = DetailJson::new(job)?;
            documents.push(ShownJob { job, fair_share });
            return Ok(());
        }
        console::print(if count.get() > 1 { "\n" } else { "" })?;
        print(&job, fair_share)
    };
    let mut names = vec![args.job.clone()];
    let mut recorded = instances.take_recorded(&mut names).await?;
    let show_each = async |mut client: Client, jobs: Vec<JobSelector>| {
        for job in jobs {
            match client.job(job).await {
                Err(error) if error.kind() == Some(ErrorKind::IsArray) => {
                    is_list = true;
                    for member in client.jobs(&JobFilter::named([job])).await? {
                        add(client.job(member.id.into()).await?)?;
                    }
                }
                detail => add(detail?)?,
            }
        }
        Ok(())
    };
    if !names.is_empty() {
        let outcome = instances.for_each(names.clone(), show_each).await;
        recorded = instances.or_recorded(outcome, names).await?;
    }
    // The members that were shown before their instance went away come first.
    for step in recorded.into_iter().skip(count.get()) {
        is_list |= args.job.includes(None) && args.job.id != step.detail.info.id;
        step.describe(&mut add)?;
    }
    match &documents[..] {
        [] => Ok(()),
        [only] if !is_list => console::print_json(only),
        all => console::print_json(&all),
    }
}

async fn show_script(mut client: Client, jobs: Vec<JobSelector>) -> Outcome {
    // The members of an array have one script, which any that has not ended can give.
    let members = client.jobs(&JobFilter::named(jobs.clone())).await?;
    let active = members.iter().find(|job| !job.state.has_ended());
    let job = active
        .or(members.first())
        .map_or(jobs[0], |job| list::selector(job.id, job.array));
    match client.script(job).await? {
        Some(script) => print_script(&script),
        None => Err(Failure::new(format!(
            "job {job} runs a command, and has no script"
        ))),
    }
}

/// Prints a job's script. For a terminal it is escaped, because it may be another user's.
pub fn print_script(script: &[u8]) -> Outcome {
    if !std::io::stdout().is_terminal() {
        return console::print(script);
    }
    let escape =
        |line: &str| Vec::from_iter(line.split('\t').map(console::escape)).join("\t") + "\n";
    console::print(String::from_iter(
        String::from_utf8_lossy(script).lines().map(escape),
    ))
}

/// Runs `banyan timeleft`. A job that has not started has its whole limit left, and an ended job has 0.
/// In a task of a subinstance, it prints the time left to the task's job or to the enclosing job, whichever
/// is less.
pub async fn timeleft(instances: &Instances, args: TimeleftArgs) -> Outcome {
    let enclosing_job = EnclosingJob::current().filter(|_| args.job.is_none());
    // The script of `batch` or command of `alloc` is not a task of the subinstance. Its job id belongs to the
    // enclosing instance.
    let is_task = enclosing_job.is_none() || std::env::var_os("BANYAN_RANK").is_some();
    let own_job = std::env::var(banyan_protocol::subinstance::LOCAL_JOB_ID).ok();
    let own_job = own_job.and_then(|id| id.parse().ok());
    let mut names = Vec::from_iter(args.job.or(own_job.filter(|_| is_task)));
    let recorded = instances.take_recorded(&mut names).await?;
    let mut jobs = Vec::from_iter(recorded.into_iter().map(|step| step.detail.info));
    if !names.is_empty() {
        let look_up = async |mut client: Client, named: Vec<JobSelector>| {
            for job in named {
                jobs.push(client.job(job).await?.info);
            }
            Ok(())
        };
        let outcome = instances.for_each(names.clone(), look_up).await;
        let recorded = instances.or_recorded(outcome, names).await?;
        jobs.extend(recorded.into_iter().map(|step| step.detail.info));
    }
    if let Some(allocation) = enclosing_job {
        let mut parent = allocation.parent_client();
        jobs.push(parent.job(allocation.id.into()).await?.info);
    }
    if jobs.is_empty() {
        return Err(Failure::usage("this runs in no job, so give an ID"));
    }
    let left = jobs.iter().filter_map(|job| match job.state {
        state if state.has_ended() => Some(Duration::ZERO),
        _ => job.time_left.or(job.time_limit),
    });
    let left = left.min();
    if args.json {
        let has_deadline =
            |job: &JobInfo| job.time_left.is_some() && job.state != JobState::Suspended;
        let deadline = left.filter(|_| jobs.iter().any(has_deadline));
        return console::print_json(&TimeleftJson {
            time_left: left.map(|left| left.as_secs()),
            deadline: deadline.map(|left| super::unix_seconds(super::now().after(left))),
            preempted: (jobs.iter())
                .any(|job| job.preemption.is_some() || job.state == JobState::Preempted),
        });
    }
    match left {
        Some(left) => console::print(format!("{}\n", left.as_secs())),
        None => console::print("unlimited\n"),
    }
}

/// Names a remote job by the id that it has in the instance where it was submitted.
fn describe_origin(job: &JobDetail) -> Option<String> {
    let origin = job.spec.remote_origin.as_ref()?;
    let index = job.info.array.map(|(_, index)| index);
    let id = list::selector(origin.first.job, origin.array.zip(index));
    Some(format!("job {} of a parent", JobPath::from(id)))
}

fn describe_group(id: JobId, role: GroupRole) -> String {
    let primary = role.primary(id);
    match role {
        GroupRole::Component { offset, count } => {
            format!("component {offset} of job {primary}, which has {count}")
        }
        GroupRole::Extension(_) => format!("extension of job {primary}"),
    }
}

/// The terms of a priority in whole points, as in `age 3, fair share 5000, size 0`.
fn describe_factors(factors: PriorityFactors) -> String {
    let terms = [
        ("age", factors.age),
        ("fair share", factors.fair_share),
        ("size", factors.size),
        ("QOS", factors.qos),
        ("partition", factors.partition),
        ("nice", factors.nice),
    ];
    let boost = (factors.boost != 0.0).then_some(("boost", factors.boost));
    let terms = terms.into_iter().chain(boost);
    Vec::from_iter(terms.map(|(name, points)| format!("{name} {}", points as i64))).join(", ")
}

/// The rows that describe the job's identity, state, times and size.
fn status_rows(
    job: &JobDetail,
    fair_share: Option<ShareExplanation>,
) -> Vec<(&'static str, Option<Cell>)> {
    let info = &job.info;
    let time = |time: Option<_>| time.map(console::local_time_seconds).map(Cell::new);
    let duration = |duration: Option<_>| duration.map(units::format_duration).map(Cell::new);
    let left = (info.time_left).map(|left| Duration::from_secs(left.as_secs()));
    let peak = (info.usage).map(|usage| console::format_mebibytes(usage.peak_kib.div_ceil(1024)));
    let cpu_time = info.usage.map(|usage| usage.cpu_time());
    let suspended =
        Some(Duration::from_secs(info.suspended_time.as_secs())).filter(|time| !time.is_zero());
    let preemption = info.preemption.map(|preemption| {
        let deadline = console::local_time_seconds(preemption.deadline);
        format!("by job {}; it is stopped at {deadline}", preemption.by)
    });
    // A reservation that the job has asked for is among its options.
    let reservation =
        (info.reservation.as_ref()).filter(|_| job.spec.request.refinements.reservation.is_none());
    let nodelist = Some(&info.nodelist).filter(|list| !list.is_empty());
    vec![
        ("Job", Some(Cell::new(info.id))),
        ("Member", info.array.map(|_| Cell::new(list::full_id(info)))),
        ("Lent as", describe_origin(job).map(Cell::new)),
        (
            "Group",
            info.group
                .map(|role| Cell::new(describe_group(info.id, role))),
        ),
        ("Throttle", job.throttle.map(Cell::new)),
        ("Name", Some(Cell::new(&info.name))),
        ("User", Some(Cell::new(&info.user))),
        ("Partition", Some(Cell::new(&info.partition))),
        ("Reservation", reservation.map(Cell::new)),
        ("State", Some(list::state_cell(info.state))),
        ("Reason", info.reason.as_ref().map(Cell::new)),
        ("Preempted", preemption.map(Cell::new)),
        ("Cause", info.cause.map(console::json_name).map(Cell::new)),
        ("Exit", info.exit.map(list::describe_exit).map(Cell::new)),
        ("Priority", info.priority.map(Cell::new)),
        ("Factors", job.priority.map(describe_factors).map(Cell::new)),
        ("Fair share", fair_share.map(Cell::new)),
        ("Dependency", job.dependency.as_ref().map(Cell::new)),
        ("Begin", time(job.begin)),
        ("Estimated start", time(info.estimated_start)),
        ("Attempt", Some(Cell::new(info.attempt))),
        ("Time limit", duration(info.time_limit)),
        ("Time left", duration(left)),
        ("Suspended for", duration(suspended)),
        ("CPU time", duration(cpu_time)),
        ("Peak memory", peak.map(Cell::new)),
        ("Nodes", Some(Cell::new(info.nodes))),
        ("Nodelist", nodelist.map(Cell::new)),
        ("Tasks", Some(Cell::new(info.tasks))),
    ]
}

/// The row for an option of the job, or `None` if the option has no row or is not set.
fn option_row(option: &JobOption, job: &Job) -> Option<(&'static str, Option<Cell>)> {
    let (title, text) = match (option.show, option.get?(job)) {
        (Show::NoRow, _) | (_, Value::Null | Value::Bool(false)) => return None,
        (Show::Mebibytes(title), size) if size == 0 => (title, "all".to_owned()),
        (Show::Mebibytes(title), size) => (title, console::format_mebibytes(size.as_u64()?)),
        (Show::Time(title), seconds) => {
            let time = Timestamp((seconds.as_f64()? * 1e6) as i64);
            (title, console::local_time_seconds(time))
        }
        (Show::Row(_), number) if number == 0 => return None,
        (Show::Row(title), Value::Bool(true)) => (title, "yes".to_owned()),
        (Show::Row(title), Value::String(text)) => (title, text),
        (Show::Row(title), number) => (title, number.to_string()),
    };
    Some((title, Some(Cell::new(text))))
}

fn print(job: &JobDetail, fair_share: Option<ShareExplanation>) -> Outcome {
    let (spec, process) = (&job.spec, &job.spec.process);
    let command: Vec<_> = process.command.iter().map(quote).collect();
    // The agent leaves out the command of another user's job.
    let is_shown = !command.is_empty();
    let mut fields = status_rows(job, fair_share);
    let submitted = Job {
        spec: spec.clone(),
        ..Job::default()
    };
    for option in OPTIONS.iter() {
        fields.extend(option_row(option, &submitted));
    }
    fields.extend([
        ("Command", is_shown.then(|| Cell::new(command.join(" ")))),
        (
            "Directory",
            (!process.directory.is_empty()).then(|| Cell::new(&process.directory)),
        ),
        ("Output", process.output.as_ref().map(Cell::new)),
        ("Error", process.error.as_ref().map(Cell::new)),
    ]);
    let mut table = Table::default();
    for (title, value) in fields {
        if let Some(value) = value {
            table.push([Cell::new(title), value]);
        }
    }
    table.print()?;
    if let Some(log) = &job.steps {
        console::print("\n")?;
        steps::print(&job.info, log)?;
    }
    // A step that is known only from its job's log has no events.
    if job.events.is_empty() {
        return Ok(());
    }
    console::print("\n")?;
    let mut table = Table::with_header("TIME EVENT DETAIL");
    for event in &job.events {
        let time = console::local_time(event.time);
        table.push([&time, &event.event, &event.detail].map(Cell::new));
    }
    table.print()
}

/// Quotes `word` as for a shell, so that a reader sees where each argument ends.
pub fn quote(word: &BString) -> String {
    let text = word.to_string();
    let is_plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
