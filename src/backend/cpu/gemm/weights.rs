//! Weights packed once per update, by all the threads that are waiting for them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::pack::{PanelLayout, Panels};
use crate::backend::cpu::memory::{Block, Pool};
use crate::backend::cpu::simd::Simd;
use crate::backend::cpu::storage::Reading;
use crate::backend::cpu::team::wait_until;
use crate::error::Result;

/// Some rows of a weight matrix as a right operand: `blocks` runs of `rows` rows, `block_stride` rows apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::backend::cpu) struct WeightView {
    /// The length of the matrix's rows.
    pub width: usize,
    pub first_row: usize,
    pub rows: usize,
    pub blocks: usize,
    pub block_stride: usize,
    /// The rows become the operand's columns, not its depth.
    pub transposed: bool,
}

impl WeightView {
    pub fn whole(rows: usize, width: usize, transposed: bool) -> Self {
        Self { width, first_row: 0, rows, blocks: 1, block_stride: 0, transposed }
    }

    fn layout<V: Simd>(&self) -> PanelLayout<V> {
        let rows = self.rows * self.blocks;
        if self.transposed { PanelLayout::new(self.width, rows) } else { PanelLayout::new(rows, self.width) }
    }

    #[inline(always)]
    fn row<'a>(&self, matrix: &'a [f32], index: usize) -> &'a [f32] {
        let in_one_run = self.blocks == 1 || self.block_stride == self.rows;
        let row = if in_one_run { index } else { index / self.rows * self.block_stride + index % self.rows };
        &matrix[(self.first_row + row) * self.width..][..self.width]
    }
}

pub(in crate::backend::cpu) struct PackedWeights {
    words: Block<f32>,
    claimed_panels: AtomicUsize,
    finished_panels: AtomicUsize,
}

/// Packed weights that are complete.
pub(in crate::backend::cpu) struct Weights<V> {
    packed: Arc<PackedWeights>,
    layout: PanelLayout<V>,
}

impl<V: Simd> Weights<V> {
    pub fn of(pool: &Arc<Pool>, matrix: &Reading, view: WeightView) -> Result<Self> {
        let layout = view.layout::<V>();
        let empty = || {
            Ok(PackedWeights { words: pool.take(layout.words())?, claimed_panels: 0.into(), finished_panels: 0.into() })
        };
        let packed = matrix.packed(view, empty)?;
        let is_complete = || packed.finished_panels.load(Acquire) == layout.panels();
        let claim = || Some(packed.claimed_panels.fetch_add(1, Relaxed)).filter(|&panel| panel < layout.panels());
        if !is_complete() {
            let matrix = &matrix[..];
            for panel in std::iter::from_fn(claim) {
                let words = layout.words_of(panel);
                // SAFETY: a panel is claimed once, and nobody reads before all are finished.
                let out = unsafe { packed.words.shared().part_mut(words.start, words.len()) };
                match view.transposed {
                    true => layout.pack_columns(panel, out, |index| view.row(matrix, index)),
                    false => layout.pack_rows(panel, out, |index| view.row(matrix, index).into()),
                }
                packed.finished_panels.fetch_add(1, Release);
            }
            wait_until(is_complete);
        }
        Ok(Self { packed, layout })
    }

    pub fn panels(&self) -> Panels<'_, V> {
        self.layout.over(&self.packed.words)
    }
}
