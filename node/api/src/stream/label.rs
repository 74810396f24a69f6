//! Labels at the start of each line of output.

use bstr::ByteSlice;

use super::{Channel, Chunk};

/// Labels the lines that go to one destination.
#[derive(Default)]
pub struct Labeller {
    /// Whose line is unfinished.
    open: Option<(u32, Channel)>,
}

impl Labeller {
    /// Appends `chunk` to `out`, with `label: ` before each line. Another task's unfinished line
    /// is ended first, so that every line has one author.
    pub fn label(&mut self, label: &str, chunk: &Chunk, out: &mut Vec<u8>) {
        let author = (chunk.task, chunk.channel);
        if self.open != Some(author) {
            self.finish(out);
        }
        for line in chunk.bytes.lines_with_terminator() {
            if self.open.is_none() {
                out.extend_from_slice(label.as_bytes());
                out.extend_from_slice(b": ");
            }
            out.extend_from_slice(line);
            self.open = (!line.ends_with(b"\n")).then_some(author);
        }
    }

    /// Ends an unfinished line.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        if self.open.take().is_some() {
            out.push(b'\n');
        }
    }
}
