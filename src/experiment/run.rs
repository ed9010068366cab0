//! Using a stored run.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::dataset::reader;
use super::folder::{Folder, TEST_TEXT, VOCABULARY, WEIGHTS};
use super::recipe::Settings;
use super::records::{Manifest, Scores};
use super::{AnyRecipe, Recipe, search, tensor_files};
use crate::backend::{Device, DeviceOptions, Precision};
use crate::data::{ReadEvent, Source};
use crate::error::{Error, Result};
use crate::fingerprint::fingerprint;
use crate::models::classifier::Values;
use crate::models::{Continuation, LanguageModel, Sampler};
use crate::nn::Parameters;
use crate::text::{Encoding, Spacing, Tokenizer, Unit, Vocabulary};
use crate::train::Objective;
use crate::vectors::Mapped;

type Weights = tensor_files::Named<Values<f32>>;

/// All the text of `source`. Runs inside a folder are left out, so a model never trains on its own files.
pub fn read_text(source: &Source, encoding: Option<Encoding>, listen: &mut dyn FnMut(ReadEvent)) -> Result<String> {
    reader(encoding, listen).read(source)
}

/// A run folder, opened for reading. It may be finished, interrupted or still training. A search stands for its winner.
#[derive(Clone, Debug)]
pub struct Run<R = Recipe> {
    pub(super) folder: Folder,
    pub(super) manifest: Manifest,
    pub(super) recipe: R,
}

impl Run<AnyRecipe> {
    pub(crate) fn open_any(path: impl Into<PathBuf>) -> Result<Self> {
        let folder = Folder(search::best_run(path.into())?);
        Ok(Self { manifest: folder.manifest()?, recipe: folder.recipe()?, folder })
    }

    pub(super) fn of_kind<R: Settings>(self) -> Result<Run<R>> {
        let Self { folder, manifest, recipe } = self;
        let recipe = R::of(recipe.clone()).ok_or_else(|| recipe.mistaken(&folder.0, R::TRAINS))?;
        Ok(Run { folder, manifest, recipe })
    }
}

impl<R> Run<R> {
    /// Its folder.
    pub fn path(&self) -> &Path {
        &self.folder.0
    }

    /// Its settings.
    pub fn recipe(&self) -> &R {
        &self.recipe
    }

    /// `asked`, in f32 if it names no precision and the run trained so.
    pub fn device_options(&self, asked: &DeviceOptions) -> DeviceOptions {
        let trained = Some(self.manifest.precision).filter(|&trained| trained == Precision::F32);
        DeviceOptions { precision: asked.precision.or(trained), ..asked.clone() }
    }

    /// The test part of the text that it trained on.
    pub fn test_text(&self) -> Result<String> {
        self.folder.read(TEST_TEXT, |bytes| match fingerprint(bytes) == self.manifest.sha256.test {
            true => Ok(String::from_utf8_lossy(bytes).into_owned()),
            false => Err("it is not the text that was held out"),
        })
    }

    pub(super) fn fill(&self, parameters: &Parameters, weights: &Weights) -> Result<()> {
        parameters.restore(weights).map_err(|error| match error {
            Error::Data(problem) => Error::Data(format!("the run {} is damaged: {problem}", self.path().display())),
            other => other,
        })
    }

    pub(super) fn weights(&self) -> Result<Weights> {
        let file = Arc::new(self.expect(WEIGHTS).and_then(|()| Mapped::open(&self.path().join(WEIGHTS)))?);
        let weights = tensor_files::weights_as(&file, |bytes| Values::within(&file, bytes));
        weights.map_err(|problem| self.folder.damaged(WEIGHTS, problem))
    }

    /// Refuses a run that has not come as far as to write the file called `name`.
    pub(super) fn expect(&self, name: &str) -> Result<()> {
        let advice = "it may still be starting; if it was stopped, train it with --resume";
        let missing = || Error::Data(format!("{} has no {name}; {advice}", self.path().display()));
        self.folder.has(name).then_some(()).ok_or_else(missing)
    }
}

