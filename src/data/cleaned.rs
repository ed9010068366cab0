//! A language model's text of any length, read and cleaned.

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::Serialize;

use super::reader::{Reader, empty, is_packed};
use super::spool::{Bytes, SMALL_BYTES, Spool};
use super::stream::MAX_DOWNLOAD_BYTES;
use super::{Parts, ReadEvent, Source, SplitSettings, download};
use crate::error::Result;
use crate::text::{TextSettings, Tokenizer, Unit, WordRules};

/// About the most that gzip shrinks ordinary text.
const PACKING: u64 = 4;
/// What is read before the threads clean it.
const BATCH_BYTES: usize = 16 << 20;

/// How text becomes ids.
#[derive(Serialize)]
pub(crate) struct Preparation<'a> {
    pub text: &'a TextSettings,
    pub words: Option<&'a WordRules>,
    pub split: &'a SplitSettings,
}

/// The text for training, and those that are given for validation and testing.
pub(crate) struct Cleaned {
    main: Bytes,
    given: [Option<Bytes>; 2],
    pub unit: Unit,
}

impl Cleaned {
    pub fn parts(&self, split: &SplitSettings) -> Parts<&str> {
        split.split(self.unit, as_text(&self.main), self.given.each_ref().map(|part| part.as_ref().map(as_text)))
    }
}

pub(super) fn as_text(cleaned: &Bytes) -> &str {
    str::from_utf8(cleaned).expect("it was written from strings")
}

/// In the order of [`Cleaned`].
type Sources<'a> = (Located<'a>, [Option<Located<'a>>; 2]);

/// A source's files on this machine.
pub(super) struct Located<'a> {
    pub source: &'a Source,
    /// The file, the folder or the download; `None` for the built-in text.
    pub place: Option<PathBuf>,
    pub files: Vec<PathBuf>,
}

impl Located<'_> {
    /// Whether it is too long to be read whole. What is wrong with a file is for its reader to say.
    pub fn is_large(&self) -> bool {
        let size =
            |file: &PathBuf| file.metadata().map_or(0, |own| own.len()) * if is_packed(file) { PACKING } else { 1 };
        self.files.iter().map(size).sum::<u64>() > SMALL_BYTES as u64
    }
}

impl Reader<'_> {
    pub(crate) fn cleaned(&mut self, sources: &Parts<Option<Source>>, preparation: &Preparation) -> Result<Cleaned> {
        let sources = self.locate_parts(sources)?;
        self.clean_parts(sources, preparation, None)
    }

    pub(super) fn locate_parts<'a>(
        &mut self,
        Parts { train, valid, test }: &'a Parts<Option<Source>>,
    ) -> Result<Sources<'a>> {
        let main = self.locate(train.as_ref().unwrap_or(&Source::BuiltIn))?;
        let mut locate = |source: &'a Option<Source>| source.as_ref().map(|source| self.locate(source)).transpose();
        Ok((main, [locate(valid)?, locate(test)?]))
    }

    /// Without a `unit`, the training text's start decides it.
    pub(super) fn clean_parts(
        &mut self,
        (main, [valid, test]): Sources,
        &Preparation { text, words, .. }: &Preparation,
        unit: Option<Unit>,
    ) -> Result<Cleaned> {
        let unit_of = |start: &str| unit.or(words.map(|words| words.unit_of(start))).unwrap_or_default();
        let (main, tokenizer) = self.clean(&main, |start| Tokenizer::new(text, words, unit_of(start)))?;
        let mut clean =
            |part: Option<Located>| part.map(|part| Ok(self.clean(&part, |_| Ok(tokenizer.clone()))?.0)).transpose();
        let given: Result<_> = clean(valid).and_then(|valid| Ok([valid, clean(test)?]));
        Ok(Cleaned { main, given: given?, unit: tokenizer.unit })
    }

    pub(super) fn locate<'a>(&mut self, source: &'a Source) -> Result<Located<'a>> {
        let place = match source {
            Source::BuiltIn => None,
            Source::Path(path) => Some(path.clone()),
            Source::Url(url) => Some(download::fetch(url, MAX_DOWNLOAD_BYTES, self.listen)?),
        };
        let files = match &place {
            Some(folder) if folder.is_dir() => self.files_in(folder)?,
            file => Vec::from_iter(file.clone()),
        };
        Ok(Located { source, place, files })
    }

    /// What [`Self::read`] would give, cleaned by the tokenizer that `choose` picks for its start.
    pub(super) fn clean(
        &mut self,
        located: &Located,
        choose: impl Fn(&str) -> Result<Tokenizer>,
    ) -> Result<(Bytes, Tokenizer)> {
        if !located.is_large() {
            let text = self.read_located(located)?;
            let tokenizer = choose(&text)?;
            return Ok((Bytes::Held(tokenizer.clean(text).into_bytes()), tokenizer));
        }
        let (name, in_folder) = (located.source.to_string(), located.place.as_deref().is_some_and(Path::is_dir));
        (self.listen)(ReadEvent::Noted { note: &format!("preparing {name}") });
        let mut batch =
            Batch { pieces: Vec::new(), bytes: 0, last: None, tokenizer: None, spool: Spool::default(), choose };
        self.stream_files(located, &mut |piece, is_last| {
            batch.push(piece)?;
            let lacks_line_end = is_last && in_folder && !matches!(batch.last, None | Some('\n' | '\r'));
            if lacks_line_end { batch.push("\n".into()) } else { Ok(()) }
        })?;
        batch.flush()?;
        Ok((batch.spool.finish()?, batch.tokenizer.ok_or_else(|| empty(&name))?))
    }
}

struct Batch<F> {
    pieces: Vec<String>,
    bytes: usize,
    /// The latest character.
    last: Option<char>,
    /// Chosen with the first pieces.
    tokenizer: Option<Tokenizer>,
    choose: F,
    spool: Spool,
}

impl<F: Fn(&str) -> Result<Tokenizer>> Batch<F> {
    fn push(&mut self, mut piece: String) -> Result<()> {
        let ends_a_line_twice = self.last == Some('\r') && piece.starts_with('\n');
        self.last = piece.chars().next_back().or(self.last);
        if ends_a_line_twice {
            piece.remove(0);
        }
        self.bytes += piece.len();
        self.pieces.push(piece);
        if self.bytes >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if std::mem::take(&mut self.bytes) == 0 {
            return Ok(());
        }
        let tokenizer = self.tokenizer.take().map_or_else(|| (self.choose)(&self.pieces.concat()), Ok)?;
        let cleaned: Vec<String> = self.pieces.par_drain(..).map(|piece| tokenizer.clean(piece)).collect();
        self.tokenizer = Some(tokenizer);
        cleaned.iter().try_for_each(|piece| self.spool.push(piece.as_bytes()))
    }
}
