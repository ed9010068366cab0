//! Turning a text into the tokens that a classifier sees.

use std::cell::RefCell;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::characters;
use super::lexicon::{Lexicon, MAX_COMPOUND_BYTES, lemma, lower_case};
use super::tokens::{Kind, Token, is_number, token_from, tokens};
use super::{Cleaning, Numbers};
use crate::error::{Error, Result};

/// It is a word, so cleaning leaves it whole.
const SENTENCE_BREAK: &str = "_eos_";
const SENTENCE_ENDS: [&str; 9] = [".", "!", "?", "…", "。", "！", "？", "।", "؟"];
/// A full stop after one of these, or after a single letter, ends no sentence.
const TITLES: [&str; 9] = ["mr", "mrs", "ms", "dr", "prof", "st", "jr", "sr", "vs"];

thread_local! {
    static BUFFERS: RefCell<[String; 3]> = RefCell::default();
}

/// Cleans texts as a [`Cleaning`] says. Stored, it holds the user's replacements, and so needs no other file.
///
/// ```
/// let cleaner = refrain::text::Cleaner::new(&Default::default())?;
/// let mut tokens = String::new();
/// cleaner.clean("<b>Don't</b> miss it!🔥", &mut tokens);
/// assert_eq!(tokens, "don't miss it ! 🔥");
/// # Ok::<(), refrain::Error>(())
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Rules", into = "Rules")]
pub struct Cleaner {
    rules: Rules,
    lexicon: Lexicon,
    /// No step needs to look at single tokens.
    only_splits: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rules {
    settings: Cleaning,
    replacements: Vec<(String, String)>,
}

impl From<Cleaner> for Rules {
    fn from(cleaner: Cleaner) -> Self {
        cleaner.rules
    }
}

impl TryFrom<Rules> for Cleaner {
    type Error = Error;

    fn try_from(rules: Rules) -> Result<Self> {
        let settings = &rules.settings;
        settings.validate()?;
        let respell = |form: &str| respell(settings, form, &mut Default::default()).to_owned();
        let lexicon = Lexicon::new(settings, &rules.replacements, respell);
        let looks_at_tokens =
            settings.mark_sentences || settings.drop_punctuation || settings.drop_symbols || settings.lemmas;
        let only_splits =
            settings.split_words && settings.numbers == Numbers::Keep && !looks_at_tokens && lexicon.is_empty();
        Ok(Self { rules, lexicon, only_splits })
    }
}

impl Cleaner {
    /// The longest form that a table of replacements may hold.
    pub(crate) const MAX_FORM_BYTES: usize = MAX_COMPOUND_BYTES;

    /// `replacements` stands for the file that the settings name.
    pub(crate) fn with_replacements(settings: &Cleaning, replacements: Vec<(String, String)>) -> Result<Self> {
        Rules { settings: settings.clone(), replacements }.try_into()
    }

    /// The settings that it was made from.
    pub fn settings(&self) -> &Cleaning {
        &self.rules.settings
    }

    /// Appends the tokens of `text` to `out`, with one space between each two. No token holds white space.
    pub fn clean(&self, text: &str, out: &mut String) {
        BUFFERS.with_borrow_mut(|[lower, spellings @ ..]| {
            let text = respell(self.settings(), text, spellings);
            let mut writer = Writer { start: out.len(), out, lower, cleaner: self };
            if self.only_splits {
                writer.split(text)
            } else {
                writer.rewrite(text)
            }
            if self.settings().lowercase {
                writer.out[writer.start..].make_ascii_lowercase();
            }
        });
    }
}

/// Runs the steps that come before tokens, where they can change anything.
fn respell<'a>(settings: &Cleaning, text: &'a str, [done, next]: &'a mut [String; 2]) -> &'a str {
    let has_markup = settings.drop_html && memchr::memchr2(b'<', b'&', text.as_bytes()).is_some();
    if !has_markup && text.is_ascii() {
        return text;
    }
    done.clear();
    if has_markup {
        characters::drop_html(text, done)
    } else {
        done.push_str(text)
    }
    let mut apply = |is_on: bool, step: fn(&str, &mut String)| {
        if is_on && !done.is_ascii() {
            next.clear();
            step(done, next);
            std::mem::swap(done, next);
        }
    };
    apply(settings.drop_variation_selectors, characters::drop_variation_selectors);
    apply(settings.normalize, characters::normalize);
    apply(settings.ascii, characters::transliterate);
    done
}

/// Writes one text's tokens. ASCII letters keep their case here, as changing them all at once is faster.
struct Writer<'a> {
    cleaner: &'a Cleaner,
    out: &'a mut String,
    /// Where this text begins in `out`.
    start: usize,
    lower: &'a mut String,
}

