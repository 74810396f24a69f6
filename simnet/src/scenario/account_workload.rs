//! The accounts of a chaos run: their definition, random edits of them, and the accounts that jobs name.
//!
//! ```text
//! root ── science ── physics: users 1001 and 1003     User 1001 coordinates science.
//!     │          └── biology: users 1001 and 1002     User 1002 may get an account only later.
//!     └── the administrator
//! ```

use banyan_api::message::Request;
use banyan_sched::ResourceKind::Gpus;
use banyan_sched::{
    AccountEdit, BillingWeights, IfExists, Limit, Measure, QosChange, QosUpdate, ROOT_ACCOUNT,
    ResourceKind, Scope, Shares, UsageFactor, UsageOwner,
};
use fastrand::Rng;

use super::pick;
use super::users::{OPERATOR, Users};
use crate::accounts::{LimitOwner, account_change};
use crate::{ADMINISTRATOR, CommandId, Config, Job, Node, Sim, SimResult, Uid, secs};

const COORDINATOR: Uid = 1001;
const LATE_USER: Uid = 1002;
const PARTITION_QOS: &str = "shared";
const JOB_QOS: [&str; 3] = ["normal", "short", "cheap"];
/// The limits on running jobs stay after the faults, but at no less than this, so that the queue empties in
/// time.
const FINAL_JOBS: u64 = 3;

/// Everything that can have limits, in an order in which it can be defined.
const OWNERS: [LimitOwner; 12] = [
    LimitOwner::Qos(PARTITION_QOS),
    LimitOwner::Qos(JOB_QOS[0]),
    LimitOwner::Qos(JOB_QOS[1]),
    LimitOwner::Qos(JOB_QOS[2]),
    LimitOwner::Account(ROOT_ACCOUNT, None),
    LimitOwner::Account("science", Some(ROOT_ACCOUNT)),
    LimitOwner::Account("physics", Some("science")),
    LimitOwner::Account("biology", Some("science")),
    LimitOwner::Member("physics", COORDINATOR),
    LimitOwner::Member("biology", COORDINATOR),
    LimitOwner::Member("physics", OPERATOR),
    LimitOwner::Member("biology", LATE_USER),
];

pub(super) struct AccountWorkload {
    rng: Rng,
    users: Users,
    /// The cores of a node.
    cores: u64,
    /// The command that defines the accounts, once it has begun.
    definition: Option<CommandId>,
    /// Every limit that an edit may have set.
    limits: Vec<(LimitOwner, Limit)>,
    commands: Vec<CommandId>,
}

impl AccountWorkload {
    /// Also gives the instance billing weights, a short `fair_share_interval`, and perhaps a partition's QOS.
    pub fn new(config: &mut Config, mut rng: Rng) -> Self {
        let rules = &mut config.settings.rules;
        rules.priority.interval = secs(1);
        rules.priority.half_life = Some(secs(rng.u64(1..30)));
        rules.priority.max_age = rng.bool().then_some(secs(5));
        let accounting = &mut rules.partitions[0].accounting;
        accounting.qos = rng.bool().then(|| PARTITION_QOS.into());
        accounting.billing = BillingWeights {
            cpu: pick(&mut rng, &[1.0, 0.5, 2.0]),
            memory: pick(&mut rng, &[0.0, 0.25, 1.5]),
            gpu: 0.0,
            takes_largest: rng.bool(),
        };
        Self {
            users: Users(rng.fork()),
            rng,
            cores: config.cores.into(),
            definition: None,
            limits: Vec::new(),
            commands: Vec::new(),
        }
    }

    /// In half of the runs, defines the accounts before the faults begin.
    pub fn start(&mut self, sim: &mut Sim) -> SimResult {
        if self.rng.bool() {
            let id = self.define(sim, &sim.any_sockets());
            _ = sim.outcome(id)?;
        }
        Ok(())
    }

    /// Now and then begins an edit, through the agents on `sockets`.
    pub fn step(&mut self, sim: &mut Sim, sockets: &[Node]) {
        let outcome = self.definition.map(|id| &sim.command(id).outcome);
        if self.rng.u8(..5) > 0 {
            return;
        } else if matches!(outcome, None | Some(Some(Err(_)))) {
            self.define(sim, sockets);
            return;
        }
        let edit = self.draw_edit();
        let user = match self.rng.u8(..4) {
            0 => self.users.draw(),
            1 => COORDINATOR,
            _ => OPERATOR,
        };
        self.begin(sim, sockets, user, vec![edit]);
    }

    /// Chooses a job's account and QOS, or leaves them to the defaults.
    pub fn label(&mut self, user: Uid, job: &mut Job) {
        job.account = (user == COORDINATOR && self.rng.bool()).then_some("biology");
        job.qos = self.rng.bool().then(|| pick(&mut self.rng, &JOB_QOS));
    }

    /// Waits for the edits in flight. Then gives every user an account, and lifts the limits that could keep a
    /// job waiting for ever.
    pub fn finish(&mut self, sim: &mut Sim) -> SimResult {
        for id in self.commands.drain(..) {
            _ = sim.outcome(id)?;
        }
        let mut edits = self.tree(true);
        for &(owner, limit) in &self.limits {
            let stays = limit.1 == Measure::Held(ResourceKind::Jobs);
            edits.push(owner.edit(vec![(limit, stays.then_some(FINAL_JOBS))]));
        }
        sim.edit_accounts(edits)
    }

    fn begin(
        &mut self,
        sim: &mut Sim,
        sockets: &[Node],
        user: Uid,
        edits: Vec<AccountEdit>,
    ) -> CommandId {
        let change = account_change(edits);
        let id = sim.as_user(user, |sim| sim.begin(sockets, Request::Change(change)));
        self.commands.push(id);
        id
    }

