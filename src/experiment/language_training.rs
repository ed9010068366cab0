//! Training and scoring a language model, on any number of devices.

use std::sync::atomic::AtomicBool;

use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use super::course::{self, Attendance, Course, End, Leader, Outline};
use super::dataset::reader;
use super::folder::{CHECKPOINT, RESULT, TEST_TEXT, VOCABULARY};
use super::recipe::Settings;
use super::records::{Finished, Scores};
use super::replicas::{Open, Task, share_value, share_weights};
use super::report::Showcase;
use super::seed_vectors::seed;
use super::setup::{Request, Role, Setup};
use super::shelf::TOKENS;
use super::{Event, Outcome, Recipe, Run, Summary, open_vectors};
use crate::backend::comm::Replicas;
use crate::backend::{Device, DeviceChoice, DeviceOptions};
use crate::data::{Known, Parts, ReadEvent, Reader, Source, Tokens, Whereabouts, Windows};
use crate::error::{Error, Result};
use crate::models::{LanguageModel, LanguageSettings, Sampler, Sampling};
use crate::text::{Unit, Vocabulary};
use crate::train::{Batches, Objective, Totals};

const SAMPLE_TEMPERATURES: [f64; 3] = [0.3, 0.7, 1.0];

pub(super) fn train(
    (request, role): (&Request, Role),
    mut base: Recipe,
    open: Open,
    stop: &AtomicBool,
    listen: &mut dyn FnMut(Event),
) -> Result<Outcome> {
    // The embedding is as wide as the vectors. A run that has begun needs their file no more, so it may be gone.
    let asked = base.assigned(&request.settings).ok().and_then(|recipe| recipe.vectors?.source());
    if let Some(file) = asked.and_then(|source| open_vectors(&source, &mut |event| listen(Event::Reading(event))).ok())
    {
        base.model.embedding = file.dimensions();
    }
    let setup = Setup::new(request, role, base)?;
    if let Some(init) = setup.init.as_ref().filter(|init| init.recipe.words.is_some() != setup.recipe.words.is_some()) {
        let (run, unit) = (init.path().display(), init.vocabulary()?.unit().plural());
        return Err(Error::Usage(format!("--init needs a model of the same shape as {run}, which reads {unit}")));
    }
    let stored = setup.earlier.as_ref().and_then(|earlier| earlier.recipe.as_ref());
    if stored.is_some_and(|stored| stored.words.is_some() != setup.recipe.words.is_some()) {
        return Err(Error::Usage("--resume cannot change between characters and words".into()));
    }
    let read = || setup.read_tokens(&mut |event| listen(Event::Reading(event)));
    if let Some(outcome) = setup.finished(Finished::Language, read)? {
        return Ok(outcome);
    }
    let task = Task::TrainLanguageModel;
    course::lead(
        (setup, open),
        (task, |recipe| (&recipe.train, recipe.optimizer, &recipe.schedule)),
        (stop, listen),
        lead,
    )
}

fn lead(setup: Setup<Recipe>, leader: Leader) -> Result<Outcome> {
    let (device, hear) = (leader.device, &mut |event: ReadEvent| (leader.listen)(Event::Reading(event)));
    let (tokens, vocabulary) = setup.read_tokens(hear)?;
    let assignment = Assignment::send(device.replicas(), &setup.recipe.model, &vocabulary, tokens)?;
    let course = share_value(device.replicas(), Some(leader.course.clone()))?;
    let model = assignment.model_to_train(device, &course)?;
    match (&setup.init, setup.recipe.vectors.as_ref().and_then(|vectors| vectors.source())) {
        (Some(init), _) => init.lend_weights(&model)?,
        (None, Some(source)) if leader.checkpoint.is_none() => seed(model.embedding(), &vocabulary, &source, hear)?,
        (None, _) => {}
    }
    share_weights(model.parameters())?;

    let folder = leader.begin(setup, assignment.tokens.sha256().clone(), model.parameters())?;
    folder.write_json(VOCABULARY, &vocabulary)?;
    folder.write(TEST_TEXT, assignment.tokens.test_text())?;

    // There are no weights to write with at first, and unusable ones end the run with an error of their own.
    let showcase = &|summary: &Summary| samples(summary).map_or(Showcase::Nothing, Showcase::Samples);
    let result =
        leader.conduct((&folder, model.parameters(), assignment.outline(&course)), showcase, |attendance| {
            let Some((end, test)) = assignment.train(&model, &course, attendance)? else { return Ok(None) };
            let valid = end.1.best().ok_or_else(|| folder.damaged(CHECKPOINT, "it has steps but no epochs"))?.valid;
            let ids = assignment.tokens.parts();
            Ok(Some((end, [Scores::of(valid, ids.valid)?, Scores::of(test, ids.test)?])))
        })?;
    Ok(Outcome { run: folder.0.clone(), result: result.map(Finished::Language) })
}

