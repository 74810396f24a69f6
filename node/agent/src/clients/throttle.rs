//! Limits each user's calls to the leader. A flood of calls waits at the agent where it was made, and delays
//! only the user who made it.

use std::collections::{BTreeMap, VecDeque};

use banyan_api::message::CallId;

/// How many of one user's calls may be in flight to the leader at once.
const MAX_IN_FLIGHT: usize = 16;
/// The most calls that one user may have outstanding at one agent, and their greatest total size.
const MAX_CALLS: usize = 2048;
const MAX_BYTES: usize = 32 << 20;

/// A queue for each uid that has calls.
#[derive(Default)]
pub struct UserThrottle(BTreeMap<u32, UserQueue>);

#[derive(Default)]
struct UserQueue {
    calls: usize,
    bytes: usize,
    queued: VecDeque<CallId>,
    /// The calls that were started and that the leader has not yet answered or reported on. Withdrawing a
    /// call does not free its slot at once.
    in_flight: Vec<CallId>,
}

impl UserThrottle {
    /// Counts a call against the user's limits until [`Self::remove_call`], or returns why it is refused.
    pub fn add_call(&mut self, uid: u32, bytes: usize) -> Result<(), String> {
        let queue = self.0.entry(uid).or_default();
        if queue.calls >= MAX_CALLS || queue.bytes + bytes > MAX_BYTES {
            return Err(format!(
                "a user has at most {MAX_CALLS} requests, of {} MiB in all, outstanding on one node; wait for some answers",
                MAX_BYTES >> 20
            ));
        }
        (queue.calls, queue.bytes) = (queue.calls + 1, queue.bytes + bytes);
        Ok(())
    }

    pub fn remove_call(&mut self, uid: u32, call: CallId, bytes: usize) {
        let queue = self.0.entry(uid).or_default();
        (queue.calls, queue.bytes) = (queue.calls - 1, queue.bytes - bytes);
        queue.queued.retain(|&other| other != call);
    }

    pub fn enqueue(&mut self, uid: u32, call: CallId) {
        self.0.entry(uid).or_default().queued.push_back(call);
    }

    pub fn next_call(&mut self) -> Option<CallId> {
        self.0.values_mut().find_map(|queue| {
            let has_slot = queue.in_flight.len() < MAX_IN_FLIGHT;
            let call = queue.queued.pop_front_if(|_| has_slot)?;
            queue.in_flight.push(call);
            Some(call)
        })
    }

    /// Frees the in-flight slots of the calls for which `is_over` is true.
    pub fn free_slots(&mut self, is_over: impl Fn(CallId) -> bool) {
        self.0.retain(|_, queue| {
            queue.in_flight.retain(|&call| !is_over(call));
            queue.calls > 0 || !queue.in_flight.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn submit_call(user_throttle: &mut UserThrottle, uid: u32, serial: u64) -> Result<(), String> {
        user_throttle
            .add_call(uid, 1)
            .map(|()| user_throttle.enqueue(uid, CallId(uid.into(), serial)))
    }

    #[test]
    fn a_flood_waits_and_is_then_refused_while_others_pass() {
        let mut user_throttle = UserThrottle::default();
        let taken = (0..).take_while(|&serial| submit_call(&mut user_throttle, 1, serial).is_ok());
        assert_eq!(taken.count(), MAX_CALLS);
        assert_eq!(
            std::iter::from_fn(|| user_throttle.next_call()).count(),
            MAX_IN_FLIGHT
        );

        submit_call(&mut user_throttle, 2, 0).unwrap();
        user_throttle.remove_call(1, CallId(1, 0), 1);
        assert_eq!(
            [user_throttle.next_call(), user_throttle.next_call()],
            [Some(CallId(2, 0)), None]
        );
        user_throttle.free_slots(|call| call == CallId(1, 0));
        assert_eq!(
            user_throttle.next_call(),
            Some(CallId(1, MAX_IN_FLIGHT as u64))
        );
    }
}
