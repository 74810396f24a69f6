//! What two instances say of the jobs that one lends to the other.
//!
//! A **loan** is a run of jobs of one submission, whose members are known by their offsets in it. The
//! child queues them as **guests**, and its scheduler alone gives them nodes. A job that fits in no one
//! child is lent in **parts**, one to each, and one to the parent's own nodes if it needs those too.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Array, AttemptId, EnvironmentId, Event, JobId, JobSpec, ShareEnd, Signal, Trouble, Usage, User,
};

/// A tie to a parent or a child. Each end has its own number for it, which it never reuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LinkId(pub u64);

impl LinkId {
    /// Leads from an instance to its own nodes.
    pub const OWN: Self = Self(0);
}

/// Never reused by the instance that lends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LoanId(pub u64);

/// See [`JobSpec::guest`]. The instance that a job was submitted to is its **home**.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Guest {
    /// Whence it came.
    pub link: LinkId,
    /// In which loan.
    pub loan: LoanId,
    /// The loan's first member, as its home knows it.
    pub first: AttemptId,
    /// The id of its array there.
    pub array: Option<JobId>,
    /// What its home puts before the names of this instance's nodes, such as `east/`.
    pub prefix: String,
    /// Whether its tasks wait for [`Wish::Go`] once their nodes are ready.
    pub needs_go: bool,
    /// The whole job, if this is a part.
    pub span: Option<Span>,
}

/// A job that runs in several instances, as one of its parts sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    /// All its nodes, as its home names them.
    pub whole: Placed,
    /// Where among them the nodes of this part are, ascending.
    pub positions: Vec<u32>,
    /// Tells it from other jobs on the same hosts.
    pub nonce: u64,
}

/// The nodes of a job in order of their first ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placed {
    /// Their names.
    pub nodelist: String,
    /// How many tasks each has.
    pub tasks: Vec<u32>,
}

/// A job that is lent, and not known to have started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lent {
    /// Whether it has been asked back.
    pub is_recalled: bool,
    /// What ends it once it is back, or stops it if it has started after all.
    pub fate: Option<(Trouble, String)>,
    /// For a guest that awaits the go: the nodes that are ready for it.
    pub poised: Option<Placed>,
}

/// Letters arrive once, and in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Letter {
    /// From the parent: queue these.
    Lend(Box<Lending>),
    /// From the parent.
    Down(About<Wish>),
    /// From the child.
    Up(About<Report>),
}

/// See [`Letter::Lend`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lending {
    /// In the child's names for its nodes. It has a [`JobSpec::guest`].
    pub spec: JobSpec,
    /// Whose they are.
    pub user: User,
    /// What their tasks inherit, which travels beside the letter.
    pub environment: EnvironmentId,
    /// Their indices, if they are of an array.
    pub array: Option<Array>,
    /// See [`Venue::census`](crate::Venue::census).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub census: Option<u64>,
}

/// One word about some members of a loan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct About<W> {
    /// The loan.
    pub loan: LoanId,
    /// Ranges of offsets.
    pub members: Vec<(u32, u32)>,
    /// What holds for each.
    pub word: W,
    /// With [`Report::Ended`]: the CPU time and peak memory of each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub usage: Vec<(u64, u64)>,
}

impl<W: PartialEq> About<W> {
    /// About the first so many members.
    pub fn all(loan: LoanId, count: u32, word: W) -> Self {
        let (members, usage) = (vec![(0, count)], Vec::new());
        Self {
            loan,
            members,
            word,
            usage,
        }
    }

    pub(crate) fn one(loan: LoanId, member: u32, word: W, usage: Option<Usage>) -> Self {
        let members = vec![(member, member + 1)];
        let usage = Vec::from_iter(usage.map(|it| (it.cpu_us, it.peak_kib)));
        Self {
            loan,
            members,
            word,
            usage,
        }
    }

    /// Takes in what comes next, if that says the same of one more member.
    pub(crate) fn absorb(&mut self, next: &Self) -> bool {
        /// These bound a letter.
        const MAX_RUNS: usize = 512;
        const MAX_USAGES: usize = 8192;
        let has_it = |&(start, end): &(u32, u32)| (start..end).contains(&next.members[0].0);
        let is_alike = (self.loan, &self.word) == (next.loan, &next.word)
            && self.members.len() < MAX_RUNS
            && self.usage.len() < MAX_USAGES
            && !self.members.iter().any(has_it);
        if is_alike {
            match (self.members.last_mut(), next.members[0]) {
                (Some((_, end)), (start, new_end)) if *end == start => *end = new_end,
                (_, run) => self.members.push(run),
            }
            self.usage.extend(&next.usage);
        }
        is_alike
    }

    /// The members that a loan of this size has. A sound letter names each once.
    pub(crate) fn offsets(&self, size: u64) -> impl Iterator<Item = u64> + '_ {
        let run = move |&(start, end): &(u32, u32)| u64::from(start)..size.min(end.into());
        self.members.iter().flat_map(run).take(size as usize)
    }
}

/// What a parent wants of a guest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Wish {
    /// Give it back, unless it has started.
    Recall,
    /// Start its tasks.
    Go,
    /// Pass this on to them.
    Signal(Signal),
    /// They may run so long.
    Limit(Option<Duration>),
    /// End them.
    Stop(Trouble, String),
    /// Its client has gone.
    Detach,
    /// The command of its nest has ended, in another part.
    EndNest,
    /// The parent has done with it. A part waits for this, as it may write the files of others.
    Close,
}

/// What has become of a guest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// It has started on these nodes, or they are ready if it needs the go.
    Placed(Placed),
    /// Its user should hear of this.
    Noted(Event),
    /// This part is being stopped, and so the others must be.
    Troubled(ShareEnd),
    /// It has no tasks left, or will have none.
    Ended(ShareEnd),
    /// It has not started, and will not. With a reason, it should not be sent again.
    Returned(Option<String>),
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A reader takes no more members than the loan has, so a repeat would hide the last.
    #[test]
    fn a_merged_letter_names_each_member_once() {
        let close = |member| About::one(LoanId(1), member, Wish::Close, None);
        let mut letter = close(0);
        assert!(letter.absorb(&close(1)) && !letter.absorb(&close(0)) && letter.absorb(&close(2)));
        assert_eq!(Vec::from_iter(letter.offsets(3)), [0, 1, 2]);
    }
}
