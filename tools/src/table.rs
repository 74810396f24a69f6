//! Aligned tables for people.

use std::io::{IsTerminal, stdout};
use std::sync::LazyLock;

use clap::builder::styling::{AnsiColor, Style};
use unicode_width::UnicodeWidthStr;

use crate::console;
use crate::failure::Outcome;

/// On a terminal, a hostlist is truncated to this many characters.
const MAX_HOSTS_CHARS: usize = 48;
/// A cell wider than this does not widen its column. Otherwise one long hostlist would pad every row.
const MAX_COLUMN_WIDTH: usize = 100;

static IS_ON_TERMINAL: LazyLock<bool> = LazyLock::new(|| stdout().is_terminal());

/// The escaped text of one cell, with its width on screen.
pub struct Cell {
    text: String,
    width: usize,
    style: Style,
}

impl Cell {
    /// A plain cell. Control characters are escaped.
    pub fn new(text: impl ToString) -> Self {
        let mut text = text.to_string();
        // Most text needs neither escaping nor measuring, and a table may have a million cells.
        let mut width = text.len();
        if !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            text = console::escape(&text);
            width = text.width();
        }
        let style = Style::new();
        Self { text, width, style }
    }

    /// A hostlist, or a dash if it is empty. On a terminal, a long list is truncated.
    pub fn hosts(list: &str) -> Self {
        match list.len() {
            0 => Self::new("-"),
            length if length > MAX_HOSTS_CHARS && *IS_ON_TERMINAL => {
                Self::new(format!("{list:.MAX_HOSTS_CHARS$}..."))
            }
            _ => Self::new(list),
        }
    }

    /// The text, or a dash for `None`.
    pub fn or_dash(text: Option<impl ToString>) -> Self {
        text.map_or_else(|| Self::new("-"), Self::new)
    }

    /// A cell that has `colour` if the table is printed in colour.
    pub fn coloured(text: impl ToString, colour: AnsiColor) -> Self {
        Self {
            style: colour.on_default(),
            ..Self::new(text)
        }
    }
}

/// A list for a table's cell: its first few items, and how many more there are. `None` if it is empty.
pub fn abbreviate(items: &[impl AsRef<str>]) -> Option<String> {
    const SHOWN: usize = 4;
    let first = Vec::from_iter(items.iter().take(SHOWN).map(AsRef::as_ref)).join(",");
    match items.len() {
        0 => None,
        1..=SHOWN => Some(first),
        count => Some(format!("{first} and {} more", count - SHOWN)),
    }
}

/// Rows of cells, printed in aligned columns. The default table has no header.
#[derive(Default)]
pub struct Table {
    rows: Vec<Vec<Cell>>,
}

impl Table {
    /// A table whose first row holds `titles`, in bold. Spaces separate the titles.
    pub fn with_header(titles: &str) -> Self {
        let header = titles.split(' ').map(|title| Cell {
            style: Style::new().bold(),
            ..Cell::new(title)
        });
        Self {
            rows: vec![header.collect()],
        }
    }

    /// Appends a row.
    pub fn push(&mut self, row: impl IntoIterator<Item = Cell>) {
        self.rows.push(Vec::from_iter(row));
    }

    /// Leaves out the columns in which every row has only a dash.
    pub fn without_empty_columns(mut self) -> Self {
        let [header, body @ ..] = &self.rows[..] else {
            return self;
        };
        let has_content =
            |column: usize| body.is_empty() || body.iter().any(|row| row[column].text != "-");
        let kept = Vec::from_iter((0..header.len()).map(has_content));
        for row in &mut self.rows {
            let mut kept = kept.iter();
            row.retain(|_| kept.next() == Some(&true));
        }
        self
    }

    /// Prints the table. On a terminal, the `summary` follows a table of more than 100 rows.
    pub fn print_with_summary(&self, summary: impl FnOnce() -> Self) -> Outcome {
        self.print()?;
        if *IS_ON_TERMINAL && self.rows.len() > 100 {
            console::print(format!("\n{}", summary().text()))?;
        }
        Ok(())
    }

    /// Writes the table to standard output.
    pub fn print(&self) -> Outcome {
        console::print(self.text())
    }

    /// Renders the table, in colour if standard output is a terminal and `NO_COLOR` is unset or empty.
    pub fn text(&self) -> String {
        let no_colour = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        self.render(*IS_ON_TERMINAL && !no_colour)
    }

    fn render(&self, colour: bool) -> String {
        let mut widths = Vec::new();
        for row in &self.rows {
            widths.resize(widths.len().max(row.len()), 0);
            for (width, cell) in widths.iter_mut().zip(row) {
                if cell.width <= MAX_COLUMN_WIDTH {
                    *width = cell.width.max(*width);
                }
            }
        }
        let mut text = String::new();
        for row in &self.rows {
            for (cell, width) in row.iter().zip(&widths) {
                match cell.style {
                    style if colour => text += &format!("{style}{}{style:#}", cell.text),
                    _ => text += &cell.text,
                }
                let padding = width.saturating_sub(cell.width) + 2;
                text.extend(std::iter::repeat_n(' ', padding));
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_by_width_on_screen() {
        let mut table = Table::with_header("NAME STATE");
        table.push([Cell::new("日本語"), Cell::coloured("up", AnsiColor::Green)]);
        table.push([Cell::new("a\n"), Cell::new("")]);
        assert_eq!(table.render(false), "NAME    STATE\n日本語  up\na\\n\n");
        assert!(table.render(true).contains("\x1b[32mup\x1b[0m"));
    }
}
