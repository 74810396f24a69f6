//! Applies edits of accounts and QOS.

use banyan_api::accounts::AccountChange;
use banyan_protocol::Caller;
use banyan_sched::Editor;

use crate::State;
use crate::access::denied;
use crate::answers::{Answer, ChangeResult};

/// A refusal may quote a name of any length, and is kept among the cached answers.
const MAX_REFUSAL_BYTES: usize = 1024;

impl State {
    pub(crate) fn change_accounts(&mut self, caller: &Caller, change: AccountChange) -> Answer {
        let now = self.stamp.uptime;
        let edits = match change.part {
            Some(part) => self
                .partial_edits
                .add(now, part, change.edits)?
                .unwrap_or_default(),
            None => change.edits,
        };
        let editor = Editor {
            user: &caller.user,
            is_operator: self.is_operator(caller),
            is_administrator: caller.is_administrator(),
        };
        let nodes = self.all_nodes();
        match self
            .jobs
            .edit_accounts(now, &self.settings.rules, editor, &edits, &nodes)
        {
            Ok(()) => Ok(ChangeResult::AccountsEdited(None)),
            Err(refusal) if refusal.is_denied => Err(denied(format_args!("{refusal}"))),
            Err(mut refusal) => {
                let message = &refusal.message;
                refusal.message = message[..message.floor_char_boundary(MAX_REFUSAL_BYTES)].into();
                Ok(ChangeResult::AccountsEdited(Some(refusal)))
            }
        }
    }
}
