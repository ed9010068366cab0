//! The word lists that a cleaner's settings call for. Stored models rely on them: a list, once shipped, is fixed.

use std::sync::LazyLock;

use hashbrown::{HashMap, HashSet};

use super::Cleaning;
use super::tokens::tokens;

// Each line is a replacement, a tab, and all that it replaces.
const EMOTICONS: &str = include_str!("tables/emoticons.tsv");
const SLANG: &str = include_str!("tables/slang.tsv");
const CONTRACTIONS: &str = include_str!("tables/contractions.tsv");
const PLACES: &str = include_str!("tables/places.tsv");
const LEMMAS: &str = include_str!("tables/lemmas.tsv");
const NEGATIONS: &str = include_str!("tables/negations.tsv");
#[cfg(test)]
pub(super) const TABLES: [&str; 6] = [EMOTICONS, SLANG, CONTRACTIONS, PLACES, LEMMAS, NEGATIONS];

/// The most that is looked up as one, from the start of a token to the next space.
pub(super) const MAX_COMPOUND_BYTES: usize = 64;
/// The states whose codes are also words or other abbreviations.
const AMBIGUOUS_STATES: [&str; 20] = [
    "AL", "AR", "CO", "CT", "DE", "HI", "ID", "IN", "MA", "MD", "ME", "MI", "MO", "MS", "MT", "NE", "OH", "OK", "OR",
    "PA",
];

static LEMMA_OF: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| entries(LEMMAS).collect());

/// Each form with what replaces it.
fn entries(table: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = table.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('\t'));
    lines.flat_map(|(replacement, forms)| forms.split(' ').map(move |form| (form, replacement)))
}

#[derive(Clone, Debug)]
pub(super) struct Lexicon {
    /// By the form in lower case; the codes of states are in capitals.
    replacements: HashMap<String, String>,
    /// The first bytes of the forms that have several tokens, such as `:-)` and `w/`.
    starts_compound: [bool; 256],
    stop_words: HashSet<String>,
    has_places: bool,
}

impl Lexicon {
    /// `respell` does to a form what the steps before tokens do to a text.
    pub fn new(settings: &Cleaning, own: &[(String, String)], respell: impl Fn(&str) -> String) -> Self {
        let Cleaning { emoticons, slang, contractions, places, .. } = *settings;
        let tables = [(emoticons, EMOTICONS), (slang, SLANG), (contractions, CONTRACTIONS), (places, PLACES)];
        let built_in = tables.into_iter().filter(|(is_on, _)| *is_on).flat_map(|(_, table)| entries(table));
        let own = own.iter().map(|(form, replacement)| (respell(form).trim().to_lowercase(), respell(replacement)));
        let replacements: HashMap<String, String> =
            built_in.map(|(form, replacement)| (form.into(), replacement.into())).chain(own).collect();

        let mut starts_compound = [false; 256];
        for form in replacements.keys().filter(|form| tokens(form).nth(1).is_some()) {
            let capital = form.to_uppercase();
            [form, &capital].into_iter().for_each(|form| starts_compound[form.as_bytes()[0] as usize] = true);
        }

        let mut stop_words = HashSet::new();
        if settings.drop_stop_words {
            let negations = entries(NEGATIONS).filter(|&(_, language)| language == settings.language);
            let spared: Vec<&str> = negations.map(|(word, _)| word).filter(|_| settings.keep_negations).collect();
            let listed = stop_words::lookup(&settings.language).unwrap_or_default().iter().map(|word| word.trim());
            stop_words.extend(listed.filter(|word| !spared.contains(word)).map(|word| respell(word).to_lowercase()));
        }
        Self { replacements, starts_compound, stop_words, has_places: places }
    }

    pub fn is_empty(&self) -> bool {
        self.replacements.is_empty() && self.stop_words.is_empty()
    }

    pub fn replacement(&self, lower: &str) -> Option<&str> {
        self.replacements.get(lower).map(String::as_str)
    }

    /// The replacement of a form of several tokens with which `rest` starts, and its length there.
    pub fn compound(&self, rest: &str, lower: &mut String) -> Option<(&str, usize)> {
        if !self.starts_compound[*rest.as_bytes().first()? as usize] {
            return None;
        }
        let ends = rest.char_indices().take_while(|&(at, _)| at <= MAX_COMPOUND_BYTES);
        let space = ends.filter(|&(_, character)| character.is_whitespace()).map(|(at, _)| at).next();
        let piece = &rest[..space.or((rest.len() <= MAX_COMPOUND_BYTES).then_some(rest.len()))?];
        [piece, piece.trim_end_matches(['.', ',', '!', '?'])].into_iter().find_map(|form| {
            let last = form.chars().next_back()?;
            // `:)))` is `:)`.
            let unstretched = &form[..form.trim_end_matches(last).len() + last.len_utf8()];
            let spellings = [form, unstretched].into_iter().filter(|spelling| tokens(spelling).nth(1).is_some());
            let mut found = spellings.filter_map(|spelling| self.replacement(lower_case(spelling, lower)));
            Some((found.next()?, form.len()))
        })
    }

    /// The state with this `code`. One that is also a word counts only after a name and a comma: `Salem, OR`.
    pub fn state(&self, code: &str, before: &str) -> Option<&str> {
        if !self.has_places || code.len() != 2 || !code.bytes().all(|byte| byte.is_ascii_uppercase()) {
            return None;
        }
        let follows_a_name = || {
            let name =
                before.trim_end().strip_suffix(',').and_then(|rest| rest.rsplit(|c: char| !c.is_alphabetic()).next());
            name.is_some_and(|name| name.starts_with(char::is_uppercase) && name.ends_with(char::is_lowercase))
        };
        self.replacement(code).filter(|_| !AMBIGUOUS_STATES.contains(&code) || follows_a_name())
    }

    pub fn is_stop_word(&self, lower: &str) -> bool {
        self.stop_words.contains(lower)
    }
}

pub(super) fn lemma(lower: &str) -> Option<&'static str> {
    LEMMA_OF.get(lower).copied()
}

/// `word` in lower case, in `buffer`.
pub(super) fn lower_case<'a>(word: &str, buffer: &'a mut String) -> &'a str {
    buffer.clear();
    if word.is_ascii() {
        buffer.push_str(word);
        buffer.make_ascii_lowercase();
    } else if word.contains('Σ') {
        // Its lower case depends on its place in the word.
        buffer.push_str(&word.to_lowercase());
    } else {
        buffer.extend(word.chars().flat_map(char::to_lowercase));
    }
    buffer
}
