//! A training step gives the same result however it is cut up, and survives bad batches.

use refrain::nn::{Dense, Dropout, LayerNorm, Mode, Parameters, Recurrent, RecurrentSettings};
use refrain::ops::State;
use refrain::train::{Algorithm, Batch, Evaluator, Field, Objective, OptimizerSettings, Outcome, StepReport, Stepper};
use refrain::{Cell, Device, DeviceOptions, Precision, Result, Rng, Tensor};

use crate::{assert_close, on_each_device, on_threads};

const STEPS: usize = 5;
const WIDTH: usize = 6;
const HIDDEN: usize = 20;
const CLASSES: usize = 4;

on_each_device!(equal_settings_give_equal_bits, a_step_that_is_not_finite_is_skipped, a_restored_stepper_goes_on_alike);

/// It has all that depends on a row's place in the batch: both kinds of dropout, lengths and carried state.
struct Tagger {
    parameters: Parameters,
    gru: Recurrent,
    norm: LayerNorm,
    dropout: Dropout,
    output: Dense,
}

impl Tagger {
    fn new(device: &Device, tiled: bool) -> Result<Self> {
        let mut parameters = Parameters::new(device, 1);
        if !tiled {
            parameters.scope("").couple_rows();
        }
        let settings = RecurrentSettings { recurrent_dropout: 0.3, ..RecurrentSettings::new(Cell::Gru, WIDTH, HIDDEN) };
        Ok(Self {
            gru: Recurrent::new(parameters.scope("gru"), settings)?,
            norm: LayerNorm::new(parameters.scope("norm"), HIDDEN)?,
            dropout: Dropout::new(parameters.scope("dropout"), 0.2)?,
            output: Dense::new(parameters.scope("output"), HIDDEN, CLASSES)?,
            parameters,
        })
    }

    fn weights(&self) -> Vec<f32> {
        self.parameters.snapshot().unwrap().into_values().flat_map(|(_, values)| values).collect()
    }

    /// SGD, since Adam would hide a gradient of the wrong size.
    fn stepper(&self, seed: u64) -> Stepper<'_> {
        Stepper::new(self, OptimizerSettings { algorithm: Algorithm::Sgd, ..Default::default() }, seed).unwrap()
    }
}

impl Objective for Tagger {
    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn state_widths(&self) -> Vec<usize> {
        vec![HIDDEN]
    }

    fn score(&self, fields: &[Tensor], state: &[Tensor], mode: &Mode) -> Result<Outcome> {
        let rows = fields[1].len();
        let initial = State { h: state[0].reshape(&[1, rows, HIDDEN])?, c: None };
        let (x, last) = self.gru.forward(&fields[0], Some(&fields[1]), Some(&initial), mode)?;
        let x = self.dropout.forward(&self.norm.forward(&x.add(&last.h)?)?, mode)?;
        let scores = self.output.forward(&x)?.cross_entropy(&fields[2])?;
        Ok(Outcome { losses: scores.losses, hits: scores.hits, state: vec![last.h.reshape(&[rows, HIDDEN])?] })
    }
}

fn batch(rows: usize, step: u64) -> Batch {
    let mut rng = Rng::new(step);
    let x: Vec<f32> = (0..STEPS * rows * WIDTH).map(|_| rng.normal()).collect();
    let lengths: Vec<u32> = (0..rows).map(|_| 1 + rng.below(STEPS) as u32).collect();
    let targets: Vec<u32> = (0..STEPS * rows).map(|_| rng.below(CLASSES) as u32).collect();
    let fields = [
        Field::new(&[STEPS, rows, WIDTH], 1, x),
        Field::new(&[rows], 0, lengths),
        Field::new(&[STEPS, rows], 1, targets),
    ];
    Batch { fields: fields.map(Result::unwrap).into(), targets: STEPS * rows, resets_state: step == 0 }
}

fn take_step(stepper: &mut Stepper, batch: &Batch, step: u64) -> Result<StepReport> {
    let finished = stepper.step(batch, step, 0.3)?;
    Ok([finished, stepper.finish()?].concat()[0])
}

fn train(stepper: &mut Stepper, rows: usize, steps: std::ops::Range<u64>) -> Vec<StepReport> {
    steps.map(|step| take_step(stepper, &batch(rows, step), step).unwrap()).collect()
}

