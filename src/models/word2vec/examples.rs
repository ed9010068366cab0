//! Turning a chunk of text into examples: thinning out frequent words, drawing windows, and drawing noise.

use hashbrown::HashMap;

use super::corpus::END_OF_LINE;
use super::{Architecture, Corpus, SubwordSettings, Word2vecSettings};
use crate::backend::cpu::words::Examples;
use crate::rng::Rng;

/// Examples are handed on once they have this many rows, which keeps them in the fastest cache.
const BATCH_ROWS: usize = 2048;
/// The most neighbours that share noise words. Their updates add up, and too many would overshoot.
const MOST_SHARING: usize = 10;
const COIN_BITS: u32 = 24;

/// Draws words by weight in constant time, by Walker's alias method: a random word, or by a coin its alias.
#[derive(Debug)]
struct Noise(Vec<(u32, u32)>);

impl Noise {
    fn new(weights: &[f64]) -> Self {
        let mean = weights.iter().sum::<f64>() / weights.len() as f64;
        let mut shares: Vec<f64> = weights.iter().map(|weight| weight / mean).collect();
        let mut table: Vec<_> = (0..weights.len() as u32).map(|word| (0, word)).collect();
        let (mut light, mut heavy): (Vec<_>, Vec<_>) = (0..weights.len()).partition(|&word| shares[word] < 1.0);
        while let (Some(word), Some(&alias)) = (light.pop(), heavy.last()) {
            table[word] = ((shares[word] * f64::from(1 << COIN_BITS)) as u32, alias as u32);
            shares[alias] -= 1.0 - shares[word];
            if shares[alias] < 1.0 {
                light.extend(heavy.pop());
            }
        }
        Self(table)
    }

    fn draw(&self, rng: &mut Rng) -> u32 {
        let bits = rng.below(self.0.len() << COIN_BITS);
        let (word, coin) = (bits >> COIN_BITS, bits as u32 % (1 << COIN_BITS));
        let (chance, alias) = self.0[word];
        std::hint::select_unpredictable(coin < chance, word as u32, alias)
    }
}

#[derive(Debug)]
pub(super) struct ExampleMaker {
    settings: Word2vecSettings,
    keep_chances: Vec<f32>,
    noise: Noise,
    /// The input rows of each word, from `starts[word]` on: its own, then those of its n-grams.
    rows: Vec<u32>,
    starts: Vec<usize>,
    /// Only buckets that some word uses get a row. These follow the words' own.
    pub bucket_rows: HashMap<u32, u32>,
}

impl ExampleMaker {
    pub fn new(corpus: &Corpus, settings: &Word2vecSettings, subwords: Option<&SubwordSettings>) -> Self {
        let counts = || corpus.words.iter().map(|&(_, count)| count as f64);
        let common = if settings.subsample == 0.0 { f64::INFINITY } else { settings.subsample * counts().sum::<f64>() };
        let keep_chances = counts().map(|count| ((common / count).sqrt() + common / count) as f32).collect();
        let noise = Noise::new(&counts().map(|count| count.powf(settings.noise_power)).collect::<Vec<_>>());
        let (mut rows, mut starts, mut bucket_rows) = (Vec::new(), vec![0], HashMap::new());
        for ((word, _), own) in corpus.words.iter().zip(0..) {
            rows.push(own);
            if let Some(subwords) = subwords {
                subwords.ngrams().for_each_bucket(word, |bucket| {
                    let next = (corpus.words.len() + bucket_rows.len()) as u32;
                    rows.push(*bucket_rows.entry(bucket).or_insert(next));
                });
            }
            starts.push(rows.len());
        }
        Self { settings: settings.clone(), keep_chances, noise, rows, starts, bucket_rows }
    }

    /// Hands the examples of `chunk` to `learn` in batches, each with the share of the chunk that came before it.
    pub fn make(&self, chunk: &mut Vec<u32>, rng: &mut Rng, mut learn: impl FnMut(&Examples, f64)) {
        chunk.retain(|&word| self.keep_chances.get(word as usize).is_none_or(|&chance| rng.uniform() < chance));
        let (mut examples, mut done, mut handed_on) =
            (Examples::new(self.settings.negatives, !self.shares_noise()), 0, 0);
        for line in chunk.split(|&word| word == END_OF_LINE).filter(|line| line.len() > 1) {
            for (at, &word) in line.iter().enumerate() {
                let reach = 1 + rng.below(self.settings.window);
                let near = line[at.saturating_sub(reach)..at].iter().chain(line[at + 1..].iter().take(reach));
                self.add(word, near.copied(), rng, &mut examples);
                done += 1;
                if examples.inputs.len() + examples.outputs.len() >= BATCH_ROWS {
                    learn(&examples, std::mem::replace(&mut handed_on, done) as f64 / chunk.len() as f64);
                    examples.clear();
                }
            }
        }
        learn(&examples, handed_on as f64 / chunk.len().max(1) as f64);
    }

