//! Tells a job's keepers of a client that wants a copy of the job's output. The output itself goes straight
//! from the keepers to the client's agent.

use banyan_api::message::{CallId, Progress};
use banyan_base::{NodeId, NodeSet};
use banyan_protocol::RoutedToKeeper;
use banyan_sched::JobId;

use crate::leader::context::Context;

/// Renews the observer whose call came from `origin`. Returns a notice if it will miss some of the output.
pub fn renew(
    cx: &mut Context,
    job: JobId,
    call: CallId,
    origin: NodeId,
    old_keepers: &NodeSet,
) -> Option<Progress> {
    let attempt = cx.attempt_of(job)?;
    if attempt.is_delegated() {
        return Some(Progress::Notice(format!(
            "job {job} is lent to a child, which sends no copy of its output; use `banyan logs -f`"
        )));
    }
    let nodes = NodeSet::from_iter(attempt.remaining.keys().copied());
    let (current, old) = (&nodes - old_keepers, &nodes & old_keepers);
    if !current.is_empty() {
        cx.send_to_keepers(current, RoutedToKeeper::Observe(attempt.id, call, origin));
    }
    (!old.is_empty()).then(|| {
        let old = cx.state.nodes().hostlist(&old);
        Progress::Notice(format!(
            "the output of {old} is left out, as it runs an older release"
        ))
    })
}
