//! Parsing the value of `--cpu-bind`.

use banyan_sched::{Binding, DeviceBinding, MAX_CPUS};

use super::devices::NUMA_CPUS;

/// Limits the total number of CPUs in a `map_cpu` or `mask_cpu` list, because the list is stored with its
/// job.
const MAX_LISTED_CPUS: usize = 1 << 16;
const USAGE: &str = "use none, threads, cores, sockets, ldoms, map_cpu:LIST or mask_cpu:LIST, with verbose or quiet";

/// The parsed value of `--cpu-bind`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CpuBind {
    /// What each task is bound to.
    pub binding: Binding,
    /// The NUMA nodes that each task is bound to, in place of `binding`.
    pub numa_binding: Option<DeviceBinding>,
    /// Whether each task's binding is reported on its standard error.
    pub is_verbose: bool,
}

/// Parses one entry of a `map_cpu` or `mask_cpu` list into ascending CPU numbers.
type EntryParser = fn(&str) -> Option<Vec<u32>>;

/// Parses srun's forms, such as `verbose,cores` or `map_cpu:0,8*2`.
///
/// Commas separate both the keywords and the entries of a list, so a word's meaning depends on what came
/// before. Once `map_cpu:` or `mask_cpu:` has begun a list, every word is an entry, except for `verbose`,
/// `quiet`, their short forms and the start of another list. A later binding replaces an earlier one.
///
/// ```text
/// map_cpu:0,8*2,verbose   the sets {0}, {8} and {8}, and verbose
/// mask_cpu:0x11,c         the sets {0, 4} and {2, 3}
/// map_cpu:0,cores         an error, as "cores" is read as an entry
/// ```
pub fn parse(text: &str) -> Result<CpuBind, String> {
    if text.to_ascii_lowercase().contains("ldom") {
        let numa_binding = NUMA_CPUS.parse(text)?;
        return Ok(CpuBind {
            binding: Binding::Auto,
            is_verbose: numa_binding.is_verbose,
            numa_binding: Some(numa_binding),
        });
    }
    // `entry_parser` is set once a list has begun. `room` is how many more CPUs the lists may name.
    let (mut bind, mut entry_parser, mut room) =
        (CpuBind::default(), None::<EntryParser>, MAX_LISTED_CPUS);
    for mut word in text.to_ascii_lowercase().split(',') {
        if let Some((kind, first)) = word.split_once([':', '=']) {
            entry_parser = Some(match kind {
                "map_cpu" => |id| Some(vec![number(id)?]),
                "mask_cpu" => mask,
                _ => return Err(USAGE.into()),
            });
            // What follows the `:` or `=` is treated as a word of its own, normally the list's first entry.
            (bind.binding, word) = (Binding::Listed(Vec::new()), first);
        }
        match (word, &mut bind.binding, entry_parser) {
            ("v" | "verbose", ..) => bind.is_verbose = true,
            ("q" | "quiet", ..) => bind.is_verbose = false,
            (entry, Binding::Listed(sets), Some(parse_entry)) => {
                sets.extend(parse_repeated(entry, parse_entry, &mut room)?)
            }
            ("no" | "none", ..) => bind.binding = Binding::None,
            ("thread" | "threads", ..) => bind.binding = Binding::Threads,
            ("core" | "cores", ..) => bind.binding = Binding::Cores,
            ("socket" | "sockets", ..) => bind.binding = Binding::Sockets,
            _ => return Err(USAGE.into()),
        }
    }
    match &bind.binding {
        Binding::Listed(sets) if sets.is_empty() => Err("the list names no CPU".into()),
        _ => Ok(bind),
    }
}

/// Parses `ENTRY` or `ENTRY*COUNT`, and subtracts its CPUs from `room`, the number of CPUs that the list may
/// still name.
fn parse_repeated(
    entry: &str,
    parse_entry: EntryParser,
    room: &mut usize,
) -> Result<Vec<Vec<u32>>, String> {
    let (set, count) = entry.split_once('*').unwrap_or((entry, "1"));
    let set = parse_entry(set).filter(|set| set.last().is_some_and(|&cpu| cpu < MAX_CPUS));
    let Some((set, count @ 1..)) = set.zip(count.parse::<usize>().ok()) else {
        return Err(format!(
            "{entry:?} does not name CPUs below {MAX_CPUS}, with an optional *COUNT"
        ));
    };
    *room = (room.checked_sub(set.len().saturating_mul(count)))
        .ok_or_else(|| format!("the list has more than {MAX_LISTED_CPUS} CPUs"))?;
    Ok(vec![set; count])
}

/// Parses a decimal number, or a hexadecimal one after `0x`.
pub(super) fn number(text: &str) -> Option<u32> {
    match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

fn mask(text: &str) -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for (position, digit) in (0..).zip(text.strip_prefix("0x").unwrap_or(text).chars().rev()) {
        let bits = digit.to_digit(16)?;
        let set_bits = (0..4).filter(|bit| bits >> bit & 1 == 1);
        cpus.extend(set_bits.map(|bit| 4 * position + bit));
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn listed(sets: &[&[u32]]) -> Binding {
        Binding::Listed(sets.iter().map(|set| set.to_vec()).collect())
    }

    #[test]
    fn sruns_forms_are_read() {
        for (text, binding, is_verbose) in [
            ("verbose", Binding::Auto, true),
            ("v,Cores", Binding::Cores, true),
            ("none,quiet", Binding::None, false),
            (
                "map_cpu:3*2,0x10,verbose",
                listed(&[&[3], &[3], &[16]]),
                true,
            ),
            ("mask_cpu:0x11,C", listed(&[&[0, 4], &[2, 3]]), false),
        ] {
            assert_eq!(
                parse(text),
                Ok(CpuBind {
                    binding,
                    numa_binding: None,
                    is_verbose
                }),
                "{text}"
            );
        }
    }

    #[test]
    fn an_empty_or_huge_cpu_list_is_refused() {
        let lists = [
            "map_cpu:",
            "map_cpu:v",
            "mask_cpu:0",
            "map_cpu:1*0",
            "map_cpu:32768",
        ];
        for text in lists
            .into_iter()
            .chain(["", "3", "ldoms,cores", "mask_cpu:f*99999999999"])
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_mask_has_the_cpus_of_its_bits(bits in 1..=u128::MAX) {
            let cpus = Vec::from_iter((0..128).filter(|cpu| bits >> cpu & 1 == 1));
            prop_assert_eq!(parse(&format!("mask_cpu:{bits:#X}")).unwrap().binding, listed(&[&cpus]));
        }
    }
}
