//! Matrix products. Workers take disjoint blocks of the result, so their number never changes a sum.

mod kernel;
mod pack;
mod weights;

use std::ops::Range;

pub(super) use kernel::{Addend, Left, Output, TILE_ROWS, multiply};
pub(super) use pack::{PanelLayout, Panels, Row, convert_rows, row_stride};
pub(super) use weights::{PackedWeights, WeightView, Weights};

use super::Cpu;
use super::memory::Shared;
use super::simd::{Lanes, Simd, each_vector, vectorized};
use super::storage::{read, read_optional, write};
use super::team::share;
use crate::backend::kernel::Gemm;
use crate::error::Result;

/// The fewest multiply-adds that are worth a thread.
pub(super) const PRODUCTS_PER_WORKER: usize = 1 << 19;
/// The sizes of the blocks that are packed at a time; together they take half a megabyte.
const DEPTH_WORDS: usize = 256;
const COLUMNS: usize = 384;
const ROWS: usize = 24 * TILE_ROWS;

fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..(start + size).min(range.end))
}

impl<V: Simd> Cpu<V> {
    pub(super) fn matrix_product(&self, args: &Gemm) -> Result<()> {
        let &Gemm { m, n, k, .. } = args;
        let (a, b, bias, mut c) = (read(args.a)?, read(args.b)?, read_optional(args.bias)?, write(args.c)?);
        if c.is_empty() || k == 0 {
            for row in c.chunks_exact_mut(n.max(1)).filter(|_| !args.accumulate) {
                match &bias {
                    Some(bias) => row.copy_from_slice(bias),
                    None => row.fill(0.0),
                }
            }
            return Ok(());
        }
        let (c, whole) = (Shared::new(&mut c), PanelLayout::<V>::new(k, n));
        // A product with few rows takes as long as reading `b`, which costs about as much as one tile's rows.
        let workers = self.team.workers_for(m.max(TILE_ROWS).saturating_mul(n * k), PRODUCTS_PER_WORKER);
        let column_parts = if n > m { workers.min(whole.panels()) } else { 1 };
        let row_parts = (workers / column_parts).min(m.div_ceil(TILE_ROWS));

        self.team.run(row_parts * column_parts, &|worker| {
            let view = if args.b_transposed { WeightView::whole(n, k, true) } else { WeightView::whole(k, n, false) };
            let weights = args.b_is_weight.then(|| Weights::<V>::of(&self.pool, &b, view)).transpose()?;
            let depth_block = (DEPTH_WORDS * V::OPERANDS_PER_WORD).min(k);
            let panel_block = COLUMNS / (V::TILE_VECTORS * V::LANES);
            let right_words =
                if weights.is_some() { 0 } else { PanelLayout::<V>::new(depth_block, COLUMNS.min(n)).words() };
            let mut right_words = self.pool.take::<f32>(right_words)?;
            let mut left_words = self.pool.take(left_words::<V>([ROWS.min(m), depth_block], args.a_transposed))?;

            for panels in blocks(share(whole.panels(), worker % column_parts, column_parts), panel_block) {
                let columns = whole.columns_of(panels.clone());
                for depth in blocks(0..k, depth_block) {
                    let right = match &weights {
                        Some(weights) => weights.panels().block(panels.clone(), depth.clone()),
                        None => pack_right(args, &b, &depth, &columns, &mut right_words),
                    };
                    let addend = match &bias {
                        Some(bias) if depth.start == 0 => Addend::Bias(&bias[columns.clone()]),
                        _ => Addend::output_if(args.accumulate || depth.start > 0),
                    };
                    for rows in blocks(share(m, worker / column_parts, row_parts), ROWS) {
                        let lines = match args.a_transposed {
                            true => (&a[depth.start * m + rows.start..], m),
                            false => (&a[rows.start * k + depth.start..], k),
                        };
                        let left =
                            prepare_left::<V>(lines, [rows.len(), depth.len()], args.a_transposed, &mut left_words);
                        // SAFETY: no other worker has both these rows and these columns.
                        let output =
                            unsafe { Output::within(c, rows.start * n + columns.start, rows.len(), n, addend) };
                        multiply(left, right, output);
                    }
                }
            }
            Ok(())
        })
    }
}

fn pack_right<'a, V: Simd>(
    args: &Gemm,
    b: &[f32],
    depth: &Range<usize>,
    columns: &Range<usize>,
    words: &'a mut [f32],
) -> Panels<'a, V> {
    let layout = PanelLayout::new(depth.len(), columns.len());
    if !args.b_transposed {
        return layout.pack_all_rows(words, |row| b[(depth.start + row) * args.n..][columns.clone()].into());
    }
    layout.pack_all_columns(words, |index| &b[(columns.start + index) * args.k..][depth.clone()])
}

/// The scratch space that [`prepare_left`] needs.
pub(super) fn left_words<V: Simd>([rows, depth]: [usize; 2], transposed: bool) -> usize {
    let depth_words = depth.div_ceil(V::OPERANDS_PER_WORD);
    match transposed {
        true => depth_words * row_stride::<f32>(rows),
        false if V::MIXED => rows * row_stride::<f32>(depth_words),
        false => 0,
    }
}

/// The left operand that starts at `a[0]`, whose lines are `line` values apart.
pub(super) fn prepare_left<'a, V: Simd>(
    (a, line): (&'a [f32], usize),
    [rows, depth]: [usize; 2],
    transposed: bool,
    words: &'a mut [f32],
) -> Left<'a> {
    if transposed {
        let stride = row_stride::<f32>(rows);
        vectorized!(V, {
            for (at, words) in (0..depth).step_by(V::OPERANDS_PER_WORD).zip(words.chunks_exact_mut(stride)) {
                each_vector!(V, rows, |lanes| {
                    let from = lanes.shifted(at * line);
                    let next = if V::MIXED && at + 1 < depth { V::load(a, from.shifted(line)) } else { V::zero() };
                    V::load(a, from).words_with(next).store(words, Lanes { count: V::LANES, ..lanes });
                });
            }
        });
        Left::columns(words, stride)
    } else if V::MIXED {
        let (operands, stride) = (bytemuck::cast_slice_mut(words), row_stride::<V::Operand>(depth));
        convert_rows::<V>(operands, stride, rows, |row| &a[row * line..][..depth]);
        Left::rows(operands, stride)
    } else {
        Left::rows(a, line)
    }
}
