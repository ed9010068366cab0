//! Training a classifier that is a network, on any number of devices.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use indicatif::HumanCount;

use super::classifier::linear_logits;
use super::classifier_files::{self, Card, FeatureFile, Labelled, VectorRecord, describe_parts};
use super::course::{self, Attendance, Course, End, Leader, Outline};
use super::folder::{CLASSIFIER, Folder};
use super::records::Finished;
use super::replicas::{Open, Task, share_value, share_weights};
use super::report::Showcase;
use super::setup::Setup;
use super::shelf::{INPUTS, LINEAR_PATH, ROWS};
use super::{ClassifierRecipe, Event, Outcome, Summary, VectorSettings, open_vectors};
use crate::backend::Device;
use crate::backend::comm::Replicas;
use crate::data::{Parts, Rows};
use crate::error::{Error, Result};
use crate::models::FeatureSettings;
use crate::models::classifier::{
    Examples, Features, HeldOut, Inputs, Lessons, Linear, Logits, Network, fit_linear_path, logits,
};

/// The factors on the linear path and on the network, before the validation part has its say.
const MIXTURE_GUESS: [f32; 2] = [0.7, 0.3];
/// With many classes the linear path keeps fewer n-grams, as it holds several tables of this size while it is fitted.
const MOST_LINEAR_WEIGHTS: usize = 1 << 25;

pub(super) fn train(
    setup: Setup<ClassifierRecipe>,
    open: Open,
    stop: &AtomicBool,
    listen: &mut dyn FnMut(Event),
) -> Result<Outcome> {
    if let Some(outcome) = setup.finished(Finished::Classifier, || read(&setup, listen))? {
        return Ok(outcome);
    }
    let task = Task::TrainClassifier;
    course::lead(
        (setup, open),
        (task, |recipe| (&recipe.train, recipe.optimizer, &recipe.schedule)),
        (stop, listen),
        lead,
    )
}

fn read(setup: &Setup<ClassifierRecipe>, listen: &mut dyn FnMut(Event)) -> Result<Labelled> {
    setup.read_labelled((&setup.recipe.text, &setup.recipe.data, setup.recipe.train.seed), listen)
}

