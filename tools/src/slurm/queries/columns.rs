//! The tables of `sacct`, `sstat`, `sacctmgr` and `sshare`: their formats, and their plain and parsable forms.

use super::accounting_fields::{Field, Record};
use super::format::{MAX_WIDTH, print_if_full, push_cell};
use super::syntax::{Options, begins, split_list};
use crate::failure::{Failure, Outcome};

/// What a table needs to know of a field.
pub trait Column {
    /// The title.
    fn title(&self) -> &str;

    /// The default width, which is negative if the column is aligned to the left.
    fn width(&self) -> i32;

    /// Whether a value is printed in full even if the column is narrower.
    fn overflows(&self) -> bool {
        false
    }
}

/// The chosen columns, and how they are printed.
pub struct Columns<F: 'static = Field> {
    /// Each field with its width, which is negative if the column is aligned to the left.
    columns: Vec<(&'static F, i32)>,
    /// For the parsable forms: what separates the values, and whether it also ends a line.
    delimiter: Option<(String, bool)>,
    has_header: bool,
}

impl Column for Field {
    fn title(&self) -> &str {
        self.name
    }

    fn width(&self) -> i32 {
        self.width
    }
}

impl Columns {
    /// Parses a list of `NAME[%[-]WIDTH]`. A name may be shortened, and then means the first of `fields` that
    /// it begins.
    pub fn new(fields: &[&'static Field], format: &str, options: &Options) -> Outcome<Self> {
        Self::parse(format, options, |name| {
            let begun = || {
                fields
                    .iter()
                    .copied()
                    .filter(|field| begins(field.name, name))
            };
            let exact = begun().find(|field| field.name.len() == name.len());
            match name.eq_ignore_ascii_case("all") {
                true => fields.into(),
                false => Vec::from_iter(exact.or(begun().next())),
            }
        })
    }

    /// The fields that are printed.
    pub fn fields(&self) -> impl Iterator<Item = &'static Field> {
        self.columns.iter().map(|&(field, _)| field)
    }

    /// Prints `new` in place of the field named `old`, under the old title.
    pub fn replace(&mut self, old: &str, new: &'static Field) {
        let columns = self
            .columns
            .iter_mut()
            .filter(|(field, _)| field.name == old);
        columns.for_each(|(field, _)| *field = new);
    }

    /// Appends the line of one job or step.
    pub fn push(&self, text: &mut String, record: &Record) -> Outcome {
        self.push_values(text, |field| (field.value)(record).unwrap_or_default())
    }
}

impl<F: Column> Columns<F> {
    /// Parses a list of `NAME[%[-]WIDTH]`. `find` gives the fields that a name stands for.
    pub fn parse(
        format: &str,
        options: &Options,
        find: impl Fn(&str) -> Vec<&'static F>,
    ) -> Outcome<Self> {
        let mut columns = Vec::new();
        for item in split_list(format).flat_map(str::split_whitespace) {
            let (name, width) = item.split_once('%').unwrap_or((item, ""));
            let invalid = || Failure::new(format!("Invalid field requested: \"{item}\""));
            let fields = find(name);
            let width = match width {
                _ if name.is_empty() || fields.is_empty() => return Err(invalid()),
                "" => 0,
                width => width.parse::<i32>().map_err(|_| invalid())?,
            };
            let width = width.clamp(-(MAX_WIDTH as i32), MAX_WIDTH as i32);
            let sized = |field: &'static F| (field, if width == 0 { field.width() } else { width });
            columns.extend(fields.into_iter().map(sized));
        }
        let delimiter = options.value("delimiter").unwrap_or("|");
        let parsable = options.last_of(&["parsable", "parsable2"]);
        Ok(Self {
            columns,
            delimiter: parsable.map(|(name, _)| (delimiter.into(), name == "parsable")),
            has_header: !options.has("noheader"),
        })
    }

    /// Appends the header, unless there is to be none. Like [`Self::push_values`], it [prints `text` whenever
    /// that is full](print_if_full).
    pub fn push_header(&self, text: &mut String) -> Outcome {
        if self.has_header {
            self.push_line(text, "", |field, _| field.title().into())?;
            if self.delimiter.is_none() {
                self.push_line(text, "", |_, width| "-".repeat(width))?;
            }
        }
        Ok(())
    }

    /// Appends a line with the `value` of each field.
    pub fn push_values(&self, text: &mut String, value: impl Fn(&F) -> String) -> Outcome {
        self.push_line(text, "+", |field, _| value(field))
    }

    fn push_line(
        &self,
        text: &mut String,
        cut_mark: &str,
        value: impl Fn(&F, usize) -> String,
    ) -> Outcome {
        for (count, &(field, width)) in (1..).zip(&self.columns) {
            let size = width.unsigned_abs() as usize;
            let (separator, ends_line, size) = match &self.delimiter {
                Some((delimiter, ends_line)) => (delimiter.as_str(), *ends_line, 0),
                None => (" ", true, size),
            };
            let value = value(field, size);
            let overflows = field.overflows() && !cut_mark.is_empty() && value.len() > size;
            let size = if overflows { 0 } else { size };
            push_cell(text, &value, size, width > 0, cut_mark);
            if ends_line || count < self.columns.len() {
                text.push_str(separator);
            }
            print_if_full(text)?;
        }
        text.push('\n');
        Ok(())
    }
}

/// The text of `--helpformat`.
pub fn list_of_names(fields: &[&Field]) -> String {
    let line = |fields: &[&Field]| {
        Vec::from_iter(fields.iter().map(|field| format!("{:19}", field.name))).join(" ") + "\n"
    };
    fields.chunks(4).map(line).collect()
}
