//! How rank 0 makes an instance's key, and gives it to the other ranks through their launcher's PMI.
//!
//! Most launchers send PMI values over the network in clear. So each rank shows an X25519 public key,
//! and rank 0 encrypts the instance's key for it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use banyan_node::driver;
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
pub enum Carrier {
    /// The keepers of a `batch` or `alloc` job, over their encrypted links. During an upgrade they run
    /// different releases, so what the ranks say to each other must not change.
    Keepers,
    /// Anything else.
    Launcher,
}

/// Leaves the same new key at `path` on each rank. It takes at least one barrier, after which all can
/// read what was put before.
pub fn share_key(
    pmi: &mut Client<File>,
    carrier: Carrier,
    [rank, size]: [u32; 2],
    path: &Path,
) -> io::Result<()> {
    if rank > 0 {
        let key = receive(pmi, carrier, rank)?;
        let mut options = File::options();
        let mut file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)?;
        return file.write_all(&key);
    }
    driver::write_key(path).map_err(io::Error::other)?;
    let key = fs::read_to_string(path)?;
    match carrier {
        Carrier::Keepers => pmi.put(KEY, key.trim())?,
        Carrier::Launcher => {
            pmi.barrier()?;
            for rank in 1..size {
                let public = get(pmi, &format!("banyan-public-{rank}"))?;
                let sealed = seal(key.trim().as_bytes(), &public).map_err(garbled)?;
                pmi.put(&format!("{KEY}-{rank}"), &HEX.encode(&sealed))?;
            }
        }
    }
    pmi.barrier()
}

fn receive(pmi: &mut Client<File>, carrier: Carrier, rank: u32) -> io::Result<Vec<u8>> {
    match carrier {
        Carrier::Keepers => {
            pmi.barrier()?;
            Ok(pmi.get(KEY)?.into())
        }
        Carrier::Launcher => {
            let (private, public) = key_pair().map_err(garbled)?;
            pmi.put(&format!("banyan-public-{rank}"), &HEX.encode(&public))?;
            pmi.barrier()?;
            pmi.barrier()?;
            open(&get(pmi, &format!("{KEY}-{rank}"))?, private).map_err(garbled)
        }
    }
}

fn get(pmi: &mut Client<File>, name: &str) -> io::Result<Vec<u8>> {
    (HEX.decode(pmi.get(name)?.as_bytes())).map_err(io::Error::other)
}

fn garbled(_: Unspecified) -> io::Error {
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

/// A new public key, and then the encrypted text.
fn seal(text: &[u8], receiver: &[u8]) -> Result<Vec<u8>, Unspecified> {
    let (private, public) = key_pair()?;
    let ((cipher, nonce), mut text) = (cipher(private, receiver)?, text.to_vec());
    cipher.seal_in_place_append_tag(nonce, Aad::from(&public), &mut text)?;
    Ok([public, text].concat())
}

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
