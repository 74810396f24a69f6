//! Several users on one instance.

use banyan_api::message::{Change, ErrorKind, Request};
use banyan_sched::JobState;
use banyan_simnet::{Config, Job, Program, Sim, SimResult, Uid, secs};

use crate::error_of;

const OWNER: Uid = 1001;
const STRANGER: Uid = 1002;
const OPERATOR: Uid = 1003;

#[test]
fn only_its_owner_or_an_operator_cancels_a_job() -> SimResult {
    let mut config = Config::new(3, 2);
    config.settings.operators = vec![OPERATOR.to_string()];
    let mut sim = Sim::booted_with(config)?;
    for canceller in [OWNER, OPERATOR] {
        let job = Job::of(Program::lasting(secs(100), 0));
        let id = sim.as_user(OWNER, |sim| sim.submit(job))?;
        let cancel = Change::Cancel(vec![id.into()]);
        let request = Request::Change(cancel.clone());
        let denied = sim.as_user(STRANGER, |sim| sim.begin(&[0], request));
        assert_eq!(error_of(&mut sim, denied)?.kind, ErrorKind::Denied);
        sim.as_user(canceller, |sim| sim.change(cancel))?;
        assert_eq!(sim.wait(id)?.state, JobState::Cancelled);
    }
    sim.audit()
}

#[test]
fn each_user_has_keys_of_their_own() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    for user in [OWNER, STRANGER] {
        sim.as_user(user, |sim| sim.put("k", user.to_string()))?;
    }
    let own = sim.as_user(OWNER, Sim::dump)?;
    assert_eq!(Vec::from_iter(own), [("k".into(), "1001".into())]);
    assert_eq!(sim.get("user/1002/k")?, Some("1002".into()));
    sim.audit()
}