impl Run {
    /// Reads the settings of a language model's run. For a classifier's, there is [`Classifier`](super::Classifier).
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        Run::open_any(path)?.of_kind()
    }

    /// The model with its best weights, on `device`.
    pub fn language_model(&self, device: &Device) -> Result<TrainedLanguageModel> {
        let (weights, vocabulary) = (self.weights()?, self.vocabulary()?);
        let model = LanguageModel::new(device, &self.recipe.model, vocabulary.size(), 0)?;
        self.fill(model.parameters(), &weights)?;
        let tokenizer = Tokenizer::new(&self.recipe.text, self.recipe.words.as_ref(), vocabulary.unit())?;
        Ok(TrainedLanguageModel { model, vocabulary, tokenizer })
    }

    pub(super) fn vocabulary(&self) -> Result<Vocabulary> {
        self.folder.read_json(VOCABULARY)
    }

    /// Gives the best weights to a model of the same shape that may know more tokens. Those keep their first values.
    pub(super) fn lend_weights(&self, model: &LanguageModel) -> Result<()> {
        let (mut weights, fresh) = (self.weights()?, model.parameters().snapshot()?);
        let known = self.vocabulary()?.size();
        for (name, (shape, values)) in &mut weights {
            let is_per_token = LanguageModel::PER_TOKEN.contains(&name.as_str()) && shape.first() == Some(&known);
            if let Some((_, first_values)) = fresh.get(name).filter(|_| is_per_token) {
                shape[0] = model.tokens();
                *values = Vec::from_iter(values.iter().chain(first_values.iter().skip(values.len())).copied()).into();
            }
        }
        self.fill(model.parameters(), &weights)
    }
}

/// A language model with the vocabulary and cleaning rules that it was trained with.
#[derive(Debug)]
pub struct TrainedLanguageModel {
    model: LanguageModel,
    vocabulary: Vocabulary,
    pub(super) tokenizer: Tokenizer,
}

impl TrainedLanguageModel {
    /// The model itself.
    pub fn model(&self) -> &LanguageModel {
        &self.model
    }

    /// Its tokens.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// The ids of `text` after cleaning.
    pub fn encode(&self, text: impl Into<String>) -> Vec<u32> {
        self.vocabulary.encode(&self.tokenizer.clean(text.into()))
    }

    /// Scores the prediction of every token of `text`.
    pub fn evaluate(&self, text: impl Into<String>) -> Result<Scores> {
        let tokens = self.encode(text);
        Scores::of(self.model.evaluate(&tokens, self.vocabulary.start())?, (&tokens).into())
    }

    /// The model after it has read `text`, which may be empty.
    pub fn prompt(&self, text: &str) -> Result<Continuation<'_>> {
        let mut continuation =
            Continuation::new(&self.model, &[vec![self.vocabulary.start()], self.encode(text)].concat())?;
        continuation.spacing = Spacing::after(text);
        Ok(continuation)
    }

    /// The next `length` tokens of `continuation`. Words come with the spaces that belong before them.
    pub fn write(&self, continuation: &mut Continuation, sampler: &mut Sampler, length: usize) -> Result<String> {
        let mut text = String::new();
        for _ in 0..length {
            self.spell(continuation.advance(sampler)?, &mut continuation.spacing, &mut text);
        }
        Ok(text)
    }

    /// The model before any text, to [go on](Self::go_on) from with texts that are continued in batches.
    pub(crate) fn start_of_batch(&self) -> Result<Continuation<'_>> {
        Continuation::for_batches(&self.model, &[self.vocabulary.start()])
    }

    pub(crate) fn go_on<'a>(&self, start: &Continuation<'a>, text: &str) -> Result<Continuation<'a>> {
        let mut continuation = start.clone();
        continuation.spacing = Spacing::after(text);
        continuation.read_all(&self.encode(text)).map(|()| continuation)
    }

    pub(crate) fn spell(&self, id: u32, spacing: &mut Spacing, text: &mut String) {
        match self.vocabulary.unit() {
            Unit::Character => text.push_str(self.vocabulary.token(id)),
            Unit::Word | Unit::Given => spacing.push(self.vocabulary.token(id), text),
        }
    }
}
