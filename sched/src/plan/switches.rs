//! Keeps a job's nodes close together in the tree of switches.

use std::collections::{BTreeMap, BTreeSet};

use crate::Node;
use crate::matcher::{NodeMatcher, Offer};

pub struct SwitchTree<'a> {
    pub nodes: &'a [Node],
    /// The index of each switch's parent.
    pub parents: &'a [Option<u32>],
}

fn room(offers: &[Offer]) -> u64 {
    offers.iter().map(|offer| u64::from(offer.tasks)).sum()
}

impl SwitchTree<'_> {
    fn leaf_of(&self, offer: &Offer) -> Option<u32> {
        self.nodes[offer.position].profile.switch
    }

    /// The nodes under no switch count as being under one.
    fn leaf_count(&self, offers: &[Offer]) -> usize {
        BTreeSet::from_iter(offers.iter().map(|offer| self.leaf_of(offer))).len()
    }

    /// The best nodes for a job that fits on `first_choice`. `all_offers` gives every node that has room, best
    /// first. Returns `None` if the nodes would be under more leaf switches than the job accepts.
    ///
    /// The job goes under the lowest switch that has enough room. Of several, it takes the one with the least
    /// room, which leaves the larger ones for wider jobs. Below that switch it fills the roomiest leaves first.
    pub fn improve(
        &self,
        matcher: &NodeMatcher,
        first_choice: Vec<Offer>,
        all_offers: impl FnOnce() -> Vec<Offer>,
    ) -> Option<Vec<Offer>> {
        if first_choice
            .iter()
            .all(|offer| self.leaf_of(offer) == self.leaf_of(&first_choice[0]))
        {
            return Some(first_choice);
        }
        let mut leaves = BTreeMap::<_, Vec<Offer>>::new();
        all_offers()
            .into_iter()
            .for_each(|offer| leaves.entry(self.leaf_of(&offer)).or_default().push(offer));
        let without_switch = leaves.remove(&None).unwrap_or_default();
        let mut leaves = Vec::from_iter(leaves);
        leaves.sort_by_cached_key(|(_, offers)| room(offers));

        // For each switch: the most levels down to a leaf with room, and the offers below it.
        let mut switches = BTreeMap::<u32, (usize, Vec<Offer>)>::new();
        for (leaf, offers) in leaves.iter().rev() {
            let ancestry =
                std::iter::successors(*leaf, |&switch| *self.parents.get(switch as usize)?);
            for (level, switch) in ancestry.enumerate() {
                let (height, below) = switches.entry(switch).or_default();
                *height = level.max(*height);
                below.extend(offers);
            }
        }
        let mut switches = Vec::from_iter(switches.into_values());
        switches.sort_by_cached_key(|(height, offers)| (*height, room(offers)));

        let is_accepted = |placed: &Vec<Offer>| {
            matcher
                .max_switches
                .is_none_or(|most| self.leaf_count(placed) <= most as usize)
        };
        let place = |offers: &[Offer]| {
            let by_position =
                BTreeMap::from_iter(offers.iter().map(|offer| (offer.position, *offer)));
            let order = offers.iter().map(|offer| offer.position);
            matcher
                .place(order, |position| by_position.get(&position).copied())
                .filter(is_accepted)
        };
        // A job with a range of nodes does not accept fewer nodes just to stay under one switch, unless it has
        // asked for that.
        let is_enough = |placed: &Vec<Offer>| {
            matcher.request.max_nodes.is_none() || placed.len() >= first_choice.len()
        };
        let roomiest_first = || {
            leaves
                .iter()
                .rev()
                .map(|(_, offers)| offers)
                .chain([&without_switch])
        };
        let under_first = |count: usize| {
            place(&Vec::from_iter(
                roomiest_first().take(count).flatten().copied(),
            ))
        };
        (switches
            .iter()
            .find_map(|(_, offers)| place(offers).filter(is_enough)))
        .or_else(|| {
            under_first(
                matcher
                    .max_switches
                    .map_or(usize::MAX, |most| most as usize),
            )
        })
        .or_else(|| Some(first_choice.clone()).filter(is_accepted))
    }
}
