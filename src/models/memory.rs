//! Estimates of the memory that a language model needs, made before any is taken.
//!
//! They are sums of f64, which cannot overflow however absurd the sizes, and saturate when cast.

use super::LanguageSettings;
use super::language_ends::FEW_TOKENS;
use crate::backend::{Device, RowPlan};
use crate::data::Predict;

const WORD_BYTES: f64 = 4.0;
/// The weights, two packed forms of them and two moments; each worker adds its gradients.
const COPIES_IN_TRAINING: f64 = 5.0;
/// A checkpoint's latest and best weights and two moments, while the one before it is still being written.
const COPIES_IN_A_CHECKPOINT: f64 = 8.0;
/// Inputs and targets, on the host and on the device.
const WORDS_PER_ID: f64 = 6.0;
/// The rows whose logits a worker of the fused loss holds.
const FUSED_ROWS: f64 = 192.0;

impl LanguageSettings {
    /// About how many bytes training takes on `device`, for `tokens` ids and batches of `[steps, rows]`.
    pub fn training_bytes(&self, device: &Device, tokens: usize, shape: [usize; 2]) -> u64 {
        let workers = self.row_plan(device, tokens, shape[1]).workers as f64;
        let on_host = if device.name() == "cpu" { COPIES_IN_A_CHECKPOINT } else { 0.0 };
        let weights = self.weights(tokens) * (COPIES_IN_TRAINING + workers + on_host);
        // A layer keeps its gates, cell state, output, norm and dropout; one layer's gradients are live at a time.
        let kept = (self.layers + 1) * (self.cell.gates() + 4);
        ((weights + self.activations(device, tokens, shape, kept as f64)) * WORD_BYTES) as u64
    }

    pub(super) fn evaluation_bytes(&self, device: &Device, tokens: usize, shape: [usize; 2]) -> u64 {
        (self.activations(device, tokens, shape, (self.cell.gates() + 3) as f64) * WORD_BYTES) as u64
    }

    pub(super) fn weight_bytes(&self, tokens: usize) -> u64 {
        (self.weights(tokens) * WORD_BYTES) as u64
    }

    fn weights(&self, tokens: usize) -> f64 {
        let [embedding, hidden, layers, dense, output, tokens] =
            [self.embedding, self.hidden, self.layers, self.dense, self.output_width(), tokens].map(|size| size as f64);
        let recurrent_inputs = embedding + (2.0 * layers - 1.0) * hidden + 2.0 * layers;
        let recurrent = self.cell.gates() as f64 * hidden * recurrent_inputs + 2.0 * layers * hidden;
        let last = if self.tied { self.feature_width() as f64 * output } else { tokens * output };
        tokens * embedding + recurrent + dense * (hidden + 1.0) + last + tokens
    }

    fn row_plan(&self, device: &Device, tokens: usize, rows: usize) -> RowPlan {
        device.backend().row_plan(rows, self.weights(tokens) as u32 as usize)
    }

    /// The words that a batch holds at once, given those per hidden unit and position.
    fn activations(&self, device: &Device, tokens: usize, [steps, rows]: [usize; 2], per_unit: f64) -> f64 {
        let plan = self.row_plan(device, tokens, rows);
        let live_rows = rows.min(plan.workers.saturating_mul(plan.tile_rows)) as f64;
        let predictions = if self.predict == Predict::Every { steps } else { 1 };
        let body = steps as f64 * (per_unit * self.hidden as f64 + self.embedding as f64);
        let (predicted, tokens) = (live_rows * predictions as f64, tokens as f64);
        let logits = match tokens > FEW_TOKENS as f64 {
            true => tokens * plan.workers as f64 * (FUSED_ROWS.min(predicted) + self.output_width() as f64),
            false => 2.0 * tokens * predicted,
        };
        live_rows * body + predicted * 3.0 * self.dense as f64 + logits + WORDS_PER_ID * steps as f64 * rows as f64
    }
}
