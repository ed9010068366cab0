//! The register tile, and the loops that sweep it over operands that are already in shape.
//!
//! A tile is up to six rows by `TILE_VECTORS` vectors. Per word of depth it loads its vectors of the right operand
//! and broadcasts one word per row of the left. Each result is summed in order of depth, in blocks of `DEPTH_BLOCK`.

use std::marker::PhantomData;

use super::pack::Panels;
use crate::backend::cpu::CACHED_WEIGHT_BYTES;
use crate::backend::cpu::memory::Shared;
use crate::backend::cpu::simd::{Lanes, Simd, prefetch, prefetch_values, vectorized};

pub(in crate::backend::cpu) const TILE_ROWS: usize = 6;
/// Words of depth per pass, so that one panel stays in the second-level cache while all rows use it.
const DEPTH_BLOCK: usize = 512;

/// The left operand, read in place a word at a time.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Left<'a> {
    bytes: &'a [u8],
    row_stride: usize,
    depth_stride: usize,
}

impl<'a> Left<'a> {
    /// Rows `stride` operands apart. A row of odd depth in 16 bits must be followed by a finite operand.
    pub fn rows<T: bytemuck::Pod>(operands: &'a [T], stride: usize) -> Self {
        Self { bytes: bytemuck::cast_slice(operands), row_stride: stride * size_of::<T>(), depth_stride: 4 }
    }

    /// The transposed form: one word per row side by side, and words of depth `stride` apart.
    pub fn columns(words: &'a [f32], stride: usize) -> Self {
        Self { bytes: bytemuck::cast_slice(words), row_stride: 4, depth_stride: stride * 4 }
    }
}

/// What the product is added to.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) enum Addend<'a> {
    Nothing,
    /// The same values for every row.
    Bias(&'a [f32]),
    /// What the output holds.
    Output,
}

impl Addend<'_> {
    pub fn output_if(accumulate: bool) -> Self {
        if accumulate { Self::Output } else { Self::Nothing }
    }
}

/// Where `addend + product * factors` goes.
pub(in crate::backend::cpu) struct Output<'a> {
    values: Shared<'a, f32>,
    start: usize,
    rows: usize,
    stride: usize,
    addend: Addend<'a>,
    /// With their row stride.
    factors: Option<(&'a [f32], usize)>,
    upcoming: &'a [u8],
    exclusive: PhantomData<&'a mut [f32]>,
}

impl<'a> Output<'a> {
    pub fn new(values: &'a mut [f32], rows: usize, stride: usize, addend: Addend<'a>) -> Self {
        // SAFETY: the whole slice is borrowed exclusively.
        unsafe { Self::within(Shared::new(values), 0, rows, stride, addend) }
    }

    /// # Safety
    /// Nothing else touches the product's columns of these rows, counted from `start`, while this lives.
    pub unsafe fn within(
        values: Shared<'a, f32>,
        start: usize,
        rows: usize,
        stride: usize,
        addend: Addend<'a>,
    ) -> Self {
        Self { values, start, rows, stride, addend, factors: None, upcoming: &[], exclusive: PhantomData }
    }

