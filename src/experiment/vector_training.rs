//! A `word2vec` or `fasttext` run from its request to its result.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use indicatif::HumanCount;

use super::folder::{CHECKPOINT, Folder, LockedFolder, METRICS, RECIPE, RESULT, VECTORS};
use super::recipe::Settings;
use super::records::{Finished, VectorEpoch, VectorResult};
use super::report::{Pace, Reporter, Showcase};
use super::setup::{RUNS, Request, Role, Setup};
use super::vector_files::{History, restore_checkpoint, write_checkpoint};
use super::{Event, Outcome, VectorRecipe};
use crate::backend::Precision;
use crate::data::{Parts, ReadEvent, Reader, Source};
use crate::error::{Error, Result};
use crate::fingerprint::{Fingerprint, fingerprint};
use crate::models::{Corpus, CorpusBuilder, Word2vec};

/// The most work that a crash can lose. A checkpoint may have gigabytes, and training waits for it.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(300);

/// What a run that trains word vectors is doing.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are explained with their variants")]
pub enum VectorEvent<'a> {
    /// So many `bytes` of text have been counted.
    Counting { bytes: u64 },
    /// The folder `run` is ready. The text has so many `tokens`, and so many `words` get a vector.
    Started { run: &'a Path, recipe: &'a VectorRecipe, tokens: u64, words: usize, threads: usize },
    /// So many chunks of text are `done` of the `total` in all epochs, at this `loss` in the current one.
    Trained { done: u64, total: u64, loss: f64 },
    /// An epoch has ended.
    Epoch(&'a VectorEpoch),
}

pub(super) fn train(
    request: &Request,
    base: VectorRecipe,
    stop: &AtomicBool,
    listen: &mut dyn FnMut(Event),
) -> Result<Outcome> {
    request.refuse_loop_options("word vectors")?;
    if request.sources.valid.is_some() || request.sources.test.is_some() {
        return Err(Error::Usage(
            "word vectors take no --valid or --test; score them with `refrain vectors eval`".into(),
        ));
    }
    let setup = Setup::new(request, Role::default(), base)?;
    if let Some(outcome) = setup.finished(Finished::Vectors, || read_corpus(&setup, listen))? {
        return Ok(outcome);
    }

    let ((corpus, sha256), recipe) = (read_corpus(&setup, listen)?, &setup.recipe.clone());
    let mut model = Word2vec::new(&corpus, &recipe.model, recipe.subwords.as_ref(), &recipe.train)?;
    let folder = setup.into_folder(Precision::F32, sha256)?;
    let mut history = match (folder.has(CHECKPOINT), folder.has(VECTORS)) {
        (true, _) => restore_checkpoint(&folder, &mut model)?,
        (false, true) => return Err(Error::Data(format!("{} has lost its {CHECKPOINT}", folder.0.display()))),
        (false, false) => History::default(),
    };
    folder.remove(RESULT)?;
    folder.write(RECIPE, recipe.stored())?;

    let threads = request.device.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    let (tokens, words, per_epoch) = (corpus.tokens(), corpus.vocabulary(), model.chunks_per_epoch());
    let mut listen = |event: VectorEvent| listen(Event::Vectors(event));
    listen(VectorEvent::Started { run: &folder.0, recipe, tokens, words, threads });
    let reporter = Reporter {
        folder: &folder,
        data: &format!("{} words", HumanCount(tokens)),
        model: &format!("vectors of {} for {} words", recipe.model.dimensions, HumanCount(words as u64)),
        showcase: &|_| Showcase::Nothing,
    };
    let (mut saved_at, mut pace) = (Instant::now(), Pace::start());
    while !model.is_trained() {
        let (began, must_save) = (Instant::now(), || stop.load(Relaxed) || saved_at.elapsed() > CHECKPOINT_INTERVAL);
        model.train_epoch(threads, &mut |progress| {
            listen(VectorEvent::Trained {
                done: progress.chunks,
                total: recipe.train.epochs * per_epoch,
                loss: progress.loss(),
            });
            !must_save()
        })?;
        history.seconds_in_epoch += began.elapsed().as_secs_f64();
        let (epoch, loss) = (model.progress().chunks / per_epoch, model.progress().loss());
        if epoch > history.epochs.len() as u64 {
            let seconds = std::mem::take(&mut history.seconds_in_epoch);
            let record = VectorEpoch { epoch, train_loss: loss, tokens_per_second: tokens as f64 / seconds, seconds };
            listen(VectorEvent::Epoch(&record));
            history.epochs.push(record);
            pace.when_due(|| folder.write_json_lines(METRICS, &history.epochs).and_then(|()| reporter.refresh(true)))?;
        }
        if must_save() && !model.is_trained() {
            save(&folder, &mut model, &history)?;
            if stop.load(Relaxed) {
                return reporter.refresh(false).map(|()| Outcome { run: folder.0.clone(), result: None });
            }
            saved_at = Instant::now();
        }
    }

    save(&folder, &mut model, &history)?;
    folder.write_with(VECTORS, |out| model.write(out))?;
    let result = VectorResult {
        device: "cpu".into(),
        seconds: history.epochs.iter().map(|epoch| epoch.seconds).sum(),
        epochs: history.epochs.len() as u64,
        tokens,
        words,
        train_loss: model.progress().loss(),
        valid: (),
        test: (),
    };
    reporter.finish(&result)?;
    Ok(Outcome { run: folder.0.clone(), result: Some(Finished::Vectors(result)) })
}

/// The text as word numbers, on the disk that the run goes to, and its fingerprint.
fn read_corpus(setup: &Setup<VectorRecipe>, listen: &mut dyn FnMut(Event)) -> Result<(Corpus, Parts<String>)> {
    let Setup { request, recipe, .. } = setup;
    let nearest_folder = request.out.as_deref().unwrap_or(Path::new(RUNS)).ancestors().find(|path| path.is_dir());
    let mut builder = CorpusBuilder::new(nearest_folder.unwrap_or(Path::new(".")))?;
    let (mut sha256, mut bytes, listen) = (Fingerprint::default(), 0, std::cell::RefCell::new(listen));
    let hear_reading = &mut |event: ReadEvent| listen.borrow_mut()(Event::Reading(event));
    let mut reader = Reader { encoding: request.encoding, leave_out: Folder::is_run, listen: hear_reading };
    reader.stream(request.sources.train.as_ref().unwrap_or(&Source::BuiltIn), &mut |piece| {
        let piece = recipe.text.clean(piece);
        sha256.add(piece.as_bytes());
        bytes += piece.len() as u64;
        listen.borrow_mut()(Event::Vectors(VectorEvent::Counting { bytes }));
        builder.push(&piece)
    })?;
    let sha256 = Parts { train: sha256.finish(), valid: fingerprint(b""), test: fingerprint(b"") };
    setup.ensure_same_text(&sha256)?;
    Ok((builder.finish(recipe.model.min_count)?, sha256))
}

fn save(folder: &LockedFolder, model: &mut Word2vec, history: &History) -> Result<()> {
    folder.write_with(CHECKPOINT, |out| write_checkpoint(out, model, history))?;
    folder.write_json_lines(METRICS, &history.epochs)
}
