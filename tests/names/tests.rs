//! The comparison itself, on edits of a small crate.

use crate::comparison::{Comparison, Exceptions, compare};
use crate::shapes::{self, Names};
use crate::source::Source;

const RELEASE: &str = r#"
    mod ids {
        #[derive(Serialize)]
        pub struct Id(u64);
        pub type Ids = Vec<Id>;
    }
    use ids::{Id, Ids};

    #[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
    #[derive(Serialize)]
    struct Shape { cpus: u32 }

    impl Default for Shape {
        fn default() -> Self { Self { cpus: 1 } }
    }

    #[derive(Serialize)]
    struct Job { name: String, after: Ids, shape: Box<Shape>, #[serde(skip)] cache: u8 }

    #[derive(Serialize)]
    #[serde(rename_all = "snake_case")]
    enum Command { #[default] Tidy, StartJob { id: Id }, Ended(Id, i32), }
"#;

fn names(text: &str) -> Names {
    let mut source = Source::default();
    source.add_module(vec!["demo".into()], Default::default(), text);
    shapes::list(&source)
}

#[track_caller]
fn edit(old: &str, new: &str, exceptions: &str) -> Comparison {
    assert!(RELEASE.contains(old), "{old}");
    let present = names(&RELEASE.replace(old, new));
    compare(&names(RELEASE), &present, &Exceptions::parse(exceptions))
}

#[test]
fn an_edit_that_breaks_old_data_is_a_fault_of_that_name() {
    for (old, new, name) in [
        ("name: String", "title: String", "demo::Job.name is gone"),
        ("name: String", "name: Bytes", "demo::Job.name was `text`"),
        (
            "name: String",
            "#[serde(skip)] name: String",
            "demo::Job.name",
        ),
        (
            "name: String",
            "name: String, nice: i32",
            "demo::Job.nice is new",
        ),
        (
            "id: Id }",
            "id: Id, epoch: u64 }",
            "demo::Command.start_job.epoch",
        ),
        ("Vec<Id>", "Option<Id>", "demo::Job.after"),
        ("Id(u64)", "Id(u32)", "demo::ids::Id was"),
        ("Ended(Id, i32)", "Ended(i32, Id)", "demo::Command.ended"),
        ("snake_case", "lowercase", "demo::Command.start_job is gone"),
        ("cpus: 1", "cpus: 2", "demo::Shape.cpus"),
        ("#[default] Tidy", "Tidy", "demo::Command.tidy"),
    ] {
        let faults = edit(old, new, "").faults;
        let is_named = faults.iter().any(|fault| fault.starts_with(name));
        assert!(is_named, "{new}: {faults:?}");
    }
}

#[test]
fn an_edit_that_changes_no_byte_changes_no_name() {
    for (old, new, exceptions) in [
        ("Box<Shape>", "Arc<Shape>", ""),
        ("Vec<Id>", "BTreeSet<Id>", ""),
        ("cache: u8", "index: Vec<u8>", ""),
        (
            "name: String",
            "#[serde(rename = \"name\")] title: Arc<str>",
            "",
        ),
        ("ids", "numbers", ""),
        ("Shape", "Size", "demo::Shape -> demo::Size"),
    ] {
        let Comparison { faults, new: added } = edit(old, new, exceptions);
        assert!(
            faults.is_empty() && added.is_empty(),
            "{new}: {faults:?} {added:?}"
        );
    }
}

#[test]
fn a_safe_addition_is_new() {
    for (old, new, name) in [
        ("cpus: u32", "cpus: u32, gpus: u32", "demo::Shape.gpus"),
        (
            "name: String",
            "name: String, key: Option<String>",
            "demo::Job.key",
        ),
        ("Tidy,", "Tidy, Raise(u32),", "demo::Command.raise"),
        (
            "use ids",
            "fn send() { #[derive(Serialize)] struct Ping; } use ids",
            "demo::Ping",
        ),
    ] {
        let Comparison { faults, new: added } = edit(old, new, "");
        assert!(faults.is_empty(), "{faults:?}");
        assert_eq!(Vec::from_iter(added.keys()), [name]);
    }
}

#[test]
fn an_exception_excuses_one_name_for_as_long_as_it_differs() {
    let exception = "demo::Job.name: a test opens the old form";
    let migrated = edit("name: String", "name: Bytes", exception);
    assert!(migrated.faults.is_empty() && migrated.new["demo::Job.name"] == "bytes");
    assert_eq!(edit("Id(u64)", "Id(u32)", exception).faults.len(), 2);
}
