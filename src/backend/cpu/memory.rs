//! Pooled host memory. A step asks for the same sizes as the one before, so it gets back blocks that are still in cache.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};

use super::{lock, team};
use crate::backend::MemoryUse;
use crate::error::{Error, Result};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
/// Smaller blocks are cut from shared mappings of this size, so that they too lie in huge pages.
const SLAB: usize = 2 * HUGE_PAGE;
/// Use below this is taken to fit, which spares small jobs a look at the system's memory.
const SURELY_AVAILABLE: u64 = 32 << 20;

/// Bytes of a mapping that no other extent covers.
struct Extent {
    mapping: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

impl Extent {
    fn map(len: usize) -> std::io::Result<Self> {
        let mapping = MmapMut::map_anon(len + HUGE_PAGE)?;
        // Only a hint: without huge pages all works, a little more slowly.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Ok(Self { start: mapping.as_ptr().align_offset(HUGE_PAGE), mapping: Arc::new(mapping.into()), len })
    }

    fn split_off_front(&mut self, len: usize) -> Self {
        let front = Self { mapping: self.mapping.clone(), start: self.start, len };
        (self.start, self.len) = (self.start + len, self.len - len);
        front
    }
}

/// One worker's free memory.
#[derive(Default)]
struct Shelf {
    by_size: BTreeMap<usize, Vec<Extent>>,
    slab: Option<Extent>,
}

pub(super) struct Pool {
    shelves: Vec<Mutex<Shelf>>,
    used: AtomicU64,
    peak: AtomicU64,
    /// Bytes in free blocks that have a mapping to themselves.
    idle: AtomicU64,
    limit: OnceLock<u64>,
}

/// Rounds up by at most an eighth, so that nearly equal requests share blocks.
fn size_class(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).max(CACHE_LINE))
}

fn available_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let caps = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    #[cfg(unix)]
    let caps = caps
        .into_iter()
        .chain([rlimit::Resource::AS, rlimit::Resource::DATA].into_iter().flat_map(|resource| resource.get_soft()));
    // A system that reports nothing is not held to it.
    [system.available_memory()].into_iter().chain(caps).filter(|&bytes| bytes > 0).min().unwrap_or(u64::MAX)
}

impl Pool {
    pub fn new(workers: usize) -> Arc<Self> {
        let shelves = (0..workers).map(|_| Mutex::default()).collect();
        Arc::new(Self { shelves, used: 0.into(), peak: 0.into(), idle: 0.into(), limit: OnceLock::new() })
    }

    pub fn usage(&self) -> MemoryUse {
        MemoryUse { used: self.used.load(Relaxed), peak: self.peak.load(Relaxed), limit: self.limit() }
    }

    fn limit(&self) -> u64 {
        *self.limit.get_or_init(|| available_memory().saturating_add(self.used.load(Relaxed)))
    }

    /// `len` values of unspecified content, starting on a cache line.
    pub fn take<T: Pod>(self: &Arc<Self>, len: usize) -> Result<Block<T>> {
        let (needed, used) = ((len as u64).saturating_mul(size_of::<T>() as u64), self.used.load(Relaxed));
        let refusal =
            || Error::OutOfMemory { device: "cpu".into(), needed, available: self.limit().saturating_sub(used) };
        let total = used.saturating_add(needed);
        if total > SURELY_AVAILABLE && total > self.limit().min(isize::MAX as u64 / 2) {
            return Err(refusal());
        }
        let (size, shelf) = (size_class(needed as usize), team::worker_index() % self.shelves.len());
        let extent = self.extent(size, shelf).map_err(|_| refusal())?;
        let used = self.used.fetch_add(size as u64, Relaxed) + size as u64;
        if used > self.peak.load(Relaxed) {
            self.peak.fetch_max(used, Relaxed);
        }
        let start = extent.mapping.as_mut_ptr().wrapping_add(extent.start).cast();
        Ok(Block { start, len, extent: Some(extent), pool: self.clone(), shelf, values: PhantomData })
    }

