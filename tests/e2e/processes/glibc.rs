//! Starting tasks under a C library that is newer than the system's.

use std::path::PathBuf;

use banyan_tests::{RunCaptured, Sandbox, binary};

/// The path of a loader of glibc 2.41 or later, as `scripts/fetch-glibc` prints it.
const LOADER_VARIABLE: &str = "BANYAN_TEST_LOADER";
/// Of 200 tasks each. A corrupt lock shows within a few thousand tasks.
const ROUNDS: usize = 100;

/// There `sigaction` takes a lock, which children in the keeper's memory would corrupt.
#[test]
#[ignore = "long"]
fn a_keeper_goes_on_starting_tasks_under_a_new_glibc() {
    let loader = std::env::var_os(LOADER_VARIABLE).map(PathBuf::from);
    let loader = loader.unwrap_or_else(|| panic!("scripts/test-long sets {LOADER_VARIABLE}"));
    let sandbox = Sandbox::default();
    let mut patch = sandbox.command("patchelf");
    patch.arg("--set-interpreter").arg(&loader);
    patch.arg("--force-rpath").arg("--set-rpath");
    patch.arg(loader.parent().unwrap());
    patch.args(["--output", "patched"]).arg(binary()).run().ok();
    sandbox.script(
        "rounds",
        r#"banyan run sh -c 'grep -m 1 -o "/.*/libc\.so.*" /proc/$PPID/maps'
        for round in $(seq $1); do banyan run -n 200 --mpi none true && echo round || exit; done"#,
    );
    let script = format!("chmod +x patched && exec ./patched start --cores 200 ./rounds {ROUNDS}");
    let rounds = sandbox.command("sh").args(["-c", &script]).start();
    (1..=ROUNDS).for_each(|round| _ = rounds.await_stdout("round\n", round));
    let library = loader.with_file_name("libc.so.6").canonicalize().unwrap();
    assert_eq!(rounds.finish().ok().lines().next(), library.to_str());
}
