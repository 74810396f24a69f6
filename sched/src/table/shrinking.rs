//! Removes nodes from running jobs, which run on without them.

use banyan_base::NodeId;

use super::JobTable;
use crate::{Event, JobId, NodeCatalog, Stamp};

impl JobTable {
    /// Ends the tasks on some nodes of a running job, which runs on without them.
    pub fn release_nodes(
        &mut self,
        stamp: Stamp,
        id: JobId,
        nodes: &[NodeId],
        catalog: &impl NodeCatalog,
    ) {
        let nodelist = catalog.nodelist(nodes.iter().copied());
        self.record_event(stamp, id, Event::ReleaseNodes(nodelist));
        // Only an extension may give up all its nodes.
        match self
            .attempt_mut(id)
            .is_some_and(|attempt| attempt.nodes().count() == nodes.len())
        {
            true => self.end_subinstance(id),
            false => self.remove_nodes(id, nodes),
        }
    }

    /// If the job has shrunk, records its remaining nodes and tells its keepers.
    pub(super) fn announce_resize(&mut self, stamp: Stamp, id: JobId, catalog: &impl NodeCatalog) {
        if self.shrunk.remove(&id)
            && let Some(attempt) = self.attempt_mut(id)
        {
            let nodes = attempt.nodes().count() as u32;
            let nodelist = catalog.nodelist(attempt.nodes());
            self.update_desired_state(id, |desired_state| {
                desired_state.resized = Some(nodelist.clone())
            });
            self.record_event(stamp, id, Event::Resize { nodes, nodelist });
        }
    }

    /// Marks nodes as removed. The keepers hear of it when [`Self::announce_resize`] raises the revision.
    pub(super) fn remove_nodes(&mut self, id: JobId, nodes: &[NodeId]) {
        if let Some(attempt) = self.attempt_mut(id) {
            attempt.desired_state.removed.extend(nodes);
            self.shrunk.insert(id);
        }
    }
}