    pub fn take_zeroed<T: Pod>(self: &Arc<Self>, len: usize) -> Result<Block<T>> {
        let mut block = self.take(len)?;
        bytemuck::fill_zeroes(&mut block);
        Ok(block)
    }

    fn extent(&self, size: usize, shelf: usize) -> std::io::Result<Extent> {
        let mut own = lock(&self.shelves[shelf]);
        let reused = own.by_size.get_mut(&size).and_then(Vec::pop);
        match reused {
            Some(extent) if size >= HUGE_PAGE => {
                self.idle.fetch_sub(size as u64, Relaxed);
                Ok(extent)
            }
            Some(extent) => Ok(extent),
            None if size >= HUGE_PAGE => {
                drop(own);
                self.release_idle(size as u64);
                Extent::map(size)
            }
            None => {
                let slab = own.slab.take().filter(|slab| slab.len >= size).map_or_else(|| Extent::map(SLAB), Ok)?;
                Ok(own.slab.insert(slab).split_off_front(size))
            }
        }
    }

    /// Returns free blocks to the system if a new one would take the total past twice the peak, or past the limit.
    fn release_idle(&self, new_bytes: u64) {
        let (in_use, idle) = (self.used.load(Relaxed) + new_bytes, self.idle.load(Relaxed));
        if in_use + idle > SURELY_AVAILABLE && in_use + idle > self.limit().min(2 * self.peak.load(Relaxed).max(in_use))
        {
            for shelf in &self.shelves {
                let large = lock(shelf).by_size.split_off(&HUGE_PAGE);
                self.idle.fetch_sub(large.values().flatten().map(|extent| extent.len as u64).sum(), Relaxed);
            }
        }
    }
}

/// Owned memory that goes back to its pool when dropped.
pub(super) struct Block<T> {
    start: *mut T,
    len: usize,
    extent: Option<Extent>,
    pool: Arc<Pool>,
    shelf: usize,
    values: PhantomData<T>,
}

// SAFETY: a block owns its extent as a `Box<[T]>` would.
unsafe impl<T: Send> Send for Block<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for Block<T> {}

impl<T> Block<T> {
    /// For writers that keep apart by other means than `&mut self`.
    pub fn shared(&self) -> Shared<'_, T> {
        Shared { start: self.start, len: self.len, values: PhantomData }
    }
}

impl<T> Deref for Block<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the extent is aligned, holds `len` values, and any bytes are a valid `T`, which is `Pod`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T> DerefMut for Block<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and no other block covers this extent.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl<T> Drop for Block<T> {
    fn drop(&mut self) {
        let Some(extent) = self.extent.take() else { return };
        self.pool.used.fetch_sub(extent.len as u64, Relaxed);
        if extent.len >= HUGE_PAGE {
            self.pool.idle.fetch_add(extent.len as u64, Relaxed);
        }
        lock(&self.pool.shelves[self.shelf]).by_size.entry(extent.len).or_default().push(extent);
    }
}

/// A slice that several threads write, each in parts of its own.
#[derive(Clone, Copy)]
pub(super) struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    values: PhantomData<&'a [T]>,
}

// SAFETY: every access goes through an unsafe method whose caller rules out races.
unsafe impl<T: Send + Sync> Send for Shared<'_, T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send + Sync> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), values: PhantomData }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of `len` values from `at`, which are checked to lie within the slice.
    #[inline(always)]
    pub fn address(&self, at: usize, len: usize) -> *mut T {
        assert!(at <= self.len && len <= self.len - at, "a part leaves its shared slice");
        self.start.wrapping_add(at)
    }

    /// # Safety
    /// Nothing writes these values while the result lives.
    #[inline(always)]
    pub unsafe fn part(&self, at: usize, len: usize) -> &'a [T] {
        // SAFETY: in bounds by `address`, and unchanging by the caller's promise.
        unsafe { std::slice::from_raw_parts(self.address(at, len), len) }
    }

    /// # Safety
    /// Nothing else reads or writes these values while the result lives.
    #[inline(always)]
    pub unsafe fn part_mut(&self, at: usize, len: usize) -> &'a mut [T] {
        // SAFETY: in bounds by `address`, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.address(at, len), len) }
    }
}
