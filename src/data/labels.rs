//! The classes of labelled text.

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use super::Texts;
use crate::error::{Error, Result};

/// The most classes that labelled text may have.
const MAX_CLASSES: usize = 100_000;
/// The most rows that one source may have.
const MAX_ROWS: usize = 50_000_000;
/// A class with one row, or with this many times fewer than the largest, gets a warning.
const STRAY_RARITY: usize = 1000;
/// How many items a message lists.
const LISTED: usize = 12;

/// Texts, each with its class.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rows {
    /// The texts.
    pub texts: Texts,
    /// For each text, a place in the [`Labels`].
    pub classes: Vec<u32>,
}

impl Rows {
    /// How many rows there are.
    pub fn len(&self) -> usize {
        self.classes.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.classes.is_empty()
    }

    /// How many rows each of so many `classes` has.
    pub fn class_counts(&self, classes: usize) -> Vec<usize> {
        let mut counts = vec![0; classes];
        self.classes.iter().for_each(|&class| counts[class as usize] += 1);
        counts
    }

    /// The rows with these numbers.
    pub(crate) fn select(&self, rows: &[u32]) -> Self {
        let bytes = rows.iter().map(|&row| self.texts.get(row as usize).len()).sum();
        let mut texts = Texts::with_capacity(rows.len(), bytes);
        rows.iter().for_each(|&row| texts.push(self.texts.get(row as usize)));
        Self { texts, classes: rows.iter().map(|&row| self.classes[row as usize]).collect() }
    }
}

/// The classes, ordered by their values: as numbers if all are numbers, and else by alphabet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Labels(Vec<Label>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Label {
    value: String,
    name: String,
}

impl Labels {
    /// How many classes there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What to call `class`: its name from the file of names, or else its value.
    pub fn name(&self, class: usize) -> &str {
        &self.0[class].name
    }

    /// How the data spells `class`.
    pub fn value(&self, class: usize) -> &str {
        &self.0[class].value
    }

    /// The names of the classes, in order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.iter().map(|label| label.name.as_str())
    }

    pub(super) fn set_names(&mut self, names: impl IntoIterator<Item = String>) {
        self.0.iter_mut().zip(names).for_each(|(label, name)| label.name = name);
    }
}

impl<'a> FromIterator<&'a str> for Labels {
    /// The classes of these values. Of those that differ only in case or in spaces around them, the first is kept.
    fn from_iter<I: IntoIterator<Item = &'a str>>(values: I) -> Self {
        let mut keyed: Vec<(String, &str)> = values.into_iter().map(|value| (fold(value), value.trim())).collect();
        keyed.sort_by(|(one, _), (other, _)| one.cmp(other));
        keyed.dedup_by(|(one, _), (other, _)| one == other);
        if keyed.iter().all(|(key, _)| key.parse::<f64>().is_ok()) {
            let number = |key: &str| key.parse::<f64>().unwrap_or_default();
            keyed.sort_by(|(one, _), (other, _)| number(one).total_cmp(&number(other)));
        }
        Self(keyed.into_iter().map(|(_, value)| Label { value: value.into(), name: value.into() }).collect())
    }
}

/// What the spellings of one label have in common. Tables that have passed through floats write 1 as `1.0` or `1e+00`.
pub(super) fn fold(label: &str) -> String {
    let label = label.trim().nfkc().collect::<String>().to_lowercase();
    match label.parse::<f64>() {
        Ok(number) if number.fract() == 0.0 && number.abs() < 1e15 && label.contains(['.', '+']) => number.to_string(),
        _ => label,
    }
}

/// The first few `items`, in quotes, for a message.
pub(super) fn listed<'a>(items: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = items.len().checked_sub(LISTED).filter(|&more| more > 0).map(|more| format!(" and {more} more"));
    items.take(LISTED).map(quoted).collect::<Vec<_>>().join(", ") + &more.unwrap_or_default()
}

/// The start of `text` on one line, in quotes, for a message.
pub(super) fn quoted(text: &str) -> String {
    let start: String = text.chars().take(40).map(|c| if c.is_control() { ' ' } else { c }).collect();
    format!("'{}{}'", start.trim(), if text.chars().nth(40).is_some() { "…" } else { "" })
}

