//! Reading values in pieces, several of which are on their way at once.

use std::collections::VecDeque;

use banyan_store::{Applied, Hash, Hold, PinId, Value};
use bytes::Bytes;

use super::{Freshness, Kvs};
use crate::client::Error;
use crate::message::{CallId, ErrorKind, Read, Request, Response};

/// How many pieces are asked for ahead of the reader, and how many if some are whole chunks. More
/// would only queue up in the agents.
const WINDOW: usize = 16;
const CHUNK_WINDOW: usize = 4;

enum Piece {
    Unasked(Hash),
    Asked(CallId),
    Here(Bytes),
}

/// The bytes of a value, or of several end to end.
pub struct Download<'a> {
    kvs: &'a mut Kvs,
    size: u64,
    pieces: VecDeque<Piece>,
    window: usize,
    pin: Option<PinId>,
}

impl Kvs {
    /// Begins to read the value of `key`, which stays readable whatever happens to the key.
    ///
    /// A value of several chunks is always the latest, as pinning it takes a write.
    pub async fn open(
        &mut self,
        key: &str,
        freshness: Freshness,
    ) -> Result<Option<Download<'_>>, Error> {
        let (_, mut value) = self.look_up(key, freshness).await?;
        if let Some(Value::Chunk { hash, .. }) = value {
            match self.blob(hash).await {
                Ok(bytes) => value = Some(Value::Inline(bytes)),
                // It was replaced and collected in between, or else this happens again below.
                Err(error) if error.kind() == Some(ErrorKind::Gone) => {}
                Err(error) => return Err(error),
            }
        }
        let mut pin = None;
        if !matches!(value, None | Some(Value::Inline(_)))
            && let Some((id, Applied::Pinned(pinned))) =
                self.pin_for_reading(Hold::Value(key.into())).await?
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
                Value::Inline(bytes) => pieces.push_back(Piece::Here(bytes.clone())),
                Value::Chunk { hash, .. } => pieces.push_back(Piece::Unasked(*hash)),
                Value::Chunks { list, .. } => {
                    let bytes = download.kvs.blob(*list).await?;
                    pieces.extend(list.chunks(&bytes).map(Piece::Unasked));
                    download.window = CHUNK_WINDOW;
                }
            }
        }
        Ok(download)
    }

    /// How many bytes there are in all.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The next piece. It is never empty, and never has bytes of two values.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            for piece in self.pieces.iter_mut().take(self.window) {
                if let Piece::Unasked(hash) = *piece {
                    *piece = Piece::Asked(self.kvs.client.begin(Request::Read(Read::Blob(hash)))?);
                }
            }
            match self.pieces.pop_front_if(|it| matches!(it, Piece::Here(_))) {
                Some(Piece::Here(bytes)) => return Ok(Some(bytes)),
                _ if self.pieces.is_empty() => break,
                _ => self.receive().await?,
            }
        }
        self.kvs.close(Vec::from_iter(self.pin.take())).await;
        Ok(None)
    }

    /// All that is left, in memory.
    pub async fn whole(mut self) -> Result<Bytes, Error> {
        let mut whole = Vec::with_capacity(self.size as usize);
        while let Some(piece) = self.next().await? {
            whole.extend_from_slice(&piece);
        }
        Ok(whole.into())
    }

    async fn receive(&mut self) -> Result<(), Error> {
        let (id, result) = self.kvs.client.next_reply().await?;
        let mut pieces = self.pieces.iter_mut().take(self.window);
        if let Some(piece) = pieces.find(|it| matches!(it, Piece::Asked(call) if *call == id)) {
            let Response::Blob(bytes) = result? else {
                return Err(Error::Unexpected);
            };
            *piece = Piece::Here(bytes);
        }
        Ok(())
    }
}

impl Drop for Download<'_> {
    fn drop(&mut self) {
        self.kvs.client.let_go(self.pin.as_slice());
    }
}
