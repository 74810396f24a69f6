//! What the store promises of its values, pins, watches and disks.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::message::{
    Await, Change, ErrorKind, Freshness, MaintenanceKind, PIN_LIFETIME, Read, Request, Response,
};
use banyan_api::view::Traffic;
use banyan_sched::{JobState, hostlist};
use banyan_simnet::{
    CommandId, Config, DiskMode, Job, KvsOp, Node, Program, Sim, SimResult, millis, node_name,
    random_bytes, secs,
};
use banyan_store::{CHUNK_BYTES, Hash, MAX_KEY_BYTES, Op, Scope, Txn, Value};
use bstr::ByteSlice;
use bytes::Bytes;

use crate::council::move_service;
use crate::{error_of, follower, followers, lose_power, workers};

const LARGE: usize = 3 * CHUNK_BYTES + 1;

/// Stores a value of each form, and enough keys for an index of several nodes.
fn fill(sim: &mut Sim, seed: u64) -> SimResult<BTreeMap<String, Bytes>> {
    let sizes = [0, 1000, LARGE].into_iter().chain([8; 200]);
    let entry = |(n, size)| (format!("k{n}"), random_bytes(seed * 1000 + n, size));
    let values: BTreeMap<_, _> = (0..).zip(sizes).map(entry).collect();
    sim.run_kvs_op(KvsOp::put_all(values.clone()))?;
    Ok(values)
}

/// Runs a collection. Its checkpoint replaces the log's entries, so every write is then only in the blobs.
fn collect(sim: &mut Sim) -> SimResult {
    sim.run_maintenance(MaintenanceKind::Collect).map(drop)
}

/// An instance whose key "k" has its value in one blob, which is on the voters' disks and in no cache.
fn with_a_value_on_disk(nodes: usize) -> SimResult<(Sim, Hash)> {
    let (mut sim, value) = (Sim::booted(nodes, 2)?, random_bytes(0, 1000));
    sim.put("k", value.clone())?;
    collect(&mut sim)?;
    lose_power(&mut sim);
    sim.await_convergence()?;
    Ok((sim, Hash::of(&value)))
}

fn begin_get(sim: &mut Sim, node: Node, key: &str) -> CommandId {
    sim.begin_kvs_op(&[node], KvsOp::Get(key.into(), Freshness::Latest))
}

fn first_chunk(value: &Bytes) -> Hash {
    Hash::of(&value[..CHUNK_BYTES])
}

fn replica_count(sim: &Sim, hash: Hash) -> usize {
    let voters = sim.voters().into_iter();
    voters
        .filter(|&voter| sim.blobs(voter).contains_key(&hash))
        .count()
}

fn open_pins(sim: &Sim) -> usize {
    let state = sim.leader().and_then(|leader| sim.inspect(leader)?.state);
    state.map_or(0, |state| state.store().pins().count())
}

fn index_root(sim: &Sim) -> Hash {
    let state = sim.inspect(sim.expect_leader()).unwrap().state.unwrap();
    state.store().version().get().unwrap().root.unwrap()
}

fn traffic(sim: &mut Sim, node: Node) -> SimResult<Traffic> {
    let call = sim.begin(&[node], Request::Read(Read::Traffic));
    match sim.finish(call)? {
        Response::Traffic(traffic) => Ok(traffic),
        other => panic!("{other:?}"),
    }
}

/// Begins a dump that idles with its pin open.
fn begin_slow_dump(sim: &mut Sim, pause: Duration) -> SimResult<CommandId> {
    let dump = sim.begin_kvs_op(&[workers(sim)[0]], KvsOp::Dump { pause });
    sim.run_until(secs(1), "the pin opens", |sim| open_pins(sim) == 1)?;
    Ok(dump)
}

fn begin_watch(sim: &mut Sim, count: u64, pause: Duration) -> CommandId {
    let watch = KvsOp::Watch {
        scope: Scope::Key("k".into()),
        after: sim.revision(),
        until: sim.revision() + count,
        pause,
    };
    sim.begin_kvs_op(&[sim.expect_leader(), workers(sim)[0]], watch)
}

