//! Using a stored classifier.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use super::classifier_files::{Card, FeatureFile};
use super::folder::{CLASSIFIER, FEATURES};
use super::replicas::{share_value, share_weights};
use super::{AnyRecipe, ClassifierRecipe, Run, open_vectors};
use crate::backend::{Device, DeviceOptions};
use crate::data::{Labels, Rows, Source, Texts};
use crate::error::{Error, Result, require};
use crate::models::classifier::{Encoder, Features, Inputs, Linear, Logits, Network, NetworkShape, logits};
use crate::models::{ClassScores, Prediction};
use crate::vectors::Vectors;

/// A trained classifier of any kind, with its labels and cleaning rules. Threads can share it.
///
/// ```no_run
/// use refrain::data::Texts;
/// use refrain::experiment::Classifier;
///
/// let classifier = Classifier::open("runs/classify-1", &Default::default(), None)?;
/// for prediction in classifier.predict(&Texts::from_iter(["What a day!"]))? {
///     println!("{}", classifier.labels().name(prediction.class as usize));
/// }
/// # Ok::<(), refrain::Error>(())
/// ```
#[derive(Debug)]
pub struct Classifier {
    pub(super) card: Card,
    pub(super) network: Option<(Encoder, Network)>,
    pub(super) linear: Option<(Features, Linear)>,
    moved_vectors: Option<Source>,
    vectors: OnceLock<Arc<Vectors>>,
}

impl ClassifierRecipe {
    pub(super) fn encoder(&self, rows: Features) -> Encoder {
        Encoder { rows, max_tokens: self.words.as_ref().map(|words| words.max_tokens) }
    }

    pub(super) fn shape(&self, encoder: &Encoder, card: &Card) -> NetworkShape {
        let is_tuned = self.vectors.as_ref().is_some_and(|vectors| vectors.tune);
        NetworkShape {
            settings: self.model.clone(),
            words: self.words.clone(),
            rows: encoder.rows.len(),
            classes: card.labels.len(),
            file: card.vectors.as_ref().map(|file| (file.dimensions, is_tuned)),
        }
    }
}

impl Classifier {
    /// The best model of the run in `path`. Naive Bayes needs no `device`, and opens none.
    ///
    /// A model on a vector file opens that file when it first meets a word that it has no row for. `vectors` says where
    /// the file is if it has moved.
    pub fn open(path: impl Into<PathBuf>, device: &DeviceOptions, vectors: Option<Source>) -> Result<Self> {
        let run = Run::open_any(path)?;
        let options = run.device_options(device);
        let device = matches!(run.recipe(), AnyRecipe::Classifier(_)).then(|| Device::open(&options)).transpose()?;
        Self::load(&run, device.as_ref(), vectors)
    }

    pub(super) fn load(run: &Run<AnyRecipe>, device: Option<&Device>, moved_vectors: Option<Source>) -> Result<Self> {
        let (recipe, linear) = match run.recipe() {
            AnyRecipe::Classifier(recipe) => (Some(recipe), recipe.linear_path()),
            AnyRecipe::Bayes(recipe) => (None, Some(&recipe.features)),
            other => return Err(other.mistaken(run.path(), "a classifier")),
        };
        run.expect(FEATURES)?;
        let (card, file): (Card, _) = (run.folder.read_json(CLASSIFIER)?, FeatureFile::open(&run.folder)?);
        if card.labels.len() < 2 {
            return Err(run.folder.damaged(CLASSIFIER, "it has fewer than two labels"));
        }
        if moved_vectors.is_some() && card.vectors.is_none() {
            return Err(Error::Usage(format!(
                "{} was trained without a vector file; leave out --vectors",
                run.path().display()
            )));
        }
        let network = || {
            let Some((recipe, device)) = recipe.zip(device) else { return Ok(None) };
            let encoder = recipe.encoder(file.table(&recipe.table_rows(card.vectors.is_some()))?);
            let network = Network::new(device, recipe.shape(&encoder, &card), None)?;
            run.fill(&network.parameters, &run.weights()?).map(|()| Some((encoder, network)))
        };
        let (network, linear) = rayon::join(network, || linear.map(|linear| file.linear(linear, card.labels.len())));
        Ok(Self { network: network?, linear: linear.transpose()?, card, moved_vectors, vectors: OnceLock::new() })
    }

