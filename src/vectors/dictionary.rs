//! Finding a word's row. The words stay in the file, as bytes, so that no two merge and no row shifts.

use std::hash::BuildHasher;
use std::ops::Range;

use hashbrown::DefaultHashBuilder;

use super::Parsed;
use crate::backend::cpu::words::prefetch;

pub(super) const MAX_WORDS: usize = i32::MAX as usize;
const LENGTH_BITS: u32 = 24;

/// Where each word lies in the file: its start, then its length in the lowest bits.
#[derive(Debug, Default)]
pub(super) struct Spans(Vec<u64>);

impl Spans {
    pub fn push(&mut self, word: Range<usize>) -> Parsed<()> {
        let (start, length, number) = (word.start as u64, word.len() as u64, self.0.len() + 1);
        if length >> LENGTH_BITS != 0 {
            return Err(format!("word {number} is {length} bytes long, and the limit is 16 MiB"));
        }
        if start.leading_zeros() < LENGTH_BITS || number > MAX_WORDS || self.0.try_reserve(1).is_err() {
            return Err(format!("word {number} is past the limit of 1 TiB, of 2^31 words or of the memory"));
        }
        self.0.push(start << LENGTH_BITS | length);
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, row: usize) -> Range<usize> {
        let start = (self.0[row] >> LENGTH_BITS) as usize;
        start..start + (self.0[row] & ((1 << LENGTH_BITS) - 1)) as usize
    }
}

/// A hash table with linear probing. It is not a library's, since filling it in batches is faster, and
/// filling it is most of the time it takes to open a file.
#[derive(Debug)]
pub(super) struct Dictionary {
    pub spans: Spans,
    /// Zero, or a row plus one under `row_mask` and above it bits of the word's hash. At most half are taken.
    slots: Vec<u32>,
    row_mask: u32,
    hasher: DefaultHashBuilder,
}

impl Dictionary {
    /// Of a word that occurs twice, the first row counts.
    pub fn new(bytes: &[u8], spans: Spans) -> Parsed<Self> {
        const BATCH: usize = 64;
        let words = spans.len();
        let slots =
            bytemuck::try_zeroed_vec(2 * words + 1).map_err(|()| format!("its {words} words do not fit in memory"))?;
        let row_mask = ((words as u64 + 1).next_power_of_two() - 1) as u32;
        let mut dictionary = Self { spans, slots, row_mask, hasher: DefaultHashBuilder::default() };
        for start in (0..words).step_by(BATCH) {
            let (rows, mut hashes) = (start..words.min(start + BATCH), [0; BATCH]);
            for (row, hash) in rows.clone().zip(&mut hashes) {
                *hash = dictionary.hasher.hash_one(&bytes[dictionary.spans.get(row)]);
                // The cache misses of a batch overlap here, where no branch waits for them.
                prefetch(&dictionary.slots[dictionary.first_slot(*hash)]);
            }
            for (row, hash) in rows.zip(hashes) {
                if let Err(free) = dictionary.probe(bytes, &bytes[dictionary.spans.get(row)], hash) {
                    dictionary.slots[free] = hash as u32 & !row_mask | (row as u32 + 1);
                }
            }
        }
        Ok(dictionary)
    }

    pub fn find(&self, bytes: &[u8], word: &[u8]) -> Option<usize> {
        self.probe(bytes, word, self.hasher.hash_one(word)).ok()
    }

    /// Speeds up a later `find`.
    pub fn prefetch(&self, word: &[u8]) {
        prefetch(&self.slots[self.first_slot(self.hasher.hash_one(word))]);
    }

    fn first_slot(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.slots.len() as u128) >> 64) as usize
    }

    /// The word's row, or else the free slot where it belongs.
    #[inline]
    fn probe(&self, bytes: &[u8], word: &[u8], hash: u64) -> Result<usize, usize> {
        let mut at = self.first_slot(hash);
        while self.slots[at] != 0 {
            let row = (self.slots[at] & self.row_mask) as usize - 1;
            if (self.slots[at] ^ hash as u32) & !self.row_mask == 0 && bytes[self.spans.get(row)] == *word {
                return Ok(row);
            }
            at = if at + 1 == self.slots.len() { 0 } else { at + 1 };
        }
        Err(at)
    }
}
