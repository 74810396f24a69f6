//! Rendering an instance's settings with the keys of the configuration file, and comparing two sets of
//! settings.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_api::quota::Quotas;
use banyan_jobspec::gres;
use banyan_node::Settings;
use banyan_sched::{NodeRule, Partition, Switch, is_default, units};
use serde_json::{Value, json};

use super::{preemption, switches};

/// The settings as a document. Written as TOML, it is a configuration file that gives the same settings.
pub fn document(settings: &Settings) -> Value {
    let (rules, priority) = (&settings.rules, &settings.rules.priority);
    let groups = settings.operator_groups.iter();
    let groups = groups.map(|group| format!("@{}", group.name));
    let mut document = json!({
        "fanout": settings.fanout,
        "council": settings.council,
        "council_nodes": settings.council_nodes,
        "operators": Vec::from_iter(settings.operators.iter().cloned().chain(groups)),
        "node_grace": format_time(settings.node_grace),
        "reboot_timeout": format_time(settings.reboot_timeout),
        "output_limit": format_size(settings.output_limit),
        "output_retention": format_time(settings.output_retention),
        "mail_program": settings.mail_program,
        "burst_buffer": rules.burst_buffer.as_ref().map(super::site_programs::render_burst_buffer),
        "max_user_key_bytes": format_quota(settings.quotas.key_bytes, format_size),
        "max_user_value_bytes": format_quota(settings.quotas.value_bytes, format_size),
        "max_user_pins": format_quota(settings.quotas.pins, |count| count.to_string()),
        "max_user_output_bytes": format_quota(settings.quotas.output_bytes, format_size),
        "sched": {
            "policy": rules.policy,
            "backfill_slots": rules.backfill_slots,
            "max_switch_wait": format_time(rules.max_switch_wait),
            "selection": rules.selection,
            "size_priority": rules.size_priority,
            "age_priority": priority.age,
            "max_age": priority.max_age.map(format_time),
            "fair_share_priority": priority.fair_share,
            "qos_priority": priority.qos,
            "partition_priority": priority.partition,
            "nice_priority": priority.nice,
            "half_life": priority.half_life.map_or("unlimited".into(), format_time),
            "fair_share_interval": format_time(priority.interval),
            "max_user_jobs": rules.max_user_jobs,
            "max_user_running": rules.max_user_running,
            "kill_grace": format_time(rules.kill_grace),
            "retention": format_time(rules.retention),
            "reserved_memory": format_memory(rules.reserved_memory),
        },
        "partition": Vec::from_iter(rules.partitions.iter().map(partition)),
        "node": Vec::from_iter(rules.nodes.iter().map(node)),
        "switch": switch_tables(&rules.switches),
        "licenses": rules.licenses,
    });
    prune(&mut document);
    document
}

fn partition(partition: &Partition) -> Value {
    let accounting = &partition.accounting;
    let billing = Some(accounting.billing).filter(|weights| !is_default(weights));
    json!({
        "name": partition.name,
        "nodes": partition.nodes,
        "default": partition.is_default.then_some(true),
        "default_time": partition.default_time.map(format_time),
        "max_time": partition.max_time.map(format_time),
        "default_nodes": partition.default_nodes,
        "max_nodes": partition.max_nodes,
        "priority": (partition.priority != 0).then_some(partition.priority),
        "tier": (partition.tier != 0).then_some(partition.tier),
        "preempt": partition.preemption.mode,
        "preempt_grace": partition.preemption.grace.map(format_time),
        "preempt_exempt": partition.preemption.exempt_time.map(format_time),
        "sharing": (!is_default(&partition.sharing)).then(|| preemption::format_sharing(partition.sharing)),
        "qos": accounting.qos,
        "allow_accounts": accounting.accounts.allowed,
        "deny_accounts": accounting.accounts.denied,
        "allow_qos": accounting.job_qos.allowed,
        "deny_qos": accounting.job_qos.denied,
        "allow_groups": Vec::from_iter(accounting.groups.iter().map(|group| &group.name)),
        "cpu_billing": billing.map(|weights| weights.cpu),
        "memory_billing": billing.map(|weights| weights.memory),
        "gpu_billing": billing.map(|weights| weights.gpu),
        "billing": billing.map(|weights| if weights.takes_largest { "max" } else { "sum" }),
    })
}

fn switch_tables(all: &[Switch]) -> Vec<Value> {
    let children = switches::children(all);
    let table = |switch: &Switch| {
        json!({
            "name": switch.name,
            "nodes": (!is_default(&switch.nodes)).then_some(&switch.nodes),
            "switches": children.get(&*switch.name),
        })
    };
    all.iter().map(table).collect()
}

fn node(rule: &NodeRule) -> Value {
    json!({
        "names": rule.names,
        "cores": rule.cores,
        "threads_per_core": rule.threads_per_core,
        "memory": rule.memory.map(format_memory),
        "reserved_memory": rule.reserved_memory.map(format_memory),
        "gres": (!rule.gres.is_empty()).then(|| gres::format(&rule.gres)),
        "features": rule.features,
        "weight": rule.weight,
    })
}

/// Formats with `units::format_duration` if that parses back exactly, and in milliseconds otherwise.
pub fn format_time(duration: Duration) -> String {
    let text = units::format_duration(duration);
    match units::parse_duration(&text) {
        Ok(parsed) if parsed == duration => text,
        _ => format!("{}ms", duration.as_millis()),
    }
}

pub fn format_memory(mebibytes: u64) -> String {
    format!("{mebibytes}M")
}

