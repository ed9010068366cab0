//! Reading texts and labels from a delimited table.

use std::cmp::Reverse;

use super::Texts;
use super::columns::{FEW_ROWS, Found, Wanted, looks_like_header};
use super::labels::{fold, quoted};
use super::records::{Cursor, MAX_CELLS, Row, RowReader, Sample, filled};
use crate::error::{Error, Result};

pub(super) struct Table {
    reader: RowReader,
    header: Option<Texts>,
    found: Found,
    width: usize,
    /// The line of the first row of data.
    first_line: usize,
}

impl Table {
    /// The table with which a file starts, if it is one.
    pub fn find(start: Cursor, is_named_so: bool, wanted: Wanted, note: &mut dyn FnMut(&str)) -> Result<Option<Self>> {
        let is_sure = is_named_so || wanted.columns.text.is_some() || wanted.columns.label.is_some();
        let samples = Sample::candidates(start);
        let headers = samples.iter().filter_map(|sample| {
            let (names, row) = wanted.named_header(sample)?;
            let width = sample.rows[row].1.len();
            let fits = width == sample.width();
            let is_likely = names == 2 || (fits && sample.is_regular() && sample.rows.len() > 1);
            (is_sure || is_likely).then_some(((names, fits, width > 1), sample, row))
        });
        let best = headers.min_by_key(|&(merit, ..)| Reverse(merit));
        if let Some((_, sample, row)) = best {
            return Self::new(sample, Some(row), wanted, note).map(Some);
        }

        let (sample, name) = (&samples[0], wanted.name);
        if is_sure && wanted.needs_labels && sample.width() < 2 {
            return Err(Error::Usage(format!(
                "{name} has only one column, but needs texts and labels, parted by a comma, a semicolon or a tab"
            )));
        }
        let may_be = wanted.needs_labels && sample.is_regular();
        if is_sure || (may_be && sample.separator == b'\t') {
            return Self::new(sample, None, wanted, note).map(Some);
        }
        // It may also be prose in which each line happens to have one comma.
        Ok((may_be && sample.rows.len() >= FEW_ROWS).then(|| Self::new(sample, None, wanted, note).ok()).flatten())
    }

    /// `named` is the row of the sample that names a column.
    fn new(sample: &Sample, named: Option<usize>, wanted: Wanted, note: &mut dyn FnMut(&str)) -> Result<Self> {
        let (name, width) = (wanted.name, sample.width());
        if width > MAX_CELLS {
            return Err(Error::Data(format!("{name} goes over the limit of {MAX_CELLS} columns")));
        }
        let is_full = |(_, cells): &(usize, Texts)| cells.len() == width && filled(cells) >= width.min(2);
        let top = named.or_else(|| sample.rows.iter().position(is_full)).unwrap_or(0);
        let rows: Vec<&Texts> = sample.rows[top..].iter().map(|(_, cells)| cells).collect();
        let Some((&first, below)) = rows.split_first() else { return Err(Error::Data(format!("{name} has no rows"))) };
        let is_asked_by_name = [&wanted.columns.text, &wanted.columns.label]
            .into_iter()
            .flatten()
            .any(|asked| asked.parse::<usize>().is_err());
        let header = (named.is_some() || is_asked_by_name || looks_like_header(first, below)).then_some(first);
        let found = wanted.find(header, if header.is_some() { below } else { &rows })?;

        // Without a header nothing tells a title from a row of data, and texts must keep their places.
        let top = if header.is_none() && !wanted.needs_labels { 0 } else { top };
        let line = sample.rows[top].0;
        for (line, cells) in &sample.rows[..top] {
            note(&format!(
                "line {line} of {name} is taken for a title: {}",
                quoted(cells.iter().find(|cell| !cell.trim().is_empty()).unwrap_or(""))
            ));
        }
        if named.is_none() {
            let header = if header.is_some() {
                format!("line {line} is taken for its header")
            } else {
                "it has no header".into()
            };
            let labels =
                found.label.map(|label| format!(" and the labels in column {}", label + 1)).unwrap_or_default();
            note(&format!("{name} has the texts in column {}{labels}; {header}", found.text + 1));
        }
        let first_line = line + usize::from(header.is_some());
        Ok(Self {
            reader: RowReader::new(sample.separator),
            header: header.cloned(),
            found,
            width: first.len(),
            first_line,
        })
    }

    /// Hands each whole row at `cursor` to `each`.
    pub fn read(
        &mut self,
        cursor: &mut Cursor,
        wanted: Wanted,
        note: &mut dyn FnMut(&str),
        each: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let (Found { text, label }, name, mut cells) = (self.found, wanted.name, Texts::default());
        while let (line, Some(())) = (cursor.line, self.reader.next_row(cursor, &mut cells)) {
            let may_be_blank = wanted.needs_labels || (self.width > 1 && cells.len() == 1);
            if line < self.first_line || (may_be_blank && cells.iter().all(|cell| cell.trim().is_empty())) {
                continue;
            }
            let has_extra = cells.iter().skip(self.width).any(|cell| !cell.trim().is_empty());
            if has_extra || cells.len() <= text.max(label.unwrap_or(0)) {
                let (count, width, start) = (cells.len(), self.width, quoted(cells.get(0)));
                let cells = if count == 1 { "cell" } else { "cells" };
                return Err(Error::Data(format!(
                    "line {line} of {name} has {count} {cells}, not {width}: {start}; a text that holds the separator \
                     or a line break needs double quotes around it, and its own doubled"
                )));
            }
            let is_as_in = |header: &Texts, column: usize| {
                cells.get(column).len() == header.get(column).len()
                    && fold(cells.get(column)) == fold(header.get(column))
            };
            if let (Some(header), Some(label)) = (&self.header, label)
                && is_as_in(header, text)
                && is_as_in(header, label)
            {
                note(&format!("line {line} of {name} repeats the header, and is left out"));
                continue;
            }
            each(Row { line, text: cells.get(text), label: label.map_or("", |label| cells.get(label)) })?;
        }
        Ok(())
    }
}
