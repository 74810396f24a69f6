//! The leader's dealings with the instance's parent and children.

mod applications;
mod lender;
mod lines;
mod relay;
mod silence;
mod tie;
mod vacancies;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use banyan_api::message::{Error, Progress, Response};
use banyan_overlay::net::{Cause, ConnectionId, Event};
use banyan_overlay::{RankSet, frame};
use banyan_sched::{JobId, LinkId, count};
use tracing::{info, warn};

use self::applications::Applications;
use self::lender::Lender;
use self::lines::{Lines, Purpose, send};
use self::tie::{Tie, as_seen_from};
use self::vacancies::Vacancies;
use self::wire::{Errand, Message, Status};
use super::Context;
use crate::state::kin::{Abroad, Link, LinkStep, Reach, Stage};

/// After this long without a word, the other end's voters are dialled on each beat.
const REDIAL_AFTER: Duration = Duration::from_millis(1500);
/// An end that has severed a link tries for this long to say so. After that it only answers.
const FAREWELL: Duration = Duration::from_secs(60);
/// Longer than any refusal of a parent that runs this release.
const MAX_REFUSAL_BYTES: usize = 512;

pub struct Kin {
    lines: Lines,
    ties: BTreeMap<LinkId, Tie>,
    /// The links that have been dialled since the last beat, each with whether that was to apply.
    dialled: BTreeSet<(LinkId, bool)>,
    abroad: Abroad,
    applications: Applications,
    vacancies: Vacancies,
    lender: Lender,
    /// The job that this instance runs in.
    host: Option<JobId>,
    has_news: bool,
}

impl Kin {
    pub fn new(term: u64, host: Option<JobId>) -> Self {
        let (ties, dialled, abroad, applications, vacancies, lender) = Default::default();
        Self {
            lines: Lines::new(term),
            ties,
            dialled,
            abroad,
            applications,
            vacancies,
            lender,
            host,
            has_news: true,
        }
    }

    pub fn abroad(&self) -> &Abroad {
        &self.abroad
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.vacancies
            .poll_timeout()
            .into_iter()
            .chain(self.lender.poll_timeout())
            .min()
    }

    /// The log, or which nodes take jobs, has changed.
    pub fn handle_change(&mut self) {
        self.has_news = true;
        self.vacancies.handle_change();
        self.lender.handle_change();
    }

    /// The others were not silent; this agent was not listening.
    pub fn handle_pause(&mut self, now: Instant) {
        let near = self
            .ties
            .iter_mut()
            .filter(|(id, _)| self.abroad.get(id).is_none_or(|it| it.reach == Reach::Near));
        near.for_each(|(_, tie)| tie.heard = now);
    }

    pub fn handle_net(&mut self, cx: &mut Context, event: Event) {
        self.has_news = true;
        match event {
            Event::KinConnected(line, address, key) => {
                match self.lines.handle_connected(cx, line, address, key) {
                    Some(Purpose::Link(id)) => self.choose_line(id),
                    Some(Purpose::Application(id)) => self.apply(cx, id),
                    Some(Purpose::Invitation(_)) | None => {}
                }
            }
            Event::Frame(line, bytes) => match frame::decode(&bytes) {
                Ok(message) => _ = self.handle_message(cx, line, message),
                Err(error) => warn!("ignoring a malformed message from another instance: {error}"),
            },
            Event::Closed(line, cause) => match self.lines.handle_closed(line) {
                Some(Purpose::Link(id)) => self.choose_line(id),
                Some(Purpose::Application(_)) => {
                    self.applications.is_unknown |= cause == Cause::WrongKey
                }
                Some(Purpose::Invitation(_)) | None => {}
            },
            Event::Connected { .. } => {}
        }
    }

