//! [`State`], which holds all parts of the replicated state.

use banyan_api::message::{CallId, Error, Response};
use banyan_api::settings::Settings;
use banyan_base::{NodeId, cbor};
use banyan_overlay::{Generation, InstanceId};
use banyan_protocol::FencingToken;
use banyan_sched::{
    AttemptId, Charge, ClusterVersion, Effect as JobEffect, JobId, JobKind, JobSpec, JobState,
    JobTable, Stamp,
};
use banyan_store::blob_store::StateImage;
use banyan_store::{Blob, BlobWork, Hash, Store};
use bytes::Bytes;
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::account_edits::PartialEdits;
use crate::answers::AnswerCache;
use crate::idempotency::IdempotencyKeys;
use crate::invariant::ensure;
use crate::job_events::JobEventStream;
use crate::links::Federation;
use crate::output::StoredOutputs;
use crate::usage::UsageArchive;
use crate::{
    ClusterEventLog, Council, Crontab, History, MailQueue, NodeTable, Reboot, StorageStatus,
};

/// A consequence of an applied entry, which the leader uses to update its soft state and to send messages.
#[derive(Clone, Debug)]
pub enum StateEffect {
    /// Something has happened to a job.
    Job(JobEffect),
    /// A client's change has been applied, with this answer.
    Answer(CallId, Result<Response, Error>),
    /// More of the attempt's output from this node has been stored or skipped.
    OutputStored(AttemptId, NodeId),
    /// The node's tasks are given up for lost. The node must report that they are gone before it gets more
    /// work.
    NodeLost(NodeId),
    /// An attempt has been charged for resources that it no longer holds.
    Charged(Box<Charge>),
    /// The settings have changed.
    Configured,
}

/// The replicated state of an instance.
///
/// Each replica calls [`Self::apply`] for every committed entry, in order, and then [`Self::take_blob_work`]
/// for the blobs to store. Applying is deterministic and reads no blob, so all replicas reach the same state.
/// The leader also acts on the returned effects, and answers clients with [`Self::query`].
///
/// Other crates can only read the parts, so nothing but an entry changes them.
///
/// A checkpoint is this struct in encoded form. A clone shares nearly all its memory, and so is cheap.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub(crate) index: u64,
    pub(crate) stamp: Stamp,
    pub(crate) instance: Option<InstanceId>,
    pub(crate) generation: Generation,
    pub(crate) settings: Settings,
    pub(crate) nodes: NodeTable,
    pub(crate) council: Council,
    pub(crate) jobs: JobTable,
    pub(crate) history: History,
    #[serde(rename = "feed")]
    pub(crate) job_events: JobEventStream,
    #[serde(rename = "keys")]
    pub(crate) idempotency_keys: IdempotencyKeys,
    #[serde(rename = "logs")]
    pub(crate) output: StoredOutputs,
    pub(crate) store: Store,
    #[serde(rename = "kin", default)]
    pub(crate) federation: Federation,
    #[serde(rename = "journal", default)]
    pub(crate) event_log: ClusterEventLog,
    #[serde(default)]
    pub(crate) crontab: Crontab,
    #[serde(default)]
    pub(crate) reboots: OrdMap<NodeId, Reboot>,
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub(crate) storage: StorageStatus,
    #[serde(default, skip_serializing_if = "PartialEdits::is_empty")]
    pub(crate) partial_edits: PartialEdits,
    #[serde(default, skip_serializing_if = "UsageArchive::is_empty")]
    pub(crate) usage: UsageArchive,
    #[serde(default, skip_serializing_if = "MailQueue::is_empty")]
    pub(crate) mail: MailQueue,
    pub(crate) answers: AnswerCache,
    /// The effects so far of the entry that is being applied.
    #[serde(skip)]
    pub(crate) effects: Vec<StateEffect>,
    /// Blobs that entries have created, until [`Self::take_blob_work`] takes them.
    #[serde(skip)]
    pub(crate) new_blobs: Vec<Blob>,
}

impl State {
    /// The index of the last entry applied.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// When the leader proposed that entry.
    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// The instance's id, once its founding is committed.
    pub fn instance(&self) -> Option<InstanceId> {
        self.instance
    }

    /// Changes with each forced recovery.
    pub fn generation(&self) -> Generation {
        self.generation
    }

    /// The instance's settings.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The instance's own nodes.
    pub fn nodes(&self) -> &NodeTable {
        &self.nodes
    }

    /// The members of the Raft group, and the owners of the services.
    pub fn council(&self) -> &Council {
        &self.council
    }

    /// The pending, running and recently ended jobs.
    pub fn jobs(&self) -> &JobTable {
        &self.jobs
    }

    /// The ended jobs that have left the job table.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// The stream of job state changes.
    pub fn job_events(&self) -> &JobEventStream {
        &self.job_events
    }

    /// The jobs' stored output, except for what has moved into the history.
    pub fn output(&self) -> &StoredOutputs {
        &self.output
    }

