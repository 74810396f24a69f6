//! `sacctmgr`: lists and changes accounts, users and QOS.
//!
//! A command's [`words`] are [`conditions`] and [`settings`], both of which name [`keys`]. Each command that
//! changes something makes one [`Plan`], which the instance applies as a whole or not at all.

mod add;
mod conditions;
mod delete;
mod dump;
mod dump_lines;
mod keys;
mod limits;
mod load;
mod modify;
mod plan;
mod rows;
mod settings;
mod show;
mod words;

use std::ffi::OsString;
use std::ops::ControlFlow;

use banyan_api::Client;

use self::plan::Plan;
use self::words::Word;
use super::accounts::Accounts;
use super::cluster::Cluster;
use super::syntax::Support::{Accepted, Does, Refused};
use super::syntax::{Options, Support, Syntax, complain, keyword, read_commands, unsupported};
use crate::calls::default_at_version_1;
use crate::console;
use crate::failure::{Failure, Outcome};

const NO_JSON: Support =
    Refused("`banyan account --json` and `banyan qos --json` print Banyan's own JSON");

#[rustfmt::skip]
const SYNTAX: Syntax = Syntax {
    name: "sacctmgr",
    operands: "[COMMAND]

Commands, which are read from standard input if none is given:
  show account|association|cluster|qos|tres|user|wckey [CONDITION...] [format=FIELDS]
  add account|coordinator|qos|user NAMES [KEY=VALUE...]
  modify account|cluster|qos|user [where] CONDITION... set KEY=VALUE...
  delete account|coordinator|qos|user [where] CONDITION...
  dump CLUSTER [file=FILE]
  load FILE [clean]",
    options: &[
        ("associations", 's', "", Does("List accounts and users with their associations")),
        ("help", 'h', "", Does("Print this help")),
        ("immediate", 'i', "", Does("Make changes without asking")),
        ("json[=PARSER]", ' ', "", NO_JSON),
        ("noheader", 'n', "", Does("Print no header")),
        ("oneliner", 'o', "", Accepted),
        ("parsable", 'p', "", Does("End each value with |")),
        ("parsable2", 'P', "", Does("Separate the values with |")),
        ("quiet", 'Q', "", Does("With -i, do not describe the changes")),
        ("readonly", 'r', "", Does("Refuse all changes")),
        ("yaml[=PARSER]", ' ', "", NO_JSON),
    ],
};

#[rustfmt::skip]
const COMMANDS: &[(&str, usize)] = &[
    ("add", 3), ("archive", 3), ("clear", 3), ("create", 3), ("delete", 3), ("dump", 3), ("exit", 4), ("help", 2),
    ("list", 3), ("load", 2), ("modify", 1), ("ping", 4), ("quit", 4), ("reconfigure", 4), ("remove", 3),
    ("rollup", 2), ("show", 3), ("shutdown", 4), ("update", 1), ("version", 4),
];

/// What a command lists or changes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Entity {
    Account,
    Association,
    Cluster,
    Coordinator,
    Qos,
    Tres,
    User,
    Wckey,
}

impl Entity {
    fn parse(word: &str) -> Outcome<Self> {
        #[rustfmt::skip]
        const NAMES: &[(&str, usize)] = &[
            ("accounts", 1), ("acct", 4), ("associations", 2), ("clusters", 2), ("coordinators", 2), ("qoss", 1),
            ("tres", 2), ("users", 1), ("wckeys", 1), ("events", 1),
        ];
        Ok(match keyword(word, NAMES) {
            Some("accounts" | "acct") => Self::Account,
            Some("associations") => Self::Association,
            Some("clusters") => Self::Cluster,
            Some("coordinators") => Self::Coordinator,
            Some("qoss") => Self::Qos,
            Some("tres") => Self::Tres,
            Some("users") => Self::User,
            Some("wckeys") => Self::Wckey,
            Some(_) => return Err(Failure::new("event is not supported: use `banyan events`")),
            None => {
                return Err(Failure::new(format!(
                    "the entity {word:?} is not supported; choose one of: account, association, cluster, \
                     coordinator, qos, tres, user, wckey"
                )));
            }
        })
    }

    /// The failure of a command that does not take this entity.
    fn refused_by(self, command: &str) -> Failure {
        unsupported(&format!("{command} {self:?}").to_lowercase())
    }
}

/// Runs `sacctmgr`.
pub fn sacctmgr(words: Vec<OsString>) -> Outcome {
    SYNTAX.run(words, async |options, cluster| {
        let execute = async |words: &[String]| execute(words, &options, &cluster).await;
        match options.operands.is_empty() {
            true => read_commands(SYNTAX.name, execute).await,
            false => execute(&options.operands).await.map(drop),
        }
    })
}

async fn execute(
    words: &[String],
    options: &Options,
    cluster: &Cluster,
) -> Outcome<ControlFlow<()>> {
    let command = keyword(&words[0], COMMANDS)
        .ok_or_else(|| complain(&format!("invalid keyword: {}", words[0])))?;
    let arguments = Vec::from_iter(words[1..].iter().map(|text| Word::parse(text)));
    match command {
        "exit" | "quit" => return Ok(ControlFlow::Break(())),
        "help" => console::print(SYNTAX.help()),
        "version" => crate::slurm::print_version(),
        // There is no database to configure, and the totals of usage are always up to date.
        "reconfigure" | "rollup" => Ok(()),
        "archive" | "clear" | "ping" | "shutdown" => Err(unsupported(command)),
        "dump" => dump::dump(&arguments, &cluster.call_outermost(Accounts::fetch).await?),
        "load" => {
            let accounts = cluster.call_outermost(Accounts::fetch).await?;
            let settings = cluster.call_outermost(Client::settings).await?;
            let plan = load::load(&arguments, &accounts, &settings.rules)?;
            plan.commit(options, cluster).await
        }
        _ => {
            let too_few = || complain(&format!("too few arguments for keyword:{}", words[0]));
            let entity = Entity::parse(words.get(1).ok_or_else(too_few)?)?;
            let fetch = async |client: &mut Client| match Accounts::fetch(client).await {
                answer if ["list", "show"].contains(&command) => default_at_version_1(answer),
                answer => answer,
            };
            let (accounts, words) = (cluster.call_outermost(fetch).await?, &arguments[1..]);
            let plan = match command {
                "add" | "create" => add::add(entity, words, &accounts)?,
                "modify" | "update" => modify::modify(entity, words, &accounts)?,
                "delete" | "remove" => delete::delete(entity, words, &accounts)?,
                _ => {
                    return show::show(entity, words, &accounts, options)
                        .map(ControlFlow::Continue);
                }
            };
            plan.commit(options, cluster).await
        }
    }
    .map(ControlFlow::Continue)
}
