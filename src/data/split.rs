//! Cutting a text into parts for training, validation and testing.

use serde::{Deserialize, Serialize};

use crate::error::{Result, check_setting};
use crate::text::Unit;

/// One thing for each part of the data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parts<T> {
    /// What the model learns from.
    pub train: T,
    /// What picks the best epoch.
    pub valid: T,
    /// What is scored once, at the end.
    pub test: T,
}

impl<T> Parts<T> {
    /// Applies `change` to each part.
    pub fn map<U>(&self, mut change: impl FnMut(&T) -> U) -> Parts<U> {
        Parts { train: change(&self.train), valid: change(&self.valid), test: change(&self.test) }
    }

    /// As [`map`](Self::map), up to the first error.
    pub fn try_map<U>(&self, mut change: impl FnMut(&T) -> Result<U>) -> Result<Parts<U>> {
        Ok(Parts { train: change(&self.train)?, valid: change(&self.valid)?, test: change(&self.test)? })
    }

    /// Each part with its name.
    pub fn named(&self) -> [(&'static str, &T); 3] {
        [("training", &self.train), ("validation", &self.valid), ("test", &self.test)]
    }
}

/// How much of the data is held out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SplitSettings {
    /// The share for validation.
    pub valid_fraction: f64,
    /// The share for testing.
    pub test_fraction: f64,
}

impl SplitSettings {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        check_setting("data.valid_fraction", self.valid_fraction, 1e-6..=0.45)?;
        check_setting("data.test_fraction", self.test_fraction, 1e-6..=0.45)
    }

    /// Cuts the parts that are not given from the end of `text`: the test part last, the validation part before it.
    pub(super) fn split<'a>(
        &self,
        unit: Unit,
        mut text: &'a str,
        [valid, test]: [Option<&'a str>; 2],
    ) -> Parts<&'a str> {
        let tokens = unit.count(text) as f64;
        let mut cut = |fraction: f64| {
            let tail;
            (text, tail) = text.split_at(unit.start_of_last(text, (tokens * fraction).ceil() as usize));
            tail
        };
        let test = test.unwrap_or_else(|| cut(self.test_fraction));
        let valid = valid.unwrap_or_else(|| cut(self.valid_fraction));
        Parts { train: text, valid, test }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTINGS: SplitSettings = SplitSettings { valid_fraction: 0.25, test_fraction: 0.125 };

    #[test]
    fn parts_are_contiguous_and_counted_in_characters() {
        let Parts { train, valid, test } = SETTINGS.split(Unit::Character, "abcde北é😀", [None, None]);
        assert_eq!([train, valid, test], ["abcde", "北é", "😀"]);
    }

    #[test]
    fn words_stay_whole() {
        let Parts { train, valid, test } = SETTINGS.split(Unit::Word, "a bb c dd e \n 北é hh ", [None, None]);
        assert_eq!([train, valid, test], ["a bb c dd e ", "\n 北é ", "hh "]);
    }

    #[test]
    fn a_given_part_takes_nothing_from_the_text() {
        let Parts { train, valid, test } = SETTINGS.split(Unit::Character, "abcdefgh", [None, Some("xyz")]);
        assert_eq!([train, valid, test], ["abcdef", "gh", "xyz"]);
    }
}
