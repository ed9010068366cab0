//! MLflow for `train` and `tune`, where it can only ever cause a warning; and `refrain send`.

use std::path::{Path, PathBuf};

use refrain::experiment::{Mlflow, Tracker};
use refrain::{Error, Result};

use super::output::{note, print};

#[derive(clap::Args)]
pub struct Args {
    /// Runs or searches
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
}

pub fn send(args: &Args) -> Result<()> {
    let unset = || Error::Usage("set MLFLOW_TRACKING_URI to the address of an MLflow server".into());
    let mut server = Mlflow::from_environment()?.ok_or_else(unset)?;
    args.runs.iter().try_for_each(|run| {
        server.send(run).and_then(|()| print(format_args!("sent {} to {}", run.display(), server.address())))
    })
}

/// Follows a folder, once there is one, if the environment names a server.
pub struct Tracking {
    server: Option<Mlflow>,
    following: Option<(PathBuf, Tracker)>,
}

impl Tracking {
    pub fn from_environment() -> Self {
        let server =
            Mlflow::from_environment().inspect_err(|error| note(format_args!("warning: {error}; nothing is sent")));
        Self { server: server.unwrap_or_default(), following: None }
    }

    /// Only the first call counts.
    pub fn follow(&mut self, folder: &Path) {
        if let Some(server) = self.server.take() {
            note(format_args!("mlflow {}", server.address()));
            let warn = |error: &Error| note(format_args!("warning: {error}; training goes on"));
            self.following = Some((folder.into(), server.follow(folder.into(), warn)));
        }
    }

    pub fn finish(self, has_failed: bool) {
        if let Some((folder, tracker)) = self.following
            && let Err(error) = tracker.finish(has_failed)
        {
            note(format_args!(
                "warning: {error}; the run is safe, and this sends it later:\n  refrain send {}",
                folder.display()
            ));
        }
    }
}
