//! From a classifier's logits to probabilities and scores.

use serde::{Deserialize, Serialize, Serializer};

use crate::data::Labels;
use crate::error::{Error, Result};
use crate::train::Totals;

/// `[texts, classes]`
#[derive(Clone, Debug, Default)]
pub(crate) struct Logits {
    pub classes: usize,
    pub values: Vec<f32>,
}

/// The first largest.
fn likeliest(logits: &[f32]) -> usize {
    (0..logits.len()).fold(0, |best, class| if logits[class] > logits[best] { class } else { best })
}

pub(super) fn log_sum_exp(logits: &[f32]) -> f64 {
    let largest = logits[likeliest(logits)];
    f64::from(largest) + logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln()
}

impl Logits {
    pub fn zeros(texts: usize, classes: usize) -> Self {
        Self { classes, values: vec![0.0; texts * classes] }
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = &[f32]> {
        self.values.chunks_exact(self.classes)
    }

    /// The sum of both, each times its factor.
    pub fn mixed([first, second]: [&Self; 2], factors: [f32; 2]) -> Self {
        let values = first.values.iter().zip(&second.values).map(|(a, b)| factors[0] * a + factors[1] * b);
        Self { classes: first.classes, values: values.collect() }
    }

    /// The loss is a mean with each class's weight, so that the epoch that is kept is not one that ignores rare classes.
    pub fn totals(&self, truth: &[u32], class_weights: &[f32]) -> Totals {
        let (mut totals, mut weights) = (Totals::default(), 0.0);
        for (logits, &class) in self.rows().zip(truth) {
            let weight = f64::from(class_weights[class as usize]);
            let loss = weight * (log_sum_exp(logits) - f64::from(logits[class as usize]));
            totals += Totals { loss, hits: f64::from(likeliest(logits) == class as usize), targets: 1 };
            weights += weight;
        }
        Totals { loss: totals.loss * (totals.targets as f64 / weights), ..totals }
    }

    pub fn predictions(&self) -> Result<Vec<Prediction>> {
        self.ensure_finite()?;
        let predict = |logits: &[f32]| {
            let total = log_sum_exp(logits);
            let probabilities = logits.iter().map(|&logit| (f64::from(logit) - total).exp() as f32).collect();
            Prediction { class: likeliest(logits) as u32, probabilities }
        };
        Ok(self.rows().map(predict).collect())
    }

    /// `majority` is the commonest class in training.
    pub fn scores(&self, truth: &[u32], labels: &Labels, majority: u32) -> Result<ClassScores> {
        self.ensure_finite()?;
        if truth.is_empty() {
            return Err(Error::Data("there are no texts to score".into()));
        }
        let mut confusion = vec![vec![0; self.classes]; self.classes];
        self.rows().zip(truth).for_each(|(logits, &class)| confusion[class as usize][likeliest(logits)] += 1);
        let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        let of_class = |class: usize| {
            let (right, texts) = (confusion[class][class], confusion[class].iter().sum());
            let predicted = confusion.iter().map(|row| row[class]).sum();
            let (precision, recall, f1) =
                (share(right, predicted), share(right, texts), share(2 * right, texts + predicted));
            LabelScores { label: labels.name(class).into(), precision, recall, f1, texts, predicted }
        };
        let (classes, totals): (Vec<_>, _) =
            ((0..self.classes).map(of_class).collect(), self.totals(truth, &vec![1.0; self.classes]));
        let present = || classes.iter().filter(|class| class.texts + class.predicted > 0);
        Ok(ClassScores {
            loss: totals.mean_loss(),
            accuracy: totals.accuracy(),
            macro_f1: present().map(|class| class.f1).sum::<f64>() / present().count() as f64,
            majority_baseline: share(classes.get(majority as usize).map_or(0, |class| class.texts), totals.targets),
            texts: totals.targets,
            classes,
            confusion,
        })
    }

    fn ensure_finite(&self) -> Result<()> {
        match self.values.iter().all(|logit| logit.is_finite()) {
            true => Ok(()),
            false => Err(Error::Data("the model's output is not finite: its weights are unusable".into())),
        }
    }
}

/// What a classifier makes of one text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The likeliest class, as [`Labels`] numbers them.
    pub class: u32,
    /// The probability of each class.
    pub probabilities: Vec<f32>,
}

impl Prediction {
    /// With the names of the classifier's `labels`.
    pub fn named<'a>(&'a self, labels: &'a Labels) -> NamedPrediction<'a> {
        NamedPrediction { label: labels.name(self.class as usize), probabilities: (labels, &self.probabilities) }
    }
}

/// It serializes as `label` and `probabilities`, by label.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct NamedPrediction<'a> {
    label: &'a str,
    #[serde(serialize_with = "by_label")]
    probabilities: (&'a Labels, &'a [f32]),
}

fn by_label<S: Serializer>((labels, values): &(&Labels, &[f32]), serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(labels.names().zip(*values))
}

/// How well a classifier labels some texts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClassScores {
    /// The mean cross-entropy, in nats.
    pub loss: f64,
    /// The share of texts whose likeliest class was right.
    pub accuracy: f64,
    /// The mean F1 of the classes that occur or are predicted.
    pub macro_f1: f64,
    /// The accuracy of always answering the class that was commonest in training.
    pub majority_baseline: f64,
    /// How many texts were scored.
    pub texts: u64,
    /// The scores of each class.
    pub classes: Vec<LabelScores>,
    /// The number of texts by true class, then by predicted class.
    pub confusion: Vec<Vec<u64>>,
}

/// The scores of one class. A share of nothing is 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LabelScores {
    /// Its name.
    pub label: String,
    /// The share of its predictions that were right.
    pub precision: f64,
    /// The share of its texts that were found.
    pub recall: f64,
    /// Their harmonic mean.
    pub f1: f64,
    /// How many texts belong to it.
    pub texts: u64,
    /// How many were predicted to.
    pub predicted: u64,
}
