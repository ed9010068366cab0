//! What a classifier's run stores beside its network's weights.

use std::fmt::Write;
use std::sync::Arc;

use bytemuck::Pod;
use indicatif::HumanCount;
use rayon::prelude::*;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

use super::folder::{CLASSIFIER, FEATURES, Folder, LockedFolder, TEST_TEXT};
use super::recipe::Settings;
use super::setup::{Request, Setup};
use super::shelf::ROWS;
use super::{Dataset, Event, Run};
use crate::data::{LabelledSplit, Labels, Parts, ReadEvent, Rows, Source};
use crate::error::{Error, Result};
use crate::fingerprint::fingerprint;
use crate::models::FeatureSettings;
use crate::models::classifier::{Features, Linear, Values};
use crate::text::{Cleaner, Cleaning};
use crate::vectors::{Mapped, Vectors};

/// The confusion matrix grows with its square.
const MOST_CLASSES: usize = 2000;

/// The vector file that a model was trained on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct VectorRecord {
    pub source: Source,
    pub fingerprint: String,
    pub dimensions: usize,
}

impl VectorRecord {
    pub fn of(source: &Source, file: &Vectors) -> Self {
        Self { source: source.for_the_record(), fingerprint: file.fingerprint(), dimensions: file.dimensions() }
    }
}

/// `classifier.json`
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Card {
    pub labels: Labels,
    /// The commonest class of the training part.
    pub majority: u32,
    pub cleaner: Cleaner,
    pub vectors: Option<VectorRecord>,
}

/// The data of a run, with its card, which has no vectors yet.
#[derive(Clone)]
pub(super) struct Labelled {
    pub parts: Parts<Rows>,
    pub card: Card,
    pub sha256: Parts<String>,
}

impl<R: Settings> Setup<R> {
    pub fn read_labelled(
        &self,
        how: (&Cleaning, &LabelledSplit, u64),
        listen: &mut dyn FnMut(Event),
    ) -> Result<Labelled> {
        let labelled = self.shared(&[ROWS], || self.read_afresh(how, listen))?;
        self.ensure_same_text(&labelled.sha256).map(|()| labelled)
    }

    fn read_afresh(&self, how: (&Cleaning, &LabelledSplit, u64), listen: &mut dyn FnMut(Event)) -> Result<Labelled> {
        let (Request { sources, columns, encoding, .. }, hear) =
            (&self.request, &mut |event: ReadEvent| listen(Event::Reading(event)));
        let Dataset { parts, labels, cleaner } = Dataset::read(sources, columns, *encoding, how, hear)?;
        if labels.len() > MOST_CLASSES {
            let advice = "if these are not the labels, name their column with --label-column";
            return Err(Error::Data(format!(
                "the data has {} classes, and the limit is {MOST_CLASSES}; {advice}",
                labels.len()
            )));
        }
        // In pieces, so that threads share the work; the labels count as part of the training rows.
        let pieces: Vec<usize> = (0..parts.train.len()).step_by(1 << 12).collect();
        let piece = |&start: &usize| {
            fingerprint(lines(&parts.train, start..parts.train.len().min(start + (1 << 12))).as_bytes())
        };
        let values: Vec<&str> = (0..labels.len()).map(|class| labels.value(class)).collect();
        let train = fingerprint((pieces.par_iter().map(piece).collect::<String>() + &values.join("\n")).as_bytes());
        let whole = |rows: &Rows| fingerprint(lines(rows, 0..rows.len()).as_bytes());
        let (valid, test) = rayon::join(|| whole(&parts.valid), || whole(&parts.test));
        let sha256 = Parts { train, valid, test };

        let counts = parts.train.class_counts(labels.len());
        let majority = (0..labels.len()).rev().max_by_key(|&class| counts[class]).unwrap_or(0) as u32;
        Ok(Labelled { parts, card: Card { labels, majority, cleaner, vectors: None }, sha256 })
    }
}

/// For people. The training part gives so many `examples`.
pub(super) fn describe_parts(parts: &Parts<Rows>, card: &Card, examples: usize) -> String {
    let count = |count: usize| HumanCount(count as u64);
    let (Parts { train, valid, test }, classes) = (parts.map(|rows| count(rows.len())), card.labels.len());
    let balanced =
        if examples == parts.train.len() { String::new() } else { format!(" ({} once balanced)", count(examples)) };
    format!("{train} texts to train{balanced}, {valid} to validate, {test} to test; {classes} classes")
}

