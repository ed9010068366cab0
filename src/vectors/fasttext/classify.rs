//! The vector of a whole text, and the labels that a supervised model gives it.

use serde::Serialize;

use super::{END_OF_LINE, FastText, Rows, is_separator, ngrams};
use crate::error::{Error, Result};
use crate::vectors::Vectors;

const LABEL_PREFIX: &[u8] = b"__label__";
/// fastText adds this to every probability before it takes a logarithm, and reports them with it.
const SMOOTHING: f32 = 1e-5;

/// A label that a fastText classifier gives to a text.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The label, with its prefix.
    pub label: String,
    /// Its probability, as fastText reports it: up to 1e-5 too high for each decision that it took.
    pub probability: f32,
}

fn tokens(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| is_separator(byte)).filter(|token| !token.is_empty())
}

impl Vectors {
    /// The vector of a text, as fastText's `get_sentence_vector` gives it: a classifier's hidden layer, or else the
    /// mean direction of the words that have one.
    pub fn sentence(&self, text: impl AsRef<[u8]>) -> Result<Vec<f32>> {
        let mut mean = vec![0.0; self.dimensions()];
        if let Some(model) = self.classifier() {
            model.average(&self.bytes, self.kernels, &self.features(model, text.as_ref())?, &mut mean);
            return self.ensure_finite(text.as_ref(), &mean).map(|()| mean);
        }
        let (mut word, mut count) = (mean.clone(), 0);
        for token in tokens(text.as_ref()) {
            self.read(token, &mut word)?;
            if self.normalize(&mut word) {
                mean.iter_mut().zip(&word).for_each(|(sum, value)| *sum += value);
                count += 1;
            }
        }
        Ok(mean.into_iter().map(|sum| sum / count.max(1) as f32).collect())
    }

    /// The `count` likeliest labels of a text, if this is a supervised fastText model.
    pub fn classify(&self, text: impl AsRef<[u8]>, count: usize) -> Result<Vec<Prediction>> {
        let Some(model) = self.classifier() else {
            return Err(Error::Data(format!("{} is not a supervised fastText model", self.path().display())));
        };
        let (hidden, mut row) = (self.sentence(&text)?, vec![0.0; self.dimensions()]);
        let score = |label| {
            model.output.average(&self.bytes, self.kernels, &[label], &mut row);
            self.kernels.dot(&row, &hidden)
        };
        let scores: Vec<f32> = (0..model.info.labels).map(score).collect();
        self.ensure_finite(text.as_ref(), &scores)?;
        let occurrences = |label: usize| {
            let after_name = &self.bytes[self.dictionary.spans.get(model.words + label).end + 1..];
            bytemuck::pod_read_unaligned::<i64>(&after_name[..8]).to_le()
        };
        let probabilities = match model.info.loss {
            "hs" => tree_probabilities(&scores, (0..scores.len()).map(occurrences).collect()),
            "softmax" => softmax(&scores),
            _ => scores.into_iter().map(|score| tabled_sigmoid(score) + SMOOTHING).collect(),
        };
        let mut ranked: Vec<_> = probabilities.into_iter().enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let name = |label| String::from_utf8_lossy(&self.bytes[self.dictionary.spans.get(model.words + label)]).into();
        Ok(ranked
            .into_iter()
            .take(count)
            .map(|(label, probability)| Prediction { label: name(label), probability })
            .collect())
    }

    fn classifier(&self) -> Option<&FastText> {
        self.fasttext().filter(|model| model.info.model == "supervised")
    }

    /// The rows of a text's words, their character n-grams, and the n-grams of those words.
    fn features(&self, model: &FastText, text: &[u8]) -> Result<Rows> {
        let info = &model.info;
        if info.version.is_none() && info.word_ngrams > 1 {
            let problem = "is from before fastText had versions, when word n-grams were hashed in another way";
            return Err(Error::Data(format!("{} {problem}; only its word vectors can be used", self.path().display())));
        }
        let (mut rows, mut hashes) = (Rows::new(), Vec::new());
        for token in tokens(text).take_while(|&token| token != END_OF_LINE).chain([END_OF_LINE]) {
            let own = self.dictionary.find(&self.bytes, token);
            if own.map_or(!token.starts_with(LABEL_PREFIX), |row| row < model.words) {
                rows.extend(own);
                model.push_subwords(token, &mut rows);
                // fastText keeps these as signed 32-bit numbers, and widens them.
                hashes.push(ngrams::hash(token) as i32 as u64);
            }
        }
        for start in (0..hashes.len()).filter(|_| info.bucket > 0) {
            let mut hash = hashes[start];
            for &next in hashes[start..].iter().take(info.word_ngrams).skip(1) {
                hash = hash.wrapping_mul(116_049_371).wrapping_add(next);
                model.push_bucket((hash % info.bucket as u64) as u32, &mut rows);
            }
        }
        Ok(rows)
    }
}

fn sigmoid(score: f32) -> f32 {
    1.0 / (1.0 + (-score).exp())
}

/// fastText looks this one up in a table of 512 steps from -8 to 8.
fn tabled_sigmoid(score: f32) -> f32 {
    if score.abs() > 8.0 { f32::from(score > 0.0) } else { sigmoid(((score + 8.0) * 32.0).floor() / 32.0 - 8.0) }
}

fn softmax(scores: &[f32]) -> Vec<f32> {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = scores.iter().map(|score| (score - highest).exp()).sum();
    scores.iter().map(|score| (score - highest).exp() / total + SMOOTHING).collect()
}

/// Hierarchical softmax: each score is a choice at a fork of the Huffman tree of the labels' falling `counts`.
fn tree_probabilities(scores: &[f32], mut counts: Vec<i64>) -> Vec<f32> {
    let labels = counts.len();
    let (mut leaves_left, mut next_fork, mut forks) = (labels, labels, Vec::new());
    for _ in 1..labels {
        let children = [(); 2].map(|()| {
            if leaves_left > 0 && counts.get(next_fork).is_none_or(|&fork| counts[leaves_left - 1] < fork) {
                leaves_left -= 1;
                leaves_left
            } else {
                next_fork += 1;
                next_fork - 1
            }
        });
        counts.push(counts[children[0]].saturating_add(counts[children[1]]));
        forks.push(children);
    }
    let mut reached = vec![1.0; counts.len()];
    for (fork, &[left, right]) in forks.iter().enumerate().rev() {
        let (here, rightwards) = (reached[labels + fork], sigmoid(scores[fork]));
        (reached[left], reached[right]) = (here * (1.0 - rightwards + SMOOTHING), here * (rightwards + SMOOTHING));
    }
    reached.truncate(labels);
    reached
}
