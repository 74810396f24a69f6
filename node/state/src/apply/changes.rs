//! Applies a client's [`Change`] to the state.

use banyan_api::message::{Change, Error};
use banyan_base::{NodeId, NodeSet};
use banyan_protocol::{Caller, Privilege};
use banyan_sched::{
    Admission, ClusterVersion, Job, JobFact, JobId, JobSelector, JobUpdate, NodeLoss,
    RequeueRefusal, Signal, StepLog, SuspendRefusal, User,
};
use banyan_store::Lookup;

use crate::access::{authorize, change_permission, denied};
use crate::answers::{Answer, ChangeResult};
use crate::{BlobReadError, Drain, DrainUntil, NodeFact, NodeReason, State};

const MAX_REASON_BYTES: usize = 256;
const MAX_SIGNAL: u8 = 64;

impl State {
    /// Applies a change that came through the agent on `origin`. If it fails, the state is unchanged.
    pub(crate) fn apply_change(
        &mut self,
        caller: Caller,
        origin: NodeId,
        change: Change,
    ) -> Answer {
        if self.version() >= ClusterVersion::V2 {
            self.authorize(&caller, &change)?;
        }
        let (restricted_user, user) = (self.store_user(&caller), caller.user.clone());
        match change {
            Change::Submit(submission) => return self.submit(user, origin, *submission),
            Change::SubmitAll { inherited, jobs } => {
                return self.submit_all(user, origin, inherited, jobs);
            }
            Change::Hold { jobs, is_held } => self.hold_jobs(&caller, &jobs, is_held)?,
            Change::Update {
                jobs,
                update,
                review,
            } => {
                self.check_review(&jobs, &update, review)?;
                self.update_jobs(&jobs, &update)?
            }
            Change::Queue { partitions, state } => {
                for name in self.find_partitions(&partitions)? {
                    self.jobs.set_queue_state(&name, state);
                }
            }
            Change::Cancel(names) => {
                let reason = self.jobs.reason(JobFact::Cancelled { user: user.name });
                for job in self.find_jobs(&names)? {
                    self.cancel(job, reason.clone());
                }
            }
            Change::Requeue { jobs, is_held } => self.requeue_jobs(&user, &jobs, is_held)?,
            Change::Suspend { jobs, is_suspended } => {
                self.suspend_jobs(&user, &jobs, is_suspended)?
            }
            Change::Reservation(change) => {
                self.change_reservation(change).map_err(Error::refused)?
            }
            Change::Signal { jobs, signal } => self.signal_jobs(&jobs, signal)?,
            Change::ReleaseNodes { job, hosts } => self.release_nodes(job, &hosts)?,
            Change::RecordSteps {
                job,
                attempt,
                steps,
            } => self.record_steps(job, attempt, *steps)?,
            Change::Drain { hosts, reason } => {
                check_reason(reason.as_deref())?;
                let user = user.name;
                let cause = self.reason(match reason.clone() {
                    Some(comment) => NodeFact::ByWithComment { user, comment },
                    None => NodeFact::By { user },
                });
                let drain = Drain {
                    reason: reason.map(NodeReason::Text),
                    until: DrainUntil::Undrained,
                    is_fault: false,
                };
                self.set_drain(&self.nodes.find_all(&hosts)?, Some(drain), cause);
            }
            Change::Undrain { hosts } => {
                let nodes = self.nodes.find_all(&hosts)?;
                let user = user.name;
                let cause = self.reason(NodeFact::By { user: user.clone() });
                self.set_drain(&nodes, None, cause);
                self.cancel_reboots(&nodes, self.reason(NodeFact::Undrained { user }));
                self.jobs.clear_exclusions(|node| nodes.contains(node));
            }
            Change::NodeDown { hosts, reason } => {
                check_reason(reason.as_deref())?;
                let nodes = self.nodes.find_all(&hosts)?;
                let marked_down = self.reason(NodeFact::MarkedDown { user: user.name });
                let reason = reason.map_or(marked_down, NodeReason::Text);
                // If its agent is in fact alive, a node comes back up at once. The drain keeps jobs off it.
                let up = &nodes & self.nodes.up();
                self.drain(&up, reason.clone(), DrainUntil::Undrained);
                self.mark_down(&nodes, reason);
                self.lose_work_on(&nodes, NodeLoss::MarkedDown);
            }
            Change::NodeRemove { hosts } => {
                self.remove_down_nodes(&user, &self.nodes.find_all(&hosts)?)?
            }
            Change::Reboot {
                hosts,
                max_parallel,
            } => self.request_reboot(&user, &self.nodes.find_all(&hosts)?, max_parallel)?,
            Change::Configure(settings) => self.configure(&user, *settings)?,
            Change::EditAccounts(change) => return self.change_accounts(&caller, change),
            Change::Cron(change) => return self.change_crontab(user, change),
            Change::Federation(change) => return self.change_federation(user, change),
            Change::Store(update) => {
                let applied = self.store.apply_for(restricted_user, update);
                return applied.map(ChangeResult::Applied).map_err(Error::refused);
            }
        }
        Ok(ChangeResult::Done)
    }

