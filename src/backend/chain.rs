//! Running a small model one token at a time. A step takes microseconds, less than making its tensors would, so a
//! back end may prepare the whole sequence of layers once.

use super::Buffer;
use super::recurrent::Cell;
use crate::error::Result;

/// One layer of a chain. It maps the vector of the stage before to its own; only the first is a look-up.
pub(crate) enum Stage {
    /// The token's row of `table` [tokens, width], plus `bias`.
    Lookup {
        table: Buffer,
        width: usize,
        bias: Option<Buffer>,
    },
    /// `weight` is [outputs, inputs].
    Dense {
        weight: Buffer,
        bias: Buffer,
    },
    /// A recurrent step, given its input products. `h` and `c` are the state to start from.
    Recurrent {
        cell: Cell,
        weight_hh: Buffer,
        bias_hh: Buffer,
        h: Buffer,
        c: Option<Buffer>,
    },
    LayerNorm {
        weight: Buffer,
        bias: Buffer,
        epsilon: f32,
    },
    Relu,
}

/// Stages with their state. It keeps the weights as they were when it was made.
pub(crate) trait Chain: Send + Sync {
    /// Reads one token and sets `output` to the last stage's vector.
    fn step(&mut self, id: u32, output: &mut Vec<f32>) -> Result<()>;
    /// A chain that goes on independently from the same state.
    fn fork(&self) -> Box<dyn Chain>;
}

impl Clone for Box<dyn Chain> {
    fn clone(&self) -> Self {
        self.fork()
    }
}

impl std::fmt::Debug for dyn Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Chain")
    }
}
