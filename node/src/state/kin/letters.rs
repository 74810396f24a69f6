//! Writing letters to other instances, and reading theirs.

use std::collections::BTreeMap;

use banyan_api::stream::Chunk;
use banyan_overlay::{InstanceId, frame};
use banyan_sched::{
    self as sched, About, Admission, ClusterVersion, Inherited, JobId, JobKind, Lending, LinkId,
    LoanId, NodeId, Origin, Profile, QueueState, Report, Role, Submission,
};
use banyan_store::{Blob, Hash};
use bytes::Bytes;
use imbl::Vector;
use serde::{Deserialize, Serialize};

use super::{Link, Stage, Terms};
use crate::state::State;

/// The most that one [`Mail`] carries, so that it fits in an entry of the reader's log.
pub const MAX_MAIL_BYTES: usize = 860 << 10;
/// With this much unread by the parent, the output of its jobs has to wait.
const FULL_OUTBOX_BYTES: usize = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Letter {
    Jobs(sched::Letter),
    /// From the parent: it, its parent, and so on.
    Ancestors(Vec<InstanceId>),
    /// From the child: it has these nodes, in place of any of their names, and no longer those others.
    Nodes(Vec<Profile>, Vec<String>),
    /// From the child: output to store, of the member at this offset.
    Output(LoanId, u64, Vec<Chunk>),
    /// From the child: it takes no more jobs.
    Leaving,
}

/// The letters that the other end is not known to have read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outbox {
    /// How many came before them.
    confirmed: u64,
    /// Each encoded, and with the environment that it names.
    letters: Vector<(Bytes, Option<Hash>)>,
    bytes: usize,
}

/// Consecutive letters.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Mail {
    /// How many came before them.
    pub first: u64,
    /// Each encoded.
    pub letters: Vec<Bytes>,
    /// The environments that they name.
    pub environments: Vec<Bytes>,
}

impl Mail {
    /// How many letters have come with its last.
    pub fn end(&self) -> u64 {
        self.first.saturating_add(self.letters.len() as u64)
    }
}

impl Outbox {
    /// How many letters were ever written.
    pub fn written(&self) -> u64 {
        self.confirmed + self.letters.len() as u64
    }

    /// How many the log knows to be read.
    pub fn confirmed(&self) -> u64 {
        self.confirmed
    }

    /// Whether output must wait.
    pub fn is_full(&self) -> bool {
        self.bytes >= FULL_OUTBOX_BYTES
    }

    /// Those after the first `count`.
    pub fn after(&self, count: u64) -> impl Iterator<Item = &(Bytes, Option<Hash>)> {
        let first = count.saturating_sub(self.confirmed) as usize;
        (first..self.letters.len()).map(|at| &self.letters[at])
    }

    pub(super) fn environments(&self) -> impl Iterator<Item = Hash> {
        self.letters
            .iter()
            .filter_map(|(_, environment)| *environment)
    }

    pub(super) fn confirm(&mut self, count: u64) {
        while self.confirmed < count
            && let Some((letter, _)) = self.letters.pop_front()
        {
            self.confirmed += 1;
            self.bytes -= letter.len();
        }
    }
}

impl Terms {
    /// Why a child cannot run the jobs, as a clause.
    fn objection(
        &self,
        Lending {
            spec, user, array, ..
        }: &Lending,
    ) -> Option<String> {
        let (owner, guest) = (&self.owner, spec.guest.as_ref()?);
        let is_whole = guest.span.as_ref().is_none_or(|span| {
            let (positions, nodes) = (&span.positions, span.whole.tasks.len() as u32);
            positions.is_sorted_by(|a, b| a < b)
                && positions.last().is_some_and(|&last| last < nodes)
                && positions
                    .iter()
                    .map(|&at| &span.whole.tasks[at as usize])
                    .eq(&spec.shape.host_tasks)
                && span
                    .whole
                    .tasks
                    .iter()
                    .map(|&it| u64::from(it))
                    .sum::<u64>()
                    <= sched::MAX_TASKS.into()
                && array.as_ref().is_none_or(|it| it.size() == 1)
        });
        let is_job = matches!(
            spec.kind,
            JobKind::Background { requeue: false } | JobKind::Foreground
        ) && !matches!(spec.process.role, Role::Relay(_));
        if owner.uid != 0 && user.uid != owner.uid {
            Some(format!("it runs only jobs of its owner, {}", owner.name))
        } else if owner.uid == 0 && user.has_root() && !self.allows_root {
            Some(
                "it runs no jobs of root (uid 0) or its group for its parent, as it joined without --allow-root"
                    .into(),
            )
        } else {
            (!is_whole || !is_job).then(|| "the job is malformed".into())
        }
    }
}

