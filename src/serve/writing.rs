//! A language model's thread. All texts under way get their next token in one batch, which new ones join at any step.

use std::sync::mpsc::Receiver;

use tokio::sync::mpsc::UnboundedSender;

use super::admission::Place;
use super::models::Job;
use crate::error::{Error, Result};
use crate::experiment::{Suggestion, TrainedLanguageModel};
use crate::models::{Continuation, Sampler};

/// Tokens are sent this many at a time.
const PIECE: usize = 8;

pub(super) enum Task {
    /// With its prompt.
    Generate(String, Generation),
    /// A prompt and a count.
    Suggest(Job<(String, usize), Vec<Suggestion>>),
}

pub(super) struct Generation {
    /// The tokens still to write.
    pub left: usize,
    pub sampler: Sampler,
    /// Dropped before `pieces`, whose end tells the client that it may ask again.
    pub _place: Place,
    pub pieces: UnboundedSender<Result<String>>,
}

struct Writing<'a> {
    text: Continuation<'a>,
    generation: Generation,
    unsent: String,
}

pub(super) fn work(trained: &TrainedLanguageModel, tasks: &Receiver<Task>) {
    let (start, mut batch) = (trained.start_of_batch(), Vec::new());
    let read = |prompt: &str| trained.go_on(start.as_ref().map_err(copy)?, prompt);
    loop {
        // One task a step, so that a stream of long prompts does not halt the texts under way.
        let task = if batch.is_empty() { tasks.recv().ok() } else { tasks.try_recv().ok() };
        match task {
            None if batch.is_empty() => return,
            Some(Task::Suggest(job)) => job.answer(|(prompt, count)| trained.words_after(read(prompt)?, *count)),
            Some(Task::Generate(prompt, generation)) if !generation.pieces.is_closed() => match read(&prompt) {
                Ok(text) => batch.push(Writing { text, generation, unsent: String::new() }),
                Err(error) => _ = generation.pieces.send(Err(error)),
            },
            _ => {}
        }
        batch.retain(|Writing { generation, .. }| generation.left > 0 && !generation.pieces.is_closed());
        if let Err(error) = step(trained, &mut batch) {
            batch.drain(..).for_each(|failed| _ = failed.generation.pieces.send(Err(copy(&error))));
        }
    }
}

fn step(trained: &TrainedLanguageModel, batch: &mut [Writing]) -> Result<()> {
    let draw = |Writing { text, generation, unsent }: &mut Writing| {
        let id = generation.sampler.draw(text.logits())?;
        trained.spell(id, &mut text.spacing, unsent);
        generation.left -= 1;
        if generation.left.is_multiple_of(PIECE) {
            let _ = generation.pieces.send(Ok(std::mem::take(unsent)));
        }
        Ok(id)
    };
    let ids = batch.iter_mut().map(draw).collect::<Result<Vec<_>>>()?;
    Continuation::read_together(batch.iter_mut().map(|writing| &mut writing.text).collect(), &ids)
}

fn copy(error: &Error) -> Error {
    Error::Data(error.to_string())
}
