//! Cutting tasks' output at the ends of lines, so that the lines of different tasks never mix.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::stream::{Channel, Chunk};
use bstr::ByteSlice;
use bytes::Bytes;

/// A longer line is passed on in pieces.
pub const MAX_LINE_BYTES: usize = 512 << 10;
/// How long an unfinished line waits for its end.
const HOLD: Duration = Duration::from_millis(40);
/// After a read this large the task is probably blocked in the middle of one write, and gets
/// longer. It still leaves time to show an unfinished line within 100 ms.
const LARGE_READ_BYTES: usize = 4 << 10;
const HOLD_AFTER_LARGE_READ: Duration = Duration::from_millis(80);

/// The unfinished lines of one attempt's tasks, each with the time at which it is let go.
#[derive(Default)]
pub struct Lines(BTreeMap<(u32, Channel), (Vec<u8>, Instant)>);

impl Lines {
    /// Takes what a task wrote, and gives the lines that it finishes.
    pub fn push(
        &mut self,
        now: Instant,
        task: u32,
        channel: Channel,
        mut bytes: Bytes,
    ) -> Option<Chunk> {
        let is_large = bytes.len() >= LARGE_READ_BYTES;
        let (mut held, mut deadline) = self
            .0
            .remove(&(task, channel))
            .unwrap_or((Vec::new(), now + HOLD));
        let end = match bytes.rfind_byte(b'\n') {
            Some(newline) => newline + 1,
            None if held.len() + bytes.len() > MAX_LINE_BYTES => bytes.len(),
            None => 0,
        };
        let mut whole = bytes.split_to(end);
        if end > 0 && !held.is_empty() {
            held.extend_from_slice(&whole);
            (whole, deadline) = (std::mem::take(&mut held).into(), now + HOLD);
        }
        if !bytes.is_empty() {
            held.extend_from_slice(&bytes);
            self.0.insert(
                (task, channel),
                (
                    held,
                    if is_large {
                        now + HOLD_AFTER_LARGE_READ
                    } else {
                        deadline
                    },
                ),
            );
        }
        (end > 0).then_some(Chunk {
            task,
            channel,
            bytes: whole,
        })
    }

    /// The lines that have waited long enough, or with `None` all.
    pub fn release(&mut self, now: Option<Instant>) -> Vec<Chunk> {
        let due = self.0.extract_if(.., |_, (_, deadline)| {
            now.is_none_or(|now| *deadline <= now)
        });
        due.map(|((task, channel), (bytes, _))| Chunk {
            task,
            channel,
            bytes: bytes.into(),
        })
        .collect()
    }

    /// Reading was paused, so the ends of these lines may be waiting in the pipes.
    pub fn postpone(&mut self, now: Instant) {
        self.0
            .values_mut()
            .for_each(|(_, deadline)| *deadline = now + HOLD_AFTER_LARGE_READ);
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.0.values().map(|&(_, deadline)| deadline).min()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_line_that_grows_slowly_is_let_go_in_time() {
        let (mut lines, start) = (Lines::default(), Instant::now());
        assert_eq!(lines.push(start, 0, Channel::Stdout, ".".into()), None);
        assert_eq!(
            lines.push(start + HOLD / 2, 0, Channel::Stdout, ".".into()),
            None
        );
        assert_eq!(lines.poll_timeout(), Some(start + HOLD));
        assert_eq!(lines.release(Some(start + HOLD))[0].bytes, "..");
    }

    #[test]
    fn an_endless_line_is_passed_on_in_pieces() {
        let (mut lines, now) = (Lines::default(), Instant::now());
        let read = Bytes::from(vec![b'x'; MAX_LINE_BYTES / 2]);
        let lengths = [(); 3].map(|()| {
            lines
                .push(now, 0, Channel::Stdout, read.clone())
                .map(|chunk| chunk.bytes.len())
        });
        assert_eq!(lengths, [None, None, Some(3 * read.len())]);
    }

    proptest! {
        #[test]
        fn chunks_end_with_lines_and_lose_no_byte(reads in vec((0..2_u32, "[a\n\0]{1,6}"), 0..30)) {
            let (mut lines, now) = (Lines::default(), Instant::now());
            let mut chunks: Vec<_> = reads
                .iter()
                .filter_map(|(task, text)| {
                    lines.push(now, *task, Channel::Stdout, text.clone().into())
                })
                .collect();
            prop_assert!(chunks.iter().all(|chunk| chunk.bytes.ends_with(b"\n")));
            chunks.extend(lines.release(None));
            for task in 0..2 {
                let written = reads
                    .iter()
                    .filter(|read| read.0 == task)
                    .flat_map(|read| read.1.bytes());
                prop_assert!(
                    chunks
                        .iter()
                        .filter(|chunk| chunk.task == task)
                        .flat_map(|chunk| chunk.bytes.clone())
                        .eq(written)
                );
            }
        }
    }
}
