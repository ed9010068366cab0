//! Timing look-ups and neighbour queries in a vector file.

use std::hint::black_box;
use std::time::Duration;

use serde::Serialize;

use super::timing::{Budget, Samples};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::vectors::{Search, Vectors};

const NEIGHBOURS: usize = 10;

/// Medians, after a warm-up.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct VectorTiming {
    /// Calls of [`Vectors::get`] a second, on one thread.
    pub lookups_per_second: f64,
    /// The time to find a word's ten nearest neighbours.
    pub query_ms: f64,
}

impl VectorTiming {
    /// Looks up all `words` again and again for `time`, and then asks for their neighbours in turn for as long.
    pub fn measure(vectors: &Vectors, search: &Search, words: &[&[u8]], time: Duration) -> Result<Self> {
        if words.is_empty() {
            return Err(Error::Data("there are no words to time".into()));
        }
        let (device, mut queries) = (Device::cpu()?, words.iter().cycle());
        let median_ms = |step: &mut dyn FnMut() -> Result<()>| {
            Samples::measure(&device, Budget::Time(time), &|| Ok(()), step).map(|samples| samples.quantile(0.5))
        };
        let pass_ms = median_ms(&mut || words.iter().try_for_each(|word| black_box(vectors.get(word)).map(drop)))?;
        let query_ms = median_ms(&mut || search.similar(queries.next().expect("it cycles"), NEIGHBOURS).map(drop))?;
        Ok(Self { lookups_per_second: 1e3 * words.len() as f64 / pass_ms, query_ms })
    }
}