    fn add(&self, word: u32, near: impl Iterator<Item = u32>, rng: &mut Rng, examples: &mut Examples) {
        let rows = |word: u32| &self.rows[self.starts[word as usize]..self.starts[word as usize + 1]];
        let mut predict = |word: u32, outputs: &mut Vec<u32>| {
            outputs.push(word);
            outputs.extend((0..self.settings.negatives).map(|_| self.noise.draw(rng)));
        };
        match self.settings.architecture {
            Architecture::Cbow => {
                examples.inputs.extend(near.flat_map(rows));
                predict(word, &mut examples.outputs);
                examples.end_example();
            }
            // The word predicts its neighbours, so that its many rows are read and written once for all of them.
            Architecture::SkipGram if !self.shares_noise() => {
                examples.inputs.extend(rows(word));
                near.for_each(|near| predict(near, &mut examples.outputs));
                examples.end_example();
            }
            // The neighbours predict the word against the same noise, so those rows are read and written once.
            Architecture::SkipGram => {
                let mut near = near.peekable();
                while near.peek().is_some() {
                    examples.inputs.extend(near.by_ref().take(MOST_SHARING));
                    predict(word, &mut examples.outputs);
                    examples.end_example();
                }
            }
        }
    }

    fn shares_noise(&self) -> bool {
        self.settings.architecture == Architecture::SkipGram && self.bucket_rows.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::super::corpus::tests::corpus;
    use super::*;

    const SETTINGS: Word2vecSettings = Word2vecSettings {
        architecture: Architecture::SkipGram,
        dimensions: 1,
        window: 2,
        negatives: 1,
        noise_power: 0.75,
        min_count: 1,
        subsample: 0.0,
    };

    #[test]
    fn noise_follows_its_weights() {
        let (weights, mut rng, mut counts) = ([50.0, 0.0, 25.0, 1.0, 4.0, 20.0], Rng::new(1), [0.0_f64; 6]);
        let noise = Noise::new(&weights);
        (0..100_000).for_each(|_| counts[noise.draw(&mut rng) as usize] += 0.001);
        assert!(counts.iter().zip(weights).all(|(count, weight)| (count - weight).abs() <= 0.1 * weight.sqrt()));
    }

    #[test]
    fn nearer_words_pair_more_often_and_never_across_lines() {
        let maker = ExampleMaker::new(&corpus(&["a b c d e"], 1, 100), &SETTINGS, None);
        let mut pairs = [[0_usize; 5]; 5];
        maker.make(&mut [0, 1, 2, 3, END_OF_LINE, 4, END_OF_LINE].repeat(1000), &mut Rng::new(1), |examples, _| {
            let mut start = 0;
            for &[end, outputs_end] in examples.ends() {
                let word = examples.outputs[outputs_end - 2] as usize;
                examples.inputs[start..end].iter().for_each(|&near| pairs[word][near as usize] += 1);
                start = end;
            }
        });
        let halves = pairs.map(|row| row.map(|count| (count + 60) / 500));
        assert_eq!(halves, [[0, 2, 1, 0, 0], [2, 0, 2, 1, 0], [1, 2, 0, 2, 0], [0, 1, 2, 0, 0], [0; 5]]);
        assert_eq!((pairs[0][3], pairs[4]), (0, [0; 5]));
    }

    #[test]
    fn frequent_words_are_thinned_out_as_word2vec_does() {
        let text = "a ".repeat(96) + "b b b b";
        let maker =
            ExampleMaker::new(&corpus(&[&text], 1, 100), &Word2vecSettings { subsample: 0.06, ..SETTINGS }, None);
        let mut chunk = [0, 1].repeat(10_000);
        maker.make(&mut chunk, &mut Rng::new(1), |_, _| ());
        let kept = |word| chunk.iter().filter(|&&other| other == word).count();
        // sqrt(1/16) + 1/16
        assert!(kept(0).abs_diff(3125) < 150 && kept(1) == 10_000);
    }
}
