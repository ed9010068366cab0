//! Scoring a stored run of any kind, on any number of devices.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use serde::Serialize;

use super::dataset::reader;
use super::records::Scores;
use super::replicas::{self, Task};
use super::{AnyRecipe, Classifier, Event, Run, classifier_files, language_training, read_rows};
use crate::backend::comm::Job;
use crate::backend::{Device, DeviceOptions};
use crate::data::{Columns, ReadEvent, Source};
use crate::error::{Error, Result};
use crate::models::ClassScores;
use crate::text::Encoding;

/// What to score, and on what.
#[derive(Clone, Debug, Default)]
pub struct Scoring {
    /// The run's folder.
    pub run: PathBuf,
    /// All of it is scored; by default the run's test part.
    pub data: Option<Source>,
    /// The encoding of files without a byte-order mark; detected if `None`.
    pub encoding: Option<Encoding>,
    /// Where labelled text has its texts and labels.
    pub columns: Columns,
    /// Where a classifier's vector file is now, if it has moved.
    pub vectors: Option<Source>,
    /// Where to compute.
    pub device: DeviceOptions,
    /// The processes that work together. All but the leader use only `device`.
    pub job: Job,
}

/// The scores of a model of any kind.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum AnyScores {
    /// Those of a language model.
    Language(Scores),
    /// Those of a classifier.
    Classes(ClassScores),
}

/// Scores a run. Of several processes, only the leader hears events and gets scores.
pub fn evaluate(scoring: &Scoring, listen: &mut dyn FnMut(Event)) -> Result<Option<AnyScores>> {
    let (Scoring { data, encoding, columns, vectors, job, .. }, never) = (scoring, &AtomicBool::new(false));
    if !job.is_leader() {
        return replicas::follow(job, &scoring.device, never).map(|()| None);
    }
    replicas::lead(job, |open| {
        let run = Run::open_any(&scoring.run)?;
        let options = run.device_options(&scoring.device);
        let score_classifier = |device: Option<&Device>, listen: &mut dyn FnMut(Event)| {
            let hear = &mut |event: ReadEvent| listen(Event::Reading(event));
            let classifier = Classifier::load(&run, device, vectors.clone())?;
            match data {
                Some(data) => classifier.evaluate(&read_rows(data, columns, *encoding, classifier.labels(), hear)?),
                None => classifier.score(&classifier_files::test_rows(&run, classifier.labels().len())?),
            }
        };
        match run.recipe() {
            AnyRecipe::Bayes(_) => score_classifier(None, listen).map(AnyScores::Classes),
            AnyRecipe::Classifier(_) => {
                replicas::replicate((job, open(&options)?), Task::ScoreClassifier, never, |device| {
                    listen(Event::Scoring(device));
                    score_classifier(Some(device), listen).map(AnyScores::Classes)
                })
            }
            AnyRecipe::Language(_) if *columns != Columns::default() || vectors.is_some() => Err(Error::Usage(
                "--text-column, --label-column, --labels and --vectors are only for classifiers".into(),
            )),
            _ => {
                let run = run.clone().of_kind()?;
                replicas::replicate((job, open(&options)?), Task::ScoreLanguageModel, never, |device| {
                    listen(Event::Scoring(device));
                    let hear = &mut |event: ReadEvent| listen(Event::Reading(event));
                    let data = data.as_ref().map(|data| (data, reader(*encoding, hear)));
                    language_training::score(&run, data, device).map(AnyScores::Language)
                })
            }
        }
    })
    .map(Some)
}