#[test]
fn values_outlast_a_power_cut_before_and_after_a_checkpoint() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    fill(&mut sim, 0)?;
    collect(&mut sim)?;
    let mut values = fill(&mut sim, 1)?;
    collect(&mut sim)?;
    values.insert("logged".into(), random_bytes(7, LARGE));
    sim.put("logged", values["logged"].clone())?;
    lose_power(&mut sim);
    assert!(sim.dump()? == values);
    sim.audit()
}

#[test]
fn a_new_voter_pulls_the_blobs_while_writes_and_collections_go_on() -> SimResult {
    let mut sim = Sim::booted(4, 2)?;
    let (lost, new_voter) = (follower(&sim), workers(&sim)[0]);
    sim.put("old", random_bytes(7, 8 * LARGE))?;
    collect(&mut sim)?;
    sim.set_disk_mode(new_voter, DiskMode::Slow(millis(200)));
    sim.crash(lost);
    let (deadline, mut seed) = (sim.now() + secs(30), 0);
    while !sim.voters().contains(&new_voter) {
        assert!(sim.now() < deadline, "n{new_voter} never catches up");
        seed += 1;
        sim.put("busy", random_bytes(seed, CHUNK_BYTES + 1))?;
        sim.begin(
            &[sim.expect_leader()],
            Request::Await(Await::Maintenance(MaintenanceKind::Collect)),
        );
        sim.run_for(millis(100))?;
    }
    assert!(traffic(&mut sim, new_voter)?.received.bytes >= 8 * LARGE as u64);
    sim.set_disk_mode(new_voter, DiskMode::Healthy);
    sim.audit()
}

#[test]
fn endless_overwrites_take_bounded_room_with_no_operator() -> SimResult {
    let mut sim = Sim::booted(1, 2)?;
    for seed in 0..80 {
        sim.put("k", random_bytes(seed, 2 << 20))?;
        let bytes: usize = sim.blobs(0).values().map(Bytes::len).sum();
        assert!(bytes < 80 << 20, "{bytes} bytes after {seed} writes");
    }
    sim.audit()
}

#[test]
fn a_pin_keeps_its_version_across_overwrites_collections_and_a_failover() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let values = fill(&mut sim, 0)?;
    let dump = begin_slow_dump(&mut sim, PIN_LIFETIME + secs(30))?;
    fill(&mut sim, 1)?;
    collect(&mut sim)?;
    sim.crash(sim.expect_leader());
    sim.await_convergence()?;
    sim.run_for(PIN_LIFETIME + secs(5))?;
    collect(&mut sim)?;
    assert_eq!(replica_count(&sim, first_chunk(&values["k2"])), 3);
    sim.finish(dump)?;
    assert!(sim.command(dump).kvs_results.values == values);
    collect(&mut sim)?;
    assert_eq!(replica_count(&sim, first_chunk(&values["k2"])), 0);
    sim.audit()
}

#[test]
fn an_abandoned_pin_expires() -> SimResult {
    let mut sim = Sim::booted(4, 2)?;
    let chunk = first_chunk(&fill(&mut sim, 0)?["k2"]);
    let dump = begin_slow_dump(&mut sim, secs(600))?;
    sim.kill_command(dump);
    fill(&mut sim, 1)?;
    sim.run_for(PIN_LIFETIME - secs(5))?;
    collect(&mut sim)?;
    assert_eq!(replica_count(&sim, chunk), 3);
    sim.run_until(secs(10), "the pin closes", |sim| open_pins(sim) == 0)?;
    collect(&mut sim)?;
    assert_eq!(replica_count(&sim, chunk), 0);
    sim.audit()
}