    fn handle_message(
        &mut self,
        cx: &mut Context,
        connection: ConnectionId,
        message: Message,
    ) -> Option<()> {
        let line = self.lines.hear(cx.now, connection)?;
        let (origin, id) = match (line.purpose, &message) {
            (Purpose::Link(id), _) | (Purpose::Application(id), Message::Verdict(_)) => {
                (line.address, id)
            }
            (Purpose::Invitation(secret), Message::Apply(applicant)) => {
                let mut applicant = applicant.clone();
                applicant.addresses = as_seen_from(line.address, applicant.addresses);
                self.applications
                    .handle_applicant(connection, secret, applicant);
                return Some(());
            }
            _ => return None,
        };
        let (link, tie) = (cx.state.kin.links.get(&id)?, self.ties.get_mut(&id)?);
        if let Message::Post(post) = &message
            && !tie.believes(cx.now, post)
        {
            self.lines.close(cx, connection);
            self.choose_line(id);
            return None;
        }
        let view = self.abroad.entry(id).or_default();
        tie.heard = cx.now;
        if std::mem::take(&mut view.reach) != Reach::Near {
            info!("{} answers again", describe(link));
            self.lender.handle_change();
            self.vacancies.handle_change();
        }
        match (message, &link.stage) {
            (Message::Verdict(mut verdict), Stage::Applying(_)) => {
                if let Err(refusal) = &mut verdict {
                    *refusal = format!(
                        "the parent refuses: {}",
                        &refusal[..refusal.floor_char_boundary(MAX_REFUSAL_BYTES)]
                    );
                }
                tie.propose(cx, LinkStep::Verdict(verdict));
            }
            // Only a parent that has agreed knows the link's secret.
            (Message::Post(post), Stage::Applying(_)) => {
                tie.propose(cx, LinkStep::Verdict(Ok(())));
                tie.handle_post(link, origin, *post);
            }
            (Message::Post(post), _) => tie.handle_post(link, origin, *post),
            (Message::Vacancy(vacancy), _) if !link.is_parent() => {
                vacancies::hear(view, vacancy);
                self.handle_change();
            }
            (Message::Parcel(loan, offset, parcel), _) => match link.is_parent() {
                true => self.handle_from_parent(cx, id, (loan, offset), parcel)?,
                false => self.handle_from_child(cx, id, (loan, offset), parcel)?,
            },
            _ => {}
        }
        Some(())
    }

    fn choose_line(&mut self, id: LinkId) {
        let newest = self.lines.of(Purpose::Link(id)).next();
        if self
            .ties
            .get_mut(&id)
            .is_some_and(|tie| tie.use_line(newest))
        {
            self.vacancies.handle_new_line();
        }
    }

    fn apply(&self, cx: &mut Context, id: LinkId) {
        let link = cx
            .state
            .kin
            .links
            .get(&id)
            .filter(|it| matches!(it.stage, Stage::Applying(_)));
        if let Some((link, line)) = link.zip(self.lines.of(Purpose::Application(id)).next()) {
            send(
                cx,
                line,
                &Message::Apply(cx.state.application(link, self.host)),
            );
        }
    }

    pub fn handle_beat(&mut self, cx: &mut Context) {
        self.handle_change();
        self.vacancies.handle_beat();
        self.dialled.clear();
        for purpose in self.lines.close_idle(cx) {
            if let Purpose::Link(id) = purpose {
                self.choose_line(id);
            }
        }
        self.ties
            .retain(|id, _| cx.state.kin.links.contains_key(id));
        self.abroad.retain(|id, _| {
            cx.state
                .kin
                .links
                .get(id)
                .is_some_and(|it| !it.is_severed())
        });
        for (&id, link) in &cx.state.kin.links {
            let status = self.status(cx, link);
            self.apply(cx, id);
            let Some(tie) = self.ties.get_mut(&id) else {
                continue;
            };
            let silence = cx.now - tie.heard;
            let step = match link.stage {
                Stage::Applying(_) => self
                    .applications
                    .failure(cx.now, tie.heard, link)
                    .map(|it| LinkStep::Verdict(Err(it))),
                Stage::Severed {
                    is_mutual: true, ..
                } => continue,
                _ => silence::consequence(cx, id, link, silence),
            };
            if !matches!(link.stage, Stage::Applying(_)) {
                tie.handle_beat(cx, self.lines.of(Purpose::Link(id)), status);
            }
            if let Some(step) = step.filter(|_| tie.gate.is_open(cx)) {
                tie.propose(cx, step);
            }
            let (view, reach) = (self.abroad.entry(id).or_default(), silence::reach(silence));
            if std::mem::replace(&mut view.reach, reach) == Reach::Near
                && reach != Reach::Near
                && link.is_live()
            {
                warn!("{} does not answer", describe(link));
            }
        }
    }

    pub fn settle(&mut self, cx: &mut Context, usable: &RankSet, takes_jobs: bool) {
        let kin = &cx.state.kin;
        let parent = kin.parent().filter(|(_, link)| link.is_live());
        let parent = parent.and_then(|(id, link)| Some((link, self.ties.get(&id)?.line?)));
        self.vacancies
            .settle(cx, parent, (usable, takes_jobs), &self.abroad);
        if !std::mem::take(&mut self.has_news) {
            return;
        }
        self.lines.expect(cx);
        self.applications.settle(cx);
        for (&id, link) in &kin.links {
            let status = self.status(cx, link);
            let tie = self.ties.entry(id).or_insert_with(|| Tie::new(cx.now, id));
            if !matches!(link.stage, Stage::Applying(_)) {
                tie.settle(cx, link, status);
            }
            let is_done = link.stage == Stage::Leaving
                && !link.is_parent()
                && cx.state.loans_to(id).next().is_none();
            if is_done && tie.gate.is_open(cx) {
                tie.propose(cx, LinkStep::Sever(false));
            }
            self.dial(cx, id, link);
        }
    }

