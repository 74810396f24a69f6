//! Uses of the store, in the calls that the real client makes for them, but one call at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::kvs::Freshness;
use banyan_api::message::{Await, Change, Error, ErrorKind, Query, Read, Request, Response};
use banyan_store::{
    Applied, CHUNK_BYTES, Event, Hash, Hold, Op, PinId, Scope, Txn, Update, Value, Version,
};
use bytes::Bytes;

use super::session::{Halt, Session};
use super::unpack;
use crate::Invariant;
use crate::check::{Sight, Write};

/// What a user wants of the store.
#[derive(Clone, Debug)]
pub enum Errand {
    /// A transaction. A value of more than one chunk is uploaded first.
    Commit(Txn),
    /// Reads the bytes of a key.
    Get(String, Freshness),
    /// Reads every key and all its bytes, from one version.
    Dump {
        /// How long it idles once it has its pin.
        pause: Duration,
    },
    /// Replaces all keys by these.
    Restore(BTreeMap<String, Bytes>),
    /// Follows changes, and reads those of one chunk.
    Watch {
        /// Of which keys.
        scope: Scope,
        /// The revision that it begins after.
        after: u64,
        /// The revision that it must reach.
        until: u64,
        /// How long it idles before each call.
        pause: Duration,
    },
}

impl Errand {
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

/// A value of this size that has no chunk in common with that of another `seed`.
pub fn noise(seed: u64, size: usize) -> Bytes {
    let mut bytes = vec![0; size];
    let mut hasher = blake3::Hasher::new();
    let mut source = hasher.update(&seed.to_le_bytes()).finalize_xof();
    source.fill(&mut bytes);
    bytes.into()
}

/// What an [`Errand`] has read.
#[derive(Debug, Default)]
pub struct Findings {
    /// Of a get or a dump.
    pub values: BTreeMap<String, Bytes>,
    /// Of a watch.
    pub events: Vec<Event>,
}

impl Session {
    pub async fn run(mut self, errand: Errand) -> Result<Findings, Halt> {
        let mut findings = Findings::default();
        match errand {
            Errand::Commit(txn) => self.commit(txn).await?,
            Errand::Get(key, freshness) => {
                let bytes = self.get(&key, freshness).await?;
                findings.values.extend(bytes.map(|bytes| (key, bytes)));
            }
            Errand::Dump { pause } => findings.values = self.dump(pause).await?,
            Errand::Restore(values) => self.restore(values).await?,
            Errand::Watch {
                scope,
                mut after,
                until,
                pause,
            } => {
                while after < until {
                    self.pause(pause).await;
                    after = self.watch(&scope, after, &mut findings.events).await?;
                }
            }
        }
        Ok(findings)
    }

    async fn commit(&mut self, mut txn: Txn) -> Result<(), Halt> {
        let write = Write::of(&txn, &self.prefix);
        for op in &mut txn.ops {
            *op = self.upload(op.clone()).await?;
        }
        self.write(write, Update::Commit(txn)).await
    }

    async fn restore(&mut self, values: BTreeMap<String, Bytes>) -> Result<(), Halt> {
        let write = Write::replacing_all_by(&values);
        let (draft, _) = self.pin(Hold::Draft).await?;
        let mut ops = Vec::new();
        for (key, bytes) in values {
            ops.push(self.upload(Op::Put(key, bytes)).await?);
        }
        self.update(Update::Stage { draft, ops }).await?;
        self.write(write, Update::Adopt(draft)).await
    }

    async fn write(&self, write: Write, update: Update) -> Result<(), Halt> {
        let ticket = self.history().begin_write(write);
        let (agent, result) = self.ask(Request::Change(Change::Store(update))).await;
        let result = result.map(|response| unpack!(response, Applied));
        self.history().end_write(ticket, agent, &result);
        result?;
        Ok(())
    }

    /// Turns a put of several chunks into a link.
    async fn upload(&mut self, op: Op) -> Result<Op, Error> {
        let (key, bytes) = match op {
            Op::Put(key, bytes) if bytes.len() > CHUNK_BYTES => (key, bytes),
            op => return Ok(op),
        };
        let (upload, _) = self.pin(Hold::Upload).await?;
        for (position, chunk) in (0..).zip(bytes.chunks(CHUNK_BYTES)) {
            self.update(Update::Chunk {
                upload,
                position,
                bytes: bytes.slice_ref(chunk),
            })
            .await?;
        }
        let size = bytes.len() as u64;
        Ok(Op::Link { key, upload, size })
    }

