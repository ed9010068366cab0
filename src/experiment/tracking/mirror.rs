//! Making an MLflow server show what is in a folder. The server says what it has, so nothing is sent twice, and the
//! folder needs no record of it.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::{Value, json};

use super::client::{Client, variable};
use crate::error::Result;
use crate::experiment::folder::{Folder, METRICS, RECIPE, REPORT, RESULT, SEARCH, SHAREABLE, TRIAL};
use crate::experiment::origin::Origin;
use crate::experiment::search::{SearchRecord, best_run};
use crate::experiment::{Status, Summary};
use crate::fingerprint::fingerprint;

/// The server takes 100 parameters or tags, 1,000 metrics and 1 MB in a request. Old ones take values of 500 bytes.
const MOST_PAIRS: usize = 100;
const MOST_METRICS: usize = 1000;
const MOST_VALUE_BYTES: usize = 500;
const ID_TAG: &str = "refrain.id";
/// Set last, so that a run that has it is whole.
const SENT_TAG: &str = "refrain.sent";

/// What has become of the process that trains.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Training,
    Over,
    Failed,
}

/// A run as the server is to show it.
struct Entry {
    origin: Origin,
    /// `RUNNING`, `FINISHED`, `KILLED` or `FAILED`.
    status: &'static str,
    ended: f64,
    parameters: BTreeMap<String, String>,
    tags: BTreeMap<String, String>,
    /// Names, steps, times and values.
    metrics: Vec<(String, u64, f64, f64)>,
}

impl Entry {
    fn new(origin: Origin, recipe: &str, status: Status, phase: Phase) -> Self {
        let tags = [
            ("mlflow.source.name", Some("refrain".into())),
            ("mlflow.source.type", Some("LOCAL".into())),
            ("mlflow.source.git.commit", origin.commit.clone()),
            ("refrain.recipe", Some(recipe.into())),
            ("refrain.status", Some(status.to_string())),
        ];
        let status = match (status, phase) {
            (Status::Finished | Status::Validated, _) => "FINISHED",
            (Status::Unfinished, Phase::Training) => "RUNNING",
            (Status::Failed, _) | (Status::Unfinished, Phase::Failed) => "FAILED",
            (Status::Pruned | Status::Unfinished, _) => "KILLED",
        };
        let tags = tags.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect();
        Self { ended: origin.started, origin, status, parameters: BTreeMap::new(), tags, metrics: Vec::new() }
    }

    fn of_run(summary: &Summary, phase: Phase) -> Self {
        let Summary { manifest, history, .. } = summary;
        let mut entry = Self::new(manifest.origin.clone(), &summary.recipe, summary.status, phase);
        if entry.origin.id.is_empty() {
            entry.origin.id = fingerprint(format!("{manifest:?} {:?}", summary.settings).as_bytes());
        }
        entry.parameters =
            summary.settings.keys().filter_map(|key| Some((key.clone(), summary.setting(key)?))).collect();
        let tags = [
            ("data", summary.data.clone()),
            ("precision", manifest.precision.to_string()),
            ("version", manifest.refrain.clone()),
        ];
        entry.tags.extend(tags.map(|(name, value)| (format!("refrain.{name}"), value)));
        for epoch in history {
            entry
                .metrics
                .extend(epoch.figures.iter().map(|(name, &value)| (name.clone(), epoch.number, epoch.ended, value)));
        }
        entry.add_scores(summary);
        entry
    }

    /// They stand at the last epoch, so that those of a run that was given more epochs follow the earlier ones.
    fn add_scores(&mut self, run: &Summary) {
        self.ended = run.history.last().map_or(self.ended, |last| last.ended);
        let named = [("best_valid", run.valid), ("test", run.test)].into_iter().flat_map(|(part, figures)| {
            figures
                .into_iter()
                .flat_map(|figures| figures.named())
                .map(move |(name, value)| (format!("{part}_{name}"), value))
        });
        let scores = named.chain(run.best_epoch.map(|epoch| ("best_epoch".into(), epoch as f64)));
        self.metrics.extend(scores.map(|(name, value)| (name, run.epochs as u64, self.ended, value)));
    }
}

/// When the files that tell of progress were written.
type Stamp = (Phase, [Option<SystemTime>; 4]);

