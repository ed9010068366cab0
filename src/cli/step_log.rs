//! `train --step-log`: every step's figures, as JSON Lines.

use std::fs::File;
use std::io::{self, LineWriter, Write};
use std::path::{Path, PathBuf};

use refrain::experiment::Event;
use refrain::{Error, Result, train};
use serde_json::json;

pub struct StepLog {
    path: PathBuf,
    /// A failed write is reported at the end, so that it does not cost the run.
    file: io::Result<LineWriter<File>>,
}

impl StepLog {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(path).map_err(|cause| failed(path, cause))?;
        Ok(Self { path: path.into(), file: Ok(LineWriter::new(file)) })
    }

    pub fn hear(&mut self, event: Event) {
        let (Event::Training(train::Event::Step(report)), Ok(file)) = (event, &mut self.file) else { return };
        let line = json!({
            "step": report.step + 1,
            "loss": report.totals.mean_loss(),
            "accuracy": report.totals.accuracy(),
            "gradient_norm": report.gradient_norm,
            "learning_rate": report.learning_rate,
        });
        if let Err(cause) = writeln!(file, "{line}") {
            self.file = Err(cause);
        }
    }

    pub fn close(self) -> Result<()> {
        self.file.map(drop).map_err(|cause| failed(&self.path, cause))
    }
}

fn failed(path: &Path, cause: io::Error) -> Error {
    Error::Io { action: "write", path: path.into(), cause }
}
