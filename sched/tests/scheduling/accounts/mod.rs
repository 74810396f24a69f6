//! Accounts and QOS: their edits, limits, charges and fair share.

mod charges;
mod edits;
mod fair_share;
mod limits;

use banyan_sched::*;

use crate::cluster::{Cluster, NoHistory, job, request};

/// Limits as `NAME=VALUE`, separated by spaces.
fn limits(text: &str) -> Vec<(Limit, Option<u64>)> {
    let parse = |pair: &str| {
        let (name, value) = pair.split_once('=').unwrap();
        let limit: Limit = name.parse().unwrap();
        (limit, Some(limit.1.parse_value(value).unwrap()))
    };
    text.split_whitespace().map(parse).collect()
}

fn terms(text: &str) -> TermsUpdate {
    TermsUpdate {
        limits: limits(text),
        ..TermsUpdate::default()
    }
}

fn granting(qos: &str) -> TermsUpdate {
    TermsUpdate {
        qos: vec![QosChange::Grant(qos.into())],
        ..TermsUpdate::default()
    }
}

/// Adds or changes the account at the end of a path such as `science/physics`.
fn account(path: &str, terms: TermsUpdate) -> AccountEdit {
    let mut names = path.rsplit('/').map(String::from);
    AccountEdit::Account {
        name: names.next().unwrap(),
        if_exists: IfExists::Change,
        parent: names.next(),
        description: None,
        organization: None,
        terms,
    }
}

fn member_name(uid: u32, account: &str) -> MemberName {
    MemberName {
        user: uid.to_string(),
        account: account.into(),
        partition: None,
    }
}

fn member(uid: u32, account: &str, terms: TermsUpdate) -> AccountEdit {
    AccountEdit::Member(member_name(uid, account), IfExists::Change, terms)
}

fn qos(name: &str, text: &str) -> AccountEdit {
    let update = QosUpdate {
        limits: limits(text),
        ..QosUpdate::default()
    };
    AccountEdit::Qos(name.into(), IfExists::Change, update)
}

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
    /// Edits as the user `uid`. Only root is an operator.
    fn try_edit(&mut self, uid: u32, edits: &[AccountEdit]) -> Result<(), EditRefusal> {
        let (rules, nodes, user) = (
            self.rules.clone(),
            self.nodes(),
            User { uid, ..self.user() },
        );
        let editor = Editor {
            user: &user,
            is_operator: uid == 0,
            is_administrator: uid == 0,
        };
        self.change(|table, stamp, _| {
            table.edit_accounts(stamp.uptime, &rules, editor, edits, &nodes)
        })
    }

    fn edit(&mut self, edits: &[AccountEdit]) {
        self.try_edit(0, edits).unwrap();
    }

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
