//! Writing out the cleaned parts that a recipe would train on.

use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;

use super::dataset::reader;
use super::folder::{Folder, LockedFolder};
use super::recipe::Settings;
use super::{AnyRecipe, Dataset, Request, VectorRecipe};
use crate::data::{LabelledSplit, Parts, ReadEvent, Reader, Source};
use crate::error::{Error, Result};
use crate::text::Cleaning;

/// In the order of writing: a folder that has the training part is complete.
fn in_order<T>(parts: &Parts<T>) -> [(&'static str, &T); 3] {
    [("test", &parts.test), ("valid", &parts.valid), ("train", &parts.train)]
}

/// A file that [`prepare`] wrote.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PreparedFile {
    /// Where it is.
    pub path: PathBuf,
    /// Its rows, or its lines if it is plain text.
    pub rows: usize,
}

#[derive(Serialize)]
struct Line<'a> {
    text: &'a str,
    label: &'a str,
    original: &'a str,
}

/// Writes what [`train`](super::train) would learn from into the request's `out`, a new or empty folder: JSON Lines
/// for a classifier, and else plain text.
pub fn prepare(request: &Request, listen: &mut dyn FnMut(ReadEvent)) -> Result<Vec<PreparedFile>> {
    let folder = Folder(request.out.clone().ok_or_else(|| Error::Usage("prepare needs --out FOLDER".into()))?);
    folder.ensure_unused()?;
    let mut reader = reader(request.encoding, listen);
    let mut files = match AnyRecipe::load(&request.recipe)? {
        AnyRecipe::Classifier(base) => {
            let recipe = base.assigned(&request.settings)?;
            labelled(request, (&recipe.text, &recipe.data, recipe.train.seed), &mut reader, folder)
        }
        AnyRecipe::Bayes(base) => {
            let recipe = base.assigned(&request.settings)?;
            labelled(request, (&recipe.text, &recipe.data, recipe.train.seed), &mut reader, folder)
        }
        AnyRecipe::Language(base) => {
            let recipe = base.assigned(&request.settings)?;
            let cleaned = reader.cleaned(&request.sources, &recipe.preparation())?;
            LockedFolder::fill(folder, |out| {
                let write = |(part, text): (&str, &&str)| {
                    write_part(out, &format!("{part}.txt"), |file| {
                        file.write_all(text.as_bytes()).map(|()| text.lines().count())
                    })
                };
                in_order(&cleaned.parts(&recipe.data)).into_iter().map(write).collect()
            })
        }
        AnyRecipe::Vectors(base) => streamed(request, &base.assigned(&request.settings)?, &mut reader, folder),
    }?;
    files.reverse();
    Ok(files)
}

/// `fill` returns how many rows it wrote.
fn write_part(
    out: &LockedFolder,
    name: &str,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<usize>,
) -> Result<PreparedFile> {
    let mut rows = 0;
    out.write_with(name, |file| fill(file).map(|written| rows = written))?;
    Ok(PreparedFile { path: out.0.join(name), rows })
}

fn labelled(
    request: &Request,
    settings: (&Cleaning, &LabelledSplit, u64),
    reader: &mut Reader,
    folder: Folder,
) -> Result<Vec<PreparedFile>> {
    let mut originals = Parts::default();
    let Dataset { parts, labels, .. } =
        Dataset::read_keeping(&request.sources, &request.columns, settings, reader, Some(&mut originals))?;
    LockedFolder::fill(folder, |out| {
        let parts = in_order(&parts).into_iter().zip(in_order(&originals));
        let files = parts.map(|((part, rows), (_, originals))| {
            write_part(out, &format!("{part}.jsonl"), |file| {
                let mut line = Vec::new();
                for ((text, original), &class) in rows.texts.iter().zip(originals.texts.iter()).zip(&rows.classes) {
                    line.clear();
                    serde_json::to_writer(&mut line, &Line { text, label: labels.value(class as usize), original })?;
                    line.push(b'\n');
                    file.write_all(&line)?;
                }
                Ok(rows.len())
            })
        });
        files.collect()
    })
}

/// The text of word vectors need not fit in memory.
fn streamed(
    request: &Request,
    recipe: &VectorRecipe,
    reader: &mut Reader,
    folder: Folder,
) -> Result<Vec<PreparedFile>> {
    let Parts { train, valid: None, test: None } = &request.sources else {
        return Err(Error::Usage("word vectors take no --valid or --test".into()));
    };
    LockedFolder::fill(folder, |out| {
        let (name, mut lines, mut failure) = ("train.txt", 0, None);
        let written = write_part(out, name, |file| {
            let streamed = reader.stream(train.as_ref().unwrap_or(&Source::BuiltIn), &mut |piece| {
                let piece = recipe.text.clean(piece);
                lines += piece.matches('\n').count();
                file.write_all(piece.as_bytes()).map_err(Error::io("write", out.0.join(name)))
            });
            // Any error keeps the file from being committed; the real one is reported below.
            failure = streamed.err();
            if failure.is_some() { Err(io::ErrorKind::Other.into()) } else { Ok(lines) }
        });
        failure.map_or(written, Err).map(|file| vec![file])
    })
}
