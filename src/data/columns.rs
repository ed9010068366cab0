//! Finding a table's header, and the columns of its texts and labels.

use std::path::PathBuf;

use hashbrown::HashSet;
use serde::{Deserialize, Serialize};

use super::Texts;
use super::labels::{fold, listed};
use super::records::{Sample, filled};
use crate::error::{Error, Result};

/// How many rows of titles and notes may stand above a header.
pub(super) const MAX_TITLE_ROWS: usize = 20;
/// In fewer rows than this, labels need not come twice.
pub(super) const FEW_ROWS: usize = 5;

/// Where labelled text has its texts, its labels and the names of those. What is `None` is found if it is obvious.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Columns {
    /// The column of the texts: its name, or its number from 1.
    pub text: Option<String>,
    /// The column of the labels, likewise.
    pub label: Option<String>,
    /// A table that gives each label a name.
    pub names: Option<PathBuf>,
}

/// One of the two columns.
#[derive(Clone, Copy)]
struct Role<'a> {
    /// Also the surest name for it.
    noun: &'static str,
    other_names: &'static str,
    asked: Option<&'a str>,
}

const TEXT_NAMES: &str = "texts review reviews sentence sentences tweet tweets content body message comment document \
                          post utterance question headline sms";
const LABEL_NAMES: &str = "labels class category target sentiment topic polarity emotion intent";

impl Role<'_> {
    /// The columns whose names fit best. A number that was asked for is no name.
    fn named_in(&self, header: &Texts) -> Vec<usize> {
        let is_usual = |name: &str| name == self.noun || self.other_names.split(' ').any(|usual| usual == name);
        let rank = |name: &str| match (self.asked, fold(name)) {
            (Some(asked), _) if asked.parse::<usize>().is_ok() => None,
            (Some(asked), _) if asked == name => Some(0),
            (Some(asked), name) => (fold(asked) == name).then_some(1),
            (None, name) if name == self.noun => Some(0),
            (None, name) if is_usual(&name) => Some(1),
            (None, name) => {
                let is_identifier = name.chars().all(|character| character.is_alphanumeric() || character == '_');
                name.rsplit_once('_').filter(|(_, last)| is_identifier && is_usual(last)).map(|_| 2)
            }
        };
        let ranks: Vec<Option<u8>> = header.iter().map(rank).collect();
        let best = ranks.iter().flatten().min();
        (0..ranks.len()).filter(|&column| best.is_some() && ranks[column].as_ref() == best).collect()
    }
}

/// What is looked for in the table called `name`.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub name: &'a str,
    pub columns: &'a Columns,
    pub needs_labels: bool,
}

/// The columns that were found.
#[derive(Clone, Copy, Debug)]
pub(super) struct Found {
    pub text: usize,
    pub label: Option<usize>,
}

impl<'a> Wanted<'a> {
    fn roles(&self) -> [Role<'a>; 2] {
        [
            Role { noun: "text", other_names: TEXT_NAMES, asked: self.columns.text.as_deref() },
            Role { noun: "label", other_names: LABEL_NAMES, asked: self.columns.label.as_deref() },
        ]
    }

    /// How many of the two columns a row names, and which row of `sample` that is.
    pub fn named_header(&self, sample: &Sample) -> Option<(usize, usize)> {
        let names_in = |cells: &Texts| {
            // A word that comes again further down is a value, as `review` may be among labels.
            let is_value = |column: usize| {
                let rows = sample.rows.iter().filter(|(_, other)| other != cells && column < other.len());
                rows.into_iter().any(|(_, other)| other.get(column) == cells.get(column))
            };
            let is_named = |role: &Role| role.named_in(cells).first().is_some_and(|&column| !is_value(column));
            let usual = self.roles().map(|role| Role { asked: None, ..role });
            self.roles().iter().zip(&usual).filter(|(role, usual)| is_named(role) || is_named(usual)).count()
        };
        let least = if self.needs_labels || sample.is_regular() { 2 } else { 1 };
        let rows = sample.rows.iter().take(MAX_TITLE_ROWS).enumerate();
        let rows = rows.filter(|(row, (_, cells))| cells.len() >= least && (*row == 0 || cells.len() > 1));
        let first_full = sample.rows.iter().position(|(_, cells)| filled(cells) >= least);
        let named = rows.map(|(row, (_, cells))| (names_in(cells), row));
        // One name proves little below the first row, where it may be a text of one word.
        named
            .filter(|&(names, row)| names == 2 || (names == 1 && Some(row) == first_full))
            .min_by_key(|&(names, row)| (2 - names, row))
    }

