//! The scheduler: first come, first served, by core.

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

/// Places jobs from the head of the queue until one has to wait for cores. A job that waits for
/// nodes that are down or drained holds up no other.
pub fn schedule(table: &JobTable, nodes: &mut [Node]) -> Vec<Placement> {
    let offered = |node: &Node| node.keeper.map_or(0, |_| node.free_cores);
    let (mut placements, mut shares, mut first) = (Vec::new(), 0, 0);
    let mut passed_over: Option<&Shape> = None;
    for id in table.pending() {
        first += nodes[first..]
            .iter()
            .take_while(|node| offered(node) == 0)
            .count();
        if first == nodes.len() || shares >= MAX_SHARES_PER_PASS {
            break;
        }
        let Some(shape) = table.get(id).map(|(_, batch)| &batch.spec.shape) else {
            continue;
        };
        if passed_over == Some(shape) {
            continue;
        }
        let Some(places) = Demand::new(shape, nodes)
            .ok()
            .and_then(|demand| demand.place(nodes, first, offered))
        else {
            if is_in_reach(shape, nodes) {
                break;
            }
            passed_over = Some(shape);
            continue;
        };
        shares += places.len();
        let layout = places.into_iter().filter_map(|(position, tasks)| {
            let node = &mut nodes[position];
            node.free_cores -= tasks * shape.cores_per_task;
            Some(Share {
                node: node.id,
                keeper: node.keeper?,
                tasks,
            })
        });
        placements.push(Placement {
            job: id,
            layout: layout.collect(),
        });
    }
    placements
}

/// Whether the job would fit if the nodes that take jobs were idle.
pub fn is_in_reach(shape: &Shape, nodes: &[Node]) -> bool {
    let offered = |node: &Node| node.keeper.map_or(0, |_| node.cores);
    Demand::new(shape, nodes).is_ok_and(|demand| demand.place(nodes, 0, offered).is_some())
}