    /// Checks the caller's permission again. The leader has allowed the change, but earlier entries may since
    /// have started a job or changed the operators. This reads no blob, because replicas differ in which
    /// blobs they have, and must all reach the same result.
    fn authorize(&self, caller: &Caller, change: &Change) -> Result<(), Error> {
        let fetch = &mut |_| Lookup::Pending;
        let result = authorize(caller, change_permission(change), self, fetch);
        BlobReadError::if_ready(result).unwrap_or_else(|| Err(Error::refused("the job has ended")))
    }

    /// Holds or releases pending jobs. Only an operator may release an operator's hold. That is checked here,
    /// because the leader may have allowed the release before the hold was applied.
    fn hold_jobs(
        &mut self,
        caller: &Caller,
        names: &[JobSelector],
        is_held: bool,
    ) -> Result<(), Error> {
        let (user, mut jobs) = (&caller.user, self.find_jobs(names)?);
        // Only an instance that root runs has several users, so wherever this check matters, the
        // administrator is uid 0.
        let is_operator =
            caller.privilege != Privilege::Guest && (user.uid == 0 || self.names_as_operator(user));
        let has_admin_hold =
            |&&id: &&_| (self.jobs.get(id)).is_some_and(|found| found.0.has_admin_hold());
        if !is_held
            && !is_operator
            && let Some(id) = jobs.iter().find(has_admin_hold)
        {
            return Err(denied(format_args!("an operator has held job {id}")));
        }
        jobs.retain(|&id| self.jobs.set_hold(self.stamp, id, is_held));
        jobs.iter().for_each(|&id| self.attribute_hold(user, id));
        match jobs.is_empty() {
            true => Err(wrong_state_error(names, "pending")),
            false => Ok(()),
        }
    }

    /// Makes the job's hold, if it has one, an operator's unless `user` owns the job.
    fn attribute_hold(&mut self, user: &User, id: JobId) {
        if self.uid_of(id).is_some_and(|owner| owner != user.uid) {
            self.jobs.mark_admin_hold(id);
        }
    }

    /// Fails if none of the jobs can be requeued, with the reason of the last that has not ended.
    fn requeue_jobs(
        &mut self,
        user: &User,
        names: &[JobSelector],
        is_held: bool,
    ) -> Result<(), Error> {
        let reason = self.jobs.reason(JobFact::Requeued {
            user: user.name.clone(),
        });
        let (mut has_requeued, mut refusal) = (false, RequeueRefusal::Ended);
        for id in self.find_jobs(names)? {
            match self.jobs.requeue(self.stamp, id, reason.clone(), is_held) {
                Ok(()) => {
                    has_requeued = true;
                    self.attribute_hold(user, id);
                }
                Err(RequeueRefusal::Ended) => {}
                Err(other) => refusal = other,
            }
        }
        match has_requeued {
            true => Ok(()),
            false => Err(Error::refused(format!("job {} {refusal}", list(names)))),
        }
    }

