//! On a host without the shared disk: offering the claim, and waiting until the launcher has linked it in the pool.

use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use gpudibs_jobs::{Attempt, Claim, files};
use gpudibs_pool::{Pool, record};
use gpudibs_process::detach;
use gpudibs_protocol::StartOutcome;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;

use super::starter::SupervisorMessage;

/// Offers the claim to the launcher, and returns once the claim has been accepted.
pub fn offer_and_wait(pool: &Pool, attempt: &Attempt, claim: &Claim, signals: &SignalFd) -> io::Result<()> {
    attempt.dir.replace_unsynced(files::OFFER, &record::encode(claim)).map_err(io::Error::other)?;
    detach::answer(&SupervisorMessage::Done(StartOutcome::Offered(claim.clone().into())));
    let deadline = Instant::now() + 3 * pool.settings.ssh.connect_timeout;
    while !attempt.dir.has(&acceptance_file(&claim.token)).unwrap_or(false) {
        if Instant::now() > deadline || attempt.dir.is_removed() {
            // The folder must stay, to show that nothing has run. Removing the variables is only a precaution.
            let _ = attempt.dir.remove(files::ENVIRONMENT);
            return Err(io::ErrorKind::TimedOut.into());
        }
        // `poll` only sleeps until a signal comes. If it is interrupted, the loop checks again.
        let _ = poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], 250u8);
        if signals.read_signal()?.is_some_and(|signal| signal.ssi_signo == Signal::SIGTERM as u32) {
            // TERM may mean a cancel. The wait then goes on, and the job ends as cancelled once it is claimed.
            if !attempt.is_cancel_requested() {
                return Err(io::ErrorKind::Interrupted.into());
            }
        }
    }
    Ok(())
}

/// The name of the file, in the attempt's folder, which says that the claim with this token was accepted.
pub fn acceptance_file(token: &str) -> String {
    format!(".stands-{token}")
}
