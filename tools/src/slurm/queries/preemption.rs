//! Slurm's words for the modes of preemption, and for the sharing levels of partitions.

use banyan_sched::{PreemptionMode, SharingLevel};

use super::syntax::split_list;
use crate::config::preemption::parse_sharing;

/// Parses a `PreemptMode`. `None` is `cluster`, which sets none. Slurm needs `GANG` beside `SUSPEND`, so it is
/// accepted there.
pub fn parse_mode(text: &str) -> Result<Option<PreemptionMode>, String> {
    let text = text.to_ascii_lowercase();
    match Vec::from_iter(split_list(&text))[..] {
        [] | ["cluster" | "-1"] => Ok(None),
        ["gang", "suspend"] | ["suspend", "gang"] => Ok(Some(PreemptionMode::Suspend)),
        ref words if words.contains(&"gang") || words.contains(&"within") => {
            Err("Banyan has neither gang scheduling nor preemption within a QOS".into())
        }
        _ => text.parse().map(Some),
    }
}

/// A partition's `PreemptMode`.
pub fn mode_name(mode: Option<PreemptionMode>) -> String {
    mode.unwrap_or(PreemptionMode::Off)
        .name()
        .to_ascii_uppercase()
}

/// Parses a partition's `OverSubscribe`.
pub fn parse_oversubscribe(text: &str) -> Result<SharingLevel, String> {
    let text = text.to_ascii_uppercase();
    match text.split_at(text.find(':').unwrap_or(text.len())) {
        ("EXCLUSIVE", "") => Ok(SharingLevel::Exclusive),
        // Sites write `FORCE:1` to allow suspension, and no other sharing.
        ("NO", "") | ("YES" | "FORCE", ":1") => Ok(SharingLevel::Nodes),
        ("YES", count) => parse_sharing(&format!("on_request{count}")),
        ("FORCE", count) => parse_sharing(&format!("always{count}")),
        _ => Err("choose EXCLUSIVE, NO, YES[:N] or FORCE[:N]".into()),
    }
}

/// A partition's `OverSubscribe`.
pub fn oversubscribe(level: SharingLevel) -> String {
    match level {
        SharingLevel::Exclusive => "EXCLUSIVE".into(),
        SharingLevel::Nodes => "NO".into(),
        SharingLevel::OnRequest(jobs) => format!("YES:{jobs}"),
        SharingLevel::Always(jobs) => format!("FORCE:{jobs}"),
    }
}
