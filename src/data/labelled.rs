//! Reading labelled text from a file or a folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use rayon::prelude::*;

use super::columns::Wanted;
use super::labels::{RawRows, listed};
use super::layout::{Layout, is_named_as_table, stem_and_extension};
use super::reader::{MAX_TEXT_BYTES, ReadEvent, Reader, read_bytes, too_large};
use super::records::{Cursor, Row};
use super::{Columns, Parts, Source};
use crate::error::{Error, Result};
use crate::text::{self, Encoding};

const PART_NAMES: Parts<&[&str]> =
    Parts { train: &["train", "training"], valid: &["valid", "validation", "val", "dev"], test: &["test", "testing"] };
/// Files beside the classes that describe them.
const NOTES: [&str; 4] = ["readme", "license", "licence", "citation"];
const ARCHIVES: [&str; 7] = ["tar", "tgz", "zip", "7z", "rar", "bz2", "xz"];
const WORKBOOKS: [&str; 5] = ["xlsx", "xls", "ods", "numbers", "parquet"];

/// The parts that a folder holds, as files or folders named `train`, `valid` and `test`, if it has the first.
pub(crate) fn parts_in(source: &Source) -> Option<Parts<Option<Source>>> {
    let Source::Path(folder) = source else { return None };
    let paths: BTreeSet<PathBuf> = folder.read_dir().ok()?.flatten().map(|entry| entry.path()).collect();
    let parts = PART_NAMES.map(|names| {
        let is_part = |path: &&PathBuf| {
            let name = path.to_string_lossy().to_lowercase();
            // As in `ptb.train.txt` and `20news-bydate-train`.
            stem_and_extension(&name).0.rsplit(['.', '-', '_']).next().is_some_and(|last| names.contains(&last))
        };
        paths.iter().filter(is_part).collect::<Vec<_>>()
    });
    let is_clear = parts.train.len() == 1 && parts.valid.len() <= 1 && parts.test.len() <= 1;
    // Else `train.txt` is a class beside `bus.txt`.
    let is_split = paths.len() == 1 || parts.valid.len() + parts.test.len() > 0;
    (is_clear && is_split).then(|| parts.map(|paths| paths.first().map(|&path| Source::Path(path.clone()))))
}

/// Refuses the packed formats that people are likely to try, by saying what to do with them.
pub(super) fn refuse_packed(name: &str) -> Result<()> {
    let advice = match stem_and_extension(name).1.as_str() {
        extension if ARCHIVES.contains(&extension) => "is an archive; unpack it, and pass the folder or a file in it",
        extension if WORKBOOKS.contains(&extension) => "is not a text file; save it as CSV",
        _ => return Ok(()),
    };
    Err(Error::Data(format!("{name} {advice}")))
}

/// What a source turned out to hold.
pub(crate) enum Content {
    Labelled(RawRows),
    /// All of a file without labels.
    Plain(String),
}

