//! The progress of a run that trains word vectors.

use std::time::Instant;

use indicatif::{HumanCount, HumanDuration, ProgressBar};
use refrain::experiment::{VectorEpoch, VectorEvent};
use refrain::models::Architecture;

use super::output::note;
use super::progress::{LINE_INTERVAL, bar};

#[derive(Default)]
pub struct VectorDisplay {
    /// With when it last printed a plain line.
    bar: Option<(ProgressBar, Instant)>,
    epochs: u64,
}

impl VectorDisplay {
    pub fn hear(&mut self, event: VectorEvent) {
        match event {
            VectorEvent::Counting { bytes } => {
                let start = || bar(u64::MAX, "counting words: {bytes}, {bytes_per_sec}");
                self.advance(start, bytes, |_| format!("counting words: {}", indicatif::HumanBytes(bytes)));
            }
            VectorEvent::Started { run, recipe, tokens, words, threads } => {
                *self = Self { bar: None, epochs: recipe.train.epochs };
                let name = if recipe.model.architecture == Architecture::Cbow { "CBOW" } else { "skip-gram" };
                let subwords = if recipe.subwords.is_some() { " with subwords" } else { "" };
                note(format_args!("device cpu: {threads} thread{}; f32", if threads == 1 { "" } else { "s" }));
                note(format_args!(
                    "text   {} words; {} different ones are kept",
                    HumanCount(tokens),
                    HumanCount(words as u64)
                ));
                note(format_args!("model  {name}{subwords}, {} dimensions", recipe.model.dimensions));
                note(format_args!("run    {}", run.display()));
            }
            VectorEvent::Trained { done, total, loss } => {
                let start = || bar(total, "[{bar:18}] {percent}%  {eta} left").with_position(done);
                let line = |bar: &ProgressBar| {
                    format!("{}%  loss {loss:.3}  {:#} left", 100 * done / total, HumanDuration(bar.eta()))
                };
                self.advance(start, done, line);
            }
            VectorEvent::Epoch(&VectorEpoch { epoch, train_loss, tokens_per_second, seconds, .. }) => {
                let speed = HumanCount(tokens_per_second as u64);
                let line =
                    format!("epoch {epoch}/{}  loss {train_loss:.3}  {speed} words/s  {seconds:.1} s", self.epochs);
                self.bar.iter().for_each(|(bar, _)| bar.suspend(|| note(&line)));
            }
        }
    }

    fn advance(
        &mut self,
        start: impl FnOnce() -> ProgressBar,
        position: u64,
        line: impl FnOnce(&ProgressBar) -> String,
    ) {
        let (bar, printed_at) = self.bar.get_or_insert_with(|| (start(), Instant::now()));
        bar.set_position(position);
        if bar.is_hidden() && printed_at.elapsed() > LINE_INTERVAL {
            note(line(bar));
            *printed_at = Instant::now();
        }
    }
}
