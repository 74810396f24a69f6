//! The tables of `sacct` and `sstat`: their `--format`, and their plain and parsable forms.

use super::accounting_fields::{Field, Record};
use super::format::{MAX_WIDTH, print_if_full, push_cell};
use super::syntax::{Options, split_list};
use crate::failure::{Failure, Outcome};

/// The chosen columns, and how they are printed.
pub struct Columns {
    /// Each field with its width, which is negative if the column is aligned to the left.
    columns: Vec<(&'static Field, i32)>,
    /// For the parsable forms: what separates the values, and whether it also ends a line.
    delimiter: Option<(String, bool)>,
    has_header: bool,
}

impl Columns {
    /// Parses a list of `NAME[%[-]WIDTH]`. A name may be shortened, and then means the first of `fields` that
    /// it begins.
    pub fn new(fields: &[&'static Field], format: &str, options: &Options) -> Outcome<Self> {
        let mut columns = Vec::new();
        for item in split_list(format).flat_map(str::split_whitespace) {
            let (name, width) = item.split_once('%').unwrap_or((item, ""));
            let invalid = || Failure::new(format!("Invalid field requested: \"{item}\""));
            let width = match width {
                _ if name.is_empty() => return Err(invalid()),
                "" => None,
                width => Some(width.parse::<i32>().map_err(|_| invalid())?),
            };
            let width = width.map(|width| width.clamp(-(MAX_WIDTH as i32), MAX_WIDTH as i32));
            let sized = |field: &&'static Field| {
                (
                    *field,
                    width.filter(|&width| width != 0).unwrap_or(field.width),
                )
            };
            let begins = |field: &&&Field| {
                field
                    .name
                    .get(..name.len())
                    .is_some_and(|start| start.eq_ignore_ascii_case(name))
            };
            if name.eq_ignore_ascii_case("all") {
                columns.extend(fields.iter().map(sized));
            } else {
                let exact = fields
                    .iter()
                    .filter(begins)
                    .find(|field| field.name.len() == name.len());
                columns.push(sized(
                    exact.or(fields.iter().find(begins)).ok_or_else(invalid)?,
                ));
            }
        }
        let delimiter = options.value("delimiter").unwrap_or("|");
        let parsable = options.last_of(&["parsable", "parsable2"]);
        Ok(Self {
            columns,
            delimiter: parsable.map(|(name, _)| (delimiter.into(), name == "parsable")),
            has_header: !options.has("noheader"),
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

    /// Appends the header, unless there is to be none. Like [`Self::push`], it [prints `text` whenever that is
    /// full](print_if_full).
    pub fn push_header(&self, text: &mut String) -> Outcome {
        if self.has_header {
            self.push_line(text, "", |field, _| field.name.into())?;
            if self.delimiter.is_none() {
                self.push_line(text, "", |_, width| "-".repeat(width))?;
            }
        }
        Ok(())
    }

    /// Appends the line of one job or step.
    pub fn push(&self, text: &mut String, record: &Record) -> Outcome {
        self.push_line(text, "+", |field, _| {
            (field.value)(record).unwrap_or_default()
        })
    }

    fn push_line(
        &self,
        text: &mut String,
        cut_mark: &str,
        value: impl Fn(&Field, usize) -> String,
    ) -> Outcome {
        for (count, &(field, width)) in (1..).zip(&self.columns) {
            let size = width.unsigned_abs() as usize;
            let (separator, ends_line, size) = match &self.delimiter {
                Some((delimiter, ends_line)) => (delimiter.as_str(), *ends_line, 0),
                None => (" ", true, size),
            };
            push_cell(text, &value(field, size), size, width > 0, cut_mark);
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
