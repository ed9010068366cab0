//! The files of a run: their names, atomic writes, and the lock that keeps out a second writer.

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::ops::Deref;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::recipe::AnyRecipe;
use super::records::{FORMAT, Manifest};
use crate::error::{Error, Result};

/// Written first: a folder that has it is a run.
pub(super) const MANIFEST: &str = "run.json";
pub(super) const RECIPE: &str = "recipe.toml";
pub(super) const VOCABULARY: &str = "vocabulary.json";
pub(super) const CLASSIFIER: &str = "classifier.json";
pub(super) const FEATURES: &str = "features.safetensors";
pub(super) const TEST_TEXT: &str = "test.txt";
pub(super) const CHECKPOINT: &str = "checkpoint.safetensors";
pub(super) const WEIGHTS: &str = "weights.safetensors";
pub(super) const VECTORS: &str = "vectors.bin";
pub(super) const METRICS: &str = "metrics.jsonl";
/// Written last: a run that has it is finished.
pub(super) const RESULT: &str = "result.json";
pub(super) const REPORT: &str = "report.html";
pub(super) const LOSS_PLOT: &str = "loss.svg";
pub(super) const ACCURACY_PLOT: &str = "accuracy.svg";
pub(super) const CONFUSION_PLOT: &str = "confusion.svg";
/// TensorBoard reads the files that have `tfevents` in their names.
pub(super) const EVENTS: &str = "events.out.tfevents.refrain";
/// Written first in the folder of a search.
pub(super) const SEARCH: &str = "search.json";
pub(super) const TRIAL: &str = "trial.json";
const LOCK: &str = ".lock";

/// What may be shown to others: all that is needed to use the model, and its report.
pub(super) const SHAREABLE: [&str; 13] = [
    MANIFEST,
    RECIPE,
    VOCABULARY,
    CLASSIFIER,
    FEATURES,
    WEIGHTS,
    VECTORS,
    METRICS,
    RESULT,
    REPORT,
    LOSS_PLOT,
    ACCURACY_PLOT,
    CONFUSION_PLOT,
];
const OTHER_FILES: [&str; 5] = [TEST_TEXT, CHECKPOINT, EVENTS, SEARCH, TRIAL];

/// A run's folder, for reading.
#[derive(Clone, Debug)]
pub(super) struct Folder(pub PathBuf);

impl Folder {
    pub fn is_run(path: &Path) -> bool {
        path.join(MANIFEST).is_file()
    }

    /// The last part of its path.
    pub fn name(&self) -> String {
        let whole = std::path::absolute(&self.0).unwrap_or_else(|_| self.0.clone());
        whole.file_name().unwrap_or(whole.as_os_str()).to_string_lossy().into()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.join(name).exists()
    }

    pub fn read<T, E: Display>(&self, name: &str, parse: impl FnOnce(&[u8]) -> Result<T, E>) -> Result<T> {
        let path = self.0.join(name);
        parse(&fs::read(&path).map_err(Error::io("read", &path))?).map_err(|problem| self.damaged(name, problem))
    }

    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.read(name, |bytes| serde_json::from_slice(bytes))
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let path = self.0.display();
        fs::metadata(&self.0).map_err(Error::io("open the run", &self.0))?;
        if !Self::is_run(&self.0) {
            return Err(Error::Data(format!("{path} is not a run: it is not a folder with a {MANIFEST}")));
        }
        self.read_versioned(MANIFEST)
    }

    /// Reads a record that says which format the folder has.
    pub fn read_versioned<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        match self.read_json::<serde_json::Value>(name)?["format"].as_u64() {
            Some(format) if format > FORMAT => Err(Error::Data(format!(
                "{} has run format {format}, and this refrain reads up to {FORMAT}; install a newer refrain",
                self.0.display()
            ))),
            _ => self.read_json(name),
        }
    }

    pub fn recipe(&self) -> Result<AnyRecipe> {
        self.read(RECIPE, |bytes| AnyRecipe::from_stored(&String::from_utf8_lossy(bytes)))
    }

    pub fn damaged(&self, name: &str, problem: impl Display) -> Error {
        Error::Data(format!("{} is damaged, or from a newer refrain: {problem}", self.0.join(name).display()))
    }

    /// Refuses a folder in which a new run would replace something, or get mixed up with it.
    pub fn ensure_unused(&self) -> Result<()> {
        let path = self.0.display();
        let problem = if Self::is_run(&self.0) {
            "already holds a run; add --resume to go on with it, or choose another --out"
        } else if self.has(SEARCH) {
            "already holds a search; add --resume to its `refrain tune` command, or choose another --out"
        } else if self.0.is_file() {
            "is a file; --out takes a new or empty folder"
        } else if self.names()?.iter().any(|name| name != LOCK && !is_leftover(name)) {
            "is not empty; --out takes a new or empty folder"
        } else {
            return Ok(());
        };
        Err(Error::Usage(format!("{path} {problem}")))
    }

    fn names(&self) -> Result<Vec<String>> {
        let listed = fs::read_dir(&self.0)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect());
        match listed {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed.map_err(Error::io("list", &self.0)),
        }
    }
}