#[test]
fn a_watch_sees_every_change_once_across_failovers() -> SimResult {
    let mut sim = Sim::booted(7, 2)?;
    let watch = begin_watch(&mut sim, 12, Duration::ZERO);
    for seed in 0..12 {
        let write = sim.begin_kvs_op(&workers(&sim), KvsOp::put("k", random_bytes(seed, 1000)));
        if seed % 4 == 1 {
            sim.run_for(millis(1 + seed / 2))?;
            sim.crash(sim.expect_leader());
            sim.await_convergence()?;
        }
        sim.finish(write)?;
    }
    sim.finish(watch)?;
    let events = sim.command(watch).kvs_results.events.iter();
    let written = (0..12).map(|seed| Some(Value::of(random_bytes(seed, 1000))));
    assert!(events.map(|event| event.value.clone()).eq(written));
    sim.audit()
}

#[test]
fn a_watch_that_falls_behind_is_told_so() -> SimResult {
    let mut sim = Sim::booted(4, 2)?;
    let (rounds, keys) = (22, 100);
    let prompt = begin_watch(&mut sim, rounds * keys, Duration::ZERO);
    let slow = begin_watch(&mut sim, rounds * keys, secs(20));
    for _ in 0..rounds {
        let key = "x".repeat(MAX_KEY_BYTES);
        sim.run_kvs_op(KvsOp::put_all(vec![(key, Bytes::new()); keys as usize]))?;
    }
    sim.finish(prompt)?;
    assert_eq!(error_of(&mut sim, slow)?.kind, ErrorKind::Behind);
    sim.audit()
}

#[test]
fn a_check_names_a_damaged_blob_and_fetches_it_again() -> SimResult {
    let (mut sim, blob) = with_a_value_on_disk(5)?;
    let damaged = follower(&sim);
    sim.damage_blob(damaged, blob);
    for report in sim.run_maintenance(MaintenanceKind::Check)? {
        let is_damaged = report.node == node_name(damaged);
        assert_eq!(report.damaged.hashes.contains(&blob), is_damaged);
        assert_eq!(report.fetched, u64::from(is_damaged));
    }
    assert_eq!(Hash::of(&sim.blobs(damaged)[&blob]), blob);
    sim.audit()
}

#[test]
fn a_read_gets_a_damaged_blob_from_another_voter_and_repairs_it() -> SimResult {
    let (mut sim, blob) = with_a_value_on_disk(5)?;
    let leader = sim.expect_leader();
    sim.damage_blob(leader, blob);
    let read = begin_get(&mut sim, leader, "k");
    sim.finish(read)?;
    collect(&mut sim)?;
    assert_eq!(Hash::of(&sim.blobs(leader)[&blob]), blob);
    sim.audit()
}

#[test]
fn a_blob_is_not_gone_while_the_voter_that_has_it_is_only_slow() -> SimResult {
    let (mut sim, blob) = with_a_value_on_disk(3)?;
    let (leader, slow) = (sim.expect_leader(), follower(&sim));
    (sim.all_nodes().filter(|&other| other != slow)).for_each(|node| sim.delete_blob(node, blob));
    sim.set_frozen(slow, true);
    let read = sim.begin(&[leader], Request::Read(Read::Blob(blob)));
    sim.run_for(millis(2600))?;
    sim.set_frozen(slow, false);
    sim.finish(read)?;
    sim.audit()
}

#[test]
fn a_blob_is_found_while_the_council_replaces_a_voter() -> SimResult {
    for (dead, delay) in [(0, 1500), (0, 2500), (1, 1500), (1, 2500)] {
        let (mut sim, blob) = with_a_value_on_disk(4)?;
        let leader = sim.expect_leader();
        sim.delete_blob(leader, blob);
        sim.crash(followers(&sim)[dead]);
        sim.run_for(millis(delay))?;
        let read = sim.begin(&[leader], Request::Read(Read::Blob(blob)));
        sim.finish(read)?;
    }
    Ok(())
}

