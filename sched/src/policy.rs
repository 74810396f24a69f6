//! The scheduler: first come, first served, by core.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::fit::{Demand, Node};
use crate::{JobId, JobTable, Layout, Shape, Share};

/// One pass places no further job once its jobs have this many shares, which bounds its entry.
const MAX_SHARES_PER_PASS: usize = 4096;

/// A proposal to start a job. Applying it checks that the job is pending and the cores are free.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// The job.
    pub job: JobId,
    /// Where.
    pub layout: Layout,
}

/// Places jobs from the head of the queue until one has to wait for cores. A job that is `held`,
/// or waits for nodes that are down or drained, holds up no other.
pub fn schedule(table: &JobTable, nodes: &mut [Node], held: &BTreeSet<JobId>) -> Vec<Placement> {
    let offered = |node: &Node| node.keeper.map_or(0, |_| node.free_cores);
    let (mut placements, mut shares, mut first) = (Vec::new(), 0, 0);
    let mut passed_over: Option<&Shape> = None;
    for (batch, jobs) in table.pending_batches() {
        let shape = &batch.spec.shape;
        if passed_over == Some(shape) {
            continue;
        }
        let demand = Demand::new(shape, nodes).ok();
        for job in jobs.filter(|job| !held.contains(job)) {
            first += nodes[first..]
                .iter()
                .take_while(|node| offered(node) == 0)
                .count();
            if first == nodes.len() || shares >= MAX_SHARES_PER_PASS {
                return placements;
            }
            let Some(places) = demand
                .as_ref()
                .and_then(|demand| demand.place(nodes, first, offered))
            else {
                if is_in_reach(shape, nodes) {
                    return placements;
                }
                passed_over = Some(shape);
                break;
            };
            shares += places.len();
            placements.push(Placement {
                job,
                layout: take(nodes, places, shape.cores_per_task),
            });
        }
    }
    placements
}

fn take(nodes: &mut [Node], places: Vec<(usize, u32)>, cores_per_task: u32) -> Layout {
    let shares = places.into_iter().filter_map(|(position, tasks)| {
        let node = &mut nodes[position];
        node.free_cores -= tasks * cores_per_task;
        Some(Share {
            node: node.id,
            keeper: node.keeper?,
            tasks,
        })
    });
    shares.collect()
}

/// Whether the job would fit if the nodes that take jobs were idle.
pub fn is_in_reach(shape: &Shape, nodes: &[Node]) -> bool {
    let offered = |node: &Node| node.keeper.map_or(0, |_| node.cores);
    Demand::new(shape, nodes).is_ok_and(|demand| demand.place(nodes, 0, offered).is_some())
}
