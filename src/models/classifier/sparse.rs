//! A matrix of which each row lists its few entries.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use crate::backend::comm::Replicas;
use crate::error::Result;

/// Rows are made a block at a time in parallel, and stay in their blocks, which saves a copy of them all.
const BLOCK_ROWS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Entry {
    pub id: u32,
    pub weight: f32,
}

#[derive(Clone, Debug, Default)]
struct Block {
    ends: Arc<Vec<usize>>,
    entries: Arc<Vec<Entry>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Sparse(Vec<Block>);

impl Sparse {
    /// `fill` gets a row's number and an empty list for its entries.
    pub fn from_fn(rows: usize, fill: impl Fn(usize, &mut Vec<Entry>) + Sync) -> Self {
        let block = |(own, entries): &mut (Vec<Entry>, Vec<Entry>), index: usize| {
            entries.clear();
            let ends = (index * BLOCK_ROWS..rows.min((index + 1) * BLOCK_ROWS)).map(|row| {
                own.clear();
                fill(row, own);
                entries.extend_from_slice(own);
                entries.len()
            });
            Block { ends: Arc::new(ends.collect()), entries: Arc::new(entries.clone()) }
        };
        Self((0..rows.div_ceil(BLOCK_ROWS)).into_par_iter().map_init(Default::default, block).collect())
    }

    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * BLOCK_ROWS + last.ends.len())
    }

    pub fn row(&self, row: usize) -> &[Entry] {
        let (Block { ends, entries }, at) = (&self.0[row / BLOCK_ROWS], row % BLOCK_ROWS);
        &entries[at.checked_sub(1).map_or(0, |before| ends[before])..ends[at]]
    }

    /// The matrix of rank 0.
    pub fn shared(mut self, replicas: &Replicas) -> Result<Self> {
        self.0.resize(replicas.broadcast(vec![self.0.len()])?[0], Block::default());
        let share = |Block { ends, entries }| {
            let ends = replicas.broadcast(Arc::unwrap_or_clone(ends))?;
            Ok(Block { ends, entries: replicas.broadcast(Arc::unwrap_or_clone(entries))? })
        };
        self.0.into_iter().map(share).collect::<Result<_>>().map(Self)
    }
}
