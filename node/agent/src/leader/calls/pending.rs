//! The calls that the leader has taken and not yet carried out, and the authorization that each must pass.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use banyan_api::cron::CronChange;
use banyan_api::message::{Call, CallId, Change, Error, Request};
use banyan_base::NodeId;
use banyan_protocol::Caller;
use banyan_sched::{ClusterVersion, JobSpec};
use banyan_state::access::{authorize, required_permission};
use banyan_state::{BlobReadError, BlobResult, Command};
use banyan_store::MAX_TXN_BYTES;

use crate::leader::context::Context;

/// How many large changes may be proposed and not yet applied. The limit lets small changes into the log
/// between the large ones.
const MAX_BULK_IN_FLIGHT: usize = 3;
/// With this many large changes waiting, further ones are dropped. Their agents repeat them.
const MAX_BULK_WAITING: usize = 64;

/// For this long, a new leader expects the cluster version to rise to what the settings need.
const FOUNDING_PATIENCE: Duration = Duration::from_secs(30);

/// A call, with the node and the user that it comes from.
pub struct IncomingCall {
    pub origin: NodeId,
    pub call: Call,
    pub caller: Caller,
}

#[derive(Default)]
pub struct Calls {
    /// Changes on their way through the log, with the nodes that wait for them.
    pub pending_changes: BTreeMap<CallId, NodeId>,
    /// The large changes that have not been proposed yet.
    bulk_waiting: VecDeque<(CallId, Command)>,
    /// The log indices of the large changes that are proposed and not yet applied.
    bulk_in_flight: VecDeque<u64>,
    /// Calls that wait for Raft's read index, by the id of the read.
    pub pending_reads: BTreeMap<u64, IncomingCall>,
    pub last_read_id: u64,
    /// Calls that cannot be authorized or previewed until a blob has been fetched. Each tick drops them, and
    /// their agents repeat those that are still wanted.
    pub stalled: Vec<IncomingCall>,
}

impl Calls {
    /// Queues a large change, and returns whether there was room for it.
    pub fn queue_bulk_change(&mut self, call: CallId, command: Command) -> bool {
        let has_room = self.bulk_waiting.len() < MAX_BULK_WAITING;
        self.bulk_waiting
            .extend(has_room.then_some((call, command)));
        has_room
    }

    /// An upper bound on the bytes of keys and values in the large changes that wait.
    pub fn waiting_bulk_bytes(&self) -> u64 {
        (self.bulk_waiting.len() * MAX_TXN_BYTES) as u64
    }

    /// Proposes as many large changes as may be in flight. One that the log refuses is dropped.
    pub fn propose_bulk_changes(&mut self, cx: &mut Context) {
        let applied = cx.replica.applied();
        self.bulk_in_flight.retain(|&index| index > applied);
        while self.bulk_in_flight.len() < MAX_BULK_IN_FLIGHT
            && !cx.replica.is_checkpoint_lagging()
            && let Some((call, command)) = self.bulk_waiting.pop_front()
        {
            match cx.propose(command) {
                true => self.bulk_in_flight.push_back(cx.replica.last_index()),
                false => _ = self.pending_changes.remove(&call),
            }
        }
    }
}

/// Whether a submitted job keeps its command line outside its spec, in the environment's blob. A client must
/// not do that, as the site's submit hook would not have seen the command line.
fn has_stored_command(change: &Change) -> bool {
    let is_stored = |spec: &JobSpec| spec.process.stored.is_some();
    match change {
        Change::Submit(job) | Change::Cron(CronChange::Add(_, job)) => {
            is_stored(&job.spec) || !job.inherited.commands.is_empty()
        }
        Change::SubmitAll { inherited, jobs } => {
            jobs.iter().any(|job| is_stored(&job.spec)) || !inherited.commands.is_empty()
        }
        Change::Store(_)
        | Change::Hold { .. }
        | Change::Update { .. }
        | Change::Queue { .. }
        | Change::Cancel(_)
        | Change::Requeue { .. }
        | Change::Suspend { .. }
        | Change::Reservation(_)
        | Change::Signal { .. }
        | Change::ReleaseNodes { .. }
        | Change::RecordSteps { .. }
        | Change::Drain { .. }
        | Change::Undrain { .. }
        | Change::NodeDown { .. }
        | Change::NodeRemove { .. }
        | Change::Reboot { .. }
        | Change::Configure(_)
        | Change::EditAccounts(_)
        | Change::Cron(CronChange::Remove(_))
        | Change::Federation(_) => false,
    }
}

/// Keeps a change of jobs out of the log while the founders' settings have rules on jobs that the cluster
/// version lacks, as a replica of an older release would apply the change differently. A new instance raises
/// its version within moments, so the change waits at first.
fn check_settings_are_in_force(cx: &Context, request: &Request) -> BlobResult<()> {
    use Change::{Cron, Hold, Submit, SubmitAll, Update};
    let (settings, version) = (cx.state.settings(), cx.state.version());
    let is_about_jobs = matches!(
        request,
        Request::Change(Submit(_) | SubmitAll { .. } | Cron(_) | Hold { .. } | Update { .. })
    );
    if version >= ClusterVersion::V2
        || !is_about_jobs
        || (settings.rules.version() <= version && settings.operator_groups.is_empty())
    {
        Ok(())
    } else if cx.now < cx.leading_since + FOUNDING_PATIENCE {
        Err(BlobReadError::Pending)
    } else {
        Err(Error::refused("the settings of accounts, priorities or groups need cluster version 2; upgrade every voter").into())
    }
}

/// Checks that the caller may make the call. The repeat of a change that has already been applied is always
/// allowed, so that it gets its original answer.
pub fn authorize_call(cx: &mut Context, incoming: &IncomingCall) -> BlobResult<()> {
    let IncomingCall { call, caller, .. } = incoming;
    if matches!(call.request, Request::Change(_)) && cx.state.answer(call.id).is_some() {
        return Ok(());
    }
    call.request.check_version(cx.state.version())?;
    check_settings_are_in_force(cx, &call.request)?;
    if matches!(&call.request, Request::Change(change) if has_stored_command(change)) {
        return Err(Error::refused("only the instance stores a job's command").into());
    }
    let permission = required_permission(&call.request);
    authorize(caller, permission, cx.state, &mut |hash| cx.blob(hash))
}
