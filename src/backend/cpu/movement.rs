//! Kernels that copy, gather and add up memory.

use super::Cpu;
use super::memory::Shared;
use super::simd::{Simd, each_vector, vectorized};
use super::storage::{read, read_bounded, same_start, write};
use super::team::{VALUES_PER_WORKER, share};
use crate::backend::Buffer;
use crate::backend::kernel::{MAX_RANK, StridedCopy};
use crate::error::Result;

#[inline(always)]
fn add<V: Simd>(from: &[f32], to: &mut [f32]) {
    each_vector!(V, to.len(), |lanes| V::load(from, lanes).add_to(to, lanes));
}

impl<V: Simd> Cpu<V> {
    pub(super) fn copy_strided(&self, layout: &StridedCopy, from: &Buffer, to: &Buffer) -> Result<()> {
        const LAST: usize = MAX_RANK - 1;
        let &StridedCopy { dims, from_strides, to_strides, accumulate } = layout;
        let count: usize = dims.iter().product();
        if count == 0 || (same_start(from, to) && from_strides == to_strides && !accumulate) {
            return Ok(());
        }
        let extent =
            |strides: [usize; MAX_RANK]| 1 + (0..MAX_RANK).map(|axis| (dims[axis] - 1) * strides[axis]).sum::<usize>();
        let (from, to) = (from.view(0, extent(from_strides)), to.view(0, extent(to_strides)));
        let (from, mut to) = (read(&from)?, write(&to)?);
        let (from, to) = (&from[..], Shared::new(&mut to));
        let workers = self.team.workers_for(count, VALUES_PER_WORKER);
        self.team.run(workers, &|worker| {
            let own = share(count, worker, workers);
            let (mut index, mut rest) = ([0; MAX_RANK], own.start);
            for axis in (0..MAX_RANK).rev() {
                (index[axis], rest) = (rest % dims[axis], rest / dims[axis]);
            }
            let mut left = own.len();
            vectorized!(V, {
                while left > 0 {
                    let start =
                        |strides: [usize; MAX_RANK]| (0..MAX_RANK).map(|axis| index[axis] * strides[axis]).sum();
                    let (source, target): (usize, usize) = (start(from_strides), start(to_strides));
                    let len = left.min(dims[LAST] - index[LAST]);
                    if (from_strides[LAST], to_strides[LAST]) == (1, 1) {
                        // SAFETY: no two indices share a destination, and the workers' indices are disjoint.
                        let (from, to) = (&from[source..][..len], unsafe { to.part_mut(target, len) });
                        if accumulate { add::<V>(from, to) } else { to.copy_from_slice(from) }
                    } else if (from_strides[LAST], to_strides[LAST], accumulate) == (0, 1, false) {
                        // SAFETY: as above.
                        unsafe { to.part_mut(target, len) }.fill(from[source]);
                    } else {
                        for at in 0..len {
                            // SAFETY: as above.
                            let to = unsafe { &mut to.part_mut(target + at * to_strides[LAST], 1)[0] };
                            let value = from[source + at * from_strides[LAST]];
                            *to = if accumulate { *to + value } else { value };
                        }
                    }
                    left -= len;
                    index[LAST] = 0;
                    for axis in (0..LAST).rev() {
                        index[axis] += 1;
                        if index[axis] < dims[axis] {
                            break;
                        }
                        index[axis] = 0;
                    }
                }
            });
            Ok(())
        })
    }

    pub(super) fn drain(&self, parts: &[Buffer], total: &Buffer) -> Result<()> {
        /// Values of the total that stay in the first-level cache while all parts are added.
        const BLOCK: usize = 2048;
        let mut parts = parts.iter().map(write).collect::<Result<Vec<_>>>()?;
        let parts: Vec<_> = parts.iter_mut().map(|part| Shared::new(part)).collect();
        self.team.for_rows(total.len(), total.len() * parts.len(), [&mut write(total)?], |range, [total]| {
            vectorized!(V, {
                for (start, total) in range.step_by(BLOCK).zip(total.chunks_mut(BLOCK)) {
                    for part in &parts {
                        // SAFETY: the workers' ranges are disjoint.
                        let part = unsafe { part.part_mut(start, total.len()) };
                        add::<V>(part, total);
                        part.fill(0.0);
                    }
                }
            });
        })
    }

    pub(super) fn gather(&self, width: usize, table: &Buffer, ids: &Buffer, out: &Buffer) -> Result<()> {
        let (ids, table) = (read_bounded(ids, ("embedding", "id"), table.len() / width, None)?, read(table)?);
        self.team.for_rows(ids.len(), out.len(), [&mut write(out)?], |rows, [out]| {
            for (&id, out) in ids[rows].iter().zip(out.chunks_exact_mut(width)) {
                out.copy_from_slice(&table[id as usize * width..][..width]);
            }
        })
    }

    /// Each worker owns some rows of the table, and picks the ids that name them.
    pub(super) fn scatter_add(&self, width: usize, rows: &Buffer, ids: &Buffer, table: &Buffer) -> Result<()> {
        let tokens = table.len() / width;
        let (ids, rows) = (read_bounded(ids, ("embedding", "id"), tokens, None)?, read(rows)?);
        self.team.for_rows(tokens, rows.len(), [&mut write(table)?], |own, [table]| {
            vectorized!(V, {
                for (&id, row) in ids.iter().zip(rows.chunks_exact(width)) {
                    if own.contains(&(id as usize)) {
                        add::<V>(row, &mut table[(id as usize - own.start) * width..][..width]);
                    }
                }
            });
        })
    }
}
