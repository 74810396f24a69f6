//! `scontrol create`, `update` and `delete` for reservations.

use banyan_api::message::Change;
use banyan_api::reservation::{ReservationChange, ReservationInfo};
use banyan_jobspec::{gres, time_spec, values};
use banyan_sched::{Gres, ReservationSpec, ReservedNodes, hostlist};

use super::{Assignment, keyword, unsupported};
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::reservations::{
    Repeat, ReservationEnd, TimesUpdate, parse_accounts, parse_users, warn_of_unknown_users,
};
use crate::slurm::queries::cluster::Cluster;
use crate::slurm::queries::reservations::{self, REPEAT_FLAGS};
use crate::slurm::queries::syntax::{complain, split_list};

/// Slurm's text for a reservation that it does not know.
const INVALID: &str = "Requested reservation is invalid";
/// The longest part of a generated name that comes from an account or a user.
const MAX_STEM_CHARS: usize = 40;

#[rustfmt::skip]
const KEYS: &[(&str, usize)] = &[
    ("Accounts", 1), ("CoreCnt", 5), ("CoreCount", 5), ("Duration", 1), ("EndTime", 1), ("Features", 2), ("Flags", 2),
    ("Licenses", 1), ("NodeCnt", 5), ("NodeCount", 5), ("Nodes", 5), ("PartitionName", 1), ("StartTime", 2),
    ("TRES", 1), ("Users", 1),
];

#[rustfmt::skip]
const FLAGS: &[(&str, usize)] = &[
    ("ANY_NODES", 1), ("DAILY", 1), ("HOURLY", 1), ("IGNORE_JOBS", 1), ("LICENSE_ONLY", 1), ("MAGNETIC", 3),
    ("MAINTENANCE", 3), ("OVERLAP", 1), ("REPLACE_DOWN", 8), ("STATIC_ALLOC", 2), ("WEEKDAY", 5), ("WEEKEND", 5),
    ("WEEKLY", 5),
];

/// A reservation with the keys that have been read so far.
#[derive(Default)]
struct ReservationDraft {
    spec: ReservationSpec,
    times: TimesUpdate,
    /// The cores on all nodes together.
    cores: Option<u32>,
    /// Whether the command has named or counted the nodes.
    gives_nodes: bool,
    has_overlap: bool,
    has_any_nodes: bool,
}

