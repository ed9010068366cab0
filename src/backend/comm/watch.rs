//! The watchdog: it notices a replica that has failed or stalled, names it, and ends the others.
//!
//! NCCL and MPI may wait for ever for a rank that is gone. So each replica says when it waits, and a wait that passes
//! the limit starts a roll call among the processes' watchdogs: the ranks that are silent or not waiting are to blame.

use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use super::lock;
use super::world::World;
use crate::backend::cuda::nccl::Communicator;
use crate::error::{Error, Result};

/// Time is counted in ticks, not read from a clock, so that a job can be suspended as a whole.
pub const TICK: Duration = Duration::from_millis(50);
/// How long a roll call stays open.
const ROLL_CALL: Duration = Duration::from_secs(4);
/// How long replicas get to return after a failure, before the process is ended.
const GRACE: Duration = Duration::from_secs(5);
/// How long a process that only suffers from another's failure holds back, so that the other is heard first.
const DEFERENCE: Duration = Duration::from_secs(2);

/// Signals. The last one is followed by one for each seat, which says that this replica is at work.
const CALL: usize = 0;
const ALL_WAITING: usize = 1;
const FIRST_WORKING: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Working,
    /// For other replicas, which should be there soon.
    Waiting,
    /// Waiting for work that may take any time, such as a download.
    Idle,
}

/// A replica's activity, and a count of its changes that tells one wait from the next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Stamp(u64);

impl Stamp {
    const ACTIVITIES: [Activity; 3] = [Activity::Working, Activity::Waiting, Activity::Idle];

    fn activity(self) -> Activity {
        Self::ACTIVITIES[(self.0 % 3) as usize]
    }

    fn then(self, activity: Activity) -> Self {
        Self((self.0 / 3 + 1) * 3 + activity as u64)
    }
}

pub struct Watch {
    pub world: Arc<dyn World>,
    /// By seat.
    pub communicators: Vec<OnceLock<Communicator>>,
    /// By process, then seat.
    names: Vec<Vec<String>>,
    process: usize,
    first_rank: usize,
    ranks: usize,
    limit: Duration,
    stamps: Vec<AtomicU64>,
    has_failed: AtomicBool,
    failures: Mutex<Vec<Error>>,
}

impl Watch {
    pub fn new(world: &Arc<dyn World>, names: Vec<Vec<String>>, limit: Duration) -> Self {
        let process = world.process();
        let seats = 0..names[process].len();
        Self {
            world: world.clone(),
            communicators: seats.clone().map(|_| OnceLock::new()).collect(),
            stamps: seats.map(|_| AtomicU64::new(0)).collect(),
            first_rank: names[..process].iter().map(Vec::len).sum(),
            ranks: names.iter().map(Vec::len).sum(),
            names,
            process,
            limit,
            has_failed: AtomicBool::new(false),
            failures: Mutex::default(),
        }
    }

    pub fn rank_of(&self, seat: usize) -> usize {
        self.first_rank + seat
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Only the thread of `seat` may call this.
    pub fn during<T>(&self, seat: usize, activity: Activity, wait: impl FnOnce() -> T) -> T {
        let change_to = |activity| self.stamps[seat].store(self.stamp(seat).then(activity).0, Ordering::Relaxed);
        let before = self.stamp(seat).activity();
        change_to(activity);
        let value = wait();
        change_to(before);
        value
    }

    pub fn ensure_healthy(&self) -> Result<()> {
        match self.has_failed.load(Ordering::Relaxed) {
            true => Err(Error::Peer("another rank has failed".into())),
            false => Ok(()),
        }
    }

    pub fn report(&self, seat: usize, error: Error) {
        // What is wrong with the call, the data or the model is no rank's fault.
        let is_general = match error {
            Error::Usage(_) | Error::Training(_) => true,
            Error::Data(_) | Error::Io { .. } => self.rank_of(seat) == 0,
            _ => false,
        };
        let rank = self.names[self.process][seat].clone();
        self.fail(if is_general { error } else { Error::Rank { rank, cause: Box::new(error) } });
    }

    /// Runs `work` under the watchdog. If it is stuck after a failure, the cause is printed and the job ended.
    pub fn over<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let value = thread::scope(|scope| {
            let (_at_work, ended) = mpsc::channel();
            scope.spawn(move || {
                self.patrol(&ended);
                if self.ensure_healthy().is_err() {
                    self.wind_down(&ended);
                }
            });
            work()
        });
        self.cause().map_or(Ok(value), Err)
    }

    fn stamp(&self, seat: usize) -> Stamp {
        Stamp(self.stamps[seat].load(Ordering::Relaxed))
    }

    fn fail(&self, error: Error) {
        lock(&self.failures).push(error);
        self.has_failed.store(true, Ordering::Relaxed);
    }

