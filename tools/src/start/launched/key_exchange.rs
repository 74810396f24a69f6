//! How rank 0 creates the cluster key, and sends it to the other ranks through the launcher's PMI.
//!
//! Most launchers send PMI values over the network unencrypted. So each rank publishes an X25519 public
//! key, and rank 0 encrypts the cluster key for each rank.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use banyan_pmi::Client;
use data_encoding::HEXLOWER as HEX;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use ring::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use ring::error::Unspecified;
use ring::rand::SystemRandom;

const KEY: &str = "banyan-key";
const PUBLIC_KEY_BYTES: usize = 32;

/// Who carries the PMI values.
#[derive(Clone, Copy)]
pub enum PmiTransport {
    /// The keepers of a `batch` or `alloc` job. Their connections are encrypted, so the key needs no
    /// encryption of its own. During an upgrade the job's nodes may run different releases, so this exchange
    /// must not change.
    Keepers,
    /// Any other launcher, for which the key is encrypted.
    Launcher,
}

/// Writes the same new key to `path` on every rank. The exchange includes at least one PMI barrier, so
/// afterwards all ranks can read the values that were put before the call.
pub fn share_key(
    pmi: &mut Client<File>,
    transport: PmiTransport,
    rank: u32,
    size: u32,
    path: &Path,
) -> io::Result<()> {
    if rank > 0 {
        let key = receive(pmi, transport, rank)?;
        let mut options = File::options();
        options.write(true).create_new(true).mode(0o600);
        return options.open(path)?.write_all(&key);
    }
    banyan_node::write_key(path).map_err(io::Error::other)?;
    let key = fs::read_to_string(path)?;
    match transport {
        PmiTransport::Keepers => pmi.put(KEY, key.trim())?,
        PmiTransport::Launcher => {
            pmi.barrier()?;
            for rank in 1..size {
                let public = get_hex(pmi, &format!("banyan-public-{rank}"))?;
                let sealed = seal(key.trim().as_bytes(), &public).map_err(exchange_error)?;
                pmi.put(&format!("{KEY}-{rank}"), &HEX.encode(&sealed))?;
            }
        }
    }
    pmi.barrier()
}

fn receive(pmi: &mut Client<File>, transport: PmiTransport, rank: u32) -> io::Result<Vec<u8>> {
    match transport {
        PmiTransport::Keepers => {
            pmi.barrier()?;
            Ok(pmi.get(KEY)?.into())
        }
        PmiTransport::Launcher => {
            let (private, public) = key_pair().map_err(exchange_error)?;
            pmi.put(&format!("banyan-public-{rank}"), &HEX.encode(&public))?;
            pmi.barrier()?;
            pmi.barrier()?;
            open(&get_hex(pmi, &format!("{KEY}-{rank}"))?, private).map_err(exchange_error)
        }
    }
}

/// Reads a PMI value that holds bytes in hexadecimal.
pub fn get_hex(pmi: &mut Client<File>, name: &str) -> io::Result<Vec<u8>> {
    (HEX.decode(pmi.get(name)?.as_bytes())).map_err(io::Error::other)
}

fn exchange_error(_: Unspecified) -> io::Error {
    io::Error::other("the ranks cannot agree on the instance's key")
}

fn key_pair() -> Result<(EphemeralPrivateKey, Vec<u8>), Unspecified> {
    let private = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new())?;
    let public = private.compute_public_key()?.as_ref().to_vec();
    Ok((private, public))
}

/// Each cipher is used for one message, so its nonce is constant.
fn cipher(own: EphemeralPrivateKey, other: &[u8]) -> Result<(LessSafeKey, Nonce), Unspecified> {
    let key = agree_ephemeral(own, &UnparsedPublicKey::new(&X25519, other), |secret| {
        blake3::derive_key("banyan: the key of an instance under a launcher", secret)
    })?;
    let cipher = LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &key)?);
    Ok((cipher, Nonce::assume_unique_for_key([0; 12])))
}

/// Encrypts `text` for the public key `receiver`. Returns a new public key followed by the ciphertext.
fn seal(text: &[u8], receiver: &[u8]) -> Result<Vec<u8>, Unspecified> {
    let (private, public) = key_pair()?;
    let ((cipher, nonce), mut text) = (cipher(private, receiver)?, text.to_vec());
    cipher.seal_in_place_append_tag(nonce, Aad::from(&public), &mut text)?;
    Ok([public, text].concat())
}

/// Decrypts the result of [`seal`].
fn open(sealed: &[u8], private: EphemeralPrivateKey) -> Result<Vec<u8>, Unspecified> {
    let (sender, text) = (sealed.split_at_checked(PUBLIC_KEY_BYTES)).ok_or(Unspecified)?;
    let ((cipher, nonce), mut text) = (cipher(private, sender)?, text.to_vec());
    Ok((cipher.open_in_place(nonce, Aad::from(sender), &mut text)?).to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_receiver_opens_a_sealed_key() {
        let [(private, public), (stranger, _)] = [(); 2].map(|()| key_pair().unwrap());
        let sealed = seal(b"secret", &public).unwrap();
        assert!(open(&sealed, stranger).is_err());
        assert!(open(&sealed[..9], key_pair().unwrap().0).is_err());
        assert_eq!(open(&sealed, private).unwrap(), b"secret");
    }
}
