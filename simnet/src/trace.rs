//! Hashes every frame of a run into a digest, and formats frames for the diagnostic log (`--log trace`).

use std::fmt;

use ciborium::Value;

use crate::{Node, Time};

/// For a string longer than this, the diagnostic log shows only the length.
const MAX_SHOWN_BYTES: usize = 120;

#[derive(Default)]
pub(crate) struct Trace(blake3::Hasher);

impl Trace {
    /// Adds a frame that `node` sent to the digest. `destination` appears only in the diagnostic log.
    pub fn record(&mut self, now: Time, node: Node, destination: Destination, frame: &[u8]) {
        tracing::trace!("to {destination:?}: {}", DisplayFrame(frame));
        let header = now.as_nanos() << 64 | (node as u128) << 32 | frame.len() as u128;
        self.0.update(&header.to_le_bytes()).update(frame);
    }

    pub fn digest(&self) -> String {
        self.0.finalize().to_hex()[..32].to_owned()
    }
}

#[derive(Clone, Copy, Debug)]
#[expect(dead_code, reason = "only the log reads the fields")]
pub(crate) enum Destination {
    Node(Option<Node>),
    Agent,
    Keeper,
    Client(usize),
}

/// Shows bytes as CBOR if they decode. Otherwise shows them in hex, or only their length if they are many.
struct DisplayFrame<'a>(&'a [u8]);

impl fmt::Display for DisplayFrame<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match banyan_base::cbor::decode(self.0) {
            Ok(value) => format_cbor(&value, f),
            Err(_) if self.0.len() > 32 => write!(f, "<{} bytes>", self.0.len()),
            Err(_) => self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}")),
        }
    }
}

fn format_cbor(value: &Value, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    match value {
        Value::Integer(number) => write!(f, "{}", i128::from(*number)),
        Value::Bytes(bytes) => write!(f, "{}", DisplayFrame(bytes)),
        Value::Text(text) if text.len() > MAX_SHOWN_BYTES => write!(f, "<{} bytes>", text.len()),
        Value::Text(text) => write!(f, "{}", text.escape_debug()),
        Value::Bool(truth) => write!(f, "{truth}"),
        Value::Null => f.write_str("-"),
        Value::Array(items) => {
            f.write_str("[")?;
            for (index, item) in items.iter().enumerate() {
                f.write_str(if index > 0 { " " } else { "" })?;
                format_cbor(item, f)?;
            }
            f.write_str("]")
        }
        Value::Map(fields) => {
            f.write_str("{")?;
            for (index, (key, item)) in fields.iter().enumerate() {
                f.write_str(if index > 0 { " " } else { "" })?;
                format_cbor(key, f)?;
                f.write_str(":")?;
                format_cbor(item, f)?;
            }
            f.write_str("}")
        }
        other => write!(f, "{other:?}"),
    }
}
