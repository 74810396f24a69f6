//! Short ways to write edits of accounts, for tests and benchmarks.

use banyan_sched::*;

/// Limits as `NAME=VALUE`, separated by spaces.
pub fn limits(text: &str) -> Vec<(Limit, Option<u64>)> {
    let parse = |pair: &str| {
        let (name, value) = pair.split_once('=').unwrap();
        let limit: Limit = name.parse().unwrap();
        (limit, Some(limit.1.parse_value(value).unwrap()))
    };
    text.split_whitespace().map(parse).collect()
}

pub fn terms(text: &str) -> TermsUpdate {
    TermsUpdate {
        limits: limits(text),
        ..TermsUpdate::default()
    }
}

pub fn granting(qos: &str) -> TermsUpdate {
    TermsUpdate {
        qos: vec![QosChange::Grant(qos.into())],
        ..TermsUpdate::default()
    }
}

/// Adds or changes the account at the end of a path such as `science/physics`.
pub fn account(path: &str, terms: TermsUpdate) -> AccountEdit {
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

pub fn member_name(uid: u32, account: &str) -> MemberName {
    MemberName {
        user: uid.to_string(),
        account: account.into(),
        partition: None,
    }
}

pub fn member(uid: u32, account: &str, terms: TermsUpdate) -> AccountEdit {
    AccountEdit::Member(member_name(uid, account), IfExists::Change, terms)
}

pub fn qos(name: &str, text: &str) -> AccountEdit {
    let update = QosUpdate {
        limits: limits(text),
        ..QosUpdate::default()
    };
    AccountEdit::Qos(name.into(), IfExists::Change, update)
}

pub fn shares(count: u32) -> TermsUpdate {
    TermsUpdate {
        shares: Some(Shares::Own(count)),
        ..TermsUpdate::default()
    }
}
