//! A first look at a data set.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::dataset::{reader, spread, with_labels};
use super::explore_counts::{Count, Coverage, Giveaway, Inventory, Lengths, tally};
use super::folder::{Folder, LockedFolder};
use super::{open_vectors, plot};
use crate::data::{Columns, Content, Copies, Labels, Parts, RawRows, ReadEvent, Reader, Rows, Source, Texts};
use crate::error::{Error, Result};
use crate::text::{Cleaner, Cleaning, Encoding, TextSettings};
use crate::vectors::Vectors;

const MAX_PLOTTED_CLASSES: usize = 50;

/// How to read the data that is explored.
#[derive(Clone, Debug, Default)]
pub struct ExploreOptions {
    /// Where a table has its texts and labels.
    pub columns: Columns,
    /// The encoding of files without a byte-order mark; detected if `None`.
    pub encoding: Option<Encoding>,
    /// Looks for no labels, not even in a table or a folder.
    pub plain: bool,
    /// Word vectors whose coverage to measure.
    pub vectors: Option<Source>,
}

/// What a data set holds. The rows of plain text are its lines, and its tokens are what stands between spaces.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Exploration {
    /// How many rows there are.
    pub rows: usize,
    /// How many of them have no token.
    pub blank_rows: usize,
    /// The characters in a row.
    pub characters: Lengths,
    /// The tokens in a row.
    pub tokens: Lengths,
    /// The different characters.
    pub alphabet: Inventory,
    /// The different tokens.
    pub vocabulary: Inventory,
    /// How much a vector file knows, if one was named.
    pub coverage: Option<Coverage>,
    /// `None` for plain text.
    #[serde(flatten)]
    pub labelled: Option<LabelledFigures>,
}

/// What only labelled text has.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LabelledFigures {
    /// The rows of each class, the largest first.
    pub classes: Vec<Count>,
    /// The accuracy of always answering the largest class.
    pub majority_baseline: f64,
    /// How many different texts there are, as they stand.
    pub distinct_texts: usize,
    /// How many rows repeat an earlier one's text, once both are cleaned.
    pub duplicate_rows: usize,
    /// How many cleaned texts come with more than one label.
    pub conflicting_texts: usize,
    /// The tokens that give a label away.
    pub giveaways: Vec<Giveaway>,
}

impl Exploration {
    /// Reads and counts all of `source`, and all parts together if it is a folder that holds a split.
    pub fn of(source: &Source, options: &ExploreOptions, listen: &mut dyn FnMut(ReadEvent)) -> Result<Self> {
        let vectors = options.vectors.as_ref().map(|source| open_vectors(source, listen)).transpose()?;
        let reader = &mut reader(options.encoding, listen);
        let rows = match read(source, options, reader)? {
            Content::Labelled(rows) => rows,
            Content::Plain(text) => {
                let text = TextSettings::default().clean(text);
                let lines = text.split_inclusive('\n').collect();
                return Self::count(&lines, &lines, vectors.as_ref());
            }
        };
        let (rows, labels) = with_labels(rows, &options.columns, reader)?;
        // They are kept here, as they may give a label away to a model that is not ours.
        let tokens =
            rows.texts.cleaned(&Cleaner::new(&Cleaning { drop_variation_selectors: false, ..Cleaning::default() })?);
        let labelled = Some(LabelledFigures::of(&rows, &tokens, &labels)?);
        Ok(Self { labelled, ..Self::count(&rows.texts, &tokens, vectors.as_ref())? })
    }

    fn count(texts: &Texts, tokens: &Texts, vectors: Option<&Vectors>) -> Result<Self> {
        let characters = tally(texts.iter().flat_map(str::chars));
        let characters: Vec<_> =
            characters.into_iter().map(|(character, count)| (character.to_string(), count)).collect();
        let counts = tally(tokens.iter().flat_map(str::split_ascii_whitespace));
        Ok(Self {
            rows: texts.len(),
            blank_rows: tokens.iter().filter(|row| row.trim_ascii().is_empty()).count(),
            characters: Lengths::of(texts.iter().map(|text| text.chars().count())),
            tokens: Lengths::of(tokens.iter().map(|row| row.split_ascii_whitespace().count())),
            alphabet: Inventory::of(&characters),
            vocabulary: Inventory::of(&counts),
            coverage: vectors.map(|vectors| Coverage::of(&counts, vectors)).transpose()?,
            labelled: None,
        })
    }

