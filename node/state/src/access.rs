//! Access control. [`required_permission`] is the one table that says what each request requires, and
//! [`authorize`] checks a caller against it.
//!
//! An agent gets a client's uid and groups from the kernel, and the leader trusts what the agent reports.

use std::cmp::Reverse;
use std::fmt;

use banyan_api::cron::CronChange;
use banyan_api::message::{Await, Change, Error, ErrorKind, Query, Read, Request, Response};
use banyan_protocol::{Caller, Privilege};
use banyan_sched::{
    Inherited, JobId, JobKind, JobSelector, JobSpec, JobUpdate, Memory, Process, Role, Sharing,
    Submission, User,
};
use banyan_store::{PinTarget, Update};

use crate::{BlobResult, Fetch, State};

/// What a request requires of its caller. The strings name the action, and complete an error message such
/// as "only an operator may ...".
#[derive(Clone, Copy, Debug)]
pub enum Permission<'a> {
    /// Any caller may make the request.
    Anyone,
    /// Any caller may make the request, as the agent confines it to the caller's own keys and their blobs.
    OwnKeys,
    /// The caller must own these jobs, or be an operator.
    ControlJobs(&'a [JobSelector]),
    /// Like `ControlJobs`, but only an operator may give a running job more time.
    UpdateJobs(&'a [JobSelector], &'a JobUpdate),
    /// The caller must own these crontab entries, or be an operator.
    CronEntries(&'a [u64]),
    /// The caller must own the job, or be the administrator.
    ReadOutput(JobSelector),
    /// The caller must own the job. Not even the administrator is exempt, because whoever connects to a job
    /// has to trust its owner.
    JobOwner(JobId),
    /// The caller must be an operator or the administrator.
    Operator(&'static str),
    /// The caller must be the administrator.
    Administrator(&'static str),
}

impl Permission<'_> {
    /// Orders permissions by how few callers have them.
    fn strictness(&self) -> u8 {
        match self {
            Self::Anyone | Self::OwnKeys => 0,
            Self::ControlJobs(_)
            | Self::UpdateJobs(..)
            | Self::CronEntries(_)
            | Self::ReadOutput(_)
            | Self::JobOwner(_) => 1,
            Self::Operator(_) => 2,
            Self::Administrator(_) => 3,
        }
    }
}

/// The permission that `request` requires. The match is exhaustive, so a new kind of request does not compile
/// until it has been given a permission.
pub fn required_permission(request: &Request) -> Permission<'_> {
    use Permission::*;
    match request {
        Request::Change(change) => change_permission(change),
        Request::Query(query) => match query {
            Query::Trial(job) => strictest(job.specs(), None),
            Query::Get(_) | Query::Version(_) => OwnKeys,
            // The leader redacts the responses to these queries.
            Query::Job(_) | Query::Reports { .. } | Query::Crontab { .. } | Query::Quotas => Anyone,
            &Query::Script(job) => ReadOutput(job),
            Query::Position
            | Query::Nodes { .. }
            | Query::Tree { .. }
            | Query::Services
            | Query::Jobs { .. }
            | Query::Allocation { .. }
            | Query::Federation
            | Query::Settings
            | Query::Associations { .. }
            | Query::Qos { .. }
            | Query::Usage { .. }
            | Query::Reservations { .. }
            | Query::Queue => Anyone,
        },
        Request::Await(wait) => match wait {
            &Await::Attach { job, .. } => JobOwner(job),
            &Await::Logs { job, .. } | &Await::Observe(job) => ReadOutput(job),
            Await::DeleteOutput { uid: Some(_), .. } => Administrator("delete a user's output"),
            // The leader checks each job's owner as it reads the history.
            Await::DeleteOutput { uid: None, .. } => Anyone,
            Await::Events { .. } => OwnKeys,
            Await::DiagnoseAll => Operator("examine all nodes"),
            Await::Maintenance(_) => Administrator("collect or check the store"),
            Await::MoveService { .. } => Administrator("move services"),
            Await::Shutdown(_) => Administrator("shut the instance down"),
            Await::Nodes { .. }
            | Await::Idle { .. }
            | Await::Jobs { .. }
            | Await::Empty { .. }
            | Await::Changes { .. }
            | Await::EventLog { .. }
            | Await::Rebooted { .. }
            | Await::Link(_) => Anyone,
        },
        Request::Read(Read::Cached(_) | Read::List { .. } | Read::Blob(_)) => OwnKeys,
        Request::Read(Read::Traffic) => Anyone,
        Request::Ping(_) | Request::Diagnose => Anyone,
        Request::Recover { .. } | Request::Abandon => Administrator("recover the council"),
    }
}

/// The permission that `change` requires. The leader checks it before it proposes the change. From cluster
/// version 2 on, every replica checks it again when it applies the change.
pub(crate) fn change_permission(change: &Change) -> Permission<'_> {
    use Permission::*;
    match change {
        Change::Submit(job) | Change::Cron(CronChange::Add(_, job)) => {
            strictest(job.specs(), Some(&job.inherited))
        }
        Change::SubmitAll { jobs, .. } => strictest(jobs.iter().flat_map(Submission::specs), None),
        Change::Cancel(jobs)
        | Change::Requeue { jobs, .. }
        | Change::Hold { jobs, .. }
        | Change::Signal { jobs, .. } => ControlJobs(jobs),
        Change::ReleaseNodes { job, .. } => ControlJobs(std::slice::from_ref(job)),
        &Change::RecordSteps { job, .. } => JobOwner(job),
        Change::Update { update, .. } if update.nice.is_some_and(i32::is_negative) => {
            Operator(RAISE_PRIORITY)
        }
        Change::Update { update, .. } if update.memory.is_some_and(Memory::is_zero) => {
            Operator(LIFT_MEMORY_LIMIT)
        }
        Change::Update { jobs, update, .. } => UpdateJobs(jobs, update),
        Change::Cron(CronChange::Remove(ids)) => CronEntries(ids),
        Change::EditAccounts(change) if change.part.is_some() => {
            Operator("make this many changes at once")
        }
        // Who may make an edit depends on the edits before it, so the accounts check each as they apply it.
        Change::EditAccounts(_) => Anyone,
        Change::Suspend { .. } => Operator("suspend or resume jobs"),
        Change::Reservation(_) => Operator("make, change or delete reservations"),
        Change::Queue { .. } => Operator("stop, start or drain the queue"),
        Change::Drain { .. } | Change::Undrain { .. } => Operator("drain or undrain nodes"),
        Change::NodeDown { .. } => Operator("mark nodes down"),
        Change::NodeRemove { .. } => Administrator("remove nodes"),
        Change::Reboot { .. } => Administrator("reboot nodes"),
        Change::Configure(_) => Administrator("change the settings"),
        Change::Federation(_) => Administrator("join or part instances"),
        Change::Store(update) => match update {
            Update::Open(_, PinTarget::Draft) | Update::Stage { .. } | Update::CommitDraft(_) => {
                Administrator("restore the store")
            }
            Update::Commit(_) | Update::RemoveBatch(_) | Update::Open(_, PinTarget::Value(_)) => {
                OwnKeys
            }
            // Pin ids are random, so only the client that opened a pin can name it.
            Update::Open(_, PinTarget::Upload | PinTarget::Version)
            | Update::Chunk { .. }
            | Update::Close(_) => Anyone,
        },
    }
}

