//! The formats of `squeue` and `sinfo`: `-o` with letters, `-O` with names, and `--sort`.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use super::syntax::report_error;
use super::values::Value;
use crate::console;
use crate::failure::{Failure, Outcome};

/// The width of a field of `-O` that has no colon.
const DEFAULT_WIDTH: usize = 20;
/// A greater width is lowered to this one.
pub const MAX_WIDTH: usize = 1 << 16;
/// How much output is collected before it is written.
const BUFFER_BYTES: usize = 64 << 10;

/// Something that can be printed of a row of type `R`. `tag` tells the command more about the field.
pub struct Field<R, T> {
    /// The letter for `-o`, or a space.
    pub letter: char,
    /// The name for `-O`.
    pub name: &'static str,
    /// The title of the column.
    pub header: &'static str,
    /// See the command's table of fields.
    pub tag: T,
    /// The field's value in a row.
    pub value: fn(&R) -> Value,
}

/// Builds a [`Field`] in few enough words for one line of a table.
pub const fn field<R, T>(
    letter: char,
    name: &'static str,
    header: &'static str,
    tag: T,
    value: fn(&R) -> Value,
) -> Field<R, T> {
    Field {
        letter,
        name,
        header,
        tag,
        value,
    }
}

/// One column of a format.
struct Column<R: 'static, T: 'static> {
    /// `None` for an unknown field, of which only the suffix is printed.
    field: Option<&'static Field<R, T>>,
    /// 0 means as wide as the value.
    width: usize,
    is_right_aligned: bool,
    suffix: String,
}

/// A parsed format.
pub struct Format<R: 'static, T: 'static> {
    columns: Vec<Column<R, T>>,
    /// The letters or names that are no fields.
    unknown: Vec<String>,
}

impl<R, T> Column<R, T> {
    fn new(field: Option<&'static Field<R, T>>, suffix: &str) -> Self {
        Self {
            field,
            width: 0,
            is_right_aligned: false,
            suffix: suffix.into(),
        }
    }

    /// Reads `[.][WIDTH]` from the start of `text`, and returns the rest.
    fn read_width<'a>(&mut self, text: &'a str) -> &'a str {
        let digits = text.strip_prefix('.').unwrap_or(text);
        let rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
        self.is_right_aligned = digits.len() < text.len();
        self.width = match &digits[..digits.len() - rest.len()] {
            "" => 0,
            number => number.parse().unwrap_or(MAX_WIDTH).min(MAX_WIDTH),
        };
        rest
    }
}

impl<R, T> Format<R, T> {
    /// Parses the value of `-o`. As in Slurm, an unknown field is printed as it stands.
    pub fn from_letters(fields: &'static [Field<R, T>], format: &str) -> Self {
        if format.eq_ignore_ascii_case("%all") {
            return Self::all(fields);
        }
        let (mut pieces, mut unknown) = (format.split('%'), Vec::new());
        let mut columns = vec![Column::new(None, pieces.next().unwrap_or_default())];
        for piece in pieces.filter(|piece| !piece.is_empty()) {
            let mut column = Column::new(None, "");
            let mut rest = column.read_width(piece).chars();
            let letter = rest.next().filter(|&letter| letter != ' ');
            column.field = fields.iter().find(|field| Some(field.letter) == letter);
            column.suffix = rest.collect();
            if column.field.is_none() {
                unknown.push(String::from_iter(letter));
                column.suffix = format!("%{piece}");
            }
            columns.push(column);
        }
        Self { columns, unknown }
    }

    /// Parses the value of `-O`. As in Slurm, an unknown field is left out.
    pub fn from_names(fields: &'static [Field<R, T>], format: &str) -> Self {
        if format.eq_ignore_ascii_case("all") {
            return Self::all(fields);
        }
        let mut unknown = Vec::new();
        let columns = format
            .split(',')
            .filter(|item| !item.is_empty())
            .map(|item| {
                let (name, size) = item.split_once(':').unzip();
                let name = name.unwrap_or(item);
                let field = fields
                    .iter()
                    .find(|field| field.name.eq_ignore_ascii_case(name));
                if field.is_none() {
                    unknown.push(name.to_owned());
                }
                let mut column = Column::new(field, "");
                column.width = DEFAULT_WIDTH;
                if let Some(size) = size {
                    column.suffix = column.read_width(size).into();
                }
                column
            });
        let columns = columns.collect();
        Self { columns, unknown }
    }

