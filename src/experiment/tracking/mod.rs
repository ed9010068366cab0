//! Sending runs to an MLflow server. All that is sent is read from their folders, so training never waits for it.

mod client;
mod mirror;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use client::{Client, variable};
use mirror::{Mirror, Phase};

const POLL: Duration = Duration::from_secs(2);
const POLL_AFTER_FAILURE: Duration = Duration::from_secs(20);
/// How long the end of a run waits for the server, and how much longer for each byte that it takes.
const LAST_WAIT: Duration = Duration::from_secs(20);
const WAIT_PER_BYTE: f64 = 5e-6;

/// The MLflow server that the environment names.
pub struct Mlflow(Mirror);

impl Mlflow {
    /// `None` unless `MLFLOW_TRACKING_URI` is set. Nothing is sent yet.
    pub fn from_environment() -> Result<Option<Self>> {
        variable("MLFLOW_TRACKING_URI").map(|uri| Client::new(&uri).map(Mirror::new).map(Self)).transpose()
    }

    /// Its address, without credentials.
    pub fn address(&self) -> &str {
        &self.0.client.address
    }

    /// Sends the run or search in `folder`, as far as the server lacks it.
    pub fn send(&mut self, folder: &Path) -> Result<()> {
        self.0.update(folder, Phase::Over)
    }

    /// Keeps sending the run or search in `folder` from a thread of its own. `warn` hears of the first failure.
    pub fn follow(self, folder: PathBuf, warn: fn(&Error)) -> Tracker {
        let (Self(mut mirror), (end, ended), (report, outcome)) = (self, mpsc::channel(), mpsc::channel());
        let (address, uploaded) = (mirror.client.address.clone(), mirror.client.uploaded.clone());
        std::thread::spawn(move || {
            let mut warn = Some(warn);
            let phase = loop {
                let sent = mirror
                    .update(&folder, Phase::Training)
                    .inspect_err(|error| warn.take().into_iter().for_each(|warn| warn(error)));
                match ended.recv_timeout(if sent.is_ok() { POLL } else { POLL_AFTER_FAILURE }) {
                    Err(RecvTimeoutError::Timeout) => {}
                    told => break told.unwrap_or(Phase::Over),
                }
            };
            report.send(mirror.update(&folder, phase))
        });
        Tracker { address, uploaded, end, outcome }
    }
}

/// Follows a run that is training.
pub struct Tracker {
    address: String,
    uploaded: Arc<AtomicU64>,
    end: Sender<Phase>,
    outcome: Receiver<Result<()>>,
}

impl Tracker {
    /// Sends the rest, once training has ended. It gives up after 20 seconds, and 5 more for each megabyte that the
    /// server has taken meanwhile; [`Mlflow::send`] can then make up for it.
    pub fn finish(self, has_failed: bool) -> Result<()> {
        let (began, before) = (Instant::now(), self.uploaded.load(Relaxed));
        let allowed =
            || LAST_WAIT + Duration::from_secs_f64(WAIT_PER_BYTE * (self.uploaded.load(Relaxed) - before) as f64);
        let _ = self.end.send(if has_failed { Phase::Failed } else { Phase::Over });
        loop {
            match self.outcome.recv_timeout(allowed().saturating_sub(began.elapsed())) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) if began.elapsed() < allowed() => {}
                Err(_) => return Err(Error::Data(format!("MLflow at {}: it is too slow to wait for", self.address))),
            }
        }
    }
}
