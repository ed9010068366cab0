//! When, and from which state of the user's project, a run or a search was started.

use std::process::{Command, Stdio};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::fingerprint::fingerprint;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Origin {
    /// Tells it from all others, wherever its folder is moved.
    pub id: String,
    /// In seconds since 1970.
    pub started: f64,
    /// Of the git repository around the working folder.
    pub commit: Option<String>,
}

impl Origin {
    pub fn now() -> Self {
        let (now, mut git) = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Command::new("git"));
        let answer = git.args(["rev-parse", "HEAD"]).stdin(Stdio::null()).output().ok();
        let commit = answer.filter(|answer| answer.status.success());
        let unique = format!("{now:?} {} {:?}", std::process::id(), std::thread::current().id());
        Self {
            id: fingerprint(unique.as_bytes())[..32].into(),
            started: now.as_secs_f64(),
            commit: commit.map(|answer| String::from_utf8_lossy(&answer.stdout).trim().into()),
        }
    }
}
