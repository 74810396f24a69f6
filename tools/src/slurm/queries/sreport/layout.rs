//! The heading and the columns of a report, and how they are printed.

use banyan_api::usage::Hours;

use super::super::format::{MAX_WIDTH, print_if_full, push_cell};
use super::super::syntax::{Options, complain};
use super::abbreviates;
use super::conditions::Conditions;
use crate::console;
use crate::failure::Outcome;
use crate::usage::fail_if_lost;

/// One column of a report.
#[derive(Clone)]
pub struct Column {
    /// The field's name in `format=`.
    pub name: &'static str,
    /// The title.
    pub title: String,
    /// The width, which is negative if the column is aligned to the left.
    pub width: i32,
    /// Whether the column widens to its longest value, so that no number is cut.
    pub grows: bool,
}

impl Column {
    /// A column of names.
    pub fn text(name: &'static str, title: &str, width: i32) -> Self {
        Self {
            name,
            title: title.into(),
            width,
            grows: false,
        }
    }

    /// A column of numbers.
    pub fn number(name: &'static str, title: &str, width: i32) -> Self {
        Self {
            grows: true,
            ..Self::text(name, title, width)
        }
    }
}

/// The columns among `known` that `format=` names, or else `default`. Each item is `NAME[%[-]WIDTH]`, and a
/// shortened name means the first column that it begins.
pub fn choose_columns(
    known: &[Column],
    default: &str,
    conditions: &Conditions,
) -> Outcome<Vec<Column>> {
    let mut items = conditions.list("format");
    if items.is_empty() {
        items.extend(default.split(',').map(str::to_owned));
    }
    let column = |item: &String| {
        let unknown = || complain(&format!(" Unknown field '{item}'"));
        let (name, width) = item.split_once('%').unwrap_or((item, ""));
        let found = known.iter().find(|column| abbreviates(name, column.name));
        let mut column = found.ok_or_else(unknown)?.clone();
        if !matches!(width, "" | "0") {
            let width: i32 = width.parse().map_err(|_| unknown())?;
            column.width = width.clamp(-(MAX_WIDTH as i32), MAX_WIDTH as i32);
            column.grows = false;
        }
        Outcome::Ok(column)
    };
    items.iter().map(column).collect()
}

/// A whole report.
pub struct Layout {
    /// The lines between the two rules at the top.
    pub heading: Vec<String>,
    /// The columns.
    pub columns: Vec<Column>,
    /// Each row has one value for each column.
    pub rows: Vec<Vec<String>>,
    /// The hours in which some usage is lost.
    pub lost: Option<Hours>,
}

impl Layout {
    /// Prints the report as `-n`, `-p` and `-P` say. It then fails if some usage is lost.
    pub fn print(mut self, options: &Options) -> Outcome {
        for row in &self.rows {
            for (column, value) in self.columns.iter_mut().zip(row) {
                if column.grows {
                    column.width = column.width.max(value.len() as i32);
                }
            }
        }
        let parsable = options.last_of(&["parsable", "parsable2"]);
        let (mut text, mut header) = (String::new(), Vec::new());
        if !options.has("noheader") {
            let rule = "-".repeat(80);
            text = format!("{rule}\n{}\n{rule}\n", self.heading.join("\n"));
            let columns = self.columns.iter();
            header.push(Vec::from_iter(
                columns.clone().map(|column| column.title.clone()),
            ));
            let rules = columns.map(|column| "-".repeat(column.width.unsigned_abs() as usize));
            header.extend(parsable.is_none().then(|| rules.collect()));
        }
        let rows =
            (header.iter().map(|row| (row, ""))).chain(self.rows.iter().map(|row| (row, "+")));
        for (row, cut_mark) in rows {
            for (column, value) in self.columns.iter().zip(row) {
                let (width, separator) = match parsable {
                    Some(_) => (0, '|'),
                    None => (column.width.unsigned_abs() as usize, ' '),
                };
                push_cell(&mut text, value, width, column.width > 0, cut_mark);
                text.push(separator);
            }
            if matches!(parsable, Some(("parsable2", _))) {
                text.pop();
            }
            text.push('\n');
            print_if_full(&mut text)?;
        }
        console::print(text)?;
        fail_if_lost(self.lost)
    }
}
