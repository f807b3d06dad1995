//! Ctrl-C, for commands that have something to tidy. A second one exits at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Once};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::flag;

static PRESSED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// If this fails, Ctrl-C just ends the process, and the next command tidies up.
pub fn catch() {
    // A second pair of handlers would take the first Ctrl-C for the second.
    static CAUGHT: Once = Once::new();
    CAUGHT.call_once(|| {
        // Without these handlers Ctrl-C still ends the process.
        let _ = flag::register_conditional_shutdown(SIGINT, 130, PRESSED.clone())
            .and_then(|_| flag::register(SIGINT, PRESSED.clone()));
    });
}

/// For commands that must not outlive their terminal, nor leave it raw: these all count as Ctrl-C.
pub fn catch_any_end() {
    catch();
    [SIGHUP, SIGQUIT, SIGTERM].into_iter().for_each(|signal| drop(flag::register(signal, PRESSED.clone())));
}

pub fn is_pressed() -> bool {
    PRESSED.load(Ordering::Relaxed)
}