#[test]
fn a_voter_that_returns_does_not_trust_the_blobs_that_it_has_kept() -> SimResult {
    let mut config = Config::new(2, 2);
    config.settings.council = 1;
    let (mut sim, value) = (Sim::booted_with(config)?, random_bytes(0, 1000));
    let (first, blob) = (sim.expect_leader(), Hash::of(&value));
    sim.put("k", value)?;
    collect(&mut sim)?;
    move_service(&mut sim, "kvs", 1 - first)?;
    sim.await_convergence()?;
    collect(&mut sim)?;
    sim.damage_blob(first, blob);
    move_service(&mut sim, "kvs", first)?;
    sim.await_convergence()?;
    assert_eq!(Hash::of(&sim.blobs(first)[&blob]), blob);
    sim.audit()
}

#[test]
fn a_new_voter_gets_a_blob_that_the_leader_lacks_before_it_votes() -> SimResult {
    for dead in 0..2 {
        let (mut sim, blob) = with_a_value_on_disk(4)?;
        let new_voter = workers(&sim)[0];
        // The first checkpoint after a start triggers a collection, which would repair the leader's blob.
        collect(&mut sim)?;
        sim.delete_blob(sim.expect_leader(), blob);
        sim.crash(followers(&sim)[dead]);
        sim.run_until(secs(10), "it votes", |sim| {
            sim.voters().contains(&new_voter)
        })?;
        assert!(sim.blobs(new_voter).contains_key(&blob));
        sim.audit()?;
    }
    Ok(())
}

#[test]
fn a_blob_that_no_voter_has_is_reported_gone_though_one_voter_is_down() -> SimResult {
    let (mut sim, blob) = with_a_value_on_disk(3)?;
    sim.all_nodes().for_each(|node| sim.delete_blob(node, blob));
    sim.crash(follower(&sim));
    let leader = sim.expect_leader();
    let read = begin_get(&mut sim, leader, "k");
    assert_eq!(error_of(&mut sim, read)?.kind, ErrorKind::Gone);
    Ok(())
}

#[test]
fn voters_that_restart_with_a_damaged_index_get_it_from_one_that_has_it() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    let values = fill(&mut sim, 0)?;
    collect(&mut sim)?;
    let node = index_root(&sim);
    sim.damage_blob(0, node);
    sim.delete_blob(1, node);
    lose_power(&mut sim);
    assert!(sim.dump()? == values);
    sim.audit()
}

#[test]
fn a_sole_voter_with_a_damaged_index_serves_the_other_keys_only_after_a_recovery() -> SimResult {
    let mut sim = Sim::booted(1, 2)?;
    let values = fill(&mut sim, 0)?;
    collect(&mut sim)?;
    let mut blobs = sim.blobs(0).iter();
    let (&leaf, _) = blobs
        .find(|(_, bytes)| bytes[0] == 0 && bytes.contains_str("k100"))
        .unwrap();
    sim.damage_blob(0, leaf);
    lose_power(&mut sim);
    let read = begin_get(&mut sim, 0, "k100");
    assert_eq!(error_of(&mut sim, read)?.kind, ErrorKind::Unavailable);
    let recover = sim.begin(&[0], Request::Recover { force: true });
    assert!(
        matches!(sim.finish(recover)?, Response::Recovery(recovery) if recovery.lost_index_nodes == 1)
    );
    let left = sim.dump()?;
    assert!(!left.is_empty() && !left.contains_key("k100"));
    assert!(left.iter().all(|(key, value)| values[key] == value));
    sim.put("k100", "again")?;
    lose_power(&mut sim);
    assert_eq!(sim.dump()?.len(), left.len() + 1);
    Ok(())
}

