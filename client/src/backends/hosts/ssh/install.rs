//! Sending the helper to a host without the shared disk.

use std::time::{Duration, Instant};

use gpudibs_pool::{Host, WithPath, text};
use gpudibs_protocol::shell_lines::{DOES_NOT_RUN, HELPER_NOT_MINE, INSTALL};
use nix::poll::poll;

use super::command::SshCommands;
use super::{Connections, HostError};
use crate::link::{Link, Received, Route};

/// ssh's buffers take the whole helper at once, so this must allow for all of it on a slow line.
const PATIENCE: Duration = Duration::from_secs(180);

impl Connections {
    /// Sends the helper to the host. Returns once it has been seen to run there.
    pub fn install(&self, host: &Host) -> Result<(), HostError> {
        let mut link = Link::open(self.command(host, INSTALL), Route::Cold)
            .map_err(|error| HostError::NoProgram(format!("cannot run ssh: {error}")))?;
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            match link.hear() {
                Some(Received::Hello(processor)) => {
                    let helper = self.ssh.helper_for(&processor)?;
                    let program = std::fs::read(&helper).with_path("read", &helper)?;
                    let size = format!("{}\n", program.len());
                    (link.greeted, link.outbox) =
                        (true, [&SshCommands::greeting(host, &helper), size.as_bytes(), &program].concat());
                }
                Some(Received::Closed(code, errors)) => return judge(host, code, &errors),
                Some(Received::Endless) => return Err(HostError::Fault("it prints without end".into())),
                Some(Received::Frame(_)) | None => drop(poll(&mut Vec::from_iter(link.pipes()), 5u8)),
            }
            link.pump();
        }
        Err(HostError::NoAnswer(PATIENCE))
    }
}

fn judge(host: &Host, code: Option<i32>, errors: &[u8]) -> Result<(), HostError> {
    let (line, root) = (text::last_line(errors).unwrap_or("it arrived cut short".into()), &host.remote_root);
    Err(match code {
        Some(0) => return Ok(()),
        Some(DOES_NOT_RUN) => HostError::of_helper(&String::from_utf8_lossy(errors), line),
        Some(code @ 1..128) if code != HELPER_NOT_MINE => HostError::Unfit {
            why: format!("cannot set up the helper in {root}: {line}"),
            fix: "its remote_root must be a folder that you can write to, on a disk with room".into(),
        },
        Some(HELPER_NOT_MINE) => HostError::OtherUser,
        _ => HostError::Dropped(line),
    })
}
