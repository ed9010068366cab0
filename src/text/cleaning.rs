//! The settings of a [`Cleaner`](super::Cleaner).

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// What becomes of a token such as `42` or `3.14`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Numbers {
    /// It stays.
    Keep,
    /// It becomes `0`.
    Mask,
    /// It is removed.
    Drop,
}

/// How a text becomes tokens: the `[text]` table of a classifier's recipe. The steps run in the order of the fields.
// Runs store this in full, so a key added later needs a serde default that changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cleaning {
    /// Removes HTML tags, comments, scripts and styles, and decodes entities such as `&amp;`.
    pub drop_html: bool,
    /// Removes U+FE0F and U+FE0E, which only choose how an emoji is drawn.
    pub drop_variation_selectors: bool,
    /// Composes accents (NFC), straightens apostrophes and removes soft hyphens.
    pub normalize: bool,
    /// Transliterates to ASCII: `é` to `e`, `北` to `Bei`, an emoji to its name.
    pub ascii: bool,
    /// Makes tokens of punctuation, emoji and the characters of scripts without spaces. Off, only spaces part tokens.
    pub split_words: bool,
    /// Puts the token `_eos_` between sentences.
    pub mark_sentences: bool,
    /// Changes to lower case.
    pub lowercase: bool,
    /// A table of tokens and what replaces them, which wins over the built-in ones; empty for none.
    pub replacements: String,
    /// `:)` becomes `smile`.
    pub emoticons: bool,
    /// `idk` becomes `i do not know`.
    pub slang: bool,
    /// `won't` becomes `will not`.
    pub contractions: bool,
    /// Spells out US states and cities: `TX` becomes `texas`.
    pub places: bool,
    /// What becomes of numbers.
    pub numbers: Numbers,
    /// Removes punctuation.
    pub drop_punctuation: bool,
    /// Removes emoji and other special characters, such as `$` and `©`.
    pub drop_symbols: bool,
    /// English words take their dictionary form: `mice` becomes `mouse`, and `went` becomes `go`.
    pub lemmas: bool,
    /// Removes the commonest words of `language`.
    pub drop_stop_words: bool,
    /// Spares the stop words that negate, such as `not`.
    pub keep_negations: bool,
    /// The ISO 639-1 code of the stop words' language.
    pub language: String,
}

impl Default for Cleaning {
    fn default() -> Self {
        Self {
            drop_html: true,
            drop_variation_selectors: true,
            normalize: true,
            ascii: false,
            split_words: true,
            mark_sentences: false,
            lowercase: true,
            replacements: String::new(),
            emoticons: false,
            slang: false,
            contractions: false,
            places: false,
            numbers: Numbers::Keep,
            drop_punctuation: false,
            drop_symbols: false,
            lemmas: false,
            drop_stop_words: false,
            keep_negations: true,
            language: "en".into(),
        }
    }
}

impl Cleaning {
    /// Every built-in step switched on.
    pub fn every_step() -> Self {
        Self {
            ascii: true,
            mark_sentences: true,
            emoticons: true,
            slang: true,
            contractions: true,
            places: true,
            numbers: Numbers::Mask,
            drop_punctuation: true,
            drop_symbols: true,
            lemmas: true,
            drop_stop_words: true,
            ..Self::default()
        }
    }

    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        if stop_words::lookup(&self.language).is_some() {
            return Ok(());
        }
        let known = stop_words::available_languages().join(", ");
        Err(Error::Usage(format!("text.language is '{}', but must be one of {known}", self.language)))
    }
}
