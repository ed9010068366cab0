//! Cutting [`Inputs`] into batches, to train a network and to apply it.

use std::ops::Range;
use std::sync::Mutex;

use super::balance::{Example, Examples};
use super::inputs::{Inputs, MOST_PIECES};
use super::network::{Fields, Network};
use super::scores::Logits;
use super::settings::Pooling;
use super::sparse::Entry;
use crate::backend::comm::Replicas;
use crate::error::Result;
use crate::nn::{Mode, Parameters};
use crate::rng::{self, Rng};
use crate::tensor::{Tensor, no_grad};
use crate::train::{Batch, Batches, Field, Objective, Outcome, Share};

/// Texts are sorted by length within this many batches, which leaves little padding and much randomness.
const SORTED_BATCHES: usize = 32;
/// The most texts, and the most positions, that a device is given at once outside training.
const MOST_AT_ONCE: [usize; 2] = [1024, 1 << 16];

/// The next of 4, 8, 12, 16, 24, 32, 48 and so on, so that a GPU replays few shapes.
fn bucket(length: usize) -> usize {
    length.max(1).next_multiple_of((length.next_power_of_two() / 4).max(4))
}

/// Some texts, ready for a network.
struct Reader<'a> {
    network: &'a Network,
    inputs: &'a Inputs,
    outside: Option<Tensor>,
}

impl<'a> Reader<'a> {
    fn new(network: &'a Network, inputs: &'a Inputs) -> Result<Self> {
        let (width, values) = (network.shape.width(), &inputs.outside);
        let outside = || Tensor::new(network.parameters.device(), &[values.len() / width, width], values);
        Ok(Self { network, inputs, outside: (!values.is_empty()).then(outside).transpose()? })
    }

    /// In words, or in n-grams.
    fn length(&self, example: Example) -> usize {
        let lengths = example.parts().map(|(row, _)| self.inputs.texts.row(row).len());
        if self.network.shape.words.is_some() { lengths.max().unwrap_or(0) } else { lengths.sum() }
    }

    /// The padded length of a batch.
    fn span(&self, examples: &[Example]) -> usize {
        match &self.network.shape.words {
            Some(words) if words.pooling == Pooling::Flatten => words.max_tokens,
            _ => bucket(examples.iter().map(|&example| self.length(example)).max().unwrap_or(0)),
        }
    }

    /// What [`Self::parse`] reads. `parts` is 2 if examples may be blends.
    fn fields(&self, examples: &[Example], span: usize, parts: usize) -> Result<Vec<Field>> {
        let (Inputs { texts, words, .. }, shape, rows) = (self.inputs, &self.network.shape, examples.len());
        let Some(settings) = &shape.words else {
            let mut bags = Bags::new(&[rows, span]);
            for (row, example) in examples.iter().enumerate() {
                example.parts().for_each(|(text, share)| bags.add(row, texts.row(text), share));
            }
            return bags.into_fields().map(Vec::from);
        };
        let pieces = if settings.pieces(shape.file.is_some()).max_characters > 0 { MOST_PIECES } else { 1 };
        let mut bags = Bags::new(&[span, rows, parts * pieces]);
        let mut outside = self.outside.as_ref().map(|_| Bags::new(&[span, rows, parts]));
        for (row, example) in examples.iter().enumerate() {
            for (text, share) in example.parts() {
                for (step, word) in texts.row(text).iter().enumerate() {
                    match (words.row(word.id as usize), &mut outside) {
                        (&[Entry { id, weight }], Some(outside)) if id as usize >= shape.rows => {
                            outside.add(step * rows + row, &[Entry { id: id - shape.rows as u32, weight }], share);
                        }
                        (pieces, _) => bags.add(step * rows + row, pieces, share),
                    }
                }
            }
        }
        let lengths: Vec<u32> = examples.iter().map(|&example| self.length(example) as u32).collect();
        let reciprocals = lengths.iter().map(|&length| (length.max(1) as f32).recip()).collect();
        let lengths = [Field::new(&[rows], 0, lengths)?, Field::new::<f32>(&[rows, 1], 0, reciprocals)?];
        let outside = outside.map(Bags::into_fields).transpose()?;
        Ok(bags.into_fields()?.into_iter().chain(lengths).chain(outside.into_iter().flatten()).collect())
    }

    fn parse<'b>(&'b self, fields: &'b [Tensor]) -> Fields<'b> {
        let (bags, rest) = fields.split_at(2);
        Fields { bags, lengths: rest, outside: self.outside.as_ref().map(|table| (table, &rest[2..])) }
    }

