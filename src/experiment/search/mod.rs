//! Searching for the best settings. Each trial is an ordinary run that stops short of its test part; the winner is then
//! resumed, which scores it.

mod pruning;
mod record;
mod space;
mod trials;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

pub(super) use record::{SearchRecord, best_run};
pub use space::Axis;

use super::folder::{Folder, LockedFolder, REPORT, RESULT, SEARCH};
use super::keys::Keys;
use super::origin::Origin;
use super::recipe::VECTOR_PATH;
use super::records::FORMAT;
use super::setup::{RUNS, refuse_changes};
use super::shelf::{self, TOKENS};
use super::{AnyRecipe, Comparison, Event, Outcome, Request, Summary};
use crate::backend::{Device, DeviceChoice};
use crate::error::{Error, Result};
use crate::fingerprint::fingerprint;
use record::Verdict;
use trials::{Trial, Trials};

/// The starts of the keys that decide which rows validate a classifier, and what each counts for.
const SPLIT: &[&str] = &["data.", "train.seed", "balance.method"];

/// What to search.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// What all trials have in common. Its `out` is the search's folder, and each of its GPUs takes one trial at a time.
    pub request: Request,
    /// The keys to vary.
    pub over: Vec<Axis>,
    /// How many random trials to draw; `None` tries the whole grid.
    pub trials: Option<usize>,
    /// Trains every trial to its end, however poor.
    pub finish_all: bool,
}

