//! Reading a binary file field by field. Every failure names its field.

use std::ops::{Range, RangeInclusive};

use super::Parsed;

pub(super) struct Fields<'a> {
    pub bytes: &'a [u8],
    pub at: usize,
}

impl Fields<'_> {
    pub fn left(&self) -> usize {
        self.bytes.len() - self.at
    }

    /// Passes over `count` items of `size` bytes, and returns where they are.
    pub fn skip(&mut self, field: &str, count: usize, size: usize) -> Parsed<Range<usize>> {
        self.ensure_room(field, count, size)?;
        let start = self.at;
        self.at += count * size;
        Ok(start..self.at)
    }

    pub fn ensure_room(&self, field: &str, count: usize, size: usize) -> Parsed<()> {
        let (needed, left) = (count as u128 * size as u128, self.left());
        if needed > left as u128 {
            return Err(format!(
                "it ends within {field}: {needed} bytes are needed at byte {}, and {left} are left",
                self.at
            ));
        }
        Ok(())
    }

    pub fn array<const N: usize>(&mut self, field: &str) -> Parsed<[u8; N]> {
        Ok(self.bytes[self.skip(field, 1, N)?].try_into().expect("the range has this length"))
    }

    pub fn flag(&mut self, field: &str) -> Parsed<bool> {
        Ok(within(field, u8::from_le_bytes(self.array(field)?), 0..=1)? == 1)
    }

    pub fn int(&mut self, field: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
        within(field, i32::from_le_bytes(self.array(field)?), range)
    }

    pub fn long(&mut self, field: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
        within(field, i64::from_le_bytes(self.array(field)?), range)
    }

    /// The bytes up to the next `end`, which is passed over too.
    pub fn until(&mut self, end: u8) -> Option<Range<usize>> {
        let word = self.at..self.at + memchr::memchr(end, &self.bytes[self.at..])?;
        self.at = word.end + 1;
        Some(word)
    }
}

pub(super) fn within(field: &str, value: impl Into<i128>, range: RangeInclusive<usize>) -> Parsed<usize> {
    let value = value.into();
    usize::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(|| match range.into_inner() {
        (only, highest) if only == highest => format!("{field} is {value}, but must be {only}"),
        (lowest, highest) => format!("{field} is {value}, but must be from {lowest} to {highest}"),
    })
}
