//! Bringing operands into the form that the register tile reads.
//!
//! The right operand is cut into panels of a few vectors' width, each stored word of depth after word of depth.
//! Panels differ in width by at most one vector, so that none is so narrow that it runs slowly.

use std::marker::PhantomData;
use std::ops::Range;

use crate::backend::cpu::simd::{Lanes, MAX_LANES, Simd, each_vector, vectorized};

/// Where the panels of a matrix lie.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct PanelLayout<V> {
    /// In operands.
    depth: usize,
    columns: usize,
    panels: usize,
    narrow_vectors: usize,
    wide_panels: usize,
    simd: PhantomData<V>,
}

impl<V: Simd> PanelLayout<V> {
    pub fn new(depth: usize, columns: usize) -> Self {
        let vectors = columns.div_ceil(V::LANES);
        let panels = vectors.div_ceil(V::TILE_VECTORS);
        let (narrow_vectors, wide_panels) = (vectors / panels.max(1), vectors % panels.max(1));
        Self { depth, columns, panels, narrow_vectors, wide_panels, simd: PhantomData }
    }

    pub fn panels(&self) -> usize {
        self.panels
    }

    /// The size of the packed matrix.
    pub fn words(&self) -> usize {
        self.columns.next_multiple_of(V::LANES) * self.depth_words()
    }

    fn depth_words(&self) -> usize {
        self.depth.div_ceil(V::OPERANDS_PER_WORD)
    }

    /// Counting the zeros that fill up the last vector.
    #[inline(always)]
    fn first_column(&self, panel: usize) -> usize {
        (panel * self.narrow_vectors + panel.min(self.wide_panels)) * V::LANES
    }

    #[inline(always)]
    pub fn columns_of(&self, panels: Range<usize>) -> Range<usize> {
        self.first_column(panels.start).min(self.columns)..self.first_column(panels.end).min(self.columns)
    }

    #[inline(always)]
    pub fn words_of(&self, panel: usize) -> Range<usize> {
        self.first_column(panel) * self.depth_words()..self.first_column(panel + 1) * self.depth_words()
    }

    pub fn over(self, words: &[f32]) -> Panels<'_, V> {
        Panels { words: &words[..self.words()], panels: (0, self.panels), depth: (0, self.depth_words()), layout: self }
    }

    /// Packs one panel into `out` from rows of the matrix: `row(k)` gives depth `k`, and maybe factors for it.
    pub fn pack_rows<'a>(&self, panel: usize, out: &mut [f32], row: impl Fn(usize) -> Row<'a>) {
        let columns = self.columns_of(panel..panel + 1);
        vectorized!(V, {
            for (word, out) in out.chunks_exact_mut(columns.len().next_multiple_of(V::LANES)).enumerate() {
                let depth = word * V::OPERANDS_PER_WORD;
                let (first, next) = (row(depth), (V::MIXED && depth + 1 < self.depth).then(|| row(depth + 1)));
                each_vector!(V, columns.len(), |lanes| {
                    let from = lanes.shifted(columns.start);
                    let next = if let Some(next) = &next { next.load(from) } else { V::zero() };
                    first.load::<V>(from).words_with(next).store(out, Lanes { count: V::LANES, ..lanes });
                });
            }
        });
    }

    /// Packs one panel into `out` from columns of the matrix, transposing squares of words in registers.
    pub fn pack_columns<'a>(&self, panel: usize, out: &mut [f32], column: impl Fn(usize) -> &'a [f32]) {
        let columns = self.columns_of(panel..panel + 1);
        let (width, depth_words) = (columns.len().next_multiple_of(V::LANES), self.depth_words());
        vectorized!(V, {
            for first in (0..columns.len()).step_by(V::LANES) {
                let mut sources = [&[][..]; MAX_LANES];
                for (source, index) in sources[..V::LANES].iter_mut().zip(columns.start + first..columns.end) {
                    *source = &column(index)[..self.depth];
                }
                for first_word in (0..depth_words).step_by(V::LANES) {
                    let mut square = [V::zero(); MAX_LANES];
                    for (words, source) in square[..V::LANES].iter_mut().zip(sources) {
                        *words = load_depth_words(source, first_word * V::OPERANDS_PER_WORD);
                    }
                    let square = transpose(square);
                    for (word, words) in (first_word..depth_words).zip(&square[..V::LANES]) {
                        words.store(out, Lanes { at: word * width + first, count: V::LANES });
                    }
                }
            }
        });
    }

    /// Packs the whole matrix, as [`Self::pack_rows`] does one panel.
    pub fn pack_all_rows<'o, 'a>(self, out: &'o mut [f32], row: impl Fn(usize) -> Row<'a>) -> Panels<'o, V> {
        (0..self.panels).for_each(|panel| self.pack_rows(panel, &mut out[self.words_of(panel)], &row));
        self.over(out)
    }

    /// Packs the whole matrix, as [`Self::pack_columns`] does one panel.
    pub fn pack_all_columns<'o, 'a>(self, out: &'o mut [f32], column: impl Fn(usize) -> &'a [f32]) -> Panels<'o, V> {
        (0..self.panels).for_each(|panel| self.pack_columns(panel, &mut out[self.words_of(panel)], &column));
        self.over(out)
    }
}

