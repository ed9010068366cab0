//! `refrain tune`.

use std::sync::Mutex;

use refrain::experiment::{Axis, Event, Search, SearchEvent, SearchOutcome, Status, Summary, tune};
use refrain::{Error, Job, Result};
use serde_json::json;

use super::flags::explain_fallback;
use super::output::{note, print, print_json, print_table};
use super::progress::{ReadingDisplay, TrialBars};
use super::signals::{STOP, end_on_signals, stop_on_signals};
use super::tracking::Tracking;
use super::train::{Report, TrainFlags, print_finished};

#[derive(clap::Args)]
#[command(
    mut_arg("out", |out| out.value_name("FOLDER").help("The search's folder [default: a fresh one under runs/]")),
    mut_arg("resume", |resume| resume.help("Go on with the search in --out; repeat the rest of its command"))
)]
pub struct Args {
    /// A key with the values to try; with --trials also KEY=LOW..HIGH or KEY=log:LOW..HIGH
    #[arg(long, value_name = "KEY=A,B,C", required = true, num_args = 1..)]
    over: Vec<Axis>,
    /// Draw this many random trials [default: the whole grid]
    #[arg(long, value_name = "N")]
    trials: Option<usize>,
    /// Train every trial to its end, instead of stopping the poor ones early
    #[arg(long)]
    finish_all: bool,
    #[command(flatten)]
    pub flags: TrainFlags,
}

struct Display {
    reading: ReadingDisplay,
    bars: TrialBars,
    tracking: Tracking,
    trials: usize,
    has_named_device: bool,
}

pub fn run(args: &Args, job: &Job) -> Result<()> {
    args.flags.device.threads.start_pool_for_other_threads()?;
    let search = Search {
        request: args.flags.request(job),
        over: args.over.clone(),
        trials: args.trials,
        finish_all: args.finish_all,
    };
    let (reading, bars, trials, has_named_device) = Default::default();
    let display =
        Mutex::new(Display { reading, bars, tracking: Tracking::from_environment(), trials, has_named_device });
    let outcome = tune(&search, &STOP, &|event| display.lock().expect("no thread has panicked").hear(event));
    end_on_signals();
    let Display { mut tracking, bars, .. } = display.into_inner().expect("no thread has panicked");
    drop(bars);
    let has_failed = outcome.is_err();
    let printed = outcome
        .inspect(|outcome| tracking.follow(&outcome.folder))
        .and_then(|outcome| print_outcome(&outcome, args.flags.json));
    tracking.finish(has_failed);
    printed
}

impl Display {
    fn hear(&mut self, event: SearchEvent) {
        match event {
            SearchEvent::Started { folder, trials, ended, devices } => {
                let spread = if devices > 1 { format!(" on {devices} GPUs") } else { String::new() };
                let before = if ended > 0 { format!(", of which {ended} have ended") } else { String::new() };
                note(format_args!("search {}: {trials} trials{spread}{before}", folder.display()));
                self.trials = trials;
            }
            SearchEvent::Incomparable { key } => {
                note(format_args!(
                    "warning: {key} changes what is validated, so the trials' losses cannot be compared fairly"
                ));
            }
            SearchEvent::Trial { event: Event::Reading(event), .. } => self.reading.hear(event),
            SearchEvent::Trial { number, event } => {
                if let Event::Started(plan) = event {
                    stop_on_signals();
                    self.tracking.follow(plan.run.parent().unwrap_or(plan.run));
                    if !std::mem::replace(&mut self.has_named_device, true) {
                        explain_fallback(plan.device);
                        note(format_args!("text   {}", plan.data));
                    }
                }
                self.bars.hear(number, event);
            }
            SearchEvent::Ended { number, settings, summary, problem } => {
                let ending = summary.map_or_else(|| format!("failed: {}", problem.unwrap_or_default()), describe);
                self.bars.end(number, &format!("trial {number}/{}  {}  {ending}", self.trials, settings.join(" ")));
            }
            _ => {}
        }
    }
}

fn describe(Summary { valid, epochs, seconds, status, .. }: &Summary) -> String {
    let scores =
        valid.map(|valid| format!("valid {:.4} {:.1}%", valid.loss, 100.0 * valid.accuracy)).unwrap_or_default();
    let pruned = if *status == Status::Pruned { format!("  stopped after epoch {epochs}") } else { String::new() };
    format!("{scores}  {seconds:.1} s{pruned}")
}

fn print_outcome(SearchOutcome { folder, trials, best, .. }: &SearchOutcome, json: bool) -> Result<()> {
    let Some((run, result, settings)) =
        best.as_ref().and_then(|(best, settings)| Some((&best.run, best.result.as_ref()?, settings)))
    else {
        let how = format!("repeat the command with --out {} --resume", folder.display());
        return Err(Error::Training(format!("interrupted; nothing is lost: {how}")));
    };
    if json {
        let mut report = json!(Report { run: &run.to_string_lossy(), result });
        (report["search"], report["best"], report["trials"]) =
            (json!(folder.to_string_lossy()), json!(settings), json!(trials.runs()));
        return print_json(&report);
    }
    print_table(trials.table())?;
    print(format_args!("\nbest   {}", settings.join(" ")))?;
    print_finished(run, result)?;
    print(format_args!("The curves of all trials are in {}", folder.join("report.html").display()))
}