fn lead(setup: Setup<ClassifierRecipe>, leader: Leader) -> Result<Outcome> {
    let (Labelled { parts, mut card, sha256 }, recipe) = (read(&setup, leader.listen)?, &setup.recipe);
    let source = recipe.vectors.as_ref().and_then(VectorSettings::source);
    let open = |source| open_vectors(source, &mut |event| (leader.listen)(Event::Reading(event))).map(Arc::new);
    let file = source.as_ref().map(open).transpose()?;
    card.vectors = source.as_ref().zip(file.as_ref()).map(|(source, file)| VectorRecord::of(source, file));

    let resumed = setup.earlier.as_ref().filter(|_| leader.checkpoint.is_some()).map(|earlier| &*earlier.folder);
    let before = resumed.or(setup.init.as_ref().map(|init| &init.folder));
    before.map_or(Ok(()), |before| ensure_like(before, &card))?;
    let (encoder, inputs) = setup.shared(&[ROWS, INPUTS], || {
        let encoder = recipe.encoder(match before {
            Some(before) => FeatureFile::open(before)?.table(&recipe.table_rows(file.is_some())),
            None => Features::fit(&recipe.table_rows(file.is_some()), &parts.train.texts),
        }?);
        parts.try_map(|rows| encoder.encode(&rows.texts, &|| Ok(file.clone()))).map(|inputs| (encoder, inputs))
    })?;
    let network = Network::new(leader.device, recipe.shape(&encoder, &card), Some(recipe.train.seed))?;
    file.map_or(Ok(()), |file| network.table.write(&encoder.table_from(&file, &parts.train.texts)?))?;
    let examples = Examples::new(&recipe.balance, (&network, &inputs.train), &parts.train.classes, recipe.train.seed)?;
    setup.init.as_ref().map_or(Ok(()), |init| init.fill(&network.parameters, &init.weights()?))?;

    let fit = |settings| setup.shared(&[ROWS, INPUTS, LINEAR_PATH], || fit_linear(settings, &parts, &examples));
    let linear = recipe.linear_path().map(fit).transpose()?;
    let of_linear = |rows: &Rows| linear_logits(linear.as_ref(), &rows.texts, card.labels.len());
    let (linear_valid, linear_test) = (of_linear(&parts.valid), of_linear(&parts.test));
    let outline = outline((&parts, &card), (&network, linear.as_ref()), examples.len(), &leader.course);
    let replicas = leader.device.replicas();
    let (course, _) = share_value(replicas, Some((leader.course.clone(), network.shape.clone())))?;
    let assignment = Assignment { inputs, examples, valid_truth: parts.valid.classes.clone(), linear_valid };
    let assignment =
        share_weights(&network.parameters).and_then(|()| assignment.shared(replicas, card.labels.len()))?;

    let folder = leader.begin(setup, sha256, &network.parameters)?;
    classifier_files::write(&folder, (&card, &parts.test), Some(&encoder.rows), linear.as_ref())?;
    drop((linear, parts.train));
    let best_valid = BestValidation::default();
    let showcase = &|_: &Summary| {
        let scores =
            best_valid.logits().and_then(|best| best.scores(&parts.valid.classes, &card.labels, card.majority).ok());
        scores.map_or(Showcase::Nothing, |scores| Showcase::Classes("validation", scores))
    };
    let result = leader.conduct((&folder, &network.parameters, outline), showcase, |attendance| {
        let trained = assignment.train(&network, &course, &best_valid, attendance)?;
        let Some((end, [valid, test])) = trained else { return Ok(None) };
        let score =
            |linear, own, rows: &Rows| network.mix(linear, own)?.scores(&rows.classes, &card.labels, card.majority);
        Ok(Some((
            end,
            [score(&assignment.linear_valid, &valid, &parts.valid)?, score(&linear_test, &test, &parts.test)?],
        )))
    })?;
    Ok(Outcome { run: folder.0.clone(), result: result.map(Finished::Classifier) })
}

pub(super) fn help_to_train(device: &Device, stop: &AtomicBool) -> Result<()> {
    let (course, shape) = share_value(device.replicas(), None)?;
    let network = Network::new(device, shape, None)?;
    share_weights(&network.parameters)?;
    let assignment = Assignment::default().shared(device.replicas(), network.shape.classes)?;
    assignment.train(&network, &course, &BestValidation::default(), Attendance::silent(stop)).map(drop)
}

/// Refuses to go on from the weights in `before` with other classes or another vector file.
fn ensure_like(before: &Folder, card: &Card) -> Result<()> {
    let (stored, run): (Card, _) = (before.read_json(CLASSIFIER)?, before.0.display());
    let values =
        |card: &Card| (0..card.labels.len()).map(|class| card.labels.value(class).to_owned()).collect::<Vec<_>>();
    let problem = match (&stored.vectors, &card.vectors) {
        _ if values(&stored) != values(card) => format!("the labels {}", values(&stored).join(", ")),
        (None, None) => return Ok(()),
        (Some(old), Some(new)) if old.fingerprint == new.fingerprint => return Ok(()),
        (Some(old), _) => format!("the vectors that were in {}; point to them with --vectors", old.source),
        (None, Some(_)) => "no vector file".into(),
    };
    Err(Error::Usage(format!("the weights of {run} are for {problem}")))
}

fn fit_linear(settings: &FeatureSettings, parts: &Parts<Rows>, examples: &Examples) -> Result<(Features, Linear)> {
    let room = MOST_LINEAR_WEIGHTS / examples.class_weights.len();
    let most = if settings.most == 0 { room } else { settings.most.min(room) };
    let features = Features::fit(&FeatureSettings { most, ..settings.clone() }, &parts.train.texts)?;
    let texts = [&features.encode_all(&parts.train.texts), &features.encode_all(&parts.valid.texts)];
    let held_out = HeldOut { truth: &parts.valid.classes, class_weights: &examples.class_weights };
    let weights = examples.row_weights(parts.train.len());
    fit_linear_path(texts, (&parts.train.classes, &weights), features.len(), held_out).map(|linear| (features, linear))
}

