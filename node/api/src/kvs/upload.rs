//! Writes what does not fit in one call: a large value, or a whole set of keys.

use banyan_store::{
    Applied, CHUNK_BYTES, MAX_TXN_BYTES, MAX_TXN_STEPS, MAX_VALUE_BYTES, Op, PinId, PinTarget,
    Refusal, Update,
};

use super::{Kvs, uploads_of};
use crate::client::Error;
use crate::message::{Change, ErrorKind, Request};

/// How many chunks may await their answer.
const WINDOW: usize = 8;

/// A value that is being uploaded. Add to it with [`Self::write`], and commit the operation that
/// [`Self::finish`] returns. Nobody sees the value before that commit.
pub struct Upload<'a> {
    kvs: &'a mut Kvs,
    /// The upload's pin, which is opened once there is more than one chunk.
    pin: Option<PinId>,
    size: u64,
    unsent: Vec<u8>,
    sent_chunks: u32,
    unanswered: usize,
}

impl Kvs {
    /// Begins to upload a value of any size.
    pub fn upload(&mut self) -> Upload<'_> {
        Upload {
            kvs: self,
            pin: None,
            size: 0,
            unsent: Vec::new(),
            sent_chunks: 0,
            unanswered: 0,
        }
    }

    /// Begins a restore: a new set of keys that will replace all others. This aborts any other restore that
    /// is in progress.
    pub async fn restore(&mut self) -> Result<Restore<'_>, Error> {
        let (draft, _) = self.pin(PinTarget::Draft).await?;
        Ok(Restore {
            kvs: self,
            draft,
            ops: Vec::new(),
            bytes: 0,
        })
    }
}

impl Upload<'_> {
    /// Appends bytes to the value.
    pub async fn write(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        self.size += bytes.len() as u64;
        if self.size > MAX_VALUE_BYTES {
            return Err(Refusal::Value.into());
        }
        while !bytes.is_empty() {
            if self.unsent.len() == CHUNK_BYTES {
                self.send().await?;
            }
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(CHUNK_BYTES - self.unsent.len()));
            self.unsent.extend_from_slice(part);
        }
        Ok(())
    }

    /// Returns the operation that stores the value under `key`. Use it in one transaction of the same client.
    pub async fn finish(mut self, key: &str) -> Result<Op, Error> {
        let Some(upload) = self.pin else {
            return Ok(Op::Put(key.into(), std::mem::take(&mut self.unsent).into()));
        };
        self.send().await?;
        self.await_answers(0).await?;
        self.pin = None;
        Ok(Op::Link {
            key: key.into(),
            upload,
            size: self.size,
        })
    }

    async fn send(&mut self) -> Result<(), Error> {
        let upload = match self.pin {
            Some(pin) => pin,
            None => *self.pin.insert(self.kvs.pin(PinTarget::Upload).await?.0),
        };
        let chunk = Update::Chunk {
            upload,
            position: self.sent_chunks,
            bytes: std::mem::take(&mut self.unsent).into(),
        };
        let request = Request::Change(Change::Store(chunk));
        self.kvs.client.begin(request)?;
        self.sent_chunks += 1;
        self.unanswered += 1;
        self.await_answers(WINDOW - 1).await
    }

    /// Waits until at most `until_left` chunks are unanswered.
    async fn await_answers(&mut self, until_left: usize) -> Result<(), Error> {
        while self.unanswered > until_left {
            if let Err(refusal) = self.kvs.client.next_reply().await?.1 {
                // Close the pin now, or the chunks would count toward the user's quota until it expired.
                if matches!(refusal.kind, ErrorKind::Refused | ErrorKind::Disk) {
                    self.kvs.close(Vec::from_iter(self.pin)).await;
                }
                return Err(refusal.into());
            }
            self.unanswered -= 1;
        }
        Ok(())
    }
}

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        self.kvs.client.drop_pins(self.pin.as_slice());
    }
}

/// A new set of keys for the whole store. Nobody sees them until [`Self::finish`].
pub struct Restore<'a> {
    kvs: &'a mut Kvs,
    draft: PinId,
    /// The operations that have not yet been sent to the draft.
    ops: Vec<Op>,
    bytes: usize,
}

impl Restore<'_> {
    /// Begins to upload a value. Pass the resulting operation to [`Self::add`].
    pub fn upload(&mut self) -> Upload<'_> {
        self.kvs.upload()
    }

    /// Applies an operation to the new set of keys.
    pub async fn add(&mut self, op: Op) -> Result<(), Error> {
        if self.ops.len() == MAX_TXN_STEPS || self.bytes + op.bytes() > MAX_TXN_BYTES {
            self.stage().await?;
        }
        let is_link = matches!(op, Op::Link { .. });
        self.bytes += op.bytes();
        self.ops.push(op);
        if is_link {
            self.stage().await?;
        }
        Ok(())
    }

    /// Atomically replaces all keys by the new ones.
    pub async fn finish(mut self) -> Result<(), Error> {
        self.stage().await?;
        match self.kvs.update(Update::CommitDraft(self.draft)).await? {
            Applied::Committed { .. } => Ok(()),
            Applied::Done | Applied::Unmet(_) | Applied::Pinned(_) => Err(Error::Unexpected),
        }
    }

    /// Discards the new keys now. If the restore is only dropped, they are discarded when its pin expires.
    pub async fn abandon(self) {
        self.kvs.close(vec![self.draft]).await;
    }

    async fn stage(&mut self) -> Result<(), Error> {
        let (draft, ops) = (self.draft, std::mem::take(&mut self.ops));
        let uploads = uploads_of(&ops);
        self.bytes = 0;
        let staged = self.kvs.update(Update::Stage { draft, ops }).await;
        self.kvs.client.drop_pins(&uploads);
        staged.map(drop)
    }
}

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        self.kvs.client.drop_pins(&[self.draft]);
    }
}
