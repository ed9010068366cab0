//! The changes made to text before a model sees it.

use serde::{Deserialize, Serialize};

/// How text is cleaned. A run stores this, and applies it to prompts and to evaluation text too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TextSettings {
    /// Transliterates to ASCII: `é` to `e`, `“` to `"`.
    pub ascii: bool,
}

impl TextSettings {
    /// Applies the settings. Line ends always become `\n`.
    pub fn clean(&self, mut text: String) -> String {
        if text.contains('\r') {
            text = text.replace("\r\n", "\n").replace('\r', "\n");
        }
        if !self.ascii {
            return text;
        }
        let mut ascii = String::with_capacity(text.len());
        super::characters::transliterate(&text, &mut ascii);
        ascii
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_changes_only_line_ends() {
        assert_eq!(TextSettings::default().clean("Né\r\n北京\r😀\n".into()), "Né\n北京\n😀\n");
    }

    #[test]
    fn cleaning_twice_changes_nothing_more() {
        // A run's stored test part is cleaned again when it is scored.
        for settings in [false, true].map(|ascii| TextSettings { ascii }) {
            let once = settings.clean(('\0'..=char::MAX).collect());
            assert!(settings.clean(once.clone()) == once && once.is_ascii() == settings.ascii);
        }
    }

    #[test]
    fn transliteration_keeps_the_layout() {
        assert_eq!(TextSettings { ascii: true }.clean("“Né”\n\tœuf  ß\n".into()), "\"Ne\"\n\toeuf  ss\n");
    }
}
