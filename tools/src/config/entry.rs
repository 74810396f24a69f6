//! The keys and values of a TOML file, with their positions, so that an error can name its line.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use banyan_jobspec::values;
use toml::de::{DeTable, DeValue};

use super::TOP_LEVEL_KEYS;

/// The byte offset of an error in the file, and its message.
pub type ConfigError = (usize, String);

/// A key and its value.
pub struct Entry<'a> {
    /// The name of the key.
    pub key: &'a str,
    /// The byte offset of the key in the file.
    offset: usize,
    value: &'a DeValue<'a>,
}

/// The entries under one heading, such as `[sched]` or one `[[partition]]`.
pub struct Section<'a> {
    heading: String,
    offset: usize,
    /// In the order of the file.
    pub entries: Vec<Entry<'a>>,
}

impl<'a> Entry<'a> {
    /// The entries of `table` in the order of the file, so that the earliest error is the one reported.
    pub fn all(table: &'a DeTable<'a>) -> Vec<Self> {
        let mut entries = Vec::from_iter(table.iter().map(|(key, value)| Self {
            key: key.get_ref(),
            offset: key.span().start,
            value: value.get_ref(),
        }));
        entries.sort_by_key(|entry| entry.offset);
        entries
    }

    /// An error on this entry's line.
    pub fn error(&self, message: impl Display) -> ConfigError {
        (self.offset, message.to_string())
    }

    /// An error that says that this entry's value is bad, and why.
    pub fn bad_value(&self, message: impl Display) -> ConfigError {
        self.error(format!("bad value for {}: {message}", self.key))
    }

    /// An error for an unknown key, which suggests the closest of the `known` keys.
    pub fn unknown_key(&self, known: &[&str]) -> ConfigError {
        self.error(values::unknown_key(self.key, known.iter().copied()))
    }

    /// Parses a single value with the same parser that a command-line option would use.
    pub fn scalar<T, E: Display>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, ConfigError> {
        parse(&self.text(self.value)?).map_err(|error| self.bad_value(error))
    }

    /// Parses a comma-separated list. An array is accepted too, and its items are first joined with commas.
    pub fn list<T, E: Display>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, ConfigError> {
        let Some(items) = self.value.as_array() else {
            return self.scalar(parse);
        };
        let items = items.iter().map(|item| self.text(item.get_ref()));
        let items: Vec<_> = items.collect::<Result<_, _>>()?;
        parse(&items.join(",")).map_err(|error| self.bad_value(error))
    }

    /// Parses a whole number that must lie in `range`.
    pub fn number<T>(&self, range: RangeInclusive<T>) -> Result<T, ConfigError>
    where
        T: FromStr + PartialOrd + Display,
    {
        self.scalar(|text| {
            let (min, max) = (range.start(), range.end());
            let number = text.parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| format!("{text:?} is not a whole number from {min} to {max}"))
        })
    }

    /// Parses a number that may have a fraction, and must lie in `range`.
    pub fn decimal(&self, range: RangeInclusive<f64>) -> Result<f64, ConfigError> {
        let text = match self.value {
            DeValue::Float(number) => number.as_str().to_owned(),
            other => self.text(other)?,
        };
        let (min, max) = (range.start(), range.end());
        let number = text.parse().ok().filter(|number| range.contains(number));
        number
            .ok_or_else(|| self.bad_value(format!("{text:?} is not a number from {min} to {max}")))
    }

    /// Reads a path. A relative path is joined to `directory`.
    pub fn path(&self, directory: &Path) -> Result<PathBuf, ConfigError> {
        match self.value.as_str() {
            Some(path) if !path.is_empty() => Ok(directory.join(path)),
            _ => Err(self.bad_value("it must be a path in quotes")),
        }
    }

    /// Reads the value as one table, `[key]`.
    pub fn section(&self) -> Result<Section<'a>, ConfigError> {
        let heading = format!("[{}]", self.key);
        match self.value {
            DeValue::Table(table) => Section::new(heading, self.offset, table),
            _ => Err(self.bad_value(format!("it must be a table, {heading}"))),
        }
    }

    /// Reads the value as an array of tables, `[[key]]`.
    pub fn sections(&self) -> Result<Vec<Section<'a>>, ConfigError> {
        let heading = format!("[[{}]]", self.key);
        let not_an_array = || self.bad_value(format!("there can be several, so write {heading}"));
        let items = self.value.as_array().ok_or_else(not_an_array)?;
        let sections = items.iter().map(|item| match item.get_ref() {
            DeValue::Table(table) => Section::new(heading.clone(), item.span().start, table),
            _ => Err(not_an_array()),
        });
        sections.collect()
    }

    fn text(&self, value: &DeValue) -> Result<String, ConfigError> {
        match value {
            DeValue::String(text) => Ok(text.trim().to_owned()),
            DeValue::Boolean(flag) => Ok(flag.to_string()),
            DeValue::Integer(integer) => i64::from_str_radix(integer.as_str(), integer.radix())
                .map(|number| number.to_string())
                .map_err(|error| self.bad_value(error)),
            other => Err(self.bad_value(format!(
                "it must be a string or a whole number, but its type is {}",
                other.type_str()
            ))),
        }
    }
}

impl<'a> Section<'a> {
    fn new(heading: String, offset: usize, table: &'a DeTable<'a>) -> Result<Self, ConfigError> {
        let entries = Entry::all(table);
        // A top-level key that someone appends to the file ends up in the file's last table.
        let is_top_level = |entry: &&Entry| TOP_LEVEL_KEYS.contains(&entry.key);
        if let Some(stray) = entries.iter().find(is_top_level) {
            return Err(stray.error(format!(
                "{} does not belong in {heading}; move it above the first table",
                stray.key
            )));
        }
        Ok(Self {
            heading,
            offset,
            entries,
        })
    }

    /// The entry for `key`, if the section has one.
    pub fn get(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    /// Fails if the section lacks `key`.
    pub fn require(&self, key: &str) -> Result<(), ConfigError> {
        let missing = || (self.offset, format!("this {} needs {key}", self.heading));
        self.get(key).map(drop).ok_or_else(missing)
    }

    /// An error on the line of `key`, or on the line of the heading if the key is absent.
    pub fn error(&self, key: &str, message: impl Display) -> ConfigError {
        let offset = self.get(key).map_or(self.offset, |entry| entry.offset);
        (offset, message.to_string())
    }
}
