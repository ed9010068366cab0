//! Numbering the word and character n-grams of cleaned texts, and weighing them.
//!
//! An n-gram is known by a 64-bit hash of its bytes. Stored models hold those hashes, so they can never change.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use hashbrown::HashMap;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::sparse::{Entry, Sparse};
use super::values::Values;
use crate::backend::comm::even_part;
use crate::data::Texts;
use crate::error::{Error, Result, check_setting};

/// A binary search costs about as much as putting this many n-grams into a hash table.
const ENTRIES_PER_SEARCH: usize = 32;
const LONGEST_NGRAM: usize = 16;
/// Each thread's counts are merged by one, so many threads gain nothing.
const MOST_COUNTING_THREADS: usize = 8;

/// What an n-gram's entry in a text's vector is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Weighting {
    /// 1.
    Binary,
    /// How often it occurs in the text.
    Count,
    /// `(1 + ln count) * (1 + ln((1 + texts) / (1 + texts with it)))`, scaled so that the vector has length 1, and so
    /// that words and characters weigh the same.
    TfIdf,
}

/// Which n-grams stand for a text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FeatureSettings {
    /// The fewest words in a word n-gram.
    pub min_words: usize,
    /// The most; 0 leaves word n-grams out.
    pub max_words: usize,
    /// The fewest characters in an n-gram inside a word, counting a space on each side of it.
    pub min_characters: usize,
    /// The most; 0 leaves character n-grams out.
    pub max_characters: usize,
    /// An n-gram in fewer training texts than this is ignored.
    pub min_count: u32,
    /// Only this many of the commonest are kept; 0 sets no limit.
    pub most: usize,
    /// What their entries are.
    pub weighting: Weighting,
}

/// Refuses a range of n-gram lengths, called `SECTION.min_UNIT` and `SECTION.max_UNIT`, that is neither off nor usable.
pub(super) fn check_lengths(section: &str, unit: &str, [min, max]: [usize; 2]) -> Result<()> {
    check_setting(&format!("{section}.max_{unit}"), max, 0..=LONGEST_NGRAM)?;
    check_setting(&format!("{section}.min_{unit}"), min, 1..=if max == 0 { LONGEST_NGRAM } else { max })
}

impl FeatureSettings {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        check_lengths("features", "words", [self.min_words, self.max_words])?;
        check_lengths("features", "characters", [self.min_characters, self.max_characters])?;
        if self.max_words + self.max_characters == 0 {
            return Err(Error::Usage("features.max_words and features.max_characters cannot both be 0".into()));
        }
        check_setting("features.min_count", self.min_count, 1..=u32::MAX)
    }

    /// Appends the hashes. A word's is its FNV-1a, and a longer n-gram's is [`joined`] from those.
    fn hash_words(&self, cleaned: &str, hashes: &mut Vec<u64>) {
        if self.max_words == 0 || cleaned.is_empty() {
            return;
        }
        let start = hashes.len();
        hashes.resize(start + 1 + cleaned.bytes().filter(|&byte| byte == b' ').count(), FNV_START);
        let (mut word, mut hash) = (start, FNV_START);
        // Without a branch, as one at the end of each word would cost more than hashing it.
        for byte in cleaned.bytes() {
            word += usize::from(byte == b' ');
            hash = std::hint::select_unpredictable(byte == b' ', FNV_START, hash_on(hash, &[byte]));
            hashes[word] = hash;
        }
        let (words, mut shorter, mut first_wanted) = (word + 1 - start, start, start);
        for length in 2..=self.max_words.min(words) {
            let longer = hashes.len();
            for at in 0..=words - length {
                hashes.push(joined(hashes[shorter + at], hashes[start + at + length - 1]));
            }
            (shorter, first_wanted) = (longer, if length <= self.min_words { longer } else { first_wanted });
        }
        hashes.drain(start..if words < self.min_words { hashes.len() } else { first_wanted });
    }

    /// Appends the FNV-1a of a line break, which no word holds, and each n-gram's characters.
    fn hash_characters(&self, cleaned: &str, hashes: &mut Vec<u64>) {
        let (start, mut open) = (hash_on(FNV_START, b"\n"), [0; LONGEST_NGRAM]);
        for word in words(cleaned).take_while(|_| self.max_characters > 0) {
            for (before, character) in [' '].into_iter().chain(word.chars()).chain([' ']).enumerate() {
                let (bytes, lengths) = (&mut [0; 4], self.max_characters.min(before + 1));
                let character = character.encode_utf8(bytes).as_bytes();
                // `open[n]` is the hash of the n + 1 characters that end here.
                for n in (0..lengths).rev() {
                    open[n] = hash_on(n.checked_sub(1).map_or(start, |shorter| open[shorter]), character);
                }
                hashes.extend(open[..lengths].iter().skip(self.min_characters - 1));
            }
        }
    }
}

const FNV_START: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x0100_0000_01b3;

fn hash_on(hash: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(hash, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME))
}

