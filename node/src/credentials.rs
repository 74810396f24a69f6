//! Identifies the user at the other end of a socket, and acts with a user's rights.
//!
//! Ids are changed by raw system calls, because the C library's wrappers change them for every thread.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use banyan_sched::User;
use nix::errno::Errno;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Uid, getegid, geteuid, getgroups};
use syscalls::{Sysno, syscall};

/// The most groups that a client's user may be in. The list is stored with each job that the client submits.
const MAX_GROUPS: usize = 4096;
/// Tells `setresuid` and `setresgid` to leave an id as it is.
const UNCHANGED_ID: u32 = u32::MAX;

/// The ids that the socket's peer had when it connected. The name is left empty.
pub fn of_peer(socket: &impl AsFd) -> io::Result<User> {
    let ids = getsockopt(socket, sockopt::PeerCredentials)?;
    let mut groups = [0u32; MAX_GROUPS];
    let mut bytes = size_of_val(&groups) as libc::socklen_t;
    // SAFETY: the pointer and length are those of `groups`.
    let outcome = Errno::result(unsafe {
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERGROUPS,
            groups.as_mut_ptr().cast(),
            &mut bytes,
        )
    });
    if outcome == Err(Errno::ERANGE) {
        return Err(io::Error::other(format!(
            "you are in more than {MAX_GROUPS} groups"
        )));
    }
    outcome?;
    Ok(User {
        uid: ids.uid(),
        name: String::new(),
        gid: ids.gid(),
        groups: groups[..bytes as usize / size_of::<u32>()].into(),
    })
}

/// The login name, or else the uid as text. This may block on a directory service.
pub fn name_of(uid: u32) -> String {
    let known = nix::unistd::User::from_uid(Uid::from_raw(uid))
        .ok()
        .flatten();
    known.map_or_else(|| uid.to_string(), |user| user.name)
}

/// Whether `user` differs from this process's effective user.
pub fn is_other_user(user: &User) -> bool {
    user.uid != geteuid().as_raw()
}

/// Makes the user the owner of a pipe or terminal, so that a task can reopen it by a name such as
/// `/dev/stdout`.
pub fn chown_to(file: impl AsFd, user: &User) -> io::Result<()> {
    match is_other_user(user) {
        true => std::os::unix::fs::fchown(file, Some(user.uid), None),
        false => Ok(()),
    }
}

/// Switches a forked child to this user permanently. It uses neither the heap nor the C library.
pub fn become_user(user: &User) -> Result<(), syscalls::Errno> {
    // SAFETY: with a null name, the call follows no pointer. It fails on a kernel without keyrings.
    let _ = unsafe { syscall!(Sysno::keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0) };
    set_groups(&user.groups)?;
    set_ids(Sysno::setresgid, [user.gid; 3])?;
    set_ids(Sysno::setresuid, [user.uid; 3])
}

/// Runs `work` with the user's rights on this thread alone. `work` must not start another thread. Only the
/// effective ids change, so the user cannot signal the process.
pub fn act_as<T>(user: &User, work: impl FnOnce() -> T) -> io::Result<T> {
    if !is_other_user(user) {
        return Ok(work());
    }
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let groups = Vec::from_iter(getgroups()?.iter().map(|group| group.as_raw()));
    let failed = |errno: syscalls::Errno| io::Error::from_raw_os_error(errno.into_raw());
    set_groups(&user.groups).map_err(failed)?;
    let outcome = set_ids(Sysno::setresgid, [UNCHANGED_ID, user.gid, UNCHANGED_ID])
        .and_then(|()| set_ids(Sysno::setresuid, [UNCHANGED_ID, user.uid, UNCHANGED_ID]))
        .map(|()| work());
    set_ids(Sysno::setresuid, [UNCHANGED_ID, uid, UNCHANGED_ID])
        .and_then(|()| set_ids(Sysno::setresgid, [UNCHANGED_ID, gid, UNCHANGED_ID]))
        .and_then(|()| set_groups(&groups))
        .expect("a thread can always return to its real ids");
    outcome.map_err(failed)
}

fn set_groups(groups: &[u32]) -> Result<(), syscalls::Errno> {
    // SAFETY: the pointer and length are those of `groups`.
    unsafe { syscall!(Sysno::setgroups, groups.len(), groups.as_ptr()) }.map(drop)
}

fn set_ids(call: Sysno, [real, effective, saved]: [u32; 3]) -> Result<(), syscalls::Errno> {
    // The kernel would read an id of all ones as "unchanged", and the process would stay root.
    if effective == UNCHANGED_ID {
        return Err(syscalls::Errno::EINVAL);
    }
    // SAFETY: the call takes no pointer.
    unsafe { syscall!(call, real, effective, saved) }.map(drop)
}
