//! A text of any length as word numbers in a temporary file. Only its vocabulary is held in memory.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use hashbrown::HashMap;

use crate::error::{Error, Result};
use crate::vectors::is_separator;

pub(super) const END_OF_LINE: u32 = u32::MAX;
/// Stands for a word that is too rare to keep.
const DROPPED: u32 = u32::MAX - 1;
/// Longer runs of bytes are not words.
const MAX_WORD_BYTES: usize = 1000;
/// When so many different words are being counted, the rarest are forgotten.
const MOST_COUNTED: usize = 20_000_000;

/// Counts the words of a text that arrives in pieces.
#[derive(Debug)]
pub struct CorpusBuilder {
    /// Each word's number in the file, in the order of first sight.
    numbers: HashMap<Box<[u8]>, u32>,
    counts: Vec<u64>,
    most_counted: usize,
    file: BufWriter<File>,
    folder: PathBuf,
    entries: u64,
    is_in_line: bool,
}

impl CorpusBuilder {
    /// Keeps four bytes a word in `folder`, in a file without a name that vanishes however the program ends.
    pub fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(Error::io("create a temporary file in", folder))?;
        Ok(Self {
            numbers: HashMap::new(),
            counts: Vec::new(),
            most_counted: MOST_COUNTED,
            file: BufWriter::with_capacity(1 << 20, file),
            folder: folder.into(),
            entries: 0,
            is_in_line: false,
        })
    }

    /// Adds a piece that ends between words. Words are parted by ASCII white space, and no window crosses a `\n`.
    pub fn push(&mut self, text: &str) -> Result<()> {
        for piece in text.as_bytes().split_inclusive(|&byte| is_separator(byte)) {
            let word = piece.split_last().filter(|(last, _)| is_separator(**last)).map_or(piece, |(_, word)| word);
            if (1..=MAX_WORD_BYTES).contains(&word.len()) {
                let number = self.number(word)?;
                self.counts[number as usize] += 1;
                self.write(number)?;
            }
            if self.is_in_line && piece.ends_with(b"\n") {
                self.write(END_OF_LINE)?;
            }
        }
        Ok(())
    }

    fn number(&mut self, word: &[u8]) -> Result<u32> {
        if let Some(&number) = self.numbers.get(word) {
            return Ok(number);
        }
        if self.numbers.len() >= self.most_counted {
            self.forget_rarest();
        }
        let number = u32::try_from(self.counts.len()).ok().filter(|&number| number < DROPPED);
        let number = number.ok_or_else(|| Error::Data("the text has over four billion different words".into()))?;
        self.numbers.insert(word.into(), number);
        self.counts.push(0);
        Ok(number)
    }

    /// A forgotten word that comes again starts anew, under a new number.
    fn forget_rarest(&mut self) {
        let mut fewest = 1;
        while self.numbers.len() > self.most_counted / 4 * 3 {
            fewest += fewest / 2 + 1;
            self.numbers.retain(|_, number| self.counts[*number as usize] >= fewest);
        }
    }

    fn write(&mut self, entry: u32) -> Result<()> {
        (self.entries, self.is_in_line) = (self.entries + 1, entry != END_OF_LINE);
        self.file.write_all(&entry.to_ne_bytes()).map_err(|cause| write_failed(&self.folder, cause))
    }

    /// Keeps the words that occur at least `min_count` times, of which there must be two.
    pub fn finish(self, min_count: u64) -> Result<Corpus> {
        let Self { numbers, counts, file, folder, entries, .. } = self;
        let file = file.into_inner().map_err(|failure| write_failed(&folder, failure.into_error()))?;
        let mut kept: Vec<_> =
            numbers.into_iter().filter(|&(_, number)| counts[number as usize] >= min_count).collect();
        if kept.len() < 2 {
            return Err(Error::Data(format!(
                "the text is too short: fewer than two of its words occur model.min_count = {min_count} times; words \
                 are parted by spaces, and good vectors take millions"
            )));
        }
        kept.sort_unstable_by_key(|&(_, number)| (std::cmp::Reverse(counts[number as usize]), number));
        let mut ranks = vec![DROPPED; counts.len()];
        kept.iter().zip(0..).for_each(|(&(_, number), rank)| ranks[number as usize] = rank);
        let words = kept.into_iter().map(|(word, number)| (word, counts[number as usize])).collect();
        Ok(Corpus { words, tokens: counts.iter().sum(), ranks, file: Mutex::new(file), folder, entries })
    }
}

