//! TLS 1.3 with libp2p's certificates, which bind a connection to an identity.
//!
//! libp2p's own configurations are not used. They use the first key exchange that rustls lists, P-384, which
//! accounts for three quarters of a handshake's cost.

use std::io;
use std::sync::Arc;

use libp2p_tls::certificate;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};

use crate::Identity;

const ALPN: &[u8] = b"libp2p";

pub(crate) fn configure(identity: &Identity) -> io::Result<(ServerConfig, ClientConfig)> {
    let (certificate, key) =
        certificate::generate(&identity.keypair()).map_err(io::Error::other)?;
    let key = ring::sign::any_ecdsa_type(&key).map_err(io::Error::other)?;
    let certified_key = CertifiedKey::new(vec![certificate], key);
    let cert = Arc::new(SingleCertAndKey::from(certified_key));
    #[allow(
        deprecated,
        reason = "only aws-lc has post-quantum key exchange, and it is slow to start"
    )]
    let provider = Arc::new(CryptoProvider {
        // QUIC needs AES-128-GCM for its Initial packets.
        cipher_suites: vec![
            ring::cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
            ring::cipher_suite::TLS13_AES_128_GCM_SHA256,
        ],
        kx_groups: vec![ring::kx_group::X25519],
        ..ring::default_provider()
    });
    let versions = [&rustls::version::TLS13];

    let mut server = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions)
        .map_err(io::Error::other)?
        .with_client_cert_verifier(Arc::new(AnyIdentity))
        .with_cert_resolver(cert.clone());
    server.alpn_protocols = vec![ALPN.into()];
    server.send_tls13_tickets = 0;

    let mut client = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions)
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyIdentity))
        .with_client_cert_resolver(cert);
    client.alpn_protocols = vec![ALPN.into()];
    client.resumption = rustls::client::Resumption::disabled();
    Ok((server, client))
}

/// Accepts any peer that has the private key of a valid certificate. The cluster key is proved afterwards.
///
/// Parsing a certificate also verifies it, which is slow. So the certificate is parsed only once, in the
/// check of the handshake's signature. No handshake skips that check, because sessions are never resumed.
#[derive(Debug)]
struct AnyIdentity;

/// The methods that the client's and the server's verifier have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let parsed = certificate::parse(cert).map_err(|_| CertificateError::BadEncoding)?;
            let verified = parsed.verify_signature(signed.scheme, message, signed.signature());
            verified.map_err(|_| CertificateError::BadSignature)?;
            Ok(HandshakeSignatureValid::assertion())
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ECDSA_NISTP256_SHA256]
        }
    };
}

impl ServerCertVerifier for AnyIdentity {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for AnyIdentity {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    verify_signatures!();
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConnection, Connection, ServerConnection};

    use super::*;

    fn shake_hands(server: ServerConfig, client: ClientConfig) -> Result<(), Error> {
        let mut from = Connection::from(ClientConnection::new(
            client.into(),
            "banyan".try_into().unwrap(),
        )?);
        let mut to = Connection::from(ServerConnection::new(server.into())?);
        while from.is_handshaking() || to.is_handshaking() {
            let mut bytes = Vec::new();
            from.write_tls(&mut bytes).unwrap();
            to.read_tls(&mut &bytes[..]).unwrap();
            to.process_new_packets()?;
            std::mem::swap(&mut from, &mut to);
        }
        Ok(())
    }

    #[test]
    fn a_certificate_is_of_no_use_without_its_key() {
        let identity = Identity([1; 32]);
        let (server, client) = configure(&identity).unwrap();
        assert_eq!(shake_hands(server.clone(), client.clone()), Ok(()));

        let [(certificate, _), (_, key)] =
            [(); 2].map(|()| certificate::generate(&identity.keypair()).unwrap());
        let stolen =
            CertifiedKey::new(vec![certificate], ring::sign::any_ecdsa_type(&key).unwrap());
        let (stolen, refusal) = (
            Arc::new(SingleCertAndKey::from(stolen)),
            Err(CertificateError::BadSignature.into()),
        );
        let (mut false_server, mut false_client) = (server.clone(), client.clone());
        false_server.cert_resolver = stolen.clone();
        false_client.client_auth_cert_resolver = stolen;
        assert_eq!(shake_hands(false_server, client), refusal);
        assert_eq!(shake_hands(server, false_client), refusal);
    }
}