const RAISE_PRIORITY: &str = "give a job a negative --nice";
const LIFT_MEMORY_LIMIT: &str = "run a job that holds no memory and has no limit on it";

/// The permission for submitting all of these jobs. A denial describes the first job that needs it.
fn strictest<'a>(
    specs: impl Iterator<Item = &'a JobSpec>,
    inherited: Option<&Inherited>,
) -> Permission<'static> {
    let permissions = specs.map(|spec| submit_permission(spec, inherited));
    permissions
        .min_by_key(|permission| Reverse(permission.strictness()))
        .unwrap_or(Permission::Anyone)
}

fn submit_permission(spec: &JobSpec, inherited: Option<&Inherited>) -> Permission<'static> {
    // Users may run a relay into their own job only if it is *bare*: it sets nothing but its role and
    // command. With its own variables, script or files, it could do more than relay.
    let is_bare = || {
        let Process { role, command, .. } = spec.process.clone();
        spec.process
            == Process {
                role,
                command,
                directory: "/".into(),
                ..Process::default()
            }
            && inherited == Some(&Inherited::default())
    };
    match (spec.kind, spec.process.role) {
        (JobKind::Exec, Role::Relay(job)) if is_bare() => Permission::JobOwner(job),
        (JobKind::Exec, _) => Permission::Administrator("run commands outside the queue"),
        _ if spec.request.sharing == Sharing::Overlap => {
            Permission::Operator("run a job on cores that others have")
        }
        _ if spec.request.memory.is_zero() => Permission::Operator(LIFT_MEMORY_LIMIT),
        _ if spec.nice < 0 => Permission::Operator(RAISE_PRIORITY),
        _ => Permission::Anyone,
    }
}

