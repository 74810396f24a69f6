//! Checks that the log gives no resource to two jobs.

use std::collections::BTreeMap;

use banyan_base::NodeId;
use banyan_sched::{MAX_JOBS_PER_CORE, NodeCatalog, Resources, SHARD};
use banyan_state::State;

use super::Invariant;
use crate::SimResult;

/// What the jobs that are not kept from running may use on one node.
#[derive(Debug, Default)]
struct InUse {
    /// Without the cores that jobs share.
    whole: Resources,
    /// The shared cores, each counted for the fraction that its job has.
    shared_cores: f64,
}

/// Fails if jobs may use more than a node's capacity, or more licences than exist. It sums the allocations
/// itself, and does not trust the job table's ledger.
pub(super) fn check_resources(state: &State) -> SimResult {
    let (table, mut licenses) = (state.jobs(), Resources::default());
    let mut nodes = BTreeMap::<NodeId, InUse>::new();
    let mut add = |node, held: &Resources, jobs_per_core: Option<u32>, uses_cores: bool| {
        let (in_use, cores) = (
            nodes.entry(node).or_default(),
            held.cores * u32::from(uses_cores),
        );
        in_use.shared_cores += jobs_per_core.map_or(0.0, |jobs| f64::from(cores) / f64::from(jobs));
        let cores = if jobs_per_core.is_some() { 0 } else { cores };
        in_use.whole += &Resources {
            cores,
            ..held.clone()
        };
    };
    for (job, definition) in table.active().filter_map(|id| table.get(id)) {
        let jobs_per_core = definition.spec.request.refinements.jobs_per_core;
        job.allocation
            .iter()
            .for_each(|allocation| licenses += &allocation.licenses);
        for launch in job
            .launch()
            .into_iter()
            .filter(|launch| !launch.awaits_room)
        {
            // A node that has stood in may still wait for a suspension.
            let uses_cores = table.awaited_jobs(launch.id.job).next().is_none();
            (launch.candidates.iter())
                .for_each(|(&node, own)| add(node, &own.resources, jobs_per_core, uses_cores));
        }
        // Prefilled jobs may exceed the capacity, as their keepers limit how many run. For those jobs, the
        // simulated keeper driver checks the cores and memory whenever it starts tasks.
        for attempt in job
            .attempt()
            .into_iter()
            .filter(|own| !own.is_prefilled && !own.is_delegated())
        {
            let uses_cores = attempt
                .suspension
                .as_ref()
                .is_none_or(|suspension| !suspension.is_confirmed);
            (attempt.remaining.iter())
                .for_each(|(&node, (_, held))| add(node, held, jobs_per_core, uses_cores));
        }
    }
    for (_, node, epilog) in table.epilog_allocations() {
        let is_shared = epilog.resources.fractions.core_parts > 0;
        add(
            node,
            &epilog.resources,
            is_shared.then_some(MAX_JOBS_PER_CORE),
            true,
        );
    }
    let all_licenses = Resources::from_counts(
        state
            .settings()
            .rules
            .licenses
            .iter()
            .map(|(name, &count)| (name, count)),
    );
    Invariant::NoCoreTwice.require(all_licenses.covers(&licenses), || {
        format!("the log gives out the licences {licenses:?}, but there are {all_licenses:?}")
    })?;
    nodes.into_iter().try_for_each(|(node, InUse { mut whole, shared_cores })| {
        let capacity = state.nodes().profile(node).map(|profile| profile.capacity.clone()).unwrap_or_default();
        let shards_per_gpu = capacity.count_of(SHARD) / u64::from(capacity.gpus.max(1));
        whole.gpus = whole.counted_gpus();
        let fits = capacity.covers(&whole)
            && shared_cores <= f64::from(capacity.cores) + 1e-6
            && (shared_cores == 0.0 || whole.cores == 0)
            && whole.fractions.shards.values().all(|&shards| shards <= shards_per_gpu);
        Invariant::NoCoreTwice.require(fits, || {
            format!("the log gives out {whole:?} and {shared_cores} shared cores of {node:?}, which has {capacity:?}")
        })
    })
}
