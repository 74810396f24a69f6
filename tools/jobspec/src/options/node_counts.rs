//! The value of `-N`.

use banyan_sched::{MAX_LIST_ENTRIES, MAX_TASKS, ResourceRequest};
use serde_json::{Value, json};

/// The numbers of nodes that a job accepts.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeCounts {
    pub min: u32,
    /// The maximum, if it is larger than the minimum.
    pub max: Option<u32>,
    /// The accepted counts, ascending. Empty if those are all from `min` to `max`.
    listed: Vec<u32>,
}

impl NodeCounts {
    pub fn exactly(count: u32) -> Self {
        Self {
            min: count,
            max: None,
            listed: Vec::new(),
        }
    }

    /// Parses `MIN[-MAX]`, or a list of `MIN[-MAX[:STEP]]`. A number may end in `k` for 1024, or `m`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let usage =
            || format!("give a number from 1 to {MAX_TASKS}, or a rising range such as 2-8");
        if !text.contains([',', ':']) {
            let (min, max) = range(text).ok_or_else(usage)?;
            let max = (max > min).then_some(max);
            return Ok(Self {
                max,
                ..Self::exactly(min)
            });
        }
        let mut listed = Vec::new();
        for entry in text.split(',') {
            let (bounds, step) = entry.split_once(':').unwrap_or((entry, "1"));
            let ((min, max), step) = range(bounds).zip(number(step)).ok_or_else(usage)?;
            listed.extend(
                (min..=max)
                    .step_by(step as usize)
                    .take(MAX_LIST_ENTRIES + 1),
            );
            if listed.len() > MAX_LIST_ENTRIES {
                return Err(format!("list at most {MAX_LIST_ENTRIES} counts"));
            }
        }
        listed.sort_unstable();
        listed.dedup();
        match listed[..] {
            [min, .., max] => Ok(Self {
                min,
                max: Some(max),
                listed,
            }),
            _ => listed.first().copied().map(Self::exactly).ok_or_else(usage),
        }
    }

    pub fn accepts(&self, count: u32) -> bool {
        (self.min..=self.max.unwrap_or(self.min)).contains(&count)
            && (self.listed.is_empty() || self.listed.contains(&count))
    }

    /// The minimum and maximum, for an update, which cannot carry a list.
    pub fn plain_range(&self) -> Result<(u32, Option<u32>), String> {
        match self.listed.is_empty() {
            true => Ok((self.min, self.max)),
            false => Err("an update takes a number or a range of nodes, and no list".into()),
        }
    }

    /// Writes the counts into `request`. `None` removes them.
    pub fn apply(counts: Option<&Self>, request: &mut ResourceRequest) {
        request.nodes = counts.map(|counts| counts.min);
        request.max_nodes = counts.and_then(|counts| counts.max);
        let with_range = counts.filter(|counts| counts.max.is_some());
        request.refinements.node_counts =
            with_range.map_or(Vec::new(), |counts| counts.listed.clone());
    }

    /// The counts of `request`, in a form that [`Self::parse`] reads.
    pub fn to_json(request: &ResourceRequest) -> Value {
        match (
            request.nodes.zip(request.max_nodes),
            &request.refinements.node_counts[..],
        ) {
            (None, _) => json!(request.nodes),
            (Some((min, max)), []) => json!(format!("{min}-{max}")),
            (Some(_), listed) => json!(Vec::from_iter(listed.iter().map(u32::to_string)).join(",")),
        }
    }
}

fn range(text: &str) -> Option<(u32, u32)> {
    let (min, max) = text.split_once('-').unwrap_or((text, text));
    number(min).zip(number(max)).filter(|(min, max)| min <= max)
}

fn number(text: &str) -> Option<u32> {
    let text = text.trim();
    let scaled = |suffixes: [char; 2], unit| Some((text.strip_suffix(suffixes)?, unit));
    let scaled = scaled(['k', 'K'], 1 << 10).or_else(|| scaled(['m', 'M'], 1 << 20));
    let (digits, unit) = scaled.unwrap_or((text, 1));
    let number = digits.parse::<u32>().ok()?.checked_mul(unit)?;
    (1..=MAX_TASKS).contains(&number).then_some(number)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn what_is_read_reads_back(text in "([0-9]{1,2}[km]?(-[0-9]{1,3}(:[0-9])?)?,?){1,3}") {
            if let Ok(counts) = NodeCounts::parse(&text) {
                let mut request = ResourceRequest::default();
                NodeCounts::apply(Some(&counts), &mut request);
                prop_assert_eq!(request.check(), Ok(()));
                let written = NodeCounts::to_json(&request).to_string();
                prop_assert_eq!(NodeCounts::parse(written.trim_matches('"')), Ok(counts));
            }
        }
    }
}
