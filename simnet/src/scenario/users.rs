//! Who gives the commands of a chaos run. Most have the right to, and some do not.

use banyan_api::message::{Await, Change, Request};
use banyan_sched::JobKind;
use fastrand::Rng;

use crate::{ADMINISTRATOR, Job, Uid};

pub(super) const OPERATOR: Uid = 1003;
const USERS: [Uid; 4] = [ADMINISTRATOR, 1001, 1002, OPERATOR];

pub(super) struct Users(Rng);

impl Users {
    pub fn new(rng: Rng) -> Self {
        Self(rng)
    }

    pub fn draw(&mut self) -> Uid {
        USERS[self.0.usize(..USERS.len())]
    }

    pub fn draw_submitter(&mut self, job: &Job) -> Uid {
        match job.kind {
            JobKind::Exec => self.mostly(ADMINISTRATOR),
            _ => self.draw(),
        }
    }

    /// `owner` has submitted the job that the request names, if it names one.
    pub fn draw_caller(&mut self, request: &Request, owner: Option<Uid>) -> Uid {
        match (request, owner) {
            (Request::Await(Await::MoveService { .. }), _) => self.mostly(ADMINISTRATOR),
            (
                Request::Change(
                    Change::Queue { .. }
                    | Change::Drain { .. }
                    | Change::Undrain { .. }
                    | Change::NodeDown { .. },
                ),
                _,
            ) => self.mostly(OPERATOR),
            (Request::Change(_), Some(owner)) if self.0.bool() => owner,
            _ => self.draw(),
        }
    }

    fn mostly(&mut self, user: Uid) -> Uid {
        if self.0.u8(..4) == 0 {
            self.draw()
        } else {
            user
        }
    }
}
