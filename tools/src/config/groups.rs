//! The Unix groups that the settings name. Parsing a file never asks the directory service. Their ids are
//! looked up afterwards, by the commands that hand the settings to an instance.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use banyan_sched::Group;

/// How long a command waits for the directory service to give the ids of groups.
pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_NAME_BYTES: usize = 128;

/// Parses a group's name or gid. A name may contain spaces, as those from Active Directory do.
pub fn parse(name: &str) -> Result<Group, String> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
        return Err(format!("\"{name:.64}\" is not a group's name or gid"));
    }
    Ok(Group {
        name: name.into(),
        gid: name.parse().ok(),
    })
}

/// Fills in the missing gids, and waits at most `timeout` for all of them. The error is about the first group
/// that is left without one.
pub fn resolve<'a>(
    groups: impl IntoIterator<Item = &'a mut Group>,
    timeout: Duration,
) -> Result<(), String> {
    let look_up =
        |name: &str| Ok(nix::unistd::Group::from_name(name)?.map(|group| group.gid.as_raw()));
    resolve_with(groups, timeout, look_up)
}

fn resolve_with<'a>(
    groups: impl IntoIterator<Item = &'a mut Group>,
    timeout: Duration,
    look_up: fn(&str) -> nix::Result<Option<u32>>,
) -> Result<(), String> {
    let unresolved = Vec::from_iter(groups.into_iter().filter(|group| group.gid.is_none()));
    let names = BTreeSet::from_iter(unresolved.iter().map(|group| group.name.clone()));
    if names.is_empty() {
        return Ok(());
    }
    // A lookup cannot be interrupted, so a thread that takes too long is left behind.
    let (sender, receiver) = mpsc::channel();
    let look_up_all =
        move || (names.into_iter()).try_for_each(|name| sender.send((look_up(&name), name)));
    (std::thread::Builder::new().spawn(look_up_all))
        .map_err(|error| format!("cannot look up the groups: {error}"))?;
    let (deadline, mut answers) = (Instant::now() + timeout, BTreeMap::new());
    while let Ok((answer, name)) =
        receiver.recv_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        answers.insert(name, answer);
    }
    let mut outcome = Ok(());
    for group in unresolved {
        let name = &group.name;
        let fault = match answers.get(name) {
            Some(&Ok(Some(gid))) => {
                group.gid = Some(gid);
                continue;
            }
            Some(Ok(None)) => format!("there is no group {name:?} on this node"),
            Some(Err(errno)) => format!("cannot look up the group {name:?}: {}", errno.desc()),
            None => format!("the directory service has not answered about the group {name:?}"),
        };
        outcome = outcome.and(Err(fault));
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_that_is_unknown_or_gets_no_answer_leaves_the_others_resolved() {
        let look_up = |name: &str| match name {
            "admins" => Ok(Some(10)),
            "stuck" => loop {
                std::thread::park();
            },
            _ => Ok(None),
        };
        let resolve = |names: [&str; 3], timeout| {
            let mut groups = names.map(|name| parse(name).unwrap());
            let fault = resolve_with(&mut groups, timeout, look_up).unwrap_err();
            let gids = groups.map(|group| group.gid);
            (fault, gids)
        };
        let (fault, gids) = resolve(["absent", "admins", "7"], Duration::from_secs(60));
        assert_eq!(fault, "there is no group \"absent\" on this node");
        assert_eq!(gids, [None, Some(10), Some(7)]);
        let (fault, gids) = resolve(["stuck", "8", "7"], Duration::from_millis(10));
        assert!(fault.contains("has not answered about the group \"stuck\""));
        assert_eq!(gids, [None, Some(8), Some(7)]);
    }
}
