//! Large values, through the `banyan` command.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use banyan_store::Op;
use banyan_tests::{Cluster, peak_bytes, wait_until};
use nix::sys::resource::{UsageWho, getrusage};

use crate::load::{Load, beside_small_writes, commit};
use crate::{Report, instance};

const MIB: u64 = 1 << 20;

/// Writes a file that neither repeats nor compresses, and gives its hash.
fn write_value(cluster: &Cluster, bytes: u64) -> blake3::Hash {
    let noise = || blake3::Hasher::new().finalize_xof().take(bytes);
    let mut file = File::create(cluster.path("value")).unwrap();
    io::copy(&mut noise(), &mut file).unwrap();
    file.sync_all().unwrap();
    hash_of(noise())
}

fn hash_of(reader: impl Read) -> blake3::Hash {
    blake3::Hasher::new()
        .update_reader(reader)
        .unwrap()
        .finalize()
}

fn put(cluster: &Cluster, node: usize, key: &str) {
    let mut put = cluster.banyan_at(node, &format!("kvs put {key} --file value"));
    assert!(put.status().unwrap().success());
}

fn begin_get(cluster: &Cluster, node: usize) -> Child {
    let mut get = cluster.banyan_at(node, "kvs get large");
    get.stdout(Stdio::piped()).spawn().unwrap()
}

fn finish_get(mut get: Child, expected: blake3::Hash) {
    assert_eq!(hash_of(get.stdout.take().unwrap()), expected);
    assert!(get.wait().unwrap().success());
}

fn timed(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

/// The most memory that any agent, or any command that has ended, has had.
fn peak_mib(cluster: &Cluster, agents: &[usize]) -> f64 {
    let agent_peak_kib = |&node: &usize| peak_bytes(cluster.pid(node)) as i64 >> 10;
    let commands = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss();
    agents.iter().map(agent_peak_kib).fold(commands, i64::max) as f64 / 1024.0
}

/// The bytes of the files below `path`. Files come and go meanwhile.
fn disk_use(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| disk_use(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |metadata| metadata.len()),
    }
}

fn blob_count(cluster: &Cluster) -> u64 {
    let reports = cluster.list("kvs gc");
    reports
        .iter()
        .map(|node_report| node_report["blobs"].as_u64().unwrap())
        .sum()
}

fn small_writes_row(report: &mut Report, beside: &str, times: &[Duration]) {
    let [median, worst] = [times.len() / 2, times.len() - 1].map(|at| times[at].as_millis());
    report.row(
        &format!("small writes beside {beside}"),
        "under 100 ms",
        &format!("worst {worst} ms of {}, median {median} ms", times.len()),
        worst < 100,
    );
}

pub fn large(report: &mut Report) {
    const BYTES: u64 = 1024 * MIB;
    let (mut cluster, leaf) = instance(16);
    let (hash, socket) = (write_value(&cluster, BYTES), cluster.socket(leaf));
    let rate = |time: Duration| BYTES as f64 / 1e6 / time.as_secs_f64();

    let (time, small) = beside_small_writes(&socket, || timed(|| put(&cluster, leaf, "large")));
    report.at_least("1 GiB in", 30.0, rate(time), " MB/s");
    small_writes_row(report, "that", &small);
    let get = || timed(|| finish_get(begin_get(&cluster, leaf), hash));
    let (time, small) = beside_small_writes(&socket, get);
    report.at_least("1 GiB out", 30.0, rate(time), " MB/s");
    small_writes_row(report, "that", &small);

    let before = blob_count(&cluster);
    put(&cluster, leaf, "again");
    let added = blob_count(&cluster).saturating_sub(before);
    report.at_most("blobs added by storing it again", 0.0, added as f64, "");

    let lost = cluster
        .voters()
        .into_iter()
        .find(|&candidate| candidate != cluster.leader())
        .unwrap();
    let (time, small) = beside_small_writes(&socket, || {
        cluster.crash(&[lost]);
        cluster.await_node_state(lost, "down");
        let is_whole = |voters: Vec<usize>| voters.len() == 3 && !voters.contains(&lost);
        timed(|| wait_until("a new voter", || is_whole(cluster.voters())))
    });
    let is_sound = cluster
        .list("kvs check")
        .iter()
        .all(|node_report| node_report["fetched"] == 0);
    report.row(
        "a new voter catches up with 1 GiB",
        "whole, as writes go on",
        &format!("{time:.1?}, beside {} writes", small.len()),
        is_sound,
    );
    let peak = peak_mib(&cluster, &cluster.nodes_except(&[lost]));
    report.at_most("the largest process in all that", 256.0, peak, " MiB");
}

/// Disk use has levelled off if its peak in the last third is about that of the third before.
pub fn overwrites(report: &mut Report) {
    const BYTES_PER_THIRD: usize = 256 << 20;
    for (name, size) in [("1 KiB", 1 << 10), ("100 KiB", 100 << 10)] {
        let (cluster, leaf) = instance(16);
        let (mut load, voter) = (Load::new(&cluster.socket(leaf)), cluster.leader());
        let put = || {
            let mut value = vec![0; size];
            fastrand::fill(&mut value);
            commit([Op::Put(format!("k{}", fastrand::u8(..100)), value.into())])
        };
        let mut step = || {
            let requests = std::iter::repeat_with(put).take(BYTES_PER_THIRD / 64 / size);
            load.run((1 << 19) / size, requests);
            disk_use(&cluster.state_dir(voter)) / MIB
        };
        let peaks = [(); 3].map(|()| (0..64).map(|_| step()).max().unwrap());
        report.row(
            &format!("a voter's disk, in 768 MiB of {name} overwrites"),
            "levels off",
            &format!("peaks by thirds: {peaks:?} MiB"),
            peaks[2] <= peaks[1] + peaks[1] / 5,
        );
    }
}

pub fn broadcast(report: &mut Report) {
    const BYTES: u64 = 100 * MIB;
    let (cluster, leaf) = instance(64);
    let hash = write_value(&cluster, BYTES);
    put(&cluster, leaf, "large");
    let root = cluster.leader();
    let children = cluster
        .tree()
        .into_values()
        .filter(|&parent| parent == Some(root))
        .count();
    let time = timed(|| {
        std::thread::scope(|scope| {
            for get in Vec::from_iter((0..64).map(|node| begin_get(&cluster, node))) {
                scope.spawn(move || finish_get(get, hash));
            }
        })
    });
    let status = cluster.run_at(root, "kvs status --json").json();
    // In thousandths, so that the list of the value's chunks does not count.
    let copies = status["sent_bytes"].as_u64().unwrap() * 1000 / BYTES;
    report.row(
        "64 nodes read 100 MiB: copies from the root",
        &format!("one for each of {children}"),
        &format!("{:.2}, in {time:.1?}", copies as f64 / 1000.0),
        copies <= 1000 * children as u64 && cluster.leader() == root,
    );
}
