//! Cutting text into records: lines, or the rows of a delimited table.

use csv_core::{ReadRecordResult, ReaderBuilder};

use super::Texts;

/// The likeliest first, where several fit equally well: texts seldom hold tabs, and often commas.
const SEPARATORS: [u8; 4] = [b'\t', b';', b',', b'|'];
/// As many as a spreadsheet has columns. The last one takes the rest of its row.
pub(super) const MAX_CELLS: usize = 1 << 14;
/// How much of a file its layout is judged by.
const SAMPLE_ROWS: usize = 200;
const SAMPLE_BYTES: usize = 1 << 20;

/// One row of a file.
pub(super) struct Row<'a> {
    pub line: usize,
    pub text: &'a str,
    /// Empty if it has none, or if none is wanted.
    pub label: &'a str,
}

/// A place in a text of which more may be on its way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cursor<'a> {
    pub rest: &'a str,
    /// The number of the line with which `rest` starts.
    pub line: usize,
    /// No more follows, so the last line needs no line break.
    pub is_all: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str, is_all: bool) -> Self {
        Self { rest: text, line: 1, is_all }
    }

    /// The next whole line, without its `\n`, `\r\n` or `\r`.
    #[inline]
    pub fn next_line(&mut self) -> Option<&'a str> {
        let bytes = self.rest.as_bytes();
        let (end, next) = match memchr::memchr2(b'\n', b'\r', bytes) {
            Some(end) if bytes[end..].starts_with(b"\r\n") => (end, end + 2),
            Some(end) if bytes[end..] == *b"\r" && !self.is_all => return None,
            Some(end) => (end, end + 1),
            None if self.is_all && !bytes.is_empty() => (bytes.len(), bytes.len()),
            None => return None,
        };
        let line = &self.rest[..end];
        (self.rest, self.line) = (&self.rest[next..], self.line + 1);
        Some(line)
    }

    /// The lines that are not blank, each with its number.
    pub fn filled_lines(mut self) -> impl Iterator<Item = (usize, &'a str)> {
        std::iter::from_fn(move || Some((self.line, self.next_line()?))).filter(|(_, line)| !line.trim().is_empty())
    }
}

/// Reads the rows of a table.
pub(super) struct RowReader {
    separator: u8,
    parser: csv_core::Reader,
    unquoted: Vec<u8>,
    ends: Vec<usize>,
}

impl RowReader {
    pub fn new(separator: u8) -> Self {
        let parser = ReaderBuilder::new().delimiter(separator).build();
        Self { separator, parser, unquoted: vec![0; 1 << 12], ends: vec![0; 16] }
    }

    /// Puts the next whole row into `cells`, if there is one. An empty line is a row of one empty cell.
    pub fn next_row(&mut self, cursor: &mut Cursor, cells: &mut Texts) -> Option<()> {
        // Files that were joined keep their byte-order marks.
        cursor.rest = cursor.rest.trim_start_matches('\u{feff}');
        let mut after_line = *cursor;
        let line = after_line.next_line()?;
        cells.clear();
        if line.contains('"')
            && let Some(length) = self.read_quoted(cursor, cells)?
        {
            let end = cursor.rest.len() - length;
            let mut after_row = *cursor;
            while after_row.rest.len() > end {
                after_row.next_line()?;
            }
            *cursor = after_row;
            return Some(());
        }
        cells.clear();
        line.splitn(MAX_CELLS + 1, self.separator as char).for_each(|cell| cells.push(cell));
        *cursor = after_line;
        Some(())
    }

