//! Fetching a URL into the user's cache folder.

use std::fmt::Display;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use atomic_write_file::AtomicWriteFile;

use super::reader::{ReadEvent, too_large};
use super::source::without_secrets;
use crate::error::{Error, Result};
use crate::fingerprint::fingerprint;
use crate::http;

/// How long a server may stay silent.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) fn cache_path(url: &str) -> Result<PathBuf> {
    Ok(crate::cache::subfolder("downloads")?.join(fingerprint(url.as_bytes())))
}

/// The local copy of `url`, which may have `limit` bytes. A download that fails leaves none.
pub(super) fn fetch(url: &str, limit: u64, listen: &mut dyn FnMut(ReadEvent)) -> Result<PathBuf> {
    let (path, shown) = (cache_path(url)?, without_secrets(url));
    if path.is_file() {
        listen(ReadEvent::Cached { url: &shown, path: &path });
        return Ok(path);
    }
    let failed = |cause: &dyn Display| Error::Data(format!("cannot download {shown}: {cause}"));
    let body = http::client(http::tls(), PATIENCE)
        .build()
        .new_agent()
        .get(url)
        .call()
        .map_err(|cause| failed(&cause))?
        .into_body();
    let total = body.content_length();
    if total.is_some_and(|total| total > limit) {
        return Err(too_large(&shown, limit));
    }
    let mut body = body.into_reader();
    save(&path, &shown, limit, &mut |chunk, bytes| {
        listen(ReadEvent::Downloading { url: &shown, bytes, total });
        body.read(chunk).map_err(|cause| failed(&cause))
    })?;
    listen(ReadEvent::Saved { path: &path });
    Ok(path)
}

/// Writes all or nothing of the source called `name`. `read` fills a chunk, given how many bytes came before.
pub(super) fn save(
    path: &Path,
    name: &str,
    limit: u64,
    read: &mut dyn FnMut(&mut [u8], u64) -> Result<usize>,
) -> Result<()> {
    let folder = path.parent().expect("the path ends in two names");
    fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
    let mut file = AtomicWriteFile::open(path).map_err(Error::io("write", path))?;
    let (mut chunk, mut bytes) = (vec![0; 1 << 18], 0);
    while bytes <= limit {
        let count = read(&mut chunk, bytes)?;
        if count == 0 {
            return file.commit().map_err(Error::io("write", path));
        }
        file.write_all(&chunk[..count]).map_err(Error::io("write", path))?;
        bytes += count as u64;
    }
    Err(too_large(name, limit))
}
