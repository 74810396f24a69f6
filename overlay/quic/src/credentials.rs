//! The two secrets of an agent: the private key of its identity, and the cluster key.

use banyan_overlay::PeerId;
use banyan_overlay::net::CloseCause;
use libp2p_identity::{Keypair, PublicKey};
use quinn::{Connection, Side};
use rustls::pki_types::CertificateDer;

use crate::handshake::other_cause;

/// The secret that all agents of an instance share.
#[derive(Clone)]
pub struct ClusterKey(pub [u8; 32]);

impl ClusterKey {
    /// The hash that `side` must send to prove that it has this key. The hash covers keying material exported
    /// from this TLS session, so it cannot be replayed on another connection. It also covers `side`, so the
    /// other end cannot echo it back as its own proof.
    ///
    /// Hashes compare in constant time.
    pub(crate) fn proof(
        &self,
        connection: &Connection,
        side: Side,
    ) -> Result<blake3::Hash, CloseCause> {
        let mut exported = [0; 32];
        connection
            .export_keying_material(&mut exported, b"EXPORTER-banyan-key-proof", b"")
            .map_err(|_| other_cause("TLS exported no secret"))?;
        let role = match side {
            Side::Client => b"client",
            Side::Server => b"server",
        };
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        Ok(hasher.update(&exported).update(role).finalize())
    }
}

/// An agent's Ed25519 secret key.
#[derive(Clone)]
pub struct Identity(pub [u8; 32]);

impl Identity {
    /// The peer id by which other agents know this one: its public key.
    pub fn peer(&self) -> PeerId {
        peer_of(self.keypair().public()).expect("the key pair is Ed25519")
    }

    pub(crate) fn keypair(&self) -> Keypair {
        Keypair::ed25519_from_bytes(self.0).expect("any 32 bytes are an Ed25519 secret key")
    }

    /// Derives a secret for `purpose`, which stays the same for as long as the identity does.
    pub(crate) fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.0)
    }
}

/// The peer id that the other end proved in the TLS handshake.
pub(crate) fn remote_peer(connection: &Connection) -> Option<PeerId> {
    let chain: Box<Vec<CertificateDer>> = connection.peer_identity()?.downcast().ok()?;
    let certificate = libp2p_tls::certificate::parse(chain.first()?).ok()?;
    let id = certificate.peer_id();
    // An Ed25519 key is short enough that a libp2p peer id contains the key itself, and not its hash.
    peer_of(PublicKey::try_decode_protobuf(id.as_ref().digest()).ok()?)
}

fn peer_of(key: PublicKey) -> Option<PeerId> {
    Some(PeerId(key.try_into_ed25519().ok()?.to_bytes()))
}
