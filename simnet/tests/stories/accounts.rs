//! Several users on one instance.

use banyan_api::message::{Change, ErrorKind, Request};
use banyan_sched::JobState;
use banyan_simnet::{Config, Job, Net, Program, Uid, Verdict, secs};

use crate::error_of;

const OWNER: Uid = 1001;
const STRANGER: Uid = 1002;
const OPERATOR: Uid = 1003;

#[test]
fn only_its_owner_or_an_operator_cancels_a_job() -> Verdict {
    let mut config = Config::new(3, 2);
    config.settings.operators = vec![OPERATOR.to_string()];
    let mut net = Net::booted_with(config)?;
    for canceller in [OWNER, OPERATOR] {
        let job = Job::of(Program::lasting(secs(100), 0));
        let id = net.as_user(OWNER, |net| net.submit(job))?;
        let cancel = Change::Cancel(vec![id.into()]);
        let request = Request::Change(cancel.clone());
        let denied = net.as_user(STRANGER, |net| net.begin(&[0], request));
        assert_eq!(error_of(&mut net, denied)?.kind, ErrorKind::Denied);
        net.as_user(canceller, |net| net.change(cancel))?;
        assert_eq!(net.wait(id)?.state, JobState::Cancelled);
    }
    net.audit()
}

#[test]
fn each_user_has_keys_of_their_own() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    for user in [OWNER, STRANGER] {
        net.as_user(user, |net| net.put("k", user.to_string()))?;
    }
    let own = net.as_user(OWNER, Net::dump)?;
    assert_eq!(Vec::from_iter(own), [("k".into(), "1001".into())]);
    assert_eq!(net.get("user/1002/k")?, Some("1002".into()));
    net.audit()
}
