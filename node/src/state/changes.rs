//! What each of a client's changes does.

use banyan_api::message::{Change, Error, ErrorKind, Response};
use banyan_overlay::{Rank, RankSet};
use banyan_sched::{
    Admission, Amendment, ClusterVersion, JobName, JobState, Signal, Trouble, User,
};
use banyan_store::Lookup;

use super::{Drain, Stall, State, Until};
use crate::access::{Caller, need_of_change};
use crate::protocol::{node_of, rank_of};

const MAX_REASON_BYTES: usize = 256;
const LAST_SIGNAL: u8 = 64;

impl State {
    /// A change that fails changes nothing.
    pub(super) fn change(
        &mut self,
        caller: Caller,
        origin: Rank,
        change: Change,
    ) -> Result<Response, Error> {
        if self.version() >= ClusterVersion::V2 {
            self.authorize(&caller, &change)?;
        }
        let (tenant, user) = (self.tenant(&caller), caller.user);
        match change {
            Change::Submit(submission) => return self.submit(user, origin, *submission),
            Change::SubmitAll { inherited, jobs } => {
                return self.submit_all(user, origin, inherited, jobs);
            }
            Change::Hold { jobs, is_held } => self.hold(&user, &jobs, is_held)?,
            Change::Amend { jobs, amendment } => self.amend(&jobs, &amendment)?,
            Change::Queue { partitions, state } => {
                for name in self.find_partitions(&partitions)? {
                    self.jobs.set_queue_state(&name, state);
                }
            }
            Change::Cancel(names) => {
                for job in self.find_jobs(&names)? {
                    self.jobs.trouble(
                        self.stamp,
                        job,
                        Trouble::Cancelled,
                        format!("cancelled by {}", user.name),
                    );
                }
            }
            Change::Signal { jobs, signal } => self.signal(&jobs, signal)?,
            Change::ReleaseNodes { job, hosts } => self.release(job, &hosts)?,
            Change::Drain { hosts, reason } => {
                check_reason(reason.as_deref())?;
                let cause = format!(
                    "by {}{}",
                    user.name,
                    reason
                        .as_ref()
                        .map_or(String::new(), |it| format!(": {it}"))
                );
                let drain = Drain {
                    reason,
                    until: Until::Undrained,
                };
                self.set_drain(&self.nodes.find_all(&hosts)?, Some(drain), &cause);
            }
            Change::Undrain { hosts } => {
                let ranks = self.nodes.find_all(&hosts)?;
                self.set_drain(&ranks, None, &format!("by {}", user.name));
                self.call_off_reboots(&ranks, &format!("{} undrained the node", user.name));
                self.jobs.forgive(|node| ranks.contains(rank_of(node)));
            }
            Change::NodeDown { hosts, reason } => {
                check_reason(reason.as_deref())?;
                let (ranks, reason) = (
                    self.nodes.find_all(&hosts)?,
                    reason.unwrap_or(format!("marked down by {}", user.name)),
                );
                // An agent that is in fact alive comes straight back, and must not get jobs then.
                let drain = Drain::new(&reason, Until::Undrained);
                self.set_drain(&(&ranks & self.nodes.up()), Some(drain), &reason);
                self.mark_down(&ranks, &reason);
                self.give_up(&ranks, "was marked down");
            }
            Change::NodeRemove { hosts } => {
                self.remove_nodes(&user, &self.nodes.find_all(&hosts)?)?
            }
            Change::Reboot { hosts, most } => {
                self.ask_reboot(&user, &self.nodes.find_all(&hosts)?, most)?
            }
            Change::Configure(settings) => self.configure(&user, *settings)?,
            Change::Cron(change) => return self.change_crontab(user, change),
            Change::Kin(change) => return self.change_kin(user, change),
            Change::Store(update) => {
                let applied = self.store.apply_for(tenant, update);
                return applied.map(Response::Applied).map_err(Error::refused);
            }
        }
        Ok(Response::Done)
    }

    /// The leader has allowed the change, but entries before it may since have started a job or changed
    /// the operators. No blob is read here, as replicas differ in which they have.
    fn authorize(&self, caller: &Caller, change: &Change) -> Result<(), Error> {
        let verdict = caller.judge(need_of_change(change), self, &mut |_| Lookup::Coming);
        Stall::outcome(verdict).unwrap_or_else(|| Err(Error::refused("the job has ended")))
    }

