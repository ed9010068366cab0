//! A model of one's own: a bidirectional GRU that tells whether a sequence of digits is in rising order.
//!
//! `cargo run --example custom_model`

use refrain::nn::{Dense, Embedding, Mode, Parameters, Recurrent, RecurrentSettings};
use refrain::train::{Batch, Evaluator, Field, Objective, OptimizerSettings, Outcome, Stepper};
use refrain::{Cell, Device, DeviceOptions, Result, Rng, Tensor};

const LONGEST: usize = 8;
const HIDDEN: usize = 32;

struct OrderClassifier {
    parameters: Parameters,
    embedding: Embedding,
    gru: Recurrent,
    output: Dense,
}

impl OrderClassifier {
    fn new(device: &Device) -> Result<Self> {
        let mut parameters = Parameters::new(device, 0);
        let settings = RecurrentSettings { bidirectional: true, ..RecurrentSettings::new(Cell::Gru, 8, HIDDEN) };
        Ok(Self {
            embedding: Embedding::new(parameters.scope("embedding"), 10, 8)?,
            gru: Recurrent::new(parameters.scope("gru"), settings)?,
            output: Dense::new(parameters.scope("output"), 2 * HIDDEN, 2)?,
            parameters,
        })
    }
}

impl Objective for OrderClassifier {
    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn score(&self, fields: &[Tensor], _state: &[Tensor], mode: &Mode) -> Result<Outcome> {
        let (digits, lengths, labels) = (&fields[0], &fields[1], &fields[2]);
        let (_, state) =
            self.gru.forward(&self.embedding.forward(&digits.transpose(0, 1)?)?, Some(lengths), None, mode)?;
        let both_directions = state.h.transpose(0, 1)?.reshape(&[labels.len(), 2 * HIDDEN])?;
        let scores = self.output.forward(&both_directions)?.cross_entropy(labels)?;
        Ok(Outcome { losses: scores.losses, hits: scores.hits, state: Vec::new() })
    }
}

/// Sorted digits, in which two are then swapped.
fn random_batch(rng: &mut Rng, rows: usize) -> Result<Batch> {
    let (mut digits, mut lengths, mut labels) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rows {
        let length = 2 + rng.below(LONGEST - 1);
        let mut row: Vec<u32> = (0..length).map(|_| rng.below(10) as u32).collect();
        row.sort_unstable();
        row.swap(rng.below(length), rng.below(length));
        labels.push(u32::from(row.is_sorted()));
        lengths.push(length as u32);
        row.resize(LONGEST, 0);
        digits.extend(row);
    }
    let digits = Field::new(&[rows, LONGEST], 0, digits)?;
    let fields = vec![digits, Field::new(&[rows], 0, lengths)?, Field::new(&[rows], 0, labels)?];
    Ok(Batch { fields, targets: rows, resets_state: true })
}

fn main() -> Result<()> {
    let device = Device::open(&DeviceOptions::default())?;
    let (model, mut rng) = (OrderClassifier::new(&device)?, Rng::new(0));
    let mut stepper = Stepper::new(&model, OptimizerSettings { clip_norm: 1.0, ..Default::default() }, 0)?;
    for step in 0..600 {
        let finished = stepper.step(&random_batch(&mut rng, 64)?, step, 0.01)?;
        for report in finished.iter().filter(|report| report.step % 100 == 0) {
            println!("step {:3}: loss {:.3}", report.step, report.totals.mean_loss());
        }
    }
    stepper.finish()?;

    let accuracy = Evaluator::new(&model)?.score(&random_batch(&mut rng, 2000)?)?.accuracy();
    println!("accuracy on new sequences: {:.1}% on {}", 100.0 * accuracy, device.name());
    assert!(accuracy > 0.95, "the model did not learn");
    Ok(())
}
