//! `sinfo`: lists partitions and nodes.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::rc::Rc;

use banyan_api::Client;
use banyan_api::view::PartitionInfo;
use banyan_sched::hostlist;

use super::cluster::failure_of;
use super::format::{Format, Order};
use super::node::{Base, Node};
use super::node_fields::{Group, Grouping, NODE_FIELDS};
use super::reservations;
use super::syntax::Support::{Accepted, Does};
use super::syntax::{NO_JSON, Options, Syntax};
use crate::failure::{Failure, Outcome};

#[rustfmt::skip]
const SYNTAX: Syntax = Syntax {
    name: "sinfo",
    operands: "",
    options: &[
        ("all", 'a', "", Accepted),
        ("clusters|cluster=LIST", 'M', "SLURM_CLUSTERS", Does("The clusters: banyan, or its children")),
        ("dead", 'd', "", Does("Only nodes that do not respond")),
        ("exact", 'e', "", Does("Let nodes share a line only if all their values are equal")),
        ("federation", ' ', "", Accepted),
        ("format=FORMAT", 'o', "SINFO_FORMAT", Does("The fields by letter, each as %[[.]WIDTH]LETTER")),
        ("Format=FORMAT", 'O', "", Does("The fields by name, each as NAME[:[.][WIDTH][SUFFIX]]")),
        ("future", 'F', "", Accepted),
        ("hide", ' ', "", Accepted),
        ("iterate=SECONDS", 'i', "", Does("Repeat the listing at this interval")),
        ("json[=PARSER]", ' ', "", NO_JSON),
        ("list-reasons", 'R', "", Does("List why nodes are down or drained")),
        ("local", ' ', "", Accepted),
        ("long", 'l', "", Does("Show more fields")),
        ("noconvert", ' ', "", Accepted),
        ("Node", 'N', "", Does("Give each node a line for each of its partitions")),
        ("nodes=HOSTLIST", 'n', "", Does("Only these nodes")),
        ("noheader", 'h', "", Does("Print no header")),
        ("partition=LIST", 'p', "SINFO_PARTITION", Does("Only these partitions")),
        ("reservation", 'T', "", Does("List the reservations")),
        ("responding", 'r', "", Does("Only nodes that respond")),
        ("sort=FIELDS", 'S', "SINFO_SORT", Does("Sort by these letters of -o; a - reverses one")),
        ("states=LIST", 't', "", Does("Only nodes in these states; + means and, and ~ means not")),
        ("summarize", 's', "", Does("Give each partition one line")),
        ("yaml[=PARSER]", ' ', "", NO_JSON),
    ],
};

/// Slurm's states and flags that no node has here.
const ABSENT_STATES: &str = "blocked block cloud completing comp dynamic_future dynamic_norm external fail \
    failing failg future futr inval invalid_reg perfctrs npc planned plnd power_down \
    pow_dn powered_down powering_down power_up pow_up powering_up reboot reboot^ reboot_issued \
    reboot_requested unknown unk";

/// One state of `--states`, and whether a node must have it or must not.
type StateTest = (fn(&Node) -> bool, bool);

/// Runs `sinfo`.
pub fn sinfo(words: Vec<OsString>) -> Outcome {
    SYNTAX.run(words, async |options, cluster| {
        if let Some(operand) = options.operands.first() {
            return Err(Failure::new(format!("Unrecognized option: {operand}")));
        } else if options.has("reservation") {
            return reservations::print_table(&cluster, !options.has("noheader")).await;
        }
        let names = options
            .parsed("nodes", hostlist::expand_typed)?
            .map(BTreeSet::from_iter);
        let mut states = options.list("states");
        if states.is_empty() && options.has("list-reasons") {
            states = vec!["down", "drain"];
        }
        let all_of = |states: &str| states.split(['+', '&']).map(state_test).collect();
        let states: Vec<Vec<StateTest>> = states.into_iter().map(all_of).collect::<Outcome<_>>()?;
        let is_selected = |node: &Node| {
            let passes =
                |tests: &Vec<StateTest>| tests.iter().all(|(test, wanted)| test(node) == *wanted);
            names
                .as_ref()
                .is_none_or(|names| names.contains(&node.info.name))
                && (states.is_empty() || states.iter().any(passes))
                && !options.has(if node.responds() {
                    "dead"
                } else {
                    "responding"
                })
        };
        let default_order = match () {
            _ if options.has("Node") => "N",
            _ if options.has("list-reasons") => "E",
            _ => "#,-t",
        };
        let order = options
            .value("sort")
            .unwrap_or(default_order)
            .replace("#P", "#");
        let order = Order::parse(NODE_FIELDS, &order)?;
        let render = async |preface| {
            let mut format = chosen_format(&options).reported();
            let reads_events = format
                .fields()
                .chain(order.fields())
                .any(|field| "HuU".contains(field.letter));
            let read = async |client: &mut Client| {
                Ok((
                    client.queue().await?,
                    Node::all(client, reads_events).await?,
                ))
            };
            let (queue, mut nodes) = cluster
                .call(read)
                .await
                .map_err(failure_of("slurm_load_partitions"))?;
            nodes.retain(is_selected);
            let groups = group(&options, &format, queue.partitions, nodes);
            if options.last_of(&["format", "Format"]).is_none() {
                format.widen("NP", &groups);
            }
            format.print(preface, order.sorted(&groups), !options.has("noheader"))
        };
        options.print_listing(render).await
    })
}