#[test]
fn full_disks_of_a_majority_are_named_and_reads_go_on_until_writes_resume() -> SimResult {
    for spared in [|sim: &Sim| sim.expect_leader(), follower] {
        let mut sim = Sim::booted(3, 2)?;
        let values = fill(&mut sim, 0)?;
        let spared = spared(&sim);
        let full = Vec::from_iter(sim.all_nodes().filter(|&node| node != spared));
        (full.iter()).for_each(|&node| sim.set_disk_mode(node, DiskMode::Full));
        let (write, began) = (sim.begin_kvs_op(&[0], KvsOp::put("k", "v")), sim.now());
        let error = error_of(&mut sim, write)?;
        let names = hostlist::fold(
            Vec::from_iter(full.iter().map(|&node| node_name(node)))
                .iter()
                .map(String::as_str),
        );
        assert_eq!(error.kind, ErrorKind::Disk, "{error}");
        assert!(error.message.contains(&names), "{error}");
        assert!(sim.now() - began < secs(5));
        sim.run_for(secs(20))?;
        assert_eq!(sim.get("k2")?.as_ref(), Some(&values["k2"]));
        assert!(sim.dump()? == values);
        (full.iter()).for_each(|&node| sim.set_disk_mode(node, DiskMode::Healthy));
        sim.await_disk_space()?;
        sim.put("k", "w")?;
        sim.audit()?;
    }
    Ok(())
}

#[test]
fn nearly_full_disks_take_removals_and_collect_by_themselves() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    let chunk = first_chunk(&fill(&mut sim, 0)?["k2"]);
    (sim.all_nodes()).for_each(|node| sim.set_disk_mode(node, DiskMode::NearlyFull));
    collect(&mut sim)?;
    let write = sim.begin_kvs_op(&[0], KvsOp::put("k", "v"));
    assert_eq!(error_of(&mut sim, write)?.kind, ErrorKind::Disk);
    assert_eq!(replica_count(&sim, chunk), 3);
    sim.run_kvs_op(KvsOp::Commit(Txn {
        conditions: Vec::new(),
        ops: vec![Op::Remove("k2".into())],
    }))?;
    sim.run_until(secs(10), "room is freed", |sim| {
        replica_count(sim, chunk) == 0
    })?;
    (sim.all_nodes()).for_each(|node| sim.set_disk_mode(node, DiskMode::Healthy));
    sim.await_disk_space()?;
    sim.put("k", "w")?;
    sim.audit()
}

#[test]
fn environments_and_output_outlast_a_power_cut_and_every_first_voter() -> SimResult {
    let mut sim = Sim::booted(7, 2)?;
    let chatty = sim.submit(Job::of(Program::lasting(secs(1), 3000)))?;
    sim.wait(chatty)?;
    let hosts = node_name(6);
    sim.change(Change::Drain {
        hosts: hosts.clone(),
        reason: None,
    })?;
    // A task finds its program in its environment.
    let waiting = sim.submit(Job::of(Program::lasting(secs(1), 10)).on(&[6]))?;
    collect(&mut sim)?;
    collect(&mut sim)?;
    lose_power(&mut sim);
    sim.await_convergence()?;
    for voter in sim.voters() {
        sim.crash(voter);
        sim.await_convergence()?;
    }
    sim.change(Change::Undrain { hosts })?;
    assert_eq!(sim.wait(waiting)?.state, JobState::Completed);
    sim.audit()
}

#[test]
fn a_value_that_all_nodes_read_leaves_the_root_once_for_each_child() -> SimResult {
    let mut sim = Sim::booted(40, 3)?;
    let (leader, value) = (sim.expect_leader(), random_bytes(0, LARGE));
    sim.put("k", value.clone())?;
    let reads = Vec::from_iter(sim.all_nodes().map(|node| begin_get(&mut sim, node, "k")));
    for read in reads {
        sim.finish(read)?;
        assert!(sim.command(read).kvs_results.values["k"] == value);
    }
    let children = sim
        .all_nodes()
        .filter(|&node| sim.parent(node) == Some(leader))
        .count();
    let blobs = 1 + LARGE.div_ceil(CHUNK_BYTES);
    let sent = traffic(&mut sim, leader)?.sent;
    assert!(sent.blobs <= (children * blobs) as u64, "{sent:?}");
    for worker in workers(&sim) {
        assert_eq!(traffic(&mut sim, worker)?.received.blobs, blobs as u64);
    }
    Ok(())
}
