//! A file mapped for reading.

use std::fs::{self, File};
use std::ops::Deref;
use std::path::Path;

use memmap2::Mmap;

use crate::error::{Error, Result};

#[derive(Debug)]
pub(crate) struct Mapped(Mmap);

impl Mapped {
    pub fn open(path: &Path) -> Result<Self> {
        // Asked first, as opening a named pipe would wait for its writer.
        if !fs::metadata(path).map_err(Error::io("read", path))?.is_file() {
            return Err(Error::Data(format!("{} is not a regular file, so it cannot be mapped", path.display())));
        }
        Self::of(&File::open(path).map_err(Error::io("read", path))?, path)
    }

    /// `path` is for the error.
    pub fn of(file: &File, path: &Path) -> Result<Self> {
        #[allow(unsafe_code)]
        // SAFETY: the map is read-only, and refrain replaces files only by renaming. That no other program changes the
        // file in place meanwhile is a documented condition of use.
        unsafe { Mmap::map(file) }.map(Self).map_err(Error::io("map", path))
    }

    /// Whether reads will be few and far apart, so that reading ahead from the disk would be wasted.
    pub fn expect_scattered_reads(&self, scattered: bool) {
        // Only a hint.
        #[cfg(unix)]
        let _ = self.0.advise(if scattered { memmap2::Advice::Random } else { memmap2::Advice::Normal });
    }
}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}
