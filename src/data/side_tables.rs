//! The small tables that go with labelled text: the names of its labels, and a user's replacements.

use std::path::Path;

use hashbrown::HashMap;

use super::columns::MAX_TITLE_ROWS;
use super::labels::{fold, listed, quoted};
use super::records::{Cursor, RowReader, Sample, filled};
use super::{Labels, Reader, Source, Texts};
use crate::error::{Error, Result};
use crate::text::{Cleaner, Cleaning};

/// What the header of a table of replacements may call its two columns.
const FORM_NAMES: &str = "from word token term slang abbreviation short find old";
const REPLACEMENT_NAMES: &str = "to replacement replace meaning expansion long full new";

/// The rows that are not blank, each with the number of its line. Without a separator, the first space is one.
fn rows_of(text: &str) -> Vec<(usize, Texts)> {
    let mut cursor = Cursor::new(text, true);
    let sample = Sample::candidates(cursor).swap_remove(0);
    if sample.width() < 2 {
        let halves = |line: &str| line.trim().splitn(2, char::is_whitespace).collect();
        return cursor.filled_lines().map(|(number, line)| (number, halves(line))).collect();
    }
    let (mut reader, mut cells, mut rows) = (RowReader::new(sample.separator), Texts::default(), Vec::new());
    while let (line, Some(())) = (cursor.line, reader.next_row(&mut cursor, &mut cells)) {
        if line >= sample.rows[0].0 && filled(&cells) > 0 {
            rows.push((line, cells.iter().map(str::trim).collect()));
        }
    }
    rows
}

impl Reader<'_> {
    /// Names `labels` from a table with a column of their values and one of their names. Other rows do no harm.
    pub(crate) fn name_labels(&mut self, labels: &mut Labels, path: &Path) -> Result<()> {
        let rows = rows_of(&self.read(&Source::Path(path.into()))?);
        let problem = |problem: String| Error::Data(format!("{} {problem}", path.display()));
        let classes: HashMap<String, usize> =
            (0..labels.len()).map(|class| (fold(labels.value(class)), class)).collect();
        let class_in = |cells: &Texts, column: usize| classes.get(&fold(cells.iter().nth(column)?)).copied();
        let width = rows.iter().map(|(_, cells)| cells.len()).max().unwrap_or(0);
        let matches = |&column: &usize| rows.iter().filter(|(_, cells)| class_in(cells, column).is_some()).count();
        let values = (0..width).rev().max_by_key(matches).unwrap_or(0);

        let mut names: Vec<Option<&str>> = vec![None; labels.len()];
        for (line, cells) in &rows {
            let Some(class) = class_in(cells, values) else { continue };
            let others = cells.iter().enumerate().filter(|&(column, cell)| column != values && !cell.is_empty());
            let Some((_, name)) = others.min_by_key(|(_, cell)| cell.parse::<f64>().is_ok()) else { continue };
            if names[class].replace(name).is_some_and(|earlier| earlier != name) {
                return Err(problem(format!("gives {} a second name on line {line}", quoted(labels.value(class)))));
            }
        }
        let unnamed: Vec<&str> =
            (0..labels.len()).filter(|&class| names[class].is_none()).map(|class| labels.value(class)).collect();
        if !unnamed.is_empty() {
            let unnamed = listed(unnamed.into_iter());
            return Err(problem(format!(
                "has no name for {unnamed}; each row needs a label and its name, as in 0,negative"
            )));
        }
        let mut seen = hashbrown::HashSet::new();
        if let Some(name) = names.iter().flatten().find(|&&name| !seen.insert(name)) {
            return Err(problem(format!("gives the name {} to two labels", quoted(name))));
        }
        labels.set_names(names.into_iter().flatten().map(str::to_owned));
        Ok(())
    }
}

impl Cleaner {
    /// A cleaner with these settings. It reads the table of replacements that they name.
    pub fn new(settings: &Cleaning) -> Result<Self> {
        let path = &settings.replacements;
        if path.is_empty() {
            return Self::with_replacements(settings, Vec::new());
        }
        let text =
            Reader { encoding: None, leave_out: |_| false, listen: &mut |_| () }.read(&Source::Path(path.into()));
        let rows = rows_of(&text.map_err(|cause| Error::Data(format!("text.replacements: {cause}")))?);
        Self::with_replacements(settings, replacements_in(&rows, path)?)
    }
}

/// Each form with its replacement: in the columns that a header names, or else in the only two.
fn replacements_in(rows: &[(usize, Texts)], path: &str) -> Result<Vec<(String, String)>> {
    let header = rows.iter().enumerate().take(MAX_TITLE_ROWS).find_map(|(row, (_, cells))| {
        let column = |names: &str| cells.iter().position(|cell| names.split(' ').any(|name| name == fold(cell)));
        Some((row + 1, column(FORM_NAMES)?, column(REPLACEMENT_NAMES)?))
    });
    let (first, from, to) = header.unwrap_or((0, 0, 1));
    let entry = |(line, cells): &(usize, Texts)| {
        let has_extra = header.is_none() && cells.iter().skip(2).any(|cell| !cell.is_empty());
        let problem = match (cells.iter().nth(from), cells.iter().nth(to)) {
            (Some(form), Some(replacement)) if !has_extra => {
                let most = Cleaner::MAX_FORM_BYTES;
                if (1..=most).contains(&form.len()) && !form.contains(char::is_whitespace) {
                    return Ok((form.to_owned(), replacement.to_owned()));
                }
                format!("replaces {}, but that must be 1 to {most} bytes without a space", quoted(form))
            }
            _ => "must have two cells, a token and what replaces it, or stand under the header from,to".into(),
        };
        Err(Error::Data(format!("line {line} of {path} {problem}")))
    };
    rows[first..].iter().map(entry).collect()
}
