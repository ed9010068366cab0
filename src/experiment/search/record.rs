//! What a search keeps in its folder beside its trials.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::experiment::folder::{Folder, RESULT, SEARCH};
use crate::experiment::origin::Origin;

/// `search.json`
#[derive(Serialize, Deserialize)]
pub(in crate::experiment) struct SearchRecord {
    pub format: u64,
    /// The built-in recipe's name, or the recipe file's path.
    pub recipe: String,
    /// What the trials have in common, but for the vector file's path, which may move or hold a password.
    pub settings: BTreeMap<String, toml::Value>,
    /// A fingerprint of each trial's changes to those, and of how trials are stopped.
    pub plan: String,
    /// The keys that are searched.
    pub keys: Vec<String>,
    pub trials: usize,
    pub origin: Origin,
}

/// `result.json`
#[derive(Serialize, Deserialize)]
pub(super) struct Verdict {
    /// The winner's number, from 1.
    pub best_trial: usize,
}

impl SearchRecord {
    pub fn read(folder: &Folder) -> Result<Self> {
        folder.read_versioned(SEARCH)
    }

    pub fn trial_folder(&self, search: &Path, number: usize) -> PathBuf {
        search.join(format!("trial-{number:0width$}", width = self.trials.to_string().len()))
    }
}

/// The winner if `path` holds a search, and else `path` itself.
pub(in crate::experiment) fn best_run(path: PathBuf) -> Result<PathBuf> {
    let folder = Folder(path);
    match (folder.has(SEARCH), folder.has(RESULT)) {
        (false, _) => Ok(folder.0),
        (true, true) => {
            Ok(SearchRecord::read(&folder)?.trial_folder(&folder.0, folder.read_json::<Verdict>(RESULT)?.best_trial))
        }
        (true, false) => Err(Error::Data(format!(
            "the search {} has no winner yet; name one of its trials, or finish it with --resume",
            folder.0.display()
        ))),
    }
}