    /// Writes the plots as SVG files into `folder`, which must be new or empty, and returns their paths.
    pub fn write_plots(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let bars = |title: &str, unit: &str, counts: &[Count]| {
            plot::bars(
                title,
                unit,
                &counts.iter().map(|Count { name, count }| (name.clone(), *count)).collect::<Vec<_>>(),
            )
        };
        let ((step, bins), rows) = (&self.tokens.histogram, if self.labelled.is_some() { "rows" } else { "lines" });
        let mut plots = vec![
            ("lengths.svg", plot::histogram("Lengths, without the longest 1%", ["tokens", rows], *step, bins)),
            ("tokens.svg", bars("The commonest tokens", "occurrences", &self.vocabulary.commonest)),
            ("characters.svg", bars("The commonest characters", "occurrences", &self.alphabet.commonest)),
        ];
        if let Some(LabelledFigures { classes, giveaways, .. }) = &self.labelled {
            let title = if classes.len() > MAX_PLOTTED_CLASSES { "The largest classes" } else { "Classes" };
            plots.push(("classes.svg", bars(title, "rows", &classes[..classes.len().min(MAX_PLOTTED_CLASSES)])));
            let bar = |found: &Giveaway| {
                (format!("{} → {}", crate::text::visible(&found.token), found.label), found.rows_with_label)
            };
            let bars: Vec<_> = giveaways.iter().map(bar).collect();
            if !bars.is_empty() {
                plots.push(("giveaways.svg", plot::bars("Tokens that give a label away", "rows with both", &bars)));
            }
        }
        LockedFolder::fill(Folder(folder.into()), |out| {
            plots.iter().map(|(name, svg)| out.write(name, svg).map(|()| folder.join(name))).collect()
        })
    }
}

fn read(source: &Source, options: &ExploreOptions, reader: &mut Reader) -> Result<Content> {
    if options.plain {
        return reader.read(source).map(Content::Plain);
    }
    let parts = spread(&Parts { train: Some(source.clone()), ..Parts::default() }, reader.listen);
    let mut pieces = Vec::new();
    for part in parts.named().into_iter().filter_map(|(_, part)| part.as_ref()) {
        let content = reader.read_content(part, &options.columns).map_err(|error| match error {
            Error::Usage(problem) => Error::Usage(format!("{problem}. If it has no labels, add --plain")),
            other => other,
        });
        match content? {
            Content::Labelled(rows) => pieces.push(rows),
            plain if part == source => return Ok(plain),
            Content::Plain(_) => return reader.read(source).map(Content::Plain),
        }
    }
    RawRows::concat(pieces).map(Content::Labelled)
}

impl LabelledFigures {
    fn of(rows: &Rows, tokens: &Texts, labels: &Labels) -> Result<Self> {
        let counts = labels.names().zip(rows.class_counts(labels.len()));
        let mut classes: Vec<Count> = counts.map(|(name, count)| Count { name: name.into(), count }).collect();
        classes.sort_by_key(|class| Reverse(class.count));
        let copies = Copies::of(&rows.texts.cleaned(&Cleaner::new(&Cleaning::default())?));
        let conflicts =
            |&&first: &&u32| copies.group(first).any(|row| rows.classes[row] != rows.classes[first as usize]);
        Ok(Self {
            majority_baseline: classes[0].count as f64 / rows.len() as f64,
            classes,
            distinct_texts: Copies::of(&rows.texts).firsts.len(),
            duplicate_rows: rows.len() - copies.firsts.len(),
            conflicting_texts: copies.firsts.iter().filter(conflicts).count(),
            giveaways: Giveaway::find(tokens, rows, labels),
        })
    }
}
