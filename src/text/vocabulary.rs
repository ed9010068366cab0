//! The tokens that a model knows.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::word_map::{Word, WordMap, each_word};
use super::{Unit, WordRules, counts};

pub(super) const UNKNOWN_TOKEN: &str = "<unk>";
/// So many different words can always be counted at once.
const COUNTED_WORDS: usize = 1 << 20;

/// Numbers the characters or the words of a text, commonest first, after [`Vocabulary::UNKNOWN`].
///
/// ```
/// let vocabulary = refrain::text::Vocabulary::fit("añoño");
/// assert_eq!(vocabulary.encode("ña?"), [2, 3, 0]);
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Stored")]
pub struct Vocabulary {
    unit: Unit,
    start: u32,
    tokens: Vec<String>,
    /// By code point, up to the highest one known.
    #[serde(skip)]
    characters: Vec<u32>,
    #[serde(skip)]
    words: WordMap<u32>,
}

#[derive(Deserialize)]
struct Stored {
    #[serde(default)]
    unit: Unit,
    start: u32,
    tokens: Vec<String>,
}

impl Vocabulary {
    /// The id of every token that the vocabulary lacks.
    pub const UNKNOWN: u32 = 0;

    /// The characters of `text`.
    pub fn fit(text: &str) -> Self {
        Self::empty(Unit::Character).extended(text, None)
    }

    pub(crate) fn empty(unit: Unit) -> Self {
        let tokens = vec![UNKNOWN_TOKEN.into()];
        Self { unit, start: Self::UNKNOWN, tokens, characters: Vec::new(), words: WordMap::default() }
    }

    /// Adds the new tokens of cleaned `text`, as far as the `rules` for words allow. The known ones keep their ids.
    pub(crate) fn extended(mut self, text: &str, rules: Option<&WordRules>) -> Self {
        let max_size = rules.map_or(usize::MAX, |rules| rules.max_size);
        let mut new: Vec<(String, u64)> = match self.unit {
            Unit::Character => counts::characters(text).map(|(character, count)| (character.into(), count)).collect(),
            Unit::Word | Unit::Given => {
                let counts = counts::words(text, max_size.saturating_mul(4).max(COUNTED_WORDS));
                let is_cut_already = counts.get(Word::new(UNKNOWN_TOKEN.as_bytes())).is_some();
                // Only words that can get a place are spelled out.
                let mut all: Vec<_> = counts.iter().map(|(_, count)| Reverse(count)).collect();
                let last_place = if max_size < all.len() { all.select_nth_unstable(max_size).1.0 } else { 1 };
                let fewest = rules.filter(|_| !is_cut_already).map_or(1, |rules| rules.min_count).max(last_place);
                counts
                    .iter()
                    .filter(|&(_, count)| count >= fewest)
                    .map(|(word, count)| (word.spelling(), count))
                    .collect()
            }
        };
        new.retain(|(token, _)| token != UNKNOWN_TOKEN && self.id(token).is_none());
        new.sort_unstable_by(|a, b| (Reverse(a.1), &a.0).cmp(&(Reverse(b.1), &b.0)));
        new.into_iter().take(max_size.saturating_sub(self.size())).for_each(|(token, _)| self.push(token));
        if self.start == Self::UNKNOWN {
            self.start = self.id("\n").unwrap_or(u32::from(self.size() > 1));
        }
        self
    }

    /// What its tokens are.
    pub fn unit(&self) -> Unit {
        self.unit
    }

    /// How many ids there are, the unknown one included.
    pub fn size(&self) -> usize {
        self.tokens.len()
    }

    /// The token that is taken to precede a text: the line break, or else the commonest one.
    pub fn start(&self) -> u32 {
        self.start
    }

    /// One id for each character, or for each word between spaces.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::with_capacity(self.unit.count(text));
        match self.unit {
            Unit::Character => {
                ids.extend(text.chars().map(|own| self.characters.get(own as usize).copied().unwrap_or(Self::UNKNOWN)));
            }
            Unit::Word | Unit::Given => each_word(text, |word| ids.push(self.words.get(word).unwrap_or(Self::UNKNOWN))),
        }
        ids
    }

    /// The text of an id.
    pub fn token(&self, id: u32) -> &str {
        self.tokens.get(id as usize).map_or(UNKNOWN_TOKEN, String::as_str)
    }

    fn id(&self, token: &str) -> Option<u32> {
        self.encode(token).pop().filter(|&id| id != Self::UNKNOWN)
    }

    fn push(&mut self, token: String) {
        let slot = match (self.unit, token.parse()) {
            (Unit::Character, Ok(character)) => counts::slot(&mut self.characters, character),
            _ => self.words.slot(Word::new(token.as_bytes())),
        };
        *slot = self.tokens.len() as u32;
        self.tokens.push(token);
    }
}

impl TryFrom<Stored> for Vocabulary {
    type Error = String;

    fn try_from(Stored { unit, start, tokens }: Stored) -> Result<Self, String> {
        if tokens.first().is_none_or(|first| first != UNKNOWN_TOKEN) || start as usize >= tokens.len() {
            return Err(format!("the tokens must begin with {UNKNOWN_TOKEN} and include the start token"));
        }
        let mut vocabulary = Self { start, ..Self::empty(unit) };
        for token in tokens.into_iter().skip(1) {
            if vocabulary.encode(&token) != [Self::UNKNOWN] || token == UNKNOWN_TOKEN {
                return Err(format!("the token {token:?} is repeated or is not one of the {}", unit.plural()));
            }
            vocabulary.push(token);
        }
        Ok(vocabulary)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_stored_vocabulary_spells_its_text(text: String) {
            let fitted = Vocabulary::fit(&text);
            let stored: Vocabulary = serde_json::from_str(&serde_json::to_string(&fitted).unwrap()).unwrap();
            assert_eq!(stored, fitted);
            assert_eq!(fitted.encode(&text).iter().map(|&id| stored.token(id)).collect::<String>(), text);
        }
    }

    #[test]
    fn extending_keeps_ids_and_the_start() {
        let extended = Vocabulary::fit("abb").extended("c\n\na", None);
        assert_eq!((extended.encode("ba\ncd"), extended.start()), (vec![1, 2, 3, 4, 0], 1));
    }

    #[test]
    fn words_are_cut_off_by_count_and_by_size() {
        let fit = |text: &str, min_count, max_size| {
            let rules = WordRules { min_count, max_size, ..crate::text::tokenizer::tests::RULES };
            Vocabulary::empty(Unit::Word).extended(text, Some(&rules))
        };
        let text = "c b a b a extraordinarily-long extraordinarily-long b ";
        assert_eq!(fit(text, 2, 9).encode(text), [0, 1, 2, 1, 2, 3, 3, 1]);
        assert_eq!(fit(text, 1, 3).tokens, ["<unk>", "b", "a"]);
        let marked = fit("b <unk> a b \n ", 2, 9);
        assert_eq!((marked.encode("<unk> a b z"), marked.token(marked.start())), (vec![0, 3, 1, 0], "\n"));
        assert_eq!(serde_json::from_str::<Vocabulary>(&serde_json::to_string(&marked).unwrap()).unwrap(), marked);
    }

    #[test]
    fn damaged_token_lists_are_refused() {
        for tokens in [r#"[]"#, r#"["a", "b"]"#, r#"["<unk>"]"#, r#"["<unk>", "a", "a"]"#, r#"["<unk>", "ab"]"#] {
            assert!(serde_json::from_str::<Vocabulary>(&format!(r#"{{"start": 1, "tokens": {tokens}}}"#)).is_err());
        }
    }
}
