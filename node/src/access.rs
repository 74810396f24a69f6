//! Who may ask what. [`need`] is the one table that decides every request.
//!
//! An agent knows its clients by the kernel's word, and the leader takes the agent's.

use banyan_api::cron::CronChange;
use banyan_api::message::{Await, Change, Error, ErrorKind, Query, Read, Request, Response};
use banyan_sched::{
    Amendment, Inherited, JobId, JobKind, JobName, JobSpec, Process, Role, Sharing, User,
};
use banyan_store::{Hold, Update};
use serde::{Deserialize, Serialize};

use crate::state::{Fetch, Stall, State};

/// What a user is to an instance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Clearance {
    /// Anyone who can reach an agent that root runs.
    #[default]
    User,
    /// One of the settings' `operators`.
    Operator,
    /// Whoever runs the agents.
    Administrator,
}

/// Who makes a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    /// The user.
    pub user: User,
    /// At least this. Only the leader knows who the operators are.
    pub clearance: Clearance,
}

/// What a request takes. Each text completes "only an operator may".
#[derive(Clone, Copy, Debug)]
pub enum Need<'a> {
    /// Nothing.
    Anyone,
    /// Nothing, as its agent confines it to the caller's own keys and their blobs.
    OwnKeys,
    /// Owning these jobs, or being an operator.
    Control(&'a [JobName]),
    /// The same, but only an operator gives a running job more time.
    Amend(&'a [JobName], &'a Amendment),
    /// Owning these entries of the crontab, or being an operator.
    Entries(&'a [u64]),
    /// Owning the job, or being the administrator.
    Sight(JobName),
    /// Owning the job. Whoever reaches into one has to trust its owner.
    Owner(JobId),
    /// Being an operator.
    Operator(&'static str),
    /// Being the administrator.
    Administrator(&'static str),
}

/// See the module.
pub fn need(request: &Request) -> Need<'_> {
    use Need::*;
    match request {
        Request::Change(change) => need_of_change(change),
        Request::Query(query) => match query {
            Query::Trial(job) => to_submit(&job.spec, None),
            Query::Get(_) | Query::Version(_) => OwnKeys,
            // The leader redacts these.
            Query::Job(_) | Query::Crontab { .. } | Query::Accounts => Anyone,
            Query::Position
            | Query::Nodes { .. }
            | Query::Tree { .. }
            | Query::Services
            | Query::Jobs { .. }
            | Query::Allotment { .. }
            | Query::Family
            | Query::Settings
            | Query::Queue => Anyone,
        },
        Request::Await(wait) => match wait {
            &Await::Attach { job, .. } => Owner(job),
            &Await::Logs { job, .. } => Sight(job),
            Await::DeleteOutput { uid: Some(_), .. } => Administrator("delete a user's output"),
            // The leader checks each job's owner as it reads the history.
            Await::DeleteOutput { uid: None, .. } => Anyone,
            Await::Events { .. } => OwnKeys,
            Await::Survey => Operator("examine all nodes"),
            Await::Upkeep(_) => Administrator("collect or check the store"),
            Await::MoveService { .. } => Administrator("move services"),
            Await::Shutdown(_) => Administrator("shut the instance down"),
            Await::Nodes { .. }
            | Await::Idle { .. }
            | Await::Jobs { .. }
            | Await::Empty { .. }
            | Await::Changes { .. }
            | Await::Journal { .. }
            | Await::Rebooted { .. }
            | Await::Link(_) => Anyone,
        },
        Request::Read(Read::Cached(_) | Read::List { .. } | Read::Blob(_)) => OwnKeys,
        Request::Read(Read::Traffic) => Anyone,
        Request::Ping(_) | Request::Examine => Anyone,
        Request::Recover { .. } | Request::Abandon => Administrator("recover the council"),
    }
}

/// What a change takes. The leader asks before it proposes one, and every replica again as it applies it.
pub fn need_of_change(change: &Change) -> Need<'_> {
    use Need::*;
    match change {
        Change::Submit(job) | Change::Cron(CronChange::Add(_, job)) => {
            to_submit(&job.spec, Some(&job.inherited))
        }
        Change::SubmitAll { jobs, .. } => {
            let mut needs = jobs.iter().map(|job| to_submit(&job.spec, None));
            needs.find(|it| !matches!(it, Anyone)).unwrap_or(Anyone)
        }
        Change::Cancel(jobs) | Change::Hold { jobs, .. } | Change::Signal { jobs, .. } => {
            Control(jobs)
        }
        Change::ReleaseNodes { job, .. } => Control(std::slice::from_ref(job)),
        Change::Amend { amendment, .. } if amendment.nice.is_some_and(i32::is_negative) => {
            Operator(RAISE)
        }
        Change::Amend { jobs, amendment } => Amend(jobs, amendment),
        Change::Cron(CronChange::Remove(ids)) => Entries(ids),
        Change::Queue { .. } => Operator("stop, start or drain the queue"),
        Change::Drain { .. } | Change::Undrain { .. } => Operator("drain or undrain nodes"),
        Change::NodeDown { .. } => Operator("mark nodes down"),
        Change::NodeRemove { .. } => Administrator("remove nodes"),
        Change::Reboot { .. } => Administrator("reboot nodes"),
        Change::Configure(_) => Administrator("change the settings"),
        Change::Kin(_) => Administrator("join or part instances"),
        Change::Store(update) => match update {
            Update::Open(_, Hold::Draft) | Update::Stage { .. } | Update::Adopt(_) => {
                Administrator("restore the store")
            }
            Update::Commit(_) | Update::Sweep(_) | Update::Open(_, Hold::Value(_)) => OwnKeys,
            // A pin is known only to whoever drew its id.
            Update::Open(_, Hold::Upload | Hold::Version)
            | Update::Chunk { .. }
            | Update::Close(_) => Anyone,
        },
    }
}

const RAISE: &str = "give a job a negative --nice";

fn to_submit(spec: &JobSpec, inherited: Option<&Inherited>) -> Need<'static> {
    // With a variable, a script or a file of its own, a relay could do more than relay.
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
        (JobKind::Exec, Role::Relay(job)) if is_bare() => Need::Owner(job),
        (JobKind::Exec, _) => Need::Administrator("run commands outside the queue"),
        _ if spec.shape.sharing == Sharing::Overlap => {
            Need::Operator("run a job on cores that others have")
        }
        _ if spec.nice < 0 => Need::Operator(RAISE),
        _ => Need::Anyone,
    }
}

