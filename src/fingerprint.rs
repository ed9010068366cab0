//! SHA-256 in hexadecimal, for telling contents apart and for naming cache files.

use sha2::{Digest, Sha256};

/// The fingerprint of bytes that arrive in pieces.
#[derive(Default)]
pub(crate) struct Fingerprint(Sha256);

impl Fingerprint {
    pub fn add(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> String {
        self.0.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

pub(crate) fn fingerprint(bytes: &[u8]) -> String {
    Fingerprint(Sha256::new_with_prefix(bytes)).finish()
}
