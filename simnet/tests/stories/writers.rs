//! Writers of a job's files that stop at any call to the file system, and go on after their successor.

use std::io;

use banyan_node::keeper::io::{FileWrites, Offsets, Tenure};
use banyan_node::keeper::writer::{FileSystem, Stat, Writer};
use banyan_simnet::SharedFiles;
use bstr::BStr;

const FILE: &str = "/out";
const LINES: [&str; 3] = ["one\n", "two\n", "six\n"];

/// A writer's whole life, during which it may stop.
type Life = fn(&mut Pausing);

/// Stops its writer after a number of calls, and lets the next one live meanwhile.
struct Pausing<'a> {
    files: &'a mut SharedFiles,
    calls_left: usize,
    successors: &'a [(Life, usize)],
}

impl Pausing<'_> {
    fn call(&mut self) -> &mut SharedFiles {
        match self.calls_left.checked_sub(1) {
            Some(left) => self.calls_left = left,
            None => live(self.files, std::mem::take(&mut self.successors)),
        }
        self.files
    }
}

/// Each writer comes with the number of calls after which the next takes over.
fn live(files: &mut SharedFiles, writers: &[(Life, usize)]) {
    if let Some((&(life, calls_left), successors)) = writers.split_first() {
        let mut system = Pausing {
            files,
            calls_left,
            successors,
        };
        life(&mut system);
        assert!(system.calls_left > 0 || calls_left < MOST_CALLS);
        live(system.files, system.successors);
    }
}

/// More than any life makes.
const MOST_CALLS: usize = 40;

macro_rules! delegate {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        fn $name(&mut self, $($argument: $kind),*) -> io::Result<$result> {
            self.call().$name($($argument),*)
        }
    )*};
}

impl FileSystem for Pausing<'_> {
    type File = usize;

    delegate! {
        open(path: &BStr) -> usize;
        stat(file: &usize) -> Option<Stat>;
        truncate(file: &usize, length: u64) -> ();
        sync(file: &usize) -> ();
        create(directory: &BStr, name: &str) -> usize;
        overwrite(file: &usize, bytes: &[u8]) -> ();
        list(directory: &BStr) -> Vec<String>;
        read(path: &BStr) -> Vec<u8>;
        copy(from: &BStr, length: u64, to: &BStr) -> ();
        rename(from: &BStr, to: &BStr) -> ();
        remove(path: &BStr) -> ();
    }

    /// It may also stop in the middle.
    fn append(&mut self, file: &usize, bytes: &[u8]) -> io::Result<()> {
        let (head, tail) = bytes.split_at(bytes.len() / 2);
        self.call().append(file, head)?;
        self.call().append(file, tail)
    }
}

fn batch((attempt, writer): (u32, u64), text: &'static str) -> FileWrites {
    FileWrites {
        tenure: Tenure {
            claims: "/.claims".into(),
            attempt,
            writer,
            submitted: 7,
            has_predecessor: (attempt, writer) != (1, 0),
        },
        writes: vec![(FILE.into(), text.into())],
        ..FileWrites::default()
    }
}

/// Opens the file, and writes a line of its own node unless it is the first attempt.
fn attempt<const NUMBER: u32, const TRUNCATE: bool>(system: &mut Pausing) {
    let mut writer = Writer::default();
    let line = if NUMBER == 1 {
        ""
    } else {
        LINES[NUMBER as usize - 1]
    };
    let opening = FileWrites {
        truncate: TRUNCATE,
        ..batch((NUMBER, 0), "")
    };
    if writer.write(system, &opening).is_ok() && !line.is_empty() {
        writer.write(system, &batch((NUMBER, 0), line)).unwrap();
    }
}

/// Writes what its predecessors have not of another node's lines, none of which was confirmed.
fn takes_over<const WRITER: u64>(system: &mut Pausing) {
    let mut writer = Writer::default();
    let Ok(inherited) = writer.write(system, &batch((1, WRITER), "")) else {
        return;
    };
    let ends = (1..).map(|count| count * LINES[0].len() as u64);
    for (line, end) in LINES.into_iter().zip(ends) {
        let offsets = Offsets::from([(1, end)]);
        let next = FileWrites {
            offsets,
            ..batch((1, WRITER), line)
        };
        if inherited.get(&1) < Some(&end) && writer.write(system, &next).is_err() {
            return;
        }
    }
}

fn outcome(before: &str, writers: &[(Life, usize)]) -> String {
    let mut files = SharedFiles::default();
    let file = files.open(FILE.into()).unwrap();
    files.append(&file, before.as_bytes()).unwrap();
    live(&mut files, writers);
    String::from_utf8_lossy(files.contents(FILE)).into()
}

fn stops() -> impl Iterator<Item = (usize, usize)> {
    (0..=MOST_CALLS).flat_map(|first| (0..=MOST_CALLS).map(move |second| (first, second)))
}

#[test]
fn wherever_the_first_attempt_stops_it_empties_nothing_of_the_second() {
    for (before, stop) in ["", "stale\n"]
        .into_iter()
        .flat_map(|before| (0..=MOST_CALLS).map(move |stop| (before, stop)))
    {
        let writers: [(Life, _); 2] = [(attempt::<1, true>, stop), (attempt::<2, false>, 0)];
        let text = outcome(before, &writers);
        assert_eq!(text.trim_start_matches("stale\n"), "two\n", "at {stop}");
    }
}

#[test]
fn where_every_attempt_empties_the_file_none_empties_a_later_ones() {
    for stops @ (first, second) in stops() {
        let writers: [(Life, _); 3] = [
            (attempt::<1, true>, first),
            (attempt::<2, true>, second),
            (attempt::<3, true>, 0),
        ];
        let text = outcome("stale\n", &writers);
        assert!(text.starts_with("six\n"), "{text:?} at {stops:?}");
    }
}

#[test]
fn wherever_two_writers_stop_each_line_is_written_once() {
    for stops @ (first, second) in stops() {
        let writers: [(Life, _); 3] = [
            (takes_over::<0>, first),
            (takes_over::<1>, second),
            (takes_over::<2>, 0),
        ];
        assert_eq!(outcome("", &writers), LINES.concat(), "at {stops:?}");
    }
}

#[test]
fn the_claims_of_an_earlier_instances_job_hold_nobody_back() {
    let mut files = SharedFiles::default();
    live(&mut files, &[(attempt::<2, false>, 0)]);
    let mut opening = batch((1, 0), "new\n");
    (opening.truncate, opening.tenure.submitted) = (true, 8);
    Writer::default().write(&mut files, &opening).unwrap();
    assert_eq!(files.contents(FILE), b"new\n");
}