impl Writer<'_> {
    fn push(&mut self, token: &str, is_glued: bool) {
        if !is_glued && self.out.len() > self.start {
            self.out.push(' ');
        }
        self.out.push_str(token);
    }

    fn push_in_case(&mut self, token: &str, is_glued: bool) {
        if !self.cleaner.settings().lowercase || token.is_ascii() {
            return self.push(token, is_glued);
        }
        self.push("", is_glued);
        self.out.push_str(lower_case(token, self.lower));
    }

    /// Copies in one go each run of tokens that already have single spaces between them.
    fn split(&mut self, text: &str) {
        let Some(first) = token_from(text, 0) else { return };
        let (mut run, mut is_ascii): (Range<usize>, _) = (first.start..first.end, first.is_ascii);
        loop {
            match token_from(text, run.end) {
                Some(next) if next.start == run.end + 1 && text.as_bytes()[run.end] == b' ' => {
                    (run.end, is_ascii) = (next.end, is_ascii && next.is_ascii);
                }
                next => {
                    if is_ascii {
                        self.push(&text[run], false)
                    } else {
                        self.push_in_case(&text[run], false)
                    }
                    let Some(next) = next else { return };
                    (run, is_ascii) = (next.start..next.end, next.is_ascii);
                }
            }
        }
    }

    fn rewrite(&mut self, text: &str) {
        let (settings, lexicon) = (self.cleaner.settings(), &self.cleaner.lexicon);
        let (mut at, mut kept_until, mut sentences) = (0, None, Sentences::default());
        while let Some(token) = token_from(text, at) {
            let (before, rest) = text.split_at(token.start);
            let spelling = &text[token.start..token.end];
            if settings.mark_sentences && sentences.starts_with(spelling, token) && self.out.len() > self.start {
                self.push(SENTENCE_BREAK, false);
                kept_until = None;
            }
            let replacement = lexicon.compound(rest, self.lower).or_else(|| {
                let own = lexicon.replacement(lower_case(spelling, self.lower));
                Some((own.or_else(|| lexicon.state(spelling, before))?, spelling.len()))
            });
            if let Some((replacement, length)) = replacement {
                for part in tokens(replacement) {
                    self.filter(&replacement[part.start..part.end], part.kind, false);
                }
                (at, kept_until) = (token.start + length, None);
            } else {
                let is_glued = !settings.split_words && kept_until == Some(token.start);
                (at, kept_until) = (token.end, self.filter(spelling, token.kind, is_glued).then_some(token.end));
            }
        }
    }

    /// Runs the steps that follow replacement, and says whether the token was kept.
    fn filter(&mut self, token: &str, kind: Kind, is_glued: bool) -> bool {
        let (settings, lexicon) = (self.cleaner.settings(), &self.cleaner.lexicon);
        let kept = match kind {
            Kind::Punctuation => (!settings.drop_punctuation).then_some(token),
            Kind::Symbol => (!settings.drop_symbols).then_some(token),
            Kind::Word if settings.numbers != Numbers::Keep && is_number(token) => {
                (settings.numbers == Numbers::Mask).then_some("0")
            }
            Kind::Word if settings.lemmas || settings.drop_stop_words => {
                let lower = lower_case(token, self.lower);
                let lemma = if settings.lemmas { lemma(lower) } else { None };
                let is_stop_word = lexicon.is_stop_word(lower) || lemma.is_some_and(|word| lexicon.is_stop_word(word));
                (!is_stop_word).then_some(lemma.unwrap_or(token))
            }
            Kind::Word => Some(token),
        };
        kept.inspect(|token| self.push_in_case(token, is_glued)).is_some()
    }
}

/// Finds where sentences start. Unlike Unicode's rules it needs no capitals, which tweets and cleaned text lack.
#[derive(Default)]
struct Sentences {
    follows_abbreviation: bool,
    has_ended: bool,
    /// The end of the last full stop. A word that starts right there goes on, as in `example.org`.
    stop_end: usize,
}

impl Sentences {
    /// Whether a new sentence starts with this token; call it for each in turn.
    fn starts_with(&mut self, spelling: &str, token: Token) -> bool {
        if token.kind == Kind::Word {
            let is_initial = spelling.len() == 1 && spelling.as_bytes()[0].is_ascii_alphabetic();
            self.follows_abbreviation = is_initial || TITLES.iter().any(|title| title.eq_ignore_ascii_case(spelling));
            return std::mem::take(&mut self.has_ended) && token.start != self.stop_end && spelling != SENTENCE_BREAK;
        }
        if spelling == "." {
            self.stop_end = token.end;
        }
        self.has_ended |= SENTENCE_ENDS.contains(&spelling) && !(spelling == "." && self.follows_abbreviation);
        false
    }
}
