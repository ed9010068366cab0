//! The two matrices of a word-vector model, and the threads that train them without locks.

use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};
use std::thread;

use serde::{Deserialize, Serialize};

use super::examples::ExampleMaker;
use super::{Architecture, Corpus, SubwordSettings, Word2vecSettings, Word2vecTraining};
use crate::backend::cpu::words::{Examples, Loss, SharedMatrix, WordKernels};
use crate::error::{Error, Result, check_setting};
use crate::rng::{Rng, label};
use crate::vectors::{FastTextHeader, write_fasttext, write_word2vec};

/// The share of the first learning rate that is left at the end.
const LAST_RATE: f64 = 1e-4;

/// How far training has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Word2vecProgress {
    /// The chunks of text that are done, over all epochs.
    pub chunks: u64,
    /// Of the latest epoch.
    loss: Loss,
}

impl Word2vecProgress {
    /// The mean loss of a prediction with its noise words in the latest epoch, in nats, from a sample of them.
    pub fn loss(&self) -> f64 {
        self.loss.sum / self.loss.predictions.max(1) as f64
    }
}

/// A word2vec model or, with subwords, a fastText model.
///
/// ```
/// use refrain::experiment::VectorRecipe;
/// use refrain::models::{CorpusBuilder, Word2vec};
///
/// let recipe = VectorRecipe::load("word2vec")?;
/// let mut text = CorpusBuilder::new(&std::env::temp_dir())?;
/// text.push(&"the cat sat\nthe dog sat\n".repeat(100))?;
/// let corpus = text.finish(recipe.model.min_count)?;
/// let mut model = Word2vec::new(&corpus, &recipe.model, None, &recipe.train)?;
/// while !model.is_trained() {
///     model.train_epoch(2, &mut |_| true)?;
/// }
/// let mut file = Vec::new();
/// model.write(&mut file)?;
/// assert!(file.starts_with(b"4 100\nthe "));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Word2vec<'a> {
    corpus: &'a Corpus,
    settings: Word2vecSettings,
    subwords: Option<SubwordSettings>,
    training: Word2vecTraining,
    maker: ExampleMaker,
    /// The input matrix, which becomes the vectors, and the output matrix.
    pub(crate) matrices: [SharedMatrix; 2],
    pub(crate) progress: Word2vecProgress,
}

impl<'a> Word2vec<'a> {
    /// A model with small random vectors.
    pub fn new(
        corpus: &'a Corpus,
        settings: &Word2vecSettings,
        subwords: Option<&SubwordSettings>,
        training: &Word2vecTraining,
    ) -> Result<Self> {
        settings.validate().and(training.validate()).and(subwords.map_or(Ok(()), SubwordSettings::validate))?;
        let (maker, width) = (ExampleMaker::new(corpus, settings, subwords), settings.dimensions);
        let mut input = SharedMatrix::zeros(corpus.vocabulary() + maker.bucket_rows.len(), width)?;
        let mut rng = Rng::new(training.seed).fork(label("vectors"));
        input.rows().flatten().for_each(|value| *value = rng.symmetric(1.0 / width as f32));
        Ok(Self {
            corpus,
            settings: settings.clone(),
            subwords: subwords.cloned(),
            training: training.clone(),
            maker,
            matrices: [input, SharedMatrix::zeros(corpus.vocabulary(), width)?],
            progress: Word2vecProgress::default(),
        })
    }

    /// How far training has come.
    pub fn progress(&self) -> Word2vecProgress {
        self.progress
    }

    /// How many chunks of text an epoch has.
    pub fn chunks_per_epoch(&self) -> u64 {
        self.corpus.chunks()
    }

    /// Whether all epochs are done.
    pub fn is_trained(&self) -> bool {
        self.progress.chunks >= self.training.epochs * self.chunks_per_epoch()
    }

