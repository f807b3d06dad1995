//! Which ports to forward.

use std::net::SocketAddr;
use std::str::FromStr;

use gpudibs_policy::InvalidValue;
use gpudibs_protocol::JobProcess;

/// `PORT`, or `LOCAL:PORT`
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PortPair {
    pub local: Option<u16>,
    pub remote: u16,
}

impl FromStr for PortPair {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<PortPair, InvalidValue> {
        let port = |text: &str| {
            text.parse()
                .ok()
                .filter(|&port| port > 0)
                .ok_or("give a port such as 8888, or LOCAL:PORT such as 9000:8888")
        };
        let (local, remote) =
            text.split_once(':').map_or((None, text), |(local, remote)| (Some(local), remote));
        Ok(PortPair { local: local.map(port).transpose()?, remote: port(remote)? })
    }
}

pub enum PortChoice {
    Given(Vec<PortPair>),
    /// The job's `GPUDIBS_PORT`.
    Own,
    /// Those that the job listens on.
    Listening,
}

/// The addresses that a user would mean: the job's own port if it listens there, and otherwise those of its topmost
/// listeners. What a server has started, such as a notebook's kernels, listens only for that server.
pub fn worth_forwarding(processes: &[JobProcess], own_port: Option<u16>) -> Vec<SocketAddr> {
    let (mut below_a_listener, mut addresses) = (Vec::new(), Vec::new());
    for process in processes {
        let is_below = below_a_listener.contains(&process.parent_pid);
        below_a_listener.extend((is_below || !process.listens.is_empty()).then_some(process.pid));
        addresses
            .extend(process.listens.iter().filter(|address| !is_below || Some(address.port()) == own_port));
    }
    if addresses.iter().any(|address: &SocketAddr| Some(address.port()) == own_port) {
        addresses.retain(|address| Some(address.port()) == own_port);
    }
    addresses.sort_by_key(|address| (address.port(), address.is_ipv6()));
    addresses.dedup_by_key(|address| address.port());
    addresses
}
