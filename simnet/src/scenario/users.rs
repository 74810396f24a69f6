//! Picks the user for each command of a chaos run. The user usually has the right to give the command, but
//! not always.

use banyan_api::message::{Await, Change, Request};
use banyan_sched::JobKind;
use fastrand::Rng;

use crate::{ADMINISTRATOR, Job, Uid};

pub(super) const OPERATOR: Uid = 1003;
const USERS: [Uid; 4] = [ADMINISTRATOR, 1001, 1002, OPERATOR];

fn needs_operator(change: &Change) -> bool {
    use Change::{Drain, NodeDown, Queue, Reservation, Suspend, Undrain};
    matches!(
        change,
        Queue { .. }
            | Drain { .. }
            | Undrain { .. }
            | NodeDown { .. }
            | Suspend { .. }
            | Reservation(_)
    )
}

pub(super) struct Users(pub Rng);

impl Users {
    pub fn draw(&mut self) -> Uid {
        super::pick(&mut self.0, &USERS)
    }

    pub fn draw_submitter(&mut self, job: &Job) -> Uid {
        match job.kind {
            JobKind::Exec => self.draw_preferring(ADMINISTRATOR),
            _ => self.draw(),
        }
    }

    /// `owner` is the user who submitted the job that the request names, if it names one.
    pub fn draw_caller(&mut self, request: &Request, owner: Option<Uid>) -> Uid {
        match (request, owner) {
            (Request::Await(Await::MoveService { .. }), _) => self.draw_preferring(ADMINISTRATOR),
            (Request::Change(change), _) if needs_operator(change) => {
                self.draw_preferring(OPERATOR)
            }
            (Request::Change(_), Some(owner)) if self.0.bool() => owner,
            _ => self.draw(),
        }
    }

    /// Picks `user` three times in four, and otherwise any user.
    fn draw_preferring(&mut self, user: Uid) -> Uid {
        match self.0.u8(..4) {
            0 => self.draw(),
            _ => user,
        }
    }
}
