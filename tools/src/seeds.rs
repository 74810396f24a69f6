//! Parsing the addresses of `--join` and `--listen`.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use banyan_jobspec::values;
use banyan_node::Address;
use banyan_sched::hostlist::{self, MAX_HOSTS};

/// The UDP port of an address that names none.
pub const DEFAULT_PORT: u16 = 7475;

/// Reads `IP:PORT`, or an IP address alone.
pub fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    let in_brackets = text.strip_prefix('[').and_then(|ip| ip.strip_suffix(']'));
    let ip = in_brackets.unwrap_or(text);
    let with_default_port = |_| ip.parse::<IpAddr>().map(|ip| (ip, DEFAULT_PORT).into());
    let expected =
        |_| format!("{text:?} is not an IP address and port such as 0.0.0.0:{DEFAULT_PORT}");
    text.parse().or_else(with_default_port).map_err(expected)
}

/// Reads a hostlist of `host[:port]`, and drops duplicates. The order is kept, because the first seeds
/// are the founders.
pub fn parse_join(list: &str) -> Result<Vec<Address>, String> {
    let mut seeds = Vec::new();
    for entry in values::split_hostlist(list).map(str::trim) {
        // The brackets of an IPv6 address are not those of a hostlist.
        let hosts = match parse_listen(entry) {
            Ok(_) => vec![entry.to_owned()],
            Err(_) => hostlist::expand_typed(entry).map_err(|error| error.to_string())?,
        };
        if seeds.len() + hosts.len() > MAX_HOSTS {
            return Err(format!("the list names more than {MAX_HOSTS} hosts"));
        }
        for host in hosts {
            seeds.push(address(&host).ok_or_else(|| format!("{host:?} is not a host name or IP address, with an optional port from 1 to 65535"))?);
        }
    }
    let mut seen = BTreeSet::new();
    seeds.retain(|seed| seen.insert(seed.to_string()));
    // An agent without seeds creates a new instance. `--join "$UNSET"` must not do that by accident.
    if seeds.is_empty() {
        return Err("the list names no host".to_owned());
    }
    Ok(seeds)
}

fn address(text: &str) -> Option<Address> {
    if let Ok(address) = parse_listen(text) {
        return (address.port() != 0).then_some(Address::Socket(address));
    }
    let (host, port) = match text.split_once(':') {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (text, DEFAULT_PORT),
    };
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
    let is_name = host.chars().all(is_plain) && host.contains(|c: char| c.is_ascii_alphabetic());
    (is_name && port != 0).then(|| Address::Named(host.to_owned(), port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeds_keep_their_order_and_get_the_default_port() {
        for (list, expected) in [
            ("mgmt[2,1], login:9,mgmt2", "mgmt2:7475 mgmt1:7475 login:9"),
            (
                "10.0.0.[1-2]:80,10.0.0.3",
                "10.0.0.1:80 10.0.0.2:80 10.0.0.3:7475",
            ),
            ("127.0.0.1:[7000-7001]", "127.0.0.1:7000 127.0.0.1:7001"),
            (
                "[::1]:9,fd00::2,[fd00::3]",
                "[::1]:9 [fd00::2]:7475 [fd00::3]:7475",
            ),
        ] {
            let seeds: Vec<_> = parse_join(list)
                .unwrap()
                .iter()
                .map(Address::to_string)
                .collect();
            assert_eq!(seeds.join(" "), expected);
        }
    }

    #[test]
    fn what_can_never_be_dialled_is_refused() {
        for list in [
            "",
            ",",
            "a:0",
            "a:65536",
            "a:",
            ":1",
            "n[1-",
            "10.0.0.256",
            "udp://a",
            "1.2.3.4:0",
        ] {
            assert!(parse_join(list).is_err(), "{list}");
        }
    }
}