pub(crate) fn denied(reason: fmt::Arguments) -> Error {
    Error::new(ErrorKind::Denied, format!("permission denied: {reason}"))
}

fn deny_unless(is_allowed: bool, reason: fmt::Arguments) -> Result<(), Error> {
    is_allowed.then_some(()).ok_or_else(|| denied(reason))
}

/// The part of [`authorize`] that needs no replicated state, and that any agent can therefore run: it denies
/// a request that needs `Permission::Administrator` to any other caller.
pub fn authorize_locally(caller: &Caller, permission: Permission) -> Result<(), Error> {
    match permission {
        Permission::Administrator(action) => deny_unless(
            caller.is_administrator(),
            format_args!("only the administrator may {action}"),
        ),
        _ => Ok(()),
    }
}

impl State {
    /// Whether the caller is an operator or the administrator.
    pub(crate) fn is_operator(&self, caller: &Caller) -> bool {
        caller.privilege >= Privilege::Operator
            || (caller.privilege != Privilege::Guest && self.names_as_operator(&caller.user))
    }

    /// Whether the settings or the accounts make the user an operator.
    pub(crate) fn names_as_operator(&self, user: &User) -> bool {
        self.settings.has_operator(user) || self.jobs.accounts().has_operator(user)
    }
}

/// Checks that `caller` has `permission`. Fails with [`ErrorKind::NotFound`] if the permission names a job
/// that the state does not know. `fetch` is needed to find the owner of a job in the history.
pub fn authorize(
    caller: &Caller,
    permission: Permission,
    state: &State,
    fetch: Fetch,
) -> BlobResult<()> {
    let is_operator = || state.is_operator(caller);
    let operator =
        |action| deny_unless(is_operator(), format_args!("only an operator may {action}"));
    Ok(match permission {
        Permission::Anyone | Permission::OwnKeys | Permission::Administrator(_) => {
            authorize_locally(caller, permission)
        }
        Permission::Operator(action) => operator(action),
        Permission::ControlJobs(_) | Permission::UpdateJobs(..) | Permission::CronEntries(_)
            if is_operator() =>
        {
            Ok(())
        }
        Permission::ControlJobs(names) => check_owns_jobs(caller, state, names),
        Permission::UpdateJobs(names, update) => {
            check_owns_jobs(caller, state, names)?;
            match update.time_limit {
                Some(limit) if state.would_extend(names, limit) => {
                    operator("give a running job more time")
                }
                _ => Ok(()),
            }
        }
        Permission::CronEntries(ids) => ids.iter().try_for_each(|&id| {
            let owner = state.crontab.owner_of(id)?;
            check_owner(caller, owner, format_args!("entry {id}"))
        }),
        Permission::ReadOutput(_) if caller.is_administrator() => Ok(()),
        Permission::ReadOutput(name) => {
            let owner = state.owner_of(state.find_job(name)?, fetch)?;
            check_owner(caller, owner, format_args!("job {name}"))
        }
        Permission::JobOwner(id) => {
            check_owner(caller, state.owner_of(id, fetch)?, format_args!("job {id}"))
        }
    }?)
}

