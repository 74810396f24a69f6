//! What a parent makes of its children's reports, and of their silence. A child is trusted only with
//! the jobs that it has been lent.

use super::JobTable;
use super::lifecycle::{MAX_NODELIST_BYTES, Start};
use crate::{
    About, Amounts, ClusterVersion, Event, Failure, JobId, JobState, KeeperId, LinkId, LoanId,
    MAX_PER_NODE, NodeId, Part, Placed, Report, Share, ShareEnd, Stamp, Trouble, Usage, Wish,
    hostlist,
};

/// Longer than any clause of a child that runs this release.
const MAX_CLAUSE_BYTES: usize = 2048;

impl Part {
    /// Says where a clause comes from.
    fn quote(&self, clause: &str) -> String {
        let clause = &clause[..clause.floor_char_boundary(MAX_CLAUSE_BYTES)];
        match self.link {
            LinkId::OWN => clause.into(),
            _ => format!("{}: {clause}", self.name()),
        }
    }

    fn quote_end(&self, end: &ShareEnd) -> ShareEnd {
        let trouble = end.trouble.as_ref().map(|(trouble, clause)| match trouble {
            Trouble::Returned => (Trouble::NodeLost, self.quote(clause)),
            _ => (*trouble, self.quote(clause)),
        });
        ShareEnd {
            exit: end.exit,
            trouble,
            ..ShareEnd::default()
        }
    }

    /// The parent's names for so many of the child's nodes.
    fn rename(&self, nodelist: &str, count: usize) -> Option<String> {
        let nodelist = hostlist::prefixed(&self.prefix, nodelist);
        let names = hostlist::expand(&nodelist)
            .ok()
            .filter(|_| nodelist.len() <= MAX_NODELIST_BYTES)?;
        (count > 0 && names.len() == count).then_some(nodelist)
    }

    fn translate(&self, event: &Event) -> Option<Event> {
        Some(match event {
            Event::NodeDown(name) => Event::NodeDown(self.rename(name, 1)?),
            Event::NodeBack(name) => Event::NodeBack(self.rename(name, 1)?),
            Event::Replace(clause) => Event::Replace(self.quote(clause)),
            Event::Survive(clause) => Event::Survive(self.quote(clause)),
            Event::Drain(clause) => Event::Drain(self.quote(clause)),
            &Event::Resize {
                nodes,
                ref nodelist,
            } if self.places.is_empty() => {
                let nodelist = self.rename(nodelist, nodes as usize)?;
                Event::Resize { nodes, nodelist }
            }
            _ => return None,
        })
    }
}

impl JobTable {
    /// Takes a letter from the child at `link`.
    pub fn read_report(&mut self, stamp: Stamp, link: LinkId, about: &About<Report>) -> Option<()> {
        let loan = self.loan(about.loan)?;
        let part = loan.parts.iter().find(|part| part.link == link)?.clone();
        let size = loan.jobs.end - loan.jobs.start;
        let word = match &about.word {
            Report::Placed(Placed { nodelist, tasks }) => {
                let is_sound = tasks.iter().all(|count| (1..=MAX_PER_NODE).contains(count));
                match part.rename(nodelist, tasks.len()).filter(|_| is_sound) {
                    Some(nodelist) => Report::Placed(Placed {
                        nodelist,
                        tasks: tasks.clone(),
                    }),
                    None => {
                        let clause =
                            part.quote("the names of the job's nodes are malformed or too long");
                        Report::Ended(ShareEnd::troubled(Trouble::Spawn, clause))
                    }
                }
            }
            Report::Noted(event) => Report::Noted(part.translate(event)?),
            Report::Troubled(end) => Report::Troubled(part.quote_end(end)),
            Report::Ended(end) => Report::Ended(part.quote_end(end)),
            Report::Returned(refusal) => {
                Report::Returned(refusal.as_ref().map(|it| part.quote(it)))
            }
        };
        let mut usages = about
            .usage
            .iter()
            .map(|&(cpu_us, peak_kib)| Usage { cpu_us, peak_kib });
        for offset in about.offsets(size) {
            let usage = usages.next().unwrap_or_default();
            if let Some(id) = self.lent_job(link, about.loan, offset) {
                self.follow_report(stamp, id, &part, &word, usage);
            }
        }
        Some(())
    }

