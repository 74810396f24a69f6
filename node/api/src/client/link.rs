//! Staying connected to some agent, whichever die, stop or restart.

use std::future::poll_fn;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::Error;
use super::connection::Connection;
use super::dial::{Absence, dial};
use crate::message::{FromAgent, ToAgent};

/// How many connections in a row, beyond one for each socket, may end without a word.
const MAX_FRUITLESS_CONNECTIONS: usize = 8;

pub(super) enum LinkEvent {
    /// A new connection, which knows nothing of what was sent before.
    Connected,
    Frame(FromAgent),
}

pub(super) struct Link {
    sockets: Arc<[PathBuf]>,
    /// The socket to dial first.
    next: usize,
    pub(super) absence: Absence,
    /// Kept while it is silent and a dial goes on, as its agent may only be slow.
    current: Option<Connection>,
    dial: Option<BoxFuture<'static, Result<(usize, Connection), Error>>>,
    /// Closing a connection cancels its foreground job, so a silent one stays open until the
    /// instance has answered on its successor.
    replaced: Option<Connection>,
    connections: u32,
    fruitless: usize,
}

impl Link {
    /// `sockets` must not be empty.
    pub(super) fn new(sockets: Vec<PathBuf>) -> Self {
        Self {
            sockets: sockets.into(),
            next: 0,
            absence: Absence::Fail,
            current: None,
            dial: None,
            replaced: None,
            connections: 0,
            fruitless: 0,
        }
    }

    /// Queues a message, or drops it if there is no connection.
    pub(super) fn send(&mut self, message: &ToAgent) {
        if let Some(connection) = &mut self.current {
            connection.send(message);
        }
    }

    /// Sends what is queued, which otherwise leaves during [`Self::poll`].
    pub(super) async fn flush(&mut self) {
        if let Some(connection) = &mut self.current {
            connection.flush().await;
        }
    }

    /// Numbers the connections from 0.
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
    pub(super) fn poll(&mut self, cx: &mut Context) -> Poll<Result<LinkEvent, Error>> {
        if let Some(connection) = &mut self.current {
            match connection.poll_frame(cx) {
                Poll::Ready(Some(frame)) => {
                    self.dial = None;
                    self.fruitless = 0;
                    if matches!(frame, FromAgent::Reply(_) | FromAgent::Stream(..)) {
                        self.replaced = None;
                    }
                    return Poll::Ready(Ok(LinkEvent::Frame(frame)));
                }
                Poll::Ready(None) => {
                    self.current = None;
                    self.fruitless += 1;
                }
                Poll::Pending => ready!(connection.poll_silence(cx)),
            }
        }
        if self.fruitless > self.sockets.len() + MAX_FRUITLESS_CONNECTIONS {
            self.fruitless = 0;
            return Poll::Ready(Err(Error::HungUp));
        }
        let dialling = self
            .dial
            .get_or_insert_with(|| dial(self.sockets.clone(), self.next, self.absence).boxed());
        let dialled = ready!(dialling.poll_unpin(cx));
        self.dial = None;
        let (index, connection) = dialled?;
        self.next = index + 1;
        self.connections += 1;
        self.absence = Absence::Wait;
        self.replaced = self.current.replace(connection).or(self.replaced.take());
        Poll::Ready(Ok(LinkEvent::Connected))
    }
}