/// From the stored weights, on one CPU thread, as training may be going on.
fn samples(summary: &Summary) -> Result<Vec<(f64, String)>> {
    let device = Device::open(&DeviceOptions { choice: DeviceChoice::Cpu, threads: Some(1), ..Default::default() })?;
    let trained = Run::open(&summary.run)?.language_model(&device)?;
    let (start, length) = (trained.prompt("")?, if trained.vocabulary().unit() == Unit::Character { 400 } else { 80 });
    let sample = |temperature| {
        let mut sampler = Sampler::new(Sampling { temperature, ..Sampling::default() }, 0)?;
        Ok((temperature, trained.write(&mut start.clone(), &mut sampler, length)?))
    };
    SAMPLE_TEMPERATURES.into_iter().map(sample).collect()
}

pub(super) fn help_to_train(device: &Device, stop: &AtomicBool) -> Result<()> {
    let (assignment, course) = (Assignment::receive(device.replicas())?, share_value(device.replicas(), None)?);
    let model = assignment.model_to_train(device, &course)?;
    share_weights(model.parameters())?;
    assignment.train(&model, &course, Attendance::silent(stop)).map(drop)
}

/// For rank 0. Without `data` it scores the test part, which is stored cleaned.
pub(super) fn score(run: &Run, data: Option<(&Source, Reader)>, device: &Device) -> Result<Scores> {
    let trained = run.language_model(device)?;
    let tokens = match data {
        Some((source, mut reader)) => reader.test_tokens(source, &trained.tokenizer, trained.vocabulary()),
        None => Tokens::to_test(&run.test_text()?, trained.vocabulary()),
    }?;
    let assignment = Assignment::send(device.replicas(), &run.recipe().model, trained.vocabulary(), tokens)?;
    share_weights(trained.model().parameters())?;
    Scores::of(assignment.test(trained.model())?, assignment.tokens.parts().test)
}

pub(super) fn help_to_score(device: &Device) -> Result<()> {
    let assignment = Assignment::receive(device.replicas())?;
    let model = LanguageModel::new(device, &assignment.header.model, assignment.header.vocabulary, 0)?;
    share_weights(model.parameters()).and_then(|()| assignment.test(&model)).map(drop)
}