    fn follow_report(&mut self, stamp: Stamp, id: JobId, part: &Part, word: &Report, usage: Usage) {
        let is_waiting = self.jobs.get(&id).is_some_and(|job| job.lent().is_some());
        match (word, is_waiting) {
            (Report::Placed(placed), true) => _ = self.handle_placed(stamp, id, part.link, placed),
            (Report::Noted(event), _) => self.note(stamp, id, event.clone()),
            (Report::Troubled(end), false) => self.share_trouble(stamp, id, end),
            (Report::Ended(end), false) if let Some(loss) = self.as_loss(part, end) => {
                self.end_part(stamp, id, part.link, &loss, usage);
            }
            (Report::Ended(end), false) => _ = self.end_part(stamp, id, part.link, end, usage),
            (Report::Ended(end), true) => {
                let unexplained = || (Trouble::Spawn, part.quote("it has ended without starting"));
                self.end_unstarted(stamp, id, end.trouble.clone().unwrap_or_else(unexplained));
            }
            (Report::Returned(refusal), true) => {
                if !part.places.is_empty() {
                    self.wish(id, Wish::Close);
                }
                self.take_back(stamp, id, refusal.clone().map(|it| (part.link, it)));
            }
            (Report::Returned(_), false) => {
                let clause = part.quote("its nodes were given up before the go had come");
                let end = ShareEnd::troubled(Trouble::NodeLost, clause);
                self.end_part(stamp, id, part.link, &end, usage);
            }
            (Report::Placed(_), false) | (Report::Troubled(_), true) => {}
        }
    }

    /// A part whose launch has failed after the go counts as lost. That stops the other parts, which
    /// would wait for its ranks and its output.
    fn as_loss(&self, part: &Part, end: &ShareEnd) -> Option<ShareEnd> {
        let (trouble, clause) = end.trouble.as_ref()?;
        let is_unstarted = *trouble == Trouble::Spawn && end.exit.is_none();
        (is_unstarted && !part.places.is_empty() && self.version >= ClusterVersion::V2)
            .then(|| ShareEnd::troubled(Trouble::NodeLost, clause.clone()))
    }

    fn handle_placed(
        &mut self,
        stamp: Stamp,
        id: JobId,
        link: LinkId,
        placed: &Placed,
    ) -> Option<()> {
        let mut placed = placed.clone();
        if self.loan_of(id)?.placed.is_some() {
            let loan = self.loan_mut(self.jobs.get(&id)?.loan()?)?;
            loan.parts
                .iter_mut()
                .for_each(|part| part.is_ready |= part.link == link);
            placed = loan
                .placed
                .clone()
                .filter(|_| loan.parts.iter().all(|part| part.is_ready))?;
        }
        if self.guest(id).is_some_and(|guest| guest.needs_go) {
            self.lent_mut(id)?.poised = Some(placed.clone());
            self.report(id, Report::Placed(placed), None);
            return Some(());
        }
        self.begin_lent(stamp, id, placed)
    }

    /// Begins the attempt of a job that its children have started, or are ready to.
    pub(super) fn begin_lent(&mut self, stamp: Stamp, id: JobId, placed: Placed) -> Option<()> {
        let (loan, span) = (
            self.loan_of(id)?,
            self.guest(id).and_then(|it| it.span.as_ref()),
        );
        let mut links = vec![loan.parts.first()?.link; placed.tasks.len()];
        for part in &loan.parts {
            part.places
                .iter()
                .for_each(|&at| links[at as usize] = part.link);
        }
        let share = |(at, (&tasks, link)): (usize, (&u32, LinkId))| {
            let position = span.and_then(|it| it.positions.get(at).copied());
            let node = NodeId::at(position.unwrap_or(at as u32));
            Share {
                node,
                keeper: KeeperId(link.0),
                tasks,
                gpus: 0,
            }
        };
        let layout = placed
            .tasks
            .iter()
            .zip(links)
            .enumerate()
            .map(share)
            .collect();
        if loan.needs_go {
            self.wish(id, Wish::Go);
        }
        let fate = self.stop_waiting(id)?.fate;
        self.defer(id, |it| *it = Default::default());
        self.announce(id, JobState::Starting, true);
        let held = vec![Amounts::default(); placed.tasks.len()];
        self.begin(stamp, id, (layout, placed.nodelist), held, None, Start::Now);
        let (trouble, reason) = fate.filter(|(trouble, _)| *trouble != Trouble::Returned)?;
        self.trouble(stamp, id, trouble, reason);
        Some(())
    }

