//! Frames on a byte stream: a 4-byte big-endian length, then that many bytes.
//!
//! Both QUIC streams and local sockets use this format. An agent has many streams and most are idle, so a
//! stream keeps no large buffer between frames, however long its earlier frames were.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::{BufMut, Bytes};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, watch};

const HEADER_BYTES: usize = 4;
/// Longer frames bypass the buffer, and are read straight into their own allocation.
const READ_BUFFER_BYTES: usize = 4 << 10;
/// Waiting frames are joined into one write of about this size.
const BATCH_BYTES: usize = 32 << 10;

/// Why no more frames can be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// A frame's header announced too great a length. No memory was allocated for the frame.
    #[error("a frame of {length} bytes exceeds the limit of {limit}")]
    Oversized {
        /// The announced length.
        length: usize,
        /// The longest frame that the reader accepts.
        limit: usize,
    },
    /// The stream broke, or ended within a frame.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The receiving end of a stream of frames.
pub struct Reader<R> {
    stream: BufReader<R>,
    limit: usize,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    /// Reads frames of at most `limit` bytes.
    pub fn new(stream: R, limit: usize) -> Self {
        let stream = BufReader::with_capacity(READ_BUFFER_BYTES, stream);
        Self { stream, limit }
    }

    /// The next frame, or `None` at the end of the stream. Cancelling the future may lose part of a frame,
    /// after which the reader is unusable.
    pub async fn next(&mut self) -> Result<Option<Bytes>, ReadError> {
        if self.stream.fill_buf().await?.is_empty() {
            return Ok(None);
        }
        let (length, limit) = (self.stream.read_u32().await? as usize, self.limit);
        if length > limit {
            return Err(ReadError::Oversized { length, limit });
        }
        let mut frame = vec![0; length];
        self.stream.read_exact(&mut frame).await?;
        Ok(Some(frame.into()))
    }

    /// Sends each frame to the channel `to`, until the stream or the channel closes. Reading pauses while the
    /// channel is full. The channel serves its waiting senders in order, so a flood on one stream starves no
    /// other.
    pub async fn forward<T>(
        mut self,
        to: &mpsc::Sender<T>,
        wrap: impl Fn(Bytes) -> T,
    ) -> Result<(), ReadError> {
        while let Some(frame) = self.next().await? {
            if to.send(wrap(frame)).await.is_err() {
                break;
            }
        }
        Ok(())
    }
}

/// Makes a queue of frames to be written. [`FrameSender::push`] bounds its size in bytes.
pub fn queue() -> (FrameSender, FrameWriter) {
    let (sender, receiver) = mpsc::unbounded_channel();
    let (alive, sender_dropped) = watch::channel(());
    let bytes = Arc::new(AtomicUsize::new(0));
    let frame_sender = FrameSender {
        frames: sender,
        bytes: bytes.clone(),
        _alive: alive,
    };
    let frame_writer = FrameWriter {
        frames: receiver,
        bytes,
        sender_dropped,
    };
    (frame_sender, frame_writer)
}

/// The end of a [`queue`] that takes frames, without ever waiting. Dropping it ends the stream after the
/// last frame.
#[derive(Debug)]
pub struct FrameSender {
    frames: mpsc::UnboundedSender<Bytes>,
    bytes: Arc<AtomicUsize>,
    /// Carries no values. Its drop completes [`FrameWriter::sender_dropped`].
    _alive: watch::Sender<()>,
}

/// A frame was not queued, because the queue would have exceeded its limit.
#[derive(Debug, PartialEq, Eq)]
pub struct QueueFull;

impl FrameSender {
    /// How many bytes are waiting, including the overhead of each frame.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Queues a frame, unless more than `limit` bytes would then be waiting.
    pub fn push(&self, frame: Bytes, limit: usize) -> Result<(), QueueFull> {
        let cost = queued_size(&frame);
        if self.bytes() + cost > limit {
            return Err(QueueFull);
        }
        self.bytes.fetch_add(cost, Ordering::Relaxed);
        // If the `FrameWriter` has been dropped, the code that ran it is about to report the broken stream.
        let _ = self.frames.send(frame);
        Ok(())
    }
}

/// What a frame counts towards the queue's limit. It includes the frame's slot in the queue, which takes more
/// memory than a tiny frame's content.
fn queued_size(frame: &Bytes) -> usize {
    frame.len() + size_of::<Bytes>()
}