impl Setup<Recipe> {
    /// A run that has begun keeps its vocabulary.
    fn read_tokens(&self, listen: &mut dyn FnMut(ReadEvent)) -> Result<(Tokens, Vocabulary)> {
        let Request { sources, encoding, .. } = &self.request;
        let known = match (self.earlier.as_ref().map(|earlier| &earlier.folder), &self.init) {
            (Some(run), _) if run.has(CHECKPOINT) || run.has(RESULT) => Known::All(run.read_json(VOCABULARY)?),
            (_, Some(init)) => Known::Start(init.vocabulary()?),
            _ => Known::Nothing,
        };
        let (tokens, vocabulary) =
            self.shared(&[TOKENS], || reader(*encoding, listen).tokens(sources, &self.recipe.preparation(), known))?;
        let main = sources.train.as_ref().unwrap_or(&Source::BuiltIn);

        let (parts, context, unit) = (tokens.parts(), self.recipe.model.context, vocabulary.unit().plural());
        if parts.train.len() <= context {
            return Err(Error::Data(format!(
                "{main} is too short: it leaves {} {unit} to train on, and more than model.context = {context} are \
                 needed; good results take tens of thousands",
                parts.train.len()
            )));
        }
        if let Some((part, _)) = parts.named().into_iter().find(|(_, ids)| ids.is_empty()) {
            return Err(Error::Data(format!("the {part} text has no {unit} left after cleaning")));
        }
        if vocabulary.size() < 2 {
            return Err(Error::Data(format!("{main} is too short: none of its words occurs words.min_count times")));
        }
        self.ensure_same_text(tokens.sha256())?;
        Ok((tokens, vocabulary))
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    model: LanguageSettings,
    unit: Unit,
    vocabulary: usize,
    start: u32,
}

/// The model and the text that every replica works on.
struct Assignment {
    header: Header,
    tokens: Tokens,
}

impl Assignment {
    /// For rank 0; the others call [`Self::receive`].
    fn send(replicas: &Replicas, model: &LanguageSettings, known: &Vocabulary, tokens: Tokens) -> Result<Self> {
        let header =
            Header { model: model.clone(), unit: known.unit(), vocabulary: known.size(), start: known.start() };
        Self::exchange(replicas, Some((header, tokens.whereabouts())), Some(tokens))
    }

    fn receive(replicas: &Replicas) -> Result<Self> {
        Self::exchange(replicas, None, None)
    }

    fn exchange(replicas: &Replicas, header: Option<(Header, Whereabouts)>, tokens: Option<Tokens>) -> Result<Self> {
        let (header, whereabouts) = share_value(replicas, header)?;
        Ok(Self { header, tokens: Tokens::share(tokens, whereabouts, replicas)? })
    }

    fn windows(&self, Course { train, .. }: &Course) -> Windows<'_> {
        let Header { model, start, .. } = &self.header;
        Windows::for_training(
            (self.tokens.parts().train, *start),
            model.predict,
            [model.context, train.batch_size],
            train.seed,
        )
    }

    fn outline(&self, course: &Course) -> Outline {
        let (Header { model, unit, vocabulary, .. }, windows) = (&self.header, self.windows(course));
        let Parts { train, valid, test } = self.tokens.parts().map(|part| HumanCount(part.len() as u64));
        let cell = format!("{:?}", model.cell).to_uppercase();
        let as_given = if *unit == Unit::Given { "; read as already tokenised" } else { "" };
        let sampled = match (1..*vocabulary).contains(&model.candidates) {
            true => format!(" (the training loss is among {} of them)", model.candidates),
            false => String::new(),
        };
        Outline {
            data: format!("{train} {} to train, {valid} to validate, {test} to test{as_given}", unit.plural()),
            model: format!(
                "{} x {} {cell}, context {}, {vocabulary} tokens{sampled}",
                model.layers, model.hidden, model.context
            ),
            unit: "tokens",
            rows: windows.shape()[1],
            steps_per_epoch: windows.per_epoch(),
        }
    }

    /// With random weights. It is refused at once if this replica's rows would not fit.
    fn model_to_train(&self, device: &Device, course: &Course) -> Result<LanguageModel> {
        let (Header { model, vocabulary, .. }, [steps, rows]) = (&self.header, self.windows(course).shape());
        let rows_at_once = device.replicas().own_rows(rows).len().div_ceil(course.train.accumulate).max(1);
        device.ensure_room(model.training_bytes(device, *vocabulary, [steps, rows_at_once]))?;
        LanguageModel::new(device, model, *vocabulary, course.train.seed)
    }

    /// Unless it is interrupted, it then scores the test part with the best weights.
    fn train(&self, model: &LanguageModel, course: &Course, attendance: Attendance) -> Result<Option<(End, Totals)>> {
        let validate = &mut || model.evaluate(self.tokens.parts().valid, self.header.start);
        let end = course.run((model, &mut self.windows(course)), validate, attendance)?;
        end.map(|end| Ok((end, self.test(model)?))).transpose()
    }

    fn test(&self, model: &LanguageModel) -> Result<Totals> {
        model.evaluate(self.tokens.parts().test, self.header.start)
    }
}