/// Whether this is the temporary file, `.NAME.XXXXXX`, of a write that was killed.
fn is_leftover(name: &str) -> bool {
    let parts = name.strip_prefix('.').and_then(|rest| rest.rsplit_once('.'));
    parts.is_some_and(|(target, random)| {
        (SHAREABLE.contains(&target) || OTHER_FILES.contains(&target)) && random.len() == 6
    })
}

/// After a crash at any moment, the file is either the old one or the new one.
pub(super) fn write_atomically(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let written = AtomicWriteFile::open(path).and_then(|file| {
        let mut out = BufWriter::with_capacity(1 << 20, file);
        fill(&mut out)?;
        out.into_inner()?.commit()
    });
    written.map_err(Error::io("write", path))
}

/// A run's folder that only this process writes to. The system frees the lock however the process ends.
#[derive(Debug)]
pub(super) struct LockedFolder {
    folder: Folder,
    lock: File,
}

impl LockedFolder {
    /// Creates the folder if need be.
    pub fn lock(folder: Folder) -> Result<Self> {
        fs::create_dir_all(&folder.0).map_err(Error::io("create", &folder.0))?;
        let lock = File::create(folder.0.join(LOCK)).map_err(Error::io("write to", &folder.0))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                return Err(Error::Data(format!("another process is training in {}", folder.0.display())));
            }
            // Some cluster file systems have no locks, and training there is better than none.
            Err(TryLockError::Error(cause)) if cause.kind() != ErrorKind::Unsupported => {
                return Err(Error::io("lock", &folder.0)(cause));
            }
            _ => {}
        }
        let locked = Self { folder, lock };
        locked.names()?.iter().filter(|name| is_leftover(name)).try_for_each(|name| locked.remove(name))?;
        Ok(locked)
    }

    /// Has `write` fill a new or empty folder that is not to be a run, and leaves no lock in it.
    pub fn fill<T>(folder: Folder, write: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        folder.ensure_unused()?;
        let locked = Self::lock(folder)?;
        // Again, as another process may have come and gone since.
        let written = locked.ensure_unused().and_then(|()| write(&locked));
        locked.remove(LOCK).and(written)
    }

    /// The first of `PARENT/NAME-1`, `PARENT/NAME-2`, ... that does not exist yet.
    pub fn fresh(parent: &Path, name: &str) -> Result<Self> {
        fs::create_dir_all(parent).map_err(Error::io("create", parent))?;
        let mut number = 1;
        loop {
            let path = parent.join(format!("{name}-{number}"));
            match fs::create_dir(&path) {
                Ok(()) => return Self::lock(Folder(path)),
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => number += 1,
                Err(cause) => return Err(Error::io("create", path)(cause)),
            }
        }
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        self.write_with(name, |out| out.write_all(content.as_ref()))
    }

    pub fn write_with(&self, name: &str, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        write_atomically(&self.0.join(name), fill)
    }

    pub fn write_json_lines(&self, name: &str, records: impl IntoIterator<Item: Serialize>) -> Result<()> {
        let line = |record| serde_json::to_string(&record).expect("records are plain data") + "\n";
        self.write(name, records.into_iter().map(line).collect::<String>())
    }

    pub fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.write(name, serde_json::to_string_pretty(value).expect("records are plain data") + "\n")
    }

    /// Removes the only file that was written, and the folder if that leaves it empty.
    pub fn discard(&self, name: &str) -> Result<()> {
        self.remove(name).and_then(|()| self.remove(LOCK)).map(|()| drop(fs::remove_dir(&self.0)))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.0.join(name);
        match fs::remove_file(&path) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io("remove", path)(cause)),
            _ => Ok(()),
        }
    }
}

impl Drop for LockedFolder {
    /// Closing alone would leave the lock with a child process that another thread is just starting.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

impl Deref for LockedFolder {
    type Target = Folder;

    fn deref(&self) -> &Folder {
        &self.folder
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lock_ends_with_its_owner_even_if_a_copy_of_the_file_is_open() {
        let scratch = tempfile::tempdir().unwrap();
        let lock = || LockedFolder::lock(Folder(scratch.path().into()));
        let first = lock().unwrap();
        let _inherited = first.lock.try_clone().unwrap();
        assert!(lock().is_err());
        drop(first);
        lock().unwrap();
    }
}
