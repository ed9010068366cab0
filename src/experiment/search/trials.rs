//! Working through the trials of a search, one on each device at a time.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use super::pruning::Showing;
use super::{Search, SearchEvent, SearchRecord};
use crate::backend::{DeviceChoice, DeviceOptions};
use crate::error::{Error, Result};
use crate::experiment::course::last_checkpoint;
use crate::experiment::folder::{Folder, LockedFolder, REPORT, TRIAL};
use crate::experiment::report::Pace;
use crate::experiment::setup::Role;
use crate::experiment::shelf::Shelf;
use crate::experiment::summary::TrialEnd;
use crate::experiment::training::train_as;
use crate::experiment::{Comparison, Event, Outcome, Request, Status, Summary};
use crate::train;

pub(super) struct Trial {
    /// As `KEY=VALUE`.
    pub settings: Vec<String>,
    pub epochs: usize,
}

#[derive(Clone)]
enum State {
    Waiting,
    Ended(Box<Summary>),
    Failed(String),
}

pub(super) struct Trials<'a> {
    search: &'a Search,
    folder: &'a LockedFolder,
    record: &'a SearchRecord,
    planned: &'a [Trial],
    stop: &'a AtomicBool,
    listen: &'a (dyn Fn(SearchEvent) + Sync),
    /// Set when one device meets an error that ends the search.
    has_failed: AtomicBool,
    shelf: Arc<Shelf>,
    states: Mutex<Vec<State>>,
    pace: Mutex<Pace>,
}

