//! Reads values in pieces, with several requests in flight at once.

use std::collections::VecDeque;

use banyan_store::{Applied, Hash, PinId, PinTarget, Value};
use bytes::Bytes;

use super::{Freshness, Kvs};
use crate::client::Error;
use crate::message::{CallId, ErrorKind, Read, Request, Response};

/// How many pieces are requested ahead of the reader. More would only queue up in the agents.
const WINDOW: usize = 16;
/// The smaller window for values of several chunks, whose pieces are large.
const CHUNK_WINDOW: usize = 4;

enum Piece {
    NotRequested(Hash),
    Requested(CallId),
    Received(Bytes),
}

/// Reads one value, or several values one after another. Call [`Self::next`] until it returns `None`.
pub struct Download<'a> {
    kvs: &'a mut Kvs,
    size: u64,
    pieces: VecDeque<Piece>,
    window: usize,
    pin: Option<PinId>,
}

impl Kvs {
    /// Begins to read the value of `key`. The value stays readable even if the key is changed or removed.
    ///
    /// A value of several chunks is always the latest, whatever `freshness` says, as it must be pinned, and
    /// pinning goes through the log.
    pub async fn open(
        &mut self,
        key: &str,
        freshness: Freshness,
    ) -> Result<Option<Download<'_>>, Error> {
        let (_, mut value) = self.look_up(key, freshness).await?;
        if let Some(Value::Chunk { hash, .. }) = value {
            match self.client.blob(hash).await {
                Ok(bytes) => value = Some(Value::Inline(bytes)),
                // The value was replaced and collected since the lookup, so pin the new one below. If the
                // blob is really lost, the download fails with this error again.
                Err(error) if error.kind() == Some(ErrorKind::Gone) => {}
                Err(error) => return Err(error),
            }
        }
        let mut pin = None;
        if !matches!(value, None | Some(Value::Inline(_)))
            && let Some((id, Applied::Pinned(pinned))) =
                self.pin_for_reading(PinTarget::Value(key.into())).await?
        {
            (pin, value) = (Some(id), pinned);
        }
        match value {
            Some(value) => Download::new(self, pin, [&value]).await.map(Some),
            None => Ok(None),
        }
    }
}

impl<'a> Download<'a> {
    pub(super) async fn new(
        kvs: &'a mut Kvs,
        pin: Option<PinId>,
        values: impl IntoIterator<Item = &Value>,
    ) -> Result<Self, Error> {
        let mut download = Self {
            kvs,
            size: 0,
            pieces: VecDeque::new(),
            window: WINDOW,
            pin,
        };
        for value in values {
            download.size += value.size();
            let pieces = &mut download.pieces;
            match value {
                Value::Inline(bytes) if bytes.is_empty() => {}
                Value::Inline(bytes) => pieces.push_back(Piece::Received(bytes.clone())),
                Value::Chunk { hash, .. } => pieces.push_back(Piece::NotRequested(*hash)),
                Value::Chunks { list, .. } => {
                    let bytes = download.kvs.client.blob(*list).await?;
                    pieces.extend(list.chunks(&bytes).map(Piece::NotRequested));
                    download.window = CHUNK_WINDOW;
                }
            }
        }
        Ok(download)
    }

    /// The total size of the values, in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The next piece, or `None` at the end. A piece is never empty, and never spans two values.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            for piece in self.pieces.iter_mut().take(self.window) {
                if let Piece::NotRequested(hash) = *piece {
                    let call = self.kvs.client.begin(Request::Read(Read::Blob(hash)))?;
                    *piece = Piece::Requested(call);
                }
            }
            let is_received = |piece: &mut Piece| matches!(piece, Piece::Received(_));
            match self.pieces.pop_front_if(is_received) {
                Some(Piece::Received(bytes)) => return Ok(Some(bytes)),
                _ if self.pieces.is_empty() => break,
                _ => self.receive().await?,
            }
        }
        self.kvs.close(Vec::from_iter(self.pin.take())).await;
        Ok(None)
    }

    /// Reads all remaining pieces into memory.
    pub async fn whole(mut self) -> Result<Bytes, Error> {
        let mut whole = Vec::with_capacity(self.size as usize);
        while let Some(piece) = self.next().await? {
            whole.extend_from_slice(&piece);
        }
        Ok(whole.into())
    }

    async fn receive(&mut self) -> Result<(), Error> {
        let (id, result) = self.kvs.client.next_reply().await?;
        let is_answered =
            |piece: &&mut Piece| matches!(piece, Piece::Requested(call) if *call == id);
        if let Some(piece) = self.pieces.iter_mut().take(self.window).find(is_answered) {
            let Response::Blob(bytes) = result? else {
                return Err(Error::Unexpected);
            };
            *piece = Piece::Received(bytes);
        }
        Ok(())
    }
}

impl Drop for Download<'_> {
    fn drop(&mut self) {
        self.kvs.client.drop_pins(self.pin.as_slice());
    }
}