/// The end of a [`queue`] that writes the frames to a stream.
#[derive(Debug)]
pub struct FrameWriter {
    frames: mpsc::UnboundedReceiver<Bytes>,
    bytes: Arc<AtomicUsize>,
    sender_dropped: watch::Receiver<()>,
}

impl FrameWriter {
    /// Completes once the [`FrameSender`] is dropped, even if frames are stuck in the queue.
    pub fn sender_dropped(&self) -> impl Future<Output = ()> + use<> {
        let mut alive = self.sender_dropped.clone();
        async move { while alive.changed().await.is_ok() {} }
    }

    /// Writes frames as they come, until the [`FrameSender`] is dropped and all are written.
    pub async fn write_to(mut self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        while let Some(first) = self.frames.recv().await {
            let (batch, tail) = self.batch(first);
            stream.write_all(&batch).await?;
            stream.write_all(&tail).await?;
        }
        Ok(())
    }

    /// Joins waiting frames into one buffer. If a frame does not fit, the buffer ends with its header, and
    /// its body is returned separately, without a copy.
    fn batch(&mut self, first: Bytes) -> (Vec<u8>, Bytes) {
        let mut batch = Vec::with_capacity(HEADER_BYTES + first.len().min(BATCH_BYTES));
        let mut next = Some(first);
        while let Some(frame) = next {
            self.bytes.fetch_sub(queued_size(&frame), Ordering::Relaxed);
            batch.put_u32(frame.len() as u32);
            if batch.len() + frame.len() > BATCH_BYTES {
                return (batch, frame);
            }
            batch.extend_from_slice(&frame);
            next = self.frames.try_recv().ok();
        }
        (batch, Bytes::new())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn block_on<T>(future: impl Future<Output = T>) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        runtime.unwrap().block_on(future)
    }

    async fn read_all(
        stream: impl AsyncRead + Unpin,
        limit: usize,
    ) -> Result<Vec<Bytes>, ReadError> {
        let mut reader = Reader::new(stream, limit);
        let mut frames = Vec::new();
        while let Some(frame) = reader.next().await? {
            frames.push(frame);
        }
        Ok(frames)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn frames_survive_any_cutting_of_the_stream(
            lengths in prop::collection::vec(prop_oneof![0..40usize, 0..2 * BATCH_BYTES], 0..12),
            piece in 3..9000usize,
        ) {
            let frames: Vec<Bytes> = lengths
                .iter()
                .map(|&length| (0..length).map(|i| (i + length) as u8).collect())
                .collect();
            let (frame_sender, frame_writer) = queue();
            for frame in &frames {
                frame_sender.push(frame.clone(), usize::MAX).unwrap();
            }
            drop(frame_sender);
            let (mut near, far) = tokio::io::duplex(piece);
            let write = async move { frame_writer.write_to(&mut near).await.unwrap() };
            let ((), read) =
                block_on(async { tokio::join!(write, read_all(far, 2 * BATCH_BYTES)) });
            prop_assert_eq!(read.unwrap(), frames);
        }
    }

    #[test]
    fn a_frame_past_the_limit_is_refused_by_its_header() {
        assert_eq!(block_on(read_all(&b"\0\0\0\x02ab"[..], 2)).unwrap(), ["ab"]);
        let refused = block_on(read_all(&b"\0\0\0\x03"[..], 2));
        assert!(matches!(
            refused,
            Err(ReadError::Oversized {
                length: 3,
                limit: 2
            })
        ));
    }

    #[test]
    fn a_stream_that_ends_within_a_frame_is_an_error() {
        for cut in [&b"\0\0"[..], b"\0\0\0\x02a"] {
            assert!(matches!(block_on(read_all(cut, 9)), Err(ReadError::Io(_))));
        }
    }

    #[test]
    fn a_full_queue_has_room_again_once_it_is_written() {
        let frame = Bytes::from(vec![0; 600]);
        let (frame_sender, mut frame_writer) = queue();
        assert_eq!(frame_sender.push(frame.clone(), 1000), Ok(()));
        assert_eq!(frame_sender.push(frame.clone(), 1000), Err(QueueFull));
        let first = frame_writer.frames.try_recv().unwrap();
        frame_writer.batch(first);
        assert_eq!(frame_sender.push(frame, 1000), Ok(()));
    }
}
