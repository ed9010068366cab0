//! Turning a URL or a gzip file into a plain local file, which can be mapped.

use std::fs::{self, File};
use std::io::{BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;

use super::reader::{ReadEvent, is_packed};
use super::{Source, download};
use crate::cache;
use crate::error::{Error, Result};
use crate::fingerprint::fingerprint;

/// The most that is downloaded or unpacked; the largest published vector files have a quarter of it.
const MAX_FILE_BYTES: u64 = 64 << 30;

/// The file itself if it is local and plain, or else a copy in the cache, which is made once.
pub(crate) fn plain_file(source: &Source, listen: &mut dyn FnMut(ReadEvent)) -> Result<PathBuf> {
    let name = source.to_string();
    let path = match source {
        Source::BuiltIn => return Err(Error::Usage(format!("{name} are not a file"))),
        Source::Path(path) => path.clone(),
        Source::Url(url) => download::fetch(url, MAX_FILE_BYTES, listen)?,
    };
    // What is wrong with a file that cannot be read is for its reader to say.
    if is_packed(&path) { unpack(&path, &name, listen) } else { Ok(path) }
}

/// Each packed file has a folder in the cache, with one copy that is named after the state it was made from.
fn unpack(packed: &Path, name: &str, listen: &mut dyn FnMut(ReadEvent)) -> Result<PathBuf> {
    let describe = || Ok((fs::canonicalize(packed)?, File::open(packed)?, fs::metadata(packed)?));
    let (place, file, state) = describe().map_err(Error::io("read", packed))?;
    let folder = cache::subfolder("unpacked")?.join(fingerprint(place.as_os_str().as_encoded_bytes()));
    let path = folder.join(fingerprint(format!("{} {:?}", state.len(), state.modified().ok()).as_bytes()));
    if path.is_file() {
        listen(ReadEvent::Cached { url: name, path: &path });
        return Ok(path);
    }
    let stale = fs::read_dir(&folder).into_iter().flatten().flatten();
    // Names with a dot are being written. A copy that cannot be removed only takes up room.
    stale
        .filter(|old| !old.file_name().as_encoded_bytes().starts_with(b"."))
        .for_each(|old| drop(fs::remove_file(old.path())));

    let mut unpacker = MultiGzDecoder::new(BufReader::with_capacity(1 << 16, &file));
    download::save(&path, name, MAX_FILE_BYTES, &mut |chunk, _| {
        listen(ReadEvent::Unpacking { name, bytes: (&file).stream_position().unwrap_or(0), total: state.len() });
        unpacker.read(chunk).map_err(Error::io("unpack", packed))
    })?;
    listen(ReadEvent::Saved { path: &path });
    Ok(path)
}