    fn define(&mut self, sim: &mut Sim, sockets: &[Node]) -> CommandId {
        let has_late_user = self.rng.bool();
        let mut edits = self.tree(has_late_user);
        for _ in 0..self.rng.u8(4..14) {
            let owner = pick(&mut self.rng, &OWNERS[..OWNERS.len() - 1]);
            edits.push(self.draw_limit(owner));
        }
        let id = self.begin(sim, sockets, ADMINISTRATOR, edits);
        *self.definition.insert(id)
    }

    /// The edits that make all accounts, members and QOS, without limits.
    fn tree(&mut self, has_late_user: bool) -> Vec<AccountEdit> {
        let owners = &OWNERS[..OWNERS.len() - usize::from(!has_late_user)];
        let mut edits = Vec::from_iter(owners.iter().map(|owner| owner.edit(Vec::new())));
        for edit in &mut edits {
            match edit {
                AccountEdit::Account { name, terms, .. } if name == ROOT_ACCOUNT => {
                    terms.qos = JOB_QOS.map(|name| QosChange::Grant(name.into())).into();
                }
                AccountEdit::Account { terms, .. } | AccountEdit::Member(_, _, terms) => {
                    terms.shares = Some(Shares::Own(self.rng.u32(1..10)));
                }
                AccountEdit::Qos(_, _, update) => *update = self.draw_qos_update(),
                _ => {}
            }
        }
        edits.push(coordinator(true));
        edits
    }

    fn draw_qos_update(&mut self) -> QosUpdate {
        let thousandths = pick(&mut self.rng, &[0, 500, 1000, 1000, 2000]);
        QosUpdate {
            priority: Some(self.rng.u32(..100)),
            usage_factor: Some(UsageFactor { thousandths }),
            exempts_partition_qos: Some(self.rng.u8(..4) == 0),
            ..QosUpdate::default()
        }
    }

    fn draw_edit(&mut self) -> AccountEdit {
        let (owner, qos) = (pick(&mut self.rng, &OWNERS), pick(&mut self.rng, &JOB_QOS));
        match (self.rng.u8(..12), self.rng.choice(&self.limits).copied()) {
            (0, _) => OWNERS[OWNERS.len() - 1].edit(Vec::new()),
            (1, _) => coordinator(self.rng.bool()),
            (2, _) => AccountEdit::Qos(qos.into(), IfExists::Required, self.draw_qos_update()),
            (3, _) if self.rng.bool() => AccountEdit::ResetUsage(UsageOwner::Qos(qos.into())),
            (3, _) => AccountEdit::ResetUsage(UsageOwner::Account(
                pick(&mut self.rng, &["science", "physics"]).into(),
            )),
            (4, Some((owner, limit))) => owner.edit(vec![(limit, None)]),
            (5..8, Some((owner, limit))) => owner.edit(vec![(limit, Some(self.draw_value(limit)))]),
            _ => self.draw_limit(owner),
        }
    }

    fn draw_limit(&mut self, owner: LimitOwner) -> AccountEdit {
        let is_allowed = |limit: &Limit| match owner {
            LimitOwner::Qos(_) => limit.is_for_qos(),
            _ => limit.is_for_association(),
        };
        // Most are limits that make jobs wait, as a job that is refused tests little.
        let draw = self.rng.u8(..10);
        let is_wanted = |&Limit(scope, measure): &Limit| {
            let is_shared = matches!(scope, Scope::Group | Scope::Account | Scope::User);
            match measure {
                // Simulated nodes have none.
                Measure::Held(Gpus) | Measure::Time(Gpus) | Measure::RunningTime(Gpus) => false,
                Measure::Held(_) if is_shared => draw < 6,
                Measure::Time(_) if is_shared => draw == 6,
                Measure::Time(_) | Measure::RunningTime(_) | Measure::Wall => draw == 7,
                Measure::Held(_) | Measure::Submitted => draw > 7,
            }
        };
        let limit = pick(
            &mut self.rng,
            &Vec::from_iter(Limit::all().filter(is_allowed).filter(is_wanted)),
        );
        self.limits.push((owner, limit));
        owner.edit(vec![(limit, Some(self.draw_value(limit)))])
    }

    /// A value that some of the workload's jobs would pass, alone or together.
    fn draw_value(&mut self, Limit(scope, measure): Limit) -> u64 {
        let cores = match scope {
            Scope::Min => pick(&mut self.rng, &[1, 1, 1, 2]),
            Scope::Node => self.rng.u64(1..=self.cores),
            _ => self.rng.u64(2 * self.cores..=4 * self.cores),
        };
        let seconds = self.rng.u64(2..=8);
        let mut amount = |kind| match kind {
            ResourceKind::Jobs => pick(&mut self.rng, &[0, 1, 2, 2, 3, 3]),
            ResourceKind::Nodes => cores.div_ceil(self.cores),
            ResourceKind::Memory => 1024 * cores,
            _ => cores,
        };
        match measure {
            Measure::Submitted => pick(&mut self.rng, &[3, 8, 100]),
            Measure::Wall => seconds,
            Measure::Held(kind) => amount(kind),
            Measure::Time(kind) | Measure::RunningTime(kind) => amount(kind) * seconds,
        }
    }
}

fn coordinator(is_coordinator: bool) -> AccountEdit {
    AccountEdit::Coordinator {
        account: "science".into(),
        user: COORDINATOR.to_string(),
        is_coordinator,
    }
}
