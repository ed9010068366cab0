//! A language model's data as token ids. A long text is prepared once, into a file of the cache, and then mapped.
//!
//! In memory and in that file alike, the ids of the three parts come first, and then the cleaned text of the test part.
//! The file goes on with its [`Index`] as JSON, and the length of that.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use atomic_write_file::AtomicWriteFile;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::cleaned::{Located, as_text};
use super::spool::{self, Bytes, SMALL_BYTES, Spool};
use super::{Ids, Parts, Preparation, ReadEvent, Reader, Source};
use crate::backend::comm::Replicas;
use crate::error::{Error, Result};
use crate::fingerprint::fingerprint;
use crate::text::{Tokenizer, Vocabulary};
use crate::vectors::Mapped;

/// The pieces whose ids are in memory at a time.
const PIECES_AT_ONCE: usize = 8;

/// The vocabulary that there is before the text is read.
pub(crate) enum Known {
    Nothing,
    /// The training part adds to it.
    Start(Vocabulary),
    All(Vocabulary),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Layout {
    /// The bytes of an id.
    width: usize,
    lengths: Parts<usize>,
    text_bytes: usize,
    /// Of each part after cleaning.
    sha256: Parts<String>,
    /// A fingerprint of the vocabulary.
    numbering: String,
}

impl Layout {
    fn id_bytes(&self) -> usize {
        let Parts { train, valid, test } = self.lengths;
        train.saturating_add(valid).saturating_add(test).saturating_mul(self.width)
    }
}

#[derive(Serialize, Deserialize)]
struct Index {
    /// A fingerprint of the names, sizes and times of the files that it was made from.
    state: String,
    /// A fingerprint of the vocabulary that it started from.
    known: String,
    layout: Layout,
    vocabulary: Vocabulary,
}

/// The three parts as ids.
#[derive(Clone, Debug)]
pub(crate) struct Tokens {
    bytes: Arc<Bytes>,
    layout: Layout,
    /// Its file in the cache.
    path: Option<PathBuf>,
}

/// What another rank needs to get the same [`Tokens`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Whereabouts {
    layout: Layout,
    path: Option<String>,
}

fn json_fingerprint(value: &impl Serialize) -> String {
    fingerprint(&serde_json::to_vec(value).expect("settings are plain data"))
}

impl Reader<'_> {
    /// The parts that have no source are cut from the training text.
    pub(crate) fn tokens(
        &mut self,
        sources: &Parts<Option<Source>>,
        preparation: &Preparation,
        known: Known,
    ) -> Result<(Tokens, Vocabulary)> {
        let sources = self.locate_parts(sources)?;
        let (is_complete, known) = match known {
            Known::Nothing => (false, None),
            Known::Start(vocabulary) => (false, Some(vocabulary)),
            Known::All(vocabulary) => (true, Some(vocabulary)),
        };
        let entry = self.cache_entry([Some(&sources.0), sources.1[0].as_ref(), sources.1[1].as_ref()], preparation)?;
        let known_sha256 = json_fingerprint(&(is_complete, &known));
        if let Some((path, state)) = &entry
            && let Some((tokens, index)) = Tokens::open(path).filter(|(_, index)| index.state == *state)
            && (index.known == known_sha256 || (is_complete && known.as_ref() == Some(&index.vocabulary)))
        {
            (self.listen)(ReadEvent::Cached { url: &sources.0.source.to_string(), path });
            return Ok((tokens, index.vocabulary));
        }

        let cleaned = self.clean_parts(sources, preparation, known.as_ref().map(Vocabulary::unit))?;
        let (parts, known) =
            (cleaned.parts(preparation.split), known.unwrap_or_else(|| Vocabulary::empty(cleaned.unit)));
        let (vocabulary, sha256) = rayon::join(
            || if is_complete { known } else { known.extended(parts.train, preparation.words) },
            || parts.map(|part| fingerprint(part.as_bytes())),
        );
        let Some((path, state)) = entry else { return Ok((Tokens::spooled(&parts, sha256, &vocabulary)?, vocabulary)) };

        let mut file = AtomicWriteFile::options().read(true).open(&path).map_err(Error::io("write", &path))?;
        let mut write = |bytes: &[u8]| file.write_all(bytes).map_err(Error::io("write", &path));
        let layout = encode(&parts, sha256, &vocabulary, &mut write)?;
        let index = Index { state, known: known_sha256, layout, vocabulary };
        let json = serde_json::to_vec(&index).expect("an index is plain data");
        write(&json).and_then(|()| write(&(json.len() as u64).to_le_bytes()))?;
        // Mapped before it gets its name, under which another process may put a file of its own.
        let bytes = Bytes::Mapped(Mapped::of(file.as_file(), &path)?).into();
        file.commit().map_err(Error::io("write", &path))?;
        (self.listen)(ReadEvent::Saved { path: &path });
        Ok((Tokens { bytes, layout: index.layout, path: Some(path) }, index.vocabulary))
    }

    /// All of `source` as the test part.
    pub(crate) fn test_tokens(&mut self, source: &Source, tokenizer: &Tokenizer, known: &Vocabulary) -> Result<Tokens> {
        let located = self.locate(source)?;
        Tokens::to_test(as_text(&self.clean(&located, |_| Ok(tokenizer.clone()))?.0), known)
    }

    /// The file for these sources and settings, and the state that it must have been made from. Short texts have none,
    /// and nor have those with a part that cannot be told from its files' sizes and times.
    fn cache_entry(
        &self,
        parts: [Option<&Located>; 3],
        preparation: &Preparation,
    ) -> Result<Option<(PathBuf, String)>> {
        let all = || parts.iter().flatten();
        let has_files = |part: &&Located| part.place.is_some() && part.files.iter().all(|file| file.is_file());
        if !all().any(|part| part.is_large()) || !all().all(has_files) {
            return Ok(None);
        }
        let places = parts.map(|part| part.map(|part| format!("{:?}", part.place.as_deref().map(Path::canonicalize))));
        let name = json_fingerprint(&(places, preparation, self.encoding.map(|encoding| encoding.to_string())));
        let describe = |file: &PathBuf| {
            format!("{:?}", (file.file_name(), file.metadata().map(|own| (own.len(), own.modified()))))
        };
        let files: Vec<String> = all().flat_map(|part| part.files.iter().map(describe)).collect();
        Ok(Some((spool::folder()?.join(name), json_fingerprint(&(env!("CARGO_PKG_VERSION"), files)))))
    }
}

