//! Splitting labelled rows so that each part has the same mix of classes.

use std::hash::BuildHasher;

use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashSet, HashTable};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::labels::quoted;
use super::{Labels, Parts, Rows, SplitSettings, Texts};
use crate::error::{Error, Result};
use crate::rng::{self, Rng};

/// Where the copies of one text may go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Duplicates {
    /// All into one part, so that no score comes from memory.
    #[default]
    Together,
    /// Anywhere, as in a plain random split.
    Split,
}

/// How labelled rows are held out: the `[data]` table of a classifier's recipe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LabelledSplit {
    /// The share for validation.
    pub valid_fraction: f64,
    /// The share for testing.
    pub test_fraction: f64,
    /// Where the rows go whose texts are equal once cleaned.
    pub duplicates: Duplicates,
}

impl Default for LabelledSplit {
    fn default() -> Self {
        Self { valid_fraction: 0.1, test_fraction: 0.1, duplicates: Duplicates::Together }
    }
}

impl LabelledSplit {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        SplitSettings { valid_fraction: self.valid_fraction, test_fraction: self.test_fraction }.validate()
    }

    /// The numbers of the `rows` of each part, rising. Nothing is cut for the parts that are `given`, which are the
    /// validation and the test part, and the rows that copy one of theirs are in no part.
    pub(crate) fn split(
        &self,
        rows: &Rows,
        labels: &Labels,
        given: [Option<&Rows>; 2],
        seed: u64,
    ) -> Result<Parts<Vec<u32>>> {
        let together = self.duplicates == Duplicates::Together;
        let copies = if together { Copies::of(&rows.texts) } else { Copies::none(rows.len()) };
        let mut plan = Plan {
            rows,
            copies: &copies,
            places: vec![Place::Train; rows.len()],
            left: rows.class_counts(labels.len()),
        };

        let held_out: HashSet<&str> =
            given.iter().flatten().filter(|_| together).flat_map(|part| part.texts.iter()).collect();
        let mut groups = copies.firsts.clone();
        if !held_out.is_empty() {
            groups
                .extract_if(.., |first| held_out.contains(rows.texts.get(*first as usize)))
                .for_each(|first| plan.put(first, Place::Nowhere));
        }
        if let Some(class) = plan.left.iter().position(|&left| left == 0) {
            return Err(Error::Data(format!(
                "every training text of the class {} is also held out; pass other rows, or --set data.duplicates=split",
                quoted(labels.name(class))
            )));
        }

        Rng::new(seed).fork(rng::label("split")).shuffle(&mut groups);
        let counts = plan.left.clone();
        let parts = [
            (Place::Test, "test", self.test_fraction, given[1]),
            (Place::Valid, "valid", self.valid_fraction, given[0]),
        ];
        for (place, flag, fraction, _) in parts.into_iter().filter(|(.., given)| given.is_none()) {
            if !plan.cut(&groups, place, quotas(&counts, fraction)) {
                return Err(Error::Data(format!(
                    "{} distinct texts in {} classes are too few to hold any out and still train on each class; add \
                     rows, pass --{flag}, or check which column has the labels",
                    groups.len(),
                    labels.len()
                )));
            }
        }
        let numbers =
            |place: &Place| (0..).zip(&plan.places).filter(|(_, own)| *own == place).map(|(row, _)| row).collect();
        Ok(Parts { train: Place::Train, valid: Place::Valid, test: Place::Test }.map(numbers))
    }
}

/// Each class's share, rounded so that the errors do not add up.
fn quotas(counts: &[usize], fraction: f64) -> Vec<usize> {
    let share = |rows: usize| (rows as f64 * fraction).round() as usize;
    let before = counts.iter().scan(0, |total, &count| Some(std::mem::replace(total, *total + count)));
    before.zip(counts).map(|(before, count)| share(before + count) - share(before)).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Train,
    Valid,
    Test,
    Nowhere,
}

/// Moves groups of copies, each known by its first row, out of the training part.
struct Plan<'a> {
    rows: &'a Rows,
    copies: &'a Copies,
    places: Vec<Place>,
    /// The training rows of each class.
    left: Vec<usize>,
}

impl Plan<'_> {
    fn put(&mut self, first: u32, place: Place) {
        for row in self.copies.group(first) {
            self.places[row] = place;
            self.left[self.rows.classes[row] as usize] -= 1;
        }
    }

    /// Takes the group's rows out of `room`, by class, if they all fit.
    fn claim(&self, first: u32, room: &mut [usize]) -> bool {
        let classes = || self.copies.group(first).map(|row| self.rows.classes[row] as usize);
        let overflow = classes().position(|class| room[class].checked_sub(1).map(|less| room[class] = less).is_none());
        classes().take(overflow.unwrap_or(0)).for_each(|class| room[class] += 1);
        overflow.is_none()
    }

    /// Fills `place` up to its `quotas` with the first `groups` that fit. Returns whether it got any.
    fn cut(&mut self, groups: &[u32], place: Place, quotas: Vec<usize>) -> bool {
        let mut spare: Vec<usize> = self.left.iter().map(|left| left - 1).collect();
        let mut room: Vec<usize> = quotas.iter().zip(&spare).map(|(quota, spare)| *quota.min(spare)).collect();
        let (wanted, mut taken) = (room.iter().sum::<usize>(), 0);
        for &first in groups {
            if taken == wanted {
                break;
            }
            if self.places[first as usize] == Place::Train && self.claim(first, &mut room) {
                self.put(first, place);
                taken += self.copies.group(first).count();
            }
        }
        if taken > 0 {
            return true;
        }
        let mut free: Vec<u32> =
            groups.iter().copied().filter(|&first| self.places[first as usize] == Place::Train).collect();
        free.sort_by_cached_key(|&first| self.copies.group(first).count());
        free.into_iter().find(|&first| self.claim(first, &mut spare)).inspect(|&first| self.put(first, place)).is_some()
    }
}

/// Which texts are equal.
pub(crate) struct Copies {
    /// The first row with each text, rising.
    pub firsts: Vec<u32>,
    /// For each row another with its text, or 0 at the end of that chain; row 0 follows none.
    next: Vec<u32>,
}

impl Copies {
    pub fn of(texts: &Texts) -> Self {
        let hasher = DefaultHashBuilder::default();
        let hashes: Vec<u64> =
            (0..texts.len()).into_par_iter().with_min_len(1 << 12).map(|row| hasher.hash_one(texts.get(row))).collect();
        let mut seen: HashTable<u32> = HashTable::with_capacity(texts.len());
        let (mut firsts, mut next) = (Vec::with_capacity(texts.len()), vec![0; texts.len()]);
        for (row, &hash) in hashes.iter().enumerate() {
            let is_equal = |&other: &u32| hashes[other as usize] == hash && texts.get(other as usize) == texts.get(row);
            match seen.entry(hash, is_equal, |&other| hashes[other as usize]) {
                Entry::Occupied(first) => next[row] = std::mem::replace(&mut next[*first.get() as usize], row as u32),
                Entry::Vacant(slot) => firsts.push(*slot.insert(row as u32).get()),
            }
        }
        Self { firsts, next }
    }

    fn none(rows: usize) -> Self {
        Self { firsts: (0..rows as u32).collect(), next: vec![0; rows] }
    }

    /// The rows with the text of the row `first`.
    pub fn group(&self, first: u32) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(first as usize), |&row| Some(self.next[row] as usize).filter(|&next| next != 0))
    }
}