fn outline(
    (parts, card): (&Parts<Rows>, &Card),
    (network, linear): (&Network, Option<&(Features, Linear)>),
    examples: usize,
    course: &Course,
) -> Outline {
    let linear =
        linear.map(|(features, _)| format!(", and a linear path on {} n-grams", HumanCount(features.len() as u64)));
    Outline {
        data: describe_parts(parts, card, examples),
        model: network.shape.describe() + &linear.unwrap_or_default(),
        unit: "texts",
        rows: course.train.batch_size.min(examples),
        steps_per_epoch: examples.div_ceil(course.train.batch_size) as u64,
    }
}

/// The lowest validation loss so far, with its logits, for the report.
#[derive(Default)]
struct BestValidation(Mutex<Option<(f64, Logits)>>);

impl BestValidation {
    fn offer(&self, loss: f64, logits: Logits) {
        let mut best = self.0.lock().expect("a comparison cannot panic");
        if best.as_ref().is_none_or(|(lowest, _)| loss < *lowest) {
            *best = Some((loss, logits));
        }
    }

    fn logits(&self) -> Option<Logits> {
        self.0.lock().expect("a copy cannot panic").clone().map(|(_, logits)| logits)
    }
}

/// What every replica works on.
#[derive(Default)]
struct Assignment {
    inputs: Parts<Inputs>,
    examples: Examples,
    valid_truth: Vec<u32>,
    linear_valid: Logits,
}

impl Assignment {
    /// That of rank 0.
    fn shared(self, replicas: &Replicas, classes: usize) -> Result<Self> {
        let Parts { train, valid, test } = self.inputs;
        Ok(Self {
            inputs: Parts {
                train: train.shared(replicas)?,
                valid: valid.shared(replicas)?,
                test: test.shared(replicas)?,
            },
            examples: self.examples.shared(replicas)?,
            valid_truth: replicas.broadcast(self.valid_truth)?.to_vec(),
            linear_valid: Logits { classes, values: replicas.broadcast(self.linear_valid.values)?.to_vec() },
        })
    }

    /// Unless it is interrupted, it then gives the best network's logits for the validation and test parts.
    fn train(
        &self,
        network: &Network,
        course: &Course,
        best: &BestValidation,
        attendance: Attendance,
    ) -> Result<Option<(End, [Logits; 2])>> {
        let Self { inputs, examples, valid_truth, linear_valid } = self;
        // A checkpoint has no logits, so a resumed run works them out again. Rank 0 begins with the best weights.
        if let Some(loss) = share_value(network.parameters.device().replicas(), Some(attendance.best_loss()))? {
            share_weights(&network.parameters)?;
            best.offer(loss, network.mix(linear_valid, &logits(network, &inputs.valid)?)?);
        }
        let guess = if network.shape.settings.linear == Some(true) { MIXTURE_GUESS } else { [0.0, 1.0] };
        // The mixture is fitted here, so that each epoch's weights are kept with their own.
        let validate = &mut || {
            let (own, held_out) = (
                logits(network, &inputs.valid)?,
                HeldOut { truth: valid_truth, class_weights: &examples.class_weights },
            );
            network.mixture.write(&held_out.mix([linear_valid, &own], guess).0)?;
            let mixed = network.mix(linear_valid, &own)?;
            let totals = mixed.totals(valid_truth, &examples.class_weights);
            best.offer(totals.mean_loss(), mixed);
            Ok(totals)
        };
        let lessons = Lessons::new(network, &inputs.train, examples)?;
        let end = course.run(
            (&lessons, &mut lessons.batches(course.train.batch_size, course.train.seed)),
            validate,
            attendance,
        )?;
        end.map(|end| Ok((end, [logits(network, &inputs.valid)?, logits(network, &inputs.test)?]))).transpose()
    }
}