    /// `[examples, width]` from `apply`, which gets them in batches of like length, on all cores.
    fn map(
        &self,
        examples: &[Example],
        width: usize,
        apply: impl Fn(&Fields) -> Result<Tensor> + Sync,
    ) -> Result<Vec<f32>> {
        let (parameters, mut order) = (&self.network.parameters, Vec::from_iter(0..examples.len()));
        order.sort_by_cached_key(|&at| std::cmp::Reverse(self.length(examples[at])));
        let (device, backend) = (parameters.device(), parameters.device().backend());
        let plan = backend.row_plan(examples.len(), parameters.dense_count());
        let results = Mutex::new(vec![0.0; examples.len() * width]);
        backend.run_workers(plan.workers, &|worker| {
            // Dealt out in turn, so that even a single batch each is equal work.
            let own = Vec::from_iter(order.iter().copied().skip(worker).step_by(plan.workers));
            let mut rest = &own[..];
            while let Some(&longest) = rest.first() {
                let rows = plan.tile_rows.min(MOST_AT_ONCE[0]).min(MOST_AT_ONCE[1] / self.span(&[examples[longest]]));
                let places;
                (places, rest) = rest.split_at(rows.clamp(1, rest.len()));
                let batch: Vec<Example> = places.iter().map(|&at| examples[at]).collect();
                let fields = self.fields(&batch, self.span(&batch), 1)?;
                let fields = fields.iter().map(|field| field.to_tensor(device)).collect::<Result<Vec<_>>>()?;
                let values = no_grad(|| apply(&self.parse(&fields)))?.to_vec::<f32>()?;
                let mut results = results.lock().expect("a copy cannot panic");
                for (&at, row) in places.iter().zip(values.chunks_exact(width)) {
                    results[at * width..][..width].copy_from_slice(row);
                }
            }
            Ok(())
        })?;
        Ok(results.into_inner().expect("a copy cannot panic"))
    }
}

/// Ids and weights, filled bag by bag and padded with weight 0.
struct Bags {
    shape: Vec<usize>,
    ids: Vec<u32>,
    weights: Vec<f32>,
    filled: Vec<usize>,
}

impl Bags {
    fn new(shape: &[usize]) -> Self {
        let (all, bags) = (shape.iter().product(), shape[..shape.len() - 1].iter().product());
        Self { shape: shape.to_vec(), ids: vec![0; all], weights: vec![0.0; all], filled: vec![0; bags] }
    }

    fn add(&mut self, bag: usize, entries: &[Entry], share: f32) {
        let start = bag * self.shape[self.shape.len() - 1] + self.filled[bag];
        for ((id, weight), entry) in self.ids[start..].iter_mut().zip(&mut self.weights[start..]).zip(entries) {
            (*id, *weight) = (entry.id, entry.weight * share);
        }
        self.filled[bag] += entries.len();
    }

    fn into_fields(self) -> Result<[Field; 2]> {
        let row_axis = self.shape.len() - 2;
        Ok([Field::new(&self.shape, row_axis, self.ids)?, Field::new(&self.shape, row_axis, self.weights)?])
    }
}

/// The network's logits for all texts. Every replica must call it, does its share, and gets them all.
pub(crate) fn logits(network: &Network, inputs: &Inputs) -> Result<Logits> {
    let (device, classes) = (network.parameters.device(), network.shape.classes);
    let (replicas, own) = (device.replicas(), device.replicas().own_rows(inputs.len()));
    let examples: Vec<Example> = own.clone().map(|row| Example::plain(row, 0)).collect();
    let values =
        Reader::new(network, inputs)?.map(&examples, classes, |fields| network.logits(fields, &Mode::Inference))?;
    if replicas.count() == 1 {
        return Ok(Logits { classes, values });
    }
    let whole = Tensor::zeros(device, &[inputs.len(), classes])?;
    whole.slice(0, own)?.write(&values)?;
    replicas.sum(device.backend(), whole.buffer())?;
    Ok(Logits { classes, values: replicas.wait_for(|| whole.to_vec())? })
}

/// The sum of the vectors of each example's words or n-grams.
pub(super) fn pooled(network: &Network, inputs: &Inputs, examples: &[Example]) -> Result<Vec<f32>> {
    Reader::new(network, inputs)?.map(examples, network.shape.width(), |fields| {
        let vectors = network.embed(fields, &Mode::Inference)?;
        if network.shape.words.is_some() { vectors.sum(0) } else { Ok(vectors) }
    })
}

/// A network with its training part: the [`Objective`], and the source of its [`Batches`].
pub(crate) struct Lessons<'a> {
    reader: Reader<'a>,
    examples: &'a Examples,
    /// The most texts in an example.
    parts: usize,
}

impl<'a> Lessons<'a> {
    pub fn new(network: &'a Network, inputs: &'a Inputs, examples: &'a Examples) -> Result<Self> {
        let parts = examples.all.iter().map(|example| example.parts().count()).max().unwrap_or(1);
        Ok(Self { reader: Reader::new(network, inputs)?, examples, parts })
    }

    pub fn batches(&self, rows: usize, seed: u64) -> impl Batches {
        Shuffled {
            lessons: self,
            rows,
            rng: Rng::new(seed).fork(rng::label("order")),
            epoch: None,
            batches: Vec::new(),
        }
    }
}

