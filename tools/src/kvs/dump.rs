//! The format of a dump, which `docs/formats.md` describes.

use std::io::{self, ErrorKind, Read, Write};

use banyan_store::{MAX_VALUE_BYTES, check_key};
use blake3::Hasher;

const MAGIC: &[u8; 16] = b"banyan kvs dump\n";
const FORMAT: u32 = 1;

/// Why a dump is refused. Each message completes a sentence that begins with the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file does not start with the magic bytes.
    #[error("is not a dump of `banyan kvs dump`")]
    NotADump,
    /// The dump has a format number that this release does not know.
    #[error("has format {0}, but this release reads only format {FORMAT}")]
    UnsupportedFormat(u32),
    /// The file ends before the checksum.
    #[error("is cut short or damaged: it ends before its checksum")]
    Truncated,
    /// An entry or the checksum is invalid, or data follows the checksum.
    #[error("is damaged: {0}")]
    Damaged(&'static str),
    /// Reading the file failed.
    #[error("cannot be read: {0}")]
    Io(io::Error),
}

/// Writes a dump: call [`Self::begin_entry`] and [`Self::write`] for each key in ascending order, and then
/// [`Self::finish`].
pub struct Writer<W> {
    out: W,
    hasher: Hasher,
}

impl<W: Write> Writer<W> {
    /// Writes the header.
    pub fn new(out: W) -> io::Result<Self> {
        let hasher = Hasher::new();
        let mut writer = Self { out, hasher };
        writer.write(MAGIC)?;
        writer.write(&FORMAT.to_be_bytes())?;
        Ok(writer)
    }

    /// Starts an entry. The caller must then pass exactly `size` bytes to [`Self::write`].
    pub fn begin_entry(&mut self, key: &str, size: u64) -> io::Result<()> {
        self.write(&(key.len() as u16).to_be_bytes())?;
        self.write(key.as_bytes())?;
        self.write(&size.to_be_bytes())
    }

    /// Writes `bytes`, and adds them to the checksum.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.out.write_all(bytes)
    }

    /// Writes the end marker and the checksum, and flushes.
    pub fn finish(mut self) -> io::Result<()> {
        self.write(&0_u16.to_be_bytes())?;
        self.out.write_all(self.hasher.finalize().as_bytes())?;
        self.out.flush()
    }
}

/// Reads a dump, entry by entry. The checksum is at the end, so no entry can be trusted until
/// [`Self::next_entry`] has returned `None`.
pub struct Reader<R> {
    input: R,
    hasher: Hasher,
    last_key: String,
}

impl<R: Read> Reader<R> {
    /// Reads and checks the header.
    pub fn new(input: R) -> Result<Self, Error> {
        let mut reader = Self {
            input,
            hasher: Hasher::new(),
            last_key: String::new(),
        };
        match reader.array() {
            Ok(magic) if magic == *MAGIC => {}
            Ok(_) | Err(Error::Truncated) => return Err(Error::NotADump),
            Err(error) => return Err(error),
        }
        match u32::from_be_bytes(reader.array()?) {
            FORMAT => Ok(reader),
            format => Err(Error::UnsupportedFormat(format)),
        }
    }

    /// Returns the next key and the size of its value, which the caller must read in full with
    /// [`Self::read`]. At the end it verifies the checksum and returns `None`.
    pub fn next_entry(&mut self) -> Result<Option<(String, u64)>, Error> {
        let mut key = vec![0; u16::from_be_bytes(self.array()?).into()];
        if key.is_empty() {
            return self.verify().map(|()| None);
        }
        self.read(&mut key)?;
        let size = u64::from_be_bytes(self.array()?);
        let is_valid = |key: &String| check_key(key).is_ok() && *key > self.last_key;
        self.last_key = (String::from_utf8(key).ok().filter(is_valid))
            .ok_or(Error::Damaged("a key is malformed or out of order"))?;
        match size {
            ..=MAX_VALUE_BYTES => Ok(Some((self.last_key.clone(), size))),
            _ => Err(Error::Damaged("a value is longer than the store allows")),
        }
    }

    /// Fills `buffer`, and adds its bytes to the checksum.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<(), Error> {
        match self.input.read_exact(buffer) {
            Ok(()) => self.hasher.update(buffer),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(Error::Truncated),
            Err(error) => return Err(Error::Io(error)),
        };
        Ok(())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut bytes = [0; N];
        self.read(&mut bytes).map(|()| bytes)
    }

    fn verify(&mut self) -> Result<(), Error> {
        let expected = self.hasher.finalize();
        if expected != self.array::<{ blake3::OUT_LEN }>()? {
            return Err(Error::Damaged("its checksum does not match"));
        }
        match self.array::<1>() {
            Err(Error::Truncated) => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err(Error::Damaged("it goes on after its checksum")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    type Content = BTreeMap<String, Vec<u8>>;

    fn encode(content: &Content) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes).unwrap();
        for (key, value) in content {
            writer.begin_entry(key, value.len() as u64).unwrap();
            writer.write(value).unwrap();
        }
        writer.finish().unwrap();
        bytes
    }

    fn decode(bytes: &[u8]) -> Result<Content, Error> {
        let (mut reader, mut content) = (Reader::new(bytes)?, Content::new());
        while let Some((key, size)) = reader.next_entry()? {
            let mut value = vec![0; bytes.len().min(size as usize)];
            reader.read(&mut value)?;
            content.insert(key, value);
        }
        Ok(content)
    }

    #[test]
    fn the_format_is_as_documented() {
        let body = b"banyan kvs dump\n\0\0\0\x01\0\x01k\0\0\0\0\0\0\0\x02hi\0\0";
        let expected = [body, &blake3::hash(body).as_bytes()[..]].concat();
        assert_eq!(encode(&[("k".into(), b"hi".into())].into()), expected);
    }

    proptest! {
        #[test]
        fn a_dump_reads_back_and_any_cut_flip_or_addition_is_refused(
            content in btree_map(".{1,8}", vec(any::<u8>(), 0..20), 0..6),
            offset: Index,
            bit in 0..8_u8,
        ) {
            let mut bytes = encode(&content);
            prop_assert_eq!(decode(&bytes).unwrap(), content);
            let offset = offset.index(bytes.len());
            prop_assert!(decode(&bytes[..offset]).is_err());
            prop_assert!(decode(&[&bytes[..], b"\n"].concat()).is_err());
            bytes[offset] ^= 1_u8 << bit;
            prop_assert!(decode(&bytes).is_err());
        }
    }
}
