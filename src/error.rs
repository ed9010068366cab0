//! The one error type of the library.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

/// The result of any fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, worded for the person who has to fix it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An op was given tensors or arguments that do not fit it.
    #[error("{op}: {problem}")]
    Operand {
        /// The op that refused.
        op: &'static str,
        /// The shapes or values at fault.
        problem: String,
    },
    /// A wrong call: an unknown or out-of-range setting, or flags that contradict each other.
    #[error("{0}")]
    Usage(String),
    /// Input, or a stored file, whose content cannot be used.
    #[error("{0}")]
    Data(String),
    /// The operating system refused a file operation.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// A verb, such as "read".
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The operating system's reason.
        cause: std::io::Error,
    },
    /// A device is missing, cannot do what was asked, or failed.
    #[error("{0}")]
    Device(String),
    /// The model and its batch do not fit in a device's memory.
    #[error(
        "out of memory on {device}: {} needed, {} available; use a smaller model, batch or context",
        indicatif::HumanBytes(*needed), indicatif::HumanBytes(*available)
    )]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// Bytes asked for.
        needed: u64,
        /// Bytes that could be had.
        available: u64,
    },
    /// Training cannot go on, for instance because the gradients stay non-finite.
    #[error("{0}")]
    Training(String),
    /// One of several replicas has failed, which ends them all.
    #[error("{rank} failed: {cause}")]
    Rank {
        /// Its number, its device and, among several processes, its host.
        rank: String,
        /// What happened to it.
        cause: Box<Error>,
    },
    /// This replica cannot go on because another has failed or left.
    #[error("{0}")]
    Peer(String),
}

impl Error {
    /// An [`Error::Operand`]; custom ops report their shape checks with it too.
    pub fn operand(op: &'static str, problem: impl Into<String>) -> Self {
        Self::Operand { op, problem: problem.into() }
    }

    /// For `map_err`: names the action and the path of a failed file operation.
    pub(crate) fn io(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { action, path: path.as_ref().to_owned(), cause }
    }
}

/// Refuses the setting `key` unless its value is in `range`. NaN is in none.
pub(crate) fn check_setting<T: PartialOrd + Display>(key: &str, value: T, range: RangeInclusive<T>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::Usage(format!("{key} is {value}, but must be from {} to {}", range.start(), range.end())))
}

/// Returns an [`Error::Operand`] from the enclosing function unless the condition holds.
macro_rules! require {
    ($condition:expr, $op:expr, $($problem:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Error::operand($op, format!($($problem)+)));
        }
    };
}
pub(crate) use require;
