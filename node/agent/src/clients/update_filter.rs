//! Takes an update [through the site's submit hook](banyan_api::hook_review), one page of its jobs at a time.
//! The call keeps its slot in the throttle meanwhile, which bounds the pages that one user's calls hold.

use std::time::Instant;

use banyan_api::hook_review::{HookReview, SpecId, UpdatePreview, UpdatePreviews};
use banyan_api::message::{CallId, Change, Request};
use banyan_sched::JobUpdate;

use super::{CallStage, Clients, PendingCall};
use crate::io::{FilterTask, UpdateToFilter};
use crate::sending::Overlay;

const DIFFERING_CHANGES: &str = "the submit hook changes the update differently for some of these jobs; update them one at a time";

#[derive(Default)]
pub struct UpdateProgress {
    /// The page that the hook is working on.
    page: Vec<UpdatePreview>,
    next_page: Option<SpecId>,
    /// The specs of this page and all earlier ones.
    specs: Vec<SpecId>,
    /// The update as the hook wants it.
    revised: Option<Box<JobUpdate>>,
}

impl PendingCall {
    /// If the call is an update, marks whether the hook must see it. What the client has sent does not count.
    pub(super) fn begin_review(&mut self, has_hook: bool) {
        if let Request::Change(Change::Update { review, .. }) = &mut self.call.request {
            *review = has_hook.then(|| HookReview::Wanted(SpecId::default()));
        }
    }

    /// What `task` stands for, if the call is an update.
    pub(super) fn update_to_filter(&self, task: FilterTask) -> Option<UpdateToFilter> {
        let Request::Change(Change::Update { update, .. }) = &self.call.request else {
            return None;
        };
        Some(UpdateToFilter {
            user: self.caller.user.clone(),
            update: JobUpdate::clone(update),
            preview: self
                .update_progress
                .as_ref()?
                .page
                .get(task.job_index)?
                .clone(),
        })
    }

    fn awaits_previews(&self, from: SpecId) -> bool {
        let wanted = Some(HookReview::Wanted(from));
        self.stage == CallStage::Sent
            && matches!(&self.call.request, Request::Change(Change::Update { review, .. }) if *review == wanted)
    }

    /// Puts the outcome of a page into the request: the refusal, a request for the next page, or the update as
    /// the hook wants it.
    fn finish_page(&mut self, outcome: Result<(), String>) {
        let Request::Change(Change::Update { update, review, .. }) = &mut self.call.request else {
            return;
        };
        let mut progress = self.update_progress.take().unwrap_or_default();
        *review = Some(match (outcome, progress.next_page) {
            (Err(reason), _) => HookReview::Refused(reason),
            (Ok(()), Some(next_page)) => {
                progress.page.clear();
                self.update_progress = Some(progress);
                HookReview::Wanted(next_page)
            }
            (Ok(()), None) => {
                if let Some(revised) = progress.revised {
                    *update = revised;
                }
                HookReview::Passed(progress.specs)
            }
        });
    }
}

impl Clients {
    /// Passes a page to the hook. A call is repeated until it is answered, so a page may arrive twice.
    pub(super) fn handle_previews(
        &mut self,
        now: Instant,
        call: CallId,
        previews: UpdatePreviews,
        overlay: &mut Overlay,
    ) {
        let pending = self.calls.get_mut(&call);
        let pending = pending.filter(|pending| pending.awaits_previews(previews.from));
        let Some((pending, filter)) = pending.zip(self.submit_filter.as_mut()) else {
            return;
        };
        let progress = pending.update_progress.get_or_insert_default();
        (progress.page, progress.next_page) = (previews.items, previews.next);
        (progress.specs).extend(progress.page.iter().map(|preview| preview.id));
        if filter.enqueue_jobs(call, progress.page.len()) {
            // An update always needs a permission, so the hook cannot give it an operator's privilege.
            pending.stage = CallStage::Filtering {
                was_privileged: true,
            };
        } else {
            pending.finish_page(Ok(()));
            self.forward_filtered(now, call, overlay);
        }
    }

    pub fn handle_update_filtered(
        &mut self,
        now: Instant,
        task: FilterTask,
        result: Result<Box<JobUpdate>, String>,
        overlay: &mut Overlay,
    ) {
        let Some(filter) = &mut self.submit_filter else {
            return;
        };
        let Some((left, pending)) = filter.finish(task).zip(self.calls.get_mut(&task.call)) else {
            return;
        };
        let revised = &mut pending.update_progress.get_or_insert_default().revised;
        let outcome = result.and_then(|update| {
            match *revised.get_or_insert_with(|| update.clone()) == update {
                true => Ok(()),
                false => Err(DIFFERING_CHANGES.into()),
            }
        });
        if left == 0 || outcome.is_err() {
            filter.remove(task.call);
            pending.finish_page(outcome);
            self.forward_filtered(now, task.call, overlay);
        }
    }
}
