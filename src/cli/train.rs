//! `refrain train`.

use std::path::{Path, PathBuf};

use refrain::experiment::{
    self, AnyRecipe, BayesResult, Event, Finished, Outcome, Plan, Request, Run, RunResult, VectorEvent, VectorResult,
};
use refrain::models::{Sampler, Sampling};
use refrain::train::Ending;
use refrain::{Device, DeviceChoice, DeviceOptions, Error, Job, Result};
use serde::Serialize;

use super::flags::{DeviceFlags, JobFlags, open_device_for};
use super::output::{note, print, print_json};
use super::progress::TrainingDisplay;
use super::recipe_flags::RecipeFlags;
use super::signals::{STOP, end_on_signals, stop_on_signals};
use super::step_log::StepLog;
use super::tracking::Tracking;
use super::{generate, scores};

const SAMPLE_CHARACTERS: usize = 600;
const SAMPLE_WORDS: usize = 100;

#[derive(clap::Args)]
#[command(mut_arg("init", |init| init.conflicts_with("resume")))]
pub struct Args {
    /// Append one line of JSON a step to this file: step, loss, accuracy, gradient_norm, learning_rate
    #[arg(long, value_name = "FILE")]
    step_log: Option<PathBuf>,
    /// Print the time spent in each kernel; timing them slows training down
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    pub flags: TrainFlags,
}

// What `train` and `tune` have in common.
#[derive(clap::Args)]
pub struct TrainFlags {
    /// The run's folder [default: a fresh one under runs/]
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Go on with the run in --out from its last checkpoint
    #[arg(long, requires = "out")]
    resume: bool,
    /// Start from the best weights of another run
    #[arg(long, value_name = "RUN")]
    init: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    what: RecipeFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub job: JobFlags,
}

impl TrainFlags {
    pub fn request(&self, job: &Job) -> Request {
        Request {
            out: self.out.clone(),
            resume: self.resume,
            init: self.init.clone(),
            device: self.device.options(),
            job: job.clone(),
            ..self.what.request()
        }
    }
}

#[derive(Serialize)]
pub struct Report<'a> {
    pub run: &'a str,
    #[serde(flatten)]
    pub result: &'a Finished,
}

pub fn run(args: &Args, job: &Job) -> Result<()> {
    args.flags.device.threads.start_pool()?;
    let mut request = args.flags.request(job);
    request.device.profile = args.profile;
    if !job.is_leader() {
        stop_on_signals();
        return experiment::train(&request, &STOP, &mut |_| ()).map(drop);
    }
    if args.step_log.is_some()
        && matches!(AnyRecipe::load(&request.recipe)?, AnyRecipe::Vectors(_) | AnyRecipe::Bayes(_))
    {
        return Err(Error::Usage("word vectors and naive Bayes have no steps for --step-log".into()));
    }
    let mut step_log = args.step_log.as_deref().map(StepLog::open).transpose()?;
    let (mut display, mut tracking, mut device) = (TrainingDisplay::default(), Tracking::from_environment(), None);
    let outcome = experiment::train(&request, &STOP, &mut |event| {
        if let Event::Started(&Plan { run, .. }) | Event::Vectors(VectorEvent::Started { run, .. }) = event {
            stop_on_signals();
            tracking.follow(run);
        }
        if let Event::Started(plan) = event {
            device = Some(plan.device.clone());
        }
        step_log.iter_mut().for_each(|log| log.hear(event));
        display.hear(event);
    });
    end_on_signals();
    drop(display);
    let has_failed = outcome.is_err();
    let printed = outcome.and_then(|outcome| {
        tracking.follow(&outcome.run);
        device.filter(|_| args.profile).map_or(Ok(()), |device| print_profile(&device))?;
        print_outcome(&outcome, &args.flags)
    });
    tracking.finish(has_failed);
    printed.and_then(|()| step_log.map_or(Ok(()), StepLog::close))
}