/// Runs `create reservation`. Without a name, one is made up.
pub async fn create(cluster: &Cluster, name: &str, assignments: &[Assignment<'_>]) -> Outcome {
    let mut draft = ReservationDraft::default();
    assignments
        .iter()
        .try_for_each(|assignment| draft.add(assignment))?;
    let missing = |what| {
        Err(Failure::new(format!(
            "{what} must be given.  No reservation created."
        )))
    };
    if draft.times.start.is_none() {
        return missing("A start time");
    } else if draft.times.end.is_none() {
        return missing("An end time or duration");
    } else if draft.spec.partition.is_some()
        && !draft.gives_nodes
        && draft.cores.is_none()
        && !draft.has_any_nodes
    {
        draft.spec.nodes = ReservedNodes::All;
    }
    let mut spec = draft.finish(None)?;
    spec.name = match name {
        "" => generated_name(&spec, &reservations::all(cluster).await?),
        name => name.into(),
    };
    let change = ReservationChange::Create(Box::new(spec.clone()));
    send(cluster, change, "Error creating the reservation").await?;
    warn_of_unknown_users(&spec.users);
    console::print(format!("Reservation created: {}\n", spec.name))
}

/// Runs `update ReservationName=`.
pub async fn update(cluster: &Cluster, name: &str, assignments: &[Assignment<'_>]) -> Outcome {
    const CONTEXT: &str = "Error updating the reservation";
    let all = reservations::all(cluster).await?;
    let old = all.iter().find(|own| own.spec.name == name);
    let old = old.ok_or_else(|| complain(&format!("{CONTEXT}: {INVALID}")))?;
    let mut draft = ReservationDraft {
        spec: old.spec.clone(),
        ..ReservationDraft::default()
    };
    assignments
        .iter()
        .try_for_each(|assignment| draft.add(assignment))?;
    // As in Slurm, a new start leaves the end where it is.
    if draft.times.start.is_some() {
        draft.times.end = draft.times.end.or(old.end.map(ReservationEnd::At));
    }
    let spec = draft.finish(Some(old))?;
    send(
        cluster,
        ReservationChange::Update(Box::new(spec.clone())),
        CONTEXT,
    )
    .await?;
    warn_of_unknown_users(&spec.users);
    console::print("Reservation updated.\n")
}

/// Runs `delete ReservationName=`.
pub async fn delete(cluster: &Cluster, name: &str) -> Outcome {
    let context = format!("delete_reservation ReservationName={name}");
    if reservations::all(cluster)
        .await?
        .iter()
        .all(|own| own.spec.name != name)
    {
        return Err(complain(&format!("{context}: {INVALID}")));
    }
    send(cluster, ReservationChange::Delete(name.into()), &context).await
}

async fn send(cluster: &Cluster, change: ReservationChange, context: &str) -> Outcome {
    let outcome = cluster.change(Change::Reservation(change)).await;
    outcome.map_err(|failure| {
        complain(&format!(
            "{context}: {}",
            failure.message.unwrap_or_default()
        ))
    })
}

/// The first account or user, and a number that is higher than that in any other name.
fn generated_name(spec: &ReservationSpec, others: &[ReservationInfo]) -> String {
    let owner = spec
        .accounts
        .iter()
        .chain(&spec.users)
        .next()
        .map_or("maint", String::as_str);
    let plain = |character: char| {
        if character.is_ascii_alphanumeric() {
            character
        } else {
            '_'
        }
    };
    let stem = String::from_iter(owner.chars().take(MAX_STEM_CHARS).map(plain));
    let numbers = others
        .iter()
        .filter_map(|other| other.spec.name.rsplit_once('_')?.1.parse::<u32>().ok());
    format!("{stem}_{}", u64::from(numbers.max().unwrap_or(0)) + 1)
}

/// Applies `=`, `+=` or `-=` to a list. `sign` is what stands before the `=`.
fn edit_list(list: &mut Vec<String>, sign: &str, names: Vec<String>) {
    list.retain(|name| !sign.is_empty() && !names.contains(name));
    if sign != "-" {
        list.extend(names);
    }
}

impl ReservationDraft {
    fn add(&mut self, assignment: &Assignment) -> Outcome {
        let word = assignment
            .key
            .strip_suffix(['+', '-'])
            .unwrap_or(assignment.key);
        let (sign, value, spec) = (
            &assignment.key[word.len()..],
            assignment.value,
            &mut self.spec,
        );
        let text = |text: String| Some(text).filter(|text| !text.is_empty());
        match keyword(word, KEYS).ok_or_else(|| assignment.unsupported())? {
            "Users" => edit_list(&mut spec.users, sign, assignment.parse(parse_users)?),
            "Accounts" => edit_list(&mut spec.accounts, sign, assignment.parse(parse_accounts)?),
            "Flags" => split_list(value).try_for_each(|flag| self.set_flag(flag, sign != "-"))?,
            _ if !sign.is_empty() => return Err(assignment.unsupported()),
            "StartTime" => self.times.start = Some(assignment.parse(time_spec::parse_future)?),
            "EndTime" => self.times.end = Some(assignment.parse(ReservationEnd::parse_time)?),
            "Duration" => self.times.end = Some(assignment.parse(ReservationEnd::parse_duration)?),
            "Features" => spec.constraint = text(assignment.parse(values::constraint)?),
            "PartitionName" => spec.partition = text(value.into()),
            "Licenses" => spec.licenses = assignment.parse(gres::parse_licenses)?,
            "Nodes" if value.is_empty() => self.set_nodes(ReservedNodes::None),
            "Nodes" if value.eq_ignore_ascii_case("all") => self.set_nodes(ReservedNodes::All),
            "Nodes" => self.set_nodes(ReservedNodes::Named(
                assignment.parse(values::parse_hostlist)?,
            )),
            "NodeCnt" | "NodeCount" => {
                self.set_nodes(ReservedNodes::Count(assignment.parse(str::parse)?))
            }
            "CoreCnt" | "CoreCount" => self.cores = Some(assignment.parse(str::parse)?),
            _ => assignment
                .parse(|list| split_list(list).try_for_each(|item| self.add_tres(item)))?,
        }
        Ok(())
    }

    fn set_nodes(&mut self, nodes: ReservedNodes) {
        (self.spec.nodes, self.gives_nodes) = (nodes, true);
    }

    fn add_tres(&mut self, item: &str) -> Result<(), String> {
        let (name, count) = item.split_once('=').unwrap_or((item, ""));
        let count: u32 = count
            .parse()
            .map_err(|_| format!("{item:?} has no count"))?;
        match (&*name.to_ascii_lowercase(), name.strip_prefix("license/")) {
            ("cpu", _) => self.cores = Some(count),
            ("node", _) => self.set_nodes(ReservedNodes::Count(count)),
            (_, Some(name)) => {
                let (name, model, count) = (gres::parse_name(name)?, None, count.into());
                self.spec.licenses.retain(|other| other.name != name);
                self.spec.licenses.push(Gres { name, model, count });
            }
            _ => return Err("only cpu, node and license/NAME can be reserved".into()),
        }
        Ok(())
    }

    /// An item's own sign overrides that of the key.
    fn set_flag(&mut self, item: &str, is_added: bool) -> Outcome {
        let is_set = (is_added || item.starts_with('+')) && !item.starts_with('-');
        let word = item.trim_start_matches(['+', '-']);
        let flag = keyword(word, FLAGS)
            .ok_or_else(|| unsupported(&format!("the reservation flag {word}")))?;
        let spec = &mut self.spec;
        let repeat = REPEAT_FLAGS.into_iter().find(|&(name, _)| name == flag);
        match (flag, repeat) {
            (_, Some((_, repeat))) if is_set => {
                if self
                    .times
                    .repeat
                    .replace(repeat)
                    .is_some_and(|other| ![repeat, Repeat::Never].contains(&other))
                {
                    return Err(Failure::new("a reservation recurs in only one way"));
                }
            }
            (_, Some((_, repeat))) if repeat == Repeat::of(spec.times) => {
                _ = self.times.repeat.get_or_insert(Repeat::Never)
            }
            (_, Some(_)) => {}
            ("MAINTENANCE", _) => spec.is_maintenance = is_set,
            ("MAGNETIC", _) => spec.is_automatic = is_set,
            ("IGNORE_JOBS", _) => spec.ignores_jobs = is_set,
            ("STATIC_ALLOC", _) => spec.is_static = is_set,
            ("REPLACE_DOWN", _) => spec.is_static &= !is_set,
            ("OVERLAP", _) => self.has_overlap = is_set,
            _ => self.has_any_nodes = is_set,
        }
        Ok(())
    }

    fn finish(self, old: Option<&ReservationInfo>) -> Outcome<ReservationSpec> {
        let mut spec = self.spec;
        spec.times = self.times.applied_to(old).map_err(Failure::new)?;
        if let Some(cores) = self.cores {
            let nodes = match &spec.nodes {
                ReservedNodes::Named(list) => Some(hostlist::expand(list)?.len() as u32),
                &ReservedNodes::Count(count) if self.gives_nodes => Some(count),
                ReservedNodes::All => return Err(unsupported("CoreCnt with Nodes=ALL")),
                _ => None,
            };
            match nodes {
                None => spec.nodes = ReservedNodes::Cores(cores),
                Some(nodes) if cores.checked_rem(nodes) == Some(0) => {
                    spec.cores_per_node = Some(cores / nodes)
                }
                Some(_) => {
                    return Err(Failure::new(
                        "CoreCnt must divide evenly among the reservation's nodes",
                    ));
                }
            }
        }
        if self.has_overlap && !spec.is_maintenance {
            Err(unsupported("the reservation flag OVERLAP without MAINT"))
        } else if self.has_any_nodes && spec.nodes != ReservedNodes::None {
            Err(unsupported(
                "the flag ANY_NODES for a reservation with nodes",
            ))
        } else {
            Ok(spec)
        }
    }
}
