//! A client that keeps the store busy.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use banyan_api::Client;
use banyan_api::message::{Change, Request, Response};
use banyan_store::{Op, Txn, Update};
use tokio::runtime::{Builder, Runtime};

pub struct Load {
    runtime: Runtime,
    client: Client,
}

pub fn commit(ops: impl IntoIterator<Item = Op>) -> Request {
    Request::Change(Change::Store(Update::Commit(Txn {
        conditions: Vec::new(),
        ops: ops.into_iter().collect(),
    })))
}

/// A value of 16 bytes that no earlier one is likely to equal.
pub fn small_put(key: String) -> Op {
    Op::Put(key, fastrand::u128(..).to_be_bytes().to_vec().into())
}

impl Load {
    pub fn new(socket: &Path) -> Self {
        Self {
            runtime: Builder::new_current_thread().enable_all().build().unwrap(),
            client: Client::new(socket),
        }
    }

    /// Makes all calls, `in_flight` at a time, and gives their rate per second. A call that fails,
    /// or a read that finds nothing, ends the benchmark.
    pub fn run(&mut self, in_flight: usize, mut requests: impl Iterator<Item = Request>) -> f64 {
        let (began, mut outstanding, mut done) = (Instant::now(), 0, 0);
        self.runtime.block_on(async {
            loop {
                for request in requests.by_ref().take(in_flight - outstanding) {
                    self.client.begin(request).unwrap();
                    outstanding += 1;
                }
                if outstanding == 0 {
                    break;
                }
                let response = self.client.next_reply().await.unwrap().1.unwrap();
                assert!(!matches!(response, Response::Value { value: None, .. }));
                (outstanding, done) = (outstanding - 1, done + 1);
            }
        });
        f64::from(done) / began.elapsed().as_secs_f64()
    }

    /// Like [`Self::run`], with requests from `next` for some seconds.
    pub fn run_for(
        &mut self,
        seconds: u64,
        in_flight: usize,
        next: impl FnMut() -> Request,
    ) -> f64 {
        let end = Instant::now() + Duration::from_secs(seconds);
        let requests = std::iter::repeat_with(next).take_while(|_| Instant::now() < end);
        self.run(in_flight, requests)
    }
}

/// Does `work` beside small writes, one every 10 ms, and gives the time of each, shortest first.
pub fn beside_small_writes<T>(socket: &Path, work: impl FnOnce() -> T) -> (T, Vec<Duration>) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let (mut load, mut times) = (Load::new(socket), Vec::new());
            while !is_done.load(Ordering::Relaxed) {
                let rate = load.run(1, [commit([small_put("small".into())])].into_iter());
                times.push(Duration::from_secs_f64(rate.recip()));
                std::thread::sleep(Duration::from_millis(10));
            }
            times.sort();
            times
        });
        let stop = Stop(&is_done);
        let result = work();
        drop(stop);
        (result, writer.join().unwrap())
    })
}
