//! Operations on the store. Each makes the same calls as the real client, but one call at a time, and
//! records its reads and writes in the checked history.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::message::{
    Await, Change, Error, ErrorKind, Freshness, Query, Read, Request, Response,
};
use banyan_store::{
    Applied, CHUNK_BYTES, Event, Hash, Op, PinId, PinTarget, Scope, Txn, Update, Value, Version,
};
use bytes::Bytes;

use super::kvs_session::{KvsOpError, KvsSession};
use super::unpack;
use crate::Invariant;
use crate::check::{KvsWrite, Observation};

/// An operation on the store, which may take several calls.
#[derive(Clone, Debug)]
pub enum KvsOp {
    /// A transaction. A value of more than one chunk is uploaded first.
    Commit(Txn),
    /// Reads the bytes of a key.
    Get(String, Freshness),
    /// Reads every key and all its bytes, from one version.
    Dump {
        /// How long to wait after pinning the version, before reading.
        pause: Duration,
    },
    /// Replaces all keys with these.
    Restore(BTreeMap<String, Bytes>),
    /// Follows changes, and downloads each new value that is a single chunk.
    Watch {
        /// The key or prefix to watch.
        scope: Scope,
        /// The watch reports changes after this revision.
        after: u64,
        /// The watch ends once it has reached this revision.
        until: u64,
        /// How long to wait before each call.
        pause: Duration,
    },
}

impl KvsOp {
    /// Stores one value.
    pub fn put(key: &str, value: impl Into<Bytes>) -> Self {
        Self::put_all([(key.to_owned(), value.into())])
    }

    /// Stores values in one transaction.
    pub fn put_all(values: impl IntoIterator<Item = (String, Bytes)>) -> Self {
        let ops = values.into_iter().map(|(key, bytes)| Op::Put(key, bytes));
        Self::Commit(Txn {
            conditions: Vec::new(),
            ops: ops.collect(),
        })
    }
}

/// Pseudo-random bytes that depend only on `seed`. Values from different seeds have no chunk in common.
pub fn random_bytes(seed: u64, size: usize) -> Bytes {
    let mut bytes = vec![0; size];
    let mut hasher = blake3::Hasher::new();
    let mut source = hasher.update(&seed.to_le_bytes()).finalize_xof();
    source.fill(&mut bytes);
    bytes.into()
}

/// What a [`KvsOp`] has read.
#[derive(Debug, Default)]
pub struct KvsResults {
    /// The values that a `Get` or a `Dump` has read.
    pub values: BTreeMap<String, Bytes>,
    /// The events that a `Watch` has seen.
    pub events: Vec<Event>,
}

impl KvsSession {
    pub async fn run(mut self, kvs_op: KvsOp) -> Result<KvsResults, KvsOpError> {
        let mut results = KvsResults::default();
        match kvs_op {
            KvsOp::Commit(txn) => self.commit(txn).await?,
            KvsOp::Get(key, freshness) => {
                let bytes = self.get(&key, freshness).await?;
                results.values.extend(bytes.map(|bytes| (key, bytes)));
            }
            KvsOp::Dump { pause } => results.values = self.dump(pause).await?,
            KvsOp::Restore(values) => self.restore(values).await?,
            KvsOp::Watch {
                scope,
                mut after,
                until,
                pause,
            } => {
                while after < until {
                    self.pause(pause).await;
                    after = self.watch(&scope, after, &mut results.events).await?;
                }
            }
        }
        Ok(results)
    }

    async fn commit(&mut self, mut txn: Txn) -> Result<(), KvsOpError> {
        let write = KvsWrite::from_txn(&txn, &self.prefix);
        for op in &mut txn.ops {
            *op = self.upload(op.clone()).await?;
        }
        self.write(write, Update::Commit(txn)).await
    }