fn joined(ngram: u64, next_word: u64) -> u64 {
    (ngram.rotate_left(32) ^ FNV_START).wrapping_mul(FNV_PRIME).wrapping_add(next_word)
}

pub(super) fn words(cleaned: &str) -> impl Iterator<Item = &str> {
    cleaned.split_ascii_whitespace()
}

/// The n-grams that a model knows.
#[derive(Clone, Debug)]
pub(crate) struct Features {
    pub settings: FeatureSettings,
    /// By id. In the order of their values, so that common ones are spread evenly over the threads that own rows.
    pub hashes: Values<u64>,
    /// The inverse document frequencies, by id; empty unless they are used.
    pub rarities: Values<f32>,
    index: Arc<Index>,
}

/// A few texts are done with binary searches before a hash table would be built.
#[derive(Debug, Default)]
struct Index {
    searches: AtomicUsize,
    ids: OnceLock<HashMap<u64, u32>>,
}

impl Features {
    pub fn fit(settings: &FeatureSettings, texts: &Texts) -> Result<Self> {
        let mut kept: Vec<(u64, u32)> = count_texts(settings, texts).map(|(hash, [count, _])| (hash, count)).collect();
        kept.retain(|&(_, count)| count >= settings.min_count);
        if (1..kept.len()).contains(&settings.most) {
            kept.select_nth_unstable_by_key(settings.most, |&(hash, count)| (Reverse(count), hash));
            kept.truncate(settings.most);
        }
        if kept.is_empty() {
            return Err(Error::Data(format!(
                "after cleaning, no word occurs in {} of the training texts; check the text column, the [text] \
                 settings and min_count",
                settings.min_count
            )));
        }
        kept.par_sort_unstable_by_key(|&(hash, _)| hash);
        let rarity = |&(_, count): &(u64, u32)| 1.0 + ((1 + texts.len()) as f32 / (1.0 + count as f32)).ln();
        let rarities = if settings.weighting == Weighting::TfIdf { kept.iter().map(rarity).collect() } else { vec![] };
        Self::new(settings, Vec::from_iter(kept.into_iter().map(|(hash, _)| hash)).into(), rarities.into())
    }

    pub fn new(settings: &FeatureSettings, hashes: Values<u64>, rarities: Values<f32>) -> Result<Self> {
        if rarities.len() != if settings.weighting == Weighting::TfIdf { hashes.len() } else { 0 } {
            return Err(Error::Data("its n-grams do not fit the weighting".into()));
        }
        Ok(Self { settings: settings.clone(), index: Arc::default(), hashes, rarities })
    }

    pub fn len(&self) -> usize {
        self.hashes.len()
    }

    /// Fills an empty list. With counts, an n-gram has an entry of 1 each time, and words come before characters.
    pub(super) fn encode(&self, text: &str, entries: &mut Vec<Entry>) {
        let mut hashes = Vec::with_capacity(text.len());
        for hash in [FeatureSettings::hash_words, FeatureSettings::hash_characters] {
            let start = entries.len();
            // Hashed first, so that the cache misses of the look-ups overlap.
            hash(&self.settings, text, &mut hashes);
            let entry = |id: u32| Entry { id, weight: 1.0 };
            match self.ids(hashes.len()) {
                Some(ids) => entries.extend(hashes.drain(..).filter_map(|hash| ids.get(&hash).copied()).map(entry)),
                None => entries.extend(
                    hashes.drain(..).flat_map(|hash| self.hashes.binary_search(&hash)).map(|id| entry(id as u32)),
                ),
            }
            self.weigh(entries, start);
        }
    }

    pub fn encode_all(&self, texts: &Texts) -> Sparse {
        Sparse::from_fn(texts.len(), |row, entries| self.encode(texts.get(row), entries))
    }

    /// The hash table, once so many `more` look-ups make it pay.
    fn ids(&self, more: usize) -> Option<&HashMap<u64, u32>> {
        let Index { searches, ids } = &*self.index;
        let pays = || searches.fetch_add(more, Relaxed) + more > self.len() / ENTRIES_PER_SEARCH;
        ids.get().or_else(|| pays().then(|| ids.get_or_init(|| self.hashes.iter().copied().zip(0..).collect())))
    }

    /// Merges and weighs the entries from `start` on.
    fn weigh(&self, entries: &mut Vec<Entry>, start: usize) {
        let FeatureSettings { weighting, max_words, max_characters, .. } = self.settings;
        if weighting == Weighting::Count || entries.len() == start {
            return;
        }
        let mut ids: Vec<u32> = entries.drain(start..).map(|entry| entry.id).collect();
        ids.sort_unstable();
        let rarities = &*self.rarities;
        let weight = |same: &[u32]| match (weighting, same.len()) {
            (Weighting::TfIdf, 1) => rarities[same[0] as usize],
            (Weighting::TfIdf, count) => rarities[same[0] as usize] * (1.0 + (count as f32).ln()),
            _ => 1.0,
        };
        entries.extend(ids.chunk_by(u32::eq).map(|same| Entry { id: same[0], weight: weight(same) }));
        if weighting == Weighting::TfIdf {
            let kinds = if max_words.min(max_characters) > 0 { 2.0 } else { 1.0 };
            let length = (kinds * entries[start..].iter().map(|entry| entry.weight.powi(2)).sum::<f32>()).sqrt();
            entries[start..].iter_mut().for_each(|entry| entry.weight /= length);
        }
    }
}

