//! Bytes that stay in memory while they are few, and else in a mapped file.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Deref;
use std::path::PathBuf;

use crate::cache;
use crate::error::{Error, Result};
use crate::vectors::Mapped;

/// The most bytes that are kept in memory.
pub(super) const SMALL_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub(super) enum Bytes {
    Held(Vec<u8>),
    Mapped(Mapped),
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Held(bytes) => bytes,
            Self::Mapped(bytes) => bytes,
        }
    }
}

/// The folder of the token cache, which then exists.
pub(super) fn folder() -> Result<PathBuf> {
    let folder = cache::subfolder("tokens")?;
    fs::create_dir_all(&folder).map_err(Error::io("create", &folder)).map(|()| folder)
}

/// Gathers [`Bytes`]. Its file has no name, so it vanishes however the program ends. It lies in the cache, as the
/// system's folder for such files is often memory.
#[derive(Default)]
pub(super) struct Spool {
    held: Vec<u8>,
    file: Option<(File, PathBuf)>,
}

impl Spool {
    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        if self.file.is_none() && self.held.len() + bytes.len() > SMALL_BYTES {
            let folder = folder()?;
            let file = tempfile::tempfile_in(&folder).map_err(Error::io("create a temporary file in", &folder))?;
            let Self { held, .. } = std::mem::replace(self, Self { held: Vec::new(), file: Some((file, folder)) });
            self.push(&held)?;
        }
        match &mut self.file {
            Some((file, folder)) => file.write_all(bytes).map_err(Error::io("write a temporary file in", &*folder))?,
            None => self.held.extend_from_slice(bytes),
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Bytes> {
        self.file.map_or(Ok(Bytes::Held(self.held)), |(file, folder)| Mapped::of(&file, &folder).map(Bytes::Mapped))
    }
}
