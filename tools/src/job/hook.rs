//! Gives the agent the functions that write the submit hook's JSON input and apply its output.

use std::path::PathBuf;
use std::time::Duration;

use banyan_jobspec::hook::{apply_output, describe, filter_update};
use banyan_node::SubmitHook;

use super::frontend::FRONTEND;

/// Caps `hook_timeout` for the submit hook. The submitter waits for the hook, and once a few hooks hang,
/// all other submitters wait too.
const MAX_TIMEOUT: Duration = Duration::from_secs(30);

/// Describes to the agent how to run `program` as its submit hook.
pub fn submit_hook(program: PathBuf, timeout: Duration) -> SubmitHook {
    SubmitHook {
        program,
        timeout: timeout.min(MAX_TIMEOUT),
        encode_input: |user, job| format!("{}\n", describe(user, job)).into_bytes(),
        apply_output: |user, job, output| apply_output(user, job, output, FRONTEND),
        filter_update: |asked, run| {
            let run = |input, job: &mut _| run(format!("{input}\n").as_bytes(), job);
            filter_update(&asked.user, &asked.update, &asked.preview, run)
        },
    }
}
