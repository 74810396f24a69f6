//! The names that MPI programs publish. They are keys in the user's part of the outermost instance's store, so the
//! steps of different batch jobs find each other too.
//!
//! A key is `.mpi/HASH/JOB.TIME.RANDOM`, with the hash of the name, the id of the outermost job that has published it,
//! and the time when it did. A helper removes its keys at its end. Those of a helper that was killed count for
//! nothing once their job has ended, and the next helper that publishes anything removes them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::{Error, SOCKET_VARIABLE};
use banyan_api::kvs::Kvs;
use banyan_api::store::Scope;
use banyan_pmi::helper::Answer;
use banyan_protocol::subinstance::{ENCLOSING_SOCKETS, LOCAL_JOB_ID};
use banyan_sched::{JobId, JobPath, JobState};
use bytes::Bytes;
use tokio::time::timeout;

use crate::failure::{Context, Failure, Outcome};
use crate::{calls, job};

const PREFIX: &str = ".mpi/";
/// Ends the key of a name that the first lookup removes.
const ONCE: &str = ".once";
/// How long a helper stays after its tasks, for other jobs to read the names that are for them.
const READER_TIMEOUT: Duration = Duration::from_secs(10);
const READER_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// After this long without an answer from the store, an ending helper leaves its keys to the next one.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

/// The names of this helper, and its access to all others of its user.
pub struct Names {
    sockets: OsString,
    job: JobId,
    /// The keys that this helper has written and has not removed.
    own_keys: RefCell<BTreeSet<String>>,
    has_swept: Cell<bool>,
}

fn prefix_of(name: &[u8]) -> String {
    format!("{PREFIX}{}/", &blake3::hash(name).to_hex()[..32])
}

/// The job and the time in a key.
fn origin_of(key: &str) -> Option<(JobId, u64)> {
    let mut numbers = key
        .rsplit_once('/')?
        .1
        .split('.')
        .map(|text| text.parse().ok());
    Some((JobId(numbers.next()??), numbers.next()??))
}

impl Names {
    pub fn of_own_job() -> Outcome<Self> {
        let path: Option<JobPath> = std::env::var(LOCAL_JOB_ID)
            .ok()
            .and_then(|id| id.parse().ok());
        let job = path.and_then(|path| Some(path.jobs().first()?.id));
        let outermost = std::env::var_os(ENCLOSING_SOCKETS)
            .and_then(|list| std::env::split_paths(&list).next());
        let sockets = outermost
            .map(OsString::from)
            .or(std::env::var_os(SOCKET_VARIABLE));
        let (job, sockets) = job
            .zip(sockets)
            .ok_or_else(|| Failure::usage("this runs in no job"))?;
        Ok(Self {
            sockets,
            job,
            own_keys: RefCell::default(),
            has_swept: Cell::new(false),
        })
    }

    fn store(&self) -> Kvs {
        Kvs::new(Client::new(&self.sockets).patient())
    }

    pub async fn publish(&self, name: &[u8], value: Bytes, is_read_once: bool) -> Outcome<Answer> {
        let mut store = self.store();
        if !self.has_swept.replace(true) {
            self.live_keys(&mut store, PREFIX).await?;
        }
        let suffix = if is_read_once { ONCE } else { "" };
        let (prefix, time) = (prefix_of(name), job::now().0.unsigned_abs());
        let random = getrandom::u32().cannot("get a random number")?;
        let key = format!("{prefix}{}.{time}.{random}{suffix}", self.job.0);
        self.own_keys.borrow_mut().insert(key.clone());
        store.put(&key, value).await?;
        if !is_read_once {
            let is_replaced = |old: &String| old.starts_with(&prefix) && *old != key;
            let replaced = Vec::from_iter(self.own_keys.borrow_mut().extract_if(.., is_replaced));
            for old in replaced {
                store.remove(&old).await?;
            }
        }
        Ok(Answer::DONE)
    }