    /// Its classes.
    pub fn labels(&self) -> &Labels {
        &self.card.labels
    }

    /// Where its network runs, if it has one.
    pub fn device(&self) -> Option<&Device> {
        self.network.as_ref().map(|(_, network)| network.parameters.device())
    }

    /// Each raw text as the model reads it: cleaned, with one space between tokens.
    pub fn tokens(&self, texts: &Texts) -> Texts {
        texts.cleaned(&self.card.cleaner)
    }

    /// One prediction for each raw text, an empty one too. None depends on the other texts.
    pub fn predict(&self, texts: &Texts) -> Result<Vec<Prediction>> {
        self.logits(&self.tokens(texts))?.predictions()
    }

    /// Scores raw texts, such as those of [`read_rows`](super::read_rows).
    pub fn evaluate(&self, rows: &Rows) -> Result<ClassScores> {
        let fits = rows.classes.len() == rows.texts.len()
            && rows.classes.iter().all(|&class| (class as usize) < self.labels().len());
        require!(fits, "evaluate", "each text needs one class below {}", self.labels().len());
        self.score(&Rows { texts: self.tokens(&rows.texts), classes: rows.classes.clone() })
    }

    pub(super) fn score(&self, cleaned: &Rows) -> Result<ClassScores> {
        self.logits(&cleaned.texts)?.scores(&cleaned.classes, self.labels(), self.card.majority)
    }

    fn logits(&self, cleaned: &Texts) -> Result<Logits> {
        let linear = linear_logits(self.linear.as_ref(), cleaned, self.labels().len());
        let Some((encoder, network)) = &self.network else { return Ok(linear) };
        let (mut inputs, replicas) =
            (encoder.encode(cleaned, &|| self.vectors())?, network.parameters.device().replicas());
        if replicas.count() > 1 {
            share_value(replicas, Some(network.shape.clone()))?;
            inputs = share_weights(&network.parameters).and_then(|()| inputs.shared(replicas))?;
        }
        network.mix(&linear, &logits(network, &inputs)?)
    }

    fn vectors(&self) -> Result<Option<Arc<Vectors>>> {
        let (Some(record), None) = (&self.card.vectors, self.vectors.get()) else {
            return Ok(self.vectors.get().cloned());
        };
        let source = self.moved_vectors.as_ref().unwrap_or(&record.source);
        let problem = match open_vectors(source, &mut |_| ()) {
            Ok(file) if file.fingerprint() == record.fingerprint && file.dimensions() == record.dimensions => {
                return Ok(Some(self.vectors.get_or_init(|| Arc::new(file)).clone()));
            }
            Ok(_) => format!("{source} has other content"),
            Err(error) => error.to_string(),
        };
        Err(Error::Data(format!(
            "new words need the vector file that the model was trained on, {}: {problem}; point to it with --vectors",
            record.source
        )))
    }
}

/// Zeros if there is no linear model.
pub(super) fn linear_logits(model: Option<&(Features, Linear)>, cleaned: &Texts, classes: usize) -> Logits {
    let apply = |(features, linear): &(Features, Linear)| linear.logits(&features.encode_all(cleaned));
    model.map_or_else(|| Logits::zeros(cleaned.len(), classes), apply)
}

/// What the other ranks do while rank 0 scores some texts.
pub(super) fn help_to_score(device: &Device) -> Result<()> {
    let network = Network::new(device, share_value(device.replicas(), None)?, None)?;
    share_weights(&network.parameters)?;
    logits(&network, &Inputs::default().shared(device.replicas())?).map(drop)
}