pub(super) struct Mirror {
    pub client: Client,
    experiment: Option<String>,
    /// Each folder's state when it was last sent, and its run on the server.
    sent: HashMap<PathBuf, (Stamp, String)>,
}

impl Mirror {
    pub fn new(client: Client) -> Self {
        Self { client, experiment: None, sent: HashMap::new() }
    }

    /// Sends a run, or a search with its trials.
    pub fn update(&mut self, path: &Path, phase: Phase) -> Result<()> {
        let (folder, of_run) = (Folder(path.into()), |path: &Path| Ok(Entry::of_run(&Summary::read(path)?, phase)));
        if !folder.has(SEARCH) {
            return self.send_if_changed(&folder, phase, || of_run(path)).map(drop);
        }
        let record = SearchRecord::read(&folder)?;
        let parent = self.send_if_changed(&folder, phase, || of_search(&folder, &record, phase))?;
        let trials = (1..=record.trials).map(|number| Folder(record.trial_folder(path, number)));
        trials.filter(|trial| trial.has(RECIPE)).try_for_each(|trial| {
            let nested = |mut entry: Entry| {
                entry.tags.insert("mlflow.parentRunId".into(), parent.clone());
                entry
            };
            let own_phase = if trial.has(TRIAL) { Phase::Over } else { phase };
            self.send_if_changed(&trial, own_phase, || of_run(&trial.0).map(nested)).map(drop)
        })
    }

    fn send_if_changed(
        &mut self,
        folder: &Folder,
        phase: Phase,
        read: impl FnOnce() -> Result<Entry>,
    ) -> Result<String> {
        let written = |name| folder.0.join(name).metadata().and_then(|file| file.modified()).ok();
        let stamp = (phase, [METRICS, REPORT, RESULT, TRIAL].map(written));
        if let Some((_, run)) = self.sent.get(&folder.0).filter(|(sent, _)| *sent == stamp) {
            return Ok(run.clone());
        }
        let run = self.send(folder, read()?)?;
        self.sent.insert(folder.0.clone(), (stamp, run.clone()));
        Ok(run)
    }

    fn send(&mut self, folder: &Folder, mut entry: Entry) -> Result<String> {
        let Value::Object(mut remote) = self.find_or_create(&folder.name(), &entry.origin)? else {
            return Err(self.client.failure("it did not answer with a run; check MLFLOW_TRACKING_URI"));
        };
        let (client, [info, data]) =
            (&self.client, ["info", "data"].map(|part| remote.remove(part).unwrap_or_default()));
        let run = info["run_id"].as_str().unwrap_or_default();
        let known = |kind: &str, key: &str| data[kind].as_array()?.iter().find(|known| known["key"] == key);
        let state = fingerprint(format!("{} {:?} {:?}", entry.status, entry.tags, entry.metrics).as_bytes());
        let is_training = entry.status == "RUNNING";
        if !is_training
            && known("tags", SENT_TAG).is_some_and(|sent| sent["value"] == state)
            && info["status"] == entry.status
        {
            return Ok(run.into());
        }

        // A parameter cannot change, as `train.epochs` may on resuming.
        for (key, value) in entry.parameters.extract_if(.., |key, _| known("params", key).is_some()) {
            if known("params", &key).is_some_and(|first| first["value"] != cut(&value)) {
                entry.tags.insert(format!("refrain.now.{key}"), value);
            }
        }
        entry.tags.retain(|key, value| known("tags", key).is_none_or(|sent| sent["value"] != cut(value)));
        entry
            .metrics
            .retain(|(name, step, ..)| known("metrics", name).is_none_or(|latest| whole(&latest["step"]) < *step));
        let pairs = |pairs: &BTreeMap<String, String>| {
            Vec::from_iter(pairs.iter().map(|(key, value)| json!({"key": key, "value": cut(value)})))
        };
        let metric = |(key, step, time, value): &_| json!({"key": key, "step": step, "timestamp": milliseconds(*time), "value": value});
        let batches = [
            ("params", pairs(&entry.parameters), MOST_PAIRS),
            ("tags", pairs(&entry.tags), MOST_PAIRS),
            ("metrics", entry.metrics.iter().map(metric).collect(), MOST_METRICS),
        ];
        for (kind, items, most) in batches {
            items
                .chunks(most)
                .try_for_each(|some| client.post("runs/log-batch", &json!({"run_id": run, kind: some})).map(drop))?;
        }
        let end_time = (!is_training).then(|| milliseconds(entry.ended));
        if info["status"] != entry.status || !is_training {
            client.post("runs/update", &json!({"run_id": run, "status": entry.status, "end_time": end_time}))?;
        }

        match info["artifact_uri"].as_str().and_then(|uri| uri.strip_prefix("mlflow-artifacts:")) {
            Some(path) => {
                // Only the server that was named gets files, even if it points to another host.
                let path = path.strip_prefix("//").map_or(path, |rest| rest.split_once('/').unwrap_or_default().1);
                let files = SHAREABLE.into_iter().filter(|&name| folder.has(name) && (name == REPORT || !is_training));
                files.into_iter().try_for_each(|name| client.upload(&folder.0, name, path))?;
            }
            None if is_training => {}
            None => {
                let problem = "it has the figures but takes no files for this experiment; create one on a server with --serve-artifacts";
                return Err(client.failure(problem));
            }
        }
        if !is_training {
            client.post("runs/set-tag", &json!({"run_id": run, "key": SENT_TAG, "value": state}))?;
        }
        Ok(run.into())
    }

