//! Weights and checkpoints as safetensors files.
//!
//! They are written piece by piece, as a copy of a large model's state might not fit in memory.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Write};
use std::sync::Arc;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::nn::Snapshot;
use crate::train::{Checkpoint, OptimizerState, Progress};

const EQUATIONS_KEY: &str = "recurrent_equations";
const EQUATIONS: &str = "pytorch: lstm gates i,f,g,o; gru gates r,z,n with the reset after the product; two biases";
const HEADER_KEY: &str = "checkpoint";

const LATEST: &str = "weights.";
const BEST: &str = "best.";
const AVERAGE: &str = "average.";
const FIRST_MOMENTS: &str = "optimizer.first_moments";
const SECOND_MOMENTS: &str = "optimizer.second_moments";
const STATE: &str = "state.";

/// Says what is wrong with a file's content.
type Parsed<T> = Result<T, Box<dyn Error>>;
/// Each tensor's shape and values.
pub(super) type Named<T> = BTreeMap<String, (Vec<usize>, T)>;
type Entry<'a> = (String, Vec<usize>, &'a [f32]);

/// All of a checkpoint that is not a tensor. It is TOML, which unlike JSON holds every float.
#[derive(Serialize, Deserialize)]
struct Header {
    updates: u32,
    skipped: u32,
    skipped_in_a_row: u32,
    loss_scale: f32,
    streak: u32,
    progress: Progress,
}

/// What `write` writes.
pub(super) fn in_memory(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(&mut bytes).expect("a vector takes all bytes");
    bytes
}

pub(super) fn write_weights(out: &mut dyn Write, weights: &Snapshot) -> io::Result<()> {
    write(out, entries("", weights), (EQUATIONS_KEY, EQUATIONS))
}

pub(super) fn decode_weights(bytes: &[u8]) -> Parsed<Snapshot> {
    weights_as(bytes, bytemuck::pod_collect_to_vec)
}

/// The weights, with `values` making something of each tensor's bytes.
pub(super) fn weights_as<T>(bytes: &[u8], values: impl Fn(&[u8]) -> T) -> Parsed<Named<T>> {
    match decode(bytes, EQUATIONS_KEY, values)? {
        (_, Some(other)) if other != EQUATIONS => Err(format!("it is for other equations ({other})").into()),
        (weights, _) => Ok(weights),
    }
}

pub(super) fn write_checkpoint(out: &mut dyn Write, checkpoint: &Checkpoint) -> io::Result<()> {
    let Checkpoint { progress, weights, best_weights, average, optimizer, carried_state } = checkpoint;
    let &OptimizerState { updates, skipped, skipped_in_a_row, loss_scale, streak, .. } = optimizer;
    let header = Header { updates, skipped, skipped_in_a_row, loss_scale, streak, progress: progress.clone() };
    let best = entries(BEST, best_weights).filter(|_| !Arc::ptr_eq(weights, best_weights));
    let moments =
        [(FIRST_MOMENTS.into(), &optimizer.first_moments), (SECOND_MOMENTS.into(), &optimizer.second_moments)];
    let state = carried_state.iter().enumerate().map(|(index, piece)| (format!("{STATE}{index}"), piece));
    let flat = moments.into_iter().chain(state).map(|(name, values)| (name, vec![values.len()], &values[..]));
    let header = toml::to_string(&header).expect("the header is a table of plain values");
    write(out, entries(LATEST, weights).chain(best).chain(entries(AVERAGE, average)).chain(flat), (HEADER_KEY, &header))
}

pub(super) fn decode_checkpoint(bytes: &[u8]) -> Parsed<Checkpoint> {
    let (mut tensors, header) = decode(bytes, HEADER_KEY, bytemuck::pod_collect_to_vec)?;
    let Header { updates, skipped, skipped_in_a_row, loss_scale, streak, progress } =
        toml::from_str(&header.ok_or("it is not a checkpoint")?)?;
    let mut take_all = |prefix: &str| -> Snapshot {
        let own = tensors.extract_if(.., |name, _| name.starts_with(prefix));
        own.map(|(name, tensor)| (name[prefix.len()..].to_owned(), tensor)).collect()
    };
    let (weights, best, average) = (Arc::new(take_all(LATEST)), take_all(BEST), take_all(AVERAGE));
    let best_weights = if best.is_empty() { weights.clone() } else { Arc::new(best) };
    let mut take = |name: &str| tensors.remove(name).map(|(_, values)| values);
    let carried_state = (0..).map_while(|index| take(&format!("{STATE}{index}"))).collect();
    let (first_moments, second_moments) =
        take(FIRST_MOMENTS).zip(take(SECOND_MOMENTS)).ok_or("it lacks the optimizer's moments")?;
    let optimizer =
        OptimizerState { first_moments, second_moments, updates, skipped, skipped_in_a_row, loss_scale, streak };
    Ok(Checkpoint { progress, weights, best_weights, average, optimizer, carried_state })
}

fn entries<'a>(prefix: &'a str, tensors: &'a Snapshot) -> impl Iterator<Item = Entry<'a>> {
    tensors.iter().map(move |(name, (shape, values))| (format!("{prefix}{name}"), shape.clone(), &values[..]))
}

fn write<'a>(out: &mut dyn Write, tensors: impl Iterator<Item = Entry<'a>>, note: (&str, &str)) -> io::Result<()> {
    let tensors: Vec<Entry> = tensors.collect();
    write_header(out, tensors.iter().map(|(name, shape, _)| (&name[..], shape.clone())), note)?;
    tensors.iter().try_for_each(|(.., values)| out.write_all(bytemuck::cast_slice(values)))
}

/// Starts a file with one metadata entry. The f32 values of the tensors must follow, in this order.
pub(super) fn write_header<'a>(
    out: &mut dyn Write,
    shapes: impl Iterator<Item = (&'a str, Vec<usize>)>,
    (key, note): (&str, &str),
) -> io::Result<()> {
    let (mut header, mut end) = (json!({"__metadata__": {key: note}}), 0);
    for (name, shape) in shapes {
        let start = end;
        end += 4 * shape.iter().product::<usize>();
        header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, end]});
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())
}

/// The tensors, and the metadata entry called `key`.
fn decode<T>(bytes: &[u8], key: &str, values: impl Fn(&[u8]) -> T) -> Parsed<(Named<T>, Option<String>)> {
    let note = SafeTensors::read_metadata(bytes)?.1.metadata().as_ref().and_then(|notes| notes.get(key).cloned());
    let tensor = |(name, view): (&str, TensorView)| match view.dtype() {
        Dtype::F32 => Ok((name.to_owned(), (view.shape().to_vec(), values(view.data())))),
        other => Err(format!("'{name}' holds {other}, not F32")),
    };
    Ok((SafeTensors::deserialize(bytes)?.iter().map(tensor).collect::<Result<_, _>>()?, note))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_of_other_equations_are_refused() {
        let weights = Snapshot::from([("bias".into(), (vec![2], vec![1.0, -2.0]))]);
        assert_eq!(decode_weights(&in_memory(|out| write_weights(out, &weights))).unwrap(), weights);
        let foreign = in_memory(|out| write(out, entries("", &weights), (EQUATIONS_KEY, "reset before the product")));
        assert!(decode_weights(&foreign).unwrap_err().to_string().contains("reset before the product"));
    }
}
