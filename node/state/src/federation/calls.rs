//! The rules for the calls that a parent's users make in a child.

use banyan_api::message::{Await, Call, Change, Error, ErrorKind, Query, Request};
use banyan_sched::{ChildName, ClusterVersion, JobKind, JobSpec, LinkId, User};

use crate::State;
use crate::access::denied;
use crate::links::{ChildPolicy, LinkStage};

/// Refuses a request that cannot go to a child. A request that is not listed here stays in its own instance.
pub fn check_call_to_child(request: &Request) -> Result<(), Error> {
    let is_background = |spec: &JobSpec| matches!(spec.kind, JobKind::Background { .. });
    let is_allowed = match request {
        Request::Change(Change::Submit(job)) => is_background(&job.spec),
        Request::Change(change) => matches!(
            change,
            Change::SubmitAll { .. }
                | Change::Hold { .. }
                | Change::Update { .. }
                | Change::Cancel(_)
                | Change::Requeue { .. }
                | Change::Signal { .. }
                | Change::ReleaseNodes { .. }
        ),
        Request::Query(query) => matches!(
            query,
            Query::Position
                | Query::Nodes { .. }
                | Query::Tree { .. }
                | Query::Services
                | Query::Jobs { .. }
                | Query::Reports { .. }
                | Query::Script(_)
                | Query::Federation
                | Query::Settings
                | Query::Quotas
                | Query::Associations { .. }
                | Query::Usage { .. }
                | Query::Qos { .. }
                | Query::Reservations { .. }
                | Query::Queue
                | Query::Trial(_)
                | Query::Job(_)
        ),
        Request::Await(wait) => matches!(
            wait,
            Await::Jobs { .. }
                | Await::Empty { .. }
                | Await::Changes { .. }
                | Await::Logs { .. }
                | Await::DeleteOutput { uid: None, .. }
                | Await::EventLog { .. }
        ),
        _ => false,
    };
    is_allowed.then_some(()).ok_or_else(|| {
        Error::refused(
            "-M reaches only a child's listings and your background jobs there; run this command in the child itself",
        )
    })
}

/// The error for a call that the link does not carry. A change may be the repeat of one that the link did carry
/// earlier, so its error must not say that nothing has changed.
fn link_error(request: &Request, mut error: Error) -> Error {
    if matches!(request, Request::Change(_)) {
        error.kind = ErrorKind::Unavailable;
    }
    error
}

impl ChildPolicy {
    /// Confines the jobs of a request to the partitions that the parent is offered.
    fn confine(&self, call: &mut Call) -> Result<(), Error> {
        let offered = &self.partitions;
        if offered.is_empty() {
            return Ok(());
        }
        let refusal = || {
            let names = offered.join(", ");
            denied(format_args!("the child offers its parent only {names}"))
        };
        let confine = |named: &mut Vec<String>| {
            if named.is_empty() {
                named.clone_from(offered);
            }
            let is_offered = named.iter().all(|name| offered.contains(name));
            is_offered.then_some(()).ok_or_else(refusal)
        };
        let confine_job = |spec: &mut JobSpec, components: &mut [JobSpec]| {
            [spec]
                .into_iter()
                .chain(components)
                .try_for_each(|spec| confine(&mut spec.partitions))
        };
        match &mut call.request {
            _ if call.child.is_some() => Err(refusal()),
            Request::Change(Change::Submit(job)) => confine_job(&mut job.spec, &mut job.components),
            Request::Query(Query::Trial(job)) => confine_job(&mut job.spec, &mut job.components),
            Request::Change(Change::SubmitAll { jobs, .. }) => (jobs.iter_mut())
                .try_for_each(|job| confine_job(&mut job.spec, &mut job.components)),
            Request::Change(Change::Update { update, .. }) => {
                update.partitions.iter_mut().try_for_each(confine)
            }
            _ => Ok(()),
        }
    }
}

impl State {
    /// In the parent: the link over which `request` goes to the child `name`.
    pub fn link_for_call(&self, name: &str, request: &Request) -> Result<LinkId, Error> {
        let error = match self.federation.find_child(name) {
            Some(id) if self.federation.links[&id].allows_calls => return Ok(id),
            Some(_) => Error::refused(format!(
                "the child {name} takes no calls from its parent; it must join with --allow-calls, and both need cluster version 2"
            )),
            None => Error::new(
                ErrorKind::NotFound,
                format!("there is no child {name:.64}; `banyan instance list` lists them"),
            ),
        };
        Err(link_error(request, error))
    }

    /// In the child: checks a call that has come over the link `id` against the terms of that link.
    pub fn admit_parents_call(
        &self,
        id: LinkId,
        user: &User,
        call: &mut Call,
    ) -> Result<(), Error> {
        let link = self.federation.links.get(&id);
        let link = link.filter(|link| link.allows_calls && link.stage == LinkStage::Joined);
        let Some(policy) = link.and_then(|link| link.child_policy.as_ref()) else {
            let error = Error::refused("the child takes no more calls from its parent");
            return Err(link_error(&call.request, error));
        };
        if let Some(reason) = policy.user_refusal(user) {
            let error = denied(format_args!("the child takes no calls from you: {reason}"));
            return Err(link_error(&call.request, error));
        }
        check_call_to_child(&call.request)?;
        policy.confine(call)
    }

    /// In the parent: records that the child at the other end of `id` allows calls and probes.
    pub(super) fn record_allowed_calls(&mut self, id: LinkId) {
        if self.version() >= ClusterVersion::V2
            && let Some(link) = self.federation.links.get_mut(&id)
            && link.is_live()
            && !link.is_parent()
            && let Ok(name) = ChildName::try_from(link.name.clone())
        {
            link.allows_calls = true;
            self.jobs.allow_probes(name, id);
        }
    }
}