    fn share_trouble(&mut self, stamp: Stamp, id: JobId, end: &ShareEnd) {
        match (end.trouble.clone(), self.attempt_mut(id)) {
            (Some((Trouble::Mpi, clause)), Some(attempt)) => {
                let (attempt, exit) = (attempt.id, end.exit);
                self.fail(stamp, attempt, Failure { exit, clause })
            }
            (Some((trouble, reason)), _) => self.trouble(stamp, id, trouble, reason),
            (None, _) => {}
        }
    }

    /// A part may end twice, if it fails to write the files after its own tasks have ended.
    fn end_part(
        &mut self,
        stamp: Stamp,
        id: JobId,
        link: LinkId,
        end: &ShareEnd,
        usage: Usage,
    ) -> Option<()> {
        self.share_trouble(stamp, id, end);
        let (is_nest, leads) = (self.is_nest(id), self.leads(id));
        let attempt = self.attempt_mut(id)?;
        let has_command = leads && attempt.layout.shares().next()?.keeper.0 == link.0;
        let own = attempt
            .remaining
            .extract_if(.., |_, (keeper, _)| keeper.0 == link.0);
        if own.count() == 0 {
            return None;
        }
        attempt.usage.add(usage);
        attempt.count_exit(end.exit.filter(|_| has_command || !is_nest));
        if attempt.is_spent() {
            self.conclude(stamp, id);
        } else if is_nest && has_command {
            self.end_nest(id);
        }
        Some(())
    }

    /// A job that did not need the go counts as started if it is lost.
    fn end_unstarted(
        &mut self,
        stamp: Stamp,
        id: JobId,
        (trouble, reason): (Trouble, String),
    ) -> Option<()> {
        let needs_go = self.loan_of(id)?.needs_go;
        if trouble == Trouble::NodeLost && needs_go {
            self.recall(stamp, id, None);
            return Some(());
        }
        self.wish(id, Wish::Close);
        let fate = self
            .stop_waiting(id)?
            .fate
            .filter(|it| it.0 != Trouble::Returned);
        self.deactivate(id);
        let (trouble, reason) = fate.unwrap_or((trouble, reason));
        if trouble == Trouble::NodeLost {
            self.count_begun(id);
            self.job_mut(id)?.attempts += 1;
        }
        if trouble == Trouble::NodeLost && self.may_requeue(id) {
            let job = self.job_mut(id)?;
            job.record(stamp, Event::Trouble(trouble, reason));
            job.record(stamp, Event::Requeue);
            self.enter_pending(id);
            return Some(());
        }
        self.defer(id, |it| *it = Default::default());
        self.refuse(stamp, id, trouble, reason)
    }

    /// Gives up on what the child at `link` has of a loan. `how` follows the child's name.
    pub fn lose_loan(&mut self, stamp: Stamp, link: LinkId, id: LoanId, how: &str) -> Option<()> {
        let loan = self.loan(id)?;
        let part = loan.parts.iter().find(|part| part.link == link)?.clone();
        let clause = format!("instance {} {how}", part.name());
        let word = Report::Ended(ShareEnd::troubled(Trouble::NodeLost, clause));
        for offset in 0..loan.jobs.end - loan.jobs.start {
            let Some(job) = self.lent_job(link, id, offset) else {
                continue;
            };
            if self.awaits(job, link) {
                // One that has yet to start is closed as it is taken back.
                if self.attempt_mut(job).is_some() {
                    self.wish_of(link, job, Wish::Close);
                }
                self.follow_report(stamp, job, &part, &word, Usage::default());
            }
        }
        Some(())
    }

    /// Whether the child at `link` has yet to end its part of a lent job. It may be the writer of the
    /// files for as long as the job runs.
    pub fn awaits(&self, id: JobId, link: LinkId) -> bool {
        let Some((job, of)) = self.get(id) else {
            return false;
        };
        job.attempt().is_none_or(|attempt| {
            let first = attempt
                .layout
                .shares()
                .next()
                .filter(|_| !attempt.directive.stop);
            let writer = first
                .filter(|_| of.spec.process.has_files())
                .map(|it| it.keeper);
            (attempt.remaining.values().map(|it| it.0).chain(writer))
                .any(|keeper| keeper.0 == link.0)
        })
    }
}
