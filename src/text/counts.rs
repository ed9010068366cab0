//! Counting the tokens of a cleaned text of any length, on all threads and in bounded memory.

use rayon::prelude::*;

use super::Unit;
use super::word_map::{Word, WordMap, each_word};

/// Longer runs of bytes are not words.
const MAX_WORD_BYTES: usize = 100;
/// The pieces whose own counts exist at a time.
const PIECES_AT_ONCE: usize = 16;

/// Each character of `text` with its count, by code point.
pub(super) fn characters(text: &str) -> impl Iterator<Item = (char, u64)> {
    let count = |mut counts: Vec<u64>, piece: &str| {
        piece.chars().for_each(|character| *slot(&mut counts, character) += 1);
        counts
    };
    let add = |mut total: Vec<u64>, part: Vec<u64>| {
        total.resize(total.len().max(part.len()), 0);
        total.iter_mut().zip(part).for_each(|(total, count)| *total += count);
        total
    };
    let counts = Unit::Character.pieces(text).into_par_iter().fold(Vec::new, count).reduce(Vec::new, add);
    (0..).zip(counts).filter(|&(_, count)| count > 0).filter_map(|(code, count)| Some((char::from_u32(code)?, count)))
}

/// A character's place in a table by code point, which grows to hold it.
pub(super) fn slot<T: Clone + Default>(table: &mut Vec<T>, character: char) -> &mut T {
    if character as usize >= table.len() {
        table.resize(character as usize + 1, T::default());
    }
    &mut table[character as usize]
}

/// The words of `text` with their counts. Past `most` different ones the rarest are forgotten, and start anew if they
/// come again; that happens between pieces, so it does not depend on the threads.
pub(super) fn words(text: &str, most: usize) -> WordMap<u64> {
    let count = |piece: &&str| {
        let mut counts = WordMap::<u32>::default();
        each_word(piece, |word| match word {
            Word::Long(bytes) if bytes.len() > MAX_WORD_BYTES => {}
            _ => *counts.slot(word) += 1,
        });
        counts
    };
    let mut total = WordMap::<u64>::default();
    for pieces in Unit::Word.pieces(text).chunks(PIECES_AT_ONCE) {
        for counts in pieces.par_iter().map(count).collect::<Vec<_>>() {
            let (mut fewest, is_full) = (1, total.len() > most);
            while is_full && total.len() > most / 2 {
                fewest += fewest / 2 + 1;
                total.retain(|count| count >= fewest);
            }
            counts.iter().for_each(|(word, count)| *total.slot(word) += u64::from(count));
        }
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_rare_words_leaves_the_common_ones_exact() {
        let text: String = (0..600_000).map(|number| format!("the {number} ")).collect();
        let (bounded, all) = (words(&text, 1000), words(&text, usize::MAX));
        assert_eq!((bounded.get(Word::new(b"the")), all.len()), (Some(600_000), 600_001));
        assert!(bounded.len() < 250_000);
    }
}
