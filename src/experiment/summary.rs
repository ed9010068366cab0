//! What a run's folder says of it, whatever its kind and however far it has come.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toml::Value;

use super::folder::{Folder, METRICS, RESULT, TRIAL};
use super::recipe::VECTOR_PATH;
use super::records::Manifest;
use crate::data::Source;
use crate::error::Result;

/// How far a run has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Status {
    /// It is training, or can be resumed.
    Unfinished,
    /// It has its result.
    Finished,
    /// A trial that was trained in full, but not scored on the test part.
    Validated,
    /// A trial that was stopped early, as others were doing better.
    Pruned,
    /// A trial that could not be trained.
    Failed,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// `trial.json`, which a search leaves in each trial that has ended.
#[derive(Serialize, Deserialize)]
pub(super) struct TrialEnd {
    pub status: Status,
    pub problem: Option<String>,
}

/// The main scores on one part of the data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Figures {
    /// The mean cross-entropy, in nats.
    pub loss: f64,
    /// The share of right predictions.
    pub accuracy: f64,
    /// Of a finished language model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<f64>,
    /// Of a finished classifier.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub macro_f1: Option<f64>,
}

impl Figures {
    pub(super) fn named(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        let &Self { loss, accuracy, perplexity, macro_f1 } = self;
        [("loss", Some(loss)), ("accuracy", Some(accuracy)), ("perplexity", perplexity), ("macro_f1", macro_f1)]
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
    }
}

/// The finite figures of one line of `metrics.jsonl`.
#[derive(Clone, Debug)]
pub(super) struct Epoch {
    /// From 1.
    pub number: u64,
    /// The run's start plus its training time so far, in seconds since 1970.
    pub ended: f64,
    pub figures: BTreeMap<String, f64>,
}

/// The part of `result.json` that all kinds share.
#[derive(Deserialize)]
struct Ended {
    seconds: f64,
    valid: Option<Figures>,
    test: Option<Figures>,
}

/// A run of any kind, for comparing it with others.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// Its folder.
    #[serde(serialize_with = "lossy")]
    pub run: PathBuf,
    /// The built-in recipe's name, or the recipe file's path.
    pub recipe: String,
    /// What it trains on.
    pub data: String,
    /// How far it has come.
    pub status: Status,
    /// Every setting, by its dotted key.
    pub settings: BTreeMap<String, Value>,
    /// How many epochs have ended.
    pub epochs: usize,
    /// The one with the lowest validation loss.
    pub best_epoch: Option<u64>,
    /// The time spent in training.
    pub seconds: f64,
    /// The best epoch's scores on the validation part.
    pub valid: Option<Figures>,
    /// Its scores on the test part, once the run has finished.
    pub test: Option<Figures>,
    #[serde(skip)]
    pub(super) history: Vec<Epoch>,
    #[serde(skip)]
    pub(super) manifest: Manifest,
}

fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

impl Summary {
    /// Reads the run in `path`.
    pub fn read(path: impl Into<PathBuf>) -> Result<Self> {
        let folder = Folder(path.into());
        let mut summary = Self::of_epochs(&folder)?;
        if folder.has(RESULT) {
            summary.finish(folder.read_json(RESULT)?);
        } else if folder.has(TRIAL) {
            summary.status = folder.read_json::<TrialEnd>(TRIAL)?.status;
        }
        Ok(summary)
    }

    /// As the run in `folder` will be once it has stored this `result`, or without one, while it trains.
    pub(super) fn about_to_store(folder: &Folder, result: Option<&serde_json::Value>) -> Result<Self> {
        let mut summary = Self::of_epochs(folder)?;
        result.inspect(|&result| summary.finish(Ended::deserialize(result).expect("all results have these fields")));
        Ok(summary)
    }

    fn of_epochs(folder: &Folder) -> Result<Self> {
        let (manifest, mut settings) = (folder.manifest()?, folder.recipe()?.keys().0);
        if let Some(Value::String(path)) = settings.get_mut(VECTOR_PATH) {
            *path = Source::from(OsString::from(&path)).to_string();
        }
        let lines = |bytes: &[u8]| serde_json::Deserializer::from_slice(bytes).into_iter().collect();
        let lines: Vec<BTreeMap<String, Option<f64>>> =
            if folder.has(METRICS) { folder.read::<_, serde_json::Error>(METRICS, lines)? } else { Vec::new() };
        let (mut history, mut seconds) = (Vec::new(), 0.0);
        for (number, line) in (1..).zip(lines) {
            let finite = line.into_iter().filter_map(|(name, value)| Some((name, value?)));
            let figures: BTreeMap<_, _> = finite.filter(|(name, _)| name != "epoch").collect();
            seconds += figures.get("seconds").unwrap_or(&0.0);
            history.push(Epoch { number, ended: manifest.origin.started + seconds, figures });
        }
        let validated = history.iter().filter_map(|Epoch { number, figures, .. }| {
            let (&loss, &accuracy) = figures.get("valid_loss").zip(figures.get("valid_accuracy"))?;
            Some((*number, Figures { loss, accuracy, perplexity: None, macro_f1: None }))
        });
        let (best_epoch, valid) = validated.min_by(|a, b| a.1.loss.total_cmp(&b.1.loss)).unzip();
        Ok(Self {
            run: folder.0.clone(),
            recipe: manifest.recipe.clone(),
            data: manifest.sources.train.as_ref().unwrap_or(&Source::BuiltIn).to_string(),
            status: Status::Unfinished,
            epochs: history.len(),
            test: None,
            settings,
            best_epoch,
            seconds,
            valid,
            history,
            manifest,
        })
    }

    fn finish(&mut self, Ended { seconds, valid, test }: Ended) {
        // With balanced classes the epochs' loss is a weighted one, and runs are compared by that.
        let valid = valid.map(|valid| Figures { loss: self.valid.map_or(valid.loss, |best| best.loss), ..valid });
        (self.status, self.seconds, self.valid, self.test) = (Status::Finished, seconds, valid, test);
    }

    /// Each epoch's number with its figure called `name` in `metrics.jsonl`.
    pub fn curve(&self, name: &str) -> Vec<(u64, f64)> {
        self.history.iter().filter_map(|epoch| Some((epoch.number, *epoch.figures.get(name)?))).collect()
    }

    /// A setting as one would type it.
    pub(super) fn setting(&self, key: &str) -> Option<String> {
        self.settings.get(key).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }

    /// Lower is better.
    pub(super) fn rank(&self) -> f64 {
        self.valid.filter(|_| self.status != Status::Failed).map_or(f64::INFINITY, |valid| valid.loss)
    }
}
