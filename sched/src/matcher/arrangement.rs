//! Chooses nodes for a job that asks something of its nodes together: that they are consecutive, that a
//! number of them have a feature, or that its components have distinct ones.

use std::collections::BTreeSet;

use super::{NodeMatcher, Offer};
use crate::{JobSpec, Node, Rules, count};

impl NodeMatcher<'_> {
    /// See [`Offer::counts_toward`].
    pub fn counts_toward(&self, node: &Node) -> u16 {
        let Some((constraint, _)) = self.chosen_constraint() else {
            return 0;
        };
        let counts = constraint.counts().enumerate();
        counts
            .map(|(bit, (_, matches))| u16::from(matches(&node.profile.features)) << bit)
            .sum()
    }

    /// Takes enough nodes for each count, and then any others. The counts add up to no more nodes than the job
    /// may have, so the nodes for one count never leave too little room for the next.
    pub(super) fn choose_by_counts(
        &self,
        required: Vec<Offer>,
        mut others: Vec<Offer>,
    ) -> Option<Vec<Offer>> {
        let choose = |mut others: Vec<Offer>| {
            let mut chosen = required.clone();
            for (bit, (wanted, _)) in self.chosen_constraint()?.0.counts().enumerate() {
                let is_counted = |offer: &Offer| offer.counts_toward >> bit & 1 == 1;
                let lacking =
                    wanted.saturating_sub(chosen.iter().filter(|offer| is_counted(offer)).count());
                let enough = chosen.len() + lacking;
                chosen.extend(
                    others
                        .extract_if(.., |offer| is_counted(offer))
                        .take(lacking),
                );
                if chosen.len() < enough {
                    return None;
                }
            }
            self.choose_any(chosen, others.into_iter())
        };
        choose(others.clone()).or_else(|| {
            self.sort_largest_first(&mut others);
            choose(others)
        })
    }

    /// Takes the first consecutive nodes that include the `required` ones, and are enough for the job.
    pub(super) fn choose_consecutive(
        &self,
        required: Vec<Offer>,
        others: impl Iterator<Item = Offer>,
    ) -> Option<Vec<Offer>> {
        let (first_required, last_required) = (self.required().next(), self.required().last());
        let mut offers = Vec::from_iter(required.into_iter().chain(others));
        offers.sort_unstable_by_key(|offer| offer.position);
        let (min_nodes, max_nodes) = self.node_count_range();
        let tasks = self.request.tasks.map_or(0, u64::from);
        for run in offers.chunk_by(|one, next| one.position + 1 == next.position) {
            // The tasks and GPUs of the nodes before each node.
            let mut sums = vec![(0, 0)];
            for (index, offer) in run.iter().enumerate() {
                sums.push((
                    sums[index].0 + u64::from(offer.tasks),
                    sums[index].1 + u64::from(offer.gpus),
                ));
            }
            for start in 0..run.len() {
                let end = run.len().min(start.saturating_add(max_nodes));
                let fits = end - start >= min_nodes.max(1)
                    && sums[end].0 - sums[start].0 >= tasks
                    && sums[end].1 - sums[start].1 >= self.job_gpus()
                    && first_required.is_none_or(|first| run[start].position <= first)
                    && last_required <= Some(run[end - 1].position);
                if fits {
                    let window = &run[start..end];
                    let needed =
                        window.partition_point(|offer| Some(offer.position) <= last_required);
                    let mut chosen = window[..needed].to_vec();
                    if self.add_nodes(&mut chosen, window[needed..].iter().copied()) {
                        return Some(chosen);
                    }
                }
            }
        }
        None
    }

    /// What the job needs and what `owner` has, if the job would fit but for its arrangement.
    pub(super) fn arrangement_shortfall(
        &self,
        nodes: &[Node],
        owner: &str,
    ) -> Option<(String, String)> {
        let offers = (nodes.iter().enumerate())
            .filter_map(|(position, node)| self.idle_offer(position, node));
        let offers = Vec::from_iter(offers);
        self.choose_any(Vec::new(), offers.iter().copied())?;
        if self.request.refinements.is_contiguous {
            return Some((
                "consecutive nodes".into(),
                format!("{owner} has too few in a row"),
            ));
        }
        let mut counts = self.chosen_constraint()?.0.counts().enumerate();
        counts.find_map(|(bit, (wanted, _))| {
            let found = offers
                .iter()
                .filter(|offer| offer.counts_toward >> bit & 1 == 1)
                .count();
            let needs = format!(
                "{} for count {} of its constraint",
                count(wanted as u64, "node"),
                bit + 1
            );
            (found < wanted).then(|| (needs, format!("{owner} has {found}")))
        })
    }
}

/// The order in which to place the components of a heterogeneous job: those with the fewest suitable nodes first,
/// so that no other component takes the only nodes that they could have.
pub(crate) fn scarcest_first(components: &[&JobSpec], rules: &Rules, nodes: &[Node]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..components.len());
    order.sort_by_cached_key(|&index| {
        let mut matcher = NodeMatcher::new(&components[index].request, nodes);
        let suitable = matcher.find_choice(&components[index].partitions, rules, |matcher| {
            let suits =
                |&position: &usize| matcher.idle_offer(position, &nodes[position]).is_some();
            Some((0..nodes.len()).filter(suits).count()).filter(|&found| found > 0)
        });
        (matcher.required().len() == 0, suitable)
    });
    order
}

/// Whether the components would fit on distinct nodes among those that `is_usable` accepts, if they were idle.
pub fn fit_together(
    components: &[&JobSpec],
    rules: &Rules,
    nodes: &[Node],
    is_usable: impl Fn(&Node) -> bool,
) -> bool {
    let mut taken = BTreeSet::new();
    scarcest_first(components, rules, nodes)
        .into_iter()
        .all(|index| {
            let mut matcher = NodeMatcher::new(&components[index].request, nodes);
            matcher.nodes_of_group.clone_from(&taken);
            let offers = matcher.find_choice(&components[index].partitions, rules, |matcher| {
                let offer = |position| {
                    matcher.idle_offer(
                        position,
                        Some(&nodes[position]).filter(|node| is_usable(node))?,
                    )
                };
                matcher.place(0..nodes.len(), offer)
            });
            offers
                .map(|offers| taken.extend(offers.iter().map(|offer| nodes[offer.position].id)))
                .is_some()
        })
}
