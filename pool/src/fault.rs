//! Crash points and injected errors. Only a test build has them: elsewhere these are plain calls.
//!
//! Before each step, a process says `STEP PATH` on the socket `$GPUDIBS_FAULTS/STEP`, if any, and obeys
//! the answer. Every operation of a [`crate::Dir`] is a step, so none that commits can be forgotten.
//!
//! | answer | the process |
//! |---|---|
//! | none | takes the step |
//! | `die` | takes it, and is killed |
//! | `lie ERRNO` | takes it, and is told that it failed |
//! | `fail ERRNO` | is told that it failed |
//! | `skip` | leaves out a [`point`], to show that the tests notice |

use std::path::Path;

/// A step that is no file operation. Returns whether to take it.
pub fn point(step: &str, path: &Path) -> bool {
    around(step, path, "", || Ok(())).is_ok()
}

#[cfg(not(all(feature = "faults", debug_assertions)))]
pub(crate) fn around<T>(_: &str, _: &Path, _: &str, call: impl FnOnce() -> nix::Result<T>) -> nix::Result<T> {
    call()
}

#[cfg(all(feature = "faults", debug_assertions))]
pub(crate) fn around<T>(
    step: &str,
    folder: &Path,
    name: &str,
    call: impl FnOnce() -> nix::Result<T>,
) -> nix::Result<T> {
    use std::io::{Write, read_to_string};

    use nix::errno::Errno;
    use nix::sys::signal::{Signal, kill};

    let ask = || {
        let path = crate::variables::path(crate::variables::FAULTS)?.join(step);
        let mut socket = path.exists().then(|| std::os::unix::net::UnixStream::connect(path))?.ok()?;
        socket.write_all(format!("{step} {}\n", folder.join(name).display()).as_bytes()).ok()?;
        read_to_string(socket).ok()
    };
    let answer = ask().unwrap_or_default();
    let (verb, number) = answer.split_once(' ').unwrap_or((&answer, ""));
    let errno = Errno::from_raw(number.parse().unwrap_or(0));
    match verb {
        "fail" | "skip" => Err(errno),
        "lie" => call().and(Err(errno)),
        "die" => {
            let outcome = call();
            kill(nix::unistd::Pid::this(), Signal::SIGKILL).and(outcome)
        }
        _ => call(),
    }
}