    pub fn scaled_by(self, factors: Option<(&'a [f32], usize)>) -> Self {
        Self { factors, ..self }
    }

    /// Fetches `upcoming` into the cache bit by bit during the product, unless the weights need fetching themselves.
    pub fn fetching<T: bytemuck::Pod>(self, upcoming: &'a [T]) -> Self {
        Self { upcoming: bytemuck::cast_slice(upcoming), ..self }
    }
}

/// One tile's addresses. Left strides are in bytes, the others in values; a null addend or factor is absent.
struct Tile {
    left: *const u8,
    left_row_stride: usize,
    left_depth_stride: usize,
    right: *const f32,
    depth: usize,
    output: *mut f32,
    output_stride: usize,
    addend: *const f32,
    addend_stride: usize,
    factors: *const f32,
    factor_stride: usize,
    /// How many lanes of the last vector are real columns.
    last_lanes: usize,
    /// Fetched into the cache meanwhile, this many bytes per word of depth.
    upcoming: *const u8,
    upcoming_pace: usize,
}

/// Multiplies `left` by `right` into `output`, on the calling thread.
pub(in crate::backend::cpu) fn multiply<V: Simd>(left: Left, right: Panels<V>, output: Output) {
    let (rows, columns, depth) = (output.rows, right.columns(), right.depth());
    if rows == 0 || columns == 0 {
        return;
    }
    let extent = |stride: usize| (rows - 1) * stride + columns;
    assert!(depth > 0 && (rows - 1) * left.row_stride + (depth - 1) * left.depth_stride + 4 <= left.bytes.len());
    let values = output.values.address(output.start, extent(output.stride));
    let (factors, factor_stride) = match output.factors {
        Some((factors, stride)) => (factors[..extent(stride)].as_ptr(), stride),
        None => (std::ptr::null(), 0),
    };
    let offset = |base: *const f32, by: usize| if base.is_null() { base } else { base.wrapping_add(by) };
    let strips = rows.div_ceil(TILE_ROWS);
    let (short_rows, tall_strips) = (rows / strips, rows % strips);
    let block = depth.div_ceil(depth.div_ceil(DEPTH_BLOCK));
    let fetches_panels = output.upcoming.is_empty() || 4 * depth * columns > CACHED_WEIGHT_BYTES;
    let (mut upcoming, pace) =
        (output.upcoming.as_ptr(), output.upcoming.len().div_ceil(strips * right.count() * depth));

    for first_word in (0..depth).step_by(block) {
        let (addend, addend_stride) = match if first_word == 0 { output.addend } else { Addend::Output } {
            Addend::Nothing => (std::ptr::null(), 0),
            Addend::Bias(bias) => (bias[..columns].as_ptr(), 0),
            Addend::Output => (values.cast_const(), output.stride),
        };
        let words = first_word..(first_word + block).min(depth);
        for index in 0..right.count() {
            let panel = right.panel(index, words.clone());
            let next = right.panel_address(index + 1, first_word);
            let mut row = 0;
            let upcoming_pace = if fetches_panels { (panel.vectors * V::LANES * 4).div_ceil(strips) } else { pace };
            upcoming = if fetches_panels { next } else { upcoming };
            for strip in 0..strips {
                let height = short_rows + usize::from(strip < tall_strips);
                let tile = Tile {
                    left: left.bytes.as_ptr().wrapping_add(row * left.row_stride + first_word * left.depth_stride),
                    left_row_stride: left.row_stride,
                    left_depth_stride: left.depth_stride,
                    right: panel.words.as_ptr(),
                    depth: words.len(),
                    output: values.wrapping_add(row * output.stride + panel.first_column),
                    output_stride: output.stride,
                    addend: offset(addend, row * addend_stride + panel.first_column),
                    addend_stride,
                    factors: offset(factors, row * factor_stride + panel.first_column),
                    factor_stride,
                    last_lanes: panel.columns - (panel.vectors - 1) * V::LANES,
                    upcoming,
                    upcoming_pace,
                };
                // SAFETY: the tile lies within the extents checked above, and `output` is exclusive.
                unsafe { tile_function::<V>(height, panel.vectors)(&tile) };
                (row, upcoming) = (row + height, upcoming.wrapping_add(upcoming_pace * words.len()));
            }
        }
    }
}

fn tile_function<V: Simd>(rows: usize, vectors: usize) -> unsafe fn(&Tile) {
    fn of_width<V: Simd, const VECTORS: usize>(rows: usize) -> unsafe fn(&Tile) {
        match rows {
            1 => run_tile::<V, 1, VECTORS>,
            2 => run_tile::<V, 2, VECTORS>,
            3 => run_tile::<V, 3, VECTORS>,
            4 => run_tile::<V, 4, VECTORS>,
            5 => run_tile::<V, 5, VECTORS>,
            _ => run_tile::<V, TILE_ROWS, VECTORS>,
        }
    }
    match vectors {
        1 => of_width::<V, 1>(rows),
        3 if const { V::TILE_VECTORS >= 3 } => of_width::<V, 3>(rows),
        4 if const { V::TILE_VECTORS >= 4 } => of_width::<V, 4>(rows),
        _ => of_width::<V, 2>(rows),
    }
}

/// # Safety
/// The tile's addresses are valid for `ROWS` rows, `VECTORS` vectors (the last cut to `last_lanes`) and its depth.
unsafe fn run_tile<V: Simd, const ROWS: usize, const VECTORS: usize>(tile: &Tile) {
    vectorized!(V, {
        let mut sums = [[V::zero(); VECTORS]; ROWS];
        for row in 0..ROWS {
            prefetch_values(tile.output.wrapping_add(row * tile.output_stride), VECTORS * V::LANES);
        }
        let (mut left, mut right, mut upcoming) = (tile.left, tile.right.cast::<[V; VECTORS]>(), tile.upcoming);
        for _ in 0..tile.depth {
            // SAFETY: within the panel, by the caller's promise.
            let columns = unsafe { right.read_unaligned() };
            prefetch(upcoming);
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: within the left operand, by the caller's promise.
                let word = V::splat(unsafe { left.add(row * tile.left_row_stride).cast::<f32>().read_unaligned() });
                for vector in 0..VECTORS {
                    sums[vector] = sums[vector].add_dot(word, columns[vector]);
                }
            }
            (left, right) = (left.wrapping_add(tile.left_depth_stride), right.wrapping_add(1));
            upcoming = upcoming.wrapping_add(tile.upcoming_pace);
        }
        // SAFETY: passed on from the caller.
        unsafe {
            match tile.last_lanes == V::LANES {
                true => finish_tile(tile, sums, V::LANES),
                false => finish_tile(tile, sums, tile.last_lanes.min(V::LANES - 1)),
            }
        }
    })
}

/// # Safety
/// As for [`run_tile`].
#[inline(always)]
unsafe fn finish_tile<V: Simd, const ROWS: usize, const VECTORS: usize>(
    tile: &Tile,
    mut sums: [[V; VECTORS]; ROWS],
    last_lanes: usize,
) {
    let columns = (VECTORS - 1) * V::LANES + last_lanes;
    let Tile { output, output_stride, addend, addend_stride, factors, factor_stride, .. } = *tile;
    // Spelled out per row and vector so that the sums stay in registers.
    macro_rules! each_sum {
        (|$sum:ident, $row:ident, $lanes:ident| $body:expr) => {
            for $row in 0..ROWS {
                for vector in 0..VECTORS {
                    let count = if vector + 1 == VECTORS { last_lanes } else { V::LANES };
                    let ($sum, $lanes) = (&mut sums[$row][vector], Lanes { at: vector * V::LANES, count });
                    // SAFETY: each row of the output, addend and factors has `columns` values.
                    unsafe { $body };
                }
            }
        };
    }
    use std::slice::{from_raw_parts, from_raw_parts_mut};
    if !factors.is_null() {
        each_sum!(
            |sum, row, lanes| *sum = *sum * V::load(from_raw_parts(factors.add(row * factor_stride), columns), lanes)
        );
    }
    if !addend.is_null() {
        each_sum!(
            |sum, row, lanes| *sum = *sum + V::load(from_raw_parts(addend.add(row * addend_stride), columns), lanes)
        );
    }
    each_sum!(|sum, row, lanes| sum.store(from_raw_parts_mut(output.add(row * output_stride), columns), lanes));
}