/// One vector of consecutive words from `values[at..]`, with zeros past the end.
#[inline(always)]
fn load_depth_words<V: Simd>(values: &[f32], at: usize) -> V {
    #[inline(always)]
    fn load<V: Simd>(values: &[f32], at: usize) -> V {
        V::load(values, Lanes { at: at.min(values.len()), count: values.len().saturating_sub(at).min(V::LANES) })
    }
    load::<V>(values, at).words_then(if V::MIXED { load(values, at + V::LANES) } else { V::zero() })
}

/// Transposes the first `LANES` vectors by perfect shuffles.
#[inline(always)]
fn transpose<V: Simd>(mut square: [V; MAX_LANES]) -> [V; MAX_LANES] {
    for _ in 0..V::LANES.ilog2() {
        let before = square;
        for pair in 0..V::LANES / 2 {
            (square[2 * pair], square[2 * pair + 1]) = before[pair].interleave(before[pair + V::LANES / 2]);
        }
    }
    square
}

/// Values, each times its factor if there are any.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Row<'a> {
    pub values: &'a [f32],
    pub factors: Option<&'a [f32]>,
}

impl<'a> From<&'a [f32]> for Row<'a> {
    #[inline(always)]
    fn from(values: &'a [f32]) -> Self {
        Self { values, factors: None }
    }
}

impl Row<'_> {
    #[inline(always)]
    fn load<V: Simd>(&self, lanes: Lanes) -> V {
        match self.factors {
            Some(factors) => V::load(self.values, lanes) * V::load(factors, lanes),
            None => V::load(self.values, lanes),
        }
    }

    /// Rounds the row to operands.
    #[inline(always)]
    pub fn convert<V: Simd>(&self, operands: &mut [V::Operand]) {
        each_vector!(V, self.values.len(), |lanes| self.load::<V>(lanes).store_operands(operands, lanes));
    }
}

/// The row stride for `len` values of `T`: whole cache lines, and an odd number of them, so that a column of
/// the matrix spreads over all sets of the cache.
pub(in crate::backend::cpu) fn row_stride<T>(len: usize) -> usize {
    let per_line = 64 / size_of::<T>();
    (len.div_ceil(per_line) | 1) * per_line
}

/// Converts `rows` rows for [`Left::rows`](super::Left::rows).
pub(in crate::backend::cpu) fn convert_rows<'a, V: Simd>(
    operands: &mut [V::Operand],
    stride: usize,
    rows: usize,
    row: impl Fn(usize) -> &'a [f32],
) {
    vectorized!(V, {
        for (index, operands) in operands.chunks_exact_mut(stride).take(rows).enumerate() {
            let values = row(index);
            Row::from(values).convert::<V>(operands);
            bytemuck::fill_zeroes(&mut operands[values.len()..values.len().next_multiple_of(V::OPERANDS_PER_WORD)]);
        }
    });
}

/// A packed right operand, or a block of one.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Panels<'a, V> {
    words: &'a [f32],
    layout: PanelLayout<V>,
    /// Start and end.
    panels: (usize, usize),
    /// Start and end, in words.
    depth: (usize, usize),
}

pub(super) struct Panel<'a> {
    pub words: &'a [f32],
    pub vectors: usize,
    pub first_column: usize,
    pub columns: usize,
}

impl<'a, V: Simd> Panels<'a, V> {
    /// Some panels of the whole matrix, over a range of depth that starts on a word.
    pub fn block(self, panels: Range<usize>, depth: Range<usize>) -> Self {
        let words = (depth.start / V::OPERANDS_PER_WORD, depth.end.div_ceil(V::OPERANDS_PER_WORD));
        Self { panels: (panels.start, panels.end), depth: words, ..self }
    }

    pub(super) fn count(&self) -> usize {
        self.panels.1 - self.panels.0
    }

    pub(super) fn columns(&self) -> usize {
        self.layout.columns_of(self.panels.0..self.panels.1).len()
    }

    /// In words.
    pub(super) fn depth(&self) -> usize {
        self.depth.1 - self.depth.0
    }

    #[inline(always)]
    pub(super) fn panel(&self, index: usize, words: Range<usize>) -> Panel<'a> {
        let panel = self.panels.0 + index;
        let columns = self.layout.columns_of(panel..panel + 1);
        let width = columns.len().next_multiple_of(V::LANES);
        Panel {
            words: &self.words[self.layout.words_of(panel)][(self.depth.0 + words.start) * width..]
                [..words.len() * width],
            vectors: width / V::LANES,
            first_column: columns.start - self.layout.first_column(self.panels.0),
            columns: columns.len(),
        }
    }

    /// Roughly where a panel's words from `word` on lie, wrapping round to the first panel; only for prefetching.
    #[inline(always)]
    pub(super) fn panel_address(&self, index: usize, word: usize) -> *const u8 {
        let panel = self.panels.0 + if index < self.count() { index } else { 0 };
        let width = self.layout.first_column(panel + 1) - self.layout.first_column(panel);
        self.words.as_ptr().wrapping_add(self.layout.words_of(panel).start + (self.depth.0 + word) * width).cast()
    }
}
