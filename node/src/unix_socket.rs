//! Unix sockets that carry frames: to clients, and between agent and keeper.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use banyan_quic::framed::{FrameWriter, ReadError, Reader};
use bytes::Bytes;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::Error;

/// The room in a `sockaddr_un`, less the closing NUL.
pub(crate) const MAX_SOCKET_PATH_BYTES: usize = 107;
/// The keeper's socket in the state directory.
pub(crate) const KEEPER_SOCKET: &str = "keeper.sock";
/// The file in the state directory that gets the keeper's standard error.
pub(crate) const KEEPER_LOG: &str = "keeper.log";
/// How long a closing connection may take to send its last frames.
const LINGER: Duration = Duration::from_secs(10);
/// The pause after a failed `accept`, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Listens at `path`, and replaces any socket file there. The caller must know that nobody listens on it.
pub(crate) fn bind(path: &Path, mode: u32) -> Result<UnixListener, Error> {
    let failed = Error::file("create the socket", path);
    match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.file_type().is_socket() => {
            fs::remove_file(path).map_err(&failed)?
        }
        Ok(_) => return Err(Error::NotASocket(path.into())),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(failed(error)),
    }
    let listener = UnixListener::bind(path).map_err(&failed)?;
    listener.set_nonblocking(true).map_err(&failed)?;
    fs::set_permissions(path, Permissions::from_mode(mode)).map_err(&failed)?;
    Ok(listener)
}

/// The next connection, and the uid of its peer. Cancelling this loses nothing.
pub(crate) async fn accept(listener: &tokio::net::UnixListener) -> (UnixStream, u32) {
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

/// Carries frames both ways, until the other end closes or the sender that feeds `frame_writer` is dropped.
/// In the second case, the queued frames get up to [`LINGER`] to be sent.
pub(crate) async fn exchange_frames<T>(
    mut stream: UnixStream,
    frame_writer: FrameWriter,
    max_frame_bytes: usize,
    inbox: &mpsc::Sender<T>,
    wrap: impl Fn(Bytes) -> T,
) {
    let (reading, mut writing) = stream.split();
    let sender_dropped = frame_writer.sender_dropped();
    tokio::select! {
        outcome = Reader::new(reading, max_frame_bytes).forward(inbox, wrap) => {
            if let Err(error @ ReadError::Oversized { .. }) = outcome {
                tracing::warn!("closed a local connection: {error}");
            }
        }
        // A failed write does not end the exchange, as the other end's last frames are still to be read.
        Ok(()) = frame_writer.write_to(&mut writing) => {}
        () = async { sender_dropped.await; tokio::time::sleep(LINGER).await } => {}
    }
}
