//! Reading a [`Source`] as text.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use indicatif::HumanBytes;
use walkdir::{DirEntry, WalkDir};

use super::Source;
use super::cleaned::Located;
use crate::error::{Error, Result};
use crate::text::{self, Encoding};

/// The most text that one source may hold, once unpacked.
pub const MAX_TEXT_BYTES: u64 = 1 << 30;

pub(super) const BUILT_IN: &str = include_str!(concat!(env!("OUT_DIR"), "/corpus.txt"));
pub(super) const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// What a [`Reader`] is doing.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are explained with their variants")]
pub enum ReadEvent<'a> {
    /// So many `bytes` of `url` have arrived, out of `total` if the server says.
    Downloading { url: &'a str, bytes: u64, total: Option<u64> },
    /// So many `bytes` of the `total` of the gzip file called `name` have been unpacked into the cache.
    Unpacking { name: &'a str, bytes: u64, total: u64 },
    /// The download or unpacking is complete, and kept at `path`.
    Saved { path: &'a Path },
    /// An earlier download or unpacked copy of `url` is used.
    Cached { url: &'a str, path: &'a Path },
    /// The file called `name` was not UTF-8.
    Decoded { name: &'a str, encoding: Encoding },
    /// The file called `name` has bytes that its `encoding` does not allow, which were replaced.
    Repaired { name: &'a str, encoding: Encoding },
    /// A file in a folder or some rows were left out; the `reason` names them.
    Skipped { reason: &'a str },
    /// Something about the layout of the data was worked out, and the `note` says what.
    Noted { note: &'a str },
}

/// Reads text from files, folders and URLs.
pub struct Reader<'a> {
    /// The encoding of files without a byte-order mark; detected if `None`.
    pub encoding: Option<Encoding>,
    /// Picks folders inside a folder to leave out, beside the hidden ones.
    pub leave_out: fn(&Path) -> bool,
    /// Hears of downloads, encodings and skipped files.
    pub listen: &'a mut dyn FnMut(ReadEvent),
}

impl Reader<'_> {
    /// All the text of `source`, which is not empty. A folder's files are joined in the order of their paths.
    pub fn read(&mut self, source: &Source) -> Result<String> {
        let located = self.locate(source)?;
        self.read_located(&located)
    }

    pub(super) fn read_located(&mut self, Located { source, place, files }: &Located) -> Result<String> {
        let name = source.to_string();
        let text = match place {
            None => BUILT_IN.to_owned(),
            Some(folder) if folder.is_dir() => self.read_folder(files, &name)?,
            Some(file) => self.decode(&read_bytes(file, &name, MAX_TEXT_BYTES)?, &name)?,
        };
        if text.trim().is_empty() { Err(empty(&name)) } else { Ok(text) }
    }

    /// In the order of their paths.
    pub(super) fn files_in(&mut self, folder: &Path) -> Result<Vec<PathBuf>> {
        let (name, leave_out) = (folder.display().to_string(), self.leave_out);
        let is_hidden = |entry: &DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
        let wanted = |entry: &DirEntry| entry.depth() == 0 || !(is_hidden(entry) || leave_out(entry.path()));
        let mut files = Vec::new();
        for entry in WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(wanted) {
            let entry = match entry {
                Ok(entry) => entry,
                Err(broken) if broken.path().is_some_and(|path| path != folder && path.is_symlink()) => {
                    (self.listen)(ReadEvent::Skipped { reason: &format!("a link that cannot be followed: {broken}") });
                    continue;
                }
                Err(cause) => return Err(Error::Data(format!("cannot read the folder {name}: {cause}"))),
            };
            if entry.file_type().is_file() {
                files.push(entry.into_path());
            }
        }
        Ok(files)
    }

    fn read_folder(&mut self, files: &[PathBuf], name: &str) -> Result<String> {
        let mut joined = String::new();
        for file in files {
            let bytes = read_bytes(file, name, MAX_TEXT_BYTES.saturating_sub(joined.len() as u64))?;
            match self.decode(&bytes, &file.display().to_string()) {
                Ok(text) => joined.push_str(&text),
                Err(reason) => (self.listen)(ReadEvent::Skipped { reason: &reason.to_string() }),
            }
            if !joined.is_empty() && !joined.ends_with(['\n', '\r']) {
                joined.push('\n');
            }
        }
        Ok(joined)
    }

    fn decode(&mut self, bytes: &[u8], name: &str) -> Result<String> {
        let (text, encoding) =
            text::decode(bytes, self.encoding).map_err(|why| Error::Data(format!("{name} {why}")))?;
        if encoding != Encoding::UTF_8 {
            (self.listen)(ReadEvent::Decoded { name, encoding });
        }
        Ok(text)
    }
}

/// The content of a file, unpacked if it is gzip. Past `limit` bytes, the source called `name` is too large.
pub(super) fn read_bytes(path: &Path, name: &str, limit: u64) -> Result<Vec<u8>> {
    if path.metadata().map_err(Error::io("read", path))?.len() > limit {
        return Err(too_large(name, MAX_TEXT_BYTES));
    }
    let ((file, action), mut bytes) = (open_unpacked(path)?, Vec::new());
    file.take(limit + 1).read_to_end(&mut bytes).map_err(Error::io(action, path))?;
    if bytes.len() as u64 > limit { Err(too_large(name, MAX_TEXT_BYTES)) } else { Ok(bytes) }
}

/// A reader that unpacks the file if it is gzip, and the verb for its errors.
pub(super) fn open_unpacked(path: &Path) -> Result<(Box<dyn Read>, &'static str)> {
    File::open(path).and_then(unpacked).map_err(Error::io("read", path))
}

/// As [`open_unpacked`], for what is open already.
pub(super) fn unpacked(input: impl Read + 'static) -> io::Result<(Box<dyn Read>, &'static str)> {
    let mut file = BufReader::with_capacity(1 << 16, input);
    let is_gzip = file.fill_buf()?.starts_with(GZIP_MAGIC);
    Ok(if is_gzip { (Box::new(MultiGzDecoder::new(file)), "unpack") } else { (Box::new(file), "read") })
}

/// Whether this is a gzip file. A pipe is not looked at, as that would use up its start.
pub(super) fn is_packed(path: &Path) -> bool {
    let mut start = [0; GZIP_MAGIC.len()];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == GZIP_MAGIC
}

pub(super) fn empty(name: &str) -> Error {
    Error::Data(format!("{name} is empty: it holds no text"))
}

pub(super) fn too_large(name: impl Display, limit: u64) -> Error {
    Error::Data(format!("{name} is too large: the limit is {}", HumanBytes(limit)))
}