    pub async fn unpublish(&self, name: &[u8]) -> Outcome<Answer> {
        let (mut store, prefix, mut answer) = (self.store(), prefix_of(name), Answer::NotFound);
        // Another rank of the job may have published it, on another node.
        for key in self
            .live_keys(&mut store, &format!("{prefix}{}.", self.job.0))
            .await?
        {
            store.remove(&key).await?;
            self.own_keys.borrow_mut().remove(&key);
            answer = Answer::DONE;
        }
        Ok(answer)
    }

    /// If several jobs have published the name, this job's value counts, and otherwise the newest. Values that are read
    /// once are read in the order in which they came.
    pub async fn look_up(&self, name: &[u8], wait: Duration) -> Outcome<Answer> {
        let (mut store, prefix) = (self.store(), prefix_of(name));
        if wait.is_zero() {
            return Ok(self
                .read(&mut store, &prefix)
                .await?
                .map_or(Answer::NotFound, Answer::Done));
        }
        let mut watcher = self.store();
        let found = async {
            loop {
                let mut watch = watcher.watch(Scope::Prefix(prefix.clone()), None).await?;
                if let Some(value) = self.read(&mut store, &prefix).await? {
                    return Ok(Answer::Done(value));
                }
                // If the watch has fallen behind, the next one starts afresh.
                let _ = watch.next().await;
            }
        };
        timeout(wait, found).await.unwrap_or(Ok(Answer::NotFound))
    }

    async fn read(&self, store: &mut Kvs, prefix: &str) -> Result<Option<Bytes>, Error> {
        let mut keys = self.live_keys(store, prefix).await?;
        let order = |key: &String, time: u64| if key.ends_with(ONCE) { !time } else { time };
        keys.sort_by_key(|key| {
            origin_of(key).map(|(job, time)| (job == self.job, order(key, time)))
        });
        for key in keys.iter().rev() {
            // Of several jobs that read a name which is for one, the one that removes it gets it.
            if let Some(value) = store.get(key).await?
                && (!key.ends_with(ONCE) || store.remove(key).await?)
            {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    /// The keys under `prefix` whose jobs have not ended. It removes the others.
    async fn live_keys(&self, store: &mut Kvs, prefix: &str) -> Result<Vec<String>, Error> {
        let mut by_job = BTreeMap::<_, Vec<_>>::new();
        let add = |entries: Vec<(String, _)>| {
            for (key, _) in entries {
                if let Some((job, _)) = origin_of(&key) {
                    by_job.entry(job).or_default().push(key);
                }
            }
            Ok::<_, Error>(())
        };
        store.list(prefix, add).await?;
        let mut live = Vec::new();
        for (job, keys) in by_job {
            let is_live = job == self.job
                || match store.client().job(job.into()).await {
                    Err(error) if calls::is_refusal(&error) => false,
                    detail => {
                        let state = detail?.info.state;
                        !state.has_ended() && state != JobState::Pending
                    }
                };
            match is_live {
                true => live.extend(keys),
                false => {
                    for key in keys {
                        store.remove(&key).await?;
                    }
                }
            }
        }
        Ok(live)
    }

    /// Waits a while for other jobs to take the names that are read once. The last call that two jobs make together is
    /// over for one of them before the other has read its part.
    pub async fn await_readers(&self) {
        let mut keys = self.own_keys.borrow().clone();
        keys.retain(|key| key.ends_with(ONCE));
        let mut store = self.store();
        let all_read = async {
            for key in keys {
                while let Ok(found) = store.get(&key).await {
                    if found.is_none() {
                        self.own_keys.borrow_mut().remove(&key);
                        break;
                    }
                    tokio::time::sleep(READER_POLL_INTERVAL).await;
                }
            }
        };
        let _ = timeout(READER_TIMEOUT, all_read).await;
    }

    pub async fn remove_all(&self) {
        let mut store = self.store();
        for key in self.own_keys.take() {
            if !matches!(
                timeout(REMOVAL_TIMEOUT, store.remove(&key)).await,
                Ok(Ok(_))
            ) {
                break;
            }
        }
    }
}