fn write_failed(folder: &Path, cause: io::Error) -> Error {
    Error::io("write a temporary file in", folder)(cause)
}

/// A text that is ready to train on.
#[derive(Debug)]
pub struct Corpus {
    /// With their counts, the most frequent first.
    pub(super) words: Vec<(Box<[u8]>, u64)>,
    tokens: u64,
    /// The place in `words` of each number in the file.
    ranks: Vec<u32>,
    file: Mutex<File>,
    folder: PathBuf,
    entries: u64,
}

impl Corpus {
    /// How many different words were kept.
    pub fn vocabulary(&self) -> usize {
        self.words.len()
    }

    /// The length of the text in words, the dropped ones included.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The text is cut into chunks, which threads take in a random order. Windows end with their chunk.
    pub(super) fn chunks(&self) -> u64 {
        self.entries.div_ceil(self.chunk_entries())
    }

    fn chunk_entries(&self) -> u64 {
        (self.entries / 2048).clamp(2048, 1 << 18)
    }

    /// Sets `words` to the ranks of a chunk's kept words, with [`END_OF_LINE`] between lines.
    pub(super) fn read(&self, chunk: u64, words: &mut Vec<u32>) -> Result<()> {
        let start = chunk * self.chunk_entries();
        words.resize(self.chunk_entries().min(self.entries - start) as usize, 0);
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let read = file.seek(SeekFrom::Start(4 * start)).and_then(|_| file.read_exact(bytemuck::cast_slice_mut(words)));
        drop(file);
        read.map_err(Error::io("read a temporary file in", &self.folder))?;
        words.retain_mut(|entry| {
            *entry = self.ranks.get(*entry as usize).copied().unwrap_or(END_OF_LINE);
            *entry != DROPPED
        });
        Ok(())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn corpus(pieces: &[&str], min_count: u64, most_counted: usize) -> Corpus {
        let mut builder = CorpusBuilder { most_counted, ..CorpusBuilder::new(&std::env::temp_dir()).unwrap() };
        pieces.iter().for_each(|piece| builder.push(piece).unwrap());
        builder.finish(min_count).unwrap()
    }

    fn kept_text(corpus: &Corpus) -> String {
        let mut ranks = Vec::new();
        corpus.read(0, &mut ranks).unwrap();
        let word = |rank: &u32| corpus.words.get(*rank as usize).map_or("|", |word| str::from_utf8(&word.0).unwrap());
        ranks.iter().map(word).collect()
    }

    #[test]
    fn rare_words_are_dropped_and_lines_kept_apart() {
        let corpus = corpus(&["a  b\tx ", "b\n\n \nb a", " y\n"], 2, MOST_COUNTED);
        assert_eq!(corpus.words, [(b"b"[..].into(), 3), (b"a"[..].into(), 2)]);
        assert_eq!((kept_text(&corpus).as_str(), corpus.tokens()), ("abb|ba|", 7));
    }

    #[test]
    fn a_full_vocabulary_forgets_its_rarest_words_and_counts_stay_true() {
        let corpus = corpus(&["a a b b x y z x x a"], 1, 4);
        assert_eq!(kept_text(&corpus), "aabbzxxa");
        assert_eq!(corpus.words.iter().map(|word| word.1).collect::<Vec<_>>(), [3, 2, 2, 1]);
    }
}
