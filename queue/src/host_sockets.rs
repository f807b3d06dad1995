//! How the processes that serve one host reach each other with no call to the file server: by abstract sockets.
//!
//! Nothing rests on them. A runner that is not called acts by itself moments later.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;

use gpudibs_locks::machine_wide;
use gpudibs_pool::{Pool, Result, account, digest};

pub struct HostSockets {
    prefix: String,
}

impl HostSockets {
    pub fn of(pool: &Pool, host: &str) -> Result<HostSockets> {
        let root = pool.metadata()?;
        Ok(HostSockets {
            prefix: format!("host/{:x}-{:x}/{}", root.dev(), root.ino(), digest(host.as_bytes())),
        })
    }

    /// Takes a role that one process on the host has at a time, for as long as it keeps the socket.
    pub fn take_role(&self, role: &str) -> Option<UnixDatagram> {
        machine_wide::bind(&format!("{}/{role}", self.prefix)).ok()?
    }

    /// The socket on which the caller's runner is [called](HostSockets::call).
    pub fn listen(&self) -> Option<UnixDatagram> {
        self.take_role(&runner_of(&account::my_name()))
    }

    /// Has a user's runner read its tickets and look at the host now.
    pub fn call(&self, user: &str) {
        machine_wide::send_to(&format!("{}/{}", self.prefix, runner_of(user)));
    }
}

fn runner_of(user: &str) -> String {
    format!("runner/{}", digest(user.as_bytes()))
}
