//! Writing tasks' output to this process's own two streams.

use std::io::{stderr, stdout};
use std::os::fd::AsFd;

use banyan_api::stream::{Channel, Chunk, Labeller};

use crate::console;
use crate::failure::Outcome;

/// What stands before each line.
pub enum Labels {
    None,
    Ranks,
    /// The name of each task's node, by rank.
    Nodes(Vec<String>),
}

pub struct Printer {
    labels: Labels,
    stdout: Labeller,
    /// `None` if both streams lead to one place, where their lines must be kept apart too.
    stderr: Option<Labeller>,
}

impl Printer {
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

    /// Writes one of Banyan's own sentences between labelled lines.
    pub fn warn(&mut self, sentence: &str) {
        // Writing to standard error never counts as failed.
        let _ = self.end_line(Channel::Stderr);
        console::warn(sentence);
    }

    /// Ends any unfinished labelled lines.
    pub fn finish(&mut self) -> Outcome {
        self.end_line(Channel::Stdout)?;
        self.end_line(Channel::Stderr)
    }

    fn end_line(&mut self, channel: Channel) -> Outcome {
        let mut bytes = Vec::new();
        self.labeller(channel).finish(&mut bytes);
        write(channel, &bytes)
    }

    fn label(&self, task: u32) -> Option<String> {
        match &self.labels {
            Labels::None => None,
            Labels::Ranks => Some(task.to_string()),
            Labels::Nodes(names) => Some(
                names
                    .get(task as usize)
                    .cloned()
                    .unwrap_or_else(|| task.to_string()),
            ),
        }
    }

    fn labeller(&mut self, channel: Channel) -> &mut Labeller {
        match (channel, &mut self.stderr) {
            (Channel::Stderr, Some(labeller)) => labeller,
            _ => &mut self.stdout,
        }
    }
}

/// Losing standard error is no reason to end a job whose results are still being read.
fn write(channel: Channel, bytes: &[u8]) -> Outcome {
    match console::write(channel, bytes) {
        Err(error) if channel == Channel::Stdout => Err(console::write_failure(&error)),
        _ => Ok(()),
    }
}