impl Reader<'_> {
    /// The rows of `source`, of which there is at least one.
    pub(crate) fn read_labelled(&mut self, source: &Source, columns: &Columns) -> Result<RawRows> {
        match self.read_content(source, columns)? {
            Content::Labelled(rows) => Ok(rows),
            Content::Plain(_) => Err(Error::Data(format!(
                "{source} has no labels; labelled text is a CSV, TSV or JSON Lines table, lines that start with \
                 __label__, or a folder with a file or a folder for each class"
            ))),
        }
    }

    pub(crate) fn read_content(&mut self, source: &Source, columns: &Columns) -> Result<Content> {
        let name = source.to_string();
        if let Some(Parts { train: Some(train), test, .. }) = parts_in(source) {
            let example = test.unwrap_or(train);
            return Err(Error::Usage(format!(
                "{name} holds the parts of a split; pass one of them, such as {example}"
            )));
        }
        let rows = match source {
            Source::Path(folder) if folder.is_dir() => self.read_classes(folder, columns)?,
            _ => {
                refuse_packed(&name)?;
                let (text, wanted) = (self.read(source)?, Wanted { name: &name, columns, needs_labels: true });
                let note = &mut |note: &str| (self.listen)(ReadEvent::Noted { note });
                let (mut cursor, mut rows) = (Cursor::new(&text, true), RawRows::with_capacity(text.len()));
                match Layout::of(cursor, wanted, note)? {
                    Layout::Lines => return Ok(Content::Plain(text)),
                    mut layout => layout.read(&mut cursor, wanted, note, &mut |Row { line, text, label }| {
                        let class = rows.class(label, || format!("line {line} of {name}"))?;
                        rows.push(text, class)
                    })?,
                }
                rows
            }
        };
        if rows.rows.is_empty() {
            return Err(Error::Data(format!("{name} has no rows")));
        }
        if rows.rows.texts.bytes() == 0 {
            return Err(Error::Data(format!("every text of {name} is empty; check the column, or pass --text-column")));
        }
        Ok(Content::Labelled(rows))
    }

    /// A folder with a folder for each class, whose files are the texts, or else a file for each, whose lines are.
    fn read_classes(&mut self, folder: &Path, columns: &Columns) -> Result<RawRows> {
        let name = folder.display().to_string();
        if columns.text.is_some() || columns.label.is_some() {
            let note = format!("{name} is a folder, which has no columns to choose from");
            (self.listen)(ReadEvent::Noted { note: &note });
        }
        let mut files = self.files_in(folder)?;
        let is_nested = |file: &PathBuf| file.parent() != Some(folder);
        let has_folders = files.iter().any(is_nested);
        files.retain(|file| {
            let shown = file.to_string_lossy();
            let is_note = NOTES.contains(&stem_and_extension(&shown).0.to_lowercase().as_str());
            let is_class = if has_folders { is_nested(file) } else { !is_note };
            if !is_class {
                (self.listen)(ReadEvent::Skipped { reason: &format!("{shown} is in no class") });
            }
            is_class
        });
        let names: Vec<String> = files.iter().map(|file| file.display().to_string()).collect();
        let tables: Vec<&str> = names.iter().map(String::as_str).filter(|name| is_named_as_table(name)).collect();
        if !tables.is_empty() && (!has_folders || tables.len() == names.len()) {
            let tables = listed(
                tables.iter().map(|table| table.strip_prefix(&name).unwrap_or(table).trim_start_matches(['/', '\\'])),
            );
            return Err(Error::Usage(format!(
                "{name} holds tables, not a text file for each class; pass one of {tables}"
            )));
        }

        let (encoding, total) = (self.encoding, AtomicU64::new(0));
        let read = |(file, shown): (&PathBuf, &String)| {
            let bytes = read_bytes(file, &name, MAX_TEXT_BYTES.saturating_sub(total.load(Ordering::Relaxed)))?;
            if total.fetch_add(bytes.len() as u64, Ordering::Relaxed) + bytes.len() as u64 > MAX_TEXT_BYTES {
                return Err(too_large(&name, MAX_TEXT_BYTES));
            }
            let class_folder = file.strip_prefix(folder).ok().and_then(|inner| inner.iter().next());
            let label = class_folder.filter(|_| has_folders).map(|name| name.to_string_lossy());
            ClassFile::read(bytes, shown, label.as_deref(), encoding)
        };
        let read = files.par_iter().zip(&names).map(read).collect::<Vec<Result<ClassFile>>>();
        let mut pieces = Vec::new();
        for (file, name) in read.into_iter().zip(&names) {
            let ClassFile { rows, encoding, skipped } = file?;
            if encoding != Encoding::UTF_8 {
                (self.listen)(ReadEvent::Decoded { name, encoding });
            }
            skipped.inspect(|reason| (self.listen)(ReadEvent::Skipped { reason }));
            pieces.push(rows);
        }
        RawRows::concat(pieces)
    }
}

/// The rows of one file in a folder of classes, and what there is to tell about it.
struct ClassFile {
    rows: RawRows,
    encoding: Encoding,
    skipped: Option<String>,
}

impl ClassFile {
    /// In the folder of the class `label` the file is one text. Without, it is a class with one text a line.
    fn read(bytes: Vec<u8>, name: &str, label: Option<&str>, encoding: Option<Encoding>) -> Result<Self> {
        let mut rows = RawRows::with_capacity(bytes.len());
        let (text, encoding) = match text::decode(&bytes, encoding) {
            Ok(decoded) => decoded,
            Err(why) if label.is_none() && stem_and_extension(name).1 == "txt" => {
                return Err(Error::Data(format!("{name} {why}")));
            }
            Err(why) => return Ok(Self { rows, encoding: Encoding::UTF_8, skipped: Some(format!("{name} {why}")) }),
        };
        if label.is_none() && text.trim().is_empty() {
            return Ok(Self { rows, encoding, skipped: Some(format!("{name} is empty")) });
        }
        let class = rows.class(label.unwrap_or(stem_and_extension(name).0), || name.to_owned())?;
        let (mut cursor, mut blank) = (Cursor::new(&text, true), 0);
        if label.is_some() {
            rows.push(&text, class)?;
        }
        while let Some(line) = cursor.next_line().filter(|_| label.is_none()) {
            if line.trim_start().is_empty() { blank += 1 } else { rows.push(line, class)? }
        }
        Ok(Self { rows, encoding, skipped: (blank > 0).then(|| format!("the blank lines of {name}, {blank} in all")) })
    }
}
