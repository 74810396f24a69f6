//! The two secrets of an agent: its own identity, and the key of its cluster.

use libp2p_identity::{Keypair, PublicKey};
use quinn::{Connection, Side};
use rustls::pki_types::CertificateDer;

use crate::PeerId;

/// The secret that all agents of a cluster share.
#[derive(Clone)]
pub struct ClusterKey(pub [u8; 32]);

impl ClusterKey {
    /// What `side` must send to show that it has this key. The TLS exporter makes it worthless on
    /// any other connection, and the role makes it worthless as an echo.
    ///
    /// Hashes compare in constant time.
    pub(super) fn proof(&self, connection: &Connection, side: Side) -> Option<blake3::Hash> {
        let mut exported = [0; 32];
        connection
            .export_keying_material(&mut exported, b"EXPORTER-banyan-key-proof", b"")
            .ok()?;
        let role = match side {
            Side::Client => b"client",
            Side::Server => b"server",
        };
        Some(
            blake3::Hasher::new_keyed(&self.0)
                .update(&exported)
                .update(role)
                .finalize(),
        )
    }
}

/// An agent's Ed25519 secret key.
#[derive(Clone)]
pub struct Identity(pub [u8; 32]);

impl Identity {
    /// The name by which others know this identity.
    pub fn peer(&self) -> PeerId {
        peer_of(self.keypair().public()).expect("the key pair is Ed25519")
    }

    pub(super) fn keypair(&self) -> Keypair {
        Keypair::ed25519_from_bytes(self.0).expect("any 32 bytes are an Ed25519 secret key")
    }

    /// A secret for another purpose that lasts as long as the identity.
    pub(super) fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.0)
    }
}

/// Who the TLS handshake has shown to be at the other end.
pub(super) fn remote_peer(connection: &Connection) -> Option<PeerId> {
    let chain = connection
        .peer_identity()?
        .downcast::<Vec<CertificateDer>>()
        .ok()?;
    let id = libp2p_tls::certificate::parse(chain.first()?)
        .ok()?
        .peer_id();
    // A libp2p peer id holds a key this short as it is, unhashed.
    peer_of(PublicKey::try_decode_protobuf(id.as_ref().digest()).ok()?)
}

fn peer_of(key: PublicKey) -> Option<PeerId> {
    Some(PeerId(key.try_into_ed25519().ok()?.to_bytes()))
}