#[test]
fn tiles_and_threads_do_not_change_the_result() {
    for rows in [1, 3, 131] {
        let outcome = |threads, tiled| {
            let device = Device::open(&DeviceOptions { precision: Some(Precision::F32), ..on_threads(threads) });
            let model = Tagger::new(&device.unwrap(), tiled).unwrap();
            let (start, mut stepper) = (model.weights(), model.stepper(7));
            let reports = train(&mut stepper, rows, 0..3);
            let mut totals: Vec<_> = reports.iter().map(|report| report.totals).collect();
            totals.push(Evaluator::new(&model).unwrap().score(&batch(rows, 9)).unwrap());
            [
                model.weights().iter().zip(start).map(|(end, start)| end - start).collect(),
                stepper.carried_state().unwrap().concat(),
                totals.iter().flat_map(|totals| [totals.loss as f32, totals.hits as f32]).collect(),
            ]
        };
        let whole = outcome(1, false);
        for (threads, tiled) in [(1, true), (2, true), (3, true), (3, false), (7, true)] {
            for (ours, expected) in outcome(threads, tiled).iter().zip(&whole) {
                assert_close(ours, expected, 2e-5, &format!("{rows} rows on {threads} threads, tiled: {tiled}"));
            }
        }
    }
}

fn equal_settings_give_equal_bits(device: &Device) {
    let run = |seed, replay: bool| {
        let model = Tagger::new(device, true).unwrap();
        let mut stepper = if replay { model.stepper(seed) } else { model.stepper(seed).without_replay() };
        let reports = train(&mut stepper, 21, 0..4);
        assert!(!stepper.recording_failed());
        (reports, model.weights())
    };
    let first = run(7, true);
    assert_eq!(first, run(7, true));
    assert_eq!(first, run(7, false));
    assert_ne!(first, run(8, true));
}

fn a_restored_stepper_goes_on_alike(device: &Device) {
    let (model, copy) = (Tagger::new(device, true).unwrap(), Tagger::new(device, true).unwrap());
    let (mut stepper, mut restored) = (model.stepper(7), copy.stepper(7));
    train(&mut stepper, 9, 0..2);
    copy.parameters.restore(&model.parameters.snapshot().unwrap()).unwrap();
    restored.optimizer_mut().restore(&stepper.optimizer().state().unwrap()).unwrap();
    restored.restore_carried_state(&stepper.carried_state().unwrap()).unwrap();
    assert_eq!(train(&mut restored, 9, 2..4), train(&mut stepper, 9, 2..4));
    assert_eq!(copy.weights(), model.weights());
}

fn a_step_that_is_not_finite_is_skipped(device: &Device) {
    let model = Tagger::new(device, true).unwrap();
    let mut stepper = model.stepper(7);
    train(&mut stepper, 9, 0..2);
    let (weights, moments) = (model.weights(), stepper.optimizer().state().unwrap().first_moments);

    let mut poisoned = batch(9, 2);
    let mut x = poisoned.fields[0].values::<f32>().unwrap().to_vec();
    x[8 * WIDTH] = f32::NAN;
    poisoned.fields[0] = Field::new(&[STEPS, 9, WIDTH], 1, x).unwrap();
    let report = take_step(&mut stepper, &poisoned, 2).unwrap();
    assert_eq!((report.skipped, report.skipped_in_a_row), (1, 1), "{}", device.description());
    assert_eq!((model.weights(), stepper.optimizer().state().unwrap().first_moments), (weights.clone(), moments));

    let report = take_step(&mut stepper, &Batch { resets_state: true, ..batch(9, 3) }, 3).unwrap();
    assert_eq!((report.skipped, report.skipped_in_a_row), (1, 0));
    assert!(model.weights() != weights && model.weights().iter().all(|weight| weight.is_finite()));
}

#[test]
fn a_failed_step_leaves_no_gradients_behind() {
    let weights_after = |fails_first: bool| {
        let model = Tagger::new(&Device::open(&on_threads(2)).unwrap(), true).unwrap();
        let mut stepper = model.stepper(7);
        if fails_first {
            let mut bad = batch(60, 0);
            bad.fields[1] =
                Field::new(&[60], 0, (0..60).map(|row| if row == 59 { 99u32 } else { 2 }).collect()).unwrap();
            assert!(take_step(&mut stepper, &bad, 0).is_err());
        }
        (train(&mut stepper, 60, 0..1), model.weights())
    };
    assert_eq!(weights_after(true), weights_after(false));
}