    /// The key-value store.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The links to the parent and child instances.
    pub fn federation(&self) -> &Federation {
        &self.federation
    }

    /// The latest events of the instance and its nodes.
    pub fn event_log(&self) -> &ClusterEventLog {
        &self.event_log
    }

    /// The jobs that are submitted on a schedule.
    pub fn crontab(&self) -> &Crontab {
        &self.crontab
    }

    /// The mail that waits to be sent.
    pub fn mail(&self) -> &MailQueue {
        &self.mail
    }

    /// Each node's latest reboot, unless it has succeeded.
    pub fn reboots(&self) -> &OrdMap<NodeId, Reboot> {
        &self.reboots
    }

    /// The size and fullness of the voters' disks.
    pub fn storage(&self) -> StorageStatus {
        self.storage
    }
}

impl StateImage for State {
    fn store(&self) -> &Store {
        &self.store
    }

    fn blobs(&self) -> Vec<Hash> {
        let environments = self.jobs.environments().map(|id| Hash(id.0));
        let records = self.history.blobs().chain(self.job_events.blobs());
        environments
            .chain(self.federation.blobs())
            .chain(self.crontab.blobs())
            .chain(self.output.blobs())
            .chain(self.usage.blobs())
            .chain(records)
            .collect()
    }

    fn blob_lists(&self) -> Vec<Hash> {
        self.history.blob_lists().collect()
    }

    fn encode(&self) -> Bytes {
        cbor::encode(self)
    }
}

impl State {
    /// The fencing token for requests that the leader sends to keepers from this state.
    pub fn fencing_token(&self) -> FencingToken {
        FencingToken {
            generation: self.generation,
            index: self.index,
        }
    }

    /// Replaces the store. A checkpoint has only the root of the store's index, so a replica that starts from
    /// one reads the keys from its blobs, and then calls this.
    pub fn set_store(&mut self, store: Store) {
        self.store = store;
    }

    /// The cluster version, whose rules [`Self::apply`] follows.
    pub fn version(&self) -> ClusterVersion {
        self.jobs.version()
    }

    /// The answer to a recently applied change, if it is still cached.
    pub fn answer(&self, id: CallId) -> Option<Result<Response, Error>> {
        Some(self.answers.get(id)?.clone().map(Response::from))
    }

    /// Takes the work for the blob store that entries have caused since the last call.
    pub fn take_blob_work(&mut self) -> impl Iterator<Item = BlobWork> + use<> {
        let blobs = std::mem::take(&mut self.new_blobs).into_iter();
        let blobs = blobs.chain(self.output.take_new_blobs());
        blobs.map(BlobWork::Put).chain(self.store.take_work())
    }

    /// Checks that the counters and indices agree with the data that they are derived from. This must hold
    /// after every entry, so a failure is a bug. It reads no blob.
    pub fn check_invariants(&self) -> Result<(), String> {
        self.jobs.check_invariants()?;
        self.nodes.check_invariants()?;
        self.council.check_invariants()?;
        self.idempotency_keys.check_invariants()?;
        self.history.check_invariants()?;
        self.output.check_invariants()?;
        self.federation.check_invariants()?;
        self.event_log.check_invariants()?;
        self.crontab.check_invariants()?;
        self.usage.check_invariants()?;
        self.check_mail()?;
        self.answers.check_invariants()?;
        ensure(
            self.nodes.nodes_of_peers(self.council.voters()) == *self.nodes.voters(),
            "the council and the member list disagree about the voters",
        )?;
        let is_known = |&node| self.nodes.all().contains(node);
        ensure(
            self.reboots.keys().all(is_known),
            "an unknown node has a reboot",
        )
    }

    /// The spec of a job in the job table.
    pub(crate) fn spec_of(&self, id: JobId) -> Option<&JobSpec> {
        Some(self.jobs.get(id)?.1.spec)
    }

    /// The uid that owns a job in the job table.
    pub(crate) fn uid_of(&self, id: JobId) -> Option<u32> {
        Some(self.jobs.get(id)?.1.user.uid)
    }

    /// Whether the job is in the job table, and running.
    pub fn is_running(&self, id: JobId) -> bool {
        matches!(self.jobs.get(id), Some((job, _)) if job.state() == JobState::Running)
    }

    /// Whether the job is a running foreground job with a client attached.
    pub fn has_client(&self, id: JobId) -> bool {
        self.jobs.get(id).is_some_and(|(job, definition)| {
            let client = job.attempt().map(|attempt| &attempt.desired_state.client);
            definition.spec.kind == JobKind::Foreground && client.is_some_and(Option::is_some)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reboot_of_an_unknown_node_breaks_an_invariant() {
        let mut state = State::default();
        assert_eq!(state.check_invariants(), Ok(()));
        state.reboots.insert(NodeId(0), Reboot::Draining);
        assert_eq!(
            state.check_invariants(),
            Err("an unknown node has a reboot".into())
        );
    }
}