    /// Finds the columns by the names in `header` if there is one, and else by the values in `rows`.
    pub fn find(&self, header: Option<&Texts>, rows: &[&Texts]) -> Result<Found> {
        let width = header.or(rows.first().copied()).map_or(0, Texts::len);
        let refusal = |problem: String| {
            let columns = match header {
                Some(header) => format!("its columns are {}", listed(header.iter())),
                None => {
                    format!("its first row is {}", rows.first().map_or(String::new(), |cells| listed(cells.iter())))
                }
            };
            Error::Usage(format!("{} {problem}; {columns}", self.name))
        };
        let unclear = |role: Role| {
            let noun = role.noun;
            refusal(format!("has no obvious column of {noun}s: pass --{noun}-column with a name, or a number from 1"))
        };
        let by_name = |role: Role| {
            let named = header.map(|header| role.named_in(header)).unwrap_or_default();
            match (role.asked, role.asked.and_then(|asked| asked.parse::<usize>().ok()), &named[..]) {
                (_, Some(number), _) if (1..=width).contains(&number) => Ok(Some(number - 1)),
                (_, _, &[column]) => Ok(Some(column)),
                (Some(asked), _, []) => Err(refusal(format!("has no column '{asked}' for --{}-column", role.noun))),
                (None, _, []) => Ok(None),
                _ => Err(unclear(role)),
            }
        };
        let [text_role, label_role] = self.roles();
        let text = by_name(text_role)?;
        let label = if self.needs_labels { by_name(label_role)? } else { None };
        if text.is_some() && text == label {
            return Err(refusal("cannot have its texts and its labels in one column".into()));
        }

        // The one filled column that is not `taken` and passes the first of these tests that just one passes.
        let only = |taken: Option<usize>, tests: &[fn(&Values) -> bool]| {
            let free =
                (0..width).filter(|&column| Some(column) != taken).map(|column| (column, Values::of(rows, column)));
            let free: Vec<_> = free.filter(|(_, values)| values.count == 0 || values.filled > 0).collect();
            tests.iter().find_map(|test| match free.iter().filter(|(_, values)| test(values)).collect::<Vec<_>>()[..] {
                [&(column, _)] => Some(column),
                _ => None,
            })
        };
        let text = text.or_else(|| only(label, &[Values::are_prose, Values::are_varied_prose, Values::may_be_texts]));
        let text = text.ok_or_else(|| unclear(text_role))?;
        let label = || label.or_else(|| only(Some(text), &[Values::repeat, Values::may_be_labels]));
        Ok(Found { text, label: self.needs_labels.then(|| label().ok_or_else(|| unclear(label_role))).transpose()? })
    }
}

fn cells_of<'a>(rows: &[&'a Texts], column: usize) -> impl Iterator<Item = &'a str> {
    rows.iter().filter(move |cells| column < cells.len()).map(move |cells| cells.get(column).trim())
}

/// Counts of the cells in one column.
struct Values {
    count: usize,
    filled: usize,
    distinct: usize,
    with_letters: usize,
    with_words: usize,
}

impl Values {
    fn of(rows: &[&Texts], column: usize) -> Self {
        let count = |test: fn(&str) -> bool| cells_of(rows, column).filter(|cell| test(cell)).count();
        // Scripts without spaces take several bytes a letter.
        let has_words = |cell: &str| {
            cell.contains(char::is_alphabetic) && (cell.contains(' ') || cell.len() > 4 + cell.chars().count())
        };
        Self {
            count: count(|_| true),
            filled: count(|cell| !cell.is_empty()),
            distinct: cells_of(rows, column).map(str::to_lowercase).collect::<HashSet<_>>().len(),
            with_letters: count(|cell| cell.contains(char::is_alphabetic)),
            with_words: count(has_words),
        }
    }

    fn repeat(&self) -> bool {
        2 * self.distinct <= self.count + 1
    }

    fn are_prose(&self) -> bool {
        2 * self.with_words > self.count
    }

    fn are_varied_prose(&self) -> bool {
        self.are_prose() && !self.repeat()
    }

    fn may_be_texts(&self) -> bool {
        self.count == 0 || (self.with_letters > 0 && (self.count < FEW_ROWS || !self.repeat()))
    }

    fn may_be_labels(&self) -> bool {
        self.count < FEW_ROWS || self.distinct < self.count
    }
}

/// Whether `first`, none of whose cells is a usual name, is a header all the same: it is short, holds no number, and
/// is unlike the `rows` below it.
pub(super) fn looks_like_header(first: &Texts, rows: &[&Texts]) -> bool {
    let is_number = |cell: &str| cell.parse::<f64>().is_ok();
    let is_name = |(column, cell): (usize, &str)| {
        let folded = fold(cell);
        let comes_again = || cells_of(rows, column).any(|below| fold(below) == folded);
        folded.is_empty() || (folded.split_whitespace().count() <= 3 && !is_number(&folded) && !comes_again())
    };
    let heads_values =
        |column: usize| cells_of(rows, column).all(is_number) || (rows.len() > 1 && Values::of(rows, column).repeat());
    !rows.is_empty() && first.iter().enumerate().all(is_name) && (0..first.len()).any(heads_values)
}