/// What [`tune`] is doing. Trials on several GPUs tell of their events from several threads.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are explained with their variants")]
#[non_exhaustive]
pub enum SearchEvent<'a> {
    /// The `folder` is ready. Of its `trials`, so many have `ended` before, and the rest run on so many `devices`.
    Started { folder: &'a Path, trials: usize, ended: usize, devices: usize },
    /// This `key` changes what is validated, so the trials' losses do not measure the same thing.
    Incomparable { key: &'a str },
    /// The trial with this `number`, from 1, has an `event`.
    Trial { number: usize, event: Event<'a> },
    /// The trial with this `number` and these `settings` has ended. One that failed has a `problem`, and the others a
    /// `summary`.
    Ended { number: usize, settings: &'a [String], summary: Option<&'a Summary>, problem: Option<&'a str> },
}

/// How [`tune`] ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SearchOutcome {
    /// The search's folder.
    pub folder: PathBuf,
    /// The trials that have ended.
    pub trials: Comparison,
    /// The winner and its `KEY=VALUE` settings; `None` if the search was told to stop, and can be resumed.
    pub best: Option<(Outcome, Vec<String>)>,
}

/// Trains the trials of `search`, and scores the one with the lowest validation loss on the test part.
pub fn tune(search: &Search, stop: &AtomicBool, listen: &(dyn Fn(SearchEvent) + Sync)) -> Result<SearchOutcome> {
    let Search { request, over, finish_all, .. } = search;
    if request.job.processes() > 1 {
        return Err(Error::Usage("tune runs in one process; start it without mpirun or srun".into()));
    }
    let base = AnyRecipe::load(&request.recipe)?.with(&request.settings)?;
    let validated = match base {
        AnyRecipe::Vectors(_) => {
            return Err(Error::Usage("word vectors have no validation loss, so they cannot be tuned".into()));
        }
        AnyRecipe::Language(_) => TOKENS,
        _ => SPLIT,
    };
    let (planned, devices) = (plan(search, &base)?, devices(&request.device.choice, &base)?);
    let changes = Vec::from_iter(planned.iter().map(|trial| trial.settings.join("\n"))).join("\n\n");
    let (folder, record) = open(
        request,
        SearchRecord {
            format: FORMAT,
            recipe: request.recipe.to_string_lossy().into(),
            settings: base
                .keys()
                .0
                .into_iter()
                .filter(|(key, _)| key != VECTOR_PATH && over.iter().all(|axis| axis.key != *key))
                .collect(),
            plan: fingerprint(format!("{finish_all} {changes}").as_bytes()),
            keys: over.iter().map(|axis| axis.key.clone()).collect(),
            trials: planned.len(),
            origin: Origin::now(),
        },
    )?;
    for key in record.keys.iter().filter(|key| shelf::is_among(key, &[validated])) {
        listen(SearchEvent::Incomparable { key });
    }

    let trials = Trials::new(search, (&folder, &record, &planned), stop, listen)?;
    listen(SearchEvent::Started {
        folder: &folder.0,
        trials: planned.len(),
        ended: trials.ended(),
        devices: devices.len(),
    });
    let best =
        trials.run(&devices).and_then(|best| best.map(|best| Ok((best, trials.score(best, &devices[0])?))).transpose());
    let best = match best {
        // The mended command must find its folder free.
        Err(error) if !trials.any_has_started() => return folder.discard(SEARCH).and(Err(error)),
        best => best,
    };
    let comparison = trials.comparison();
    // A finished search only says its result again, which needs no room on the disk.
    let is_news = !folder.has(RESULT);
    is_news.then(|| folder.write(REPORT, comparison.page(&folder.name(), false))).transpose()?;
    let best = best?.filter(|(_, outcome)| outcome.result.is_some());
    if let Some((index, _)) = best.as_ref().filter(|_| is_news) {
        folder.write_json(RESULT, &Verdict { best_trial: index + 1 })?;
    }
    let best = best.map(|(index, outcome)| (outcome, planned[index].settings.clone()));
    Ok(SearchOutcome { folder: folder.0.clone(), trials: comparison, best })
}

/// Every trial is checked before any is trained. Values that spell the same setting give one trial.
fn plan(search: &Search, base: &AnyRecipe) -> Result<Vec<Trial>> {
    let (mut planned, mut seen) = (Vec::new(), HashSet::new());
    for settings in space::trials(&search.over, search.trials, &base.keys())? {
        let in_trial = |error| Error::Usage(format!("in the trial {}: {error}", settings.join(" ")));
        let recipe = base.with(&settings).map_err(in_trial)?;
        if seen.insert(recipe.to_toml()) {
            planned.push(Trial { settings, epochs: recipe.epochs() as usize });
        }
    }
    Ok(planned)
}

fn devices(choice: &DeviceChoice, recipe: &AnyRecipe) -> Result<Vec<DeviceChoice>> {
    let ordinals = match choice {
        _ if matches!(recipe, AnyRecipe::Bayes(_)) => Vec::new(),
        DeviceChoice::Gpus(ordinals) => ordinals.clone(),
        DeviceChoice::AllGpus => (0..Device::cuda_count()?).collect(),
        DeviceChoice::Auto => (0..Device::cuda_count().ok().filter(|&count| count > 1).unwrap_or(0)).collect(),
        _ => Vec::new(),
    };
    Ok(if ordinals.is_empty() { vec![choice.clone()] } else { ordinals.into_iter().map(DeviceChoice::Cuda).collect() })
}

/// The locked folder of the search to resume, with its own record; or a new one with `asked`.
fn open(request: &Request, asked: SearchRecord) -> Result<(LockedFolder, SearchRecord)> {
    let folder = match request.out.clone().map(Folder) {
        Some(folder) if request.resume && folder.has(SEARCH) => {
            let stored = SearchRecord::read(&folder)?;
            let [old, new] = [&stored, &asked].map(|record| Keys(record.settings.clone()));
            refuse_changes("--resume cannot change a search", &old, &new, |_| true)?;
            if stored.plan != asked.plan {
                return Err(Error::Usage(format!(
                    "--resume cannot change a search: {} has {} trials of {} over {}; repeat its command, with the same \
                     values",
                    folder.0.display(),
                    stored.trials,
                    stored.recipe,
                    stored.keys.join(", ")
                )));
            }
            return Ok((LockedFolder::lock(folder)?, stored));
        }
        Some(folder) => folder.ensure_unused().and_then(|()| LockedFolder::lock(folder))?,
        None if request.resume => return Err(Error::Usage("--resume needs --out FOLDER".into())),
        None => {
            let name = request.recipe.file_stem().unwrap_or_default().to_string_lossy();
            LockedFolder::fresh(Path::new(RUNS), &format!("{name}-search"))?
        }
    };
    // Again, as another process may have come and gone since.
    folder.ensure_unused()?;
    folder.write_json(SEARCH, &asked).map(|()| (folder, asked))
}
