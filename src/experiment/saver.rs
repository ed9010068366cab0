//! Writing checkpoints and reports on a thread of their own, so that training never waits for the disk.
//!
//! The checkpoint is the one record of a run's state. The best weights and the metrics are copies of parts of it,
//! written after it and again on resuming, so a kill between two files loses nothing.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::folder::{CHECKPOINT, LockedFolder, METRICS, WEIGHTS};
use super::records::EpochMetrics;
use super::report::{Pace, Reporter};
use super::tensor_files;
use crate::error::{Error, Result};
use crate::train::Checkpoint;

/// Runs `work` with a function that queues a checkpoint, and returns once the last one is on disk.
/// While the disk is busy, a newer checkpoint replaces the one that is waiting.
pub(super) fn saving_to<T>(
    reporter: &Reporter,
    work: impl FnOnce(&dyn Fn(&Arc<Checkpoint>) -> Result<()>) -> Result<T>,
) -> Result<T> {
    let waiting = &Mutex::new(None::<Arc<Checkpoint>>);
    let exchange = move |checkpoint| std::mem::replace(&mut *waiting.lock().expect("a swap cannot panic"), checkpoint);
    thread::scope(|scope| {
        let (wake, woken) = mpsc::channel();
        let writer = scope.spawn(move || {
            let (folder, mut pace, mut is_reported) = (reporter.folder, Pace::start(), false);
            let patience = |pace: &Pace, is_reported| if is_reported { Duration::MAX } else { pace.time_left() };
            while woken.recv_timeout(patience(&pace, is_reported)) != Err(RecvTimeoutError::Disconnected) {
                if let Some(checkpoint) = exchange(None) {
                    folder.write_with(CHECKPOINT, |out| tensor_files::write_checkpoint(out, &checkpoint))?;
                    publish(folder, &checkpoint)?;
                    is_reported = false;
                }
                is_reported = is_reported || pace.when_due(|| reporter.refresh(true))?;
            }
            Ok(())
        });
        let outcome = work(&|checkpoint| {
            exchange(Some(checkpoint.clone()));
            wake.send(()).map_err(|_| Error::Training("checkpoints cannot be written".into()))
        });
        drop(wake);
        // The writer's own error says more than the one that `work` got from it.
        writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(outcome)
    })
}

/// Writes the files that follow from `checkpoint`.
pub(super) fn publish(folder: &LockedFolder, checkpoint: &Checkpoint) -> Result<()> {
    folder.write_with(WEIGHTS, |out| tensor_files::write_weights(out, &checkpoint.best_weights))?;
    folder.write_json_lines(METRICS, checkpoint.progress.history.iter().map(EpochMetrics::from))
}
