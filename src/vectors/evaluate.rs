//! Scoring vectors on word-similarity and analogy lists, by the rules of gensim, so that the figures compare.

use hashbrown::HashMap;
use serde::Serialize;

use super::lists::{self, List};
use super::search::Query;
use super::{Search, Vectors};
use crate::error::{Error, Result};

/// How the words of a list are found in a file. Items with a word that is not found are left out.
#[derive(Clone, Copy, Debug)]
pub struct Matching {
    /// Only so many of the file's first words are used, also as answers.
    pub words: usize,
    /// Otherwise a word stands for the first one in the file that differs from it at most in case.
    pub case_sensitive: bool,
}

impl Default for Matching {
    fn default() -> Self {
        Self { words: 300_000, case_sensitive: false }
    }
}

/// How well vectors do on a list.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "task", rename_all = "kebab-case")]
pub enum Evaluation {
    /// How the cosines of word pairs correlate with the list's scores.
    Similarity {
        /// By rank.
        spearman: f64,
        /// By value.
        pearson: f64,
        /// The pairs that were scored.
        scored: usize,
        /// The pairs that were left out.
        skipped: usize,
    },
    /// How often the nearest word answers an analogy.
    Analogy {
        /// Over all sections.
        #[serde(flatten)]
        total: AnalogyScore,
        /// By the section's name.
        sections: Vec<(String, AnalogyScore)>,
    },
}

/// The outcome of some analogy questions.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct AnalogyScore {
    /// The share of the scored ones that were right; `None` if none were scored.
    pub accuracy: Option<f64>,
    /// The right answers.
    pub correct: usize,
    /// The questions that were scored.
    pub scored: usize,
    /// The questions that were left out.
    pub skipped: usize,
}

impl AnalogyScore {
    fn of<'a>(outcomes: impl Iterator<Item = &'a Option<bool>> + Clone) -> Self {
        let count = |outcome| outcomes.clone().filter(|&&other| other == outcome).count();
        let (correct, scored) = (count(Some(true)), count(Some(true)) + count(Some(false)));
        Self { accuracy: (scored > 0).then(|| correct as f64 / scored as f64), correct, scored, skipped: count(None) }
    }
}

/// Scores `vectors` on the text of a list: lines of two words and a score, or of four words under `: section` lines.
pub fn evaluate(vectors: &Vectors, list: &str, matching: Matching) -> Result<Evaluation> {
    let list = lists::parse(list).map_err(|problem| Error::Data(format!("in the list, {problem}")))?;
    let mut known = Known { vectors, matching, rows: HashMap::new() };
    for (row, word) in vectors.words().take(matching.words).enumerate() {
        if let Ok(word) = str::from_utf8(word) {
            known.rows.entry(known.key(word)).or_default().push(row);
        }
    }
    match list {
        List::Pairs(pairs) => known.score_pairs(&pairs),
        List::Analogies(sections) => known.score_analogies(&sections),
    }
}

struct Known<'a> {
    vectors: &'a Vectors,
    matching: Matching,
    rows: HashMap<String, Vec<usize>>,
}

impl Known<'_> {
    fn key(&self, word: &str) -> String {
        if self.matching.case_sensitive { word.into() } else { word.to_uppercase() }
    }

    /// The rows of all forms of `word`.
    fn forms(&self, word: &str) -> &[usize] {
        self.rows.get(&self.key(word)).map_or(&[], Vec::as_slice)
    }

    fn direction(&self, word: &str) -> Result<Option<Vec<f32>>> {
        let Some(&row) = self.forms(word).first() else { return Ok(None) };
        let mut vector = vec![0.0; self.vectors.dimensions()];
        self.vectors.read_row(row, &mut vector)?;
        Ok(self.vectors.normalize(&mut vector).then_some(vector))
    }

    fn score_pairs(&self, pairs: &[([&str; 2], f64)]) -> Result<Evaluation> {
        let (mut cosines, mut scores) = (Vec::new(), Vec::new());
        for &([first, second], score) in pairs {
            if let (Some(first), Some(second)) = (self.direction(first)?, self.direction(second)?) {
                cosines.push(f64::from(self.vectors.kernels.dot(&first, &second)));
                scores.push(score);
            }
        }
        let (spearman, pearson) = (correlation(&ranks(&cosines), &ranks(&scores)), correlation(&cosines, &scores));
        let (scored, path) = (scores.len(), self.vectors.path().display());
        if !(spearman.is_finite() && pearson.is_finite()) {
            let problem = "a correlation takes at least two, with different scores";
            return Err(Error::Data(format!(
                "{path} has the words of {scored} of the {} pairs; {problem}",
                pairs.len()
            )));
        }
        Ok(Evaluation::Similarity { spearman, pearson, scored, skipped: pairs.len() - scored })
    }

    fn score_analogies(&self, sections: &[(&str, Vec<[&str; 4]>)]) -> Result<Evaluation> {
        let (mut queries, mut asked) = (Vec::new(), Vec::new());
        let mut outcomes: Vec<_> = sections.iter().map(|(_, questions)| vec![None; questions.len()]).collect();
        let questions = sections.iter().flat_map(|(_, questions)| questions);
        for (&[a, b, c, answer], outcome) in questions.zip(outcomes.iter_mut().flatten()) {
            if let (Some(from), Some(to), Some(mut direction), [_, ..]) =
                (self.direction(a)?, self.direction(b)?, self.direction(c)?, self.forms(answer))
            {
                direction.iter_mut().zip(from.iter().zip(to)).for_each(|(sum, (from, to))| *sum += to - from);
                if self.vectors.normalize(&mut direction) {
                    queries.push(Query { direction, excluded: [a, b, c].map(|word| self.forms(word)).concat() });
                    asked.push((answer, outcome));
                }
            }
        }
        if queries.is_empty() {
            return Err(Error::Data(format!("{} lacks a word of every question", self.vectors.path().display())));
        }
        let search = Search::among_first(self.vectors, self.vectors.len().min(self.matching.words))?;
        for ((answer, outcome), best) in asked.into_iter().zip(search.best_rows(&queries, 1)?) {
            *outcome = Some(best.iter().any(|(row, _)| self.forms(answer).contains(row)));
        }
        let named =
            sections.iter().zip(&outcomes).map(|((name, _), own)| (name.to_string(), AnalogyScore::of(own.iter())));
        Ok(Evaluation::Analogy { total: AnalogyScore::of(outcomes.iter().flatten()), sections: named.collect() })
    }
}

/// Equal values share the mean of their ranks.
fn ranks(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank =
        |value: &f64| sorted.partition_point(|other| other < value) + sorted.partition_point(|other| other <= value);
    values.iter().map(|value| rank(value) as f64 / 2.0).collect()
}

fn correlation(xs: &[f64], ys: &[f64]) -> f64 {
    let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
    let covariance = |xs: &[f64], ys: &[f64]| {
        let (x_mean, y_mean) = (mean(xs), mean(ys));
        xs.iter().zip(ys).map(|(x, y)| (x - x_mean) * (y - y_mean)).sum::<f64>()
    };
    covariance(xs, ys) / (covariance(xs, xs) * covariance(ys, ys)).sqrt()
}
