//! The file system for jobs' output files, which all machines share.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};

use banyan_keeper::writer::{FileSystem, Stat};
use bstr::{BStr, BString};

/// An in-memory file system. As on Unix, an open file survives the removal of its name.
#[derive(Default)]
pub struct SharedFiles {
    inodes: Vec<Vec<u8>>,
    names: BTreeMap<BString, usize>,
    directories: BTreeSet<BString>,
}

impl SharedFiles {
    /// The contents of a file. Empty if the file does not exist.
    pub fn contents(&self, path: &str) -> &[u8] {
        let inode = self.names.get(path.as_bytes());
        inode.map_or(&[], |&inode| &self.inodes[inode])
    }

    /// The paths of all files and directories.
    pub fn paths(&self) -> impl Iterator<Item = &BString> {
        self.names.keys().chain(&self.directories)
    }

    fn find(&self, path: &BStr) -> io::Result<usize> {
        Ok(*self.names.get(path).ok_or(ErrorKind::NotFound)?)
    }

    fn names_in(&self, directory: &BStr) -> Vec<String> {
        let prefix = BString::from([directory.as_ref(), &b"/"[..]].concat());
        let later = self.names.range(prefix.clone()..);
        let names = later.map_while(|(path, _)| path.strip_prefix(&prefix[..]));
        names.map(|name| BStr::new(name).to_string()).collect()
    }
}

impl FileSystem for SharedFiles {
    type File = usize;

    fn open(&mut self, path: &BStr) -> io::Result<usize> {
        Ok(*self.names.entry(path.into()).or_insert_with(|| {
            self.inodes.push(Vec::new());
            self.inodes.len() - 1
        }))
    }

    fn stat(&mut self, &file: &usize) -> io::Result<Option<Stat>> {
        let (id, length) = ((0, file as u64), self.inodes[file].len() as u64);
        Ok(Some(Stat { id, length }))
    }

    fn append(&mut self, &file: &usize, bytes: &[u8]) -> io::Result<()> {
        self.inodes[file].extend_from_slice(bytes);
        Ok(())
    }

    fn truncate(&mut self, &file: &usize, length: u64) -> io::Result<()> {
        self.inodes[file].resize(length as usize, 0);
        Ok(())
    }

    fn sync(&mut self, _: &usize) -> io::Result<()> {
        Ok(())
    }

    fn create(&mut self, directory: &BStr, name: &str) -> io::Result<usize> {
        self.directories.insert(directory.into());
        self.open(format!("{directory}/{name}").as_str().into())
    }

    fn overwrite(&mut self, &file: &usize, bytes: &[u8]) -> io::Result<()> {
        let contents = &mut self.inodes[file];
        contents.resize(contents.len().max(bytes.len()), 0);
        contents[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn list(&mut self, directory: &BStr) -> io::Result<Vec<String>> {
        Ok(self.names_in(directory))
    }

    fn read(&mut self, path: &BStr) -> io::Result<Vec<u8>> {
        Ok(self.inodes[self.find(path)?].clone())
    }

    fn copy(&mut self, from: &BStr, length: u64, to: &BStr) -> io::Result<()> {
        let (mut contents, copy) = (self.read(from)?, self.open(to)?);
        contents.truncate(length as usize);
        self.inodes[copy] = contents;
        Ok(())
    }

    fn rename(&mut self, from: &BStr, to: &BStr) -> io::Result<()> {
        let inode = self.names.remove(from).ok_or(ErrorKind::NotFound)?;
        self.names.insert(to.into(), inode);
        Ok(())
    }

    fn remove(&mut self, path: &BStr) -> io::Result<()> {
        if !self.names_in(path).is_empty() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        match self.names.remove(path).is_some() || self.directories.remove(path) {
            true => Ok(()),
            false => Err(ErrorKind::NotFound.into()),
        }
    }
}
