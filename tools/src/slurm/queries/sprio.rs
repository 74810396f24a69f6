//! `sprio`: lists the factors of the priorities of waiting jobs.

use std::ffi::OsString;

use banyan_api::Client;
use banyan_api::message::JobFilter;
use banyan_api::report::{Parts, WaitReason};
use banyan_sched::{JobState, PriorityFactors, QosInfo, Rules};

use super::cluster::Cluster;
use super::format::{Field, Format, Order, field};
use super::job::Job;
use super::job_list;
use super::selection::Selection;
use super::syntax::Support::{Accepted, Does};
use super::syntax::{Options, Syntax, report_error, split_list};
use super::values::Value;
use crate::calls::default_at_version_1;
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::slurm::cluster_name;

#[rustfmt::skip]
const SYNTAX: Syntax = Syntax {
    name: "sprio",
    operands: "",
    options: &[
        ("clusters|cluster=LIST", 'M', "SLURM_CLUSTERS", Does("The clusters: banyan, or its children")),
        ("federation", ' ', "", Accepted),
        ("format=FORMAT", 'o', "SPRIO_FORMAT", Does("The fields by letter, each as %[[.]WIDTH]LETTER")),
        ("jobs|job[=LIST]", 'j', "", Does("Only these jobs")),
        ("local", ' ', "", Accepted),
        ("long", 'l', "", Does("Show every factor")),
        ("noheader", 'h', "", Does("Print no header")),
        ("norm", 'n', "", Does("Show each factor divided by its weight")),
        ("partition=LIST", 'p', "", Does("Only jobs of these partitions")),
        ("sibling", ' ', "", Accepted),
        ("sort=FIELDS", 'S', "", Does("Sort by these letters of -o; a - reverses one")),
        ("user|users=LIST", 'u', "", Does("Only the jobs of these users")),
        ("weights", 'w', "", Does("Show the weights, and no jobs")),
    ],
};

/// One line: a job, or without one the weights.
struct Row {
    job: Option<Job>,
    /// The points of each factor.
    points: PriorityFactors,
    weights: PriorityFactors,
}

impl Row {
    /// A value that the line of the weights lacks.
    fn of_job<'a>(&'a self, value: fn(&'a Job) -> Value<'a>) -> Value<'a> {
        self.job.as_ref().map(value).unwrap_or_default()
    }

    fn points(&self, factor: fn(&PriorityFactors) -> f64) -> Value<'static> {
        let points = factor(&self.points) as i64;
        Value::ranked(points, points.to_string())
    }

    fn normalized(&self, factor: fn(&PriorityFactors) -> f64) -> Value<'static> {
        let (points, weight) = (factor(&self.points), factor(&self.weights));
        if self.job.is_none() {
            return self.points(factor);
        }
        let fraction = if weight == 0.0 { 0.0 } else { points / weight };
        Value::ranked((fraction * 1e7) as i64, format!("{fraction:.7}"))
    }
}

/// The fields. An association has no priority in Banyan, and no resource has a weight of its own.
#[rustfmt::skip]
const FIELDS: &[Field<Row, ()>] = &[
    field('a', "%a", "AGE", (), |row| row.normalized(|factors| factors.age)),
    field('A', "%A", "AGE", (), |row| row.points(|factors| factors.age)),
    field('b', "%b", "ASSOC", (), |row| row.normalized(|_| 0.0)),
    field('B', "%B", "ASSOC", (), |row| row.points(|_| 0.0)),
    field('c', "%c", "CLUSTER", (), |_| cluster_name().into()),
    field('f', "%f", "FAIRSHARE", (), |row| row.normalized(|factors| factors.fair_share)),
    field('F', "%F", "FAIRSHARE", (), |row| row.points(|factors| factors.fair_share)),
    field('i', "%i", "JOBID", (), |row| row.job.as_ref().map_or("Weights".into(), |job| Value::ranked(job.info.id.0, job.raw_id()))),
    field('j', "%j", "JOBSIZE", (), |row| row.normalized(|factors| factors.size)),
    field('J', "%J", "JOBSIZE", (), |row| row.points(|factors| factors.size)),
    field('n', "%n", "QOSNAME", (), |row| row.of_job(|job| Value::or_null(job.info.labels.qos.as_ref()))),
    field('N', "%N", "NICE", (), |row| row.job.as_ref().map(|_| row.points(|factors| -factors.nice)).unwrap_or_default()),
    field('o', "%o", "ACCOUNT", (), |row| row.of_job(|job| Value::or_null(job.info.labels.account.as_ref()))),
    field('p', "%p", "PARTITION", (), |row| row.normalized(|factors| factors.partition)),
    field('P', "%P", "PARTITION", (), |row| row.points(|factors| factors.partition)),
    field('q', "%q", "QOS", (), |row| row.normalized(|factors| factors.qos)),
    field('Q', "%Q", "QOS", (), |row| row.points(|factors| factors.qos)),
    field('r', "%r", "PARTITION", (), |row| row.of_job(|job| job.info.partition.as_str().into())),
    field('S', "%S", "SITE", (), |row| row.points(|factors| factors.boost)),
    field('t', "%t", "TRES", (), |_| "".into()),
    field('T', "%T", "TRES", (), |_| "".into()),
    field('u', "%u", "USER", (), |row| row.of_job(|job| job.info.user.as_str().into())),
    field('y', "%y", "PRIORITY", (), |row| row.of_job(Job::priority_fraction)),
    field('Y', "%Y", "PRIORITY", (), |row| row.of_job(Job::priority_value)),
];

