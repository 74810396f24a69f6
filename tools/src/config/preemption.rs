//! Reading the keys of a partition that say how its jobs give way to others, and what they share with them.

use banyan_sched::{MAX_JOBS_PER_CORE, Partition, Rules, SharingLevel, units};

use super::entry::{ConfigError, Section};

/// The keys under `[[partition]]` that [`read_partition`] reads.
pub const PARTITION_KEYS: [&str; 5] = [
    "tier",
    "preempt",
    "preempt_grace",
    "preempt_exempt",
    "sharing",
];
/// How many jobs share a core, if a sharing level does not say.
const DEFAULT_JOBS_PER_CORE: u32 = 4;

/// Reads the [`PARTITION_KEYS`] of one `[[partition]]`.
pub(super) fn read_partition(section: &Section, new: &mut Partition) -> Result<(), ConfigError> {
    for entry in &section.entries {
        let duration = || entry.scalar(units::parse_duration).map(Some);
        match entry.key {
            "tier" => new.tier = entry.number(0..=u16::MAX)?,
            "preempt" => new.preemption.mode = Some(entry.scalar(str::parse)?),
            "preempt_grace" => {
                new.preemption.grace = duration()?;
                let alone = Rules {
                    partitions: vec![new.clone()],
                    ..Rules::default()
                };
                alone.check().map_err(|fault| entry.bad_value(fault))?
            }
            "preempt_exempt" => new.preemption.exempt_time = duration()?,
            "sharing" => new.sharing = entry.scalar(parse_sharing)?,
            _ => {}
        }
    }
    Ok(())
}

/// Parses a sharing level, such as `nodes` or `always:2`.
pub fn parse_sharing(text: &str) -> Result<SharingLevel, String> {
    let (word, count) = text
        .split_once(':')
        .map_or((text, None), |(word, count)| (word, Some(count)));
    let jobs = || {
        let jobs = count.map_or(Some(DEFAULT_JOBS_PER_CORE), |count| count.parse().ok());
        jobs.filter(|jobs| (2..=MAX_JOBS_PER_CORE).contains(jobs))
            .ok_or_else(|| format!("from 2 to {MAX_JOBS_PER_CORE} jobs can share a core"))
    };
    match (word, count) {
        ("exclusive", None) => Ok(SharingLevel::Exclusive),
        ("nodes", None) => Ok(SharingLevel::Nodes),
        ("on_request", _) => jobs().map(SharingLevel::OnRequest),
        ("always", _) => jobs().map(SharingLevel::Always),
        _ => Err(format!(
            "{text:?} is not exclusive, nodes, on_request[:N] or always[:N]"
        )),
    }
}

/// Writes a sharing level as [`parse_sharing`] reads it.
pub fn format_sharing(level: SharingLevel) -> String {
    match level {
        SharingLevel::Exclusive => "exclusive".into(),
        SharingLevel::Nodes => "nodes".into(),
        SharingLevel::OnRequest(jobs) => format!("on_request:{jobs}"),
        SharingLevel::Always(jobs) => format!("always:{jobs}"),
    }
}
