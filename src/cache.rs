//! Where files that can be made again are kept: downloads, unpacked files, indexes and compiled kernels.

use std::path::PathBuf;

use crate::error::{Error, Result};

/// `REFRAIN_CACHE`, or else `refrain` in the user's cache folder.
pub(crate) fn folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("REFRAIN_CACHE").map(PathBuf::from).filter(|path| !path.as_os_str().is_empty());
    chosen.or_else(|| Some(dirs::cache_dir()?.join("refrain")))
}

/// The part of the cache called `name`, which may not exist yet.
pub(crate) fn subfolder(name: &str) -> Result<PathBuf> {
    Ok(folder().ok_or_else(|| Error::Data("there is no cache folder; set REFRAIN_CACHE".into()))?.join(name))
}
