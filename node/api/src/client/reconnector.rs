//! Keeps a client connected to some agent while agents die, stop or restart.

use std::future::poll_fn;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::Error;
use super::connection::Connection;
use super::dial::{IfNoAgent, dial};
use crate::message::{FromClient, ToClient};

/// A connection is unanswered if it closes with no frame after the greeting. The client gives up after more
/// than `sockets.len() + MAX_UNANSWERED_CONNECTIONS` of them in a row.
const MAX_UNANSWERED_CONNECTIONS: usize = 8;

pub(super) enum ReconnectorEvent {
    /// There is a new connection. Its agent knows nothing of what was sent before.
    Connected,
    Frame(ToClient),
}

/// Holds the connection to one agent, and dials the next socket when that agent closes it or falls silent.
pub(super) struct Reconnector {
    sockets: Arc<[PathBuf]>,
    /// The index of the socket to dial first.
    next: usize,
    pub(super) if_no_agent: IfNoAgent,
    /// A silent connection is kept while another is being dialled, as its agent may only be slow.
    current: Option<Connection>,
    dial: Option<BoxFuture<'static, Result<(usize, Connection), Error>>>,
    /// The previous connection. Closing a connection cancels its foreground job, so a silent one stays open
    /// until the instance has answered on the new one.
    replaced: Option<Connection>,
    /// How many connections have been made.
    connections: u32,
    unanswered_connections: usize,
}

impl Reconnector {
    /// `sockets` must not be empty.
    pub(super) fn new(sockets: Vec<PathBuf>) -> Self {
        Self {
            sockets: sockets.into(),
            next: 0,
            if_no_agent: IfNoAgent::Fail,
            current: None,
            dial: None,
            replaced: None,
            connections: 0,
            unanswered_connections: 0,
        }
    }

    /// Queues a message, or drops it if there is no connection.
    pub(super) fn send(&mut self, message: &FromClient) {
        if let Some(connection) = &mut self.current {
            connection.send(message);
        }
    }

    /// Sends the queued messages now. Otherwise they are sent during [`Self::poll`].
    pub(super) async fn flush(&mut self) {
        if let Some(connection) = &mut self.current {
            connection.flush().await;
        }
    }

    /// The serial number of the latest connection, counted from 0.
    pub(super) fn serial(&self) -> u32 {
        self.connections.saturating_sub(1)
    }

    pub(super) fn is_connected(&self) -> bool {
        self.current.is_some() && self.dial.is_none()
    }

    pub(super) fn first_socket(&self) -> &Path {
        &self.sockets[0]
    }

    pub(super) fn agent_pid(&self) -> Option<i32> {
        self.current.as_ref()?.agent_pid()
    }

    /// Waits until the agent closes the current connection.
    pub(super) async fn closed(&mut self) {
        if let Some(mut connection) = self.current.take() {
            while poll_fn(|cx| connection.poll_frame(cx)).await.is_some() {}
        }
    }

    /// The next event. Poll only with a call outstanding, as agents are silent otherwise.
    pub(super) fn poll(&mut self, cx: &mut Context) -> Poll<Result<ReconnectorEvent, Error>> {
        if let Some(connection) = &mut self.current {
            match connection.poll_frame(cx) {
                Poll::Ready(Some(frame)) => {
                    self.dial = None;
                    self.unanswered_connections = 0;
                    if matches!(frame, ToClient::Reply(_) | ToClient::Stream(..)) {
                        self.replaced = None;
                    }
                    return Poll::Ready(Ok(ReconnectorEvent::Frame(frame)));
                }
                Poll::Ready(None) => {
                    self.current = None;
                    self.unanswered_connections += 1;
                }
                Poll::Pending => ready!(connection.poll_silence(cx)),
            }
        }
        if self.unanswered_connections > self.sockets.len() + MAX_UNANSWERED_CONNECTIONS {
            self.unanswered_connections = 0;
            return Poll::Ready(Err(Error::HungUp));
        }
        let dialling = self
            .dial
            .get_or_insert_with(|| dial(self.sockets.clone(), self.next, self.if_no_agent).boxed());
        let dialled = ready!(dialling.poll_unpin(cx));
        self.dial = None;
        let (index, connection) = dialled?;
        self.next = index + 1;
        self.connections += 1;
        self.if_no_agent = IfNoAgent::Wait;
        self.replaced = self.current.replace(connection).or(self.replaced.take());
        Poll::Ready(Ok(ReconnectorEvent::Connected))
    }
}
