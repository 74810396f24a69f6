//! Everything that a client sends to a job's tasks: standard input, and the size of its terminal.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use banyan_base::NodeId;
use banyan_sched::WindowSize;
use bytes::Bytes;

use super::input_sender::RESEND_AFTER;
use super::{InputSender, StreamBody};

/// Sends a client's input to every node whose tasks read it, at the pace of the slowest node.
///
/// Name the nodes with [`Self::connect`]. Then give input to [`Self::push`] while [`Self::has_room`] is true,
/// and pass the keepers' answers to [`Self::handle_receipt`]. Messages are sent only during [`Self::flush`].
#[derive(Default)]
pub struct InputFanout {
    senders: BTreeMap<NodeId, InputSender>,
    /// How many times the terminal has been resized. A keeper confirms a size by sending this count back.
    resizes: u32,
    /// The latest terminal size while it is unconfirmed, and when it was last sent.
    window: Option<(WindowSize, Option<Instant>)>,
}

impl InputFanout {
    /// Sets the nodes that read input, once they are known.
    pub fn connect(&mut self, readers: Vec<NodeId>) {
        let with_sender = |node| (node, InputSender::default());
        self.senders = readers.into_iter().map(with_sender).collect();
    }

    /// Stops sending to all nodes except `readers`. A lost node would otherwise hold up the others for good.
    pub fn retain_readers(&mut self, readers: Vec<NodeId>) {
        let readers = BTreeSet::from_iter(readers);
        self.senders.retain(|node, _| readers.contains(node));
    }

    /// Whether to read more input now.
    pub fn has_room(&self) -> bool {
        let open = || self.senders.values().filter(|sender| !sender.is_closed());
        open().next().is_some() && open().all(InputSender::has_room)
    }

    /// Adds input, or ends the input if given `None`.
    pub fn push(&mut self, input: Option<Bytes>) {
        let senders = self.senders.values_mut();
        for input_sender in senders.filter(|sender| !sender.is_closed()) {
            match &input {
                Some(bytes) => input_sender.push(bytes.clone()),
                None => input_sender.end(),
            }
        }
    }

    /// Sets a new terminal size to send.
    pub fn resize(&mut self, window: WindowSize) {
        (self.resizes, self.window) = (self.resizes.saturating_add(1), Some((window, None)));
    }

    /// Handles a keeper's `InputReceipt` or `Resized`, and ignores any other message.
    pub fn handle_receipt(&mut self, node: NodeId, body: &StreamBody) {
        match *body {
            StreamBody::InputReceipt {
                written,
                received,
                closed,
            } => {
                if let Some(input_sender) = self.senders.get_mut(&node) {
                    input_sender.handle_receipt(written, received, closed);
                }
            }
            StreamBody::Resized(count) if count == self.resizes => self.window = None,
            _ => {}
        }
    }

    /// Resends all input that may have been lost.
    pub fn resend(&mut self) {
        self.senders.values_mut().for_each(InputSender::resend);
    }

    /// Sends the messages that are due. Call it after every other method, and at [`Self::poll_timeout`].
    pub fn flush(&mut self, now: Instant, mut send: impl FnMut(NodeId, StreamBody)) {
        if let Some((window, sent)) = &mut self.window
            && let Some(&node) = self.senders.keys().next()
            && sent.is_none_or(|sent| sent + RESEND_AFTER <= now)
        {
            *sent = Some(now);
            send(node, StreamBody::Resize(self.resizes, *window));
        }
        for (&node, input_sender) in &mut self.senders {
            while let Some(body) = input_sender.poll_message(now) {
                send(node, body);
            }
        }
    }

    /// When to call [`Self::flush`] again.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let window = self.window.filter(|_| !self.senders.is_empty());
        let resize_at = window.and_then(|(_, sent)| Some(sent? + RESEND_AFTER));
        let inputs = self.senders.values().filter_map(InputSender::poll_timeout);
        inputs.chain(resize_at).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: [NodeId; 2] = [NodeId(3), NodeId(5)];

    fn flush(fanout: &mut InputFanout, now: Instant) -> Vec<(NodeId, StreamBody)> {
        let mut sent = Vec::new();
        fanout.flush(now, |node, body| sent.push((node, body)));
        sent
    }

    #[test]
    fn the_slowest_node_that_still_reads_sets_the_pace() {
        let receipt = |written, closed| StreamBody::InputReceipt {
            written,
            received: written,
            closed,
        };
        let mut fanout = InputFanout::default();
        assert!(!fanout.has_room());
        fanout.connect(NODES.into());
        fanout.push(Some(vec![0; 1 << 20].into()));
        fanout.handle_receipt(NODES[0], &receipt(1 << 20, false));
        assert!(!fanout.has_room());
        fanout.handle_receipt(NODES[1], &receipt(0, true));
        assert!(fanout.has_room());
        fanout.handle_receipt(NODES[0], &receipt(1 << 20, true));
        assert!(!fanout.has_room());
    }

    #[test]
    fn the_latest_size_is_repeated_until_it_is_confirmed() {
        let window = |rows| WindowSize { rows, columns: 80 };
        let (mut fanout, now) = (InputFanout::default(), Instant::now());
        fanout.resize(window(10));
        fanout.resize(window(20));
        assert_eq!(flush(&mut fanout, now), []);
        fanout.connect(vec![NODES[0]]);
        let latest = [(NODES[0], StreamBody::Resize(2, window(20)))];
        assert_eq!(flush(&mut fanout, now), latest);
        fanout.handle_receipt(NODES[0], &StreamBody::Resized(1));
        assert_eq!(flush(&mut fanout, now), []);
        let again = fanout.poll_timeout().unwrap();
        assert_eq!(flush(&mut fanout, again), latest);
        fanout.handle_receipt(NODES[0], &StreamBody::Resized(2));
        assert_eq!(fanout.poll_timeout(), None);
    }
}