    /// An operator's hold is guarded here, as a release may have been allowed before that was applied.
    fn hold(&mut self, user: &User, names: &[JobName], is_held: bool) -> Result<(), Error> {
        let mut jobs = self.find_jobs(names)?;
        // Only an instance of root's has other users, who could impose one.
        let is_operator = user.uid == 0 || self.settings.has_operator(user);
        let is_imposed = |&&id: &&_| (self.jobs.get(id)).is_some_and(|it| it.0.has_imposed_hold());
        if let Some(id) = jobs
            .iter()
            .find(is_imposed)
            .filter(|_| !is_held && !is_operator)
        {
            let denial = format!("permission denied: an operator has held job {id}");
            return Err(Error::new(ErrorKind::Denied, denial));
        }
        jobs.retain(|&id| self.jobs.hold(self.stamp, id, is_held));
        for &id in &jobs {
            if (self.jobs.get(id)).is_some_and(|(_, of)| of.user.uid != user.uid) {
                self.jobs.impose_hold(id);
            }
        }
        match jobs.is_empty() {
            true => Err(none_is(names, "pending")),
            false => Ok(()),
        }
    }

    fn amend(&mut self, names: &[JobName], amendment: &Amendment) -> Result<(), Error> {
        let (jobs, nodes) = (self.find_jobs(names)?, self.all_nodes());
        let mut admission = Admission::new(&self.settings.rules, &nodes);
        let amended =
            (self.jobs).amend(self.stamp, &mut admission, &self.history, &jobs, amendment);
        amended.map_err(Error::refused)
    }

    fn signal(&mut self, names: &[JobName], signal: Signal) -> Result<(), Error> {
        if !(1..=LAST_SIGNAL).contains(&signal.number) {
            return Err(Error::refused(format!(
                "there is no signal {}",
                signal.number
            )));
        }
        let mut jobs = self.find_jobs(names)?;
        jobs.retain(|&job| {
            self.jobs
                .get(job)
                .is_some_and(|(job, _)| job.state() == JobState::Running)
        });
        if jobs.is_empty() {
            return Err(none_is(names, "running"));
        }
        jobs.into_iter()
            .for_each(|job| self.jobs.signal(self.stamp, job, signal));
        Ok(())
    }

    fn release(&mut self, name: JobName, hosts: &str) -> Result<(), Error> {
        let id = self.find_job(name)?;
        if self.jobs.loan_of(id).is_some() {
            return Err(Error::refused(format!(
                "job {name} is lent to a child, and only that can release its nodes"
            )));
        }
        let ranks = self.nodes.find_all(hosts)?;
        let Some(attempt) = self.jobs.get(id).and_then(|(job, _)| job.attempt()) else {
            return Err(Error::refused(format!("job {name} is not running")));
        };
        if attempt.directive.stop {
            return Err(Error::refused(format!("job {name} is ending already")));
        }
        let own = RankSet::from_iter(attempt.nodes().map(rank_of));
        let (strangers, kept) = (&ranks - &own, &own - &ranks);
        if !strangers.is_empty() {
            let [strangers, own] = [strangers, own].map(|ranks| self.nodes.hostlist(&ranks));
            return Err(Error::refused(format!(
                "job {name} does not have {strangers}; its nodes are {own}"
            )));
        }
        if kept.is_empty() {
            return Err(Error::refused(format!(
                "job {name} would have no node left; cancel it instead"
            )));
        }
        let is_nest = self.jobs.is_nest(id);
        if let Some(first) = attempt
            .nodes()
            .next()
            .filter(|&it| is_nest && ranks.contains(rank_of(it)))
        {
            return Err(Error::refused(format!(
                "the command of job {name} runs on {}, so that node must stay",
                self.nodes.name(rank_of(first))
            )));
        }
        let nodes = Vec::from_iter(self.nodes.in_order(&ranks).map(node_of));
        self.jobs.release(self.stamp, id, &nodes, &self.nodes);
        Ok(())
    }

    fn remove_nodes(&mut self, user: &User, ranks: &RankSet) -> Result<(), Error> {
        let up = ranks & self.nodes.up();
        if !up.is_empty() {
            let up = self.nodes.hostlist(&up);
            return Err(Error::refused(format!(
                "{up} is up and would join again; stop its agent, and remove it once it is down"
            )));
        }
        self.remove(ranks, "was removed", &format!("by {}", user.name));
        self.offer_nodes();
        Ok(())
    }
}

fn none_is(names: &[JobName], state: &str) -> Error {
    let names = Vec::from_iter(names.iter().map(JobName::to_string));
    Error::refused(format!("job {} is not {state}", names.join(", ")))
}

fn check_reason(reason: Option<&str>) -> Result<(), Error> {
    if reason.is_some_and(|reason| reason.len() > MAX_REASON_BYTES) {
        return Err(Error::refused(format!(
            "a reason has at most {MAX_REASON_BYTES} bytes"
        )));
    }
    Ok(())
}