/// Hands the ids and the test text to `write`.
fn encode(
    parts: &Parts<&str>,
    sha256: Parts<String>,
    vocabulary: &Vocabulary,
    write: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<Layout> {
    let width = Ids::width_for(vocabulary.size());
    let mut encode_part = |part: &str| -> Result<usize> {
        let mut bytes = 0;
        for pieces in vocabulary.unit().pieces(part).chunks(PIECES_AT_ONCE) {
            let packed: Vec<_> = pieces.par_iter().map(|piece| Ids::pack(vocabulary.encode(piece), width)).collect();
            packed.iter().try_for_each(|ids| write(ids).map(|()| bytes += ids.len()))?;
        }
        Ok(bytes / width)
    };
    let lengths =
        Parts { train: encode_part(parts.train)?, valid: encode_part(parts.valid)?, test: encode_part(parts.test)? };
    write(parts.test.as_bytes())?;
    Ok(Layout { width, lengths, text_bytes: parts.test.len(), sha256, numbering: json_fingerprint(vocabulary) })
}

impl Tokens {
    /// Cleaned `text` as the test part.
    pub fn to_test(text: &str, vocabulary: &Vocabulary) -> Result<Self> {
        Self::spooled(&Parts { test: text, ..Parts::default() }, Parts::default(), vocabulary)
    }

    fn spooled(parts: &Parts<&str>, sha256: Parts<String>, vocabulary: &Vocabulary) -> Result<Self> {
        let mut spool = Spool::default();
        let layout = encode(parts, sha256, vocabulary, &mut |bytes| spool.push(bytes))?;
        Ok(Self { bytes: spool.finish()?.into(), layout, path: None })
    }

    /// `None` if the file is missing or is not whole; it is then made again.
    fn open(path: &Path) -> Option<(Self, Index)> {
        let bytes = Mapped::open(path).ok()?;
        let (rest, &index_bytes) = bytes.split_last_chunk()?;
        let (content, index) = rest.split_at(rest.len().checked_sub(u64::from_le_bytes(index_bytes).try_into().ok()?)?);
        let index: Index = serde_json::from_slice(index).ok()?;
        let layout = index.layout.clone();
        let fits = layout.id_bytes().checked_add(layout.text_bytes) == Some(content.len());
        (fits && layout.width == Ids::width_for(index.vocabulary.size()))
            .then(|| (Self { bytes: Bytes::Mapped(bytes).into(), layout, path: Some(path.into()) }, index))
    }

    pub fn parts(&self) -> Parts<Ids<'_>> {
        let mut end = 0;
        self.layout.lengths.map(|&length| {
            end += length;
            Ids::packed(&self.bytes, self.layout.width, end - length..end)
        })
    }

    pub fn sha256(&self) -> &Parts<String> {
        &self.layout.sha256
    }

    /// The cleaned text of the test part.
    pub fn test_text(&self) -> &[u8] {
        &self.bytes[self.layout.id_bytes()..][..self.layout.text_bytes]
    }

    pub fn whereabouts(&self) -> Whereabouts {
        Whereabouts { layout: self.layout.clone(), path: self.path.as_ref().map(|path| path.to_string_lossy().into()) }
    }

    /// The ids of rank 0, which alone has its `own`. A rank that can see its file in the cache maps that too; the
    /// others are sent the ids piece by piece.
    pub fn share(own: Option<Self>, Whereabouts { layout, path }: Whereabouts, replicas: &Replicas) -> Result<Self> {
        let is_same = |(tokens, _): &(Self, Index)| tokens.layout == layout;
        let own = own.or_else(|| Self::open(path?.as_ref()).filter(is_same).map(|(tokens, _)| tokens));
        let ([any_lacks], mut spool) = (replicas.any([own.is_none()])?, Spool::default());
        for start in (0..if any_lacks { layout.id_bytes() } else { 0 }).step_by(SMALL_BYTES) {
            let piece = |own: &Self| own.bytes[start..layout.id_bytes().min(start + SMALL_BYTES)].to_vec();
            let sent =
                replicas.broadcast(own.as_ref().filter(|_| replicas.rank() == 0).map(piece).unwrap_or_default())?;
            own.as_ref().map_or_else(|| spool.push(&sent), |_| Ok(()))?;
        }
        own.map_or_else(
            || Ok(Self { bytes: spool.finish()?.into(), layout: Layout { text_bytes: 0, ..layout }, path: None }),
            Ok,
        )
    }
}
