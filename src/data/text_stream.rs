//! Reading texts to classify, as they arrive and in bounded memory.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use indicatif::HumanBytes;

use super::columns::Wanted;
use super::labelled::refuse_packed;
use super::layout::Layout;
use super::reader::{ReadEvent, Reader, unpacked};
use super::records::Cursor;
use super::stream::MAX_DOWNLOAD_BYTES;
use super::{Columns, Source, Texts, download};
use crate::error::{Error, Result};
use crate::text::{Encoding, PieceDecoder};

const READ_BYTES: usize = 1 << 16;
/// How much is gathered before its rows are handed on, while more keeps coming.
const PIECE_BYTES: usize = 1 << 20;
const CHUNK_ROWS: usize = 8192;
const MAX_ROW_BYTES: usize = 64 << 20;
/// A writer that is silent for this long is waiting for an answer.
const PAUSE: Duration = Duration::from_millis(2);

impl Reader<'_> {
    /// Hands the text of each row of `input`, or of standard input, to `each`: in order, some thousands at a time.
    pub(crate) fn stream_rows(
        &mut self,
        input: Option<&Source>,
        columns: &Columns,
        each: &mut dyn FnMut(&Texts) -> Result<()>,
    ) -> Result<()> {
        let name = &input.map_or("standard input".into(), Source::to_string);
        refuse_packed(name)?;
        let mut arrivals = match input {
            None => Arrivals::start(io::stdin(), true),
            Some(Source::Path(file)) if !file.is_dir() => Arrivals::open(file)?,
            Some(Source::Url(url)) => Arrivals::open(&download::fetch(url, MAX_DOWNLOAD_BYTES, self.listen)?)?,
            Some(_) => return Err(Error::Usage(format!("{name} is not a file; pass a table, or one text a line"))),
        };
        let mut bytes = Vec::new();
        let mut is_all = arrivals.gather(&mut bytes).map_err(Error::io("read", name))?;
        let mut decoder =
            PieceDecoder::new(&bytes, is_all, self.encoding).map_err(|why| Error::Data(format!("{name} {why}")))?;
        let encoding = decoder.encoding;
        if encoding != Encoding::UTF_8 {
            (self.listen)(ReadEvent::Decoded { name, encoding });
        }

        let (wanted, mut layout) = (Wanted { name, columns, needs_labels: false }, None);
        let (mut pending, mut line, mut chunk) = (String::new(), 1, Texts::default());
        loop {
            decoder.decode(&bytes, is_all, &mut pending);
            let mut cursor = Cursor { rest: &pending, line, is_all };
            let note = &mut |note: &str| (self.listen)(ReadEvent::Noted { note });
            if layout.is_none()
                && (is_all
                    || cursor.filled_lines().next().is_some()
                    || pending.len() > PIECE_BYTES && pending.trim().is_empty())
            {
                layout = Some(Layout::of(cursor, wanted, note)?);
            }
            let read = layout.as_mut().map_or(Ok(()), |layout| {
                layout.read(&mut cursor, wanted, note, &mut |row| {
                    chunk.push(row.text);
                    if chunk.len() == CHUNK_ROWS { each(&std::mem::take(&mut chunk)) } else { Ok(()) }
                })
            });
            // The rows before a bad one still get their answers.
            if !chunk.is_empty() {
                each(&std::mem::take(&mut chunk))?;
            }
            read?;
            line = cursor.line;
            pending.drain(..pending.len() - cursor.rest.len());
            if pending.len() > MAX_ROW_BYTES {
                let limit = HumanBytes(MAX_ROW_BYTES as u64);
                return Err(Error::Data(format!(
                    "line {line} of {name} starts a row of over {limit}, or a quote that never ends"
                )));
            }
            if is_all {
                break;
            }
            is_all = arrivals.gather(&mut bytes).map_err(Error::io("read", name))?;
        }
        if decoder.has_repaired {
            (self.listen)(ReadEvent::Repaired { name, encoding });
        }
        Ok(())
    }
}

/// Bytes from a thread that reads and unpacks ahead, which also lets us see whether more are waiting.
struct Arrivals {
    pieces: Receiver<io::Result<Vec<u8>>>,
    /// A pipe or a terminal.
    is_live: bool,
}

impl Arrivals {
    fn open(path: &Path) -> Result<Self> {
        Ok(Self::start(File::open(path).map_err(Error::io("read", path))?, !path.is_file()))
    }

    fn start(input: impl Read + Send + 'static, is_live: bool) -> Self {
        let (sender, pieces) = sync_channel(PIECE_BYTES / READ_BYTES);
        // It is not joined, as it may be waiting for input that nobody needs any more.
        std::thread::spawn(move || {
            let forward = || {
                let ((mut input, _), mut buffer) = (unpacked(input)?, vec![0; READ_BYTES]);
                loop {
                    match input.read(&mut buffer) {
                        Ok(count) if count == 0 || sender.send(Ok(buffer[..count].to_vec())).is_err() => return Ok(()),
                        Err(cause) if cause.kind() != ErrorKind::Interrupted => return Err(cause),
                        _ => {}
                    }
                }
            };
            forward().or_else(|cause| sender.send(Err(cause))).ok();
        });
        Self { pieces, is_live }
    }

    /// Waits for some bytes, and replaces `bytes` with them and those right behind. Returns whether they are the last.
    fn gather(&mut self, bytes: &mut Vec<u8>) -> io::Result<bool> {
        bytes.clear();
        while bytes.len() < PIECE_BYTES {
            let patience = if self.is_live && !bytes.is_empty() { PAUSE } else { Duration::MAX };
            match self.pieces.recv_timeout(patience) {
                Ok(piece) => bytes.extend(piece?),
                Err(stop) => return Ok(stop == std::sync::mpsc::RecvTimeoutError::Disconnected),
            }
        }
        Ok(false)
    }
}
