//! Recording a step as a CUDA graph, and keeping other threads' work out of it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use cudarc::driver::{result, sys};

use super::memory::Arena;
use super::modules::Modules;
use super::stream::Stream;
use super::{Cuda, lock};
use crate::backend::Replay;
use crate::error::{Error, Result};

#[derive(Default)]
pub struct Turn {
    recorder: Option<ThreadId>,
    /// The step has done something that a graph cannot hold.
    spoiled: bool,
}

/// Who may use the stream.
#[derive(Default)]
pub struct Queue {
    turn: Mutex<Turn>,
    recording_ended: Condvar,
}

impl Queue {
    /// Waits while another thread records.
    pub fn turn(&self) -> MutexGuard<'_, Turn> {
        let is_taken = |turn: &mut Turn| turn.recorder.is_some_and(|recorder| recorder != thread::current().id());
        self.recording_ended.wait_while(lock(&self.turn), is_taken).unwrap_or_else(PoisonError::into_inner)
    }

    /// A turn for work that involves the host. In a recording it is an error, which ends the step.
    pub fn unrecorded_turn(&self) -> Result<MutexGuard<'_, Turn>> {
        let mut turn = self.turn();
        if turn.recorder.is_some() {
            turn.spoiled = true;
            return Err(Error::Device("a recorded step cannot exchange data with the host".into()));
        }
        Ok(turn)
    }
}

struct Graph {
    raw: sys::CUgraphExec,
    stream: Arc<Stream>,
    queue: Arc<Queue>,
    arena: Arena,
    _modules: Arc<Mutex<Modules>>,
}

// SAFETY: a graph may be used from any thread, by one at a time.
unsafe impl Send for Graph {}

impl Replay for Graph {
    fn launch(&self) -> Result<()> {
        let _turn = self.queue.unrecorded_turn()?;
        // SAFETY: the graph keeps its kernels and temporary memory alive, and its owner the rest.
        self.stream.call("replay a step", || unsafe { result::graph::launch(self.raw, self.stream.raw) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the graph's last use; the driver lets launches in flight finish.
        let _ = self.stream.try_call(|| unsafe { result::graph::exec_destroy(self.raw) });
    }
}

/// A capture in progress. It ends even if the step panics.
struct Capture<'a>(&'a Cuda);

impl<'a> Capture<'a> {
    fn begin(cuda: &'a Cuda, borrows_memory: bool) -> Result<Self> {
        let mut turn = cuda.queue.unrecorded_turn()?;
        // The relaxed mode lets the pool grow meanwhile, and puts no limits on other back ends' threads.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive.
        cuda.stream.call("record a step", || unsafe { result::stream::begin_capture(cuda.stream.raw, mode) })?;
        *turn = Turn { recorder: Some(thread::current().id()), spoiled: false };
        cuda.pool.open_arena(borrows_memory);
        Ok(Self(cuda))
    }

    /// `None` if the driver cannot make a graph of what was captured.
    fn end(&self) -> Option<Graph> {
        let Cuda { stream, queue, pool, modules, .. } = self.0;
        let mut turn = queue.turn();
        turn.recorder.take()?;
        queue.recording_ended.notify_all();
        let arena = pool.close_arena();
        // SAFETY: the stream is capturing; the template is destroyed after its only use.
        let instantiate = || unsafe {
            let template = result::stream::end_capture(stream.raw)?;
            let raw = result::graph::instantiate(template, sys::CUgraphInstantiate_flags(0));
            result::graph::destroy(template).and(raw)
        };
        let raw = stream.try_call(instantiate).ok()?;
        Some(Graph { raw, stream: stream.clone(), queue: queue.clone(), arena, _modules: modules.clone() })
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

impl Cuda {
    pub(super) fn record_graph(&self, step: &mut dyn FnMut() -> Result<()>) -> Result<Option<Box<dyn Replay>>> {
        // Recordings share their temporary memory, unless the step keeps some of it.
        for borrows_memory in [true, false] {
            let capture = Capture::begin(self, borrows_memory)?;
            let outcome = step();
            // Unrecorded, the step may still fit in memory, since the pool can then shrink.
            if self.queue.turn().spoiled || matches!(outcome, Err(Error::OutOfMemory { .. })) {
                break;
            }
            outcome?;
            match capture.end() {
                Some(graph) if graph.arena.endangers_a_buffer() => {}
                Some(graph) => return Ok(Some(Box::new(graph))),
                None => break,
            }
        }
        Ok(None)
    }
}
