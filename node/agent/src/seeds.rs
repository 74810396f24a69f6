//! The `--join` list: who answers at each address, and whether this agent is a founder.

use std::time::{Duration, Instant};

use banyan_overlay::SeedAnswer;
use banyan_overlay::net::Address;
use banyan_raft::MemberId;
use tracing::{info, warn};

use crate::io::Setup;

/// How long a founder waits to hear of an existing instance before it founds one. A voter takes up to two
/// ticks to reach a seed that has restarted: one to find the old connection dead, and one to dial.
const LISTEN_FOR: Duration = Duration::from_secs(3);
const MAX_FOUNDERS: usize = 3;
/// How many seeds beyond the founders are asked in one round of join requests.
const OTHERS_PER_ROUND: usize = 5;

enum FounderState {
    /// This agent has an empty disk, and has not yet found its own address among the founders'.
    Possible,
    /// This agent is the founder at this index of the list, and founds the instance at this time.
    Due(usize, Instant),
    Never,
}

pub struct Seeds {
    seeds: Vec<(Address, SeedAnswer)>,
    founding: FounderState,
    is_new_instance: bool,
    instance_exists: bool,
}

impl Seeds {
    pub fn new(now: Instant, setup: &Setup) -> Self {
        let own = Address::Socket(setup.listen);
        let may_found = setup.meta.instance.is_none() && setup.log.is_none();
        let mut addresses = setup.seeds.clone();
        if addresses.is_empty() {
            addresses.push(own.clone());
        }
        let own_index = addresses.iter().position(|address| *address == own);
        let unanswered = |address| (address, SeedAnswer::Nobody);
        let mut seeds = Self {
            seeds: addresses.into_iter().map(unanswered).collect(),
            founding: match may_found {
                true => FounderState::Possible,
                false => FounderState::Never,
            },
            is_new_instance: setup.is_new_instance || setup.seeds.is_empty(),
            instance_exists: false,
        };
        if let Some(index) = own_index {
            seeds.handle_answer(now, index, SeedAnswer::Myself);
        }
        seeds
    }

    pub fn count(&self) -> usize {
        self.seeds.len()
    }

    pub fn get(&self, index: usize) -> &(Address, SeedAnswer) {
        &self.seeds[index]
    }

    /// The founders and some of the other seeds, each group in random order, as indices into the list. This
    /// agent's own address is left out.
    pub fn pick_round(&self, rng: &mut fastrand::Rng) -> Vec<usize> {
        let mut round = Vec::from_iter(0..self.founder_count());
        rng.shuffle(&mut round);
        let mut others =
            rng.choose_multiple(self.founder_count()..self.seeds.len(), OTHERS_PER_ROUND);
        rng.shuffle(&mut others);
        round.extend(others);
        round.retain(|&index| self.seeds[index].1 != SeedAnswer::Myself);
        round
    }

    pub fn handle_answer(&mut self, now: Instant, index: usize, answer: SeedAnswer) {
        let (address, known) = &mut self.seeds[index];
        if std::mem::replace(known, answer) != answer && answer == SeedAnswer::WrongKey {
            warn!("the agent at {address} has a different cluster key");
        }
        if answer == SeedAnswer::Myself
            && index < self.founder_count()
            && matches!(self.founding, FounderState::Possible)
        {
            self.founding = match self.is_new_instance {
                true => FounderState::Due(index, now),
                false => FounderState::Due(index, now + LISTEN_FOR),
            };
        }
    }

    /// The error to exit with, if a majority of the founders have another cluster key. One refusal is not
    /// enough, as that founder may be the one with the wrong key.
    pub fn key_error(&self) -> Option<String> {
        let founders = self.seeds.iter().take(self.founder_count());
        let refusing: Vec<_> = founders
            .filter(|(_, answer)| *answer == SeedAnswer::WrongKey)
            .map(|(address, _)| address.to_string())
            .collect();
        (refusing.len() > self.founder_count() / 2).then(|| {
            format!(
                "the cluster key differs from that of the agent at {}; \
                 give every node the same key file",
                refusing.join(" and ")
            )
        })
    }

    pub fn instance_exists(&self) -> bool {
        self.instance_exists
    }

    pub fn set_instance_exists(&mut self) {
        self.instance_exists = true;
        if let FounderState::Due(..) = std::mem::replace(&mut self.founding, FounderState::Never) {
            info!("an instance exists already, so this founder joins it");
        }
    }

    /// Whether this agent must still try the founders' addresses, to see if one is its own.
    pub fn may_be_founder(&self) -> bool {
        matches!(self.founding, FounderState::Possible) && !self.is_new_instance
    }

    /// Whether this agent is a founder that is still waiting to hear of an existing instance.
    pub fn is_listening(&self) -> bool {
        matches!(self.founding, FounderState::Due(..))
    }

    /// When it is time to found, returns this agent's member id and those of all founders. Later calls return
    /// `None`.
    pub fn poll_founding(&mut self, now: Instant) -> Option<(MemberId, Vec<MemberId>)> {
        let FounderState::Due(position, at) = self.founding else {
            return None;
        };
        let id = |position: usize| MemberId(position as u64 + 1);
        (now >= at).then(|| {
            self.founding = FounderState::Never;
            (id(position), (0..self.founder_count()).map(id).collect())
        })
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        match self.founding {
            FounderState::Due(_, at) => Some(at),
            FounderState::Possible | FounderState::Never => None,
        }
    }

    fn founder_count(&self) -> usize {
        match self.seeds.len() {
            MAX_FOUNDERS.. => MAX_FOUNDERS,
            _ => 1,
        }
    }
}
