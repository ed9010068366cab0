//! Progress on standard error: bars on a terminal, and plain lines everywhere.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanCount, HumanDuration, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use refrain::data::ReadEvent;
use refrain::experiment::{EpochMetrics, Event, Plan};
use refrain::train::{self, Progress, StepReport, Totals};

use super::flags::explain_fallback;
use super::output::note;
use super::vector_progress::VectorDisplay;

const BAR_INTERVAL: Duration = Duration::from_millis(100);
/// Without a terminal, a long epoch shows life this often.
pub const LINE_INTERVAL: Duration = Duration::from_secs(15);
/// The weight of the latest interval in the figures on the bar.
const SMOOTHING: f64 = 0.3;

/// Bars do not fill the line: the `^C` that a terminal echoes would wrap it, and it could not be cleared.
pub fn bar(length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are fixed").progress_chars("=> ");
    ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Shows how data is read.
#[derive(Default)]
pub struct ReadingDisplay {
    copying: Option<ProgressBar>,
}

impl ReadingDisplay {
    pub fn hear(&mut self, event: ReadEvent) {
        match event {
            ReadEvent::Downloading { url, bytes, total } => {
                let start = || {
                    note(format_args!("downloading {url}"));
                    match total {
                        Some(total) => bar(total, "[{bar:18}] {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left"),
                        None => bar(u64::MAX, "{bytes}, {bytes_per_sec}"),
                    }
                };
                self.copying.get_or_insert_with(start).set_position(bytes);
            }
            ReadEvent::Unpacking { name, bytes, total } => {
                let start = || {
                    note(format_args!("unpacking {name}"));
                    bar(total, "[{bar:18}] {percent}%, {eta} left")
                };
                self.copying.get_or_insert_with(start).set_position(bytes);
            }
            ReadEvent::Saved { path } => {
                self.copying = None;
                let bytes = path.metadata().map_or(0, |file| file.len());
                note(format_args!("saved {} as {}", HumanBytes(bytes), path.display()));
            }
            ReadEvent::Repaired { name, encoding } => {
                note(format_args!("warning: {name} is not all valid {encoding}, and U+FFFD stands in; see --encoding"));
            }
            ReadEvent::Cached { url, path } => note(format_args!("using the copy of {url} at {}", path.display())),
            ReadEvent::Decoded { name, encoding } => note(format_args!("read {name} as {encoding}")),
            ReadEvent::Skipped { reason } => note(format_args!("skipped: {reason}")),
            ReadEvent::Noted { note: remark } => note(remark),
        }
    }
}

/// Shows a whole training run.
#[derive(Default)]
pub struct TrainingDisplay {
    reading: ReadingDisplay,
    steps: Option<StepDisplay>,
    vectors: VectorDisplay,
}

impl TrainingDisplay {
    pub fn hear(&mut self, event: Event) {
        match (event, &mut self.steps) {
            (Event::Reading(event), _) => self.reading.hear(event),
            (Event::Vectors(event), _) => self.vectors.hear(event),
            (Event::Scoring(device), _) => explain_fallback(device),
            (Event::Started(plan), steps) => {
                introduce(plan);
                *steps = Some(StepDisplay::new(plan));
            }
            (Event::Training(train::Event::Step(report)), Some(steps)) => steps.count(report),
            (Event::Training(train::Event::Epoch(progress)), Some(steps)) => steps.sum_up(progress),
            (Event::Training(train::Event::NotReplayed), Some(steps)) => {
                steps.bar.suspend(|| note("this model's step cannot be replayed as a graph, so it runs more slowly"));
            }
            (Event::Training(_), _) => {}
        }
    }
}

/// A bar for each trial under way.
#[derive(Default)]
pub struct TrialBars {
    all: MultiProgress,
    bars: HashMap<usize, ProgressBar>,
}

impl TrialBars {
    pub fn hear(&mut self, trial: usize, event: Event) {
        match (event, self.bars.get(&trial)) {
            (Event::Started(plan), _) => {
                let own = self.all.add(bar(plan.steps, "{prefix} [{bar:18}] {percent}%, {eta} left"));
                self.bars.insert(
                    trial,
                    own.with_prefix(format!("trial {trial} on {}", plan.devices)).with_position(plan.steps_done),
                );
            }
            (Event::Training(train::Event::Step(report)), Some(own)) => own.set_position(report.step + 1),
            _ => {}
        }
    }

    pub fn end(&mut self, trial: usize, line: &str) {
        self.bars.remove(&trial);
        self.all.suspend(|| note(line));
    }
}

fn introduce(plan: &Plan) {
    let Plan { device, devices, asked, settings, rows, .. } = plan;
    explain_fallback(device);
    note(format_args!("device {devices}: {}; {}", device.description(), device.precision()));
    note(format_args!("text   {}", plan.data));
    note(format_args!("model  {}, {} parameters", plan.model, HumanCount(plan.parameters as u64)));
    note(format_args!("run    {}: {} steps of {rows} rows", plan.run.display(), HumanCount(plan.steps)));
    if *rows < settings.batch_size {
        note(format_args!("the text fills only {rows} of the {} rows of train.batch_size", settings.batch_size));
    }
    let (ranks, rate) = (device.replicas().count(), settings.learning_rate);
    if ranks > 1 || rate != asked.learning_rate {
        note(format_args!("ranks  {ranks}, with up to {} rows each; learning rate {rate:.3e}", rows.div_ceil(ranks)));
    }
    if let Some(least) = plan.rows_to_gain() {
        note(format_args!(
            "so few rows a device gain little over one device; set train.batch_per_device to {least} or more"
        ));
    }
    if plan.steps_done > 0 {
        note(format_args!("resuming after step {}", HumanCount(plan.steps_done)));
    }
}

struct StepDisplay {
    bar: ProgressBar,
    unit: &'static str,
    steps: u64,
    steps_per_epoch: u64,
    /// When the first step ended, and its number. It compiles kernels, so it says nothing of the time left.
    first: Option<(Instant, u64)>,
    shown_at: Instant,
    since_shown: Totals,
    /// The loss and the tokens a second.
    smoothed: Option<[f64; 2]>,
}

impl StepDisplay {
    fn new(plan: &Plan) -> Self {
        let bar = bar(plan.steps, "{prefix} [{bar:18}] {msg}").with_position(plan.steps_done);
        let (steps, steps_per_epoch, since_shown) = (plan.steps, plan.steps_per_epoch, Totals::default());
        Self {
            bar,
            unit: plan.unit,
            steps,
            steps_per_epoch,
            first: None,
            shown_at: Instant::now(),
            since_shown,
            smoothed: None,
        }
    }

    fn epoch_label(&self, epoch: u64) -> String {
        let epochs = self.steps.div_ceil(self.steps_per_epoch).to_string();
        format!("epoch {epoch:>width$}/{epochs}", width = epochs.len())
    }

    fn count(&mut self, report: &StepReport) {
        let (began, first_step) = *self.first.get_or_insert_with(|| (Instant::now(), report.step));
        if report.skipped_in_a_row == 0 {
            self.since_shown += report.totals;
        }
        let (plain, waited) = (self.bar.is_hidden(), self.shown_at.elapsed());
        if waited < if plain { LINE_INTERVAL } else { BAR_INTERVAL } || self.since_shown.targets == 0 {
            return;
        }
        let recent = std::mem::take(&mut self.since_shown);
        let latest = [recent.mean_loss(), recent.targets as f64 / waited.as_secs_f64()];
        let before = self.smoothed.filter(|_| !plain).unwrap_or(latest);
        let [loss, speed] = *self.smoothed.insert([0, 1].map(|at| before[at] + SMOOTHING * (latest[at] - before[at])));
        self.shown_at = Instant::now();

        let done = report.step + 1;
        let seconds_left =
            began.elapsed().as_secs_f64() / (report.step - first_step) as f64 * (self.steps - done) as f64;
        let left = Duration::try_from_secs_f64(seconds_left).map(|left| format!("  {:#} left", HumanDuration(left)));
        let figures =
            format!("loss {loss:.3}  {} {}/s{}", HumanCount(speed as u64), self.unit, left.unwrap_or_default());
        let epoch = self.epoch_label(report.step / self.steps_per_epoch + 1);
        if plain {
            note(format_args!("{epoch}  step {done}/{}  {figures}", self.steps));
        }
        self.bar.set_prefix(epoch);
        self.bar.set_message(figures);
        self.bar.set_position(done);
    }

    fn sum_up(&mut self, progress: &Progress) {
        let Some(metrics) = progress.history.last().map(EpochMetrics::from) else { return };
        let mut line = format!(
            "{}  train {:.3}  valid {:.3} {:4.1}%  {} {}/s  {:.1} s",
            self.epoch_label(metrics.epoch),
            metrics.train_loss,
            metrics.valid_loss,
            100.0 * metrics.valid_accuracy,
            HumanCount(metrics.tokens_per_second as u64),
            self.unit,
            metrics.seconds,
        );
        if progress.epochs_since_best() == 0 {
            line += "  best";
        }
        if metrics.skipped_steps > 0 {
            line += &format!("  (non-finite steps skipped: {})", metrics.skipped_steps);
        }
        self.bar.suspend(|| note(line));
        if self.bar.is_hidden() {
            (self.shown_at, self.since_shown) = (Instant::now(), Totals::default());
        }
    }
}
