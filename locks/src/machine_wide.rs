//! What is given out once on a machine, whatever the pool: its cards, and its ports.
//!
//! Each is held by binding a name in Linux's abstract socket namespace. That needs no file and no set-up, and the
//! kernel frees the name when the last process that has the socket is gone.
//!
//! A card has a name for each of its slots. Its holder binds one of them, and a twin that names the pool. A slot
//! without the twin of one's own pool is another pool's. Among the jobs of one pool, that pool's locks decide.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use gpudibs_pool::{Pool, Settings, digest, random_hex};

/// The ports for jobs: below torchrun's default, and below those that Linux gives to outgoing connections.
const PORTS: Range<u16> = 20_000..29_400;

/// The cards of this machine, as one pool holds them.
pub struct MachineLocks {
    pool: String,
    socket: UnixDatagram,
}

impl MachineLocks {
    /// `None` for a pool with a probe of its own, whose cards need not be this machine's.
    pub fn of(pool: &Pool) -> io::Result<Option<MachineLocks>> {
        if pool.settings.probe.command.is_some() {
            return Ok(None);
        }
        let folder = pool.path().join("locks").metadata()?;
        Ok(Some(MachineLocks {
            pool: format!("{:x}-{:x}", folder.dev(), folder.ino()),
            socket: UnixDatagram::unbound()?,
        }))
    }

    pub fn is_held_by_another_pool(&self, uuid: &str) -> bool {
        // A holder may leave between two looks.
        self.slots(uuid)
            .any(|(slot, twin)| self.is_bound(&slot) && !self.is_bound(&twin) && self.is_bound(&slot))
    }

    /// Takes a card, or returns `None` if another pool has it. Each taker binds before it looks, so of two at once, at
    /// least one sees the other.
    pub fn take(&self, uuid: &str) -> io::Result<Option<[UnixDatagram; 2]>> {
        for (slot, twin) in self.slots(uuid) {
            let Some(twin) = bind(&twin)? else { continue };
            let slot = bind(&slot)?.filter(|_| !self.is_held_by_another_pool(uuid));
            return Ok(slot.map(|slot| [slot, twin]));
        }
        Ok(None)
    }

    /// The socket names of a card's slots. There is one more slot than jobs can share, since a job that has just ended
    /// may still have its own.
    fn slots(&self, uuid: &str) -> impl Iterator<Item = (String, String)> {
        let card = digest(uuid.as_bytes());
        (0..=Settings::MOST_SHARERS)
            .map(move |slot| (format!("gpu/{card}/{slot}"), format!("gpu/{card}/{slot}/{}", self.pool)))
    }

    fn is_bound(&self, name: &str) -> bool {
        address(name).and_then(|address| self.socket.connect_addr(&address)).is_ok()
    }
}

/// A TCP port that nothing on this machine listens on, and that no other job has while the socket is open.
pub fn reserve_port() -> io::Result<(u16, UnixDatagram)> {
    let first = usize::from_str_radix(&random_hex()[..6], 16).unwrap_or_default() % PORTS.len();
    for port in PORTS.skip(first).chain(PORTS.take(first)) {
        if let Some(held) = bind(&format!("port/{port}"))?
            && TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok()
        {
            return Ok((port, held));
        }
    }
    Err(io::Error::other(format!("no port from {} to {} is free", PORTS.start, PORTS.end - 1)))
}

/// Sends an empty message to whoever has bound the name, without waiting. Returns whether it was sent.
pub fn send_to(name: &str) -> bool {
    let send = |socket: UnixDatagram| {
        socket.set_nonblocking(true).and_then(|()| socket.send_to_addr(b"", &address(name)?))
    };
    UnixDatagram::unbound().and_then(send).is_ok()
}

/// The rest of each name that is bound and begins with `start`.
pub(crate) fn bound_below(start: &str) -> Vec<String> {
    let (table, start) = (std::fs::read("/proc/net/unix").unwrap_or_default(), format!(" @gpudibs/{start}"));
    String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|line| Some(line.split_once(&start)?.1.into()))
        .collect()
}

fn address(name: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("gpudibs/{name}"))
}

/// `None` if the name is taken.
pub fn bind(name: &str) -> io::Result<Option<UnixDatagram>> {
    match UnixDatagram::bind_addr(&address(name)?) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
        bound => bound.map(Some),
    }
}
