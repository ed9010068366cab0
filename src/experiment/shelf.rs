//! The prepared data that the trials of a search share.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use super::keys::Keys;
use crate::error::Result;

/// The starts of the keys that decide each stage of preparation.
pub(super) const TOKENS: &[&str] = &["text.", "data.", "words."];
pub(super) const ROWS: &[&str] = &["text.", "data.", "train.seed"];
pub(super) const INPUTS: &[&str] = &["features.", "words.min_", "words.max_", "words.most", "vectors.path"];
pub(super) const LINEAR_PATH: &[&str] = &["balance.", "words.embedding"];

pub(super) fn is_among(key: &str, stages: &[&[&str]]) -> bool {
    stages.iter().copied().flatten().any(|start| key.starts_with(start))
}

/// What was made, with the settings that decided it.
type Made = (String, Box<dyn Any + Send>);

/// The latest value of each type.
#[derive(Default)]
pub(super) struct Shelf(Mutex<HashMap<TypeId, Made>>);

impl Shelf {
    /// What `make` gave for the same settings of these `stages`. While one trial makes it, the others wait.
    pub fn get<T: Any + Clone + Send>(
        &self,
        (keys, stages): (&Keys, &[&[&str]]),
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let settings = format!("{:?}", Vec::from_iter(keys.0.iter().filter(|(key, _)| is_among(key, stages))));
        let mut shelf = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = shelf.remove(&TypeId::of::<T>()).filter(|(made_for, _)| *made_for == settings);
        let value = kept.and_then(|(_, value)| value.downcast().ok()).map_or_else(make, |value| Ok(*value))?;
        shelf.insert(TypeId::of::<T>(), (settings, Box::new(value.clone())));
        Ok(value)
    }
}
