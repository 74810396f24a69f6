//! The values of the options that bind tasks to GPUs or NUMA nodes: `--gpu-bind`, `--mem-bind`, and the
//! `ldom` forms of `--cpu-bind`.

use std::iter::repeat_n;

use banyan_sched::{DeviceBinding, DeviceChoice, MAX_LIST_ENTRIES};

/// The words of one such option.
pub struct Grammar {
    /// What follows `map_` and `mask_`.
    device: &'static str,
    /// The choices that have no value.
    words: &'static [(&'static str, DeviceChoice)],
    usage: &'static str,
}

pub const GPUS: Grammar = Grammar {
    device: "gpu",
    words: &[("none", DeviceChoice::All), ("closest", DeviceChoice::Near)],
    usage: "use closest, single:TASKS, per_task:GPUS, map_gpu:LIST, mask_gpu:LIST or none",
};

pub const MEMORY: Grammar = Grammar {
    device: "mem",
    words: &[
        ("none", DeviceChoice::All),
        ("no", DeviceChoice::All),
        ("local", DeviceChoice::Near),
        ("rank", DeviceChoice::ByRank),
    ],
    usage: "use local, rank, map_mem:LIST, mask_mem:LIST or none, with verbose, quiet or prefer",
};

pub const NUMA_CPUS: Grammar = Grammar {
    device: "ldom",
    words: &[
        ("ldoms", DeviceChoice::Near),
        ("ldom", DeviceChoice::Near),
        ("rank_ldom", DeviceChoice::ByRank),
    ],
    usage: "use one of ldoms, rank_ldom, map_ldom:LIST and mask_ldom:LIST, with verbose or quiet",
};

/// Parses one entry of a list into a bit mask of devices.
type EntryParser = fn(&str) -> Option<u64>;

impl Grammar {
    /// Parses Slurm's forms, such as `verbose,map_gpu:0*2,1`. Once a list has begun, every word but the
    /// flags is an entry of it.
    pub fn parse(&self, text: &str) -> Result<DeviceBinding, String> {
        let (mut binding, mut entry_parser) = (DeviceBinding::default(), None::<EntryParser>);
        for mut word in text.to_ascii_lowercase().split(',') {
            if let Some((kind, value)) = word.split_once([':', '=']) {
                let count = value
                    .parse()
                    .ok()
                    .filter(|&count| count > 0 && self.device == GPUS.device);
                let kind = kind
                    .strip_suffix(&format!("_{}", self.device))
                    .unwrap_or(kind);
                (binding.choice, entry_parser) = match (kind, count) {
                    ("map", _) => (DeviceChoice::Masks(Vec::new()), Some(device as EntryParser)),
                    ("mask", _) => (DeviceChoice::Masks(Vec::new()), Some(mask as EntryParser)),
                    ("single", Some(tasks)) => (DeviceChoice::Shared(tasks), None),
                    ("per_task", Some(gpus)) => (DeviceChoice::PerTask(gpus), None),
                    _ => return Err(self.usage.into()),
                };
                if entry_parser.is_none() {
                    continue;
                }
                word = value;
            }
            match (word, &mut binding.choice, entry_parser) {
                ("v" | "verbose", ..) => binding.is_verbose = true,
                ("q" | "quiet", ..) => binding.is_verbose = false,
                ("p" | "prefer", ..) if self.device == MEMORY.device => {
                    binding.is_preference = true
                }
                (entry, DeviceChoice::Masks(masks), Some(parse)) => append(entry, parse, masks)?,
                _ => {
                    let found = self.words.iter().find(|(known, _)| *known == word);
                    binding.choice = found.ok_or(self.usage)?.1.clone();
                }
            }
        }
        match binding.choice == DeviceChoice::Masks(Vec::new()) {
            true => Err("the list is empty".into()),
            false => Ok(binding),
        }
    }

    /// Writes a binding in a form that [`Self::parse`] reads back.
    pub fn format(&self, binding: &Option<DeviceBinding>) -> Option<String> {
        let binding = binding.as_ref()?;
        let choice = match &binding.choice {
            DeviceChoice::PerTask(gpus) => Some(format!("per_task:{gpus}")),
            DeviceChoice::Shared(tasks) => Some(format!("single:{tasks}")),
            DeviceChoice::Masks(masks) => {
                let masks = Vec::from_iter(masks.iter().map(|mask| format!("{mask:#x}")));
                Some(format!("mask_{}:{}", self.device, masks.join(",")))
            }
            choice => (self.words.iter().find(|(_, known)| known == choice))
                .map(|(word, _)| (*word).into()),
        };
        let words = [
            binding.is_verbose.then_some("verbose"),
            binding.is_preference.then_some("prefer"),
            choice.as_deref(),
        ];
        let text = Vec::from_iter(words.into_iter().flatten()).join(",");
        Some(if text.is_empty() {
            "quiet".into()
        } else {
            text
        })
    }
}

/// Parses `ENTRY` or `ENTRY*COUNT`, and appends it to `masks`.
fn append(entry: &str, parse: EntryParser, masks: &mut Vec<u64>) -> Result<(), String> {
    let (devices, count) = entry.split_once('*').unwrap_or((entry, "1"));
    let Some((mask @ 1.., count @ 1..)) = parse(devices).zip(count.parse::<usize>().ok()) else {
        return Err(format!(
            "{entry:?} does not name numbers below 64, with an optional *COUNT"
        ));
    };
    if count > MAX_LIST_ENTRIES - masks.len() {
        return Err(format!("the list has more than {MAX_LIST_ENTRIES} entries"));
    }
    masks.extend(repeat_n(mask, count));
    Ok(())
}

fn device(text: &str) -> Option<u64> {
    1_u64.checked_shl(super::cpu_bind::number(text)?)
}

fn mask(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn slurms_forms_are_read() {
        for (grammar, text, canonical) in [
            (GPUS, "Closest", "closest"),
            (GPUS, "single:2,v", "verbose,single:2"),
            (GPUS, "verbose,map:0*2,3", "verbose,mask_gpu:0x1,0x1,0x8"),
            (MEMORY, "mask_mem:0x3,c,p", "prefer,mask_mem:0x3,0xc"),
            (NUMA_CPUS, "q,map_ldom:1", "mask_ldom:0x2"),
        ] {
            assert_eq!(
                grammar.format(&grammar.parse(text).ok()).unwrap(),
                canonical
            );
        }
        for text in [
            "",
            "local",
            "single:0",
            "map_mem:0",
            "map:64",
            "map:v",
            "mask:0",
            "map:0*1025",
            "prefer",
        ] {
            assert!(GPUS.parse(text).is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn what_is_read_reads_back(text in "((v|q|none|closest|map:|mask_gpu:|single:|per_task:)?[0-9*]{0,2},?){1,3}") {
            if let Ok(binding) = GPUS.parse(&text) {
                let written = GPUS.format(&Some(binding.clone())).unwrap();
                prop_assert_eq!(GPUS.parse(&written), Ok(binding));
            }
        }
    }
}
