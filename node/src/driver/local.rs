//! Unix sockets that carry frames: to clients, and between agent and keeper.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use banyan_overlay::framed::{Backlog, ReadError, Reader};
use bytes::Bytes;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::Error;

/// The room in a `sockaddr_un`, less the closing NUL.
pub(super) const MAX_SOCKET_PATH_BYTES: usize = 107;
/// The keeper's socket in the state directory.
pub(super) const KEEPER_SOCKET: &str = "keeper.sock";
/// The keeper's standard error in the state directory.
pub(super) const KEEPER_LOG: &str = "keeper.log";
/// How much may wait to be sent between an agent and its keeper. More is dropped.
pub const MAX_KEEPER_QUEUE_BYTES: usize = 32 << 20;
/// How long the last frames of a connection have to leave.
const LINGER: Duration = Duration::from_secs(10);
/// The pause after a failed `accept`, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Listens at `path`, in place of a socket on which the caller knows that nobody listens.
pub(super) fn bind(path: &Path, mode: u32) -> Result<UnixListener, Error> {
    let failed = Error::file("create the socket", path);
    match fs::symlink_metadata(path) {
        Ok(found) if found.file_type().is_socket() => fs::remove_file(path).map_err(&failed)?,
        Ok(_) => return Err(Error::NotASocket(path.into())),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(failed(error)),
    }
    let listener = UnixListener::bind(path).map_err(&failed)?;
    listener.set_nonblocking(true).map_err(&failed)?;
    fs::set_permissions(path, Permissions::from_mode(mode)).map_err(&failed)?;
    Ok(listener)
}

/// The next connection, and the uid behind it. Cancelling this loses nothing.
pub(super) async fn accept(listener: &tokio::net::UnixListener) -> (UnixStream, u32) {
    loop {
        let accepted = listener.accept().await;
        match accepted.and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream))) {
            Ok((uid, stream)) => return (stream, uid),
            Err(error) => {
                tracing::warn!("cannot accept a local connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Carries frames both ways, until the other end closes or the backlog's outbox is dropped.
pub(super) async fn converse<T>(
    mut stream: UnixStream,
    backlog: Backlog,
    max_frame_bytes: usize,
    inbox: &mpsc::Sender<T>,
    wrap: impl Fn(Bytes) -> T,
) {
    let (reading, mut writing) = stream.split();
    let released = backlog.released();
    tokio::select! {
        outcome = Reader::new(reading, max_frame_bytes).forward(inbox, wrap) => {
            if let Err(error @ ReadError::Oversized { .. }) = outcome {
                tracing::warn!("closed a local connection: {error}");
            }
        }
        // After a failed write, what the other end said last is still to be read.
        Ok(()) = backlog.write_to(&mut writing) => {}
        () = async { released.await; tokio::time::sleep(LINGER).await } => {}
    }
}
