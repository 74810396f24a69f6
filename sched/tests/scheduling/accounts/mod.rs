//! Accounts and QOS: their edits, limits, charges and fair share.

mod charges;
mod edits;
mod fair_share;
mod limits;
mod month;

use banyan_sched::*;

use crate::account_edits::*;
use crate::cluster::{Cluster, NoHistory, job, request};

/// A job of `count` tasks that has no time limit.
fn tasks(count: u32) -> JobSpec {
    job(request(None, Some(count), None))
}

fn with_qos(name: &str, mut spec: JobSpec) -> JobSpec {
    spec.labels.qos = Some(name.into());
    spec
}

/// A cluster in which the uids 1 and 2 are members of the account `lab`, which has these limits.
fn lab(cores: &[u32], limits: &str) -> Cluster {
    let mut cluster = Cluster::new(cores);
    cluster.edit(&[
        account("lab", terms(limits)),
        member(1, "lab", terms("")),
        member(2, "lab", terms("")),
    ]);
    cluster
}

impl Cluster {
    fn submit_as(&mut self, uid: u32, spec: JobSpec) -> JobId {
        self.uid = uid;
        self.submit(spec)
    }

    fn update_job(&mut self, id: JobId, update: JobUpdate) -> Result<(), String> {
        let (rules, nodes) = (self.rules.clone(), self.nodes());
        self.change(|table, stamp, _| {
            let mut admission = Admission::new(&rules, &nodes, table.accounts());
            table.update(stamp, &mut admission, &NoHistory, &[id], &update)
        })
    }

    /// Lets time pass, and brings fair share up to date.
    fn wait(&mut self, time: std::time::Duration) {
        self.now += time;
        let rules = self.rules.clone();
        self.change(|table, stamp, _| table.update_priorities(stamp, &rules));
    }

    /// The clause that says which rule of the accounts keeps a job waiting.
    fn restriction(&self, id: JobId) -> String {
        let (_, definition) = self.table.get(id).unwrap();
        let known = self
            .table
            .policy(&self.rules, self.now)
            .restriction(&definition);
        match known.or_else(|| self.forecast().restriction(&definition).cloned()) {
            Some(PendingReason::Restricted(_, clause)) => clause,
            other => panic!("job {id} waits for {other:?}"),
        }
    }

    /// An account, or with a uid its member.
    fn association(&self, account: &str, uid: Option<u32>) -> AssociationInfo {
        let mut all = self.table.associations(AssociationId(0), self.now);
        let user = uid.map(|uid| uid.to_string());
        all.find(|info| {
            info.account == account && info.user.as_ref().map(|user| &user.0) == user.as_ref()
        })
        .unwrap()
    }
}
