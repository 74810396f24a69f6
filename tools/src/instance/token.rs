//! The text form of an invitation: the prefix `banyan1`, followed by the base-32 encoding of the secret,
//! the parent's addresses as text, and a checksum.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use banyan_api::federation::Secret;
use data_encoding::BASE32_DNSSEC as BASE32;

const PREFIX: &str = "banyan1";
const CHECKSUM_BYTES: usize = 4;

/// An invitation, as `instance invite` prints it and `instance join` reads it.
#[derive(Debug, PartialEq)]
pub struct InvitationToken {
    /// Proves to the parent that the child was invited.
    pub secret: Secret,
    /// Where the child reaches the parent's voters.
    pub addresses: Vec<SocketAddr>,
}

fn checksum(body: &[u8]) -> Vec<u8> {
    blake3::hash(body).as_bytes()[..CHECKSUM_BYTES].into()
}

impl fmt::Display for InvitationToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses = Vec::from_iter(self.addresses.iter().map(SocketAddr::to_string)).join(",");
        let body = [&self.secret.0, addresses.as_bytes()].concat();
        let digits = BASE32.encode(&[&body[..], &checksum(&body)].concat());
        write!(f, "{PREFIX}{digits}")
    }
}

impl FromStr for InvitationToken {
    type Err = &'static str;

    /// Ignores white space and case, because mail programs and terminals break long words and may change
    /// their case.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let word = String::from_iter(text.trim_start_matches('\u{feff}').split_whitespace())
            .to_ascii_lowercase();
        let digits = word
            .strip_prefix(PREFIX)
            .ok_or("that is not a token; `banyan instance invite` on the parent prints one")?;
        decode(digits).ok_or("the token is damaged or cut short; copy it again")
    }
}

fn decode(digits: &str) -> Option<InvitationToken> {
    let bytes = BASE32.decode(digits.as_bytes()).ok()?;
    let (body, sum) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
    let (&secret, addresses) = body.split_first_chunk().filter(|_| checksum(body) == sum)?;
    let addresses = str::from_utf8(addresses).ok()?.split(',').map(str::parse);
    Some(InvitationToken {
        secret: Secret(secret),
        addresses: addresses.collect::<Result<_, _>>().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn tokens() -> impl Strategy<Value = InvitationToken> {
        let address = any::<(std::net::IpAddr, u16)>().prop_map(SocketAddr::from);
        (any::<[u8; 32]>(), vec(address, 1..6)).prop_map(|(secret, addresses)| InvitationToken {
            secret: Secret(secret),
            addresses,
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_token_is_one_word_that_survives_a_mail(token in tokens(), offset in 0..60usize) {
            let mut word = token.to_string();
            prop_assert!(word.bytes().all(|byte| byte.is_ascii_alphanumeric()));
            word.insert_str(offset, "\r\n");
            prop_assert_eq!(word.to_uppercase().parse(), Ok(token));
        }

        #[test]
        fn a_token_that_lacks_a_character_is_refused(token in tokens(), offset in any::<prop::sample::Index>()) {
            let mut word = token.to_string();
            word.remove(offset.index(word.len()));
            prop_assert!(word.parse::<InvitationToken>().is_err());
        }
    }
}
