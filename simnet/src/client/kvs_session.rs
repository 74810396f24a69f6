//! Lets a [`KvsOp`] of many calls be written as one `async` function.
//!
//! The function uses a [`KvsSession`] to ask for a call or a pause, and is then suspended. The command that
//! runs the operation holds the [`KvsTask`]. That command makes the call or the pause (a `KvsStep`), and then
//! resumes the function.

use std::cell::{RefCell, RefMut};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use banyan_api::message::{Error, ErrorKind, Request, Response};
use banyan_store::PinId;

use super::kvs_ops::{KvsOp, KvsResults};
use crate::check::KvsHistory;
use crate::sim::Shared;
use crate::user::key_prefix;
use crate::{Node, Sabotage, Violation};

/// Why an operation has failed.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(super) enum KvsOpError {
    Error(#[from] Error),
    Violation(#[from] Violation),
}

/// What an operation asks its command to do next.
pub(super) enum KvsStep {
    Call(Request),
    Pause(Duration),
    End(Result<KvsResults, KvsOpError>),
}

/// The agent that answered a call, and the answer.
pub(super) type CallOutcome = (Node, Result<Response, Error>);

/// Passes steps and their outcomes between a [`KvsSession`] and its [`KvsTask`].
#[derive(Default)]
struct Mailbox {
    step: Option<KvsStep>,
    outcome: Option<CallOutcome>,
    open_pins: Vec<PinId>,
}

/// A suspended operation, which its command resumes step by step.
pub(super) struct KvsTask {
    future: Pin<Box<dyn Future<Output = Result<KvsResults, KvsOpError>>>>,
    mailbox: Rc<RefCell<Mailbox>>,
}

impl KvsTask {
    pub fn new(shared: &mut Shared, kvs_op: KvsOp) -> Self {
        let mailbox = Rc::<RefCell<Mailbox>>::default();
        let session = KvsSession {
            mailbox: mailbox.clone(),
            history: shared.checker.kvs_history.clone(),
            rng: shared.rng.fork(),
            prefix: key_prefix(shared.user),
            reads_only_caches: shared.config.sabotage == Sabotage::CachedReads,
            is_unpinned: false,
        };
        Self {
            future: Box::pin(session.run(kvs_op)),
            mailbox,
        }
    }

    /// Runs the operation to its next step. `answer` is the outcome of the last call, or `None` at the start
    /// and after a pause.
    pub fn resume(&mut self, answer: Option<CallOutcome>) -> KvsStep {
        self.mailbox.borrow_mut().outcome = answer;
        let context = &mut Context::from_waker(Waker::noop());
        match self.future.as_mut().poll(context) {
            Poll::Ready(end) => KvsStep::End(end),
            Poll::Pending => {
                let step = self.mailbox.borrow_mut().step.take();
                step.expect("an operation waits only for its command")
            }
        }
    }

    pub fn open_pins(&self) -> Vec<PinId> {
        self.mailbox.borrow().open_pins.clone()
    }
}

/// The handle through which an operation makes calls and records its history.
pub(super) struct KvsSession {
    mailbox: Rc<RefCell<Mailbox>>,
    history: Rc<RefCell<KvsHistory>>,
    rng: fastrand::Rng,
    /// The user's key prefix. The history covers the whole store, so keys are recorded with this prefix.
    pub prefix: String,
    /// Set by [`Sabotage::CachedReads`].
    pub reads_only_caches: bool,
    /// Whether the operation's pin was refused because the disks are full. A garbage collection may then
    /// remove the blobs that the operation reads, so [`Self::call`] reports `Gone` as `Disk`, which is no
    /// violation.
    pub is_unpinned: bool,
}

impl KvsSession {
    pub async fn call_with_agent(&self, request: Request) -> CallOutcome {
        self.yield_step(KvsStep::Call(request)).await;
        let answer = self.mailbox.borrow_mut().outcome.take();
        answer.expect("a call is resumed with its answer")
    }

    pub async fn call(&self, request: Request) -> Result<Response, Error> {
        self.call_with_agent(request).await.1.map_err(|mut error| {
            if self.is_unpinned && error.kind == ErrorKind::Gone {
                error.kind = ErrorKind::Disk;
            }
            error
        })
    }

    pub async fn pause(&self, time: Duration) {
        if !time.is_zero() {
            self.yield_step(KvsStep::Pause(time)).await;
        }
    }

    pub fn history(&self) -> RefMut<'_, KvsHistory> {
        self.history.borrow_mut()
    }

    pub fn new_pin_id(&mut self) -> PinId {
        PinId(self.rng.u64(..))
    }

    /// Has the command keep `pin` alive until the command ends.
    pub fn keep_pin_open(&self, pin: PinId) {
        self.mailbox.borrow_mut().open_pins.push(pin);
    }

    async fn yield_step(&self, step: KvsStep) {
        let mut step = Some(step);
        std::future::poll_fn(|_| match step.take() {
            Some(step) => {
                self.mailbox.borrow_mut().step = Some(step);
                Poll::Pending
            }
            None => Poll::Ready(()),
        })
        .await
    }
}
