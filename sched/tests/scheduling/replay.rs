//! Replays a synthetic month in which five accounts compete for a cluster, in virtual time.
//!
//! Each user keeps a few jobs of mixed sizes waiting, so every account could use more than its share. One
//! account floods the queue, and one is away for a week.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use banyan_sched::*;
use fastrand::Rng;

use crate::account_edits::{account, member, shares, terms};
use crate::cluster::{Cluster, job, minutes, request};

pub const DAYS: u64 = 30;
const NODES: usize = 32;
const CORES: u32 = 16;
/// Jobs are submitted, started and ended only at multiples of this many minutes.
const STEP: u64 = 15;
const STEPS_PER_DAY: u64 = 1440 / STEP;

/// An account, and how its users behave.
pub struct Competitor {
    pub name: &'static str,
    /// The shares add up to 100.
    pub shares: u32,
    pub users: u32,
    /// How many jobs each user keeps waiting.
    pub backlog: usize,
    /// The days on which the users submit nothing.
    pub away: Range<u64>,
}

const fn competitor(
    name: &'static str,
    shares: u32,
    users: u32,
    backlog: usize,
    away: Range<u64>,
) -> Competitor {
    Competitor {
        name,
        shares,
        users,
        backlog,
        away,
    }
}

pub const COMPETITORS: [Competitor; 5] = [
    competitor("physics", 40, 3, 6, 0..0),
    competitor("biology", 30, 12, 2, 0..0),
    competitor("climate", 15, 5, 3, 10..17),
    competitor("genomics", 10, 2, 250, 0..0),
    competitor("teaching", 5, 20, 1, 0..0),
];

/// A value for each of the [`COMPETITORS`].
pub type PerAccount = [f64; COMPETITORS.len()];

/// Each account's percentage of the core time that was used on these days.
pub fn percentages(days: &[PerAccount]) -> PerAccount {
    let used: PerAccount = std::array::from_fn(|index| days.iter().map(|day| day[index]).sum());
    used.map(|own| 100.0 * own / used.iter().sum::<f64>())
}

/// A job of 1 to 64 cores, and its run time in steps, which is up to 12 hours and at least half its limit.
fn draw_job(rng: &mut Rng) -> (JobSpec, u64) {
    let steps = rng.u64(1..=STEPS_PER_DAY / 2);
    let spec = JobSpec {
        time_limit: TimeLimit::Of(minutes(STEP * rng.u64(steps..=2 * steps))),
        ..job(request(None, Some(1 << rng.u32(..=6)), None))
    };
    (spec, steps)
}

/// Returns the fraction of the cluster that each account has used on each day.
pub fn replay(priority: PriorityRules, seed: u64) -> Vec<PerAccount> {
    let rules = Rules {
        priority,
        ..Rules::default()
    };
    let (mut cluster, mut rng) = (
        Cluster::with_rules(rules.clone(), &[CORES; NODES]),
        Rng::with_seed(seed),
    );
    // The index of each user's account, by uid - 1.
    let mut accounts = Vec::new();
    for (index, competitor) in COMPETITORS.iter().enumerate() {
        cluster.edit(&[account(competitor.name, shares(competitor.shares))]);
        for _ in 0..competitor.users {
            accounts.push(index);
            cluster.edit(&[member(accounts.len() as u32, competitor.name, terms(""))]);
        }
    }
    let (mut waiting, mut run_times, mut ends) =
        (vec![0; accounts.len()], BTreeMap::new(), BTreeSet::new());
    let mut days = vec![PerAccount::default(); DAYS as usize];
    for step in 0..DAYS * STEPS_PER_DAY {
        let day = step / STEPS_PER_DAY;
        cluster.now = minutes(step * STEP);
        for (_, id) in Vec::from_iter(ends.extract_if(..(step + 1, JobId(0)), |_| true)) {
            cluster.finish(id, 0);
        }
        cluster.retire_all();
        cluster.table.take_charges();
        // In a fixed order, the first users would win every tie.
        let mut users = Vec::from_iter(0..accounts.len());
        rng.shuffle(&mut users);
        for user in users {
            let competitor = &COMPETITORS[accounts[user]];
            cluster.uid = user as u32 + 1;
            while waiting[user] < competitor.backlog && !competitor.away.contains(&day) {
                let (spec, steps) = draw_job(&mut rng);
                run_times.insert(cluster.submit(spec), (user, steps));
                waiting[user] += 1;
            }
        }
        cluster.change(|table, stamp, _| table.update_priorities(stamp, &rules));
        for id in cluster.pass() {
            let (user, steps) = run_times.remove(&id).unwrap();
            waiting[user] -= 1;
            ends.insert((step + steps, id));
        }
        for &(_, id) in &ends {
            let uid = cluster.table.get(id).unwrap().1.user.uid;
            let cores: u32 = cluster.layout(id).iter().map(|&(_, tasks)| tasks).sum();
            days[day as usize][accounts[uid as usize - 1]] +=
                f64::from(cores) / (NODES as u64 * u64::from(CORES) * STEPS_PER_DAY) as f64;
        }
    }
    days
}
