//! Weighted sums of a table's rows: the product of a sparse matrix and a dense one.

use super::Cpu;
use super::simd::{Simd, each_vector, prefetch_values, vectorized};
use super::storage::{read, read_bounded, write};
use crate::backend::Buffer;
use crate::backend::kernel::Bags;
use crate::error::Result;

/// Rows lie far apart, so each is asked for this many entries before its turn.
const AHEAD: usize = 4;

#[inline(always)]
fn add_scaled<V: Simd>(from: &[f32], weight: f32, to: &mut [f32]) {
    let weight = V::splat(weight);
    each_vector!(V, to.len(), |lanes| V::load(from, lanes).mul_add(weight, V::load(to, lanes)).store(to, lanes));
}

/// The place, id and weight of each entry that is not padding and whose id is `wanted`.
#[inline(always)]
fn entries(ids: &[u32], weights: &[f32], wanted: impl Fn(usize) -> bool) -> Vec<(u32, u32, f32)> {
    let (mut kept, mut count) = (vec![(0, 0, 0.0); ids.len()], 0);
    // Without a branch, which would be a guess.
    for (at, (&id, &weight)) in ids.iter().zip(weights).enumerate() {
        kept[count] = (at as u32, id, weight);
        count += usize::from((weight != 0.0) & wanted(id as usize));
    }
    kept.truncate(count);
    kept
}

impl<V: Simd> Cpu<V> {
    pub(super) fn sum_bags(&self, bags: &Bags, table: &Buffer, out: &Buffer) -> Result<()> {
        let &Bags { width, size, .. } = bags;
        let ids = read_bounded(&bags.ids, ("bags", "id"), table.len() / width, None)?;
        let (weights, table) = (read(&bags.weights)?, read(table)?);
        self.team.for_rows(ids.len() / size, ids.len() * width, [&mut write(out)?], |own, [out]| {
            let own = own.start * size..own.end * size;
            let entries = entries(&ids[own.clone()], &weights[own], |_| true);
            out.fill(0.0);
            vectorized!(V, {
                for (turn, &(at, id, weight)) in entries.iter().enumerate() {
                    if let Some(&(_, later, _)) = entries.get(turn + AHEAD) {
                        prefetch_values(table[later as usize * width..].as_ptr(), width);
                    }
                    let sum = &mut out[(at / size as u32) as usize * width..][..width];
                    add_scaled::<V>(&table[id as usize * width..][..width], weight, sum);
                }
            });
        })
    }

    /// Each worker owns some rows of the table, and picks the entries that name them.
    pub(super) fn spread_bags(&self, bags: &Bags, rows: &Buffer, table: &Buffer) -> Result<()> {
        let (&Bags { width, size, .. }, tokens) = (bags, table.len() / bags.width);
        let ids = read_bounded(&bags.ids, ("bags", "id"), tokens, None)?;
        let (weights, rows) = (read(&bags.weights)?, read(rows)?);
        self.team.for_rows(tokens, ids.len() * width, [&mut write(table)?], |own, [table]| {
            let entries = entries(&ids, &weights, |id| own.contains(&id));
            let start = |id: u32| (id as usize - own.start) * width;
            vectorized!(V, {
                for (turn, &(at, id, weight)) in entries.iter().enumerate() {
                    if let Some(&(_, later, _)) = entries.get(turn + AHEAD) {
                        prefetch_values(table[start(later)..].as_ptr(), width);
                    }
                    let row = &rows[(at / size as u32) as usize * width..][..width];
                    add_scaled::<V>(row, weight, &mut table[start(id)..][..width]);
                }
            });
        })
    }
}
