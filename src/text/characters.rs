//! The steps of cleaning that come before tokens. Each appends its result to `out`.

use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

/// A longer stretch after `<` is taken for text, which also keeps the search for its end linear.
const MAX_TAG_BYTES: usize = 2048;
/// What opens a stretch whose content is not text, and what closes it.
const HIDDEN: [(&str, &str); 3] = [("<!--", "-->"), ("<script", "</script>"), ("<style", "</style>")];

pub(super) fn is_variation_selector(character: char) -> bool {
    matches!(character, '\u{fe0e}' | '\u{fe0f}')
}

pub(super) fn drop_variation_selectors(text: &str, out: &mut String) {
    out.extend(text.split(is_variation_selector));
}

pub(super) fn normalize(text: &str, out: &mut String) {
    let plain = text.chars().filter(|&c| c != '\u{ad}').map(|c| if c == '’' { '\'' } else { c });
    if is_nfc_quick(text.chars()) == IsNormalized::Yes { out.extend(plain) } else { out.extend(plain.nfc()) }
}

/// By character, as deunicode drops line breaks and tabs from a whole text.
pub(super) fn transliterate(text: &str, out: &mut String) {
    for character in text.chars() {
        match character.is_ascii() {
            true => out.push(character),
            false => out.push_str(deunicode::deunicode_char(character).unwrap_or("?")),
        }
    }
}

/// A tag becomes a space, as in `one<br>two`.
pub(super) fn drop_html(text: &str, out: &mut String) {
    let (mut copied, mut may_close) = (0, [true; HIDDEN.len()]);
    for start in memchr::memchr_iter(b'<', text.as_bytes()) {
        let markup = &text.as_bytes()[start..];
        if start >= copied
            && let Some(length) = hidden_length(markup, &mut may_close).or_else(|| tag_length(markup))
        {
            html_escape::decode_html_entities_to_string(&text[copied..start], out);
            out.push(' ');
            copied = start + length;
        }
    }
    html_escape::decode_html_entities_to_string(&text[copied..], out);
}

/// `may_close` remembers the searches that failed, so that none is repeated.
fn hidden_length(markup: &[u8], may_close: &mut [bool; HIDDEN.len()]) -> Option<usize> {
    let opens = |open: &str| markup.get(..open.len()).is_some_and(|start| start.eq_ignore_ascii_case(open.as_bytes()));
    let which = HIDDEN.iter().position(|(open, _)| opens(open)).filter(|&which| may_close[which])?;
    let close = HIDDEN[which].1.as_bytes();
    let found = markup.windows(close.len()).position(|window| window.eq_ignore_ascii_case(close));
    may_close[which] = found.is_some();
    found.map(|at| at + close.len())
}

/// `<3`, `a < b`, `x<y and y>z` and `<ann@example.org>` are not tags.
fn tag_length(markup: &[u8]) -> Option<usize> {
    let end = 1 + memchr::memchr2(b'<', b'>', &markup[1..markup.len().min(MAX_TAG_BYTES)])?;
    let inside = markup[1..end].strip_prefix(b"/").unwrap_or(&markup[1..end]);
    let (name, rest) = inside.split_at(inside.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count());
    let has_attributes = rest.first().is_some_and(u8::is_ascii_whitespace) && rest.contains(&b'=');
    let is_element = name.first().is_some_and(u8::is_ascii_alphabetic)
        && (has_attributes || matches!(rest.trim_ascii(), b"" | b"/"));
    let is_declaration = inside.get(..8).is_some_and(|start| start.eq_ignore_ascii_case(b"!doctype"));
    (markup[end] == b'>' && (is_element || is_declaration)).then_some(end + 1)
}