    /// Every field that has a letter: first the lower-case ones, and then the capitals.
    fn all(fields: &'static [Field<R, T>]) -> Self {
        let with_letter = |letter| fields.iter().find(|field| field.letter == letter);
        let fields = ('a'..='z').chain('A'..='Z').filter_map(with_letter);
        let mut columns = Vec::from_iter(fields.map(|field| Column::new(Some(field), "|")));
        columns
            .last_mut()
            .into_iter()
            .for_each(|last| last.suffix.clear());
        Self {
            columns,
            unknown: Vec::new(),
        }
    }

    /// Reports the unknown fields on standard error. The format still works without them.
    pub fn reported(self) -> Self {
        for name in &self.unknown {
            report_error(&format!("Invalid job format specification: {name}"));
        }
        self
    }

    /// The fields that the format prints.
    pub fn fields(&self) -> impl Iterator<Item = &'static Field<R, T>> {
        self.columns.iter().filter_map(|column| column.field)
    }

    /// Widens the columns of the fields with these letters until they fit `rows`. Columns without a width are
    /// left alone.
    pub fn widen(&mut self, letters: &str, rows: &[R]) {
        for column in self.columns.iter_mut().filter(|column| column.width > 0) {
            if let Some(field) = column.field.filter(|field| letters.contains(field.letter)) {
                let widths = rows.iter().map(|row| (field.value)(row).text.len());
                column.width = widths.fold(column.width, usize::max);
            }
        }
    }

    /// Prints `preface`, a header if `has_header`, and the lines for `rows`.
    pub fn print<'a>(
        &self,
        mut preface: String,
        rows: impl IntoIterator<Item = &'a R>,
        has_header: bool,
    ) -> Outcome {
        self.push_lines(&mut preface, rows, has_header)?;
        console::print(preface)
    }

    /// Appends the lines to `text`, which is [printed whenever it is full](print_if_full).
    fn push_lines<'a>(
        &self,
        text: &mut String,
        rows: impl IntoIterator<Item = &'a R>,
        has_header: bool,
    ) -> Outcome {
        let header = has_header.then_some(None);
        for row in header.into_iter().chain(rows.into_iter().map(Some)) {
            for column in &self.columns {
                if let Some(field) = column.field {
                    let value = row.map_or(field.header.into(), field.value);
                    let overflows = value.overflows && value.text.len() > column.width;
                    let width = if overflows { 0 } else { column.width };
                    push_cell(text, &value.text, width, column.is_right_aligned, "");
                }
                text.push_str(&column.suffix);
                print_if_full(text)?;
            }
            text.push('\n');
        }
        Ok(())
    }
}

/// Prints and empties `text` if it is long. Call it after each cell, as a format can make even one line take
/// gigabytes.
pub fn print_if_full(text: &mut String) -> Outcome {
    if text.len() >= BUFFER_BYTES {
        console::print(&text)?;
        text.clear();
    }
    Ok(())
}

/// Appends `value`, escaped for a terminal, and padded or cut to `width` characters unless that is 0. A value
/// that is cut ends in `cut_mark`.
pub fn push_cell(
    line: &mut String,
    value: &str,
    width: usize,
    is_right_aligned: bool,
    cut_mark: &str,
) {
    let is_plain = value.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    let escaped = (!is_plain).then(|| console::escape(value));
    let value = escaped.as_deref().unwrap_or(value);
    let length = value.chars().count();
    let padding = std::iter::repeat_n(' ', width.saturating_sub(length));
    if width > 0 && length > width {
        line.extend(value.chars().take(width.saturating_sub(cut_mark.len())));
        line.push_str(cut_mark);
    } else if is_right_aligned {
        line.extend(padding);
        line.push_str(value);
    } else {
        line.push_str(value);
        line.extend(padding);
    }
}

