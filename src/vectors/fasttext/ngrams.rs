//! Cutting words into character n-grams, and hashing them into buckets.

const HASH_START: u32 = 2_166_136_261;

/// FNV-1a, but on sign-extended bytes: the published models were trained where C's `char` is signed.
fn hash_on(hash: u32, byte: u8) -> u32 {
    (hash ^ byte as i8 as u32).wrapping_mul(16_777_619)
}

pub(super) fn hash(word: &[u8]) -> u32 {
    word.iter().copied().fold(HASH_START, hash_on)
}

/// Whether fastText ends a word at this byte.
pub(crate) fn is_separator(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r' | 0)
}

/// Which n-grams a model has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ngrams {
    pub shortest: usize,
    pub longest: usize,
    pub buckets: u32,
}

impl Ngrams {
    /// Visits the bucket of each n-gram of `<word>`, by start and then by length. A lone `<` or `>` is none.
    pub fn for_each_bucket(self, word: &[u8], mut visit: impl FnMut(u32)) {
        let end = word.len() + 2;
        let byte = |at: usize| if at == 0 { b'<' } else { word.get(at - 1).copied().unwrap_or(b'>') };
        let starts_character = |at: usize| byte(at) & 0xc0 != 0x80;
        for start in (0..end).filter(|&start| self.buckets > 0 && starts_character(start)) {
            let (mut hash, mut characters) = (HASH_START, 0);
            for at in start..end {
                if characters == self.longest {
                    break;
                }
                hash = hash_on(hash, byte(at));
                if starts_character(at + 1) {
                    characters += 1;
                    if characters >= self.shortest && (characters > 1 || (start > 0 && at + 1 < end)) {
                        visit(hash % self.buckets);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn buckets(word: &str, shortest: usize, longest: usize) -> Vec<u32> {
        let mut all = Vec::new();
        Ngrams { shortest, longest, buckets: 2_000_000 }.for_each_bucket(word.as_bytes(), |bucket| all.push(bucket));
        all
    }

    #[test]
    fn ngrams_are_cut_at_characters_and_leave_out_lone_marks() {
        let expected = ["<é", "é", "é猫", "猫", "猫>"].map(|ngram| hash(ngram.as_bytes()) % 2_000_000);
        assert_eq!(buckets("é猫", 1, 2), expected);
        assert!(buckets("cat", 0, 0).is_empty());
    }
}
