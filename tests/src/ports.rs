//! UDP addresses that stay free while their agent is dead.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};

/// Below the ports that the kernel hands out by itself.
const FIRST_PORT: u16 = 20_000;

/// An address that nothing else uses or will be given.
///
/// Each test process has a loopback address of its own, made from its id, and uses no port twice.
pub fn free_address() -> SocketAddr {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(FIRST_PORT);
    let ip = Ipv4Addr::from_bits(0x7f40_0000 + std::process::id());
    // Look for used ports in `/proc` instead of trying to bind. A trial socket would stay open in any child
    // that another thread forks at that moment.
    let bound = ["/proc/net/udp", "/proc/net/udp6"]
        .map(|table| std::fs::read_to_string(table).unwrap_or_default())
        .concat();
    loop {
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        if !bound.contains(&format!(":{port:04X} ")) {
            return (ip, port).into();
        }
    }
}
