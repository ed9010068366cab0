//! What a language model's tokens are, and the cleaned text in which they are counted and looked up.
//!
//! In cleaned text for a model of words, every token is followed by one space, and a line's end is the token `\n`.

use serde::{Deserialize, Serialize};

use super::vocabulary::UNKNOWN_TOKEN;
use super::{Cleaner, Cleaning, Numbers, TextSettings};
use crate::error::{Result, check_setting};

/// How much of a text's start tells whether it is tokenised.
const SAMPLE_BYTES: usize = 256 << 10;

/// What one token of a language model is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unit {
    /// A Unicode character.
    #[default]
    Character,
    /// A word that is left after cleaning.
    Word,
    /// Whatever stands between white space, or the end of a line.
    Given,
}

impl Unit {
    /// For people: `characters` or `words`.
    pub fn plural(self) -> &'static str {
        if self == Self::Character { "characters" } else { "words" }
    }

    /// The tokens of cleaned `text`.
    pub(crate) fn count(self, text: &str) -> usize {
        match self {
            Self::Character => text.chars().count(),
            _ => memchr::memchr_iter(b' ', text.as_bytes()).count(),
        }
    }

    /// Where the last `count` tokens of cleaned `text` begin.
    pub(crate) fn start_of_last(self, text: &str, count: usize) -> usize {
        match self {
            Self::Character => text.char_indices().rev().take(count).last().map_or(text.len(), |(at, _)| at),
            _ => memchr::memrchr_iter(b' ', text.as_bytes()).nth(count).map_or(0, |space| space + 1),
        }
    }

    /// Cleaned `text` in pieces of whole tokens, for threads to share.
    pub(crate) fn pieces(self, mut text: &str) -> Vec<&str> {
        const PIECE_BYTES: usize = 2 << 20;
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let end = text.ceil_char_boundary(PIECE_BYTES);
            let rest_of_word = || text[end..].find(' ').map_or(text.len() - end, |space| space + 1);
            let (piece, rest) = text.split_at(end + if self == Self::Character { 0 } else { rest_of_word() });
            pieces.push(piece);
            text = rest;
        }
        pieces
    }
}

/// Whether a text is already cut into tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tokenised {
    /// It is if `<unk>` occurs near its start, as in Penn Treebank and WikiText.
    Auto,
    /// It is read as it is.
    Yes,
    /// It is cleaned.
    No,
}

/// How a language model's text becomes words, and which of them it knows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WordRules {
    /// Tokenised text is only cut at white space, and has a token for each line's end. The next four keys then rest.
    pub tokenised: Tokenised,
    /// Changes to lower case.
    pub lowercase: bool,
    /// Keeps punctuation and other special characters, as tokens of their own.
    pub punctuation: bool,
    /// What becomes of numbers.
    pub numbers: Numbers,
    /// The end of a line is a token.
    pub line_ends: bool,
    /// Words that occur less often are unknown, unless the text has marked its own rare words with `<unk>`.
    pub min_count: u64,
    /// The most tokens that are known, the unknown one included.
    pub max_size: usize,
}

impl WordRules {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        check_setting("words.min_count", self.min_count, 1..=1 << 40)?;
        check_setting("words.max_size", self.max_size, 2..=10_000_000)
    }

    /// The unit of a training text with this `start`.
    pub(crate) fn unit_of(&self, start: &str) -> Unit {
        let marks_rare_words = || start[..start.floor_char_boundary(SAMPLE_BYTES)].contains(UNKNOWN_TOKEN);
        match self.tokenised {
            Tokenised::Yes => Unit::Given,
            Tokenised::Auto if marks_rare_words() => Unit::Given,
            _ => Unit::Word,
        }
    }
}

/// Cleans text for a language model.
#[derive(Clone, Debug)]
pub(crate) struct Tokenizer {
    pub unit: Unit,
    text: TextSettings,
    /// For [`Unit::Word`].
    cleaner: Option<Cleaner>,
    line_ends: bool,
}

impl Tokenizer {
    pub fn new(text: &TextSettings, words: Option<&WordRules>, unit: Unit) -> Result<Self> {
        let words = words.filter(|_| unit == Unit::Word);
        let cleaner = words.map(|&WordRules { lowercase, punctuation, numbers, .. }| {
            let (drop_punctuation, drop_symbols) = (!punctuation, !punctuation);
            // Markup can span lines, and so the pieces in which a long text arrives.
            let steps = Cleaning {
                drop_html: false,
                lowercase,
                numbers,
                drop_punctuation,
                drop_symbols,
                ..Cleaning::default()
            };
            Cleaner::with_replacements(&steps, Vec::new())
        });
        let line_ends = words.is_none_or(|words| words.line_ends);
        Ok(Self { unit, text: text.clone(), cleaner: cleaner.transpose()?, line_ends })
    }

    /// Pieces that end between words, and not within `\r\n`, can be cleaned one by one.
    pub fn clean(&self, text: String) -> String {
        let text = self.text.clean(text);
        if self.unit == Unit::Character {
            return text;
        }
        let mut cleaned = String::with_capacity(text.len() + text.len() / 8);
        if !self.line_ends {
            self.push_words(&text, &mut cleaned);
            return cleaned;
        }
        for line in text.split_inclusive('\n') {
            self.push_words(line, &mut cleaned);
            if line.ends_with('\n') {
                cleaned.push_str("\n ");
            }
        }
        cleaned
    }

    fn push_words(&self, text: &str, cleaned: &mut String) {
        let Some(cleaner) = &self.cleaner else {
            return text.split_ascii_whitespace().for_each(|word| cleaned.extend([word, " "]));
        };
        let before = cleaned.len();
        cleaner.clean(text, cleaned);
        if cleaned.len() > before {
            cleaned.push(' ');
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub const RULES: WordRules = WordRules {
        tokenised: Tokenised::Auto,
        lowercase: true,
        punctuation: false,
        numbers: Numbers::Drop,
        line_ends: false,
        min_count: 1,
        max_size: 100,
    };

    fn cleaned(rules: WordRules, text: &str) -> String {
        Tokenizer::new(&TextSettings::default(), Some(&rules), rules.unit_of(text)).unwrap().clean(text.into())
    }

    #[test]
    fn prose_loses_special_characters_and_numbers_but_not_stop_words() {
        let text = "It’s the Café--at 221,\r\n$3.50!";
        assert_eq!(cleaned(RULES, text), "it's the café at ");
        let keeping =
            WordRules { lowercase: false, punctuation: true, numbers: Numbers::Mask, line_ends: true, ..RULES };
        assert_eq!(cleaned(keeping, text), "It's the Café - - at 0 , \n $ 0 ! ");
    }

    #[test]
    fn tokenised_text_is_read_as_it_is() {
        let text = " mr. <unk>  paid $ N \n\n U.S.";
        assert_eq!(cleaned(RULES, text), "mr. <unk> paid $ N \n \n U.S. ");
        assert_eq!(cleaned(WordRules { tokenised: Tokenised::No, ..RULES }, text), "mr unk paid n u s ");
        assert_eq!(cleaned(WordRules { tokenised: Tokenised::Yes, ..RULES }, "A, 1"), "A, 1 ");
    }

    #[test]
    fn pieces_hold_whole_tokens() {
        let text = "é北京 ab ".repeat(500_000);
        for unit in [Unit::Character, Unit::Word] {
            let pieces = unit.pieces(&text);
            assert!(pieces.len() > 1 && pieces.concat() == text);
            assert!(unit == Unit::Character || pieces.iter().all(|piece| piece.ends_with(' ')));
        }
    }
}
