//! `srun --pty SHELL` outside a job. People use it as they use `salloc`, and start steps from the shell. So
//! the job gets a subinstance, whose command is the shell.
//!
//! The shell then runs only once. That changes nothing, because the shells of the other ranks would have no
//! input, and would exit at once.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use banyan_sched::{Binding, JobSpec, Role, Sharing};
use bstr::BString;

use crate::start::user_shell;

/// The programs that count as shells, besides the user's own.
const SHELLS: [&str; 8] = ["bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"];

/// Gives a new job a subinstance, if it is for an interactive shell and has no option that only a task can
/// honour.
pub fn allow_steps(spec: &mut JobSpec) {
    let process = &mut spec.process;
    let needs_tasks = process.task_prolog.is_some()
        || process.task_epilog.is_some()
        || !matches!(process.binding, Binding::Auto | Binding::None)
        || process.warning.is_some()
        || spec.request.sharing == Sharing::Overlap;
    if process.terminal.is_some() && !needs_tasks && is_interactive_shell(&process.command) {
        process.role = Role::Subinstance;
        // Sites set these for every `srun`. They would apply to the subinstance's agents.
        process.binding = Binding::Auto;
        (process.kill_on_bad_exit, process.is_unbuffered) = (false, false);
    }
}

/// Whether `command` is a shell with neither a script nor a command line to run.
fn is_interactive_shell(command: &[BString]) -> bool {
    let Some((program, arguments)) = command.split_first() else {
        return false;
    };
    let program = Path::new(OsStr::from_bytes(program));
    let is_shell = program == user_shell() || SHELLS.iter().any(|name| program.ends_with(name));
    // Fish takes `--command=LINE`.
    let is_flag = |word: &BString| word.starts_with(b"-") && !word.contains(&b'=');
    is_shell && arguments.iter().all(is_flag)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_is_interactive_if_it_has_only_flags() {
        let is_interactive =
            |line: &str| is_interactive_shell(&Vec::from_iter(line.split(' ').map(BString::from)));
        for line in ["bash", "/bin/zsh -l", "bash --login -i"] {
            assert!(is_interactive(line), "{line}");
        }
        for line in ["bash -c true", "sh job", "ssh", "fish --command=true"] {
            assert!(!is_interactive(line), "{line}");
        }
    }
}
