//! The memory behind a CPU buffer, lent to kernels as slices with Rust's borrowing rule checked at run time.

use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use smallvec::SmallVec;

use super::gemm::{PackedWeights, WeightView};
use super::lock;
use super::memory::Block;
use crate::backend::Buffer;
use crate::error::{Result, require};

pub(super) struct Storage {
    words: Block<f32>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The ranges on loan, and whether for writing.
    loans: SmallVec<[(Range<usize>, bool); 2]>,
    /// Repacked copies by buffer offset and view. Any write drops them.
    packed: Vec<((usize, WeightView), Arc<PackedWeights>)>,
}

impl Storage {
    pub fn buffer(words: Block<f32>, len: usize) -> Buffer {
        Buffer::new(Self { words, state: Mutex::default() }, len)
    }
}

/// A buffer's values, readable, and writable if `WRITES`, until this is dropped.
pub(super) struct Loan<'a, T, const WRITES: bool> {
    storage: &'a Storage,
    range: Range<usize>,
    element: std::marker::PhantomData<T>,
}

pub(super) type Reading<'a, T = f32> = Loan<'a, T, false>;
pub(super) type Writing<'a, T = f32> = Loan<'a, T, true>;

impl<'a, T, const WRITES: bool> Loan<'a, T, WRITES> {
    fn new(buffer: &'a Buffer) -> Result<Self> {
        let (storage, range) = (buffer.allocation::<Storage>(), buffer.offset()..buffer.offset() + buffer.len());
        let mut state = lock(&storage.state);
        let overlaps = |other: &Range<usize>| other.start.max(range.start) < other.end.min(range.end);
        let is_free = !state.loans.iter().any(|(other, writes)| (WRITES || *writes) && overlaps(other));
        require!(is_free, "access", "a tensor cannot be written while this or another thread reads it");
        state.loans.push((range.clone(), WRITES));
        if WRITES {
            state.packed.clear();
        }
        Ok(Self { storage, range, element: std::marker::PhantomData })
    }
}

impl Reading<'_> {
    /// The packed form of `view`, shared by all who ask until the storage is next written.
    pub fn packed(&self, view: WeightView, new: impl FnOnce() -> Result<PackedWeights>) -> Result<Arc<PackedWeights>> {
        let (mut state, key) = (lock(&self.storage.state), (self.range.start, view));
        if let Some((_, packed)) = state.packed.iter().find(|(own, _)| *own == key) {
            return Ok(packed.clone());
        }
        let packed = Arc::new(new()?);
        state.packed.push((key, packed.clone()));
        Ok(packed)
    }
}

impl<T: Pod, const WRITES: bool> Deref for Loan<'_, T, WRITES> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the loan is on record, so no writer overlaps it.
        bytemuck::cast_slice(unsafe { self.storage.words.shared().part(self.range.start, self.range.len()) })
    }
}

impl<T: Pod> DerefMut for Writing<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the loan is on record as a write, so no other loan overlaps it.
        bytemuck::cast_slice_mut(unsafe { self.storage.words.shared().part_mut(self.range.start, self.range.len()) })
    }
}

impl<T, const WRITES: bool> Drop for Loan<'_, T, WRITES> {
    fn drop(&mut self) {
        let loans = &mut lock(&self.storage.state).loans;
        if let Some(at) = loans.iter().position(|(range, writes)| *range == self.range && *writes == WRITES) {
            loans.swap_remove(at);
        }
    }
}

pub(super) fn read(buffer: &Buffer) -> Result<Reading<'_>> {
    Loan::new(buffer)
}

pub(super) fn read_ids(buffer: &Buffer) -> Result<Reading<'_, u32>> {
    Loan::new(buffer)
}

pub(super) fn write(buffer: &Buffer) -> Result<Writing<'_>> {
    Loan::new(buffer)
}

pub(super) fn read_optional(buffer: Option<&Buffer>) -> Result<Option<Reading<'_>>> {
    buffer.map(read).transpose()
}

pub(super) fn write_optional(buffer: Option<&Buffer>) -> Result<Option<Writing<'_>>> {
    buffer.map(write).transpose()
}

/// Whether two buffers start at the same address.
pub(super) fn same_start(a: &Buffer, b: &Buffer) -> bool {
    std::ptr::eq(a.allocation::<Storage>(), b.allocation::<Storage>()) && a.offset() == b.offset()
}

/// Reads ids that must each be below `limit`, or equal to `exempt`.
pub(super) fn read_bounded<'a>(
    buffer: &'a Buffer,
    (op, what): (&'static str, &str),
    limit: usize,
    exempt: Option<u32>,
) -> Result<Reading<'a, u32>> {
    let ids = read_ids(buffer)?;
    let stray = ids.iter().find(|&&id| id as usize >= limit && Some(id) != exempt);
    require!(stray.is_none(), op, "{what} {} is out of range: it must be below {limit}", stray.unwrap_or(&0));
    Ok(ids)
}
