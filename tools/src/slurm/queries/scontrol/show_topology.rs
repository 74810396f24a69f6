//! `scontrol show topology`.

use std::collections::BTreeSet;

use banyan_api::Client;
use banyan_sched::hostlist;

use super::Session;
use crate::config::switches;
use crate::console;
use crate::failure::{Failure, Outcome};

impl Session {
    /// Prints the switches, or those that have this name or this node below them.
    pub(super) async fn show_topology(&self, name: Option<&str>) -> Outcome {
        let rules = self.cluster.call(Client::settings).await?.rules;
        let (all, parents) = (&rules.switches, rules.switch_parents());
        if all.is_empty() {
            return Err(Failure::new("No topology information available"));
        }
        // Each switch's height above its lowest leaf, and all nodes below it.
        let mut subtrees = vec![(0, BTreeSet::new()); all.len()];
        for (index, switch) in (0..).zip(all) {
            let nodes = hostlist::expand(&String::from(switch.nodes.clone()))?;
            let path = std::iter::successors(Some(index), |&own: &u32| parents[own as usize]);
            for (height, above) in path.take(all.len()).enumerate() {
                let (level, below) = &mut subtrees[above as usize];
                *level = height.max(*level);
                below.extend(nodes.iter().cloned());
            }
        }
        let name = name.map(|name| name.rsplit('=').next().unwrap_or(name));
        let (children, mut text) = (switches::children(all), String::new());
        for (switch, (level, nodes)) in all.iter().zip(subtrees) {
            if name.is_none_or(|name| name == switch.name || nodes.contains(name)) {
                let mut nodes = Vec::from_iter(nodes.iter().map(String::as_str));
                nodes.sort_by(|one, other| hostlist::natural_order(one, other));
                let nodes = hostlist::fold(nodes);
                let below = children
                    .get(&*switch.name)
                    .map_or(String::new(), |list| format!(" Switches={list}"));
                text += &format!(
                    "SwitchName={} Level={level} LinkSpeed=1 Nodes={nodes}{below}\n",
                    switch.name
                );
            }
        }
        match name {
            Some(name) if text.is_empty() => Err(self.not_found("Switch or node", name)),
            _ => console::print(text),
        }
    }
}
