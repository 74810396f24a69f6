//! The tree of switches. The file lists the switches below each one, and the rules store each one's parent.

use std::collections::BTreeMap;

use banyan_sched::{Switch, hostlist};

use super::entry::{ConfigError, Section};
use crate::cli;

/// Sets the parent of each of the `switches`, which were read from these `sections`.
pub(super) fn link(switches: &mut [Switch], sections: &[Section]) -> Result<(), ConfigError> {
    let positions = BTreeMap::from_iter(
        switches
            .iter()
            .map(|switch| switch.name.clone())
            .zip(0_usize..),
    );
    for (position, section) in sections.iter().enumerate() {
        let Some(entry) = section.get("switches") else {
            continue;
        };
        let (list, parent) = (
            entry.list(cli::parse_hostlist)?,
            switches[position].name.clone(),
        );
        for name in hostlist::expand(&list).map_err(|error| entry.bad_value(error))? {
            let child = positions
                .get(&name)
                .ok_or_else(|| entry.bad_value(format!("there is no switch {name:?}")))?;
            if let Some(other) = switches[*child].parent.replace(parent.clone()) {
                return Err(entry.bad_value(format!("switch {name:?} is below {other:?} already")));
            }
        }
    }
    Ok(())
}

/// For each switch that has others directly below it, their names as a hostlist.
pub fn children(switches: &[Switch]) -> BTreeMap<&str, String> {
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    for switch in switches {
        if let Some(parent) = &switch.parent {
            lists
                .entry(parent.as_str())
                .or_default()
                .push(switch.name.as_str());
        }
    }
    lists
        .into_iter()
        .map(|(parent, names)| (parent, hostlist::fold(names)))
        .collect()
}
