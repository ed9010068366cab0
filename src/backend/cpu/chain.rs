//! A [`Chain`] on one thread, from weights that stay in its cache.

use std::sync::Arc;

use super::gemm::{Addend, Left, Output, WeightView, Weights, convert_rows, multiply};
use super::recurrent::advance_row;
use super::rowwise::normalize;
use super::simd::{FlushSubnormals, Simd};
use super::storage::read;
use super::{Cpu, SMALL_MODEL_BYTES};
use crate::backend::Buffer;
use crate::backend::chain::{Chain, Stage};
use crate::backend::recurrent::Cell;
use crate::error::{Result, require};

struct Linear<V> {
    weights: Weights<V>,
    bias: Vec<f32>,
}

impl<V: Simd> Linear<V> {
    fn apply(&self, x: &[f32], operands: &mut Vec<V::Operand>, y: &mut Vec<f32>) {
        let stride = x.len().next_multiple_of(V::OPERANDS_PER_WORD);
        operands.resize(stride, bytemuck::Zeroable::zeroed());
        y.resize(self.bias.len(), 0.0);
        convert_rows::<V>(operands, stride, 1, |_| x);
        multiply(Left::rows(operands, stride), self.weights.panels(), Output::new(y, 1, 0, Addend::Bias(&self.bias)));
    }
}

enum Prepared<V> {
    Lookup {
        table: Vec<f32>,
        width: usize,
    },
    Dense(Linear<V>),
    /// `state` is the index of its state.
    Recurrent {
        cell: Cell,
        recurrent: Linear<V>,
        state: usize,
    },
    LayerNorm {
        weight: Vec<f32>,
        bias: Vec<f32>,
        epsilon: f32,
    },
    Relu,
}

#[derive(Clone)]
struct CpuChain<V: Simd> {
    stages: Arc<[Prepared<V>]>,
    /// The hidden state and the carry of each recurrent stage.
    states: Vec<(Vec<f32>, Vec<f32>)>,
    operands: Vec<V::Operand>,
    scratch: Vec<f32>,
}

impl<V: Simd> Cpu<V> {
    /// `None` for a model large enough to gain from the threads of the ordinary kernels.
    pub(super) fn prepare_chain(&self, stages: &[Stage]) -> Result<Option<Box<dyn Chain>>> {
        let bytes = |stage: &Stage| match stage {
            Stage::Dense { weight, .. } | Stage::Recurrent { weight_hh: weight, .. } => {
                weight.len() * size_of::<V::Operand>()
            }
            _ => 0,
        };
        if self.team.threads() > 1 && stages.iter().map(bytes).sum::<usize>() > SMALL_MODEL_BYTES {
            return Ok(None);
        }
        let copy = |buffer: &Buffer| read(buffer).map(|values| values.to_vec());
        let linear = |weight: &Buffer, bias: &Buffer| -> Result<Linear<V>> {
            let view = WeightView::whole(bias.len(), weight.len() / bias.len(), true);
            Ok(Linear { weights: Weights::of(&self.pool, &read(weight)?, view)?, bias: copy(bias)? })
        };
        let mut states = Vec::new();
        let prepare = |stage: &Stage| {
            Ok(match stage {
                Stage::Lookup { table, width, bias } => {
                    let (mut table, bias) = (copy(table)?, bias.as_ref().map(copy).transpose()?.unwrap_or_default());
                    table.iter_mut().zip(bias.iter().cycle()).for_each(|(value, bias)| *value += bias);
                    Prepared::Lookup { table, width: *width }
                }
                Stage::Dense { weight, bias } => Prepared::Dense(linear(weight, bias)?),
                Stage::Recurrent { cell, weight_hh, bias_hh, h, c } => {
                    states.push((copy(h)?, copy(c.as_ref().unwrap_or(h))?));
                    Prepared::Recurrent { cell: *cell, recurrent: linear(weight_hh, bias_hh)?, state: states.len() - 1 }
                }
                Stage::LayerNorm { weight, bias, epsilon } => {
                    Prepared::LayerNorm { weight: copy(weight)?, bias: copy(bias)?, epsilon: *epsilon }
                }
                Stage::Relu => Prepared::Relu,
            })
        };
        let stages = stages.iter().map(prepare).collect::<Result<_>>()?;
        Ok(Some(Box::new(CpuChain::<V> { stages, states, operands: Vec::new(), scratch: Vec::new() })))
    }
}

impl<V: Simd> Chain for CpuChain<V> {
    fn step(&mut self, id: u32, vector: &mut Vec<f32>) -> Result<()> {
        let _flush = FlushSubnormals::new();
        let Self { stages, states, operands, scratch } = self;
        for stage in stages.iter() {
            match stage {
                Prepared::Lookup { table, width } => {
                    let row = table.chunks_exact(*width).nth(id as usize);
                    require!(row.is_some(), "embedding", "id {id} is out of range");
                    row.unwrap_or_default().clone_into(vector);
                }
                Prepared::Dense(linear) => {
                    linear.apply(vector, operands, scratch);
                    std::mem::swap(vector, scratch);
                }
                Prepared::Recurrent { cell, recurrent, state } => {
                    let (hidden, carry) = &mut states[*state];
                    recurrent.apply(hidden, operands, scratch);
                    advance_row::<V>(*cell, [vector, scratch], carry, hidden);
                    vector.clone_from(hidden);
                }
                Prepared::LayerNorm { weight, bias, epsilon } => {
                    scratch.resize(vector.len(), 0.0);
                    normalize::<V>(vector, [weight, bias], *epsilon, [scratch, &mut [0.0; 2]]);
                    std::mem::swap(vector, scratch);
                }
                Prepared::Relu => vector.iter_mut().filter(|value| **value < 0.0).for_each(|value| *value = 0.0),
            }
        }
        Ok(())
    }

    fn fork(&self) -> Box<dyn Chain> {
        Box::new(self.clone())
    }
}
