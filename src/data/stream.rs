//! Reading text that need not fit in memory.

use std::io::Read;
use std::path::Path;

use super::Source;
use super::cleaned::Located;
use super::reader::{BUILT_IN, ReadEvent, Reader, open_unpacked};
use crate::error::{Error, Result};
use crate::text::{Encoding, PieceDecoder};

/// The most that is downloaded for streaming.
pub(super) const MAX_DOWNLOAD_BYTES: u64 = 1 << 40;
const PIECE_BYTES: usize = 1 << 20;

impl Reader<'_> {
    /// Hands all the text of `source` to `visit`, in pieces that end between words. A file's encoding is told from its
    /// start, and bytes that break it later become U+FFFD, as one bad byte should not end an hour's reading.
    pub fn stream(&mut self, source: &Source, visit: &mut dyn FnMut(String) -> Result<()>) -> Result<()> {
        match self.locate(source)? {
            Located { place: None, .. } => visit(BUILT_IN.to_owned()),
            located => {
                self.stream_files(&located, &mut |text, is_last| visit(if is_last { text + "\n" } else { text }))
            }
        }
    }

    /// `visit` also learns whether a piece is the last of its file.
    pub(super) fn stream_files(
        &mut self,
        Located { source, place, files }: &Located,
        visit: &mut dyn FnMut(String, bool) -> Result<()>,
    ) -> Result<()> {
        let in_folder = place.as_deref().is_some_and(Path::is_dir);
        for file in files {
            let name = if in_folder { file.display().to_string() } else { source.to_string() };
            match self.stream_file(file, &name, visit)? {
                Some(reason) if in_folder => (self.listen)(ReadEvent::Skipped { reason: &reason }),
                Some(reason) => return Err(Error::Data(reason)),
                None => {}
            }
        }
        Ok(())
    }

    /// Returns why not, if the file is not text.
    fn stream_file(
        &mut self,
        path: &Path,
        name: &str,
        visit: &mut dyn FnMut(String, bool) -> Result<()>,
    ) -> Result<Option<String>> {
        let (mut file, action) = open_unpacked(path)?;
        let mut next_bytes = || {
            let mut bytes = Vec::new();
            file.by_ref().take(PIECE_BYTES as u64).read_to_end(&mut bytes).map_err(Error::io(action, path))?;
            Ok(bytes)
        };
        let mut bytes = next_bytes()?;
        let mut decoder = match PieceDecoder::new(&bytes, bytes.len() < PIECE_BYTES, self.encoding) {
            Ok(decoder) => decoder,
            Err(why) => return Ok(Some(format!("{name} {why}"))),
        };
        let (encoding, mut text) = (decoder.encoding, String::new());
        if encoding != Encoding::UTF_8 {
            (self.listen)(ReadEvent::Decoded { name, encoding });
        }
        while bytes.len() == PIECE_BYTES {
            decoder.decode(&bytes, false, &mut text);
            let last_space = text.rfind(|character: char| character.is_ascii_whitespace());
            let unfinished_word = text.split_off(last_space.map_or(text.len(), |at| at + 1));
            visit(std::mem::replace(&mut text, unfinished_word), false)?;
            bytes = next_bytes()?;
        }
        decoder.decode(&bytes, true, &mut text);
        if decoder.has_repaired {
            (self.listen)(ReadEvent::Repaired { name, encoding });
        }
        visit(text, true).map(|()| None)
    }
}
