//! Every name that is stored or sent, against the lists in `fixtures/names`.
//!
//! The types are read from the sources. Tracing them through serde would generate all of their code
//! once more, and would miss a type that nobody had thought to name.

mod comparison;
mod shapes;
mod source;
mod tests;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use comparison::{Exceptions, compare, entries};
use shapes::Names;
use source::Source;

/// The last version that has been released. Its list, and those before it, never change.
const RELEASED: u32 = 1;

fn fixture(name: impl ToString) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/names");
    folder.join(name.to_string() + ".txt")
}

fn released() -> Names {
    let mut names = Names::new();
    for version in 1..=RELEASED {
        for line in entries(&fs::read_to_string(fixture(version)).unwrap()) {
            let (name, shape) = line.split_once(" = ").expect("a line is `NAME = SHAPE`");
            names.insert(name.into(), shape.into());
        }
    }
    names
}

#[test]
fn released_names_keep_their_shapes_and_new_ones_are_listed() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let present = shapes::list(&Source::of_workspace(&workspace));
    let exceptions = Exceptions::parse(&fs::read_to_string(fixture("exceptions")).unwrap());
    let comparison = compare(&released(), &present, &exceptions);
    assert!(
        comparison.faults.is_empty(),
        "this breaks a released format; see docs/formats.md:\n{}",
        comparison.faults.join("\n")
    );

    let next = fixture(RELEASED + 1);
    let lines = comparison.new.iter();
    let lines = Vec::from_iter(lines.map(|(name, shape)| format!("{name} = {shape}")));
    if env::var_os("BANYAN_RECORD_NAMES").is_some() {
        let text = String::from_iter(lines.iter().flat_map(|line| [line, "\n"]));
        fs::write(&next, text).unwrap();
    }
    let text = fs::read_to_string(&next).unwrap_or_default();
    let listed = BTreeSet::from_iter(entries(&text));
    let found = BTreeSet::from_iter(lines.iter().map(String::as_str));
    let differences = (found.difference(&listed).map(|line| format!("+ {line}\n")))
        .chain(listed.difference(&found).map(|line| format!("- {line}\n")));
    assert!(
        listed == found,
        "the list of version {} is out of date; scripts/record-names would change it so:\n{}",
        RELEASED + 1,
        String::from_iter(differences)
    );
}
