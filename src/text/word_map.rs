//! Tables by word that keep up with a disk: a short word is its own key, so finding it takes no loop and no pointer.

use hashbrown::HashMap;

const KEY_BYTES: usize = 16;

/// A word as [`WordMap`] looks it up.
#[derive(Clone, Copy)]
pub(super) enum Word<'a> {
    /// Its bytes, zeros, and in the last byte its length.
    Short([u64; 2]),
    Long(&'a [u8]),
}

impl<'a> Word<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        if bytes.len() >= KEY_BYTES {
            return Self::Long(bytes);
        }
        let mut padded = [0; KEY_BYTES];
        padded[..bytes.len()].copy_from_slice(bytes);
        Self::short(u128::from_le_bytes(padded), bytes.len())
    }

    /// The first `len` bytes of `window`.
    #[inline(always)]
    fn short(window: u128, len: usize) -> Self {
        let key = window & ((1 << (8 * len)) - 1) | (len as u128) << (8 * (KEY_BYTES - 1));
        Self::Short([key as u64, (key >> 64) as u64])
    }

    pub fn spelling(self) -> String {
        match self {
            Self::Short([low, high]) => {
                let bytes = (u128::from(low) | u128::from(high) << 64).to_le_bytes();
                String::from_utf8_lossy(&bytes[..bytes[KEY_BYTES - 1].into()]).into_owned()
            }
            Self::Long(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        }
    }
}

/// Calls `visit` with each run of bytes between spaces.
#[inline(always)]
pub(super) fn each_word<'a>(text: &'a str, mut visit: impl FnMut(Word<'a>)) {
    const ONES: u128 = u128::MAX / 0xff;
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        let window = rest.first_chunk().map(|&bytes| u128::from_le_bytes(bytes));
        // The lowest set bit of this lies in the first byte that is a space.
        let spaces = window.map(|window| window ^ (ONES * 0x20)).map_or(0, |x| x.wrapping_sub(ONES) & !x & (ONES << 7));
        let (word, len) = match (window, spaces.trailing_zeros() as usize / 8) {
            (Some(window), len @ ..KEY_BYTES) => (Word::short(window, len), len),
            _ => {
                let len = memchr::memchr(b' ', rest).unwrap_or(rest.len());
                (Word::new(&rest[..len]), len)
            }
        };
        if len > 0 {
            visit(word);
        }
        rest = rest.get(len + 1..).unwrap_or_default();
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct WordMap<T> {
    short: HashMap<[u64; 2], T>,
    long: HashMap<Box<[u8]>, T>,
}

impl<T: Copy + Default> WordMap<T> {
    pub fn len(&self) -> usize {
        self.short.len() + self.long.len()
    }

    #[inline(always)]
    pub fn get(&self, word: Word) -> Option<T> {
        match word {
            Word::Short(key) => self.short.get(&key),
            Word::Long(bytes) => self.long.get(bytes),
        }
        .copied()
    }

    #[inline(always)]
    pub fn slot(&mut self, word: Word) -> &mut T {
        match word {
            Word::Short(key) => self.short.entry(key).or_default(),
            Word::Long(bytes) => self.long.entry_ref(bytes).or_default(),
        }
    }

    /// In no fixed order.
    pub fn iter(&self) -> impl Iterator<Item = (Word<'_>, T)> {
        let short = self.short.iter().map(|(&key, &value)| (Word::Short(key), value));
        short.chain(self.long.iter().map(|(bytes, &value)| (Word::Long(bytes), value)))
    }

    pub fn retain(&mut self, keep: impl Fn(T) -> bool) {
        self.short.retain(|_, value| keep(*value));
        self.long.retain(|_, value| keep(*value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn words_are_those_between_spaces(text in "([a!\0\né😀]{0,20} {0,2}){0,9}") {
            let (mut found, mut counts) = (Vec::new(), WordMap::<usize>::default());
            each_word(&text, |word| {
                found.push(word.spelling());
                *counts.slot(word) += 1;
            });
            assert_eq!(found, text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>());
            for word in &found {
                let count = found.iter().filter(|other| *other == word).count();
                assert_eq!(counts.get(Word::new(word.as_bytes())), Some(count));
            }
        }
    }
}
