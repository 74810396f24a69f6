//! How fast one task's output reaches `run`.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Instant;

use banyan_tests::Cluster;
use bytes::Bytes;
use libp2p_identity::Keypair;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{ClientConfig, Endpoint, SendStream, ServerConfig, TokioRuntime};

use crate::table::Table;
use crate::{median, time};

const HOPS: usize = 4;
const CHUNK: usize = 64_000;
const BYTES: usize = 4000 * CHUNK;
const TRIALS: usize = 3;

/// One of a chain. The first makes the bytes up, and the last drops them.
async fn relay(socket: UdpSocket, is_first: bool, next: Option<SocketAddr>) {
    let key = Keypair::ed25519_from_bytes([(); 32].map(|()| fastrand::u8(..))).unwrap();
    let server = QuicServerConfig::try_from(libp2p_tls::make_server_config(&key).unwrap()).unwrap();
    let client =
        QuicClientConfig::try_from(libp2p_tls::make_client_config(&key, None).unwrap()).unwrap();
    let server = Some(ServerConfig::with_crypto(Arc::new(server)));
    let endpoint =
        Endpoint::new(Default::default(), server, socket, Arc::new(TokioRuntime)).unwrap();
    let mut out: Option<SendStream> = None;
    if let Some(next) = next {
        let dial = endpoint.connect_with(ClientConfig::new(Arc::new(client)), next, "relay");
        out = Some(dial.unwrap().await.unwrap().open_uni().await.unwrap());
    }
    let mut source = None;
    if !is_first {
        let connection = endpoint.accept().await.unwrap().await.unwrap();
        source = Some(connection.accept_uni().await.unwrap());
    }
    let (mut left, made_up) = (BYTES, Bytes::from(vec![0; CHUNK]));
    while left > 0 {
        let chunk = match &mut source {
            Some(source) => source.read_chunk(CHUNK, true).await.unwrap().unwrap().bytes,
            None => made_up.clone(),
        };
        left -= chunk.len();
        if let Some(out) = &mut out {
            out.write_chunk(chunk).await.unwrap();
        }
    }
    // The next hangs up when it has all.
    drop(source);
    if let Some(out) = out {
        _ = out.stopped().await;
    }
    tokio::task::yield_now().await;
}

/// With a thread for each end and each relay.
fn time_relay() -> f64 {
    let sockets = [(); HOPS + 1].map(|()| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let addresses = sockets
        .each_ref()
        .map(|socket| socket.local_addr().unwrap());
    let began = Instant::now();
    let threads = Vec::from_iter(sockets.into_iter().enumerate().map(|(place, socket)| {
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            runtime
                .unwrap()
                .block_on(relay(socket, place == 0, addresses.get(place + 1).copied()));
            began.elapsed()
        })
    }));
    let times = Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()));
    times[HOPS].as_secs_f64()
}

pub fn beside_relay(table: &mut Table) {
    let cluster = Cluster::plan(2 << HOPS).fanout(2).fresh().start();
    let tree = cluster.await_balanced_tree(2);
    let depth = |&node: &usize| std::iter::successors(tree[&node], |above| tree[above]).count();
    let task = tree.keys().find(|node| depth(node) == HOPS).unwrap();
    cluster.write("lines", format!("{:79}\n", "line").repeat(BYTES / 80));
    let mut run = cluster.banyan_at(cluster.leader(), &format!("run -w n{task} cat lines"));
    let rounds = [(); TRIALS].map(|()| [time(run.stdout(Stdio::null())), time_relay()]);
    let [ours, bare] =
        [0, 1].map(|side| BYTES as f64 / 1e6 / median(rounds.map(|round| round[side])));
    table.judge(
        &format!("one task's stdout through `run`, {HOPS} hops"),
        &format!("{ours:.0} MB/s"),
        &format!("a bare QUIC relay {bare:.0} MB/s"),
        ("half of that", ours >= bare / 2.0),
    );
}
