//! One open connection and its three channels.
//!
//! The control channel is the two-way stream that the handshake opened, the bulk channel is a one-way stream
//! from each end, and the datagram channel is QUIC's datagrams. To close, one end finishes its control
//! stream. The other end closes the connection once it has read to the end of that stream, so that the last
//! frames are not lost.

use std::future::pending;
use std::time::Duration;

use banyan_base::cbor::MAX_FRAME_BYTES;
use banyan_overlay::net::{Channel, CloseCause, ConnectionId, Event, MAX_QUEUED_BYTES};
use bytes::Bytes;
use quinn::{Connection, ConnectionError, RecvStream, SendStream, VarInt};

use crate::framed::{self, FrameSender, FrameWriter, ReadError, Reader};
use crate::handshake::{Authenticated, other_cause};
use crate::{ConnectionReport, Reports, canonical};

/// How long a closing connection stays open, so that its last control frames can arrive.
const LINGER: Duration = Duration::from_secs(1);
/// The QUIC error code of every close, except a close for a wrong key.
pub(crate) const NORMAL_CLOSE: VarInt = VarInt::from_u32(0);
const BULK_PRIORITY: i32 = -1;

/// The sending side of a connection. Dropping it closes the connection, after the queued control frames.
pub(crate) struct Channels {
    connection: Connection,
    control: FrameSender,
    bulk: FrameSender,
}

impl Channels {
    pub fn send(&self, channel: Channel, frame: Bytes) {
        match channel {
            Channel::Control => {
                if self.control.push(frame, MAX_QUEUED_BYTES).is_err() {
                    self.connection.close(NORMAL_CLOSE, b"too slow a reader");
                }
            }
            // These two channels may lose frames.
            Channel::Bulk => _ = self.bulk.push(frame, MAX_QUEUED_BYTES),
            Channel::Datagram => _ = self.connection.send_datagram(frame),
        }
    }
}

/// Runs one connection: tells the `Transport` that it is open, sends and receives its frames, and tells the
/// `Transport` when it has closed.
pub(crate) async fn serve(id: ConnectionId, authenticated: Authenticated, reports: &Reports) {
    let Authenticated {
        connection,
        peer,
        link_key,
        control: (mut send, mut receive),
    } = authenticated;
    let (control, control_writer) = framed::queue();
    let (bulk, bulk_writer) = framed::queue();
    let channels = Channels {
        connection: connection.clone(),
        control,
        bulk,
    };
    let address = canonical(connection.remote_address());
    let event = match link_key {
        Some(key) => Event::LinkConnected(id, address, key),
        None => Event::Connected {
            connection: id,
            peer,
            address,
        },
    };
    let connected = ConnectionReport::Connected(event, channels);
    if reports.send(connected).await.is_err() {
        return;
    }

    let sender_dropped = control_writer.sender_dropped();
    // Only the reader of the control stream returns when the connection ends, so the end is reported after
    // all control frames. The other readers and the writers never return for that reason: they wait until
    // this `select!` drops them.
    let outcome = tokio::select! {
        outcome = read(&mut receive, reports, id) => outcome,
        error = read_bulk(&connection, reports, id) => Err(error),
        () = read_datagrams(&connection, reports, id) => Ok(()),
        () = write_control(&mut send, control_writer) => Ok(()),
        () = write_bulk(&connection, bulk_writer) => Ok(()),
        () = async { sender_dropped.await; tokio::time::sleep(LINGER).await } => Ok(()),
    };
    let cause = close_cause(&connection, outcome);
    connection.close(NORMAL_CLOSE, b"");
    let closed = ConnectionReport::Event(Event::Closed(id, cause));
    let _ = reports.send(closed).await;
}

fn close_cause(connection: &Connection, outcome: Result<(), ReadError>) -> CloseCause {
    match (outcome, connection.close_reason()) {
        (Ok(()), _) => other_cause("closed by peer"),
        (Err(error @ ReadError::Oversized { .. }), _) => {
            let address = connection.remote_address();
            tracing::warn!("closed the connection with {address}: {error}");
            other_cause(error)
        }
        (Err(_), Some(ConnectionError::LocallyClosed)) => other_cause("too much waited to be sent"),
        (Err(_), Some(reason)) => other_cause(reason),
        (Err(error), None) => other_cause(error),
    }
}

async fn read(
    stream: &mut RecvStream,
    reports: &Reports,
    id: ConnectionId,
) -> Result<(), ReadError> {
    let reader = Reader::new(stream, MAX_FRAME_BYTES);
    let report = |frame| frame_report(id, frame);
    reader.forward(reports, report).await
}

fn frame_report(id: ConnectionId, frame: Bytes) -> ConnectionReport {
    ConnectionReport::Event(Event::Frame(id, frame))
}

async fn read_bulk(connection: &Connection, reports: &Reports, id: ConnectionId) -> ReadError {
    if let Ok(mut stream) = connection.accept_uni().await
        && let Err(error @ ReadError::Oversized { .. }) = read(&mut stream, reports, id).await
    {
        return error;
    }
    pending().await
}

async fn read_datagrams(connection: &Connection, reports: &Reports, id: ConnectionId) {
    while let Ok(datagram) = connection.read_datagram().await {
        let _ = reports.send(frame_report(id, datagram)).await;
    }
    pending().await
}

async fn write_control(stream: &mut SendStream, writer: FrameWriter) {
    if writer.write_to(stream).await.is_ok() {
        let _ = stream.finish();
    }
    pending().await
}

async fn write_bulk(connection: &Connection, writer: FrameWriter) {
    // The other end learns of the stream only when the first frame is sent on it.
    if let Ok(mut stream) = connection.open_uni().await {
        let _ = stream.set_priority(BULK_PRIORITY);
        let _ = writer.write_to(&mut stream).await;
    }
    pending().await
}
