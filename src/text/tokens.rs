//! Finding the words, punctuation and symbols of a text.

use unicode_properties::{GeneralCategoryGroup as Group, UnicodeGeneralCategory};
use unicode_segmentation::UnicodeSegmentation;

use super::characters::is_variation_selector;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Letters and digits, with the apostrophes and decimal points between them.
    Word,
    Punctuation,
    Symbol,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Token {
    pub start: usize,
    pub end: usize,
    pub kind: Kind,
    pub is_ascii: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Letter,
    Space,
    Punctuation,
    Symbol,
    /// An accent or a joiner, which goes on with a word but starts none.
    Mark,
    /// A letter of a script that has no spaces between its words.
    Unspaced,
    /// A byte of a character beyond ASCII.
    Wide,
}

const BYTE_CLASSES: [Class; 256] = {
    let (mut classes, mut byte) = ([Class::Wide; 256], 0u8);
    while byte < 128 {
        classes[byte as usize] = match byte {
            b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' => Class::Letter,
            0..=b' ' | 127 => Class::Space,
            b'$' | b'+' | b'<' | b'=' | b'>' | b'^' | b'`' | b'|' | b'~' => Class::Symbol,
            _ => Class::Punctuation,
        };
        byte += 1;
    }
    classes
};

fn class_of(character: char) -> Class {
    match character {
        '\0'..='\x7f' => BYTE_CLASSES[character as usize],
        '\u{200c}' | '\u{200d}' => Class::Mark,
        // Zero-width spaces, marks of direction and byte-order marks.
        '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}' => {
            Class::Space
        }
        _ if character.is_whitespace() || character.is_control() => Class::Space,
        _ if is_variation_selector(character) => Class::Symbol,
        _ => match character.general_category_group() {
            Group::Letter if is_unspaced(character) => Class::Unspaced,
            Group::Letter | Group::Number => Class::Letter,
            Group::Mark => Class::Mark,
            Group::Punctuation => Class::Punctuation,
            _ => Class::Symbol,
        },
    }
}

/// Thai, Lao, Myanmar, Khmer, kana and Han.
pub(crate) fn is_unspaced(letter: char) -> bool {
    matches!(letter as u32, 0xe00..=0xeff | 0x1000..=0x109f | 0x1780..=0x17ff | 0x3005..=0x30ff | 0x31f0..=0x9fff
        | 0xf900..=0xfaff | 0xff66..=0xff9f | 0x20000..=0x3ffff)
}

/// The first token of `text` at or after the byte `start`.
#[inline(always)]
pub(super) fn token_from(text: &str, mut start: usize) -> Option<Token> {
    let bytes = text.as_bytes();
    loop {
        let kind = match BYTE_CLASSES[*bytes.get(start)? as usize] {
            Class::Letter => return Some(word_at(text, start)),
            Class::Space => {
                start += 1;
                continue;
            }
            Class::Punctuation => Kind::Punctuation,
            Class::Symbol => Kind::Symbol,
            _ => return wide_token_from(text, start),
        };
        return Some(Token { start, end: start + 1, kind, is_ascii: true });
    }
}

pub(super) fn tokens(text: &str) -> impl Iterator<Item = Token> {
    std::iter::successors(token_from(text, 0), |token| token_from(text, token.end))
}

#[inline(never)]
fn wide_token_from(text: &str, from: usize) -> Option<Token> {
    let mut classes = text[from..].char_indices().map(|(offset, character)| (from + offset, class_of(character)));
    let (start, class) = classes.find(|&(_, class)| class != Class::Space)?;
    let kind = match class {
        _ if text.as_bytes()[start].is_ascii() => return token_from(text, start),
        Class::Letter => return Some(word_at(text, start)),
        Class::Unspaced => Kind::Word,
        Class::Punctuation => Kind::Punctuation,
        _ => Kind::Symbol,
    };
    // What is drawn as one sign is one token: a flag, a family, a letter with its vowel.
    let length = match text[start..].chars().next()? {
        stray if is_variation_selector(stray) => stray.len_utf8(),
        _ => {
            let sign = text[start..].graphemes(true).next()?;
            sign.find(|character: char| character.is_ascii() || character.is_whitespace()).unwrap_or(sign.len())
        }
    };
    Some(Token { start, end: start + length, kind, is_ascii: false })
}

#[inline(always)]
fn word_at(text: &str, start: usize) -> Token {
    let (bytes, mut end, mut is_ascii) = (text.as_bytes(), start, true);
    loop {
        while end < bytes.len() && BYTE_CLASSES[bytes[end] as usize] == Class::Letter {
            end += 1;
        }
        match bytes.get(end) {
            None | Some(b' ') => break,
            Some(_) => match continuation(text, end) {
                0 => break,
                length => (end, is_ascii) = (end + length, is_ascii && length == 1),
            },
        }
    }
    Token { start, end, kind: Kind::Word, is_ascii }
}

/// The bytes of the character at `at` if it belongs to the word before it, and else 0.
fn continuation(text: &str, at: usize) -> usize {
    let mut rest = text[at..].chars();
    let Some(character) = rest.next() else { return 0 };
    let belongs = match character {
        '\'' | '’' => rest.next().is_some_and(|next| next.is_alphabetic() && class_of(next) == Class::Letter),
        '.' | ',' | ':' => text.as_bytes()[at - 1].is_ascii_digit() && rest.next().is_some_and(|c| c.is_ascii_digit()),
        _ => matches!(class_of(character), Class::Letter | Class::Mark),
    };
    if belongs { character.len_utf8() } else { 0 }
}

pub(super) fn is_number(word: &str) -> bool {
    word.chars().all(|character| character.is_numeric() || matches!(character, '.' | ',' | ':'))
}