    async fn restore(&mut self, values: BTreeMap<String, Bytes>) -> Result<(), KvsOpError> {
        let write = KvsWrite::replace_all(&values);
        let (draft, _) = self.open_pin(PinTarget::Draft).await?;
        let mut ops = Vec::new();
        for (key, bytes) in values {
            ops.push(self.upload(Op::Put(key, bytes)).await?);
        }
        self.update(Update::Stage { draft, ops }).await?;
        self.write(write, Update::CommitDraft(draft)).await
    }

    async fn write(&self, write: KvsWrite, update: Update) -> Result<(), KvsOpError> {
        let write_id = self.history().begin_write(write);
        let request = Request::Change(Change::Store(update));
        let (agent, result) = self.call_with_agent(request).await;
        let result = result.map(|response| unpack!(response, Applied));
        self.history().end_write(write_id, agent, &result);
        result?;
        Ok(())
    }

    /// If `op` puts more than one chunk, uploads the chunks and returns an `Op::Link` to the upload. Returns
    /// any other `op` unchanged.
    async fn upload(&mut self, op: Op) -> Result<Op, Error> {
        let (key, bytes) = match op {
            Op::Put(key, bytes) if bytes.len() > CHUNK_BYTES => (key, bytes),
            op => return Ok(op),
        };
        let (upload, _) = self.open_pin(PinTarget::Upload).await?;
        for (position, chunk) in (0..).zip(bytes.chunks(CHUNK_BYTES)) {
            let bytes = bytes.slice_ref(chunk);
            let update = Update::Chunk {
                upload,
                position,
                bytes,
            };
            self.update(update).await?;
        }
        let size = bytes.len() as u64;
        Ok(Op::Link { key, upload, size })
    }

    async fn get(&mut self, key: &str, freshness: Freshness) -> Result<Option<Bytes>, KvsOpError> {
        let mut value = self.look_up(key, freshness).await?;
        match &value {
            None => return Ok(None),
            Some(Value::Chunks { .. }) => {}
            Some(small) => match self.download(small).await {
                Err(KvsOpError::Error(error)) if error.kind == ErrorKind::Gone => {}
                bytes => return bytes.map(Some),
            },
        }
        let began = self.history().next_time();
        let mut pin = None;
        if let Some((id, Applied::Pinned(pinned))) =
            self.pin_for_reading(PinTarget::Value(key.into())).await?
        {
            let observation = Observation::Key(self.prefix.clone() + key, pinned.clone());
            self.history().record_read(began, None, observation);
            (pin, value) = (Some(id), pinned);
        }
        let Some(value) = value else { return Ok(None) };
        let bytes = self.download(&value).await?;
        self.close_pin(pin).await;
        Ok(Some(bytes))
    }

    async fn look_up(&self, key: &str, freshness: Freshness) -> Result<Option<Value>, KvsOpError> {
        let request = match freshness {
            Freshness::Latest if !self.reads_only_caches => Request::Query(Query::Get(key.into())),
            _ => Request::Read(Read::Cached(key.into())),
        };
        let began = self.history().next_time();
        let (agent, result) = self.call_with_agent(request).await;
        let Response::Value { revision, value } = result? else {
            panic!("the answer for {key:?} is no value")
        };
        let observation = Observation::Key(self.prefix.clone() + key, value.clone());
        let mut history = self.history();
        match freshness {
            Freshness::Latest => history.record_read(began, Some(revision), observation),
            Freshness::Cached => history.record_cached_read(began, agent, revision, observation)?,
        }
        Ok(value)
    }

