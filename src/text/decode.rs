//! Turning bytes into text.

use std::fmt;
use std::str::FromStr;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};

use crate::error::{Error, Result};

/// Random bytes are about one tenth control characters; text has next to none.
const MOST_CONTROL_SHARE: f64 = 0.02;

/// A character encoding; parses from its name in the WHATWG Encoding Standard, such as `utf-16le` or `latin1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding(&'static encoding_rs::Encoding);

impl Encoding {
    /// UTF-8.
    pub const UTF_8: Self = Self(&encoding_rs::UTF_8_INIT);
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        encoding_rs::Encoding::for_label_no_replacement(name.as_bytes()).map(Self).ok_or_else(|| {
            Error::Usage(format!("unknown encoding '{name}'; try utf-8, utf-16le, windows-1252 or shift_jis"))
        })
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0.name())
    }
}

/// Why some bytes are not text, worded to follow a file's name.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum NotText {
    #[error("is binary, not text: it has zero bytes or control codes (for unmarked UTF-16, pass --encoding utf-16le)")]
    Binary,
    #[error("is not valid {encoding} on line {line}; repair it, or name its encoding with --encoding")]
    Malformed { encoding: Encoding, line: usize },
}

/// The text and the encoding that it had. A byte-order mark overrides `encoding`; with neither, it is detected.
pub(crate) fn decode(bytes: &[u8], encoding: Option<Encoding>) -> Result<(String, Encoding), NotText> {
    let (text, used, malformed) = encoding.unwrap_or_else(|| detect(bytes)).0.decode(bytes);
    let is_control = |byte: &u8| *byte < b' ' && !b"\t\n\x0c\r\x1b".contains(byte);
    if text.contains('\0') || text.bytes().filter(is_control).count() as f64 > MOST_CONTROL_SHARE * text.len() as f64 {
        return Err(NotText::Binary);
    }
    if malformed {
        let line = 1 + text.chars().take_while(|&c| c != char::REPLACEMENT_CHARACTER).filter(|&c| c == '\n').count();
        return Err(NotText::Malformed { encoding: Encoding(used), line });
    }
    Ok((text.into_owned(), Encoding(used)))
}

/// Decodes a file piece by piece, and replaces malformed bytes.
pub(crate) struct PieceDecoder {
    decoder: encoding_rs::Decoder,
    pub encoding: Encoding,
    pub has_repaired: bool,
}

impl PieceDecoder {
    /// Judges a file by its `start` as [`decode`] would, where that may end within a character unless it `is_all`.
    pub fn new(start: &[u8], is_all: bool, encoding: Option<Encoding>) -> Result<Self, NotText> {
        let end = start.iter().rposition(u8::is_ascii_whitespace).filter(|_| !is_all).unwrap_or(start.len());
        let encoding = match decode(&start[..end], encoding) {
            Ok((_, encoding)) | Err(NotText::Malformed { encoding, .. }) => encoding,
            Err(binary) => return Err(binary),
        };
        Ok(Self { decoder: encoding.0.new_decoder(), encoding, has_repaired: false })
    }

    /// Appends to `text`.
    pub fn decode(&mut self, bytes: &[u8], is_last: bool, text: &mut String) {
        text.reserve(self.decoder.max_utf8_buffer_length(bytes.len()).expect("a piece is small"));
        self.has_repaired |= self.decoder.decode_to_string(bytes, text, is_last).2;
    }
}

fn detect(bytes: &[u8]) -> Encoding {
    // The detector gives the same answer here, but takes far longer over it.
    if str::from_utf8(bytes).is_ok() {
        return Encoding::UTF_8;
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    Encoding(detector.guess(None, Utf8Detection::Allow))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "Le garçon a mangé une crème brûlée à côté du café.\n";

    fn utf16() -> Vec<u8> {
        TEXT.encode_utf16().flat_map(u16::to_le_bytes).collect()
    }

    #[test]
    fn common_encodings_give_the_same_text() {
        let files = [
            (TEXT.as_bytes().to_vec(), "UTF-8"),
            ([b"\xef\xbb\xbf", TEXT.as_bytes()].concat(), "UTF-8"),
            ([b"\xff\xfe", &utf16()[..]].concat(), "UTF-16LE"),
            (encoding_rs::WINDOWS_1252.encode(TEXT).0.into_owned(), "windows-1252"),
        ];
        for (bytes, name) in files {
            assert_eq!(decode(&bytes, None), Ok((TEXT.to_owned(), name.parse().unwrap())));
        }
    }

    #[test]
    fn unmarked_utf16_needs_its_name() {
        assert_eq!(decode(&utf16(), None), Err(NotText::Binary));
        assert_eq!(decode(&utf16(), "utf-16le".parse().ok()).unwrap().0, TEXT);
    }

    #[test]
    fn binary_without_a_zero_byte_is_refused() {
        assert_eq!(decode(&(1..=255).collect::<Vec<u8>>(), None), Err(NotText::Binary));
    }

    #[test]
    fn malformed_text_names_its_line() {
        let encoding = Encoding::UTF_8;
        assert_eq!(decode(b"one\ntw\xff\n", Some(encoding)), Err(NotText::Malformed { encoding, line: 2 }));
    }
}
