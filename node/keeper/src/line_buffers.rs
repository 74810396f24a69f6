//! Buffers each task's output until a line is complete, so that the lines of different tasks never mix.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::stream::{Chunk, OutputChannel};
use bstr::ByteSlice;
use bytes::Bytes;

/// A longer line is passed on in pieces.
pub const MAX_LINE_BYTES: usize = 512 << 10;
/// How long an unfinished line waits for its end.
const FLUSH_DELAY: Duration = Duration::from_millis(40);
/// After a read this large, the task is probably blocked in the middle of one write, so its line waits
/// longer. The longer delay still lets an unfinished line be shown within 100 ms.
const LARGE_READ_BYTES: usize = 4 << 10;
const FLUSH_DELAY_AFTER_LARGE_READ: Duration = Duration::from_millis(80);

/// The unfinished lines of one attempt, by rank and channel, each with the time at which it is flushed.
#[derive(Default)]
pub struct LineBuffers(BTreeMap<(u32, OutputChannel), (Vec<u8>, Instant)>);

impl LineBuffers {
    /// Adds a task's output, and returns the lines that are now complete.
    pub fn push(
        &mut self,
        now: Instant,
        task: u32,
        channel: OutputChannel,
        mut bytes: Bytes,
    ) -> Option<Chunk> {
        let is_large = bytes.len() >= LARGE_READ_BYTES;
        let unfinished = self.0.remove(&(task, channel));
        let (mut buffered, mut deadline) = unfinished.unwrap_or((Vec::new(), now + FLUSH_DELAY));
        let end = match bytes.rfind_byte(b'\n') {
            Some(newline) => newline + 1,
            None if buffered.len() + bytes.len() > MAX_LINE_BYTES => bytes.len(),
            None => 0,
        };
        let mut complete = bytes.split_to(end);
        if end > 0 && !buffered.is_empty() {
            buffered.extend_from_slice(&complete);
            (complete, deadline) = (std::mem::take(&mut buffered).into(), now + FLUSH_DELAY);
        }
        if !bytes.is_empty() {
            buffered.extend_from_slice(&bytes);
            if is_large {
                deadline = now + FLUSH_DELAY_AFTER_LARGE_READ;
            }
            self.0.insert((task, channel), (buffered, deadline));
        }
        (end > 0).then_some(Chunk {
            task,
            channel,
            bytes: complete,
        })
    }

    /// Takes the unfinished lines that are due at `now`, or all of them if `now` is `None`.
    pub fn flush(&mut self, now: Option<Instant>) -> Vec<Chunk> {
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

    /// Restarts every line's delay. While reading is paused, the rest of a line may be waiting in its pipe.
    pub fn postpone(&mut self, now: Instant) {
        self.0
            .values_mut()
            .for_each(|(_, deadline)| *deadline = now + FLUSH_DELAY_AFTER_LARGE_READ);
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
    fn a_line_that_grows_slowly_is_flushed_in_time() {
        let (mut line_buffers, start) = (LineBuffers::default(), Instant::now());
        assert_eq!(
            line_buffers.push(start, 0, OutputChannel::Stdout, ".".into()),
            None
        );
        assert_eq!(
            line_buffers.push(
                start + FLUSH_DELAY / 2,
                0,
                OutputChannel::Stdout,
                ".".into()
            ),
            None
        );
        assert_eq!(line_buffers.poll_timeout(), Some(start + FLUSH_DELAY));
        assert_eq!(line_buffers.flush(Some(start + FLUSH_DELAY))[0].bytes, "..");
    }

    #[test]
    fn an_endless_line_is_passed_on_in_pieces() {
        let (mut line_buffers, now) = (LineBuffers::default(), Instant::now());
        let read = Bytes::from(vec![b'x'; MAX_LINE_BYTES / 2]);
        let lengths = [(); 3].map(|()| {
            line_buffers
                .push(now, 0, OutputChannel::Stdout, read.clone())
                .map(|chunk| chunk.bytes.len())
        });
        assert_eq!(lengths, [None, None, Some(3 * read.len())]);
    }

    proptest! {
        #[test]
        fn chunks_end_with_lines_and_lose_no_byte(reads in vec((0..2_u32, "[a\n\0]{1,6}"), 0..30)) {
            let (mut line_buffers, now) = (LineBuffers::default(), Instant::now());
            let mut chunks: Vec<_> = reads
                .iter()
                .filter_map(|(task, text)| {
                    line_buffers.push(now, *task, OutputChannel::Stdout, text.clone().into())
                })
                .collect();
            prop_assert!(chunks.iter().all(|chunk| chunk.bytes.ends_with(b"\n")));
            chunks.extend(line_buffers.flush(None));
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
