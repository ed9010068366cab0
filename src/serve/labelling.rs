//! A classifier's thread. It labels the texts of all waiting requests as one batch.

use std::sync::mpsc::Receiver;
use std::time::Instant;

use super::models::Job;
use crate::experiment::Classifier;
use crate::models::Prediction;

/// No request joins a batch that has this many texts.
const FULL_BATCH: usize = 2048;
/// Clients that were just answered tend to ask again, so the next batch waits for them, for this part of the last one's time.
const PATIENCE: f64 = 0.1;

pub(super) type Labelling = Job<Vec<String>, Vec<Prediction>>;

pub(super) fn work(classifier: &Classifier, jobs: &Receiver<Labelling>) {
    let (mut answered, mut deadline) = (0, Instant::now());
    let mut batch = Vec::new();
    loop {
        // Those that came during the last batch are other clients than the ones it answered.
        batch.extend(jobs.try_iter());
        let expected = batch.len() + answered;
        while batch.len() < expected
            && let Ok(job) = jobs.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            batch.push(job);
        }
        if batch.is_empty() {
            let Ok(first) = jobs.recv() else { return };
            batch.extend([first].into_iter().chain(jobs.try_iter()));
        }
        batch.retain(|job| !job.reply.is_closed());
        let ends = batch.iter().scan(0, |texts, job| {
            *texts += job.asked.len();
            Some(*texts)
        });
        answered = batch.len().min(1 + ends.take_while(|&texts| texts < FULL_BATCH).count());
        let began = Instant::now();
        label(classifier, batch.drain(..answered).collect());
        deadline = Instant::now() + began.elapsed().mul_f64(PATIENCE);
    }
}

fn label(classifier: &Classifier, batch: Vec<Labelling>) {
    let texts = batch.iter().flat_map(|job| &job.asked).map(String::as_str).collect();
    match classifier.predict(&texts) {
        Ok(predictions) => {
            let mut predictions = predictions.into_iter();
            for job in batch {
                let own = predictions.by_ref().take(job.asked.len()).collect();
                job.answer(|_| Ok(own));
            }
        }
        // One request's text may need a vector file that is gone, which is no reason to fail the others.
        Err(_) => batch
            .into_iter()
            .for_each(|job| job.answer(|own| classifier.predict(&own.iter().map(String::as_str).collect()))),
    }
}
