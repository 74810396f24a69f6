//! Keeps a lease for each foreground job's client, and detaches the job when the lease expires.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use banyan_base::NodeId;
use banyan_sched::{Client, JobId};
use banyan_state::{Command, State};

use crate::leader::context::Context;

/// How long a lease lasts without renewal, as when the client's agent dies. That is longer than the client
/// searches for another agent.
const LEASE_DURATION: Duration = Duration::from_secs(45);
/// When a client hangs up (closes its connection), its lease is cut to this long. The client may be opening
/// another connection.
const LEASE_AFTER_HANGUP: Duration = Duration::from_millis(500);

struct Lease {
    /// The serial number of the client's latest attachment to the job, which grows each time the client moves
    /// to another agent. Messages about an earlier attachment are ignored.
    serial: u32,
    expires_at: Instant,
    has_hung_up: bool,
}

impl Lease {
    fn new(now: Instant, serial: u32) -> Self {
        Self {
            serial,
            expires_at: now + LEASE_DURATION,
            has_hung_up: false,
        }
    }
}

#[derive(Default)]
pub struct Leases {
    leases: BTreeMap<JobId, Lease>,
    /// Jobs whose client has hung up, or has not been heard by this leader.
    unconfirmed: BTreeSet<JobId>,
}

fn client_of(state: &State, job: JobId) -> Option<Client> {
    state.jobs().get(job)?.0.client
}

impl Leases {
    pub fn new(now: Instant, state: &State) -> Self {
        let mut leases = Self::default();
        let active = state.jobs().pending().chain(state.jobs().active());
        active.for_each(|job| leases.open(now, state, job));
        leases.unconfirmed = leases.leases.keys().copied().collect();
        leases
    }

    /// Jobs that must not start now, as their clients may be gone. A user whose `run` has failed may well
    /// have run the command again, and the work would then be done twice.
    pub fn unconfirmed(&self) -> &BTreeSet<JobId> {
        &self.unconfirmed
    }

    /// Does nothing for a job without a client in this instance.
    pub fn open(&mut self, now: Instant, state: &State, job: JobId) {
        let client = client_of(state, job);
        if let Some(client) = client.filter(|client| !client.node.is_remote()) {
            let lease = Lease::new(now, client.serial);
            self.leases.entry(job).or_insert(lease);
        }
    }

    pub fn close(&mut self, job: JobId) {
        self.leases.remove(&job);
        self.unconfirmed.remove(&job);
    }

    pub fn renew(&mut self, cx: &mut Context, job: JobId, node: NodeId, serial: u32) {
        let Some(lease) = self.leases.get_mut(&job) else {
            return;
        };
        if serial < lease.serial || (serial == lease.serial && lease.has_hung_up) {
            return;
        }
        *lease = Lease::new(cx.now, serial);
        self.unconfirmed.remove(&job);
        let client = Client { node, serial };
        if client_of(cx.state, job).is_some_and(|known| known != client) {
            cx.propose(Command::Attach(job, client));
        }
    }

    pub fn handle_hangup(&mut self, now: Instant, job: JobId, serial: u32) {
        if let Some(lease) = self.leases.get_mut(&job)
            && serial >= lease.serial
        {
            (lease.serial, lease.has_hung_up) = (serial, true);
            lease.expires_at = lease.expires_at.min(now + LEASE_AFTER_HANGUP);
            self.unconfirmed.insert(job);
        }
    }

    /// Does not count a pause of this agent as silence of the clients. A hang-up still counts.
    pub fn handle_pause(&mut self, now: Instant, pause: Duration) {
        for lease in self.leases.values_mut().filter(|lease| !lease.has_hung_up) {
            lease.expires_at = (lease.expires_at + pause).min(now + LEASE_DURATION);
        }
    }

    pub fn handle_tick(&mut self, cx: &mut Context) {
        self.leases.retain(|&job, lease| {
            let Some(client) = client_of(cx.state, job) else {
                return false;
            };
            if cx.now >= lease.expires_at {
                cx.propose(Command::Detach(job, lease.serial.max(client.serial)));
            }
            true
        });
    }
}
