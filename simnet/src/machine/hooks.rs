//! Models a machine's prolog, epilog and resize hook, and the node faults that affect hooks and tasks.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_keeper::io::Input;
use banyan_protocol::hooks::{HookKind, Hooks};
use banyan_sched::LaunchId;

use crate::Time;

/// A fault that affects a machine's jobs while its agent and keeper keep running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeFault {
    /// This hook fails, once it has run for its usual time.
    FailingHook(HookKind),
    /// This hook runs until it is killed.
    HangingHook(HookKind),
    /// Jobs' directories do not exist.
    MissingDirectories,
    /// Directory checks and hooks hang, and no signal kills a hook.
    HungFileSystem,
    /// No signal kills a task.
    UnkillableTasks,
}

/// The hook settings for an agent: all three hooks if `hook_time` is set, and otherwise none.
pub(crate) fn hook_config(hook_time: Option<Duration>) -> Hooks {
    let program = || hook_time.map(|_| "/hook".into());
    Hooks {
        prolog: program(),
        epilog: program(),
        resize: program(),
        ..Hooks::default()
    }
}

/// The hooks that are running on one machine.
#[derive(Default)]
pub(crate) struct RunningHooks(BTreeMap<LaunchId, RunningHook>);

struct RunningHook {
    kind: HookKind,
    /// When the hook will end, and with what result. `None` while it hangs.
    end: Option<(Time, Result<(), String>)>,
    is_unkillable: bool,
}

impl RunningHooks {
    pub fn start(&mut self, id: LaunchId, kind: HookKind, end: Time, fault: Option<NodeFault>) {
        let is_unkillable = fault == Some(NodeFault::HungFileSystem);
        let end = match fault {
            _ if is_unkillable => None,
            Some(NodeFault::HangingHook(which)) if which == kind => None,
            Some(NodeFault::FailingHook(which)) if which == kind => {
                Some((end, Err("failed".into())))
            }
            _ => Some((end, Ok(()))),
        };
        let hook = RunningHook {
            kind,
            end,
            is_unkillable,
        };
        self.0.insert(id, hook);
    }

    pub fn kill(&mut self, now: Time, id: LaunchId) {
        if let Some(hook) = self.0.get_mut(&id).filter(|hook| !hook.is_unkillable) {
            hook.end = Some((now, Err("was killed".into())));
        }
    }

    pub fn next_end(&self) -> Option<Time> {
        let ends = self.0.values().filter_map(|hook| hook.end.as_ref());
        ends.map(|&(time, _)| time).min()
    }

    pub fn take_ended(&mut self, now: Time) -> impl Iterator<Item = Input> {
        let has_ended = move |_: &LaunchId, hook: &mut RunningHook| {
            hook.end.as_ref().is_some_and(|end| end.0 <= now)
        };
        let ended = self.0.extract_if(.., has_ended);
        ended.filter_map(|(id, hook)| Some(Input::HookEnded(id, hook.kind, hook.end?.1)))
    }
}
