//! A fixed sample of the scenarios, and the command that runs them.

use std::num::NonZero;
use std::process::Command;

use banyan_simnet::scenario::{ScenarioReport, boot, chaos};
use banyan_simnet::{Invariant, Violation, run_seeds};

fn run_sim_binary(arguments: &str) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_banyan-sim"))
        .args(arguments.split(' '))
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stdout).unwrap(),
    )
}

#[test]
fn instances_of_many_sizes_boot() {
    for nodes in [1, 2, 3, 4, 17, 300] {
        assert_eq!(boot(nodes, 1).result, Ok(()), "{nodes} nodes");
    }
}

/// Some encodings change their form beyond 2,048 nodes.
#[test]
fn an_instance_of_2304_nodes_boots() {
    assert_eq!(boot(2304, 0).result, Ok(()));
}

#[test]
fn a_sample_of_chaos_passes() {
    let check = |seed| assert_eq!(chaos(None, seed).result, Ok(()), "seed {seed}");
    std::thread::scope(|scope| {
        scope.spawn(|| (0..30).for_each(check));
        (30..60).for_each(check);
    });
}

#[test]
fn the_same_arguments_give_the_same_output() {
    for scenario in ["boot", "chaos", "fence", "launch", "streams"] {
        let run = |seed| run_sim_binary(&format!("{scenario} --nodes 12 --seed {seed}"));
        let (first, other) = (run(1), run(2));
        assert_eq!(first.0, Some(0), "{}", first.1);
        assert_eq!(first, run(1));
        assert!(first.1.lines().last().unwrap().starts_with("digest "));
        assert_ne!(first.1.lines().last(), other.1.lines().last());
    }
}

#[test]
fn a_run_of_many_seeds_goes_on_past_failures_and_panics_and_lists_their_seeds() {
    let run = |seed| ScenarioReport {
        lines: Vec::new(),
        result: match seed {
            3 => Err(Violation {
                invariant: Invariant::Recovery,
                detail: "it hangs".into(),
            }),
            5 => panic!("seed {seed} is out of bounds"),
            _ => Ok(()),
        },
        digest: seed.to_string(),
    };
    let [alone, together] = [1, 3].map(|threads| {
        let mut out = Vec::new();
        let failed = run_seeds(2..9, NonZero::new(threads).unwrap(), run, &mut out);
        assert_eq!(failed.unwrap(), [3, 5]);
        String::from_utf8(out).unwrap()
    });
    assert_eq!(alone, together);
    let expected = "seed 3 FAILED: Recovery: it hangs\nseed 5 FAILED: panic: seed 5 is out of bounds\n\
                    5 of 7 seeds passed\nfailed seeds: 3 5\ndigest ";
    assert!(alone.starts_with(expected), "{alone}");
}

#[test]
fn bad_arguments_are_a_usage_error() {
    for arguments in [
        "calm",
        "boot --nodes 0",
        "boot --nodes 99999",
        "chaos --seeds 5..5",
        "chaos --seed x",
        "chaos --seeds 0..2 --threads 0",
    ] {
        assert_eq!(
            run_sim_binary(arguments),
            (Some(2), String::new()),
            "{arguments}"
        );
    }
}