    /// Fails if none of the jobs can be suspended or resumed, with the reason of the last.
    fn suspend_jobs(
        &mut self,
        user: &User,
        names: &[JobSelector],
        is_suspended: bool,
    ) -> Result<(), Error> {
        let reason = self.jobs.reason(JobFact::Suspended {
            user: user.name.clone(),
        });
        let results = self
            .find_jobs(names)?
            .into_iter()
            .map(|id| match is_suspended {
                true => self.jobs.suspend(self.stamp, id, reason.clone()),
                false => self.jobs.resume(id),
            });
        let result = results.fold(Err(SuspendRefusal::NotRunning), Result::or);
        result.map_err(|refusal| Error::refused(format!("job {} {refusal}", list(names))))
    }

    pub(crate) fn update_jobs(
        &mut self,
        names: &[JobSelector],
        job_update: &JobUpdate,
    ) -> Result<(), Error> {
        let (jobs, nodes) = (self.find_jobs(names)?, self.all_nodes());
        let mut admission = Admission::new(&self.settings.rules, &nodes, self.jobs.accounts());
        let updated =
            (self.jobs).update(self.stamp, &mut admission, &self.history, &jobs, job_update);
        updated.map_err(Error::refused)
    }

    fn signal_jobs(&mut self, names: &[JobSelector], signal: Signal) -> Result<(), Error> {
        let number = signal.number;
        if !(1..=MAX_SIGNAL).contains(&number) {
            return Err(Error::refused(format!("there is no signal {number}")));
        }
        let mut jobs = self.find_jobs(names)?;
        jobs.retain(|&job| self.is_running(job));
        if jobs.is_empty() {
            return Err(wrong_state_error(names, "running"));
        }
        jobs.into_iter()
            .for_each(|job| self.jobs.signal(self.stamp, job, signal));
        Ok(())
    }

    fn record_steps(&mut self, id: JobId, attempt: u32, steps: StepLog) -> Result<(), Error> {
        steps.check().map_err(Error::refused)?;
        let is_current = |job: &Job| job.attempt().is_some() && job.attempt_number() == attempt;
        if !self.jobs.is_subinstance(id)
            || !self.jobs.get(id).is_some_and(|(job, _)| is_current(job))
        {
            return Err(Error::refused(format!(
                "job {id} runs no instance in its attempt {attempt}"
            )));
        }
        self.jobs.record_steps(id, steps);
        Ok(())
    }

    fn remove_down_nodes(&mut self, user: &User, nodes: &NodeSet) -> Result<(), Error> {
        let up = nodes & self.nodes.up();
        if !up.is_empty() {
            let up = self.nodes.hostlist(&up);
            return Err(Error::refused(format!(
                "{up} is up and would join again; stop its agent, and remove it once it is down"
            )));
        }
        let user = user.name.clone();
        self.remove_nodes(nodes, NodeLoss::Removed, self.reason(NodeFact::By { user }));
        self.send_inventory();
        Ok(())
    }
}

fn wrong_state_error(names: &[JobSelector], state: &str) -> Error {
    Error::refused(format!("job {} is not {state}", list(names)))
}

fn list(names: &[JobSelector]) -> String {
    Vec::from_iter(names.iter().map(JobSelector::to_string)).join(", ")
}

fn check_reason(reason: Option<&str>) -> Result<(), Error> {
    if reason.is_some_and(|reason| reason.len() > MAX_REASON_BYTES) {
        let message = format!("a reason has at most {MAX_REASON_BYTES} bytes");
        return Err(Error::refused(message));
    }
    Ok(())
}
