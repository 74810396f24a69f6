//! Prints a job's output files, and what is added to them, with the caller's own rights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use banyan_api::stream::OutputChannel;
use banyan_api::view::JobDetail;
use nix::unistd::geteuid;

use super::files::FileNames;
use super::list::full_id;
use crate::console;
use crate::failure::{Context, Failure, Outcome};

const READ_BYTES: usize = 64 << 10;

/// Remembers how much of each file has been printed. It keeps no file open, as a job may have thousands, and
/// a writer that takes over may replace them.
#[derive(Default)]
pub struct FileReader(BTreeMap<PathBuf, u64>);

/// The job's patterns, each with the stream that its files are printed on.
fn patterns(job: &JobDetail) -> impl Iterator<Item = (&bstr::BString, OutputChannel)> {
    let process = &job.spec.process;
    let output = process
        .output
        .iter()
        .map(|pattern| (pattern, OutputChannel::Stdout));
    output.chain(
        process
            .error
            .iter()
            .map(|pattern| (pattern, OutputChannel::Stderr)),
    )
}

impl FileReader {
    /// Prints what the job's files have gained since the last call. Files that do not exist are skipped.
    pub fn print_new(&mut self, job: &JobDetail, names: &FileNames) -> Outcome {
        // Two names may lead to one file.
        let mut seen = BTreeSet::new();
        for (pattern, channel) in patterns(job) {
            for path in names.all(pattern) {
                match fs::metadata(&path) {
                    // Reading a FIFO or a device would take the output from its real reader.
                    Ok(file) if !file.is_file() || !seen.insert((file.dev(), file.ino())) => {}
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    _ => self.print_file(&path, job.uid, channel)?,
                }
            }
        }
        Ok(())
    }

    fn print_file(&mut self, path: &Path, owner: u32, channel: OutputChannel) -> Outcome {
        let offset = self.0.entry(path.into()).or_default();
        let mut open = || {
            let mut file = open_output(path, owner)?;
            let length = file.metadata()?.len();
            // The file has been emptied, as by the job's next attempt.
            if length < *offset {
                *offset = 0;
            }
            file.seek(SeekFrom::Start(*offset))?;
            io::Result::Ok(file.take(length - *offset))
        };
        let action = format!("read {}", path.display());
        let (mut file, mut buffer) = (open().cannot(&action)?, vec![0; READ_BYTES]);
        while let count @ 1.. = file.read(&mut buffer).cannot(&action)? {
            console::write(channel, &buffer[..count])
                .map_err(|error| console::write_failure(&error))?;
            *offset += count as u64;
        }
        Ok(())
    }
}

/// Opens an output file of a job of `owner`. That user chooses the path and may make it a link, so nobody
/// else is shown a file that the owner does not own, and no device is ever opened.
fn open_output(path: &Path, owner: u32) -> io::Result<File> {
    let handle = File::options()
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(path)?;
    let found = handle.metadata()?;
    match found.is_file() && [geteuid().as_raw(), found.uid()].contains(&owner) {
        true => File::open(format!("/proc/self/fd/{}", handle.as_raw_fd())),
        false => Err(io::Error::other("it is no regular file of the job's owner")),
    }
}

/// Says which of the job's files cannot be printed, and fails if one is missing here.
pub fn check_visible(job: &JobDetail, names: &FileNames) -> Outcome {
    let id = full_id(&job.info);
    for (pattern, _) in patterns(job) {
        let name = names.name(pattern);
        let name = name.display();
        if names.has_too_many(pattern) {
            return Err(Failure::new(format!(
                "job {id} has too many files like {name} to print them all"
            )));
        }
        match names.all(pattern).find_map(|path| fs::metadata(path).ok()) {
            Some(file) if file.is_file() => {}
            Some(_) => console::warn(&format!(
                "job {id} sends output to {name}, which is no regular file"
            )),
            None => {
                return Err(Failure::new(format!(
                    "job {id} sends output to {name}, which is not visible on this host"
                )));
            }
        }
    }
    Ok(())
}
