//! The sockets of attached commands. They are abstract and have no file permissions, so each end checks the other's user.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use gpudibs_pool::{account, digest};
use nix::sys::socket::{getsockopt, sockopt};

pub fn address(name: &[u8]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("gpudibs-{}", digest(name)))
}

pub fn mine(socket: UnixStream) -> io::Result<UnixStream> {
    let is_mine = getsockopt(&socket, sockopt::PeerCredentials)?.uid() == account::my_uid();
    is_mine
        .then_some(socket)
        .ok_or_else(|| io::Error::other("another user is at the other end of its socket"))
}

/// It retries while the job runs, since the socket appears a moment after the job has started.
pub fn connect(address: &SocketAddr, is_running: impl Fn() -> bool) -> io::Result<UnixStream> {
    let began = Instant::now();
    loop {
        match UnixStream::connect_addr(address) {
            Err(_) if began.elapsed() < Duration::from_secs(30) && is_running() => {
                std::thread::sleep(Duration::from_millis(10));
            }
            connected => return mine(connected?),
        }
    }
}

/// Joins this process's standard input and output to the socket, until the job has let go of it.
pub fn join(mut socket: UnixStream) -> io::Result<()> {
    let mut inputs = socket.try_clone()?;
    std::thread::spawn(move || {
        // Writing fails once the job has closed the socket, and its last output is then still to be read.
        if relay(&mut io::stdin(), &mut inputs).is_ok() {
            inputs.shutdown(std::net::Shutdown::Both)
        } else {
            Ok(())
        }
    });
    relay(&mut socket, &mut io::stdout())
}

fn relay(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        to.write_all(&buffer[..length]).and_then(|()| to.flush())?;
    }
    Ok(())
}