    /// The first failure that does not just follow from another.
    fn cause(&self) -> Option<Error> {
        let is_effect = |error: &Error| matches!(error, Error::Rank { cause, .. } if matches!(**cause, Error::Peer(_)));
        let cause = std::mem::take(&mut *lock(&self.failures)).into_iter().min_by_key(is_effect)?;
        if is_effect(&cause) && self.names.len() > 1 {
            thread::sleep(DEFERENCE);
        }
        Some(cause)
    }

    fn first_working(&self) -> Option<usize> {
        (0..self.stamps.len()).find(|&seat| self.stamp(seat).activity() == Activity::Working)
    }

    /// Returns when the work has ended or failed.
    fn patrol(&self, ended: &Receiver<()>) {
        let mut waits = vec![(Stamp::default(), Duration::ZERO); self.stamps.len()];
        let mut answers: Option<Vec<Option<usize>>> = None;
        while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) && self.ensure_healthy().is_ok() {
            for (seat, communicator) in self.communicators.iter().enumerate() {
                communicator.get().map_or(Ok(()), Communicator::poll).unwrap_or_else(|error| self.report(seat, error));
            }
            let own_answer = self.first_working().map_or(ALL_WAITING, |seat| FIRST_WORKING + seat);
            while let Some((process, number)) = self.world.next_signal() {
                match &mut answers {
                    _ if number == CALL => self.world.signal(process, own_answer),
                    Some(answers) => answers[process] = Some(number),
                    None => {}
                }
            }

            for (seat, (seen, time)) in waits.iter_mut().enumerate() {
                let now = self.stamp(seat);
                let goes_on = std::mem::replace(seen, now) == now && now.activity() != Activity::Working;
                *time = if goes_on { *time + TICK } else { Duration::ZERO };
            }
            let Some(&(stamp, time)) = waits.iter().max_by_key(|(_, time)| time).filter(|wait| wait.1 > self.limit)
            else {
                answers = None;
                continue;
            };
            let heard = answers.get_or_insert_with(|| self.call_the_roll());
            heard[self.process] = Some(own_answer);
            if heard.iter().all(Option::is_some) || time > self.limit + ROLL_CALL {
                match self.verdict(heard, stamp.activity()) {
                    Some(stall) => self.fail(stall),
                    None => waits.iter_mut().filter(|wait| wait.0 == stamp).for_each(|wait| wait.1 = Duration::ZERO),
                }
                answers = None;
            }
        }
    }

    fn call_the_roll(&self) -> Vec<Option<usize>> {
        let others = (0..self.names.len()).filter(|&process| process != self.process);
        others.for_each(|process| self.world.signal(process, CALL));
        vec![None; self.names.len()]
    }

    fn verdict(&self, answers: &[Option<usize>], wait: Activity) -> Option<Error> {
        let processes = || self.names.iter().zip(answers);
        let silent = processes().filter(|(_, answer)| answer.is_none()).flat_map(|(names, _)| names);
        let working = processes().filter_map(|(names, answer)| names.get((*answer)?.checked_sub(FIRST_WORKING)?));
        let [silent, working] = [silent.cloned().collect::<Vec<_>>(), working.cloned().collect()].map(|n| n.join(", "));
        let seconds = self.limit.as_secs_f64();
        let problem = if !silent.is_empty() {
            format!("no answer from {silent} after {seconds} s: its process is dead, stopped or cut off")
        } else if wait == Activity::Idle {
            return None;
        } else if !working.is_empty() {
            format!(
                "{working} has stalled: the others have waited {seconds} s; if it is just slow, raise --stall-limit"
            )
        } else {
            format!(
                "all ranks have waited {seconds} s for their devices or each other, as seen by {}: a GPU or the \
                 network has stalled, and NCCL_DEBUG=INFO says more; if a step takes so long, raise --stall-limit",
                self.names[self.process][0]
            )
        };
        Some(Error::Device(problem))
    }

    /// Frees the GPUs from their sums. An abort returns only once its replica has dropped its recordings.
    fn wind_down(&self, ended: &Receiver<()>) {
        thread::scope(|scope| {
            let abort = |seat: usize| {
                let outcome = self.communicators[seat].get().map_or(Ok(()), Communicator::abort);
                outcome.unwrap_or_else(|error| self.report(seat, error));
            };
            let aborts: Vec<_> = (0..self.stamps.len()).map(|seat| scope.spawn(move || abort(seat))).collect();
            for _ in 0..GRACE.as_millis() / TICK.as_millis() {
                if ended.try_recv() == Err(TryRecvError::Disconnected) && aborts.iter().all(|abort| abort.is_finished())
                {
                    return;
                }
                thread::sleep(TICK);
            }
            if let Some(cause) = self.cause() {
                // In one write, as other processes may be saying the same.
                let _ = std::io::stderr().write_all(format!("error: {cause}\n").as_bytes());
            }
            self.world.abort()
        });
    }
}
