//! One connection to an agent: frames, the greeting, and noticing that the agent is silent.

use std::future::poll_fn;
use std::io;
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use banyan_base::cbor;
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::net::UnixStream;
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::Error;
use crate::message::{FromClient, HEARTBEAT, MAX_FRAME_BYTES, PROTOCOL, ToClient};

/// How many heartbeats an agent may miss before the client looks for another.
const MISSED_HEARTBEATS: u32 = 3;
/// With this many bytes queued for the agent, stream messages are dropped. They are resent anyway.
const MAX_UNSENT_BYTES: usize = 4 << 20;

/// Why connecting to a socket failed.
pub(super) enum ConnectError {
    /// No agent is there now.
    Absent(io::Error),
    /// An agent is there, and trying again would not help.
    Rejected(Error),
}

/// A connection to an agent that has sent its greeting.
pub(super) struct Connection {
    frames: Framed<UnixStream, LengthDelimitedCodec>,
    /// Fires once per heartbeat period. Silence is counted in firings of this timer and not in elapsed time,
    /// so that a pause of the client itself, however long, counts as only one missed heartbeat.
    tick: Pin<Box<Sleep>>,
    silent_ticks: u32,
}

impl Connection {
    /// Connects, and waits for the greeting however long it takes.
    pub(super) async fn open(socket: &Path) -> Result<Self, ConnectError> {
        let stream = UnixStream::connect(socket)
            .await
            .map_err(ConnectError::Absent)?;
        let frames = LengthDelimitedCodec::builder()
            .max_frame_length(MAX_FRAME_BYTES)
            .new_framed(stream);
        let mut connection = Self {
            frames,
            tick: Box::pin(sleep(HEARTBEAT)),
            silent_ticks: 0,
        };
        match poll_fn(|cx| connection.poll_frame(cx)).await {
            Some(ToClient::Greeting {
                protocol: PROTOCOL, ..
            }) => Ok(connection),
            Some(ToClient::Greeting { protocol, node }) => {
                Err(ConnectError::Rejected(Error::Protocol { node, protocol }))
            }
            Some(ToClient::Refusal(reason)) => {
                Err(ConnectError::Rejected(Error::NotServed(reason)))
            }
            _ => Err(ConnectError::Absent(io::Error::other(
                "the connection ended without a greeting",
            ))),
        }
    }

    /// The process id of the agent.
    pub(super) fn agent_pid(&self) -> Option<i32> {
        let credentials = self.frames.get_ref().peer_cred().ok()?;
        credentials.pid().filter(|&pid| pid > 0)
    }

    /// Queues a message, which is sent during [`Self::poll_frame`].
    pub(super) fn send(&mut self, message: &FromClient) {
        let is_backlogged = self.frames.write_buffer().len() > MAX_UNSENT_BYTES;
        if !(is_backlogged && matches!(message, FromClient::Stream(..))) {
            // This fails only for an oversized frame, and `Client::begin` has already checked the size of
            // each call.
            let _ = self.frames.start_send_unpin(cbor::encode(message));
        }
    }

    /// Sends what is queued, without reading.
    pub(super) async fn flush(&mut self) {
        let _ = SinkExt::<Bytes>::flush(&mut self.frames).await;
    }

    /// The next frame, or `None` once the connection is closed or broken.
    pub(super) fn poll_frame(&mut self, cx: &mut Context) -> Poll<Option<ToClient>> {
        // An agent that has stopped reading may still have sent a last reply. So write errors are ignored,
        // and only the read side decides that the connection has ended.
        let _ = SinkExt::<Bytes>::poll_flush_unpin(&mut self.frames, cx);
        let frame = ready!(self.frames.poll_next_unpin(cx)).and_then(Result::ok);
        self.silent_ticks = 0;
        Poll::Ready(frame.and_then(|frame| cbor::decode(&frame).ok()))
    }

    /// Ready while the agent has been silent for too long.
    pub(super) fn poll_silence(&mut self, cx: &mut Context) -> Poll<()> {
        while self.silent_ticks <= MISSED_HEARTBEATS {
            ready!(self.tick.as_mut().poll(cx));
            self.tick.as_mut().reset(Instant::now() + HEARTBEAT);
            self.silent_ticks += 1;
        }
        Poll::Ready(())
    }
}