/// Checks only jobs in the job table. A job in the history cannot be changed, so its owner does not matter.
fn check_owns_jobs(caller: &Caller, state: &State, names: &[JobSelector]) -> Result<(), Error> {
    names.iter().try_for_each(|&name| {
        let first = state.jobs.range(state.resolve(name)?).next();
        let definition = first.and_then(|(_, job)| state.jobs.definition(job));
        definition.map_or(Ok(()), |definition| {
            check_owner(caller, definition.user.uid, format_args!("job {name}"))
        })
    })
}

fn check_owner(caller: &Caller, owner: u32, thing: fmt::Arguments) -> Result<(), Error> {
    let is_owner = owner == caller.user.uid;
    deny_unless(is_owner, format_args!("{thing} is another user's"))
}

/// Removes the commands, variables and paths of other users' jobs from a response. The jobs' reasons and
/// events, and long listings, are redacted earlier, as they are built: see
/// [`ViewContext::restricted_uid`](crate::ViewContext::restricted_uid).
///
/// The match is exhaustive, so a new kind of response does not compile until it has been considered here.
pub fn redact(caller: &Caller, response: &mut Response) {
    let is_hidden = |owner| caller.restricted_uid().is_some_and(|uid| uid != owner);
    match response {
        Response::Job(job) if is_hidden(job.uid) => {
            job.spec.process = Process {
                role: job.spec.process.role,
                ..Process::default()
            };
            job.spec.mail = None;
            (job.spec.burst_buffer.iter_mut()).for_each(|buffer| buffer.directives.clear());
        }
        Response::Crontab(page) => page
            .items
            .iter_mut()
            .filter(|entry| is_hidden(entry.uid))
            .for_each(|entry| (entry.command, entry.status.skip_reason) = (None, None)),
        Response::Done
        | Response::Submitted { .. }
        | Response::SubmittedAll(_)
        | Response::Trial(_)
        | Response::UpdatePreviews(_)
        | Response::Allocation(_)
        | Response::Queue(_)
        | Response::Quotas(_)
        | Response::Federation(_)
        | Response::Settings(_)
        | Response::CronEntry(_)
        | Response::EventLog(_)
        | Response::Findings(_)
        | Response::Addresses(_)
        | Response::Link { .. }
        | Response::Changes(_)
        | Response::Nodes(_)
        | Response::Tree(_)
        | Response::Services(_)
        | Response::Jobs(_)
        | Response::Reports(_)
        | Response::Script(_)
        | Response::Associations(_)
        | Response::Reservations(_)
        | Response::Qos(_)
        | Response::Usage(_)
        | Response::AccountsEdited(_)
        | Response::Job(_)
        | Response::Ended(_)
        | Response::Logs(_)
        | Response::Applied(_)
        | Response::Value { .. }
        | Response::Version(_)
        | Response::Listing(_)
        | Response::Blob(_)
        | Response::Events(_)
        | Response::Maintenance(_)
        | Response::Traffic(_)
        | Response::Pong(_)
        | Response::Stopping { .. }
        | Response::Recovery(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use banyan_sched::Submission;

    use super::*;

    #[test]
    fn jobs_submitted_together_need_the_strictest_of_their_permissions() {
        let mut jobs = vec![Submission::<()>::default(); 3];
        jobs[0].spec.nice = -1;
        jobs[1].spec.kind = JobKind::Exec;
        let inherited = Inherited::default();
        let change = Change::SubmitAll { inherited, jobs };
        assert!(matches!(
            change_permission(&change),
            Permission::Administrator(_)
        ));
    }
}
