//! Ctrl-C and SIGTERM while there is something to save.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use super::output::note;

pub static STOP: AtomicBool = AtomicBool::new(false);

/// Until now a signal ended the program at once, which was safe as there was nothing to save.
pub fn stop_on_signals() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let installed = ctrlc::set_handler(|| {
            if STOP.swap(true, Ordering::Relaxed) {
                note("\nerror: stopped at once; the run keeps its last checkpoint");
                std::process::exit(1);
            }
        });
        if let Err(cause) = installed {
            note(format_args!("warning: Ctrl-C will not save a checkpoint: {cause}"));
        }
    });
}

/// Training is over, so the next signal ends the program.
pub fn end_on_signals() {
    STOP.store(true, Ordering::Relaxed);
}
