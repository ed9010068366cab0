//! Where the replicas of one process meet.

use std::any::Any;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::lock;
use super::watch::TICK;
use crate::error::{Error, Result};

struct Table {
    inputs: Vec<Option<Box<dyn Any + Send>>>,
    meetings: u64,
    /// Of the latest meeting. All have read it before the next one can end.
    output: Arc<dyn Any + Send + Sync>,
}

pub struct Room {
    table: Mutex<Table>,
    ended: Condvar,
}

impl Room {
    pub fn new(seats: usize) -> Self {
        let table = Table { inputs: (0..seats).map(|_| None).collect(), meetings: 0, output: Arc::new(()) };
        Self { table: Mutex::new(table), ended: Condvar::new() }
    }

    /// The last to come combines all inputs, in the order of their seats. The others wait while `health` is good.
    pub fn meet<I: Send + 'static, O: Send + Sync + 'static>(
        &self,
        seat: usize,
        input: I,
        combine: impl FnOnce(Vec<I>) -> O,
        health: impl Fn() -> Result<()>,
    ) -> Result<Arc<O>> {
        let out_of_step = || Error::operand("replicas", "they must all make the same calls, in the same order");
        health()?;
        let mut table = lock(&self.table);
        table.inputs[seat] = Some(Box::new(input));
        if table.inputs.iter().all(Option::is_some) {
            let inputs = table.inputs.iter_mut().map(|input| input.take()?.downcast().ok().map(|input| *input));
            let inputs = inputs.collect::<Option<_>>().ok_or_else(out_of_step)?;
            // Unlocked, since this may wait for other processes.
            drop(table);
            let output = Arc::new(combine(inputs));
            let mut table = lock(&self.table);
            (table.meetings, table.output) = (table.meetings + 1, output.clone());
            self.ended.notify_all();
            return Ok(output);
        }
        let before = table.meetings;
        while table.meetings == before {
            health()?;
            table = self.ended.wait_timeout(table, TICK).unwrap_or_else(PoisonError::into_inner).0;
        }
        table.output.clone().downcast().map_err(|_| out_of_step())
    }
}