    fn find_or_create(&mut self, name: &str, origin: &Origin) -> Result<Value> {
        let experiment = self.experiment.clone().map_or_else(|| find_experiment(&self.client), Ok)?;
        // The id is read from a file, and goes into a query.
        let id = origin.id.replace(|character: char| !character.is_ascii_alphanumeric(), "");
        let query =
            json!({"experiment_ids": [experiment], "filter": format!("tags.`{ID_TAG}` = '{id}'"), "max_results": 1});
        let run = match self.client.post("runs/search", &query)?.pointer_mut("/runs/0") {
            Some(found) => found.take(),
            None => {
                let (start, tags) = (milliseconds(origin.started), json!([{"key": ID_TAG, "value": id}]));
                let new = json!({"experiment_id": experiment, "run_name": name, "start_time": start, "tags": tags});
                self.client.post_once("runs/create", &new)?["run"].clone()
            }
        };
        self.experiment = Some(experiment);
        Ok(run)
    }
}

fn of_search(folder: &Folder, record: &SearchRecord, phase: Phase) -> Result<Entry> {
    let status = if folder.has(RESULT) { Status::Finished } else { Status::Unfinished };
    let mut entry = Entry::new(record.origin.clone(), &record.recipe, status, phase);
    entry.parameters.extend([("over".into(), record.keys.join(", ")), ("trials".into(), record.trials.to_string())]);
    if status == Status::Finished {
        let best = Summary::read(best_run(folder.0.clone())?)?;
        entry.parameters.extend(record.keys.iter().filter_map(|key| Some((format!("best.{key}"), best.setting(key)?))));
        entry.tags.insert("refrain.best_trial".into(), Folder(best.run.clone()).name());
        entry.add_scores(&best);
    }
    Ok(entry)
}

fn find_experiment(client: &Client) -> Result<String> {
    let Some(name) = variable("MLFLOW_EXPERIMENT_NAME") else {
        return Ok(variable("MLFLOW_EXPERIMENT_ID").unwrap_or("0".into()));
    };
    let look_up = || {
        Ok(client.get("experiments/get-by-name", ("experiment_name", &name))?.map(|found| found["experiment"].clone()))
    };
    let experiment = match look_up()? {
        Some(found) => found,
        // Another process may be creating it too.
        None => {
            client.post_once("experiments/create", &json!({"name": name})).or_else(|error| look_up()?.ok_or(error))?
        }
    };
    let id = experiment["experiment_id"].as_str().map(str::to_owned);
    id.ok_or_else(|| client.failure("it did not answer with an experiment; check MLFLOW_TRACKING_URI"))
}

fn cut(value: &str) -> &str {
    &value[..value.floor_char_boundary(MOST_VALUE_BYTES)]
}

fn milliseconds(seconds: f64) -> u64 {
    (1e3 * seconds) as u64
}

/// Protobuf's JSON may spell a long number as a string.
fn whole(number: &Value) -> u64 {
    number.as_u64().or_else(|| number.as_str()?.parse().ok()).unwrap_or_default()
}
