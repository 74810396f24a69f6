//! `sshare`: lists the shares and the usage of associations.

use std::ffi::OsString;

use banyan_api::Client;
use banyan_sched::{AssociationInfo, Limit, Measure, ResourceKind, Scope, Shares};

use super::accounts::{TRES, with_depths};
use super::columns::{Column, Columns};
use super::syntax::Support::{Does, Refused};
use super::syntax::{Options, Support, Syntax, begins};
use crate::accounts::{Tree, shares_text, user_of};
use crate::calls::default_at_version_1;
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::slurm::cluster_name;

const NO_JSON: Support = Refused("`banyan share --json` prints Banyan's own JSON");

#[rustfmt::skip]
const SYNTAX: Syntax = Syntax {
    name: "sshare",
    operands: "",
    options: &[
        ("accounts=LIST", 'A', "", Does("Only these accounts")),
        ("all", 'a', "", Does("List all users, and not only you")),
        ("clusters|cluster=LIST", 'M', "", Does("The clusters: banyan, or its children")),
        ("format=FIELDS", 'o', "", Does("The fields, each as NAME[%WIDTH]")),
        ("helpformat", 'e', "", Does("Print the names of the fields")),
        ("json[=PARSER]", ' ', "", NO_JSON),
        ("long", 'l', "", Does("Also show the level and the budgets")),
        ("noheader", 'n', "", Does("Print no header")),
        ("noheader", 'h', "", Does("The same")),
        ("parsable", 'p', "", Does("End each value with |")),
        ("parsable2", 'P', "", Does("Separate the values with |")),
        ("partition", 'm', "", Does("Also show the partition")),
        ("users=LIST", 'u', "", Does("List these users, and not you")),
        ("Users", 'U', "", Does("List no accounts, only their users")),
        ("yaml[=PARSER]", ' ', "", NO_JSON),
    ],
};

/// One line.
struct Row<'a> {
    own: &'a AssociationInfo,
    /// The association itself or, if its shares are `parent`, the nearest account above that has its own.
    competitor: &'a AssociationInfo,
    depth: usize,
    /// The usage of the root account.
    total_usage: f64,
}

