//! Labelled text as a classifier needs it: read, cleaned and split.

use indicatif::HumanCount;

use super::folder::Folder;
use crate::data::{Columns, LabelledSplit, Labels, Parts, RawRows, ReadEvent, Reader, Rows, Source, Texts, parts_in};
use crate::error::{Error, Result};
use crate::text::{Cleaner, Cleaning, Encoding};

/// Labelled text, cleaned and split.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// The cleaned rows, in the order of their source. No part is empty, and each class has a training row.
    pub parts: Parts<Rows>,
    /// The classes, at least two.
    pub labels: Labels,
    /// What cleaned the rows.
    pub cleaner: Cleaner,
}

impl Dataset {
    /// Reads the `sources`, and cuts the parts that they leave out from the training one. That may also be a folder
    /// that holds `train` and `test`, and perhaps `valid`.
    pub fn read(
        sources: &Parts<Option<Source>>,
        columns: &Columns,
        encoding: Option<Encoding>,
        settings: (&Cleaning, &LabelledSplit, u64),
        listen: &mut dyn FnMut(ReadEvent),
    ) -> Result<Self> {
        Self::read_keeping(sources, columns, settings, &mut reader(encoding, listen), None)
    }

    /// Also puts the rows as they were before cleaning into `originals`.
    pub(super) fn read_keeping(
        sources: &Parts<Option<Source>>,
        columns: &Columns,
        (cleaning, split, seed): (&Cleaning, &LabelledSplit, u64),
        reader: &mut Reader,
        originals: Option<&mut Parts<Rows>>,
    ) -> Result<Self> {
        split.validate()?;
        let cleaner = Cleaner::new(cleaning)?;
        let Parts { train: Some(source), valid, test } = spread(sources, reader.listen) else {
            return Err(Error::Usage("a classifier needs labelled text: pass a table or a folder with --data".into()));
        };
        let main = reader.read_labelled(&source, columns)?;
        let (main, labels) = with_labels(main, columns, reader)?;
        if labels.len() < 2 {
            let only = labels.value(0);
            return Err(Error::Data(format!(
                "{source} has only the class '{only}', but a classifier needs two or more"
            )));
        }
        let mut read = |source: Source| reader.read_labelled(&source, columns)?.classified(&labels);
        let given = [valid.map(&mut read).transpose()?, test.map(&mut read).transpose()?];

        let clean = |rows: &Rows| Rows { texts: rows.texts.cleaned(&cleaner), classes: rows.classes.clone() };
        let (cleaned, cleaned_given) = (clean(&main), given.each_ref().map(|rows| rows.as_ref().map(clean)));
        let numbers = split.split(&cleaned, &labels, cleaned_given.each_ref().map(Option::as_ref), seed)?;
        let copies = cleaned.len() - numbers.named().iter().map(|(_, rows)| rows.len()).sum::<usize>();
        if copies > 0 {
            let reason = format!(
                "the rows of {source} whose text is also held out, {} in all; data.duplicates=split keeps them",
                HumanCount(copies as u64)
            );
            (reader.listen)(ReadEvent::Skipped { reason: &reason });
        }
        let assemble = |rows: Rows, [valid, test]: [Option<Rows>; 2]| Parts {
            train: rows.select(&numbers.train),
            valid: valid.unwrap_or_else(|| rows.select(&numbers.valid)),
            test: test.unwrap_or_else(|| rows.select(&numbers.test)),
        };
        match originals {
            Some(originals) => *originals = assemble(main, given),
            None => drop(main),
        }
        Ok(Self { parts: assemble(cleaned, cleaned_given), labels, cleaner })
    }
}

/// Runs inside a folder are left out.
pub(super) fn reader<'a>(encoding: Option<Encoding>, listen: &'a mut dyn FnMut(ReadEvent)) -> Reader<'a> {
    Reader { encoding, leave_out: Folder::is_run, listen }
}

/// The `sources`, with the parts that the training one holds if it is such a folder. Those that were given win.
pub(super) fn spread(sources: &Parts<Option<Source>>, listen: &mut dyn FnMut(ReadEvent)) -> Parts<Option<Source>> {
    let Some(Parts { train, valid, test }) = sources.train.as_ref().and_then(parts_in) else { return sources.clone() };
    let parts = Parts { train, valid: sources.valid.clone().or(valid), test: sources.test.clone().or(test) };
    for (part, source) in parts.named().into_iter().filter_map(|(part, source)| Some((part, source.as_ref()?))) {
        listen(ReadEvent::Noted { note: &format!("the {part} rows are in {source}") });
    }
    parts
}

/// The rows, and their classes with the names that `columns` points to.
pub(super) fn with_labels(rows: RawRows, columns: &Columns, reader: &mut Reader) -> Result<(Rows, Labels)> {
    rows.strays().inspect(|note| (reader.listen)(ReadEvent::Noted { note }));
    let mut labels = rows.labels();
    let rows = rows.classified(&labels)?;
    columns.names.iter().try_for_each(|path| reader.name_labels(&mut labels, path))?;
    Ok((rows, labels))
}

/// All rows of `source`, not cleaned, with the classes of `labels`. A row gives its label by value or by name.
pub fn read_rows(
    source: &Source,
    columns: &Columns,
    encoding: Option<Encoding>,
    labels: &Labels,
    listen: &mut dyn FnMut(ReadEvent),
) -> Result<Rows> {
    reader(encoding, listen).read_labelled(source, columns)?.classified(labels)
}

/// Hands `each` the text of every row of `input`, or of standard input: a table, or plain text with one text a line.
///
/// The texts come in order, some thousands at a time, and from a pipe or a terminal as soon as no more are waiting.
pub fn stream_texts(
    input: Option<&Source>,
    text_column: Option<&str>,
    encoding: Option<Encoding>,
    listen: &mut dyn FnMut(ReadEvent),
    each: &mut dyn FnMut(&Texts) -> Result<()>,
) -> Result<()> {
    let columns = Columns { text: text_column.map(str::to_owned), ..Columns::default() };
    reader(encoding, listen).stream_rows(input, &columns, each)
}
