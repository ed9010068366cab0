//! Running a step over tiles of rows, with private sums per worker and one reduction at the end.

use std::ops::Range;
use std::sync::Mutex;

use crate::backend::comm::even_part;
use crate::backend::update::UpdateSlot;
use crate::backend::{Buffer, Device, RowPlan};
use crate::error::Result;
use crate::nn::Parameters;
use crate::tensor::{Gradients, Scatter, Tensor};

/// Each parameter's gradient starts on a cache line.
const SLOT_ALIGNMENT: usize = 16;
/// The summed loss and hits, which follow the gradients so that one reduction covers both.
pub(super) const SCORE_WORDS: usize = 2;

/// The gradients of all parameters in one flat buffer.
pub(crate) struct GradientSums {
    device: Device,
    variables: Vec<(Tensor, usize)>,
    /// How many of the variables are sparse. They come first, and only the total has room for them.
    sparse: usize,
    gradient_words: usize,
    /// The values that every tile reads.
    weights: usize,
    couples_rows: bool,
    /// At most this share of the rows is worked on at a time.
    pub parts: usize,
    /// One per worker; the first takes the total. The others are zero between steps.
    shards: Vec<Tensor>,
}

/// Where a worker adds what it computes.
pub(crate) struct Shard {
    pub gradients: Gradients,
    /// The summed loss, then the summed hits.
    pub scores: Tensor,
    /// This tile adds to the total itself, and no other follows it.
    pub is_last: bool,
}

impl GradientSums {
    pub fn new(parameters: &Parameters) -> Result<Self> {
        let (sparse, dense): (Vec<_>, Vec<_>) =
            parameters.trainable().partition(|(name, _)| parameters.is_sparse(name));
        let variables = sparse.iter().chain(&dense).map(|&(_, variable)| variable);
        Ok(Self { sparse: sparse.len(), couples_rows: parameters.couples_rows(), ..Self::of(parameters, variables)? })
    }

    /// Sums scores alone, for inference.
    pub fn without_gradients(parameters: &Parameters) -> Result<Self> {
        Self::of(parameters, std::iter::empty())
    }

    fn of<'a>(parameters: &Parameters, variables: impl Iterator<Item = &'a Tensor>) -> Result<Self> {
        let mut gradient_words = 0;
        let place = |variable: &Tensor| {
            let offset = gradient_words;
            gradient_words += variable.len().next_multiple_of(SLOT_ALIGNMENT);
            (variable.clone(), offset)
        };
        let (variables, device) = (variables.map(place).collect(), parameters.device().clone());
        let (shards, weights) =
            (vec![Tensor::zeros(&device, &[gradient_words + SCORE_WORDS])?], parameters.dense_count());
        Ok(Self { device, variables, sparse: 0, gradient_words, weights, couples_rows: false, parts: 1, shards })
    }

    /// The gradients, then the scores.
    pub fn flat(&self) -> &Tensor {
        &self.shards[0]
    }

    /// Each with the offset of its gradient.
    pub fn variables(&self) -> &[(Tensor, usize)] {
        &self.variables
    }

    pub fn gradients(&self) -> Buffer {
        self.shards[0].buffer().view(0, self.gradient_words)
    }

    pub fn scores(&self) -> Tensor {
        self.shards[0].view(self.gradient_words, &[SCORE_WORDS])
    }

    /// Matrices decay; biases and gains do not.
    pub fn update_slots(&self) -> Vec<UpdateSlot> {
        let slot = |(index, (variable, offset)): (usize, &(Tensor, usize))| UpdateSlot {
            weights: variable.buffer().clone(),
            offset: *offset,
            decays: variable.shape().len() > 1,
            is_sparse: index < self.sparse,
        };
        self.variables.iter().enumerate().map(slot).collect()
    }

    /// The place of a worker that has no others beside it.
    pub fn total(&self) -> Shard {
        self.shard(0, 0)
    }

    /// The gradients of the first `postponed` variables are not added yet.
    fn shard(&self, worker: usize, postponed: usize) -> Shard {
        let (flat, mut gradients) = (&self.shards[worker], Gradients::default());
        let left_out = self.shards[0].len() - flat.len();
        self.variables[..postponed].iter().for_each(|(variable, _)| gradients.postpone(variable));
        for (variable, offset) in &self.variables[postponed..] {
            gradients.collect_in(variable, flat.view(offset - left_out, variable.shape()));
        }
        Shard { gradients, scores: flat.view(self.gradient_words - left_out, &[SCORE_WORDS]), is_last: false }
    }

    pub fn plan(&self, rows: usize) -> RowPlan {
        let RowPlan { workers, tile_rows } = match self.couples_rows || rows == 0 {
            true => RowPlan { workers: 1, tile_rows: rows },
            false => self.device.backend().row_plan(rows, self.weights),
        };
        RowPlan { workers, tile_rows: tile_rows.min(rows.div_ceil(workers * self.parts)).max(1) }
    }

    /// Calls `tile` on ranges that cover `0..rows`, and adds what it sums to the total. Tiles go to workers by a
    /// fixed rule, so the order of every sum is fixed too.
    pub fn add_tiles(
        &mut self,
        rows: usize,
        tile: impl Fn(Range<usize>, &mut Shard) -> Result<()> + Sync,
    ) -> Result<()> {
        let RowPlan { workers, tile_rows } = self.plan(rows);
        let dense_start = self.variables.get(self.sparse).map_or(self.gradient_words, |(_, offset)| *offset);
        while self.shards.len() < workers {
            self.shards.push(Tensor::zeros(&self.device, &[self.shards[0].len() - dense_start])?);
        }
        let (backend, postponed) =
            (self.device.backend(), &self.variables[..if workers > 1 { self.sparse } else { 0 }]);
        let scatters: Vec<Mutex<Vec<(Tensor, Scatter)>>> = (0..workers).map(|_| Mutex::default()).collect();
        let outcome = backend.run_workers(workers, &|worker| {
            let (own, mut shard) = (even_part(&(0..rows), worker, workers), self.shard(worker, postponed.len()));
            // Replicas meet inside a model that couples rows, so each runs it equally often, even on no rows.
            let meets = self.couples_rows && self.device.replicas().count() > 1;
            let tiles = if meets { self.parts } else { own.len().div_ceil(tile_rows) };
            (0..tiles).try_for_each(|index| {
                shard.is_last = workers == 1 && index + 1 == tiles;
                tile(even_part(&own, index, tiles), &mut shard)
            })?;
            for (table, offset) in postponed {
                let with_total = |scatter| (self.shards[0].view(*offset, table.shape()), scatter);
                let waiting = shard.gradients.take_postponed(table).into_iter().map(with_total);
                scatters[worker].lock().expect("only this worker takes it").extend(waiting);
            }
            Ok(())
        });
        let mut scatters = scatters.into_iter().flat_map(|own| own.into_inner().unwrap_or_default());
        let outcome = outcome.and_then(|()| scatters.try_for_each(|(total, scatter)| scatter(&total)));
        let others: Vec<Buffer> = self.shards[1..workers].iter().map(|shard| shard.buffer().clone()).collect();
        backend.drain_into(&others, &self.shards[0].buffer().skip(dense_start))?;
        // A failed step must leave nothing behind for the next one.
        outcome.or_else(|error| self.clear().and(Err(error)))
    }

    pub fn clear(&self) -> Result<()> {
        self.device.backend().fill(self.shards[0].buffer(), 0.0)
    }
}