/// Runs `sprio`.
pub fn sprio(words: Vec<OsString>) -> Outcome {
    SYNTAX.run(words, async |options, cluster| {
        // `-j` has an optional value, so a list in the next word is an operand.
        if let Some(operand) = options.operands.get(usize::from(options.has("jobs"))) {
            return Err(Failure::new(format!("Unrecognized option: {operand}")));
        }
        let weights = read_weights(&cluster).await?;
        let default = default_format(&options, &weights);
        let format =
            Format::from_letters(FIELDS, options.value("format").unwrap_or(&default)).reported();
        let order = Order::parse(FIELDS, options.value("sort").unwrap_or("i"))?;
        let row = |job: Option<Job>| Row {
            points: job
                .as_ref()
                .map_or(weights, |job| job.extras.priority.unwrap_or_default()),
            job,
            weights,
        };
        let rows = match options.has("weights") {
            true => vec![row(None)],
            false => Vec::from_iter(
                waiting_jobs(&options, &cluster)
                    .await?
                    .into_iter()
                    .map(Some)
                    .map(row),
            ),
        };
        match rows.is_empty() && options.has("jobs") {
            true => console::print("Unable to find jobs matching user/id(s) specified\n"),
            false => format.print(String::new(), order.sorted(&rows), !options.has("noheader")),
        }
    })
}

async fn read_weights(cluster: &Cluster) -> Outcome<PriorityFactors> {
    let read = async |client: &mut Client| {
        Ok((
            client.settings().await?,
            default_at_version_1(client.qos().await)?,
        ))
    };
    let (settings, qos) = cluster.call(read).await?;
    Ok(weights(&settings.rules, &qos))
}

/// The points for a factor of 1, which are Slurm's `PriorityWeight` settings.
pub fn weights(rules: &Rules, qos: &[QosInfo]) -> PriorityFactors {
    const MINUTES_OF_WEEK: u32 = 7 * 24 * 60;
    let priority = &rules.priority;
    let minutes = (priority.max_age).map_or(MINUTES_OF_WEEK.into(), |age| age.as_secs_f64() / 60.0);
    let of_qos = qos.iter().map(|qos| qos.priority).max();
    let of_partitions = rules
        .partitions
        .iter()
        .map(|partition| partition.priority.unsigned_abs())
        .max();
    PriorityFactors {
        age: priority.age.map_or(minutes, f64::from),
        fair_share: priority.fair_share.into(),
        size: rules.size_priority.into(),
        qos: priority.qos.or(of_qos).unwrap_or(0).into(),
        partition: priority.partition.or(of_partitions).unwrap_or(0).into(),
        nice: priority.nice.into(),
        boost: 1.0,
    }
}

/// Without `-l`, the format has only the factors that have a weight.
fn default_format(options: &Options, weights: &PriorityFactors) -> String {
    let (is_long, is_normalized) = (options.has("long"), options.has("norm"));
    let columns = [
        (true, "%.15i %9r", "%.15i %9r"),
        (is_long || options.has("user"), " %.8u", " %.8u"),
        (is_long, " %.8o", " %.8o"),
        (true, " %.10Y %.10S", " %10y"),
        (is_long || weights.age != 0.0, " %.10A", " %10a"),
        (is_long, " %.10B", " %10b"),
        (is_long || weights.fair_share != 0.0, " %.10F", " %10f"),
        (is_long || weights.size != 0.0, " %.10J", " %10j"),
        (is_long || weights.partition != 0.0, " %.10P", " %10p"),
        (is_long, " %.10n", " %10n"),
        (is_long || weights.qos != 0.0, " %.10Q", " %10q"),
        (is_long, " %.11N %.20T", " %20t"),
    ];
    let shown = columns.into_iter().filter(|&(is_shown, ..)| is_shown);
    shown
        .map(|(_, points, normalized)| if is_normalized { normalized } else { points })
        .collect()
}

/// The selected jobs that are free to start, once for each of their partitions.
async fn waiting_jobs(options: &Options, cluster: &Cluster) -> Outcome<Vec<Job>> {
    let operands = options.operands.iter().flat_map(|list| split_list(list));
    let ids = options.list("jobs").into_iter().chain(operands);
    let targets = cluster
        .job_targets(ids, |id| Failure::new(format!("Invalid job id: {id}")))
        .await?;
    let selection = Selection::new(options)?;
    for user in selection.unknown_users() {
        report_error(&format!("Invalid user: {user}"));
    }
    let parts = Parts {
        priority: true,
        ..Parts::default()
    };
    let mut jobs = cluster
        .jobs(&targets, selection.narrowing(JobFilter::default()), parts)
        .await?;
    jobs.retain(|job| {
        use WaitReason::{AdminHold, BeginTime, Dependency, Hold};
        job.info.state == JobState::Pending
            && !matches!(
                job.extras.wait,
                Some(AdminHold | BeginTime | Dependency | Hold)
            )
    });
    let mut jobs = Vec::from_iter(
        job_list::fold(jobs, true)
            .iter()
            .flat_map(job_list::in_each_partition),
    );
    jobs.retain(|job| selection.includes(job));
    Ok(jobs)
}
