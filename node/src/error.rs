//! Why an agent or a keeper could not start, or had to stop.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use crate::unix_socket::MAX_SOCKET_PATH_BYTES;

/// Displays as one sentence that names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error(
        "the key file {0} does not exist; copy it from another node, or make the cluster's first with `banyan keygen`"
    )]
    KeyMissing(PathBuf),
    #[error(
        "the key file {0} does not hold a key, which is one line of 64 hexadecimal digits; copy it again from another node"
    )]
    KeyMalformed(PathBuf),
    #[error("the key file {0} is open to other users; give it the permissions 0600 with chmod")]
    KeyExposed(PathBuf),
    #[error("{0} already exists, and a key is never overwritten; name another file")]
    KeyExists(PathBuf),
    #[error(
        "the UDP address {0} is already in use; stop what uses it, or choose another port with --listen"
    )]
    PortInUse(SocketAddr),
    #[error("cannot listen on {0}: {1}; choose another address with --listen")]
    Listen(SocketAddr, io::Error),
    #[error(
        "the state directory {0} is in use by another agent; stop that agent, or choose another with --state-dir"
    )]
    StateDirInUse(PathBuf),
    #[error(
        "the state directory {0} is too long for the sockets in it, whose paths have at most {MAX_SOCKET_PATH_BYTES} bytes; choose a shorter one"
    )]
    StateDirTooLong(PathBuf),
    #[error(
        "the path {0} is too long for a socket, which allows {MAX_SOCKET_PATH_BYTES} bytes; choose a shorter one"
    )]
    SocketPathTooLong(PathBuf),
    #[error(
        "the socket {0} is in use by another agent; stop that agent, or choose another with --socket"
    )]
    SocketInUse(PathBuf),
    #[error("{0} exists and is not a socket; remove it, or choose another path")]
    NotASocket(PathBuf),
    #[error("{0} has format {1}, which is newer than this release reads; run a newer banyan")]
    NewerFormat(PathBuf, u32),
    #[error("{0} is damaged ({1}); empty its directory, and the agent joins anew")]
    Damaged(PathBuf, String),
    #[error(
        "this banyan was built without hwloc, which --topology needs; install libhwloc-dev, and build it with `cargo install --path tools --features hwloc`"
    )]
    NoHwloc,
    #[error("{0} is not an XML file that hwloc can load; write one with `lstopo FILE.xml`")]
    TopologyMalformed(PathBuf),
    #[error("a keeper is started by its agent, not by hand; run `banyan agent`")]
    KeeperStartedByHand,
    #[error(
        "this node's keeper speaks protocol {0}, which this release does not; run the keeper's release until the node's jobs have ended"
    )]
    KeeperProtocol(u32),
    #[error("cannot {0} {1}: {2}")]
    File(&'static str, PathBuf, #[source] io::Error),
    #[error("cannot {0}: {1}")]
    System(&'static str, #[source] io::Error),
    #[error(transparent)]
    Log(#[from] banyan_disk::Error),
    #[error("{0}")]
    Stopped(String),
}

impl Error {
    /// Makes the argument of `map_err` for a failed `action` on `path`.
    pub(crate) fn file(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::File(action, path.into(), source)
    }

    /// Makes the argument of `map_err` for an `action` that the system refused.
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |source| Self::System(action, source.into())
    }
}
