//! The figures of an [`Exploration`](super::Exploration), and how each is counted.

use std::cmp::Reverse;

use hashbrown::HashMap;
use serde::Serialize;

use crate::data::{Labels, Rows, Texts};
use crate::error::Result;
use crate::vectors::{Found, Vectors};

/// The length of each list of tokens.
const LISTED: usize = 20;
const MAX_BINS: usize = 60;
/// A token gives a label away if it takes this much of the way from the class's share of all rows to certainty.
const GIVEAWAY_GAIN: f64 = 0.75;

/// A class, a token or a character, and how often it occurs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Count {
    /// What is counted.
    pub name: String,
    /// How often it occurs.
    pub count: usize,
}

/// How long the rows are.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Lengths {
    /// All together.
    pub total: usize,
    /// The shortest.
    pub min: usize,
    /// Half are no longer.
    pub median: usize,
    /// The average.
    pub mean: f64,
    /// 95% are no longer.
    pub p95: usize,
    /// The longest.
    pub max: usize,
    /// The width of a bin, and the rows in each. It leaves out the longest hundredth, which would squeeze the rest.
    #[serde(skip)]
    pub(super) histogram: (usize, Vec<usize>),
}

impl Lengths {
    /// There is at least one.
    pub(super) fn of(lengths: impl Iterator<Item = usize>) -> Self {
        let mut sorted: Vec<usize> = lengths.collect();
        sorted.sort_unstable();
        let within = |percent: usize| sorted[(sorted.len() * percent).div_ceil(100).saturating_sub(1)];
        let (total, step) = (sorted.iter().sum(), within(99) / MAX_BINS + 1);
        let mut bins = vec![0; within(99) / step + 1];
        sorted.iter().for_each(|length| bins.get_mut(length / step).into_iter().for_each(|bin| *bin += 1));
        let (mean, histogram) = (total as f64 / sorted.len() as f64, (step, bins));
        Self { total, min: within(0), median: within(50), mean, p95: within(95), max: within(100), histogram }
    }
}

/// The different tokens, or characters.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inventory {
    /// How many there are.
    pub distinct: usize,
    /// How many of them occur only once.
    pub once: usize,
    /// The commonest, in order.
    pub commonest: Vec<Count>,
}

impl Inventory {
    pub(super) fn of(counts: &[(impl AsRef<str>, usize)]) -> Self {
        let once = counts.iter().filter(|(_, count)| *count == 1).count();
        Self {
            distinct: counts.len(),
            once,
            commonest: commonest(counts.iter().map(|(name, count)| (name.as_ref(), *count))),
        }
    }
}

fn commonest<'a>(counts: impl Iterator<Item = (&'a str, usize)>) -> Vec<Count> {
    let mut counts: Vec<_> = counts.map(|(name, count)| (Reverse(count), name)).collect();
    counts.sort_unstable();
    counts.into_iter().take(LISTED).map(|(Reverse(count), name)| Count { name: name.into(), count }).collect()
}

/// Each different item with its count.
pub(super) fn tally<T: Eq + std::hash::Hash>(items: impl Iterator<Item = T>) -> Vec<(T, usize)> {
    let mut counts = HashMap::new();
    items.for_each(|item| *counts.entry(item).or_default() += 1);
    counts.into_iter().collect()
}

/// How much of the text a vector file knows.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Coverage {
    /// The share of the different tokens that are words of the file.
    pub distinct: f64,
    /// The share of all tokens that are.
    pub tokens: f64,
    /// Whether the file makes vectors for the others from their character n-grams.
    pub has_subwords: bool,
    /// The commonest tokens that are not words of the file.
    pub missing: Vec<Count>,
}

impl Coverage {
    pub(super) fn of(counts: &[(&str, usize)], vectors: &Vectors) -> Result<Self> {
        let missing: Vec<_> = counts.iter().copied().filter(|(token, _)| vectors.find(token).is_none()).collect();
        let total = |counts: &[(&str, usize)]| counts.iter().map(|(_, count)| count).sum::<usize>();
        let known = |missing: usize, all: usize| (all - missing) as f64 / all.max(1) as f64;
        Ok(Self {
            distinct: known(missing.len(), counts.len()),
            tokens: known(total(&missing), total(counts)),
            has_subwords: vectors.read("an unknown word", &mut vec![0.0; vectors.dimensions()])? == Found::Subwords,
            missing: commonest(missing.into_iter()),
        })
    }
}

/// A token whose rows nearly all have one label.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Giveaway {
    /// The token.
    pub token: String,
    /// The name of the class.
    pub label: String,
    /// How many rows hold the token.
    pub rows: usize,
    /// How many of those have the label.
    pub rows_with_label: usize,
}

/// The rows that hold one token, counted class by class.
#[derive(Default)]
struct Spread {
    rows: usize,
    last_row: Option<usize>,
    /// Each a count of rows and their class.
    current: (usize, u32),
    best: (usize, u32),
}

impl Giveaway {
    /// The tokens of the cleaned `texts` that give the classes of `rows` away, those that settle most rows first.
    pub(super) fn find(texts: &Texts, rows: &Rows, labels: &Labels) -> Vec<Self> {
        let mut by_class: Vec<usize> = (0..rows.len()).collect();
        by_class.sort_by_key(|&row| rows.classes[row]);
        let mut spreads: HashMap<&str, Spread> = HashMap::new();
        for (row, class) in by_class.into_iter().map(|row| (row, rows.classes[row])) {
            for token in texts.get(row).split_ascii_whitespace() {
                let spread = spreads.entry(token).or_default();
                if spread.last_row.replace(row) != Some(row) {
                    spread.rows += 1;
                    spread.current = (if spread.current.1 == class { spread.current.0 + 1 } else { 1 }, class);
                    spread.best = spread.best.max(spread.current);
                }
            }
        }
        let counts = rows.class_counts(labels.len());
        let gives_away = |(_, Spread { rows: holding, best: (hits, class), .. }): &(&str, Spread)| {
            let share = counts[*class as usize] as f64 / rows.len() as f64;
            least_likely_share(*hits, *holding) >= share + GIVEAWAY_GAIN * (1.0 - share)
        };
        let mut found: Vec<_> = spreads.into_iter().filter(gives_away).collect();
        found.sort_unstable_by_key(|&(token, Spread { best: (hits, _), .. })| (Reverse(hits), token));
        let describe = |(token, Spread { rows, best: (hits, class), .. }): (&str, Spread)| Self {
            token: token.into(),
            label: labels.name(class as usize).into(),
            rows,
            rows_with_label: hits,
        };
        found.into_iter().take(LISTED).map(describe).collect()
    }
}

/// The lower end of Wilson's interval of two deviations, so that a few rows prove nothing.
fn least_likely_share(hits: usize, tries: usize) -> f64 {
    let (hits, tries) = (hits as f64, tries as f64);
    (hits + 2.0 - 2.0 * (hits * (tries - hits) / tries + 1.0).sqrt()) / (tries + 4.0)
}
