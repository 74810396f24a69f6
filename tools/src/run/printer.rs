//! Writing tasks' output to this process's standard output and standard error.

use std::io::{stderr, stdout};
use std::os::fd::AsFd;

use banyan_api::stream::{Chunk, Labeller, OutputChannel};

use crate::console;
use crate::failure::Outcome;

/// The prefix of each line of output.
pub enum Labels {
    /// No prefix.
    None,
    /// The task's rank.
    Ranks,
    /// The name of the task's node. The list is indexed by rank.
    Nodes(Vec<String>),
}

impl Labels {
    /// `Ranks` for a job with `--label`, and otherwise `None`.
    pub fn ranks_if(has_label: bool) -> Self {
        if has_label { Self::Ranks } else { Self::None }
    }
}

/// Writes chunks of output with their labels. Call [`Self::finish`] after the last chunk.
pub struct Printer {
    labels: Labels,
    stdout: Labeller,
    /// `None` if both streams go to the same file or terminal. They then share one labeller, so that their
    /// lines do not mix.
    stderr: Option<Labeller>,
}

impl Printer {
    /// A printer that starts each line as `labels` says.
    pub fn new(labels: Labels) -> Self {
        let identity = |fd| nix::sys::stat::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        let (out, err) = (stdout(), stderr());
        let are_apart = identity(out.as_fd()) != identity(err.as_fd());
        Self {
            labels,
            stdout: Labeller::default(),
            stderr: are_apart.then(Labeller::default),
        }
    }

    /// Blocks until `chunks` are written.
    pub fn print(&mut self, chunks: &[Chunk]) -> Outcome {
        for run in chunks.chunk_by(|a, b| a.channel == b.channel) {
            let mut bytes = Vec::new();
            for chunk in run {
                match self.label(chunk.task) {
                    Some(label) => self
                        .labeller(chunk.channel)
                        .label(&label, chunk, &mut bytes),
                    None => bytes.extend_from_slice(&chunk.bytes),
                }
            }
            write(run[0].channel, &bytes)?;
        }
        Ok(())
    }

    /// Writes one of Banyan's own messages, after ending any unfinished labelled line.
    pub fn warn(&mut self, message: &str) {
        // `write` ignores errors on standard error.
        let _ = self.end_line(OutputChannel::Stderr);
        console::warn(message);
    }

    /// Ends any unfinished labelled lines.
    pub fn finish(&mut self) -> Outcome {
        self.end_line(OutputChannel::Stdout)?;
        self.end_line(OutputChannel::Stderr)
    }

    fn end_line(&mut self, channel: OutputChannel) -> Outcome {
        let mut bytes = Vec::new();
        self.labeller(channel).finish(&mut bytes);
        write(channel, &bytes)
    }

    fn label(&self, task: u32) -> Option<String> {
        match &self.labels {
            Labels::None => None,
            Labels::Nodes(names) if let Some(name) = names.get(task as usize) => Some(name.clone()),
            Labels::Ranks | Labels::Nodes(_) => Some(task.to_string()),
        }
    }

    fn labeller(&mut self, channel: OutputChannel) -> &mut Labeller {
        match (channel, &mut self.stderr) {
            (OutputChannel::Stderr, Some(labeller)) => labeller,
            _ => &mut self.stdout,
        }
    }
}

/// Returns an error only if a write to standard output fails. A broken standard error is no reason to end a
/// job whose results are still being read.
fn write(channel: OutputChannel, bytes: &[u8]) -> Outcome {
    match console::write(channel, bytes) {
        Err(error) if channel == OutputChannel::Stdout => Err(console::write_failure(&error)),
        _ => Ok(()),
    }
}
