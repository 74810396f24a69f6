//! Lets an errand of many calls be written as one `async` function, which its command steps through.

use std::cell::{RefCell, RefMut};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use banyan_api::message::{Error, ErrorKind, Request, Response};
use banyan_store::PinId;

use super::errands::{Errand, Findings};
use crate::check::History;
use crate::net::Shared;
use crate::user::key_prefix;
use crate::{Node, Sabotage, Violation};

/// Why an errand stops short.
pub(super) enum Halt {
    Error(Error),
    Violation(Violation),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<Violation> for Halt {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

/// What an errand wants next of its command.
pub(super) enum Step {
    Call(Request),
    Pause(Duration),
    End(Result<Findings, Halt>),
}

/// How a call went, and through which agent.
pub(super) type Answer = (Node, Result<Response, Error>);

#[derive(Default)]
struct Exchange {
    step: Option<Step>,
    answer: Option<Answer>,
    held: Vec<PinId>,
}

/// The command's end.
pub(super) struct Script {
    errand: Pin<Box<dyn Future<Output = Result<Findings, Halt>>>>,
    exchange: Rc<RefCell<Exchange>>,
}

impl Script {
    pub fn new(shared: &mut Shared, errand: Errand) -> Self {
        let exchange = Rc::<RefCell<Exchange>>::default();
        let session = Session {
            exchange: exchange.clone(),
            history: shared.ledger.history.clone(),
            rng: shared.rng.fork(),
            prefix: key_prefix(shared.user),
            reads_only_caches: shared.config.sabotage == Sabotage::CachedReads,
            is_unpinned: false,
        };
        Self {
            errand: Box::pin(session.run(errand)),
            exchange,
        }
    }

    /// Goes on after a call with its answer, and else with none.
    pub fn resume(&mut self, answer: Option<Answer>) -> Step {
        self.exchange.borrow_mut().answer = answer;
        let context = &mut Context::from_waker(Waker::noop());
        match self.errand.as_mut().poll(context) {
            Poll::Ready(end) => Step::End(end),
            Poll::Pending => {
                let step = self.exchange.borrow_mut().step.take();
                step.expect("an errand waits only for its command")
            }
        }
    }

    pub fn held(&self) -> Vec<PinId> {
        self.exchange.borrow().held.clone()
    }
}

/// The errand's end.
pub(super) struct Session {
    exchange: Rc<RefCell<Exchange>>,
    history: Rc<RefCell<History>>,
    rng: fastrand::Rng,
    /// What the history, which is of the whole store, puts before the keys of its user.
    pub prefix: String,
    pub reads_only_caches: bool,
    /// Whether full disks have refused its pin, so that a collection may take what it reads.
    pub is_unpinned: bool,
}

impl Session {
    pub async fn ask(&self, request: Request) -> Answer {
        self.take(Step::Call(request)).await;
        let answer = self.exchange.borrow_mut().answer.take();
        answer.expect("a call is resumed with its answer")
    }

    pub async fn call(&self, request: Request) -> Result<Response, Error> {
        self.ask(request).await.1.map_err(|mut error| {
            if self.is_unpinned && error.kind == ErrorKind::Gone {
                error.kind = ErrorKind::Disk;
            }
            error
        })
    }

    pub async fn pause(&self, time: Duration) {
        if !time.is_zero() {
            self.take(Step::Pause(time)).await;
        }
    }

    pub fn history(&self) -> RefMut<'_, History> {
        self.history.borrow_mut()
    }

    pub fn draw_pin(&mut self) -> PinId {
        PinId(self.rng.u64(..))
    }

    /// Holds `pin` until the command ends.
    pub fn hold(&self, pin: PinId) {
        self.exchange.borrow_mut().held.push(pin);
    }

    async fn take(&self, step: Step) {
        let mut step = Some(step);
        std::future::poll_fn(|_| match step.take() {
            Some(step) => {
                self.exchange.borrow_mut().step = Some(step);
                Poll::Pending
            }
            None => Poll::Ready(()),
        })
        .await
    }
}
