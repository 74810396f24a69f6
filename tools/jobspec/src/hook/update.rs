//! Shows an update to the submit hook as the job that would result, and adds the hook's changes to the update.

use banyan_api::hook_review::UpdatePreview;
use banyan_sched::{JobUpdate, User};
use serde_json::{Value, json};

use super::{describe, is_same};
use crate::options::Job;

/// The key of the hook's input that only an update has.
pub(super) const KEY: &str = "update";

/// Returns `user`'s update as the hook wants it, or why it is refused. `run` runs the hook on an input, and
/// applies its output to a job.
///
/// The job has passed the hook before. So a change that the hook would also make to the job as it is now, such
/// as putting a wrapper before the command, is not made again, unless the update itself changes that option.
pub fn filter_update(
    user: &User,
    update: &JobUpdate,
    preview: &UpdatePreview,
    run: impl Fn(Value, &mut Job) -> Result<(), String>,
) -> Result<JobUpdate, String> {
    let describe = |job: &Job| describe(&preview.owner, job);
    let hooked = |mut job: Job, changed: &[String]| {
        let mut input = describe(&job);
        input[KEY] = json!({"user": user.name, "uid": user.uid, "changed": changed});
        run(input, &mut job).map(|()| job)
    };
    let after = preview.after(update);
    let asked = describe(&after);
    let changed = differing_keys(&describe(&preview.before), &asked);
    let wanted = hooked(after.clone(), &changed)?;
    let answer = describe(&wanted);
    let mut keys = differing_keys(&asked, &answer);
    if keys.iter().any(|key| !changed.contains(key))
        && let Ok(unprompted) = hooked(preview.before.clone(), &[])
    {
        let prompted = differing_keys(&describe(&unprompted), &answer);
        keys.retain(|key| changed.contains(key) || prompted.contains(key));
    }
    let mut revised = update.clone();
    match keys
        .iter()
        .find(|key| !copy_option(key, &after, &wanted, &mut revised))
    {
        None => Ok(revised),
        Some(key) => Err(format!(
            "after this update of job {}, the submit hook wants another {key:?}, which no update can set; submit a new job",
            preview.id.0
        )),
    }
}

fn differing_keys(old: &Value, new: &Value) -> Vec<String> {
    let entries = new.as_object().into_iter().flatten();
    let differing = entries.filter(|(key, value)| !is_same(&old[key], value));
    differing.map(|(key, _)| key.clone()).collect()
}

/// Makes `update`, which would result in `after`, give the option `key` its value in `wanted`. Returns whether
/// an update can do that.
fn copy_option(key: &str, after: &Job, wanted: &Job, update: &mut JobUpdate) -> bool {
    let (spec, request) = (&wanted.spec, &wanted.spec.request);
    let or_empty = |text: &Option<String>| Some(text.clone().unwrap_or_default());
    let indices = |job: &Job| {
        job.array
            .as_ref()
            .map(|array| Vec::from_iter(array.indices()))
    };
    match key {
        "name" => update.name = Some(spec.name.clone()),
        "comment" => update.labels.comment = or_empty(&spec.labels.comment),
        "account" => update.labels.account = or_empty(&spec.labels.account),
        "qos" => update.labels.qos = or_empty(&spec.labels.qos),
        "wckey" => update.labels.wckey = or_empty(&spec.labels.wckey),
        "time" => update.time_limit = Some(spec.time_limit),
        "nice" => update.nice = Some(spec.nice),
        "partition" => update.partitions = Some(spec.partitions.clone()),
        "nodes" if request.nodes.is_some() && request.refinements.node_counts.is_empty() => {
            update.nodes = request.nodes.map(|min| (min, request.max_nodes))
        }
        "ntasks" if request.tasks.is_some() => update.tasks = request.tasks,
        "cpus_per_task" => update.cpus_per_task = Some(request.cpus_per_task),
        "mem" | "mem_per_cpu" | "mem_per_gpu" => update.memory = Some(request.memory),
        "nodelist" => update.hosts = or_empty(&request.hosts),
        "exclude" => update.excluded = or_empty(&request.excluded),
        "constraint" => update.constraint = or_empty(&request.constraint),
        "reservation" => update.reservation = or_empty(&request.refinements.reservation),
        "mail_type" => update.mail_types = Some(spec.mail.clone().unwrap_or_default().types),
        "mail_user" => {
            update.mail_recipients = Some(spec.mail.clone().unwrap_or_default().recipients)
        }
        "begin" => update.begin = Some(wanted.deferral.begin.unwrap_or_default()),
        "dependency" => {
            update.dependency = Some(wanted.deferral.dependency.clone().unwrap_or_default())
        }
        "array" if indices(after) == indices(wanted) => {
            update.throttle = (wanted.array.as_ref()).map(|array| array.throttle.unwrap_or(0))
        }
        _ => return false,
    }
    true
}
