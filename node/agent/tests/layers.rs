//! Checks that sibling modules do not import each other in a circle, directly or through their children.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The crates to check, relative to this one.
const CRATES: &[&str] = &[".", "../state", "../../sched"];

/// A path from the crate's root, such as `["leader", "context", "InFlight"]`.
type ItemPath = Vec<String>;
/// For each module, the items of the same crate that its top-level `use` lines name.
type Imports = BTreeMap<ItemPath, Vec<ItemPath>>;

fn read_imports(file: &Path, mut module: ItemPath, imports: &mut Imports) {
    if file.is_dir() {
        for entry in fs::read_dir(file).unwrap() {
            let child = entry.unwrap().path();
            let name = child.file_stem().unwrap().to_str().unwrap().to_owned();
            read_imports(&child, [&module[..], &[name]].concat(), imports);
        }
        return;
    }
    module.pop_if(|name| name == "mod" || name == "lib");
    let (source, mut items) = (fs::read_to_string(file).unwrap(), Vec::new());
    let source = source
        .replace("\npub use ", "\nuse ")
        .replace("\npub(crate) use ", "\nuse ");
    for statement in source.split("\nuse ").skip(1) {
        let statement = statement.split(';').next().unwrap();
        let (prefix, names) = statement.split_once('{').unwrap_or(("", statement));
        for name in names.trim_end_matches('}').split(',') {
            let mut item = module.clone();
            for segment in format!("{prefix}{}", name.trim()).split("::") {
                match segment {
                    "crate" => item.clear(),
                    "super" => _ = item.pop(),
                    "self" | "" => {}
                    _ => item.push(segment.into()),
                }
            }
            items.push(item);
        }
    }
    imports.entry(module).or_default().extend(items);
}

/// Follows re-exports to where the item is defined, so that they cannot hide a circle.
fn definition<'a>(imports: &'a Imports, item: &'a ItemPath) -> &'a ItemPath {
    let exported = item.split_last().and_then(|(name, module)| {
        let mut candidates = imports.get(module)?.iter();
        candidates.find(|other| *other != item && other.last() == Some(name))
    });
    exported.map_or(item, |other| definition(imports, other))
}

#[test]
fn no_sibling_modules_import_each_other_in_a_circle() {
    for directory in CRATES {
        let mut imports = Imports::new();
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(directory);
        read_imports(&root.join("src"), Vec::new(), &mut imports);
        // Each import is an edge between the two siblings at which the paths part.
        let mut edges = BTreeSet::new();
        for (module, items) in &imports {
            for item in items.iter().map(|item| definition(&imports, item)) {
                if let Some(depth) = module.iter().zip(item).position(|(a, b)| a != b)
                    && imports.contains_key(&item[..=depth])
                {
                    edges.insert((module[..=depth].join("::"), item[..=depth].join("::")));
                }
            }
        }
        assert!(!edges.is_empty(), "no imports were found in {directory}");
        // An edge is on a circle only if one edge leads to it and another away from it.
        let mut before = BTreeSet::new();
        while edges != before {
            before = edges.clone();
            edges.retain(|(from, to)| {
                before.iter().any(|edge| edge.1 == *from) && before.iter().any(|edge| edge.0 == *to)
            });
        }
        assert!(edges.is_empty(), "circles in {directory}: {edges:?}");
    }
}
