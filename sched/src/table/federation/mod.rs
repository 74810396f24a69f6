//! The table's methods for both ends of a link, and the list of outgoing messages that they share.

mod delegating;
mod probing;
mod remote_jobs;
mod reports;

use crate::table::JobTable;
use crate::{JobMessage, LinkId};

impl JobTable {
    /// Whether [`Self::take_messages`] would return any.
    pub fn has_messages(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Takes the messages for other instances that changes have produced since the last call, in order.
    pub fn take_messages(&mut self) -> Vec<(LinkId, JobMessage)> {
        std::mem::take(&mut self.outbox)
    }

    /// Queues a message for a link, merging it into the previous message for that link if possible.
    fn send_message(&mut self, link: LinkId, mut message: JobMessage) {
        if link != LinkId::LOCAL {
            message.word_reason();
        }
        let last = self.outbox.iter_mut().rev().find(|(to, _)| *to == link);
        let is_merged = match (last, &message) {
            (Some((_, JobMessage::Command(last))), JobMessage::Command(next)) => {
                last.try_merge(next)
            }
            (Some((_, JobMessage::Report(last))), JobMessage::Report(next)) => last.try_merge(next),
            _ => false,
        };
        if !is_merged {
            self.outbox.push((link, message));
        }
    }
}
