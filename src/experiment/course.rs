//! What the runs of all models that go through the training loop have in common.

use std::sync::atomic::AtomicBool;

use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use super::folder::{CHECKPOINT, Folder, LockedFolder, RECIPE, RESULT, WEIGHTS};
use super::recipe::Settings;
use super::records::RunResult;
use super::replicas::{self, Open, Task};
use super::report::{Reporter, Showcase};
use super::setup::Setup;
use super::{Event, Outcome, Plan, Summary, saver, tensor_files};
use crate::backend::Device;
use crate::data::Parts;
use crate::error::{Error, Result};
use crate::nn::Parameters;
use crate::train::{
    self, Batches, Checkpoint, Ending, Objective, OptimizerSettings, Progress, Schedule, Totals, TrainSettings, Trainer,
};

/// The settings of the loop, with the batch size and learning rate for the run's number of devices.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Course {
    pub train: TrainSettings,
    optimizer: OptimizerSettings,
    schedule: Schedule,
}

type Listener<'a> = &'a mut dyn FnMut(train::Event) -> Result<()>;
type LoopSettings<'a> = (&'a TrainSettings, OptimizerSettings, &'a Schedule);
/// How the loop ended.
pub(super) type End = (Ending, Progress);

/// How one rank takes part in the loop.
pub(super) struct Attendance<'a> {
    /// That of rank 0 counts.
    checkpoint: Option<Checkpoint>,
    stop: &'a AtomicBool,
    listen: Option<Listener<'a>>,
    skips_test: bool,
}

impl<'a> Attendance<'a> {
    /// For a rank other than 0.
    pub fn silent(stop: &'a AtomicBool) -> Self {
        Self { checkpoint: None, stop, listen: None, skips_test: false }
    }

    /// The lowest validation loss of the run that is resumed. Only rank 0 knows it.
    pub fn best_loss(&self) -> Option<f64> {
        self.checkpoint.as_ref()?.progress.best().map(|best| best.valid.mean_loss())
    }
}

impl Course {
    /// Leaves the model with its best weights. `None` if it was told to stop, or is not to be scored.
    pub fn run(
        &self,
        (objective, batches): (&dyn Objective, &mut dyn Batches),
        validate: &mut dyn FnMut() -> Result<Totals>,
        Attendance { checkpoint, stop, mut listen, skips_test }: Attendance,
    ) -> Result<Option<End>> {
        let Self { train: settings, optimizer, schedule } = self;
        let checkpoint = replicas::share_checkpoint(objective.parameters().device().replicas(), checkpoint)?;
        let listen = &mut |event: train::Event| listen.as_mut().map_or(Ok(()), |listen| listen(event));
        let trainer = Trainer { objective, batches, validate, settings, optimizer: *optimizer, schedule, stop, listen };
        Ok(Some(trainer.run(checkpoint)?).filter(|(ending, _)| *ending != Ending::Interrupted && !skips_test))
    }
}

/// What [`Plan`] says of one kind of model.
pub(super) struct Outline {
    pub data: String,
    pub model: String,
    pub unit: &'static str,
    pub rows: usize,
    pub steps_per_epoch: u64,
}

/// Rank 0 of a run: it reads the data, keeps the folder and tells of events.
pub(super) struct Leader<'a> {
    pub device: &'a Device,
    pub course: Course,
    pub checkpoint: Option<Checkpoint>,
    pub listen: &'a mut dyn FnMut(Event),
    asked: TrainSettings,
    devices: String,
    stop: &'a AtomicBool,
    skips_test: bool,
}

