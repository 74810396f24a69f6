//! The handshake, which gives a connection on which both ends have proved that they have the same key.
//!
//! The dialler's proof is the first data on the control stream, and is sent with the last message of the TLS
//! handshake. The listener sends its own proof only if the dialler's was right, so a dial takes two round
//! trips.

use std::net::SocketAddr;

use banyan_overlay::PeerId;
use banyan_overlay::net::{Address, CloseCause, LinkKey};
use quinn::crypto::rustls::HandshakeData;
use quinn::{Connection, ConnectionError, Endpoint, Incoming, RecvStream, SendStream, VarInt};

use crate::credentials::{ClusterKey, remote_peer};
use crate::endpoint::CONNECTION_WINDOW_BYTES;

/// The code with which a connection is closed after a wrong proof.
const WRONG_KEY: VarInt = VarInt::from_u32(1);
/// TLS requires a server name, although no certificate is checked against it.
const SERVER_NAME: &str = "banyan";
/// The TLS server name that an agent gives when it dials another instance. It tells the listener to check the
/// proof against the link keys, and not against the cluster key.
const LINK_SERVER_NAME: &str = "kin.banyan";

/// A connection on which both ends have proved `link_key`, or the cluster key if that is `None`.
pub(crate) struct Authenticated {
    pub connection: Connection,
    pub peer: PeerId,
    pub link_key: Option<LinkKey>,
    pub control: (SendStream, RecvStream),
}

/// Resolves a host name without blocking the runtime. Prefers the IP version of the `local` socket.
pub(crate) async fn resolve(address: Address, local: SocketAddr) -> Result<SocketAddr, CloseCause> {
    let (host, port) = match address {
        Address::Socket(address) => return Ok(address),
        Address::Named(host, port) => (host, port),
    };
    let unknown = |reason| CloseCause::Other(format!("cannot resolve {host}: {reason}"));
    tokio::net::lookup_host((host.as_str(), port))
        .await
        .map_err(|error| unknown(error.to_string()))?
        .min_by_key(|address| address.is_ipv4() != local.is_ipv4())
        .ok_or_else(|| unknown("it has no address".into()))
}

/// Connects to `address`. Both ends prove `link_key` if there is one, and otherwise the cluster key.
pub(crate) async fn dial(
    endpoint: &Endpoint,
    cluster_key: &ClusterKey,
    link_key: Option<LinkKey>,
    address: SocketAddr,
) -> Result<Authenticated, CloseCause> {
    let (key, name) = match link_key {
        Some(key) => (ClusterKey(key.0), LINK_SERVER_NAME),
        None => (cluster_key.clone(), SERVER_NAME),
    };
    let connecting = endpoint.connect(address, name).map_err(other_cause)?;
    let connection = connecting.await.map_err(other_cause)?;
    let (mut send, mut receive) = connection.open_bi().await.map_err(other_cause)?;
    send_proof(&connection, &key, &mut send).await?;
    check_proof(&connection, vec![key], &mut receive).await?;
    finish_handshake(connection, link_key, send, receive)
}

/// Completes an incoming connection. `link_keys` gives the keys with which other instances may connect.
pub(crate) async fn accept(
    incoming: Incoming,
    cluster_key: &ClusterKey,
    link_keys: impl FnOnce() -> Vec<LinkKey>,
) -> Result<Authenticated, CloseCause> {
    let connection = incoming.await.map_err(other_cause)?;
    let (mut send, mut receive) = connection.accept_bi().await.map_err(other_cause)?;
    let data = connection
        .handshake_data()
        .and_then(|data| data.downcast::<HandshakeData>().ok());
    let is_link = data.is_some_and(|data| data.server_name.as_deref() == Some(LINK_SERVER_NAME));
    let keys = match is_link {
        true => link_keys().iter().map(|key| ClusterKey(key.0)).collect(),
        false => vec![cluster_key.clone()],
    };
    let key = match check_proof(&connection, keys, &mut receive).await {
        // Not worth a warning: only the leader accepts link keys, and another instance dials every voter to
        // find the leader.
        Err(CloseCause::WrongKey) if is_link => {
            Err(other_cause("it is of an instance that is not expected"))
        }
        checked => checked,
    }?;
    send_proof(&connection, &key, &mut send).await?;
    let link_key = is_link.then_some(LinkKey(key.0));
    finish_handshake(connection, link_key, send, receive)
}

async fn send_proof(
    connection: &Connection,
    key: &ClusterKey,
    stream: &mut SendStream,
) -> Result<(), CloseCause> {
    let proof = key.proof(connection, connection.side())?;
    let written = stream.write_all(proof.as_bytes()).await;
    written.map_err(other_cause)
}

/// Reads the other end's proof, and returns the one of `keys` that it matches. Closes the connection if it
/// matches none.
async fn check_proof(
    connection: &Connection,
    keys: Vec<ClusterKey>,
    stream: &mut RecvStream,
) -> Result<ClusterKey, CloseCause> {
    let mut received = [0; blake3::OUT_LEN];
    if let Err(error) = stream.read_exact(&mut received).await {
        return Err(match connection.close_reason() {
            Some(ConnectionError::ApplicationClosed(close)) if close.error_code == WRONG_KEY => {
                CloseCause::WrongKey
            }
            Some(reason) => other_cause(reason),
            None => other_cause(error),
        });
    }
    for key in keys {
        if key.proof(connection, !connection.side())? == received {
            return Ok(key);
        }
    }
    connection.close(WRONG_KEY, b"");
    Err(CloseCause::WrongKey)
}

fn finish_handshake(
    connection: Connection,
    link_key: Option<LinkKey>,
    send: SendStream,
    receive: RecvStream,
) -> Result<Authenticated, CloseCause> {
    let peer =
        remote_peer(&connection).ok_or_else(|| other_cause("its identity is not Ed25519"))?;
    connection.set_receive_window(CONNECTION_WINDOW_BYTES.into());
    Ok(Authenticated {
        connection,
        peer,
        link_key,
        control: (send, receive),
    })
}

pub(crate) fn other_cause(cause: impl ToString) -> CloseCause {
    CloseCause::Other(cause.to_string())
}