impl State {
    /// Says whether it was short enough.
    pub(super) fn write(&mut self, to: LinkId, letter: &Letter) -> bool {
        let Some(link) = self.kin.links.get_mut(&to).filter(|link| link.is_live()) else {
            return true;
        };
        let environment = match letter {
            Letter::Jobs(sched::Letter::Lend(lending)) => Some(Hash(lending.environment.0)),
            _ => None,
        };
        let bytes = frame::encode(letter);
        let is_short = bytes.len() < MAX_MAIL_BYTES;
        if is_short {
            link.outbox.bytes += bytes.len();
            link.outbox.letters.push_back((bytes, environment));
        }
        is_short
    }

    /// Moves the job table's letters into their outboxes. Those for its own nodes are read at once.
    pub(in crate::state) fn send_mail(&mut self) {
        while self.jobs.has_mail() {
            (self.jobs.take_mail().into_iter()).for_each(|(to, letter)| self.send(to, letter));
        }
    }

    fn send(&mut self, to: LinkId, letter: sched::Letter) {
        if to == LinkId::OWN {
            return self.read_of_jobs(to, letter, &BTreeMap::new());
        }
        let letter = Letter::Jobs(letter);
        if !self.write(to, &letter)
            && let Letter::Jobs(sched::Letter::Lend(lending)) = letter
            && let Some(refusal) =
                returned(&lending, Some("the job is too large to send there".into()))
        {
            self.jobs.read_report(self.stamp, to, &refusal);
        }
    }

    pub(super) fn read_mail(&mut self, from: LinkId, mail: Mail) {
        let blobs = mail.environments.into_iter().map(Blob::new);
        let environments = BTreeMap::from_iter(blobs.map(|blob| (blob.hash(), blob)));
        let census = self.kin.links[&from].census;
        for (number, letter) in (mail.first..u64::MAX).zip(mail.letters) {
            let Some(link) = self
                .kin
                .links
                .get_mut(&from)
                .filter(|link| link.read == number)
            else {
                continue;
            };
            link.read += 1;
            if !link.is_live() {
                continue;
            }
            use sched::Letter::{Down, Lend, Up};
            match (frame::decode(&letter), link.is_parent()) {
                (Ok(Letter::Jobs(it @ (Lend(_) | Down(_)))), true)
                | (Ok(Letter::Jobs(it @ Up(_))), false) => {
                    self.read_of_jobs(from, it, &environments)
                }
                (Ok(Letter::Ancestors(ancestors)), true) => self.hear_ancestors(from, ancestors),
                (Ok(Letter::Nodes(new, gone)), false) => self.hear_nodes(from, new, gone),
                (Ok(Letter::Output(loan, offset, chunks)), false) => {
                    self.hear_output(from, (loan, offset), chunks)
                }
                (Ok(Letter::Leaving), false) => _ = self.part(from, false),
                // Going on without it would leave the two ends at odds.
                _ => self.sever(from, false),
            }
        }
        if self.kin.links[&from].census != census {
            self.offer_nodes();
        }
    }

    fn read_of_jobs(
        &mut self,
        from: LinkId,
        letter: sched::Letter,
        environments: &BTreeMap<Hash, Blob>,
    ) {
        match letter {
            sched::Letter::Up(about) => _ = self.jobs.read_report(self.stamp, from, &about),
            sched::Letter::Down(about) => (self.jobs).read_wish(
                self.stamp,
                (&self.settings.rules, &self.nodes),
                from,
                &about,
            ),
            sched::Letter::Lend(lending) => {
                let refusal = returned(&lending, None);
                if let (Err(reason), Some(about)) =
                    (self.host(from, *lending, environments), refusal)
                {
                    self.send(
                        from,
                        sched::Letter::Up(About {
                            word: Report::Returned(reason),
                            ..about
                        }),
                    );
                }
            }
        }
    }