/// Opens the devices and has `work` lead them. `of_recipe` picks the loop's settings.
pub(super) fn lead<R: Settings>(
    (mut setup, open): (Setup<R>, Open),
    (task, of_recipe): (Task, fn(&R) -> LoopSettings),
    (stop, listen): (&AtomicBool, &mut dyn FnMut(Event)),
    work: fn(Setup<R>, Leader) -> Result<Outcome>,
) -> Result<Outcome> {
    let (job, opened) = (setup.request.job.clone(), open(&setup.request.device)?);
    let devices = replicas::name_of(&opened);
    replicas::replicate((&job, opened), task, stop, |device| {
        setup.devices = setup.earlier.as_ref().map_or(device.replicas().count(), |earlier| earlier.manifest.devices);
        let (asked, optimizer, schedule) = of_recipe(&setup.recipe);
        let train = asked.for_devices(setup.devices, optimizer.algorithm);
        train.validate().map_err(|error| Error::Usage(format!("with train.batch_per_device, {error}")))?;
        let (course, asked) = (Course { train, optimizer, schedule: schedule.clone() }, asked.clone());
        let checkpoint = setup.earlier.as_ref().map(|earlier| last_checkpoint(&earlier.folder)).transpose()?.flatten();
        let skips_test = setup.role.skips_test;
        work(setup, Leader { device, course, checkpoint, listen, asked, devices, stop, skips_test })
    })
}

impl Leader<'_> {
    /// The folder to train in, with its recipe and what follows from its checkpoint, whose best weights `model` gets.
    pub fn begin<R: Settings>(
        &self,
        setup: Setup<R>,
        sha256: Parts<String>,
        model: &Parameters,
    ) -> Result<LockedFolder> {
        let (recipe, folder) = (setup.recipe_to_store()?, setup.into_folder(self.device.precision(), sha256)?);
        if let Some(checkpoint) = &self.checkpoint {
            // Checked before anything is copied from it over good files.
            model.restore(&checkpoint.best_weights).map_err(|error| folder.damaged(CHECKPOINT, error))?;
            saver::publish(&folder, checkpoint)?;
        }
        folder.remove(RESULT)?;
        folder.write(RECIPE, recipe).map(|()| folder)
    }

    /// Saves checkpoints and reports while `train` runs the loop. That gives the loop's end and the validation and test scores.
    pub fn conduct<S: Serialize>(
        self,
        (folder, model, outline): (&LockedFolder, &Parameters, Outline),
        showcase: &(dyn Fn(&Summary) -> Showcase + Sync),
        train: impl FnOnce(Attendance) -> Result<Option<(End, [S; 2])>>,
    ) -> Result<Option<RunResult<S>>> {
        let Self { device, course, checkpoint, listen, asked, devices, stop, skips_test } = self;
        listen(Event::Started(&Plan {
            run: &folder.0,
            data: &outline.data,
            model: &outline.model,
            unit: outline.unit,
            asked: &asked,
            settings: &course.train,
            device,
            devices: &devices,
            parameters: model.count(),
            rows: outline.rows,
            steps_per_epoch: outline.steps_per_epoch,
            steps: course.train.steps(outline.steps_per_epoch),
            steps_done: checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.progress.step),
        }));
        let described = format!("{}; {} parameters", outline.model, HumanCount(model.count() as u64));
        let reporter = Reporter { folder, data: &outline.data, model: &described, showcase };
        let finished = saver::saving_to(&reporter, |save| {
            let listen = &mut |event: train::Event| {
                listen(Event::Training(event));
                if let train::Event::Checkpoint(checkpoint) = event { save(checkpoint) } else { Ok(()) }
            };
            train(Attendance { checkpoint, stop, listen: Some(listen), skips_test })
        });
        let Ok(Some(((ending, progress), [valid, test]))) = finished else {
            let reported = reporter.refresh(false);
            return finished.and(reported).map(|()| None);
        };
        let result = RunResult {
            device: devices,
            devices: device.replicas().count(),
            precision: device.precision(),
            seconds: progress.seconds,
            ending,
            epochs: progress.history.len() as u64,
            steps: progress.step,
            best_epoch: progress.best().map_or(0, |best| best.epoch),
            valid,
            test,
        };
        reporter.finish(&result).map(|()| Some(result))
    }
}

pub(super) fn last_checkpoint(folder: &Folder) -> Result<Option<Checkpoint>> {
    if !folder.has(CHECKPOINT) && folder.has(WEIGHTS) {
        let run = folder.0.display();
        return Err(Error::Data(format!("{run} has lost its {CHECKPOINT}; start a new run from it with --init")));
    }
    folder.has(CHECKPOINT).then(|| folder.read(CHECKPOINT, tensor_files::decode_checkpoint)).transpose()
}
