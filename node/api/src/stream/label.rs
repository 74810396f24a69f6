//! The prefixes that `--label` puts at the start of each line of output. They are unrelated to a job's
//! labels.

use bstr::ByteSlice;

use super::{Chunk, OutputChannel};

/// Puts a label before each line of output. Use one labeller for each destination, such as a file.
#[derive(Default)]
pub struct Labeller {
    /// The task and channel whose line is unfinished.
    open: Option<(u32, OutputChannel)>,
}

impl Labeller {
    /// Appends `chunk` to `out`, with `label: ` before each line. Another task's unfinished line is ended
    /// first, so that no line mixes the output of two tasks or channels.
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

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn labelled<'a>(writes: impl IntoIterator<Item = (u32, OutputChannel, &'a str)>) -> String {
        let (mut labeller, mut out) = (Labeller::default(), Vec::new());
        for (task, channel, text) in writes {
            let chunk = Chunk {
                task,
                channel,
                bytes: text.to_owned().into(),
            };
            labeller.label(&task.to_string(), &chunk, &mut out);
        }
        labeller.finish(&mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_line_in_pieces_gets_one_label() {
        let writes = ["a", "b\n\nc", "d\r\n"].map(|text| (3, OutputChannel::Stdout, text));
        assert_eq!(labelled(writes), "3: ab\n3: \n3: cd\r\n");
    }

    #[test]
    fn another_author_ends_an_unfinished_line() {
        let writes = [
            (0, OutputChannel::Stdout, "a"),
            (1, OutputChannel::Stdout, "b"),
            (1, OutputChannel::Stderr, "c"),
        ];
        assert_eq!(labelled(writes), "0: a\n1: b\n1: c\n");
    }

    proptest! {
        #[test]
        fn every_byte_stands_under_its_authors_label(
            writes in vec((0..3u32, "[a-c\\n]{1,6}"), 0..20),
        ) {
            let output = labelled(
                writes
                    .iter()
                    .map(|(task, text)| (*task, OutputChannel::Stdout, text.as_str())),
            );
            prop_assert!(output.lines().all(|line| line.get(1..3) == Some(": ")));
            for task in 0..3 {
                let written: String = writes
                    .iter()
                    .filter(|write| write.0 == task)
                    .map(|write| &*write.1)
                    .collect();
                let shown: String = output
                    .lines()
                    .filter_map(|line| line.strip_prefix(&format!("{task}: ")))
                    .collect();
                prop_assert_eq!(shown, written.replace('\n', ""));
            }
        }
    }
}