fn print_outcome(Outcome { run, result }: &Outcome, flags: &TrainFlags) -> Result<()> {
    match result {
        None => {
            let how = format!("refrain train {} --out {} --resume", run.join("recipe.toml").display(), run.display());
            Err(Error::Training(format!("interrupted; nothing is lost, and this goes on from here:\n  {how}")))
        }
        Some(result) if flags.json => print_json(&Report { run: &run.to_string_lossy(), result }),
        Some(result @ Finished::Language(_)) => {
            print_finished(run, result).and_then(|()| print_sample(&Run::open(run)?, flags))
        }
        Some(result) => print_finished(run, result),
    }
}

pub fn print_finished(run: &Path, result: &Finished) -> Result<()> {
    let shown = run.to_string_lossy();
    let classifier = format!("For each class, run: refrain eval {shown}\nTo try it, run: refrain predict {shown} TEXT");
    let invitation = match result {
        Finished::Language(result) => print_result(&shown, result, scores::of_tokens).map(|()| None),
        Finished::Classifier(result) => print_result(&shown, result, scores::of_classes).map(|()| Some(classifier)),
        Finished::Bayes(BayesResult { features, alpha, seconds, valid, test, .. }) => {
            print(format_args!("run    {shown}: {features} n-grams, alpha {alpha}; {seconds:.2} s"))?;
            print_scores([valid, test].map(scores::of_classes)).map(|()| Some(classifier))
        }
        Finished::Vectors(VectorResult { words, epochs, seconds, .. }) => {
            print(format_args!("run    {shown}: vectors for {words} words; {epochs} epochs in {seconds:.1} s"))?;
            Ok(Some(format!("To try them, run: refrain vectors similar {shown} WORD")))
        }
    }?;
    print(format_args!("report {}", run.join("report.html").display()))?;
    invitation.map_or(Ok(()), print)
}

fn print_result<S>(run: &str, result: &RunResult<S>, describe: fn(&S) -> String) -> Result<()> {
    let RunResult { epochs, best_epoch, seconds, device, devices, .. } = result;
    let device = if *devices > 1 { format!("{devices} devices") } else { device.clone() };
    let early = if result.ending == Ending::StoppedEarly { ", stopped early" } else { "" };
    print(format_args!("run    {run}: epoch {best_epoch} of {epochs} kept{early}; {seconds:.1} s on {device}"))?;
    print_scores([&result.valid, &result.test].map(describe))
}

fn print_scores([valid, test]: [String; 2]) -> Result<()> {
    print(format_args!("valid  {valid}\ntest   {test}"))
}

fn print_sample(run: &Run, flags: &TrainFlags) -> Result<()> {
    let options = DeviceOptions { choice: DeviceChoice::Cpu, precision: None, ..flags.device.options() };
    let trained = run.language_model(&open_device_for(run, options)?)?;
    print(format_args!("\nA sample; for more, run: refrain generate {} --prompt TEXT\n", run.path().display()))?;
    let sampler = Sampler::new(Sampling::default(), 0)?;
    let length = if run.recipe().words.is_some() { SAMPLE_WORDS } else { SAMPLE_CHARACTERS };
    generate::stream(&trained, trained.prompt("")?, sampler, length)
}

fn print_profile(device: &Device) -> Result<()> {
    let kernels = device.profile()?;
    let total: f64 = kernels.iter().map(|entry| entry.seconds).sum();
    let width = kernels.iter().map(|entry| entry.kernel.len()).max().unwrap_or_default();
    note(format_args!("{:width$} {:>9} {:>10} {:>10} {:>6}", "kernel", "calls", "total ms", "µs a call", "share"));
    for refrain::ProfileEntry { kernel, calls, seconds } in kernels {
        let (milliseconds, each, share) = (1e3 * seconds, 1e6 * seconds / calls as f64, 100.0 * seconds / total);
        note(format_args!("{kernel:width$} {calls:>9} {milliseconds:>10.1} {each:>10.1} {share:>5.1}%"));
    }
    Ok(())
}