fn format_size(bytes: u64) -> String {
    match bytes % (1 << 20) {
        0 => format_memory(bytes >> 20),
        _ => bytes.to_string(),
    }
}

fn format_quota(limit: Option<u64>, write: fn(u64) -> String) -> Option<String> {
    limit.map(|limit| match limit {
        Quotas::UNLIMITED => "unlimited".into(),
        _ => write(limit),
    })
}

/// Removes the keys whose values are null or empty. TOML has no null.
fn prune(value: &mut Value) {
    match value {
        Value::Object(table) => table.retain(|_, value| {
            prune(value);
            ![json!(null), json!([]), json!({})].contains(value)
        }),
        Value::Array(items) => items.iter_mut().for_each(prune),
        _ => {}
    }
}

/// A line for each key whose value differs, such as `sched.policy: "easy" -> "fcfs"`.
pub fn differences(old: &Settings, new: &Settings) -> Vec<String> {
    let [old, new] = [old, new].map(|settings| {
        let mut values = BTreeMap::new();
        flatten("", &document(settings), &mut values);
        // The file has only a group's name, whose id may have changed since it was applied.
        for group in settings.groups() {
            let gid = group.gid.map_or("unknown".into(), |gid| gid.to_string());
            values.insert(format!(".the gid of {}", group.name), gid);
        }
        values
    });
    let keys = BTreeSet::from_iter(old.keys().chain(new.keys()));
    let line = |key: &String| {
        let [old, new] = [&old, &new].map(|values| values.get(key).map_or("unset", String::as_str));
        (old != new).then(|| format!("{}: {old} -> {new}", &key[1..]))
    };
    keys.into_iter().filter_map(line).collect()
}

/// Collects each value under its full path, such as `.partition[1].max_time`.
fn flatten(path: &str, value: &Value, values: &mut BTreeMap<String, String>) {
    match value {
        Value::Object(table) => {
            for (key, value) in table {
                flatten(&format!("{path}.{key}"), value, values);
            }
        }
        Value::Array(tables) if tables.iter().all(Value::is_object) => {
            for (number, table) in (1..).zip(tables) {
                flatten(&format!("{path}[{number}]"), table, values);
            }
        }
        _ => _ = values.insert(path.to_owned(), value.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::Config;

    fn read(text: &str) -> Settings {
        Config::parse(text, Path::new("file")).unwrap().settings
    }

    #[test]
    fn what_is_shown_reads_back_the_same() {
        let full = r#"
            fanout = 3
            council_nodes = "m[1-3]"
            operators = ["ada", "@wheel", 1001, "@20"]
            node_grace = "90500ms"
            output_limit = "1500K"
            output_retention = "90d"
            max_user_key_bytes = 1000
            max_user_value_bytes = "Unlimited"
            max_user_pins = 0
            max_user_output_bytes = "2G"
            sched = { policy = "hybrid", max_user_running = 5, retention = "2-03:04:05" }
            partition = [{ name = "a", max_time = 90, priority = -1 }, { name = "b", nodes = "n1", default = true }]
            node = [{ names = "n[1-2]", memory = "2G", gpus = "a100:2", gres = "fpga", features = "x,y" }]
            switch = [{ name = "s", nodes = "n[1-2]" }]
            licenses = { "a.b" = 2 }
        "#;
        let weighted = r#"
            [sched]
            age_priority = 500
            max_age = "3d"
            fair_share_priority = 0
            qos_priority = 7
            partition_priority = 8
            nice_priority = 2
            half_life = "unlimited"
            fair_share_interval = "1500ms"
            [[partition]]
            name = "a"
            qos = "Short"
            allow_accounts = "x,y"
            deny_accounts = "z"
            allow_qos = "all"
            deny_qos = "low"
            allow_groups = ["domain users", 7]
            memory_billing = 0.1
            [[partition]]
            name = "b"
            billing = "max"
        "#;
        let tiered = r#"
            sched = { reservations = 3, max_switch_wait = "90s" }
            partition = [
                { name = "a", preempt = "checkpoint", preempt_grace = 30, preempt_exempt = "5m", sharing = "always" },
                { name = "b", tier = 7, preempt = "off", sharing = "on_request:2" },
                { name = "c", sharing = "exclusive" },
            ]
            switch = [
                { name = "top", switches = "mid,s3" },
                { name = "mid", switches = "s[1-2]", nodes = "n0" },
                { name = "s1", nodes = "n1" }, { name = "s2", nodes = "n2" }, { name = "s3", nodes = "n3" },
            ]
        "#;
        let rules = read(tiered).rules;
        assert_eq!(
            rules.switch_parents(),
            [None, Some(0), Some(1), Some(1), Some(0)]
        );
        assert_eq!(
            rules.partitions[0].sharing,
            banyan_sched::SharingLevel::Always(4)
        );
        assert_eq!((rules.backfill_slots, rules.partitions[1].tier), (3, 7));
        for settings in ["", full, weighted, tiered].map(read) {
            assert_eq!(
                read(&toml::to_string(&document(&settings)).unwrap()),
                settings
            );
        }
    }

    #[test]
    fn differences_name_their_keys() {
        let new = read("sched.policy = 'fcfs'\npartition = [{ name = 'all', max_time = '1h' }]");
        let expected = [
            r#"partition[1].max_time: unset -> "1h""#,
            r#"sched.policy: "easy" -> "fcfs""#,
        ];
        assert_eq!(differences(&read(""), &new), expected);
    }
}
