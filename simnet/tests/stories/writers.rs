//! Writers of a job's output files that pause at any file system call, and resume after their successor has
//! run.

use std::io;

use banyan_keeper::io::{FileWrites, Offsets, WriterEpoch};
use banyan_keeper::writer::{FileSystem, Stat, Writer};
use banyan_simnet::SharedFiles;
use bstr::BStr;

const FILE: &str = "/out";
const LINES: [&str; 3] = ["one\n", "two\n", "six\n"];

/// Everything that one writer does, during which it may be paused.
type WriterFn = fn(&mut PausingFileSystem);

/// Pauses its writer after `calls_left` calls, and runs the writer's successors meanwhile.
struct PausingFileSystem<'a> {
    files: &'a mut SharedFiles,
    calls_left: usize,
    successors: &'a [(WriterFn, usize)],
}

impl PausingFileSystem<'_> {
    fn call(&mut self) -> &mut SharedFiles {
        match self.calls_left.checked_sub(1) {
            Some(left) => self.calls_left = left,
            None => run_writers(self.files, std::mem::take(&mut self.successors)),
        }
        self.files
    }
}

/// Each writer comes with the number of calls after which the next takes over.
fn run_writers(files: &mut SharedFiles, writers: &[(WriterFn, usize)]) {
    if let Some((&(run_writer, calls_left), successors)) = writers.split_first() {
        let mut system = PausingFileSystem {
            files,
            calls_left,
            successors,
        };
        run_writer(&mut system);
        assert!(system.calls_left > 0 || calls_left < MAX_CALLS);
        run_writers(system.files, system.successors);
    }
}

/// More calls than any writer makes.
const MAX_CALLS: usize = 40;

macro_rules! delegate {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        fn $name(&mut self, $($argument: $kind),*) -> io::Result<$result> {
            self.call().$name($($argument),*)
        }
    )*};
}

impl FileSystem for PausingFileSystem<'_> {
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

    /// The writer may also be paused in the middle of an append.
    fn append(&mut self, file: &usize, bytes: &[u8]) -> io::Result<()> {
        let (head, tail) = bytes.split_at(bytes.len() / 2);
        self.call().append(file, head)?;
        self.call().append(file, tail)
    }
}

fn batch((attempt, writer): (u32, u64), text: &'static str) -> FileWrites {
    FileWrites {
        writer_epoch: WriterEpoch {
            claims_directory: "/.claims".into(),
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
fn attempt<const NUMBER: u32, const TRUNCATE: bool>(system: &mut PausingFileSystem) {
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

/// Takes over the file, and writes those of another node's lines that earlier writers have not written. None
/// of the lines was confirmed.
fn takes_over<const WRITER: u64>(system: &mut PausingFileSystem) {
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

fn outcome(before: &str, writers: &[(WriterFn, usize)]) -> String {
    let mut files = SharedFiles::default();
    let file = files.open(FILE.into()).unwrap();
    files.append(&file, before.as_bytes()).unwrap();
    run_writers(&mut files, writers);
    String::from_utf8_lossy(files.contents(FILE)).into()
}

fn stop_points() -> impl Iterator<Item = (usize, usize)> {
    (0..=MAX_CALLS).flat_map(|first| (0..=MAX_CALLS).map(move |second| (first, second)))
}

#[test]
fn wherever_the_first_attempt_stops_it_empties_nothing_of_the_second() {
    for (before, stop) in ["", "stale\n"]
        .into_iter()
        .flat_map(|before| (0..=MAX_CALLS).map(move |stop| (before, stop)))
    {
        let writers: [(WriterFn, _); 2] = [(attempt::<1, true>, stop), (attempt::<2, false>, 0)];
        let text = outcome(before, &writers);
        assert_eq!(text.trim_start_matches("stale\n"), "two\n", "at {stop}");
    }
}

#[test]
fn where_every_attempt_empties_the_file_none_empties_a_later_ones() {
    for stops @ (first, second) in stop_points() {
        let writers: [(WriterFn, _); 3] = [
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
    for stops @ (first, second) in stop_points() {
        let writers: [(WriterFn, _); 3] = [
            (takes_over::<0>, first),
            (takes_over::<1>, second),
            (takes_over::<2>, 0),
        ];
        assert_eq!(outcome("", &writers), LINES.concat(), "at {stops:?}");
    }
}

#[test]
fn the_claims_of_an_earlier_instances_job_block_no_writer() {
    let mut files = SharedFiles::default();
    run_writers(&mut files, &[(attempt::<2, false>, 0)]);
    let mut opening = batch((1, 0), "new\n");
    (opening.truncate, opening.writer_epoch.submitted) = (true, 8);
    Writer::default().write(&mut files, &opening).unwrap();
    assert_eq!(files.contents(FILE), b"new\n");
}