    /// To be called after the scheduler has had its turn.
    pub fn lend(&mut self, cx: &mut Context, usable: Option<&RankSet>, held: &BTreeSet<JobId>) {
        self.lender.settle(cx, usable, held, &self.abroad);
    }

    fn dial(&mut self, cx: &mut Context, id: LinkId, link: &Link) {
        let (tie, errand) = (
            &self.ties[&id],
            if link.is_parent() {
                Errand::ToParent
            } else {
                Errand::ToChild
            },
        );
        let silence = cx.now - tie.heard;
        let (purpose, key) = match link.stage {
            Stage::Applying(invitation) => {
                (Purpose::Application(id), (Errand::Applying, invitation))
            }
            Stage::Severed { is_mutual, .. } if is_mutual || silence >= FAREWELL => return,
            _ => (Purpose::Link(id), (errand, link.secret)),
        };
        let is_served = silence < REDIAL_AFTER && self.lines.of(purpose).next().is_some();
        if !is_served && self.dialled.insert((id, purpose != Purpose::Link(id))) {
            self.lines
                .dial(cx, purpose, key.0.key(key.1), &link.addresses);
        }
    }

    fn status(&self, cx: &Context, link: &Link) -> Status {
        Status {
            read: link.read,
            ends_after: link.is_severed().then(|| link.outbox.written()),
            stalled: self
                .stalled(cx)
                .filter(|_| !link.is_parent())
                .map(|depth| depth.saturating_add(1)),
        }
    }

    /// From how far up the homes are that stored output cannot reach now.
    fn stalled(&self, cx: &Context) -> Option<usize> {
        let (id, link) = cx.state.kin.parent()?;
        link.outbox
            .is_full()
            .then_some(1)
            .or(self.ties.get(&id)?.theirs.stalled)
    }

    /// Whether the job's output must stay on its nodes for now, as too much waits for its home.
    pub fn is_stalled(&self, cx: &Context, job: JobId) -> bool {
        let depth = cx
            .state
            .jobs
            .guest(job)
            .map(|guest| guest.prefix.matches('/').count());
        depth
            .zip(self.stalled(cx))
            .is_some_and(|(depth, stalled)| depth >= stalled)
    }

    /// See [`Await::Link`](banyan_api::message::Await::Link).
    pub fn outcome(&self, cx: &Context, id: LinkId) -> Option<Result<Response, Error>> {
        let Some(link) = cx.state.kin.links.get(&id) else {
            return Some(Ok(Response::Done));
        };
        let tie = self.ties.get(&id)?;
        let is_known = match &link.stage {
            Stage::Severed {
                refusal: Some(refusal),
                ..
            } => return Some(Err(Error::refused(refusal))),
            Stage::Applying(_) | Stage::Leaving => return None,
            Stage::Joined => tie.is_read(link) && link.read > 0,
            Stage::Severed { is_mutual, .. } => *is_mutual,
        };
        (is_known || silence::reach(cx.now - tie.heard) != Reach::Near)
            .then_some(Ok(Response::Done))
    }

    /// What such a call waits for.
    pub fn progress(&self, cx: &Context, id: LinkId) -> String {
        match cx.state.load_of(id) {
            (_, 0) => "waiting for the other instance".into(),
            (_, running) => format!("waiting for {} to end", count(running, "job")),
        }
    }

    /// What to tell a client that waits for some jobs.
    pub fn notices(&self, cx: &Context, is_awaited: impl Fn(JobId) -> bool) -> Vec<Progress> {
        let silent = cx.state.kin.children().filter(|(id, _)| {
            self.abroad
                .get(id)
                .is_some_and(|it| it.reach != Reach::Near)
        });
        let awaited = silent.filter(|&(id, _)| cx.state.jobs_in(id).any(&is_awaited));
        let notice = |(_, link): (_, &Link)| {
            format!(
                "contact with instance {} is lost; its jobs are given up unless it returns",
                link.name
            )
        };
        awaited.map(notice).map(Progress::Notice).collect()
    }
}

fn describe(link: &Link) -> String {
    match link.is_parent() {
        true => "the parent instance".into(),
        false => format!("the child instance {}", link.name),
    }
}
