//! The parts of a request that the agent must process before the leader sees the request: jobs for the site's
//! submit hook, and keys for the user's namespace.

use banyan_api::cron::CronChange;
use banyan_api::message::{Await, Change, Query, Read, Request};
use banyan_sched::Submission;
use banyan_store::{Hash, PinTarget, Scope, Txn, Update};

/// The jobs or keys in one request.
pub enum Contents<'a> {
    Job(&'a mut Submission),
    /// Jobs that do not carry their own environment.
    BareJobs(&'a mut [Submission<()>]),
    Key(&'a mut String),
    Prefix(&'a mut String),
    Txn(&'a mut Txn),
    Listing {
        root: &'a mut Hash,
        revision: u64,
        prefix: &'a mut String,
        after: &'a mut String,
    },
    Nothing,
}

/// Finds the jobs or keys in `request`. The match has no wildcard, so that a new kind of request cannot
/// bypass the submit hook or escape the namespace by oversight.
pub fn contents_of(request: &mut Request) -> Contents<'_> {
    match request {
        Request::Change(change) => match change {
            Change::Submit(job) | Change::Cron(CronChange::Add(_, job)) => Contents::Job(job),
            Change::SubmitAll { jobs, .. } => Contents::BareJobs(jobs),
            Change::Store(update) => match update {
                Update::Commit(txn) => Contents::Txn(txn),
                Update::RemoveBatch(prefix) => Contents::Prefix(prefix),
                Update::Open(_, PinTarget::Value(key)) => Contents::Key(key),
                // `Stage` adds keys to a draft. Only the administrator may do that, and the administrator has
                // no namespace.
                Update::Stage { .. }
                | Update::Open(_, PinTarget::Upload | PinTarget::Version | PinTarget::Draft)
                | Update::Chunk { .. }
                | Update::CommitDraft(_)
                | Update::Close(_) => Contents::Nothing,
            },
            // The hook gets the jobs of an update from the leader: see `update_filter`.
            Change::Update { .. } => Contents::Nothing,
            Change::Hold { .. }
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
            | Change::Federation(_) => Contents::Nothing,
        },
        Request::Query(query) => match query {
            Query::Trial(job) => Contents::BareJobs(std::slice::from_mut(job)),
            Query::Get(key) => Contents::Key(key),
            Query::Position
            | Query::Nodes { .. }
            | Query::Tree { .. }
            | Query::Services
            | Query::Jobs { .. }
            | Query::Reports { .. }
            | Query::Script(_)
            | Query::Allocation { .. }
            | Query::Federation
            | Query::Settings
            | Query::Crontab { .. }
            | Query::Quotas
            | Query::Associations { .. }
            | Query::Qos { .. }
            | Query::Usage { .. }
            | Query::Queue
            | Query::Reservations { .. }
            | Query::Job(_)
            | Query::Version(_) => Contents::Nothing,
        },
        Request::Await(wait) => match wait {
            Await::Events { scope, .. } => match scope {
                Scope::Key(key) => Contents::Key(key),
                Scope::Prefix(prefix) => Contents::Prefix(prefix),
            },
            Await::Nodes { .. }
            | Await::Idle { .. }
            | Await::Jobs { .. }
            | Await::Empty { .. }
            | Await::Changes { .. }
            | Await::Attach { .. }
            | Await::Observe(_)
            | Await::Logs { .. }
            | Await::DeleteOutput { .. }
            | Await::EventLog { .. }
            | Await::DiagnoseAll
            | Await::Rebooted { .. }
            | Await::Maintenance(_)
            | Await::MoveService { .. }
            | Await::Link(_)
            | Await::Shutdown(_) => Contents::Nothing,
        },
        Request::Read(Read::Cached(key)) => Contents::Key(key),
        Request::Read(Read::List {
            root,
            revision,
            prefix,
            after,
        }) => Contents::Listing {
            root,
            revision: *revision,
            prefix,
            after,
        },
        Request::Read(Read::Blob(_) | Read::Traffic)
        | Request::Ping(_)
        | Request::Diagnose
        | Request::Recover { .. }
        | Request::Abandon => Contents::Nothing,
    }
}