impl Objective for Lessons<'_> {
    fn parameters(&self) -> &Parameters {
        &self.reader.network.parameters
    }

    fn score(&self, fields: &[Tensor], _: &[Tensor], mode: &Mode) -> Result<Outcome> {
        let scores = self.reader.network.logits(&self.reader.parse(&fields[2..]), mode)?.cross_entropy(&fields[0])?;
        Ok(Outcome { losses: scores.losses.mul(&fields[1])?, hits: scores.hits, state: Vec::new() })
    }
}

struct Shuffled<'a> {
    lessons: &'a Lessons<'a>,
    rows: usize,
    rng: Rng,
    /// The epoch that `batches` are for.
    epoch: Option<u64>,
    batches: Vec<Vec<Example>>,
}

impl Shuffled<'_> {
    fn examples(&mut self, epoch: u64, index: u64) -> &[Example] {
        if self.epoch.replace(epoch) != Some(epoch) {
            let (reader, mut rng, mut all) =
                (&self.lessons.reader, self.rng.fork(epoch), self.lessons.examples.all.clone());
            rng.shuffle(&mut all);
            // Batch norm would see only texts of one length, unlike those that it meets later.
            if !reader.network.shape.settings.batch_norm {
                let sort = |some: &mut [Example]| some.sort_by_cached_key(|&example| reader.length(example));
                all.chunks_mut(self.rows * SORTED_BATCHES).for_each(sort);
            }
            self.batches = all.chunks(self.rows).map(Vec::from).collect();
            rng.shuffle(&mut self.batches);
        }
        &self.batches[index as usize]
    }

    /// The rows that `own` picks, given their number, in the shape of the whole batch.
    fn rows(&mut self, epoch: u64, index: u64, own: impl Fn(usize) -> Range<usize>) -> Result<Batch> {
        let Lessons { reader, examples, parts } = self.lessons;
        let all = self.examples(epoch, index);
        let own = &all[own(all.len())];
        let classes: Vec<u32> = own.iter().map(|example| example.class).collect();
        let weights: Vec<f32> = classes.iter().map(|&class| examples.loss_weights[class as usize]).collect();
        let targets = vec![Field::new(&[own.len()], 0, classes)?, Field::new(&[own.len()], 0, weights)?];
        let fields = targets.into_iter().chain(reader.fields(own, reader.span(all), *parts)?).collect();
        Ok(Batch { fields, targets: all.len(), resets_state: false })
    }
}

impl Batches for Shuffled<'_> {
    fn per_epoch(&self) -> u64 {
        self.lessons.examples.len().div_ceil(self.rows) as u64
    }

    fn batch(&mut self, epoch: u64, index: u64) -> Result<Batch> {
        self.rows(epoch, index, |rows| 0..rows)
    }

    fn share(&mut self, epoch: u64, index: u64, replicas: &Replicas) -> Result<Share<'static>> {
        let own = self.rows(epoch, index, |rows| replicas.own_rows(rows))?;
        Ok(Share { rows: own.targets, own: std::borrow::Cow::Owned(own) })
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Encoder, Features, NetworkShape, WordSettings};
    use super::*;
    use crate::backend::Device;
    use crate::data::Texts;

    #[test]
    fn a_blend_mixes_two_texts_word_by_word_and_is_as_long_as_the_longer() -> Result<()> {
        let words = "max_tokens = 9\nembedding = 3\nmin_characters = 2\nmax_characters = 3\nmin_count = 1\nmost = 0";
        let words: WordSettings = toml::from_str(&format!("{words}\ndropout = 0.0\npooling = 'mean'")).unwrap();
        let settings = "hidden = 1\nlayers = 1\nactivation = 'relu'\nbatch_norm = false\ndropout = 0.0";
        let settings = toml::from_str(&format!("{settings}\nfeature_dropout = 0.0")).unwrap();
        let texts = Texts::from_iter(["one", "two more words"]);
        let encoder = Encoder { rows: Features::fit(&words.pieces(false), &texts)?, max_tokens: Some(9) };
        let shape = NetworkShape { settings, words: Some(words), rows: encoder.rows.len(), classes: 2, file: None };
        let (device, inputs) = (Device::cpu()?, encoder.encode(&texts, &|| Ok(None))?);
        let network = Network::new(&device, shape, Some(1))?;

        let (reader, [short, long]) = (Reader::new(&network, &inputs)?, [0, 1].map(|row| Example::plain(row, 0)));
        let fields = reader.fields(&[short, long, Example { neighbour: 1, blend: 0.25, ..short }], 4, 2)?;
        let fields = fields.iter().map(|field| field.to_tensor(&device)).collect::<Result<Vec<_>>>()?;
        assert_eq!(fields[2].to_vec::<u32>()?, [1, 3, 3]);
        let vectors = network.embed(&reader.parse(&fields), &Mode::Inference)?.to_vec::<f32>()?;
        assert_eq!(vectors.iter().filter(|&&value| value != 0.0).count(), 3 * (1 + 3 + 3));
        for (step, at) in vectors.chunks(9).flat_map(|step| (0..3).map(move |at| (step, at))) {
            approx::assert_abs_diff_eq!(step[6 + at], 0.75 * step[at] + 0.25 * step[3 + at], epsilon = 1e-7);
        }
        Ok(())
    }
}
