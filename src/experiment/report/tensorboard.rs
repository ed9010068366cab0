//! A run's figures as a TensorBoard event file: `Event` messages in TFRecord frames.

use std::fs::{self, File};
use std::io::Write;

use prost::Message;

use crate::error::{Error, Result};
use crate::experiment::folder::{EVENTS, LockedFolder};
use crate::experiment::summary::Summary;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Scalars>,
}

#[derive(Message)]
struct Scalars {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, required, tag = "2")]
    value: f32,
}

/// TensorBoard follows a file that it has open, so new epochs are appended. An append that was cut off is completed.
pub(super) fn write(folder: &LockedFolder, summary: &Summary) -> Result<()> {
    let version = Some("brain.Event:2".into());
    let mut bytes =
        frame(&Event { wall_time: summary.manifest.origin.started, file_version: version, step: 0, summary: None });
    for epoch in &summary.history {
        let values = epoch.figures.iter().map(|(name, &value)| Scalar { tag: tag_of(name), value: value as f32 });
        let summary = Some(Scalars { values: values.collect() });
        bytes.extend(frame(&Event { wall_time: epoch.ended, step: epoch.number, file_version: None, summary }));
    }
    let path = folder.0.join(EVENTS);
    match fs::read(&path).ok().and_then(|written| bytes.strip_prefix(&written[..])) {
        Some(new) => File::options().append(true).open(&path).and_then(|mut file| file.write_all(new)),
        None => return folder.write(EVENTS, &bytes),
    }
    .map_err(Error::io("write", path))
}

/// `valid_loss` becomes `loss/valid`, which TensorBoard shows beside `loss/train`.
fn tag_of(name: &str) -> String {
    match name.split_once('_') {
        Some((part @ ("train" | "valid"), figure)) => format!("{figure}/{part}"),
        _ => format!("training/{name}"),
    }
}

fn frame(event: &Event) -> Vec<u8> {
    let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let message = event.encode_to_vec();
    let length = (message.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &message, &checksum(&message)].concat()
}
