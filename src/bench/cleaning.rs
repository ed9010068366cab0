//! Timing a cleaner.

use std::hint::black_box;
use std::time::Duration;

use serde::Serialize;

use super::timing::{Budget, Samples};
use crate::backend::Device;
use crate::data::Texts;
use crate::error::{Error, Result};
use crate::text::Cleaner;

/// Medians on one thread, after a warm-up.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CleaningTiming {
    /// Texts cleaned in a second.
    pub texts_per_second: f64,
    /// Bytes of text cleaned in a second.
    pub bytes_per_second: f64,
}

impl CleaningTiming {
    /// Cleans all `texts` again and again for `time`.
    pub fn measure(cleaner: &Cleaner, texts: &Texts, time: Duration) -> Result<Self> {
        if texts.is_empty() {
            return Err(Error::Data("there are no texts to time".into()));
        }
        let mut tokens = String::new();
        let pass = &mut || {
            for text in texts.iter() {
                tokens.clear();
                cleaner.clean(text, black_box(&mut tokens));
            }
            Ok(())
        };
        let seconds = Samples::measure(&Device::cpu()?, Budget::Time(time), &|| Ok(()), pass)?.quantile(0.5) / 1e3;
        Ok(Self { texts_per_second: texts.len() as f64 / seconds, bytes_per_second: texts.bytes() as f64 / seconds })
    }
}