impl<'a> Trials<'a> {
    pub fn new(
        search: &'a Search,
        (folder, record, planned): (&'a LockedFolder, &'a SearchRecord, &'a [Trial]),
        stop: &'a AtomicBool,
        listen: &'a (dyn Fn(SearchEvent) + Sync),
    ) -> Result<Self> {
        let states = (1..=planned.len()).map(|number| stored_state(&Folder(record.trial_folder(&folder.0, number))));
        let (states, pace) = (Mutex::new(states.collect::<Result<_>>()?), Mutex::new(Pace::start()));
        let (has_failed, shelf) = Default::default();
        Ok(Self { search, folder, record, planned, stop, listen, has_failed, shelf, states, pace })
    }

    pub fn ended(&self) -> usize {
        self.states().iter().filter(|state| !matches!(state, State::Waiting)).count()
    }

    pub fn any_has_started(&self) -> bool {
        (0..self.planned.len()).any(|index| self.folder_of(index).0.exists())
    }

    pub fn comparison(&self) -> Comparison {
        Comparison::of(self.summaries(|_, summary| summary.clone()))
    }

    /// The winner's index, or `None` if the search was told to stop.
    pub fn run(&self, devices: &[DeviceChoice]) -> Result<Option<usize>> {
        let waiting: Vec<usize> =
            (0..self.planned.len()).filter(|&at| matches!(self.states()[at], State::Waiting)).collect();
        if let Some(earlier) = self.summaries(|index, _| index).pop().filter(|_| !waiting.is_empty()) {
            // Resuming an ended trial refuses data that has changed since, and leaves it prepared for the next.
            self.train((earlier, &devices[0]), true, &AtomicBool::new(true), &mut |_| ())?;
        }
        let next = AtomicUsize::new(0);
        let work = |device: &DeviceChoice| {
            while let Some(&index) = waiting.get(next.fetch_add(1, Relaxed)).filter(|_| !self.must_stop()) {
                self.try_out(index, device).inspect_err(|_| self.has_failed.store(true, Relaxed))?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let others: Vec<_> = devices[1..].iter().map(|device| scope.spawn(|| work(device))).collect();
            let own = work(&devices[0]);
            let join = |other: thread::ScopedJoinHandle<_>| {
                other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            others.into_iter().map(join).fold(own, Result::and)
        })?;
        if self.ended() < self.planned.len() {
            return Ok(None);
        }
        let best =
            self.summaries(|index, summary| (index, summary.rank())).into_iter().min_by(|a, b| a.1.total_cmp(&b.1));
        match (best, &self.states()[0]) {
            (None, State::Failed(problem)) => Err(Error::Training(format!("every trial failed; the first: {problem}"))),
            (best, _) => Ok(best.map(|(index, _)| index)),
        }
    }

    /// Lets the winner finish, which scores it on the test part.
    pub fn score(&self, index: usize, device: &DeviceChoice) -> Result<Outcome> {
        let outcome = self.train((index, device), false, self.stop, &mut |_| ())?;
        self.states()[index] = stored_state(&self.folder_of(index))?;
        Ok(outcome)
    }

    fn try_out(&self, index: usize, device: &DeviceChoice) -> Result<()> {
        let (folder, number, own_stop) = (self.folder_of(index), index + 1, AtomicBool::new(false));
        let is_poor = |progress: &train::Progress| {
            self.is_poor(index, progress.history.iter().map(|epoch| epoch.valid.mean_loss()).collect())
        };
        // The search may have been killed between a poor epoch's checkpoint and its metrics or its verdict.
        let mut is_pruned = last_checkpoint(&folder)?.is_some_and(|checkpoint| is_poor(&checkpoint.progress));
        own_stop.store(is_pruned, Relaxed);
        let trained = self.train((index, device), true, &own_stop, &mut |event| {
            if let Event::Training(train::Event::Epoch(progress)) = event {
                is_pruned |= is_poor(progress);
            }
            own_stop.store(is_pruned || self.must_stop(), Relaxed);
            (self.listen)(SearchEvent::Trial { number, event });
        });
        let end = match trained {
            Ok(_) if is_pruned => TrialEnd { status: Status::Pruned, problem: None },
            Ok(_) if own_stop.into_inner() => return Ok(()),
            Ok(_) => TrialEnd { status: Status::Validated, problem: None },
            Err(error @ (Error::Training(_) | Error::OutOfMemory { .. })) => failure(&error),
            // The data that another trial has used is sound, so this one's settings are at fault.
            Err(error @ (Error::Data(_) | Error::Usage(_))) if !folder.0.exists() && self.ended() > 0 => {
                failure(&error)
            }
            Err(error) => return Err(error),
        };
        LockedFolder::lock(folder.clone())?.write_json(TRIAL, &end)?;
        let state = stored_state(&folder)?;
        let summary = if let State::Ended(summary) = &state { Some(&**summary) } else { None };
        let (settings, problem) = (&self.planned[index].settings, end.problem.as_deref());
        (self.listen)(SearchEvent::Ended { number, settings, summary, problem });
        self.states()[index] = state;
        let write_report = || self.folder.write(REPORT, self.comparison().page(&self.folder.name(), true));
        self.pace.lock().unwrap_or_else(PoisonError::into_inner).when_due(write_report).map(drop)
    }

    fn train(
        &self,
        (index, device): (usize, &DeviceChoice),
        skips_test: bool,
        stop: &AtomicBool,
        listen: &mut dyn FnMut(Event),
    ) -> Result<Outcome> {
        let common = &self.search.request;
        let request = Request {
            settings: [&common.settings[..], &self.planned[index].settings].concat(),
            out: Some(self.folder_of(index).0),
            resume: true,
            device: DeviceOptions { choice: device.clone(), ..common.device.clone() },
            ..common.clone()
        };
        train_as(&request, Role { shelf: Some(self.shelf.clone()), skips_test }, stop, listen)
    }

    fn is_poor(&self, index: usize, own: Vec<f64>) -> bool {
        let showing = |index: usize, losses| Showing { losses, planned: self.planned[index].epochs };
        !self.search.finish_all && showing(index, own).is_poor(&self.summaries(|at, other| showing(at, losses(other))))
    }

    /// Something of each trial that has ended well, given its index.
    fn summaries<T>(&self, pick: impl Fn(usize, &Summary) -> T) -> Vec<T> {
        let ended = |(index, state): (usize, &State)| {
            if let State::Ended(summary) = state { Some(pick(index, summary)) } else { None }
        };
        self.states().iter().enumerate().filter_map(ended).collect()
    }

    fn must_stop(&self) -> bool {
        self.stop.load(Relaxed) || self.has_failed.load(Relaxed)
    }

    fn folder_of(&self, index: usize) -> Folder {
        Folder(self.record.trial_folder(&self.folder.0, index + 1))
    }

    fn states(&self) -> MutexGuard<'_, Vec<State>> {
        self.states.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn losses(summary: &Summary) -> Vec<f64> {
    summary.curve("valid_loss").into_iter().map(|(_, loss)| loss).collect()
}

fn failure(error: &Error) -> TrialEnd {
    TrialEnd { status: Status::Failed, problem: Some(error.to_string()) }
}

fn stored_state(trial: &Folder) -> Result<State> {
    match trial.has(TRIAL).then(|| trial.read_json(TRIAL)).transpose()? {
        None => Ok(State::Waiting),
        Some(TrialEnd { problem: Some(problem), .. }) => Ok(State::Failed(problem)),
        Some(_) => Summary::read(&trial.0).map(Box::new).map(State::Ended),
    }
}
