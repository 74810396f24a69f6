//! A machine's prolog, epilog and resize hook, and its view of jobs' directories.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_node::hooks::{HookKind, Hooks};
use banyan_node::keeper::io::Input;
use banyan_sched::LaunchId;

use crate::Time;

/// What is wrong with a machine, although its agent and keeper run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ailment {
    /// This hook fails, once it has run for its usual time.
    Failing(HookKind),
    /// This hook runs until it is killed.
    Hanging(HookKind),
    /// Jobs' directories do not exist.
    Unmounted,
    /// Whatever touches the file system hangs, and no signal ends a hook.
    Stuck,
    /// No signal ends a task.
    Unkillable,
}

/// What an agent is told, if each hook takes so long.
pub(crate) fn configured(hook_time: Option<Duration>) -> Hooks {
    let program = || hook_time.map(|_| "/hook".into());
    Hooks {
        prolog: program(),
        epilog: program(),
        resize: program(),
        ..Hooks::default()
    }
}

/// The hooks that run, each with its end unless it hangs.
#[derive(Default)]
pub(crate) struct Scripts(BTreeMap<LaunchId, Script>);

struct Script {
    kind: HookKind,
    end: Option<(Time, Result<(), String>)>,
    is_immortal: bool,
}

impl Scripts {
    pub fn start(&mut self, id: LaunchId, kind: HookKind, end: Time, ailment: Option<Ailment>) {
        let is_immortal = ailment == Some(Ailment::Stuck);
        let end = match ailment {
            _ if is_immortal => None,
            Some(Ailment::Hanging(which)) if which == kind => None,
            Some(Ailment::Failing(which)) if which == kind => Some((end, Err("failed".into()))),
            _ => Some((end, Ok(()))),
        };
        let script = Script {
            kind,
            end,
            is_immortal,
        };
        self.0.insert(id, script);
    }

    pub fn kill(&mut self, now: Time, id: LaunchId) {
        if let Some(script) = self.0.get_mut(&id).filter(|it| !it.is_immortal) {
            script.end = Some((now, Err("was killed".into())));
        }
    }

    pub fn next_end(&self) -> Option<Time> {
        let ends = self.0.values().filter_map(|script| script.end.as_ref());
        ends.map(|&(time, _)| time).min()
    }

    pub fn take_ended(&mut self, now: Time) -> impl Iterator<Item = Input> {
        let has_ended =
            move |_: &LaunchId, it: &mut Script| it.end.as_ref().is_some_and(|end| end.0 <= now);
        let ended = self.0.extract_if(.., has_ended);
        ended.filter_map(|(id, script)| Some(Input::HookEnded(id, script.kind, script.end?.1)))
    }
}
