//! One blob that is sought, and whom to ask for it next.

use std::time::Instant;

/// Whom an agent can ask.
#[derive(Clone, Debug, PartialEq)]
pub struct Sources<P> {
    /// Its parent in the tree.
    pub parent: Option<P>,
    /// The other holders of the log, beginning with the leader.
    pub holders: Vec<P>,
    /// Whose word it takes that a blob is gone.
    pub judge: Judge,
}

/// See [`Sources::judge`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Judge {
    /// Its own, as it leads or is the only holder, once all the holders have said that they lack it.
    Itself,
    /// That of the first of the holders, which leads.
    Leader,
    /// Nobody's. It goes on asking.
    Nobody,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage<P> {
    Unread,
    Reading,
    Unasked,
    /// Of whom, and whether that is the parent.
    Asked(P, bool),
}

pub(super) struct Want<P> {
    pub stage: Stage<P>,
    pub wanted_at: Instant,
    /// Agents that wait for it in any case, and those that wait only for the archive's answer.
    pub fetchers: Vec<P>,
    pub borrowers: Vec<P>,
    /// Whether to look beyond the archive.
    pub is_sought: bool,
    /// Whether it belongs in the archive.
    pub is_mending: bool,
    /// Whether the archive has had its last look.
    pub is_reread: bool,
    /// The holders that have been asked in this round, and those that said that they lack it.
    asked: Vec<P>,
    pub lacking: Vec<P>,
}

pub(super) enum Next<P> {
    /// This agent, and whether it is the parent.
    Ask(P, bool),
    GiveUp,
    /// There is nobody to ask until the blob is wanted anew.
    Wait,
}

impl<P: Copy + PartialEq> Want<P> {
    pub fn new(now: Instant, stage: Stage<P>) -> Self {
        Self {
            stage,
            wanted_at: now,
            fetchers: Vec::new(),
            borrowers: Vec::new(),
            is_sought: false,
            is_mending: false,
            is_reread: false,
            asked: Vec::new(),
            lacking: Vec::new(),
        }
    }

    pub fn next_source(&mut self, sources: &Sources<P>) -> Next<P> {
        if !self.is_mending && sources.judge != Judge::Itself {
            return sources.parent.map_or(Next::Wait, |it| Next::Ask(it, true));
        }
        if let Some(&holder) = sources.holders.iter().find(|it| !self.asked.contains(it)) {
            self.asked.push(holder);
            return Next::Ask(holder, false);
        }
        let lacks = |holder| self.lacking.contains(holder);
        match sources.judge {
            Judge::Itself if sources.holders.iter().all(lacks) => Next::GiveUp,
            Judge::Leader if sources.holders.first().is_some_and(lacks) => Next::GiveUp,
            _ => Next::Wait,
        }
    }
}