    /// Queues guests. It fails with no reason if it only takes none just now.
    fn host(
        &mut self,
        from: LinkId,
        lending: Lending,
        environments: &BTreeMap<Hash, Blob>,
    ) -> Result<(), Option<String>> {
        let (mut lending, mut blob) = (lending, None);
        if let Some(Link {
            terms: Some(terms),
            stage,
            ..
        }) = self.kin.links.get(&from)
        {
            terms
                .objection(&lending)
                .map_or(Ok(()), |it| Err(Some(it)))?;

            lending.spec.partitions = self.open_partitions(terms);
            if *stage != Stage::Joined || lending.spec.partitions.is_empty() {
                return Err(None);
            }
            let lost = || "the job's environment is lost, or too large to send there".to_owned();
            let found = environments
                .get(&Hash(lending.environment.0))
                .ok_or_else(lost)?;
            frame::decode::<Inherited>(found.bytes())
                .map_err(|_| lost())?
                .check()?;
            blob = Some(found.clone());
        }
        let Lending {
            mut spec,
            user,
            environment,
            array,
            census,
        } = lending;
        let is_outdated = self.version() >= ClusterVersion::V2
            && census.is_some_and(|census| census != self.kin.links[&from].census);
        let mut guest = spec.guest.take().ok_or(None)?;
        // At version 1 the job has no command, as release 0.1 sees it, and so is refused.
        (spec.process.stored).take_if(|_| self.version() < ClusterVersion::V2);
        if self.jobs.guests_of(from, guest.loan).is_some() {
            return Ok(());
        }
        let shape = &mut spec.shape;
        if (shape.nodes, shape.tasks, &shape.hosts, &shape.gpus) == (None, None, &None, &None) {
            shape.nodes = Some(1);
        }
        let mut submission = Submission {
            spec,
            array,
            ..Submission::default()
        };
        submission.check()?;
        guest.link = from;
        submission.spec.guest = Some(guest);
        let (rules, nodes) = (&self.settings.rules, self.all_nodes());
        let points = Admission::new(rules, &nodes).admit(&mut submission.spec, |_| false);
        let points = points.map_err(|reason| (!is_outdated).then_some(reason))?;
        let origin = Origin {
            user,
            node: NodeId::FAR_CLIENT,
            environment,
            environment_bytes: blob.as_ref().map_or(0, |blob| blob.bytes().len() as u64),
            disk_bytes: self.storage.disk_bytes,
            points,
        };
        (self.jobs).submit(self.stamp, rules, &self.history, submission, origin)?;
        self.new_blobs.extend(blob);
        Ok(())
    }

    /// The partitions that take the parent's jobs now.
    pub(super) fn open_partitions(&self, terms: &Terms) -> Vec<String> {
        let mut names = self.find_partitions(&terms.partitions).unwrap_or_default();
        names.retain(|name| self.jobs.queue_state(name) == QueueState::Started);
        names
    }

    /// Stores a job's output. A guest's also goes to its parent, in order with what else is said of it.
    pub(in crate::state) fn store_output(&mut self, id: JobId, chunks: Vec<Chunk>) {
        self.keep_output(id, &chunks);
        let Some((guest, (_, of))) = self.jobs.guest(id).zip(self.jobs.get(id)) else {
            return;
        };
        let (link, loan, offset) = (guest.link, guest.loan, of.offset(id));
        self.send_mail();
        match link {
            LinkId::OWN => self.hear_output(link, (loan, offset), chunks),
            _ => _ = self.write(link, &Letter::Output(loan, offset, chunks)),
        }
    }

    fn hear_output(&mut self, from: LinkId, (loan, offset): (LoanId, u64), chunks: Vec<Chunk>) {
        if let Some(id) = self
            .jobs
            .lent_job(from, loan, offset)
            .filter(|&id| self.is_running(id))
        {
            self.store_output(id, chunks);
        }
    }
}

/// The report that none of the jobs was queued.
fn returned(lending: &Lending, reason: Option<String>) -> Option<About<Report>> {
    let size = lending
        .array
        .as_ref()
        .map_or(1, |array| array.size() as u32);
    Some(About::all(
        lending.spec.guest.as_ref()?.loan,
        size,
        Report::Returned(reason),
    ))
}