    /// The length of a row that follows the rules of quoting. In any other a quote is just a character, so that a
    /// stray one cannot swallow the rows after it. `None` if the row has not all arrived.
    fn read_quoted(&mut self, cursor: &Cursor, cells: &mut Texts) -> Option<Option<usize>> {
        let (input, mut read, mut written, mut count) = (cursor.rest.as_bytes(), 0, 0, 0);
        self.parser.reset();
        loop {
            let (outcome, more_read, more_written, more_ends) =
                self.parser.read_record(&input[read..], &mut self.unquoted[written..], &mut self.ends[count..]);
            let was_at_end = read == input.len();
            (read, written, count) = (read + more_read, written + more_written, count + more_ends);
            match outcome {
                _ if was_at_end && !cursor.is_all => return None,
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::OutputFull => self.unquoted.resize(2 * self.unquoted.len(), 0),
                ReadRecordResult::OutputEndsFull if count >= MAX_CELLS => return Some(None),
                ReadRecordResult::OutputEndsFull => self.ends.resize(2 * self.ends.len(), 0),
                ReadRecordResult::Record | ReadRecordResult::End => break,
            }
        }
        let (mut raw, mut start) = (&input[..read], 0);
        for &end in &self.ends[..count] {
            let cell = &self.unquoted[std::mem::replace(&mut start, end)..end];
            let is_quoted = raw.starts_with(b"\"");
            let length = cell.len() + if is_quoted { 2 + memchr::memchr_iter(b'"', cell).count() } else { 0 };
            let is_closed = raw.get(length.saturating_sub(1)) == Some(&b'"')
                && raw.get(length).is_none_or(|next| [self.separator, b'\n', b'\r'].contains(next));
            // Files with tabs often quote nothing, and two stray quotes may pair up across rows.
            let spans_rows = self.separator == b'\t' && cell.contains(&b'\t') && cell.contains(&b'\n');
            match str::from_utf8(cell) {
                Ok(cell) if !is_quoted || (is_closed && !spans_rows) => cells.push(cell),
                _ => return Some(None),
            }
            raw = raw.get(length + 1..).unwrap_or_default();
        }
        Some(Some(read))
    }
}

pub(super) fn filled(cells: &Texts) -> usize {
    cells.iter().filter(|cell| !cell.trim().is_empty()).count()
}

/// The first rows of a table that are not blank.
#[derive(Debug)]
pub(super) struct Sample {
    pub separator: u8,
    /// Each with the number of its line.
    pub rows: Vec<(usize, Texts)>,
}

impl Sample {
    /// With the separator that a first line such as `sep=;` names, or else one sample for each: the most regular first.
    pub fn candidates(mut cursor: Cursor) -> Vec<Self> {
        let mut after_hint = cursor;
        let hint = after_hint.next_line().and_then(|line| line.trim_matches('"').strip_prefix("sep="));
        if let Some(&[separator @ 0..128, ..]) = hint.map(str::as_bytes) {
            return vec![Self::read(after_hint, separator)];
        }
        if cursor.rest.len() > SAMPLE_BYTES {
            let start = Cursor::new(&cursor.rest[..cursor.rest.floor_char_boundary(SAMPLE_BYTES)], false);
            cursor = if start.filled_lines().nth(2).is_some() { start } else { cursor };
        }
        let mut samples: Vec<Self> = SEPARATORS.iter().map(|&separator| Self::read(cursor, separator)).collect();
        samples.sort_by(|one, other| other.regularity().total_cmp(&one.regularity()));
        samples
    }

    fn read(mut cursor: Cursor, separator: u8) -> Self {
        let (mut reader, mut rows) = (RowReader::new(separator), Vec::new());
        while rows.len() < SAMPLE_ROWS {
            let (line, mut cells) = (cursor.line, Texts::default());
            if reader.next_row(&mut cursor, &mut cells).is_none() {
                break;
            }
            if filled(&cells) > 0 {
                rows.push((line, cells));
            }
        }
        Self { separator, rows }
    }

    /// The commonest number of cells in a row.
    pub fn width(&self) -> usize {
        let widths = self.rows.iter().map(|(_, cells)| cells.len());
        widths.max_by_key(|&width| (self.rows_of_width(width), width)).unwrap_or(0)
    }

    /// The share of the rows that have the commonest number of cells, if that is several.
    fn regularity(&self) -> f64 {
        let width = self.width();
        if width < 2 { 0.0 } else { self.rows_of_width(width) as f64 / self.rows.len() as f64 }
    }

    /// Whether nearly all rows have the same number of cells, and several.
    pub fn is_regular(&self) -> bool {
        self.regularity() >= 0.9
    }

    fn rows_of_width(&self, width: usize) -> usize {
        self.rows.iter().filter(|(_, cells)| cells.len() == width).count()
    }
}
