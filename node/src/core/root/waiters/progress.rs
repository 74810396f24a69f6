//! What a call that waits is told meanwhile.

use banyan_api::message::Progress;
use banyan_sched::count;

use super::{Goal, jobs_in, jobs_on};
use crate::core::root::endings::Endings;
use crate::core::root::{Context, Root, reboots};
use crate::state::{Describer, notices};

impl Root {
    pub(super) fn progress(&self, cx: &Context, goal: &Goal) -> Vec<Progress> {
        let state = cx.state;
        let waiting = match goal {
            Goal::Nodes(wanted) => self.missing_nodes(cx, *wanted),
            Goal::Idle(ranks) => {
                let jobs = jobs_on(state, ranks);
                format!("waiting for {} to end", count(jobs.len() as u64, "job"))
            }
            Goal::Empty(partitions) => {
                format!(
                    "waiting for {} to end",
                    count(jobs_in(state, partitions), "job")
                )
            }
            Goal::Jobs(Endings {
                active,
                is_attached,
                ..
            }) => {
                let mut progress = self.graces.notices(cx, |job| active.contains(&job));
                progress.extend(self.kin.notices(cx, |job| active.contains(&job)));
                let own = active.first().filter(|_| *is_attached).and_then(|&id| {
                    let (job, batch) = state.jobs.get(id)?;
                    progress.extend(notices(id, job).into_iter().map(Progress::Outlived));
                    match job.attempt() {
                        Some(attempt) => Some(Progress::Started {
                            readers: attempt.readers(&batch.spec.process),
                        }),
                        None => Some(Progress::Waiting(format!(
                            "job {id} is {}",
                            Describer::new(state, self.outlook(cx, Some(batch.user.uid)))
                                .describe(id)?
                                .reason?
                        ))),
                    }
                });
                let left = || {
                    Progress::Waiting(format!(
                        "waiting for {} to end",
                        count(active.len() as u64, "job")
                    ))
                };
                progress.extend(if *is_attached { own } else { Some(left()) });
                return progress;
            }
            Goal::Move(_, rank) => {
                format!("{} is catching up with the log", state.nodes.name(*rank))
            }
            Goal::Shutdown(_) => match state.jobs.active().len() {
                0 => return Vec::new(),
                running => format!("waiting for {} to end", count(running as u64, "job")),
            },
            &Goal::Link(link) => self.kin.progress(cx, link),
            Goal::DeleteOutput(..) => "deleting output".into(),
            Goal::Upkeep(round) => format!("waiting for {}", state.nodes.hostlist(round.awaited())),
            Goal::Rebooted(ranks) => reboots::progress(state, ranks),
            Goal::Survey(survey) => format!(
                "waiting for {} to answer",
                count(survey.awaited.len() as u64, "node")
            ),
            Goal::Logs { .. }
            | Goal::Journal { .. }
            | Goal::Events(_)
            | Goal::Changes(_)
            | Goal::Query(..) => {
                return Vec::new();
            }
        };
        vec![Progress::Waiting(waiting)]
    }

    fn missing_nodes(&self, cx: &Context, wanted: u32) -> String {
        let (nodes, usable) = (&cx.state.nodes, self.presence.usable());
        if usable.len() >= wanted as usize {
            return format!(
                "{} up, but the council does not have its size yet",
                count(usable.len() as u64, "node")
            );
        }
        let mut clauses = vec![format!("{} of {wanted} nodes are up", usable.len())];
        for (ranks, word) in [
            (nodes.all() - nodes.up(), "down"),
            (nodes.up() - usable, "not answering"),
        ] {
            clauses
                .extend((!ranks.is_empty()).then(|| format!("{word}: {}", nodes.hostlist(&ranks))));
        }
        let unknown = (wanted as usize).saturating_sub(nodes.all().len());
        clauses.extend(
            (unknown > 0).then(|| format!("never joined: {}", count(unknown as u64, "node"))),
        );
        clauses.join("; ")
    }
}
