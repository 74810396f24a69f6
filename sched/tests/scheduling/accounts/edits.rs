//! Which edits are refused, and who may make them.

use super::*;

fn coordinator(account: &str, uid: u32) -> AccountEdit {
    AccountEdit::Coordinator {
        account: account.into(),
        user: uid.to_string(),
        is_coordinator: true,
    }
}

#[test]
fn a_bad_edit_is_named_and_nothing_changes() {
    let mut cluster = lab(&[1], "");
    cluster.edit(&[account("lab/team", terms("")), qos("high", "")]);
    cluster.submit(tasks(1));
    let listed = |cluster: &Cluster| {
        Vec::from_iter(cluster.table.associations(AssociationId(0), cluster.now))
    };
    let before = listed(&cluster);
    let default_qos = TermsUpdate {
        default_qos: Some("high".into()),
        ..TermsUpdate::default()
    };
    for (edit, cause) in [
        (
            account("nowhere/x", terms("")),
            "there is no account \"nowhere\"",
        ),
        (account("a b", terms("")), "is not a name"),
        (account("team/lab", terms("")), "cannot go below itself"),
        (account("lab/root", terms("")), "cannot go below itself"),
        (
            account("lab", terms("account_jobs=1")),
            "only a QOS can have",
        ),
        (account("lab", granting("low")), "there is no QOS \"low\""),
        (account("lab", default_qos), "could not use its default QOS"),
        (
            qos("high", "user_cpu_minutes=1"),
            "only an account or a member can have",
        ),
        (AccountEdit::RemoveAccount("lab".into()), "is not empty"),
        (
            AccountEdit::RemoveAccount("root".into()),
            "cannot be removed",
        ),
        (
            AccountEdit::RemoveMember(member_name(1, "lab")),
            "has 1 unended job",
        ),
        (
            AccountEdit::RemoveMember(member_name(1, "team")),
            "is no member",
        ),
        (AccountEdit::RemoveQos("normal".into()), "cannot be removed"),
        (
            AccountEdit::Member(member_name(1, "lab"), IfExists::Refuse, terms("")),
            "already",
        ),
    ] {
        let refusal = cluster
            .try_edit(0, &[account("new", terms("")), edit])
            .unwrap_err();
        assert!(
            refusal.index == 1 && refusal.message.contains(cause),
            "{refusal:?}"
        );
        assert_eq!(listed(&cluster), before);
    }
}

#[test]
fn a_coordinator_manages_only_what_is_below_and_grants_no_more_than_it_has() {
    let mut cluster = lab(&[1], "user_jobs=5");
    cluster.edit(&[
        qos("high", ""),
        qos("top", ""),
        account("lab", granting("high")),
        account("other", terms("")),
        coordinator("lab", 1),
    ]);
    for (uid, edit, is_allowed) in [
        (
            1,
            account("lab/team", terms("group_cpus=9 user_jobs=5")),
            true,
        ),
        (1, member(3, "team", granting("high")), true),
        (1, coordinator("team", 2), true),
        (2, member(4, "team", terms("")), true),
        (2, AccountEdit::RemoveMember(member_name(4, "team")), true),
        (2, member(4, "lab", terms("")), false),
        (2, account("team", terms("group_cpus=99")), false),
        (1, account("lab", terms("user_jobs=1")), false),
        (1, account("new", terms("")), false),
        (1, account("lab/other", terms("")), false),
        (1, account("other/team", terms("")), false),
        (1, member(1, "lab", terms("user_jobs=6")), false),
        (1, member(1, "lab", granting("top")), false),
        (1, member(1, "other", terms("")), false),
        (1, coordinator("lab", 3), false),
        (1, qos("high", "user_jobs=99"), false),
        (
            1,
            AccountEdit::ResetUsage(UsageOwner::Account("team".into())),
            false,
        ),
    ] {
        let denial = cluster
            .try_edit(uid, std::slice::from_ref(&edit))
            .map_err(|refusal| refusal.is_denied);
        assert_eq!(
            denial,
            if is_allowed { Ok(()) } else { Err(true) },
            "{edit:?}"
        );
    }
}

#[test]
fn adding_a_user_under_another_spelling_hides_none_of_the_users_accounts() {
    let mut cluster = lab(&[1], "");
    let by_name = MemberName {
        user: cluster.user().name,
        ..member_name(1, "root")
    };
    cluster.edit(&[AccountEdit::Member(by_name, IfExists::Refuse, terms(""))]);
    cluster.submit(tasks(1));
    assert_eq!(cluster.association("lab", Some(1)).load.submitted, 1);
}

#[test]
fn a_coordinator_cannot_take_shares_from_other_accounts() {
    let mut cluster = lab(&[1], "");
    let shares = |shares| TermsUpdate {
        shares: Some(shares),
        ..TermsUpdate::default()
    };
    cluster.edit(&[
        account("lab", shares(Shares::Parent)),
        account("lab/team", terms("")),
        coordinator("lab", 1),
    ]);
    for edit in [
        member(1, "lab", shares(Shares::Own(99))),
        account("team", shares(Shares::Parent)),
        account("lab/new", terms("")),
    ] {
        assert!(cluster.try_edit(1, &[edit]).unwrap_err().is_denied);
    }
    cluster
        .try_edit(
            1,
            &[
                member(3, "lab", terms("")),
                member(1, "team", shares(Shares::Own(99))),
            ],
        )
        .unwrap();
}

#[test]
fn a_coordinator_cannot_fill_the_tree() {
    let mut cluster = lab(&[1], "");
    cluster.edit(&[
        coordinator("lab", 1),
        account("lab/team", terms("")),
        coordinator("team", 2),
    ]);
    let flood = Vec::from_iter((100..10_095).map(|uid| member(uid, "team", terms(""))));
    assert!(
        cluster
            .try_edit(2, &flood)
            .unwrap_err()
            .message
            .ends_with("below account \"lab\"")
    );
}

#[test]
fn a_member_inherits_qos_and_has_a_default_account() {
    let mut cluster = lab(&[4], "");
    let only = |qos: &str| TermsUpdate {
        qos: vec![QosChange::Clear, QosChange::Grant(qos.into())],
        ..TermsUpdate::default()
    };
    cluster.edit(&[
        qos("high", ""),
        qos("low", ""),
        account("lab", granting("high")),
        account("arts", only("low")),
        member(1, "arts", terms("")),
    ]);
    cluster.edit(&[member(
        2,
        "lab",
        TermsUpdate {
            qos: vec![QosChange::Revoke("normal".into())],
            ..TermsUpdate::default()
        },
    )]);
    assert_eq!(cluster.association("lab", Some(1)).qos, ["high", "normal"]);
    assert_eq!(cluster.association("lab", Some(2)).qos, ["high"]);
    let default = AccountEdit::User {
        name: "1".into(),
        default_account: Some("Arts".into()),
        default_wckey: Some("paint".into()),
        is_operator: None,
    };
    assert!(
        cluster
            .try_edit(2, std::slice::from_ref(&default))
            .unwrap_err()
            .is_denied
    );
    cluster.try_edit(1, &[default]).unwrap();
    let id = cluster.submit(tasks(1));
    let labels = &cluster.table.get(id).unwrap().1.spec.labels;
    assert_eq!(Vec::from_iter(labels.texts()), ["arts", "low", "paint"]);
    cluster.edit(&[account("arts", only("high"))]);
    assert_eq!(cluster.pass(), []);
    assert!(
        cluster
            .restriction(id)
            .ends_with("may not use QOS \"low\", only \"high\"")
    );
}