/// A name, a default width, and the value in a row.
struct Field(&'static str, i32, fn(&Row) -> Option<String>);

impl Column for Field {
    fn title(&self) -> &str {
        self.0
    }

    fn width(&self) -> i32 {
        self.1
    }

    fn overflows(&self) -> bool {
        ["LevelFS", "RawUsage"].contains(&self.0)
    }
}

/// The fields, in the order in which a shortened name finds them.
#[rustfmt::skip]
const FIELDS: &[Field] = &[
    Field("Account", -20, |row| Some(" ".repeat(row.depth) + &row.own.account)),
    Field("Cluster", 10, |_| Some(cluster_name())),
    Field("EffectvUsage", 13, |row| fraction(row.own.parent.map_or(1.0, |_| row.own.fair_share.usage_fraction))),
    Field("FairShare", 10, |row| fraction(row.own.fair_share.factor?)),
    Field("GrpTRESMins", 30, |row| minutes(|kind| Some(row.own.limits.get(Limit(Scope::Group, Measure::Time(kind)))? as f64))),
    Field("GrpTRESRaw", 30, |row| minutes(|kind| Some(row.own.load.spent[kind]))),
    Field("ID", 6, |row| Some(row.own.id.0.to_string())),
    Field("LevelFS", 10, |row| level(row.own)),
    Field("NormShares", 11, |row| fraction(row.competitor.fair_share.share_fraction)),
    Field("NormUsage", 11, |row| row.own.parent.and(fraction(row.own.fair_share.usage / row.total_usage))),
    Field("Partition", 12, |row| row.own.partition.clone()),
    Field("RawShares", 10, |row| row.own.parent.map(|_| shares_text(row.own.shares))),
    Field("RawUsage", 11, |row| Some((row.own.fair_share.usage as u64).to_string())),
    Field("TRESRunMins", 30, |row| minutes(|kind| Some(row.own.load.remaining[kind]))),
    Field("User", 10, |row| user_of(row.own).map(String::from)),
];

fn fraction(value: f64) -> Option<String> {
    Some(format!("{value:.6}"))
}

/// A level is written with an exponent if it would not fit its column.
fn level(own: &AssociationInfo) -> Option<String> {
    match own
        .fair_share
        .level
        .filter(|_| own.shares != Shares::Parent)?
    {
        level @ 1000.0..f64::INFINITY => {
            let text = format!("{level:.4e}");
            let (digits, exponent) = text.split_once('e')?;
            Some(format!("{digits}e+{exponent:0>2}"))
        }
        level => fraction(level),
    }
}

/// A list such as `cpu=8,mem=2048`, from each resource's `amount × seconds`.
fn minutes(seconds: impl Fn(ResourceKind) -> Option<f64>) -> Option<String> {
    let item = |&(kind, name, _): &(_, &str, _)| {
        Some(format!("{name}={}", (seconds(kind)? / 60.0) as u64))
    };
    Some(Vec::from_iter(TRES.iter().filter_map(item)).join(","))
}

/// Runs `sshare`.
pub fn sshare(words: Vec<OsString>) -> Outcome {
    SYNTAX.run(words, async |options, cluster| {
        if let Some(operand) = options.operands.first() {
            return Err(Failure::new(format!("Unrecognized option: {operand}")));
        } else if options.has("helpformat") {
            return console::print(String::from_iter(
                FIELDS.iter().map(|field| format!("{}\n", field.0)),
            ));
        }
        let find = |name: &str| Vec::from_iter(FIELDS.iter().find(|field| begins(field.0, name)));
        let columns = Columns::parse(&chosen_format(&options), &options, find)?;
        let fetch = async |client: &mut Client| default_at_version_1(Tree::fetch(client).await);
        let tree = cluster.call_outermost(fetch).await?;
        let root_usage = tree.associations.first().map(|root| root.fair_share.usage);
        let total_usage = root_usage.unwrap_or(0.0).max(f64::MIN_POSITIVE);
        let mut text = String::new();
        if options.has("clusters") && !options.has("noheader") {
            text += &format!("CLUSTER: {}\n", cluster_name());
        }
        columns.push_header(&mut text)?;
        for (own, depth) in with_depths(selected(&options, &tree)) {
            let row = Row {
                own,
                competitor: (tree
                    .ancestry(own)
                    .find(|level| level.shares != Shares::Parent))
                .unwrap_or(own),
                depth,
                total_usage,
            };
            columns.push_values(&mut text, |field| field.2(&row).unwrap_or_default())?;
        }
        console::print(text)
    })
}

fn chosen_format(options: &Options) -> String {
    let partition = if options.has("partition") {
        "Partition"
    } else {
        ""
    };
    let rest = match options.has("long") {
        true => "NormUsage,EffectvUsage,FairShare,LevelFS,GrpTRESMins,TRESRunMins",
        false => "EffectvUsage,FairShare",
    };
    match options.has("format") {
        true => options.list("format").join(","),
        false => format!("Account,User,{partition},RawShares,NormShares,RawUsage,{rest}"),
    }
}

fn selected<'a>(options: &Options, tree: &'a Tree) -> Vec<&'a AssociationInfo> {
    let names = options.list("accounts");
    let users = match options.has("users") {
        true => Vec::from_iter(
            options
                .list("users")
                .iter()
                .map(|user| tree.stored_name(user)),
        ),
        false => vec![tree.own_name()],
    };
    let has_everyone = options.has("all") || users == ["-1"];
    let is_selected = |own: &&AssociationInfo| {
        (names.is_empty()
            || names
                .iter()
                .any(|name| name.eq_ignore_ascii_case(&own.account)))
            && user_of(own).map_or(!options.has("Users"), |user| {
                has_everyone || users.iter().any(|name| name == user)
            })
    };
    tree.associations.iter().filter(is_selected).collect()
}