/// Each n-gram with the number of texts that have it, and the last of them.
fn count_texts(settings: &FeatureSettings, texts: &Texts) -> impl Iterator<Item = (u64, [u32; 2])> {
    let parts = rayon::current_num_threads().min(MOST_COUNTING_THREADS);
    let count = |part| {
        let (mut counts, mut hashes) = (HashMap::<u64, [u32; 2]>::new(), Vec::new());
        for row in even_part(&(0..texts.len()), part, parts) {
            settings.hash_words(texts.get(row), &mut hashes);
            settings.hash_characters(texts.get(row), &mut hashes);
            for hash in hashes.drain(..) {
                let [count, last] = counts.entry(hash).or_insert([0, u32::MAX]);
                *count += u32::from(std::mem::replace(last, row as u32) != row as u32);
            }
        }
        counts
    };
    let merge = |mut all: HashMap<u64, [u32; 2]>, more: HashMap<u64, [u32; 2]>| {
        more.into_iter().for_each(|(hash, [count, _])| all.entry(hash).or_default()[0] += count);
        all
    };
    (0..parts).into_par_iter().map(count).reduce_with(merge).unwrap_or_default().into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings([min_words, max_words, min_characters, max_characters]: [usize; 4]) -> FeatureSettings {
        let weighting = Weighting::TfIdf;
        FeatureSettings { min_words, max_words, min_characters, max_characters, min_count: 1, most: 0, weighting }
    }

    fn sorted(ngrams: &[&str]) -> Vec<u64> {
        let whole = |text: &str| hash_on(FNV_START, text.as_bytes());
        let hash = |ngram: &&str| match ngram.starts_with('\n') {
            true => whole(ngram),
            false => ngram.split(' ').map(whole).reduce(joined).unwrap(),
        };
        let mut hashes: Vec<u64> = ngrams.iter().map(hash).collect();
        hashes.sort_unstable();
        hashes
    }

    #[test]
    fn ngrams_are_cut_at_words_and_characters() {
        assert_eq!(hash_on(FNV_START, b"a"), 0xaf63_dc4c_8601_ec8c);
        let fit = |lengths, text| Features::fit(&settings(lengths), &Texts::from_iter([text])).unwrap().hashes.to_vec();
        assert_eq!(fit([2, 3, 1, 0], "a b c d"), sorted(&["a b", "b c", "c d", "a b c", "b c d"]));
        assert_eq!(fit([1, 3, 1, 0], "ab ba"), sorted(&["ab", "ba", "ab ba"]));
        assert_eq!(fit([3, 3, 3, 3], "a b"), sorted(&["\n a ", "\n b "]));
        assert_eq!(fit([1, 1, 3, 4], "é猫 x"), sorted(&["é猫", "x", "\n é猫", "\né猫 ", "\n é猫 ", "\n x "]));
    }

    #[test]
    fn searching_and_hashing_find_the_same_ids() {
        let all: String = (0..3000).map(|word| format!("w{word} ")).collect();
        let features = Features::fit(&settings([1, 1, 1, 0]), &Texts::from_iter([all.trim_end()])).unwrap();
        let encode = |text| features.encode_all(&Texts::from_iter([text])).row(0).to_vec();
        let searched = encode("w7 new w2999 w0");
        assert!(searched.len() == 3 && features.index.ids.get().is_none());
        assert!(encode(all.trim_end()).len() == 3000 && features.index.ids.get().is_some());
        assert_eq!(encode("w7 new w2999 w0"), searched);
    }

    #[test]
    fn the_commonest_are_kept_and_weighed_as_documented() {
        let texts = Texts::from_iter(["a b rare rare rare", "a b", "a c", "c a b"]);
        let features = Features::fit(&FeatureSettings { most: 2, ..settings([1, 1, 1, 0]) }, &texts).unwrap();
        assert_eq!(*features.hashes, sorted(&["a", "b"]));
        let encoded = features.encode_all(&Texts::from_iter(["b a new b"]));
        let mut weights: Vec<f32> = encoded.row(0).iter().map(|entry| entry.weight).collect();
        weights.sort_by(f32::total_cmp);
        let b = (1.0 + 2f32.ln()) * (1.0 + 1.25f32.ln());
        approx::assert_relative_eq!(weights[..], [1.0 / b.hypot(1.0), b / b.hypot(1.0)][..], epsilon = 1e-6);
    }
}