    /// Trains to the end of the current epoch, or until `go_on`, which the calling thread asks after each of its
    /// chunks, says no. With one thread the result depends on the seed alone, however often it was paused.
    pub fn train_epoch(&mut self, threads: usize, go_on: &mut dyn FnMut(Word2vecProgress) -> bool) -> Result<()> {
        check_setting("threads", threads, 1..=usize::MAX)?;
        let (per_epoch, done) = (self.chunks_per_epoch(), self.progress.chunks);
        let end = ((done / per_epoch + 1) * per_epoch).min(self.training.epochs * per_epoch);
        let mut order: Vec<u64> = (0..per_epoch).collect();
        Rng::new(self.training.seed).fork(label("order")).fork(done / per_epoch).shuffle(&mut order);
        if done % per_epoch == 0 && done < end {
            self.progress.loss = Loss::default();
        }

        let (next, paused, progress) = (AtomicU64::new(done), AtomicBool::new(false), Mutex::new(self.progress));
        let work = |go_on: &mut dyn FnMut(Word2vecProgress) -> bool| {
            let mut words = Vec::new();
            // A chunk that is taken is always finished, so those that are done have no gaps.
            while let Some(step) =
                (!paused.load(Relaxed)).then(|| next.fetch_add(1, Relaxed)).filter(|&step| step < end)
            {
                self.corpus
                    .read(order[(step % per_epoch) as usize], &mut words)
                    .inspect_err(|_| paused.store(true, Relaxed))?;
                let loss = self.learn(step, &mut words);
                let so_far = {
                    let mut progress = progress.lock().unwrap_or_else(PoisonError::into_inner);
                    progress.chunks += 1;
                    progress.loss += loss;
                    *progress
                };
                paused.fetch_or(!go_on(so_far) || loss.sum.is_nan(), Relaxed);
            }
            Ok(())
        };
        thread::scope(|scope| {
            // If the system has no more threads, the others take over their share.
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, || work(&mut |_| true)).ok();
            let helpers: Vec<_> = (1..per_epoch.min(threads as u64)).map_while(spawn).collect();
            let own: Result<()> = work(go_on);
            let join = |helper: thread::ScopedJoinHandle<_>| {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            helpers.into_iter().map(join).fold(own, Result::and)
        })?;
        self.progress = progress.into_inner().unwrap_or_else(PoisonError::into_inner);
        let is_finite = |row: &mut [f32]| row.iter().fold(true, |finite, value| finite & value.is_finite());
        if !self.matrices.iter_mut().flat_map(SharedMatrix::rows).all(is_finite) {
            return Err(Error::Training("the vectors are no longer finite; lower train.learning_rate".into()));
        }
        Ok(())
    }

    /// Learns from the chunk that is number `step` of the whole run.
    fn learn(&self, step: u64, words: &mut Vec<u32>) -> Loss {
        let (steps, kernels) = (self.training.epochs * self.chunks_per_epoch(), WordKernels::fastest());
        let ([input, output], mut loss) = (&self.matrices, Loss::default());
        let mut rng = Rng::new(self.training.seed).fork(label("examples")).fork(step);
        self.maker.make(words, &mut rng, |examples: &Examples, share| {
            let rate = self.training.learning_rate * (1.0 - (step as f64 + share) / steps as f64).max(LAST_RATE);
            loss += kernels.learn(input, output, examples, rate as f32);
        });
        loss
    }

    /// Writes the vectors in word2vec's binary format or, with subwords, in fastText's. `out` should be buffered.
    pub fn write(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let (words, [input, output]) = (&self.corpus.words, &mut self.matrices);
        let Word2vecSettings { architecture, dimensions, window, negatives, min_count, subsample, .. } = self.settings;
        let rows: Vec<&[f32]> = input.rows().map(|row| &*row).collect();
        let Some(subwords) = &self.subwords else {
            return write_word2vec(out, dimensions, words.iter().map(|(word, _)| &word[..]).zip(rows));
        };
        let header = FastTextHeader {
            dimensions,
            window,
            epochs: self.training.epochs as usize,
            min_count: min_count as usize,
            negatives,
            is_cbow: architecture == Architecture::Cbow,
            ngrams: subwords.ngrams(),
            subsample,
            tokens: self.corpus.tokens(),
        };
        // An n-gram that the text never had adds nothing to a word's direction.
        let unused = vec![0.0; dimensions];
        let bucket = |bucket| self.maker.bucket_rows.get(&bucket).map_or(&unused[..], |&row| rows[row as usize]);
        let mut input = rows[..words.len()].iter().copied().chain((0..subwords.buckets).map(bucket));
        write_fasttext(out, &header, words, &mut input, &mut output.rows().map(|row| &*row))
    }
}
