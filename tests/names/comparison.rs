//! Compares today's names with the released ones.

use std::collections::{BTreeMap, BTreeSet};

use crate::shapes::Names;

/// Changes to released types that are known to be safe.
#[derive(Default)]
pub struct Exceptions {
    /// The new path of each type that Rust calls otherwise now.
    renamed: BTreeMap<String, String>,
    /// The names whose old form is read by other code.
    migrated: BTreeSet<String>,
}

impl Exceptions {
    /// Each line is `OLD -> NEW`, `NAME: REASON`, a comment or blank.
    pub fn parse(text: &str) -> Self {
        let mut exceptions = Self::default();
        for line in entries(text) {
            if let Some((name, _reason)) = line.split_once(": ") {
                exceptions.migrated.insert(name.into());
            } else if let Some((old, new)) = line.split_once(" -> ") {
                exceptions.renamed.insert(old.into(), new.into());
            } else {
                panic!("an exception is `OLD -> NEW` or `NAME: REASON`, and not `{line}`");
            }
        }
        exceptions
    }
}

/// The lines that are neither blank nor comments.
pub fn entries(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.lines().map(str::trim);
    lines.filter(|line| !line.is_empty() && !line.starts_with('#'))
}

pub struct Comparison {
    /// What would keep old data from opening, or an old peer from being understood.
    pub faults: Vec<String>,
    /// What no release has.
    pub new: Names,
}

pub fn compare(released: &Names, present: &Names, exceptions: &Exceptions) -> Comparison {
    let released = at_present_paths(released, present, exceptions);
    let mut faults = BTreeMap::new();
    for (name, shape) in &released {
        match present.get(name) {
            None => drop(faults.insert(name, "is gone".into())),
            Some(now) if now != shape => {
                faults.insert(name, format!("was `{shape}`, and is now `{now}`"));
            }
            Some(_) => (),
        }
    }
    let mut new = present.clone();
    new.retain(|name, shape| released.get(name) != Some(shape));
    for (name, shape) in &new {
        let owner = name
            .rsplit_once('.')
            .and_then(|(owner, _)| released.get(owner));
        let may_be_absent = shape.contains("; default")
            || (shape.split("; ").next().unwrap().ends_with('?') && !shape.contains("with "));
        if owner.is_some_and(|owner| owner.starts_with("struct")) && !may_be_absent {
            let fault = "is new in a released struct, and so needs #[serde(default)]";
            faults.entry(name).or_insert(fault.into());
        }
    }
    for name in &exceptions.migrated {
        if faults.remove(name).is_none() {
            faults.insert(name, "needs its exception no longer".into());
        }
    }
    let faults = faults.iter().map(|(name, fault)| format!("{name} {fault}"));
    Comparison {
        faults: faults.collect(),
        new,
    }
}

/// A type's own name and module are never written, so it may move.
fn at_present_paths(released: &Names, present: &Names, exceptions: &Exceptions) -> Names {
    let only_in = |these: &Names, those: &Names| -> Vec<String> {
        let types = these.keys().filter(|name| !name.contains('.'));
        types
            .filter(|name| !those.contains_key(*name))
            .cloned()
            .collect()
    };
    let (mut moves, arrivals) = (exceptions.renamed.clone(), only_in(present, released));
    for old in only_in(released, present) {
        let ending = &old[old.rfind("::").unwrap()..];
        let namesakes = arrivals.iter().filter(|new| new.ends_with(ending));
        if let [new] = Vec::from_iter(namesakes)[..] {
            moves.entry(old).or_insert(new.clone());
        }
    }
    let is_separator = |letter: char| !letter.is_alphanumeric() && !"_:".contains(letter);
    let translate = |text: &str| -> String {
        let words = text.split_inclusive(is_separator).map(|word| {
            let path = word.trim_end_matches(is_separator).trim_end_matches(':');
            (moves.get(path)).map_or(word.into(), |new| word.replacen(path, new, 1))
        });
        words.collect()
    };
    let pairs = released.iter();
    pairs
        .map(|(name, shape)| (translate(name), translate(shape)))
        .collect()
}
