//! `account`, `qos` and `share`: the tree of accounts, the QOS, and fair share.

mod command;
mod editing;
mod explanation;
mod findings;
mod limits;
mod listing;
mod names;
pub mod preemption;
mod qos;
mod share;
mod tree;

use banyan_api::Client;
use banyan_sched::AccountEdit;
use clap::Args;
use serde::Serialize;

pub use self::command::{AccountArgs, account};
pub use self::explanation::ShareExplanation;
pub use self::findings::findings;
pub use self::qos::{QosArgs, qos};
pub use self::share::{ShareArgs, share};
pub use self::tree::{Tree, shares_text, user_of};
use crate::failure::{Failure, Outcome};
use crate::table::Table;
use crate::{console, csv};

// The form of a listing. Clap would take a doc comment for help text.
#[derive(Args, Clone, Copy, Default, PartialEq)]
struct Format {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Print comma-separated values
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

impl Format {
    fn is_table(self) -> bool {
        !self.json && !self.csv
    }

    /// Prints `rows` as JSON, their `columns` as CSV, or else the table.
    fn print<Row: Serialize>(
        self,
        columns: &str,
        rows: impl Iterator<Item = Row>,
        table: impl FnOnce() -> Table,
    ) -> Outcome {
        if self.json {
            console::print_json(&Vec::from_iter(rows))
        } else if self.csv {
            csv::print(columns, rows)
        } else {
            table().without_empty_columns().print()
        }
    }
}

/// The subcommand, or the listing with the options that were given in place of one. Options before a
/// subcommand are refused, as ignoring the `-u` in `account -u ada reset physics` would do harm.
fn subcommand_or<Command, Options: Default + PartialEq>(
    command: Option<Command>,
    list: fn(Options) -> Command,
    options: Options,
) -> Outcome<Command> {
    match command {
        None => Ok(list(options)),
        Some(command) if options == Options::default() => Ok(command),
        Some(_) => Err(Failure::usage("put the options after the subcommand")),
    }
}

/// Applies all of the edits, or none.
async fn apply(client: &mut Client, edits: Vec<AccountEdit>) -> Outcome {
    let suffix = match edits.len() {
        1 => "",
        _ => "; nothing was changed",
    };
    (client.edit_accounts(edits).await?)
        .map_err(|refusal| Failure::new(format!("{refusal}{suffix}")))
}

fn warn_of_no_accounts() {
    console::warn(
        "there is no account yet, so no QOS or limit holds; add one with `banyan account add`",
    );
}
