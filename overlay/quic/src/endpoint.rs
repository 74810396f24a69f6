//! The settings of the QUIC endpoint: timeouts, windows, buffers and packet sizes.

use std::io;
use std::net::UdpSocket;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::crypto::{CryptoError, HmacKey};
use quinn::{
    ClientConfig, Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TokioRuntime,
    TransportConfig,
};
use quinn_proto::RandomConnectionIdGenerator;

use crate::{Identity, tls};

/// Only a backstop, as the overlay closes idle connections sooner. There are no keep-alives, which would wake
/// idle nodes.
const IDLE_TIMEOUT_MS: u32 = 60_000;
/// The round-trip time that is assumed until one is measured. With QUIC's default of 333 ms, one lost
/// handshake packet would cost a second.
const INITIAL_RTT: Duration = Duration::from_millis(10);
/// How much may be in flight on one stream.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// The window of a whole connection. It is more than the two streams together can use, so that a stalled bulk
/// stream never blocks the control stream.
pub(crate) const CONNECTION_WINDOW_BYTES: u32 = 4 * STREAM_WINDOW_BYTES;
/// How much data a peer can make this agent buffer before the peer has proved that it has the key.
const UNAUTHENTICATED_WINDOW_BYTES: u32 = 64 << 10;
/// Past this, the oldest datagrams of a connection are dropped.
const DATAGRAM_BUFFER_BYTES: usize = 64 << 10;
/// How many connection attempts may wait for the listener. Further ones are dropped.
const MAX_PENDING_INCOMING: usize = 1024;
/// Room for the windows of both streams of a connection.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
/// Packets grow to this size where the network has jumbo frames. quinn passes ten packets to the kernel as
/// one datagram, which can hold at most 64 KiB.
const MAX_PACKET_BYTES: u16 = 6400;
const CONNECTION_ID_BYTES: usize = 8;

/// Makes an endpoint that both listens and dials on `socket`.
pub(crate) fn open(socket: UdpSocket, identity: &Identity) -> io::Result<Endpoint> {
    set_buffers(&socket, SOCKET_BUFFER_BYTES)?;

    // The key for stateless resets is the same after a restart. Connection ids are plain random bytes, so the
    // ids from before a restart still look valid. A restarted agent therefore answers packets for its old
    // connections with a stateless reset, and its peers need not wait for a timeout.
    let reset_key = ResetKey(identity.derive("banyan QUIC stateless reset"));
    let mut config = EndpointConfig::new(Arc::new(reset_key));
    config.cid_generator(|| Box::new(RandomConnectionIdGenerator::new(CONNECTION_ID_BYTES)));
    config
        .max_udp_payload_size(MAX_PACKET_BYTES)
        .map_err(io::Error::other)?;

    let transport = Arc::new(transport_config(socket.local_addr()?.ip().is_loopback()));
    let (server_tls, client_tls) = tls::configure(identity)?;
    let server_tls = QuicServerConfig::try_from(server_tls).map_err(io::Error::other)?;
    let mut server = ServerConfig::with_crypto(Arc::new(server_tls));
    server
        .transport_config(transport.clone())
        .migration(false)
        .max_incoming(MAX_PENDING_INCOMING)
        .incoming_buffer_size(UNAUTHENTICATED_WINDOW_BYTES.into());
    let mut endpoint = Endpoint::new(config, Some(server), socket, Arc::new(TokioRuntime))?;

    let client_tls = QuicClientConfig::try_from(client_tls).map_err(io::Error::other)?;
    let mut client = ClientConfig::new(Arc::new(client_tls));
    client.transport_config(transport);
    endpoint.set_default_client_config(client);
    Ok(endpoint)
}

/// Sets the socket's buffer sizes. `SO_RCVBUF` and `SO_SNDBUF` are silently capped at `net.core.rmem_max` and
/// `wmem_max`, which are 208 KiB on most hosts. `SO_RCVBUFFORCE` and `SO_SNDBUFFORCE` are not capped, but
/// need `CAP_NET_ADMIN`.
fn set_buffers(socket: &UdpSocket, bytes: usize) -> nix::Result<()> {
    setsockopt(socket, sockopt::RcvBufForce, &bytes)
        .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &bytes))?;
    setsockopt(socket, sockopt::SndBufForce, &bytes)
        .or_else(|_| setsockopt(socket, sockopt::SndBuf, &bytes))
}

fn transport_config(is_loopback: bool) -> TransportConfig {
    let (mut config, mut discovery) = (TransportConfig::default(), MtuDiscoveryConfig::default());
    discovery.upper_bound(MAX_PACKET_BYTES);
    // The probes of MTU discovery cost as much as the handshake, and loopback takes any size.
    match is_loopback {
        true => config
            .initial_mtu(MAX_PACKET_BYTES)
            .mtu_discovery_config(None),
        false => config.mtu_discovery_config(Some(discovery)),
    };
    config
        .max_concurrent_bidi_streams(1u32.into())
        .max_concurrent_uni_streams(1u32.into())
        .max_idle_timeout(Some(quinn::VarInt::from_u32(IDLE_TIMEOUT_MS).into()))
        .initial_rtt(INITIAL_RTT)
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .receive_window(UNAUTHENTICATED_WINDOW_BYTES.into())
        .send_window(CONNECTION_WINDOW_BYTES.into())
        .datagram_receive_buffer_size(Some(DATAGRAM_BUFFER_BYTES))
        .datagram_send_buffer_size(DATAGRAM_BUFFER_BYTES);
    config
}

/// The key from which stateless reset tokens are made.
struct ResetKey([u8; 32]);

impl HmacKey for ResetKey {
    fn sign(&self, data: &[u8], signature: &mut [u8]) {
        signature.copy_from_slice(blake3::keyed_hash(&self.0, data).as_bytes());
    }

    fn signature_len(&self) -> usize {
        blake3::OUT_LEN
    }

    fn verify(&self, data: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
        (blake3::keyed_hash(&self.0, data) == *signature)
            .then_some(())
            .ok_or(CryptoError)
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::socket::getsockopt;

    use super::*;

    #[test]
    fn buffers_pass_the_limits_of_the_host_where_that_is_allowed() {
        let limits = ["rmem_max", "wmem_max"].map(|name| {
            let text = std::fs::read_to_string(format!("/proc/sys/net/core/{name}")).unwrap();
            text.trim().parse::<usize>().unwrap()
        });
        // The kernel's own bound is 1 GiB.
        let wanted = (limits[0].max(limits[1]) + (1 << 20)).min(1 << 29);
        let [socket, probe] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let may_force = setsockopt(&probe, sockopt::RcvBufForce, &wanted).is_ok();
        set_buffers(&socket, wanted).unwrap();
        // The kernel doubles each size, for its bookkeeping.
        let granted = [
            getsockopt(&socket, sockopt::RcvBuf).unwrap() / 2,
            getsockopt(&socket, sockopt::SndBuf).unwrap() / 2,
        ];
        let expected = limits.map(|limit| if may_force { wanted } else { limit.min(wanted) });
        assert_eq!(granted, expected);
    }
}
