//! The input and output of the site's submit hook: a job as one JSON object, with the keys of `--from`.

mod update;

use banyan_sched::{Inherited, User};
use bstr::BString;
use clap::Args;
use serde_json::{Map, Value, json};

pub use self::update::filter_update;
use crate::layers::command_words;
use crate::options::{BackgroundOptions, Job, OPTIONS, SchedulingOptions};
use crate::{Frontend, Layer, OptionParser};

#[derive(Args)]
struct HookOptions {
    #[command(flatten)]
    background: BackgroundOptions,
    #[command(flatten)]
    scheduling: SchedulingOptions,
}

/// The JSON object that the hook reads on its standard input.
pub fn describe(user: &User, job: &Job) -> Value {
    let command = job.spec.process.command.iter().map(BString::to_string);
    let others = [
        ("user", json!(user.name)),
        ("uid", json!(user.uid)),
        ("command", command.collect()),
    ];
    let options = OPTIONS
        .iter()
        .filter_map(|option| option.key_and_value(job));
    options.chain(others).collect()
}

/// Applies the hook's output to `job`. Keys whose values are unchanged are ignored, so a hook may print the
/// whole object back.
pub fn apply_output(
    user: &User,
    job: &mut Job,
    output: &[u8],
    frontend: Frontend,
) -> Result<(), String> {
    if output.trim_ascii().is_empty() {
        return Ok(());
    }
    let mut changed: Map<String, Value> = serde_json::from_slice(output)
        .map_err(|error| format!("it is not one JSON object: {error}"))?;
    changed.remove(update::KEY);
    let before = describe(user, job);
    changed.retain(|key, value| !before.get(key).is_some_and(|old| is_same(old, value)));
    if let Some(command) = changed.remove("command") {
        let words = command_words(&command);
        let words = words.map_err(|error| format!("bad value for \"command\": {error}"))?;
        job.spec.process.command = words.into_iter().map(Into::into).collect();
    }
    let mut parser = OptionParser::<HookOptions>::default();
    let withheld = OPTIONS.iter().map(|option| option.id);
    let withheld = withheld.filter(|id| parser.arg(id).is_none());
    for key in withheld.chain(["user", "uid", "env"]) {
        if changed.contains_key(key) {
            return Err(format!("{key:?} cannot be changed"));
        }
    }
    let layer = parser.layer_from_json(&changed, &[])?;
    let options = parser.parse(&Layer::default(), &layer)?;
    let is_changed = |id: &str| layer.mentions(id);
    let (mut altered, ()) = job.clone().replace_inherited(Inherited::default());
    options.background.apply(&mut altered, is_changed)?;
    options
        .scheduling
        .apply(&mut altered, is_changed, frontend.warn)?;
    (*job, _) = altered.replace_inherited(());
    Ok(())
}

/// Whether two values are equal. Numbers may differ slightly, because a hook may print `5` for `5.0`, or
/// round the last digit.
fn is_same(a: &Value, b: &Value) -> bool {
    let numbers = a.as_f64().zip(b.as_f64());
    numbers.map_or(a == b, |(a, b)| (a - b).abs() < 1e-6)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::FRONTEND;

    fn user() -> User {
        User {
            uid: 7,
            name: "ada".into(),
            ..User::default()
        }
    }

    fn altered(mut job: Job, output: impl ToString) -> Result<Job, String> {
        apply_output(&user(), &mut job, output.to_string().as_bytes(), FRONTEND).map(|()| job)
    }

    #[test]
    fn every_key_that_a_hook_reads_it_can_set_and_unset() {
        let plain = altered(Job::default(), json!({"command": ["true"], "name": "a"})).unwrap();
        let some = json!({
            "nodes": "2-4", "ntasks": 8, "ntasks_per_node": 4, "cpus_per_task": 2,
            "threads_per_core": 2, "mem": 100, "gpus": "a100:4", "gres": "fpga:2",
            "licenses": "matlab:1", "partition": "a,b", "nodelist": "n[1-2]", "exclude": "n3",
            "constraint": "ib", "exclusive": true, "time": 1.5, "begin": 1767225600.25,
            "dependency": "afterok:1", "hold": true, "nice": -5, "array": "1-3,7%2",
            "requeue": false, "name": "b", "comment": "c", "command": ["sleep", "1"],
            "tolerate": "all", "spare": "10%", "launch_timeout": "1m30s",
        });
        let others =
            json!({"mem_per_cpu": 1, "gpus_per_node": 2, "overlap": true, "time": "unlimited"});
        let mut unseen = describe(&user(), &plain).as_object().unwrap().clone();
        let refined = json!({
            "nodes": "1,2,4", "ntasks": 8, "hint": "multithread", "ntasks_per_core": 2,
            "ntasks_per_socket": 4, "sockets_per_node": 2, "cores_per_socket": 8, "mincpus": 3,
            "overcommit": true, "mem_per_gpu": 9, "tmp": 7, "gpus": 4, "cpus_per_gpu": 2,
            "ntasks_per_gpu": 2, "gpu_bind": "closest", "mem_bind": "verbose,local", "exclusive": "user",
            "time_min": "5m", "deadline": 1767225600.5, "immediate": "2s", "account": "lab",
            "qos": "long", "wckey": "key",
        });
        let flexible = json!({
            "reservation": "r", "prefer": "ib", "contiguous": true, "switches": "2@1m30s", "oversubscribe": true,
            "gres": "shard:2", "replace_nodes": true, "mail_type": "BEGIN,END", "mail_user": "a@b", "bb": "1G in=/a",
        });
        let rest = json!({"gpus_per_task": 1, "switches": "1@0"});
        for wanted in [some, others, refined, flexible, rest] {
            let job = altered(plain.clone(), &wanted).unwrap();
            let shown = describe(&user(), &job);
            for (key, value) in wanted.as_object().unwrap() {
                assert_eq!(&shown[key], value, "{key}");
                unseen.remove(key);
            }
            assert_eq!(altered(job.clone(), shown).unwrap(), job);
            assert_eq!(altered(job, describe(&user(), &plain)).unwrap(), plain);
        }
        assert!(unseen.keys().eq(["uid", "user"]), "{unseen:?}");
    }

    #[test]
    fn nonsense_is_named() {
        for (output, expected) in [
            ("ok", "not one JSON object"),
            (r#"{"uid": 0}"#, "cannot be changed"),
            (
                r#"{"partiton": "a"}"#,
                "the nearest known key is \"partition\"",
            ),
            (r#"{"time": "soon"}"#, "not a duration"),
            (
                r#"{"tolerate": "none", "spare": 1}"#,
                "combined with --spare",
            ),
            (r#"{"chdir": "/"}"#, "cannot be changed"),
        ] {
            let error = altered(Job::default(), output).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