/// Rows as they are read, before the classes are known: each spelling of a label is a class of its own.
#[derive(Debug, Default)]
pub(crate) struct RawRows {
    pub(super) rows: Rows,
    /// Each with the place where it first stands.
    spellings: Vec<(String, String)>,
    numbers: HashMap<String, u32>,
}

impl RawRows {
    pub(super) fn with_capacity(bytes: usize) -> Self {
        Self { rows: Rows { texts: Texts::with_capacity(0, bytes), classes: Vec::new() }, ..Self::default() }
    }

    /// The number of this spelling. `place` names where it stands.
    pub(super) fn class(&mut self, label: &str, place: impl FnOnce() -> String) -> Result<u32> {
        if let Some(&class) = self.numbers.get(label) {
            return Ok(class);
        }
        let (class, place) = (self.spellings.len(), place());
        if label.trim().is_empty() {
            return Err(Error::Data(format!("{place} has no label; give it one, or remove the row")));
        }
        if class == MAX_CLASSES {
            let advice = "check that the labels are in the column that --label-column names";
            return Err(Error::Data(format!("{place} goes over the limit of {MAX_CLASSES} classes; {advice}")));
        }
        self.numbers.insert(label.into(), class as u32);
        self.spellings.push((label.into(), place));
        Ok(class as u32)
    }

    #[inline]
    pub(super) fn push(&mut self, text: &str, class: u32) -> Result<()> {
        if self.rows.len() == MAX_ROWS {
            return Err(Error::Data(format!("there are too many rows: the limit is {MAX_ROWS}")));
        }
        self.rows.texts.push(text);
        self.rows.classes.push(class);
        Ok(())
    }

    pub fn concat(pieces: Vec<Self>) -> Result<Self> {
        let (mut all, mut texts) = (Self::default(), Vec::new());
        for Self { rows, spellings, .. } in pieces {
            let classes = spellings.into_iter().map(|(label, place)| all.class(&label, || place));
            let classes = classes.collect::<Result<Vec<u32>>>()?;
            all.rows.classes.extend(rows.classes.iter().map(|&class| classes[class as usize]));
            texts.push(rows.texts);
        }
        all.rows.texts = Texts::concat(texts);
        Ok(all)
    }

    /// Each class in its commonest spelling, so that one slip does not rename it.
    pub fn labels(&self) -> Labels {
        let mut counted = Vec::from_iter(self.spellings.iter().zip(self.rows.class_counts(self.spellings.len())));
        counted.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        counted.into_iter().map(|((label, _), _)| label.as_str()).collect()
    }

    /// A warning about labels so rare that they are likely to be slips, such as `pos.`, `n/a` or a row of totals.
    pub fn strays(&self) -> Option<String> {
        let mut classes: HashMap<String, usize> = HashMap::new();
        for ((label, _), count) in self.spellings.iter().zip(self.rows.class_counts(self.spellings.len())) {
            *classes.entry(fold(label)).or_default() += count;
        }
        let most = classes.values().max().filter(|&&most| most > 2)?;
        let is_rare = |(label, _): &&(String, String)| classes[&fold(label)] <= (most / STRAY_RARITY).max(1);
        let rare: Vec<_> = self.spellings.iter().filter(is_rare).collect();
        let (labels, (_, place)) = (listed(rare.iter().map(|(label, _)| label.as_str())), rare.first()?);
        Some(format!("warning: next to no rows have the label {labels}, which may be a slip; see {place}"))
    }

    /// The rows with the classes of `labels`, which they may give by value or by name.
    pub fn classified(mut self, labels: &Labels) -> Result<Rows> {
        let names = labels.0.iter().zip(0..).map(|(label, class)| (fold(&label.name), class));
        let values = labels.0.iter().zip(0..).map(|(label, class)| (fold(&label.value), class));
        let known: HashMap<String, u32> = names.chain(values).collect();
        let class_of = |(label, place): &(String, String)| {
            known.get(&fold(label)).copied().ok_or_else(|| {
                let (label, values) = (quoted(label), listed(labels.0.iter().map(|label| label.value.as_str())));
                Error::Data(format!("{place} has the label {label}, which the training rows lack; they have {values}"))
            })
        };
        let classes = self.spellings.iter().map(class_of).collect::<Result<Vec<u32>>>()?;
        self.rows.classes.iter_mut().for_each(|class| *class = classes[*class as usize]);
        Ok(self.rows)
    }
}
