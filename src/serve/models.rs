//! Loading the models, and starting a thread for each.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};

use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::admission::Place;
use super::{ServeOptions, labelling, writing};
use crate::backend::Device;
use crate::data::{Labels, Source};
use crate::error::{Error, Result};
use crate::experiment::{AnyRecipe, Classifier, Run, open_vectors};
use crate::vectors::{Neighbour, Search, Vectors};

/// The commonest words of a file are mostly marks and articles, so the page starts with one from further down.
const EXAMPLE_ROW: usize = 200;

/// A request for a model's thread.
pub(super) struct Job<Q, A> {
    pub asked: Q,
    pub reply: oneshot::Sender<Result<A>>,
    pub _place: Place,
}

impl<Q, A> Job<Q, A> {
    /// Does the `work` unless the client has left.
    pub fn answer(self, work: impl FnOnce(&Q) -> Result<A>) {
        if !self.reply.is_closed() {
            let Self { asked, reply, _place: place } = self;
            let answer = work(&asked);
            // First, so that a client that asks again at once finds room.
            drop(place);
            let _ = reply.send(answer);
        }
    }
}

/// A word and a count.
type NeighbourJob = Job<(String, usize), Vec<Neighbour>>;

pub(super) enum Worker {
    Language(Sender<writing::Task>),
    Classifier(Sender<labelling::Labelling>, Labels),
    Vectors(Sender<NeighbourJob>),
}

impl Worker {
    pub fn language(&self) -> Option<&Sender<writing::Task>> {
        if let Self::Language(tasks) = self { Some(tasks) } else { None }
    }

    pub fn classifier(&self) -> Option<(&Sender<labelling::Labelling>, &Labels)> {
        if let Self::Classifier(jobs, labels) = self { Some((jobs, labels)) } else { None }
    }

    pub fn vectors(&self) -> Option<&Sender<NeighbourJob>> {
        if let Self::Vectors(jobs) = self { Some(jobs) } else { None }
    }
}

/// It serializes as `/api/models` describes it.
#[derive(Serialize)]
pub(super) struct Model {
    pub name: String,
    #[serde(flatten)]
    facts: Value,
    #[serde(skip)]
    pub device: Option<Device>,
    #[serde(skip)]
    pub worker: Worker,
}

impl Model {
    /// Each is named after its folder, or by its whole path where that is needed to tell them apart.
    pub fn open_all(paths: &[PathBuf], options: &ServeOptions) -> Result<Vec<Self>> {
        let open = |(index, path): (usize, &PathBuf)| {
            if paths[..index].contains(path) {
                return Err(Error::Usage(format!("{} is named twice", path.display())));
            }
            let is_unique = paths.iter().filter(|other| other.file_name() == path.file_name()).count() == 1;
            let name = path.file_name().filter(|_| is_unique).unwrap_or(path.as_os_str());
            Self::open(path, name.to_string_lossy().into(), options)
        };
        paths.iter().enumerate().map(open).collect()
    }

    fn open(path: &Path, name: String, options: &ServeOptions) -> Result<Self> {
        let run = (!path.is_file()).then(|| Run::open_any(path)).transpose()?;
        match run.as_ref().map(Run::recipe) {
            Some(AnyRecipe::Language(_)) => {
                let run = Run::open(path)?;
                let device = Device::open(&run.device_options(&options.device))?;
                let trained = run.language_model(&device)?;
                let facts = json!({"kind": "language-model", "unit": trained.vocabulary().unit().plural()});
                let worker = Worker::Language(start(move |tasks| writing::work(&trained, &tasks))?);
                Ok(Self { name, facts, device: Some(device), worker })
            }
            Some(AnyRecipe::Classifier(_) | AnyRecipe::Bayes(_)) => {
                let classifier = Classifier::open(path, &options.device, options.vectors.clone())?;
                let (device, labels) = (classifier.device().cloned(), classifier.labels().clone());
                let facts = json!({"kind": "classifier", "labels": Vec::from_iter(labels.names())});
                let worker = Worker::Classifier(start(move |jobs| labelling::work(&classifier, &jobs))?, labels);
                Ok(Self { name, facts, device, worker })
            }
            Some(AnyRecipe::Vectors(_)) | None => {
                let vectors = open_vectors(&Source::Path(path.into()), &mut |_| ())?;
                let example = vectors.words().take(EXAMPLE_ROW).last().map(String::from_utf8_lossy);
                let facts = json!({"kind": "vectors", "words": vectors.len(), "dimensions": vectors.dimensions(), "example": example});
                let worker = Worker::Vectors(start(move |jobs| find_neighbours(&vectors, jobs))?);
                Ok(Self { name, facts, device: None, worker })
            }
        }
    }
}

fn start<T: Send + 'static>(work: impl FnOnce(Receiver<T>) + Send + 'static) -> Result<Sender<T>> {
    let (sender, receiver) = mpsc::channel();
    let started = std::thread::Builder::new().spawn(|| work(receiver));
    started.map(|_| sender).map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))
}

fn find_neighbours(vectors: &Vectors, jobs: Receiver<NeighbourJob>) {
    // Without room for an index the answers are the same, only slower.
    let indexed = Search::cache_folder().and_then(|cache| Search::indexed(vectors, &cache, &mut |_| ()));
    let search = indexed.unwrap_or_else(|_| Search::direct(vectors));
    for job in jobs {
        job.answer(|(word, count)| match vectors.get(word)? {
            Some(_) => search.similar(word, *count),
            None => Err(Error::Usage(format!("there is no vector for '{word}'"))),
        });
    }
}