    async fn get(&mut self, key: &str, freshness: Freshness) -> Result<Option<Bytes>, Halt> {
        let mut value = self.look_up(key, freshness).await?;
        match &value {
            None => return Ok(None),
            Some(Value::Chunks { .. }) => {}
            Some(small) => match self.download(small).await {
                Err(Halt::Error(error)) if error.kind == ErrorKind::Gone => {}
                bytes => return bytes.map(Some),
            },
        }
        let began = self.history().now();
        let mut pin = None;
        if let Some((id, Applied::Pinned(pinned))) =
            self.pin_for_reading(Hold::Value(key.into())).await?
        {
            let sight = Sight::Key(self.prefix.clone() + key, pinned.clone());
            self.history().read(began, None, sight);
            (pin, value) = (Some(id), pinned);
        }
        let Some(value) = value else { return Ok(None) };
        let bytes = self.download(&value).await?;
        self.close(pin).await;
        Ok(Some(bytes))
    }

    async fn look_up(&self, key: &str, freshness: Freshness) -> Result<Option<Value>, Halt> {
        let request = match freshness {
            Freshness::Latest if !self.reads_only_caches => Request::Query(Query::Get(key.into())),
            _ => Request::Read(Read::Cached(key.into())),
        };
        let began = self.history().now();
        let (agent, result) = self.ask(request).await;
        let Response::Value { revision, value } = result? else {
            panic!("the answer for {key:?} is no value")
        };
        let sight = Sight::Key(self.prefix.clone() + key, value.clone());
        match freshness {
            Freshness::Latest => self.history().read(began, Some(revision), sight),
            Freshness::Cached => self.history().read_cache(began, agent, revision, sight)?,
        }
        Ok(value)
    }

    async fn dump(&mut self, pause: Duration) -> Result<BTreeMap<String, Bytes>, Halt> {
        let began = self.history().now();
        let pin = self.pin_for_reading(Hold::Version).await?.map(|it| it.0);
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
        let sight = Sight::Under(self.prefix.clone(), keys.clone());
        self.history().read(began, Some(revision), sight);
        let mut values = BTreeMap::new();
        for (key, value) in keys {
            values.insert(key, self.download(&value).await?);
        }
        self.close(pin).await;
        Ok(values)
    }

    /// Gives the revision that it has reached.
    async fn watch(&self, scope: &Scope, after: u64, seen: &mut Vec<Event>) -> Result<u64, Halt> {
        let request = Request::Await(Await::Events {
            scope: scope.clone(),
            after,
        });
        let page = unpack!(self.call(request).await?, Events);
        let mut whole = page.clone();
        for event in &mut whole.events {
            event.key = format!("{}{}", self.prefix, event.key).into();
        }
        let scope = match scope {
            Scope::Key(key) => Scope::Key(self.prefix.clone() + key),
            Scope::Prefix(prefix) => Scope::Prefix(self.prefix.clone() + prefix),
        };
        self.history().watch(&scope, after, &whole)?;
        for event in page.events {
            if let Some(value @ Value::Chunk { .. }) = &event.value {
                self.download(value).await?;
            }
            seen.push(event);
        }
        Ok(page.through)
    }

    async fn download(&self, value: &Value) -> Result<Bytes, Halt> {
        let chunks = match value {
            Value::Inline(bytes) => return Ok(bytes.clone()),
            Value::Chunk { hash, .. } => vec![*hash],
            Value::Chunks { list, .. } => list.chunks(&self.blob(*list).await?).collect(),
        };
        let mut bytes = Vec::new();
        for chunk in chunks {
            bytes.extend_from_slice(&self.blob(chunk).await?);
        }
        Ok(bytes.into())
    }

    async fn blob(&self, hash: Hash) -> Result<Bytes, Halt> {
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

    async fn pin(&mut self, hold: Hold) -> Result<(PinId, Applied), Error> {
        let pin = self.draw_pin();
        let applied = self.update(Update::Open(pin, hold)).await?;
        self.hold(pin);
        Ok((pin, applied))
    }

    /// A read goes on without a pin while the disks take no writes.
    async fn pin_for_reading(&mut self, hold: Hold) -> Result<Option<(PinId, Applied)>, Error> {
        match self.pin(hold).await {
            Err(error) if error.kind == ErrorKind::Disk => {
                self.is_unpinned = true;
                Ok(None)
            }
            pinned => pinned.map(Some),
        }
    }

    /// A pin that fails to close expires.
    async fn close(&self, pin: Option<PinId>) {
        if let Some(pin) = pin {
            let _ = self.update(Update::Close(vec![pin])).await;
        }
    }
}
