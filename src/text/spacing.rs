//! Putting words back together as people write them.

use super::tokens::is_unspaced;

const CLOSING: &str = ".,!?;:)]}%…”’»。、，！？：；」』）";
const OPENING: &str = "([{$£€#“‘«¿¡「『（";
/// They join what is on both sides.
const JOINING: &str = "-—/\n";
/// The endings that tokenised English cuts off.
const ENDINGS: [&str; 7] = ["n't", "'s", "'re", "'ve", "'ll", "'d", "'m"];

/// What a text so far says about the space before its next word.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spacing {
    /// `None` at the start, and where no space may follow.
    last: Option<char>,
    is_in_quotes: bool,
}

impl Spacing {
    pub fn after(text: &str) -> Self {
        let is_in_quotes = text.rsplit('\n').next().unwrap_or_default().matches('"').count() % 2 == 1;
        let is_open = |last: char| last.is_whitespace() || OPENING.contains(last) || (last == '"' && is_in_quotes);
        Self { last: text.chars().next_back().filter(|&last| !is_open(last)), is_in_quotes }
    }

    pub fn push(&mut self, word: &str, text: &mut String) {
        let is_in = |marks: &str| word.parse().is_ok_and(|mark: char| marks.contains(mark));
        let [closes_quotes, opens_quotes] = [true, false].map(|inside| word == "\"" && self.is_in_quotes == inside);
        let clings = is_in(CLOSING) || is_in(JOINING) || closes_quotes || ENDINGS.contains(&word);
        let needs_none = |last| is_unspaced(last) && word.starts_with(is_unspaced);
        if !clings && self.last.is_some_and(|last| !needs_none(last)) {
            text.push(' ');
        }
        text.push_str(word);
        self.last = word.chars().next_back().filter(|_| !(is_in(OPENING) || is_in(JOINING) || opens_quotes));
        self.is_in_quotes = opens_quotes || (self.is_in_quotes && !closes_quotes && word != "\n");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_follow_their_prompt_naturally() {
        let cases = [
            ("", "he did n't pay $ 5 ( or 6 % ) , sir .", "he didn't pay $5 (or 6%), sir."),
            ("he said", "\" well - done ! \" and left \n then", " \"well-done!\" and left\nthen"),
            ("he said ", "so", "so"),
            ("he said \"", "so \" .", "so\"."),
            ("北", "京 。 ok", "京。 ok"),
        ];
        for (prompt, words, expected) in cases {
            let (mut spacing, mut text) = (Spacing::after(prompt), String::new());
            words.split(' ').for_each(|word| spacing.push(word, &mut text));
            assert_eq!(text, expected);
        }
    }
}
