//! An instance's settings in the words of the file, and how two of them differ.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_api::quota::Quotas;
use banyan_node::driver::Settings;
use banyan_sched::{NodeRule, Partition, units};
use serde_json::{Value, json};

use crate::counted;

/// As TOML, it is a file that gives these settings.
pub fn document(settings: &Settings) -> Value {
    let rules = &settings.rules;
    let mut document = json!({
        "fanout": settings.fanout,
        "council": settings.council,
        "council_nodes": settings.council_nodes,
        "operators": settings.operators,
        "node_grace": time(settings.node_grace),
        "reboot_timeout": time(settings.reboot_timeout),
        "output_limit": size(settings.output_limit),
        "max_user_key_bytes": quota(settings.quotas.key_bytes, size),
        "max_user_value_bytes": quota(settings.quotas.value_bytes, size),
        "max_user_pins": quota(settings.quotas.pins, |count| count.to_string()),
        "max_user_output_bytes": quota(settings.quotas.output_bytes, size),
        "sched": {
            "policy": rules.policy,
            "reservations": rules.reservations,
            "selection": rules.selection,
            "size_priority": rules.size_priority,
            "max_user_jobs": rules.max_user_jobs,
            "max_user_running": rules.max_user_running,
            "kill_grace": time(rules.kill_grace),
            "retention": time(rules.retention),
            "reserved_memory": memory(rules.reserved_memory),
        },
        "partition": Vec::from_iter(rules.partitions.iter().map(partition)),
        "node": Vec::from_iter(rules.nodes.iter().map(node)),
        "switch": rules.switches,
        "licenses": rules.licenses,
    });
    prune(&mut document);
    document
}

fn partition(it: &Partition) -> Value {
    json!({
        "name": it.name,
        "nodes": it.nodes,
        "default": it.is_default.then_some(true),
        "default_time": it.default_time.map(time),
        "max_time": it.max_time.map(time),
        "default_nodes": it.default_nodes,
        "max_nodes": it.max_nodes,
        "priority": (it.priority != 0).then_some(it.priority),
    })
}

fn node(it: &NodeRule) -> Value {
    json!({
        "names": it.names,
        "cores": it.cores,
        "threads_per_core": it.threads_per_core,
        "memory": it.memory.map(memory),
        "reserved_memory": it.reserved_memory.map(memory),
        "gres": (!it.gres.is_empty()).then(|| counted::format(&it.gres)),
        "features": it.features,
        "weight": it.weight,
    })
}

fn time(span: Duration) -> String {
    let text = units::format_duration(span);
    match units::parse_duration(&text) {
        Ok(read) if read == span => text,
        _ => format!("{}ms", span.as_millis()),
    }
}

fn memory(mebibytes: u64) -> String {
    format!("{mebibytes}M")
}

fn size(bytes: u64) -> String {
    match bytes % (1 << 20) {
        0 => memory(bytes >> 20),
        _ => bytes.to_string(),
    }
}

fn quota(limit: Option<u64>, write: fn(u64) -> String) -> Option<String> {
    limit.map(|limit| match limit {
        Quotas::UNLIMITED => "unlimited".into(),
        _ => write(limit),
    })
}

/// Takes out the keys that say nothing, which TOML has no word for.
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
        values
    });
    let keys = BTreeSet::from_iter(old.keys().chain(new.keys()));
    let line = |key: &String| {
        let [old, new] = [&old, &new].map(|values| values.get(key).map_or("unset", String::as_str));
        (old != new).then(|| format!("{}: {old} -> {new}", &key[1..]))
    };
    keys.into_iter().filter_map(line).collect()
}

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
            operators = ["ada", 1001]
            node_grace = "90500ms"
            output_limit = "1500K"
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
        for settings in ["", full].map(read) {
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
