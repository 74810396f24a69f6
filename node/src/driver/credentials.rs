//! Who is behind a socket, and acting with that user's rights.
//!
//! The C library would change the ids of every thread, so these are the kernel's own calls.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use banyan_sched::User;
use nix::errno::Errno;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Uid, getegid, geteuid, getgroups};
use syscalls::{Sysno, syscall};

/// The most groups of a client. Each of its jobs stores them.
const MAX_GROUPS: usize = 4096;
/// Leaves an id as it is.
const KEEP: u32 = u32::MAX;

/// The ids that the other end had when it connected, without a name.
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

/// The login name, or else the number. It may wait for a directory service.
pub fn name_of(uid: u32) -> String {
    let known = nix::unistd::User::from_uid(Uid::from_raw(uid))
        .ok()
        .flatten();
    known.map_or_else(|| uid.to_string(), |user| user.name)
}

/// Whether it is not this process's own user.
pub fn is_other(user: &User) -> bool {
    user.uid != geteuid().as_raw()
}

/// Gives the user something that this process has made, so that a task can open it again by name.
pub fn hand_over(file: impl AsFd, user: &User) -> io::Result<()> {
    match is_other(user) {
        true => std::os::unix::fs::fchown(file, Some(user.uid), None),
        false => Ok(()),
    }
}

/// Makes a forked child that user for good. It uses neither the heap nor the C library.
pub fn assume(user: &User) -> Result<(), syscalls::Errno> {
    // SAFETY: without a name, the request takes no pointer. It fails where there are no keyrings.
    let _ = unsafe { syscall!(Sysno::keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0) };
    set_groups(&user.groups)?;
    set_ids(Sysno::setresgid, [user.gid; 3])?;
    set_ids(Sysno::setresuid, [user.uid; 3])
}

/// Does `work` with the user's rights, on this thread alone, which must start no other meanwhile.
/// The real ids stay, so the user cannot signal it.
pub fn act_as<T>(user: &User, work: impl FnOnce() -> T) -> io::Result<T> {
    if !is_other(user) {
        return Ok(work());
    }
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let groups = Vec::from_iter(getgroups()?.iter().map(|group| group.as_raw()));
    let failed = |errno: syscalls::Errno| io::Error::from_raw_os_error(errno.into_raw());
    set_groups(&user.groups).map_err(failed)?;
    let outcome = set_ids(Sysno::setresgid, [KEEP, user.gid, KEEP])
        .and_then(|()| set_ids(Sysno::setresuid, [KEEP, user.uid, KEEP]))
        .map(|()| work());
    set_ids(Sysno::setresuid, [KEEP, uid, KEEP])
        .and_then(|()| set_ids(Sysno::setresgid, [KEEP, gid, KEEP]))
        .and_then(|()| set_groups(&groups))
        .expect("a thread can always return to its real ids");
    outcome.map_err(failed)
}

fn set_groups(groups: &[u32]) -> Result<(), syscalls::Errno> {
    // SAFETY: the pointer and length are those of `groups`.
    unsafe { syscall!(Sysno::setgroups, groups.len(), groups.as_ptr()) }.map(drop)
}

fn set_ids(call: Sysno, [real, effective, saved]: [u32; 3]) -> Result<(), syscalls::Errno> {
    // The kernel would take an id that is all ones for none, and leave the process root.
    if effective == KEEP {
        return Err(syscalls::Errno::EINVAL);
    }
    // SAFETY: the call takes no pointer.
    unsafe { syscall!(call, real, effective, saved) }.map(drop)
}
