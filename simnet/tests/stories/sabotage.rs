//! The checks can fail. Each story passes as it is, and is caught once a mechanism is broken.

use banyan_api::kvs::Freshness;
use banyan_simnet::{Errand, Invariant, Job, Net, Program, Verdict, millis};
use bstr::ByteSlice;

use crate::{deepest_branch, lose_power, workers};

#[track_caller]
pub fn assert_caught(invariant: Invariant, sabotage: fn(&mut Net), story: fn(Net) -> Verdict) {
    story(Net::booted(15, 2).unwrap()).unwrap();
    let mut net = Net::booted(15, 2).unwrap();
    sabotage(&mut net);
    let violation = story(net).unwrap_err();
    assert_eq!(violation.invariant, invariant, "{violation}");
}

#[test]
fn broken_reparenting_is_caught() {
    // The name of the tree's message, as a key in CBOR.
    let drop_asks = |net: &mut Net| {
        net.sabotage_network(|frame| {
            frame.contains_str("\x64Tree") && frame.contains_str("\x63Ask")
        })
    };
    assert_caught(Invariant::Recovery, drop_asks, |mut net| {
        net.crash(deepest_branch(&net)[1]);
        net.audit()
    });
}

#[test]
fn a_disk_that_does_not_sync_is_caught() {
    assert_caught(Invariant::NothingLost, Net::sabotage_syncs, |mut net| {
        net.put("k", "v")?;
        lose_power(&mut net);
        net.audit()
    });
}

#[test]
fn a_shelf_that_does_not_sync_is_caught() {
    assert_caught(
        Invariant::WholeBlobs,
        Net::sabotage_blob_syncs,
        |mut net| {
            // Without keys there is no index, whose loss would stop the council at once.
            net.submit(Job::of(Program::lasting(millis(100), 10)))?;
            net.audit()?;
            lose_power(&mut net);
            net.audit()
        },
    );
}

#[test]
fn a_stale_read_is_caught() {
    assert_caught(Invariant::NothingLost, Net::sabotage_reads, |mut net| {
        let [reader, writer, ..] = workers(&net)[..] else {
            panic!("too few workers")
        };
        let get = Errand::Get("k".into(), Freshness::Latest);
        for (node, errand) in [
            (reader, get.clone()),
            (writer, Errand::put("k", "v")),
            (reader, get),
        ] {
            let command = net.begin_errand(&[node], errand);
            net.finish(command)?;
        }
        net.audit()
    });
}

#[test]
fn a_broken_check_for_duplicates_is_caught() {
    assert_caught(Invariant::OnlyOnce, Net::sabotage_call_ids, |mut net| {
        // One of these agents dies after passing the submission on, and before its answer.
        let workers = workers(&net);
        for (delay, &first) in (1..).zip(&workers[1..6]) {
            let submit = net.begin_job(&[first, workers[0]], Job::default());
            net.run_for(millis(delay))?;
            net.kill_agent(first);
            net.finish(submit)?;
            net.start(first);
            net.settle()?;
        }
        net.audit()
    });
}
