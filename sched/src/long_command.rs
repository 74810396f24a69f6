//! Long commands are stored with their job's environment, outside the job table, which is in memory.

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::footprint::{WORD_BYTES, of_command};
use crate::{Environment, Inherited, Process};

/// A command whose words and variables take more memory than this is long.
const MAX_SHORT_BYTES: u64 = 16 << 10;
/// How much of a long command stays in the table and the history.
const START_BYTES: usize = 2 << 10;

/// See [`Inherited::commands`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LongCommand {
    command: Vec<BString>,
    variables: Environment,
}

/// See [`Process::stored`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredCommand {
    /// Its place in [`Inherited::commands`].
    index: usize,
    /// Its first words, and `...` if there are more.
    pub(crate) start: Vec<BString>,
}

/// As much of a command as takes about `room` bytes of memory, and `...` in place of the rest.
pub fn abridge_command(command: &[BString], mut room: usize) -> Vec<BString> {
    let start = command.iter().map_while(|word| {
        room = room.checked_sub(WORD_BYTES as usize)?;
        let kept = &word[..word.len().min(room)];
        room -= kept.len();
        Some(BString::from(kept))
    });
    let mut start = Vec::from_iter(start);
    if start != command {
        start.push("...".into());
    }
    start
}

impl Process {
    /// Moves its command and variables into `inherited`, if they are long.
    pub fn store_long_command(&mut self, inherited: &mut Inherited) {
        if of_command(self) > MAX_SHORT_BYTES {
            self.stored = Some(Box::new(StoredCommand {
                index: inherited.commands.len(),
                start: abridge_command(&self.command, START_BYTES),
            }));
            inherited.commands.push(LongCommand {
                command: std::mem::take(&mut self.command),
                variables: std::mem::take(&mut self.variables),
            });
        }
    }

    /// Takes a stored command back from `inherited`. If that lacks it, the command stays empty.
    pub fn restore_command(&mut self, inherited: &Inherited) {
        let stored = self.stored.take();
        if let Some(long) = stored.and_then(|stored| inherited.commands.get(stored.index)) {
            self.command = long.command.clone();
            // Any that it has got since come later, and so win.
            self.variables.splice(..0, long.variables.iter().cloned());
        }
    }

    /// Puts the start of a stored command in its place, for people to read.
    pub fn show_start_of_command(&mut self) {
        if let Some(stored) = self.stored.take() {
            self.command = stored.start;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn commands_that_share_a_blob_come_back_whole_and_leave_little_behind(
            shapes in vec((1..1500_usize, 0..40_usize, 0..20_000_usize), 1..5),
        ) {
            let process = |&(words, length, value): &(usize, usize, usize)| Process {
                command: vec![vec![b'w'; length].into(); words],
                variables: vec![("NAME".into(), vec![b'v'; value].into())],
                ..Process::default()
            };
            let (whole, mut inherited) = (Vec::from_iter(shapes.iter().map(process)), Inherited::default());
            let mut processes = whole.clone();
            processes.iter_mut().for_each(|process| process.store_long_command(&mut inherited));
            for process in &mut processes {
                prop_assert!(of_command(process) <= MAX_SHORT_BYTES);
                process.restore_command(&inherited);
            }
            prop_assert_eq!(processes, whole);
        }
    }
}