fn deny_unless(is_allowed: bool, message: impl FnOnce() -> String) -> Result<(), Error> {
    is_allowed
        .then_some(())
        .ok_or_else(|| Error::new(ErrorKind::Denied, message()))
}

impl Caller {
    /// Whether it is the administrator.
    pub fn is_administrator(&self) -> bool {
        self.clearance == Clearance::Administrator
    }

    /// The uid to whose share of things it is limited, unless it is the administrator.
    pub fn tenant(&self) -> Option<u32> {
        (!self.is_administrator()).then_some(self.user.uid)
    }

    /// Denies what any agent can tell that it may not ask.
    pub fn judge_locally(&self, need: Need) -> Result<(), Error> {
        match need {
            Need::Administrator(action) => deny_unless(self.is_administrator(), || {
                format!("permission denied: only the administrator may {action}")
            }),
            _ => Ok(()),
        }
    }

    /// Denies what it may not ask. A job that the state lacks is [`ErrorKind::NotFound`].
    pub fn judge(&self, need: Need, state: &State, fetch: Fetch) -> Result<(), Stall> {
        let is_operator =
            || self.clearance >= Clearance::Operator || state.settings.has_operator(&self.user);
        let operator = |action| {
            deny_unless(is_operator(), || {
                format!("permission denied: only an operator may {action}")
            })
        };
        Ok(match need {
            Need::Anyone | Need::OwnKeys | Need::Administrator(_) => self.judge_locally(need),
            Need::Operator(action) => operator(action),
            Need::Control(_) | Need::Amend(..) | Need::Entries(_) if is_operator() => Ok(()),
            Need::Control(names) => self.own_all(state, names),
            Need::Amend(names, amendment) => {
                self.own_all(state, names)?;
                match amendment
                    .time_limit
                    .is_some_and(|limit| state.would_extend(names, limit))
                {
                    true => operator("give a running job more time"),
                    false => Ok(()),
                }
            }
            Need::Entries(ids) => ids.iter().try_for_each(|&id| {
                self.own(state.crontab.owner_of(id)?, format_args!("entry {id}"))
            }),
            Need::Sight(_) if self.is_administrator() => Ok(()),
            Need::Sight(name) => self.own(
                state.owner_of(state.find_job(name)?, fetch)?,
                format_args!("job {name}"),
            ),
            Need::Owner(id) => self.own(state.owner_of(id, fetch)?, format_args!("job {id}")),
        }?)
    }

    /// Nothing can be done to a job in the history, so whose that is does not matter.
    fn own_all(&self, state: &State, names: &[JobName]) -> Result<(), Error> {
        names.iter().try_for_each(|&name| {
            let first = state.jobs.range(state.resolve(name)?).next();
            let of = first.and_then(|(_, job)| state.jobs.submitted(job));
            of.map_or(Ok(()), |of| {
                self.own(of.user.uid, format_args!("job {name}"))
            })
        })
    }

    fn own(&self, owner: u32, thing: std::fmt::Arguments) -> Result<(), Error> {
        deny_unless(owner == self.user.uid, || {
            format!("permission denied: {thing} is another user's")
        })
    }

    /// Takes out of a response what other users' jobs run, and with what. Their reasons and events are
    /// redacted as they are put into words: see [`Outlook::viewer`](crate::state::Outlook::viewer).
    pub fn redact(&self, response: &mut Response) {
        let is_hidden = |uid| self.tenant().is_some_and(|own| own != uid);
        match response {
            Response::Job(job) if is_hidden(job.uid) => {
                job.spec.process = Process {
                    role: job.spec.process.role,
                    ..Process::default()
                }
            }
            Response::Crontab(page) => page
                .items
                .iter_mut()
                .filter(|it| is_hidden(it.uid))
                .for_each(|entry| (entry.command, entry.firings.trouble) = (None, None)),
            _ => {}
        }
    }
}
