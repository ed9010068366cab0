//! Showing tokens and labels to people.

use unicode_width::UnicodeWidthStr;

/// `text` with code points such as `U+FE0F` in place of control codes, or of all of it if nothing would be seen.
pub fn visible(text: &str) -> String {
    let is_unseen = text.trim().width() == 0;
    let shown =
        |character: char| match is_unseen || character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}') {
            true => format!("U+{:04X}", character as u32),
            false => character.into(),
        };
    text.chars().map(shown).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_cannot_be_seen_is_spelled_out() {
        let shown = ["\u{fe0f}", " ", "a\x1b[0m", "❤\u{fe0f}", "a b"].map(super::visible);
        assert_eq!(shown, ["U+FE0F", "U+0020", "aU+001B[0m", "❤\u{fe0f}", "a b"]);
    }
}
