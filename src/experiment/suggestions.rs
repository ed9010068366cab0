//! The words that a language model expects next.

use serde::Serialize;

use super::TrainedLanguageModel;
use crate::error::Result;
use crate::models::Continuation;
use crate::text::{Unit, is_unspaced};

/// How many unfinished words are followed at least, and how many characters are tried after each.
const BEAM: usize = 16;
const LONGEST_WORD: usize = 24;

/// A word that may come next.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Suggestion {
    /// What to append: the word with the space before it, or the rest of a word that has been begun.
    pub text: String,
    /// How likely it is.
    pub probability: f64,
}

impl TrainedLanguageModel {
    /// The `count` likeliest words to follow `prompt`. A model of characters spells them out by a beam search.
    pub fn next_words(&self, prompt: &str, count: usize) -> Result<Vec<Suggestion>> {
        self.words_after(self.go_on(&self.start_of_batch()?, prompt)?, count)
    }

    pub(crate) fn words_after(&self, text: Continuation, count: usize) -> Result<Vec<Suggestion>> {
        if self.vocabulary().unit() == Unit::Character {
            return self.spell_words(text, count);
        }
        let spell = |(id, probability)| {
            let mut word = String::new();
            self.spell(id, &mut text.spacing.clone(), &mut word);
            Suggestion { text: word, probability }
        };
        Ok(text.likeliest(count)?.into_iter().map(spell).collect())
    }

    fn spell_words(&self, text: Continuation, count: usize) -> Result<Vec<Suggestion>> {
        let (mut stems, mut words) = (vec![(text, Suggestion { text: String::new(), probability: 1.0 })], Vec::new());
        for _ in 0..LONGEST_WORD {
            let mut longer = Vec::new();
            for (index, (continuation, stem)) in stems.iter().enumerate() {
                let (last, mut ends) = (stem.text.chars().last().filter(|last| *last != ' '), 1.0);
                for (id, share) in
                    continuation.likeliest(4 * BEAM)?.into_iter().filter(|_| !last.is_some_and(is_unspaced))
                {
                    let character = match self.vocabulary().token(id).chars().next() {
                        Some(space) if space.is_whitespace() && stem.text.is_empty() => ' ',
                        Some(mark @ ('\'' | '’')) if last.is_some_and(char::is_alphabetic) => mark,
                        Some(letter) if letter.is_alphanumeric() => letter,
                        _ => continue,
                    };
                    ends -= share;
                    let text = format!("{}{character}", stem.text);
                    longer.push((index, id, Suggestion { text, probability: stem.probability * share }));
                }
                if last.is_some() {
                    add(&mut words, Suggestion { probability: stem.probability * f64::max(ends, 0.0), ..stem.clone() });
                }
            }
            words.sort_by(|a, b| b.probability.total_cmp(&a.probability));
            // A word only gets less likely as it grows.
            let bar = words.get(count.saturating_sub(1)).map_or(0.0, |last| last.probability);
            longer.retain(|(.., stem)| stem.probability > bar / 2.0);
            longer.sort_by(|a, b| b.2.probability.total_cmp(&a.2.probability));
            longer.truncate(BEAM.max(2 * count));
            let ids = Vec::from_iter(longer.iter().map(|&(_, id, _)| id));
            stems = longer.into_iter().map(|(index, _, stem)| (stems[index].0.clone(), stem)).collect();
            Continuation::read_together(stems.iter_mut().map(|(text, _)| text).collect(), &ids)?;
        }
        words.truncate(count);
        Ok(words)
    }
}

/// A word after a space and after a line break is one word.
fn add(words: &mut Vec<Suggestion>, word: Suggestion) {
    match words.iter_mut().find(|known| known.text == word.text) {
        Some(known) => known.probability += word.probability,
        None => words.push(word),
    }
}
