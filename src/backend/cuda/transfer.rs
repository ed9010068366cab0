//! Data between host and device, through pinned memory so that neither waits for the other.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::{result, sys};

use super::lock;
use super::memory::address;
use super::stream::{Event, Pinned, Stream};
use crate::backend::{Buffer, Readback};
use crate::error::{Error, Result};

/// Room for the batches of all steps in flight.
const RING_WORDS: usize = 4 << 20;
/// Larger uploads go in parts, so that one is filled while another travels.
const PART_WORDS: usize = RING_WORDS / 4;
/// Downloads up to this size do not wait.
const SLOT_WORDS: usize = 1024;
const SLOTS: usize = 32;

/// A word of host memory that a kernel sets when it meets a value out of range, or gives up a wait.
pub struct FaultFlag {
    word: Pinned,
    device: String,
}

impl FaultFlag {
    pub fn new(stream: &Arc<Stream>) -> Result<Arc<Self>> {
        let word = Pinned::new(stream, 1)?;
        // SAFETY: the word was just allocated.
        unsafe { word.words.write(0) };
        Ok(Arc::new(Self { word, device: stream.device_name() }))
    }

    pub fn address(&self) -> u64 {
        self.word.words as u64
    }

    /// Reports and clears a fault of the work that has finished. The codes are `Fault` of `common.cuh`.
    pub fn check(&self) -> Result<()> {
        // SAFETY: the word is aligned and lives as long as `self`; the host touches it only atomically.
        let word = unsafe { AtomicU32::from_ptr(self.word.words) };
        if word.load(Ordering::Acquire) == 0 {
            return Ok(());
        }
        Err(match word.swap(0, Ordering::AcqRel) {
            1 => Error::operand("embedding", "an id is outside its table"),
            2 => Error::operand("cross_entropy", "a target is not one of the classes"),
            3 => Error::operand("recurrent", "a length is more than the number of steps"),
            _ => Error::Device(format!("{}: a recurrent kernel gave up waiting for its other blocks", self.device)),
        })
    }
}

/// Uploads take consecutive stretches of one pinned buffer; an event says when each is free again.
pub struct Uploads {
    stream: Arc<Stream>,
    ring: Pinned,
    next: usize,
    in_flight: VecDeque<(Range<usize>, Event)>,
}

impl Uploads {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        Ok(Self { stream: stream.clone(), ring: Pinned::new(stream, RING_WORDS)?, next: 0, in_flight: VecDeque::new() })
    }

    pub fn send(&mut self, words: &[u32], to: &Buffer) -> Result<()> {
        for (index, part) in words.chunks(PART_WORDS).enumerate() {
            let stretch = self.reserve(part.len())?;
            // SAFETY: the stretch lies in the ring, and no copy that reads it is in flight.
            let staged = unsafe { std::slice::from_raw_parts_mut(self.ring.words.add(stretch.start), part.len()) };
            staged.copy_from_slice(part);
            let target = address(&to.view(index * PART_WORDS, part.len()));
            // SAFETY: the target has room, and the stretch is left alone until the event below has passed.
            self.stream.call("upload", || unsafe { result::memcpy_htod_async(target, staged, self.stream.raw) })?;
            self.in_flight.push_back((stretch, Event::now(&self.stream)?));
        }
        Ok(())
    }

    fn reserve(&mut self, len: usize) -> Result<Range<usize>> {
        while self.in_flight.front().map_or(Ok(false), |(_, copied)| copied.has_passed())? {
            self.in_flight.pop_front();
        }
        let start = if self.next + len > RING_WORDS { 0 } else { self.next };
        self.next = start + len;
        let overlaps = |(other, _): &(Range<usize>, Event)| other.start < self.next && start < other.end;
        if let Some(last) = self.in_flight.iter().rposition(overlaps) {
            self.in_flight[last].1.wait()?;
            self.in_flight.drain(..=last);
        }
        Ok(start..self.next)
    }
}

/// Slots of pinned memory for small results, such as a step's loss.
pub struct Downloads {
    stream: Arc<Stream>,
    fault: Arc<FaultFlag>,
    slots: Pinned,
    idle: Mutex<Vec<usize>>,
}

impl Downloads {
    pub fn new(stream: &Arc<Stream>, fault: &Arc<FaultFlag>) -> Result<Arc<Self>> {
        let (slots, idle) = (Pinned::new(stream, SLOTS * SLOT_WORDS)?, Mutex::new((0..SLOTS).collect()));
        Ok(Arc::new(Self { stream: stream.clone(), fault: fault.clone(), slots, idle }))
    }

    /// What is too large for a slot, or finds none, is read at once.
    pub fn start(self: &Arc<Self>, from: &Buffer) -> Result<Box<dyn Readback>> {
        let len = from.len();
        let Some(slot) = (len <= SLOT_WORDS).then(|| lock(&self.idle).pop()).flatten() else {
            let mut words = vec![0; len];
            // SAFETY: `words` has room, and is left alone until the stream has been waited for.
            unsafe { self.copy(from, words.as_mut_ptr()) }.and_then(|()| self.stream.synchronize())?;
            self.fault.check()?;
            return Ok(Box::new(words));
        };
        // SAFETY: the slot has room, and is read only after the event. An earlier copy into it is ahead in the stream.
        unsafe { self.copy(from, self.slot(slot)) }?;
        Ok(Box::new(Download { downloads: self.clone(), slot, len, copied: Event::now(&self.stream)? }))
    }

    fn slot(&self, slot: usize) -> *mut u32 {
        self.slots.words.wrapping_add(slot * SLOT_WORDS)
    }

    /// # Safety
    /// `to` must have room for `from`, and be left alone until the copy has run.
    unsafe fn copy(&self, from: &Buffer, to: *mut u32) -> Result<()> {
        if from.len() == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let copy = || unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), address(from), 4 * from.len(), self.stream.raw) };
        self.stream.call("download", || copy().result())
    }
}

struct Download {
    downloads: Arc<Downloads>,
    slot: usize,
    len: usize,
    copied: Event,
}

impl Readback for Download {
    fn is_ready(&self) -> Result<bool> {
        self.copied.has_passed()
    }

    fn wait(self: Box<Self>) -> Result<Vec<u32>> {
        self.copied.wait()?;
        self.downloads.fault.check()?;
        // SAFETY: the copy has written these words, and the slot is this download's until it is dropped.
        Ok(unsafe { std::slice::from_raw_parts(self.downloads.slot(self.slot), self.len) }.to_vec())
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        lock(&self.downloads.idle).push(self.slot);
    }
}