    async fn dump(&mut self, pause: Duration) -> Result<BTreeMap<String, Bytes>, KvsOpError> {
        let began = self.history().next_time();
        let pinned = self.pin_for_reading(PinTarget::Version).await?;
        let pin = pinned.map(|(pin, _)| pin);
        let version = self.call(Request::Query(Query::Version(pin))).await?;
        let Version { revision, root } = unpack!(version, Version);
        self.pause(pause).await;
        let (mut keys, mut more) = (BTreeMap::<String, Value>::new(), true);
        while let Some(root) = root.filter(|_| more) {
            let read = Read::List {
                root,
                revision,
                prefix: String::new(),
                after: keys.keys().next_back().cloned().unwrap_or_default(),
            };
            let page = unpack!(self.call(Request::Read(read)).await?, Listing);
            keys.extend(page.entries);
            more = page.more;
        }
        let observation = Observation::Prefix(self.prefix.clone(), keys.clone());
        self.history()
            .record_read(began, Some(revision), observation);
        let mut values = BTreeMap::new();
        for (key, value) in keys {
            values.insert(key, self.download(&value).await?);
        }
        self.close_pin(pin).await;
        Ok(values)
    }

    /// Makes one call of a watch, and adds the events to `seen`. Returns the revision that the watch has
    /// reached.
    async fn watch(
        &self,
        scope: &Scope,
        after: u64,
        seen: &mut Vec<Event>,
    ) -> Result<u64, KvsOpError> {
        let request = Request::Await(Await::Events {
            scope: scope.clone(),
            after,
        });
        let page = unpack!(self.call(request).await?, Events);
        let mut prefixed = page.clone();
        for event in &mut prefixed.events {
            event.key = format!("{}{}", self.prefix, event.key).into();
        }
        let scope = match scope {
            Scope::Key(key) => Scope::Key(self.prefix.clone() + key),
            Scope::Prefix(prefix) => Scope::Prefix(self.prefix.clone() + prefix),
        };
        self.history().record_watch(&scope, after, &prefixed)?;
        for event in page.events {
            if let Some(value @ Value::Chunk { .. }) = &event.value {
                self.download(value).await?;
            }
            seen.push(event);
        }
        Ok(page.through)
    }

    async fn download(&self, value: &Value) -> Result<Bytes, KvsOpError> {
        let chunks = match value {
            Value::Inline(bytes) => return Ok(bytes.clone()),
            Value::Chunk { hash, .. } => vec![*hash],
            Value::Chunks { list, .. } => list.chunks(&self.read_blob(*list).await?).collect(),
        };
        let mut bytes = Vec::new();
        for chunk in chunks {
            bytes.extend_from_slice(&self.read_blob(chunk).await?);
        }
        Ok(bytes.into())
    }

    async fn read_blob(&self, hash: Hash) -> Result<Bytes, KvsOpError> {
        let bytes = unpack!(self.call(Request::Read(Read::Blob(hash))).await?, Blob);
        Invariant::WholeBlobs.require(Hash::of(&bytes).has_content_of(&hash), || {
            format!("the blob {hash} was served damaged")
        })?;
        Ok(bytes)
    }

    async fn update(&self, update: Update) -> Result<Applied, Error> {
        let response = self.call(Request::Change(Change::Store(update))).await?;
        Ok(unpack!(response, Applied))
    }

    async fn open_pin(&mut self, pin_target: PinTarget) -> Result<(PinId, Applied), Error> {
        let pin = self.new_pin_id();
        let applied = self.update(Update::Open(pin, pin_target)).await?;
        self.keep_pin_open(pin);
        Ok((pin, applied))
    }

    /// Returns `None` if the instance refuses the pin because its disks are full. The read then goes on
    /// without a pin.
    async fn pin_for_reading(
        &mut self,
        pin_target: PinTarget,
    ) -> Result<Option<(PinId, Applied)>, Error> {
        match self.open_pin(pin_target).await {
            Err(error) if error.kind == ErrorKind::Disk => {
                self.is_unpinned = true;
                Ok(None)
            }
            pinned => pinned.map(Some),
        }
    }

    /// Ignores errors, since a pin that is not closed expires.
    async fn close_pin(&self, pin: Option<PinId>) {
        if let Some(pin) = pin {
            let _ = self.update(Update::Close(vec![pin])).await;
        }
    }
}
