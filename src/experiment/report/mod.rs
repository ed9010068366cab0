//! The pages, plots and event file that show a run, all made from its folder.

mod comparison;
mod page;
mod tensorboard;

use std::time::{Duration, Instant};

pub use comparison::{Comparison, Table};
use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};

use super::folder::{ACCURACY_PLOT, CONFUSION_PLOT, LOSS_PLOT, LockedFolder, REPORT, RESULT, WEIGHTS};
use super::plot::{self, Curve};
use super::summary::Summary;
use crate::error::Result;
use crate::models::ClassScores;
use crate::vectors::Mapped;

/// A wider matrix could not be read.
const MOST_PLOTTED_CLASSES: usize = 30;

/// What the best weights so far can do.
pub(super) enum Showcase {
    Nothing,
    /// Temperatures and texts.
    Samples(Vec<(f64, String)>),
    /// The scores on the part with this name.
    Classes(&'static str, ClassScores),
}

/// What only the code that trains a model can say of it.
pub(super) struct Reporter<'a> {
    pub folder: &'a LockedFolder,
    pub data: &'a str,
    pub model: &'a str,
    pub showcase: &'a (dyn Fn(&Summary) -> Showcase + Sync),
}

impl Reporter<'_> {
    /// Brings the report up to date. With `is_training`, a browser keeps loading it again.
    pub fn refresh(&self, is_training: bool) -> Result<()> {
        let summary = Summary::about_to_store(self.folder, None)?;
        self.write(&summary, (self.showcase)(&summary), is_training)
    }

    /// Writes the last report and then the result, so that a finished run has both.
    pub fn finish(&self, result: &impl Serialize) -> Result<()> {
        let stored = serde_json::to_value(result).expect("a result is plain data");
        let summary = Summary::about_to_store(self.folder, Some(&stored))?;
        let showcase = ClassScores::deserialize(&stored["test"])
            .map_or_else(|_| (self.showcase)(&summary), |scores| Showcase::Classes("test", scores));
        self.write(&summary, showcase, false).and_then(|()| self.folder.write_json(RESULT, result))
    }

    fn write(&self, summary: &Summary, showcase: Showcase, is_training: bool) -> Result<()> {
        let curves = [(LOSS_PLOT, "Loss", "loss"), (ACCURACY_PLOT, "Accuracy", "accuracy")];
        let curves = curves.map(|(file, title, figure)| Some((file, learning_curves(summary, title, figure)?)));
        let curves: Vec<_> = curves.into_iter().flatten().collect();
        let confusion = match &showcase {
            Showcase::Classes(part, scores) => Some((CONFUSION_PLOT, confusion_matrix(part, scores))),
            _ => None,
        };
        curves.iter().chain(&confusion).try_for_each(|(file, svg)| self.folder.write(file, svg))?;
        tensorboard::write(self.folder, summary)?;
        let page = page::Page {
            summary,
            facts: [("Data", self.data), ("Model", self.model)],
            tensors: self.tensors()?,
            curves: curves.iter().map(|(_, svg)| &svg[..]).collect(),
            confusion: confusion.as_ref().map(|(_, svg)| &svg[..]),
            showcase: &showcase,
            is_training,
        };
        self.folder.write(REPORT, page.to_html())
    }

    fn tensors(&self) -> Result<Vec<(String, Vec<usize>)>> {
        if !self.folder.has(WEIGHTS) {
            return Ok(Vec::new());
        }
        let bytes = Mapped::open(&self.folder.0.join(WEIGHTS))?;
        let file = SafeTensors::deserialize(&bytes).map_err(|problem| self.folder.damaged(WEIGHTS, problem))?;
        let mut tensors: Vec<_> = file.iter().map(|(name, view)| (name.to_owned(), view.shape().to_vec())).collect();
        tensors.sort();
        Ok(tensors)
    }
}

/// `None` if nothing was trained step by step yet.
fn learning_curves(summary: &Summary, title: &str, figure: &str) -> Option<String> {
    let curve =
        |name: &str, part: &str| Curve { name: name.into(), points: summary.curve(&format!("{part}_{figure}")) };
    let curves = [curve("training", "train"), curve("validation", "valid")];
    (!curves[0].points.is_empty()).then(|| plot::curves(title, &curves, summary.best_epoch))
}

fn confusion_matrix(part: &str, ClassScores { classes, confusion, .. }: &ClassScores) -> String {
    let mut shown = Vec::from_iter(0..classes.len());
    shown.sort_by_key(|&class| std::cmp::Reverse(classes[class].texts));
    shown.truncate(MOST_PLOTTED_CLASSES);
    shown.sort_unstable();
    let row = |&class: &usize| plot::MatrixRow {
        label: &classes[class].label,
        total: classes[class].texts,
        counts: shown.iter().map(|&predicted| confusion[class][predicted]).collect(),
    };
    let which = if shown.len() < classes.len() { format!(", the {} largest classes", shown.len()) } else { "".into() };
    plot::matrix(&format!("Confusion on the {part} part{which}"), &Vec::from_iter(shown.iter().map(row)))
}

/// Spaces out the rewriting of a report, so that it takes a twentieth of one core at most.
pub(super) struct Pace {
    next: Instant,
}

impl Pace {
    const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

    pub fn start() -> Self {
        Self { next: Instant::now() + Self::SHORTEST_PAUSE }
    }

    pub fn time_left(&self) -> Duration {
        self.next.saturating_duration_since(Instant::now())
    }

    /// Whether it was time to `write`.
    pub fn when_due(&mut self, write: impl FnOnce() -> Result<()>) -> Result<bool> {
        let began = Instant::now();
        if began < self.next {
            return Ok(false);
        }
        write()?;
        self.next = began + Self::SHORTEST_PAUSE.max(20 * began.elapsed());
        Ok(true)
    }
}
