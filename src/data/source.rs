//! Where text comes from.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::download;

/// A place to read text from. Converts from what a person types: a URL or a path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    /// refrain's own manual and sources.
    BuiltIn,
    /// A file, perhaps gzipped, or a folder of such files.
    Path(PathBuf),
    /// An `http` or `https` address, downloaded once.
    Url(String),
}

impl Source {
    /// The same source in a form that is fit to store: found from any folder, and free of passwords and tokens.
    pub(crate) fn for_the_record(&self) -> Self {
        match self {
            Self::Path(path) => Self::Path(lasting_path(path)),
            Self::Url(url) if without_secrets(url) != *url => {
                Self::Path(lasting_path(&download::cache_path(url).unwrap_or_default()))
            }
            _ => self.clone(),
        }
    }
}

/// `path` as a record can hold it: absolute, and valid Unicode.
pub(crate) fn lasting_path(path: &Path) -> PathBuf {
    std::path::absolute(path).as_deref().unwrap_or(path).to_string_lossy().into_owned().into()
}

/// `url` without its user, password and query.
pub(crate) fn without_secrets(url: &str) -> String {
    let (scheme, rest) = url.split_once("://").unwrap_or(("", url));
    let rest = rest.split(['?', '#']).next().unwrap_or(rest);
    let authority = rest.split('/').next().unwrap_or(rest);
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}

impl From<OsString> for Source {
    fn from(typed: OsString) -> Self {
        let is_web = |scheme: &str| scheme.eq_ignore_ascii_case("http") || scheme.eq_ignore_ascii_case("https");
        match typed.to_str() {
            Some(url) if url.split_once("://").is_some_and(|(scheme, _)| is_web(scheme)) => Self::Url(url.into()),
            _ => Self::Path(typed.into()),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::BuiltIn => f.write_str("refrain's own manual and sources"),
            Self::Path(path) => path.display().fmt(f),
            Self::Url(url) => f.write_str(&without_secrets(url)),
        }
    }
}