fn chosen_format(options: &Options) -> Format<Group, Grouping> {
    let letters = match (options.last_of(&["format", "Format"]), options.has("long")) {
        (Some(("format", text)), _) => text,
        (Some((_, text)), _) => return Format::from_names(NODE_FIELDS, text),
        _ if options.has("summarize") => "%9P %.5a %.10l %.16F %N",
        (_, true) if options.has("Node") => "%9N %.6D %.9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
        (_, false) if options.has("Node") => "%9N %.6D %.9P %6t",
        (_, true) if options.has("list-reasons") => "%20E %12U %19H %6t %N",
        (_, false) if options.has("list-reasons") => "%20E %9u %19H %N",
        (_, true) => "%9P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %.11i %N",
        (_, false) => "%9P %.5a %.10l %.6D %.6t %N",
    };
    Format::from_letters(NODE_FIELDS, letters)
}

fn state_test(text: &str) -> Outcome<StateTest> {
    let word = text.strip_prefix('~').unwrap_or(text).to_ascii_lowercase();
    let test: fn(&Node) -> bool = match &*word {
        "all" => |_| true,
        "alloc" | "allocated" => Node::is_busy,
        "mix" | "mixed" => |node| node.base() == Base::Mixed,
        "idle" => |node| node.base() == Base::Idle,
        "down" => |node| node.base() == Base::Down,
        "drain" => |node| node.info.drained,
        "drained" => |node| node.info.drained && !node.is_busy(),
        "draining" | "drng" => |node| node.info.drained && node.is_busy(),
        "maint" | "maintenance" => |node| node.reserved.is_maintenance,
        "resv" | "reserved" => |node| node.reservation().is_some(),
        "no_respond" | "not_responding" => |node| !node.responds(),
        _ if ABSENT_STATES.split(' ').any(|state| state == word) => |_| false,
        _ => return Err(Failure::new(format!("Bad state string: \"{text}\""))),
    };
    Ok((test, !text.starts_with('~')))
}

/// Sorts the nodes of the selected partitions into lines.
fn group(
    options: &Options,
    format: &Format<Group, Grouping>,
    partitions: Vec<PartitionInfo>,
    nodes: Vec<Node>,
) -> Vec<Group> {
    let splits = |grouping| match grouping {
        Grouping::OfPartition | Grouping::Splits => true,
        Grouping::Merged => options.has("exact"),
        Grouping::Summed => false,
    };
    let mut keys = Vec::from_iter(format.fields().filter(|field| splits(field.tag)));
    // Each line keeps a value for each key, so a format that repeats a field must not add keys.
    keys.sort_by_key(|field| field.name);
    keys.dedup_by_key(|field| field.name);
    let (wanted, is_by_node) = (options.list("partition"), options.has("Node"));
    let shows_empty = !is_by_node && keys.iter().any(|field| "PR".contains(field.letter));
    let nodes = Vec::from_iter(nodes.into_iter().map(Rc::new));
    let (mut groups, mut positions) = (Vec::<Group>::new(), HashMap::<_, usize>::new());
    for (position, partition) in partitions.into_iter().map(Rc::new).enumerate() {
        if !wanted.is_empty() && !wanted.contains(&&*partition.name) {
            continue;
        }
        let with_nodes = |nodes| Group {
            partition: partition.clone(),
            position,
            nodes,
        };
        let members = nodes
            .iter()
            .filter(|node| node.info.partitions.contains(&partition.name));
        if shows_empty && members.clone().next().is_none() {
            groups.push(with_nodes(Vec::new()));
        }
        for node in members {
            let single = with_nodes(vec![node.clone()]);
            let key = Vec::from_iter(keys.iter().map(|field| (field.value)(&single).to_string()));
            match positions.get(&key).filter(|_| !is_by_node) {
                Some(&index) => groups[index].nodes.push(node.clone()),
                None => {
                    positions.insert(key, groups.len());
                    groups.push(single);
                }
            }
        }
    }
    // A line that spans partitions gets a node once from each of them.
    for Group { nodes, .. } in &mut groups {
        nodes.sort_by(|one, other| hostlist::natural_order(&one.info.name, &other.info.name));
        nodes.dedup_by(|one, other| Rc::ptr_eq(one, other));
    }
    groups
}