/// A parsed value of `--sort`: each field, with whether its order is descending.
pub struct Order<R: 'static, T: 'static>(Vec<(&'static Field<R, T>, bool)>);

impl<R, T> Order<R, T> {
    /// Parses letters or names of fields, each of which may follow `+` or `-`.
    pub fn parse(fields: &'static [Field<R, T>], text: &str) -> Outcome<Self> {
        let mut keys = Vec::new();
        for item in text.split(',') {
            let name = item.trim_start_matches(['+', '-']);
            let is_named =
                |field: &&Field<R, T>| name.len() > 1 && field.name.eq_ignore_ascii_case(name);
            if let Some(field) = fields.iter().find(is_named) {
                keys.push((field, item.starts_with('-')));
                continue;
            }
            let mut is_descending = false;
            for letter in item.chars().filter(|letter| !" +%".contains(*letter)) {
                if letter != '-' {
                    let field = fields.iter().find(|field| field.letter == letter);
                    let invalid = || Failure::new(format!("Invalid sort specification: {letter}"));
                    keys.push((field.ok_or_else(invalid)?, is_descending));
                }
                is_descending = letter == '-';
            }
        }
        // Each row keeps a value for each key, and a repeated key cannot change the order.
        let mut seen = BTreeSet::new();
        keys.retain(|(field, _)| seen.insert(field.name));
        Ok(Self(keys))
    }

    /// The fields that the order compares.
    pub fn fields(&self) -> impl Iterator<Item = &'static Field<R, T>> {
        self.0.iter().map(|&(field, _)| field)
    }

    /// The rows in this order. Equal rows keep the order that they have.
    pub fn sorted<'a>(&self, rows: &'a [R]) -> Vec<&'a R> {
        let keys = |row| Vec::from_iter(self.fields().map(|field| (field.value)(row)));
        let mut keyed = Vec::from_iter(rows.iter().map(|row| (keys(row), row)));
        keyed.sort_by(|(one, _), (other, _)| {
            let pairs = one.iter().zip(other).zip(&self.0);
            let mut orders = pairs.map(|((one, other), &(_, is_descending))| match is_descending {
                true => other.compare(one),
                false => one.compare(other),
            });
            orders
                .find(|order| order.is_ne())
                .unwrap_or(Ordering::Equal)
        });
        keyed.into_iter().map(|(_, row)| row).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FIELDS: &[Field<String, ()>] = &[
        field('j', "Name", "NAME", (), |name| name.as_str().into()),
        field('C', "Length", "LENGTH", (), |name| name.len().into()),
    ];

    fn render(format: Format<String, ()>, rows: &[String], has_header: bool) -> String {
        let mut text = String::new();
        format.push_lines(&mut text, rows, has_header).unwrap();
        text
    }

    #[test]
    fn values_are_cut_padded_and_escaped() {
        let rows = ["é\n".to_owned(), "longer".to_owned()];
        let text = render(Format::from_letters(FIELDS, "<%.4j|%3C>"), &rows, true);
        assert_eq!(text, "<NAME|LEN>\n< é\\n|3  >\n<long|6  >\n");
        let text = render(
            Format::from_names(FIELDS, "length:|,name:.2x,"),
            &rows[1..],
            false,
        );
        assert_eq!(text, "6|lox\n");
    }

    #[test]
    fn later_keys_break_ties() {
        let rows = ["b", "n10", "a", "n9"].map(String::from);
        let sorted = |text| Order::parse(FIELDS, text).unwrap().sorted(&rows);
        assert_eq!(sorted("-C,j"), ["n10", "n9", "a", "b"]);
        assert_eq!(sorted("-name"), ["n10", "n9", "b", "a"]);
        assert_eq!(sorted("j,-j,name"), sorted("j"));
        assert_eq!(
            Order::parse(FIELDS, "j,-j,name").unwrap().fields().count(),
            1
        );
    }

    proptest! {
        #[test]
        fn any_format_prints_one_line_for_a_row(format in "[%.:,0-9jCé-]{0,12}", name in ".{0,6}") {
            let rows = [name.clone()];
            prop_assert!(Order::parse(FIELDS, &format).into_iter().all(|order| order.sorted(&rows) == [&name]));
            for parse in [Format::from_letters, Format::from_names] {
                prop_assert_eq!(render(parse(FIELDS, &format), &rows, false).matches('\n').count(), 1);
            }
        }
    }
}