/// A line for each row: its class's number, a space, and its cleaned text.
fn lines(rows: &Rows, range: std::ops::Range<usize>) -> String {
    let mut lines = String::new();
    range.for_each(|row| _ = writeln!(lines, "{} {}", rows.classes[row], rows.texts.get(row)));
    lines
}

/// The test part, which is cleaned already.
pub(super) fn test_rows<R>(run: &Run<R>, classes: usize) -> Result<Rows> {
    let mut rows = Rows::default();
    for line in run.test_text()?.split_terminator('\n') {
        let row = line.split_once(' ').and_then(|(class, text)| Some((class.parse::<u32>().ok()?, text)));
        let unfit = || run.folder.damaged(CLASSIFIER, format_args!("its labels do not fit {TEST_TEXT}"));
        let (class, text) = row.filter(|&(class, _)| (class as usize) < classes).ok_or_else(unfit)?;
        rows.classes.push(class);
        rows.texts.push(text);
    }
    Ok(rows)
}

/// `table` has the n-grams of the network's rows.
pub(super) fn write(
    folder: &LockedFolder,
    (card, test): (&Card, &Rows),
    table: Option<&Features>,
    linear: Option<&(Features, Linear)>,
) -> Result<()> {
    fn view<T: Pod>(name: String, dtype: Dtype, shape: Vec<usize>, values: &[T]) -> (String, TensorView<'_>) {
        (name, TensorView::new(dtype, shape, bytemuck::cast_slice(values)).expect("values fill their shape"))
    }
    let mut tensors = Vec::new();
    for (name, features) in [("table", table), ("linear", linear.map(|(features, _)| features))] {
        let Some(Features { hashes, rarities, .. }) = features else { continue };
        tensors.push(view(format!("{name}.hashes"), Dtype::U64, vec![hashes.len()], hashes));
        tensors.push(view(format!("{name}.idf"), Dtype::F32, vec![rarities.len()], rarities));
    }
    if let Some((features, Linear { weights, bias })) = linear {
        tensors.push(view("linear.weight".into(), Dtype::F32, vec![features.len(), bias.len()], weights));
        tensors.push(view("linear.bias".into(), Dtype::F32, vec![bias.len()], bias));
    }
    folder.write_json(CLASSIFIER, card)?;
    folder.write(TEST_TEXT, lines(test, 0..test.len()))?;
    folder.write(FEATURES, safetensors::serialize(tensors, None).expect("the header is within limits"))
}

/// `features.safetensors`
pub(super) struct FeatureFile<'a> {
    folder: &'a Folder,
    bytes: Arc<Mapped>,
}

impl<'a> FeatureFile<'a> {
    pub fn open(folder: &'a Folder) -> Result<Self> {
        Ok(Self { folder, bytes: Mapped::open(&folder.0.join(FEATURES))?.into() })
    }

    pub fn table(&self, settings: &FeatureSettings) -> Result<Features> {
        self.features("table", settings)
    }

    pub fn linear(&self, settings: &FeatureSettings, classes: usize) -> Result<(Features, Linear)> {
        let features = self.features("linear", settings)?;
        let linear = Linear { weights: self.values("linear.weight")?, bias: self.values("linear.bias")?.to_vec() };
        if (linear.weights.len(), linear.bias.len()) != (features.len() * classes, classes) {
            return Err(self.folder.damaged(FEATURES, "its weights do not fit the n-grams and labels"));
        }
        Ok((features, linear))
    }

    fn features(&self, name: &str, settings: &FeatureSettings) -> Result<Features> {
        let (hashes, rarities) = (self.values(&format!("{name}.hashes"))?, self.values(&format!("{name}.idf"))?);
        Features::new(settings, hashes, rarities).map_err(|problem| self.folder.damaged(FEATURES, problem))
    }

    fn values<T: Pod>(&self, name: &str) -> Result<Values<T>> {
        let read = || -> Result<_, Box<dyn std::error::Error>> {
            let tensor = SafeTensors::deserialize(&self.bytes)?.tensor(name)?;
            match tensor.dtype() == if size_of::<T>() == 8 { Dtype::U64 } else { Dtype::F32 } {
                true => Ok(Values::within(&self.bytes, tensor.data())),
                false => Err(format!("'{name}' holds {}", tensor.dtype()).into()),
            }
        };
        read().map_err(|problem| self.folder.damaged(FEATURES, problem))
    }
}
