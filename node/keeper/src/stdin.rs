//! Receives the client's standard input and terminal size for an attempt's tasks, and acknowledges them.

use std::collections::VecDeque;

use banyan_api::stream::StreamBody;
use banyan_sched::AttemptId;
use bytes::Bytes;

use crate::Outputs;
use crate::io::Output;

/// While more than this many bytes wait to be written to the tasks, further input is ignored, and the client
/// sends it again later. The limit is larger than any client's flow-control window.
const MAX_UNWRITTEN_BYTES: u64 = 2 << 20;

#[derive(Default)]
pub struct StdinReceiver {
    received: u64,
    written: u64,
    /// The end offset of each write that the driver has yet to confirm.
    writing: VecDeque<u64>,
    closed: bool,
    should_send_receipt: bool,
    /// The number of the latest terminal resize, so that a repeated or late one is ignored.
    resize_count: u32,
    should_ack_resize: bool,
}

impl StdinReceiver {
    pub fn handle_input(
        &mut self,
        attempt: AttemptId,
        offset: u64,
        bytes: Bytes,
        end: bool,
        out: &mut Outputs,
    ) {
        self.should_send_receipt = true;
        let is_full = self.received - self.written > MAX_UNWRITTEN_BYTES;
        if self.closed || offset != self.received || is_full {
            return;
        }
        if !bytes.is_empty() {
            self.received += bytes.len() as u64;
            self.writing.push_back(self.received);
            out.push_back(Output::WriteStdin(attempt, bytes));
        }
        if end {
            self.closed = true;
            out.push_back(Output::CloseStdin(attempt));
        }
    }

    /// Schedules the acknowledgement of a terminal resize. Returns whether the resize is newer than all
    /// earlier ones, and so must be applied.
    pub fn accept_resize(&mut self, count: u32) -> bool {
        let is_new = count > self.resize_count;
        (self.resize_count, self.should_ack_resize) = (self.resize_count.max(count), true);
        is_new
    }

    pub fn handle_written(&mut self) {
        self.written = self.writing.pop_front().unwrap_or(self.written);
        self.should_send_receipt = true;
    }

    pub fn handle_broken(&mut self) {
        (self.closed, self.should_send_receipt) = (true, true);
    }

    pub fn poll_receipt(&mut self) -> Option<StreamBody> {
        if std::mem::take(&mut self.should_ack_resize) {
            return Some(StreamBody::Resized(self.resize_count));
        }
        std::mem::take(&mut self.should_send_receipt).then_some(StreamBody::InputReceipt {
            written: self.written,
            received: self.received,
            closed: self.closed,
        })
    }
}
