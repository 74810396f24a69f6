//! Keeps long commands out of the job table, which is in memory, by storing them with the job's environment.

use bstr::BString;

use crate::footprint::{STRING_OVERHEAD_BYTES, command_bytes};
use crate::{Inherited, LongCommand, Process, StoredCommand};

/// A command whose words and variables take more memory than this is long.
const MAX_SHORT_BYTES: u64 = 16 << 10;
/// How much of a long command stays in the table and the history.
const PREVIEW_BYTES: usize = 2 << 10;

/// Cuts a command down to about `room` bytes of memory, and appends `...` if anything was cut off.
pub fn truncate_command(command: &[BString], mut room: usize) -> Vec<BString> {
    let kept_words = command.iter().map_while(|word| {
        room = room.checked_sub(STRING_OVERHEAD_BYTES as usize)?;
        let kept = &word[..word.len().min(room)];
        room -= kept.len();
        Some(BString::from(kept))
    });
    let mut preview = Vec::from_iter(kept_words);
    if preview != command {
        preview.push("...".into());
    }
    preview
}

impl Process {
    /// Moves the command and the variables into `inherited`, if they are long.
    pub fn store_long_command(&mut self, inherited: &mut Inherited) {
        if command_bytes(self) > MAX_SHORT_BYTES {
            self.stored = Some(Box::new(StoredCommand {
                index: inherited.commands.len(),
                preview: truncate_command(&self.command, PREVIEW_BYTES),
            }));
            inherited.commands.push(LongCommand {
                command: std::mem::take(&mut self.command),
                variables: std::mem::take(&mut self.variables),
            });
        }
    }

    /// Undoes [`Self::store_long_command`]. If `inherited` lacks the command, the command stays empty.
    pub fn restore_command(&mut self, inherited: &Inherited) {
        let stored = self.stored.take();
        if let Some(long) = stored.and_then(|stored| inherited.commands.get(stored.index)) {
            self.command = long.command.clone();
            // Variables that were added since the command was stored come later in the list, and so take
            // precedence.
            self.variables.splice(..0, long.variables.iter().cloned());
        }
    }

    /// Replaces a stored command by its preview, for display.
    pub fn show_command_preview(&mut self) {
        if let Some(stored) = self.stored.take() {
            self.command = stored.preview;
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
            sizes in vec((1..1500_usize, 0..40_usize, 0..20_000_usize), 1..5),
        ) {
            let process = |&(words, length, value): &(usize, usize, usize)| Process {
                command: vec![vec![b'w'; length].into(); words],
                variables: vec![("NAME".into(), vec![b'v'; value].into())],
                ..Process::default()
            };
            let (whole, mut inherited) = (Vec::from_iter(sizes.iter().map(process)), Inherited::default());
            let mut processes = whole.clone();
            processes.iter_mut().for_each(|process| process.store_long_command(&mut inherited));
            for process in &mut processes {
                prop_assert!(command_bytes(process) <= MAX_SHORT_BYTES);
                process.restore_command(&inherited);
            }
            prop_assert_eq!(processes, whole);
        }
    }
}
