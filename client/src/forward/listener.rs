//! One port on this machine's loopback, and the connections to it.

use std::io::{self, Read};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use gpudibs_pool::{Host, account, text};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::backends::SshCommands;
use crate::context::Context;
use crate::failure::{Failure, Result};

#[derive(Clone, PartialEq)]
pub struct Target {
    pub host: Host,
    /// `NAME:PORT`, as that host sees it.
    pub address: String,
}

/// Where connections go now. `None` between two attempts of the job.
pub type SharedTarget = Arc<Mutex<Option<Target>>>;

/// For 0, any port that is free.
pub fn bind(port: u16) -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(|error| {
        Failure::usage(format!("cannot listen on port {port} of this machine: {error}"))
            .hint("give another, as in LOCAL:PORT")
    })
}

/// Serves the listener in threads of its own, until this process ends.
pub fn serve(context: &Context, listener: TcpListener, target: SharedTarget) -> Result<()> {
    let (context, ssh) = (context.clone(), Arc::new(SshCommands::new(&context.pool, context.helpers()?)));
    std::thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            let Some(target) = target.lock().unwrap_or_else(PoisonError::into_inner).clone() else {
                continue;
            };
            let (context, ssh) = (context.clone(), ssh.clone());
            std::thread::spawn(move || {
                match uid_of(&caller) {
                    Some(uid) if uid == account::my_uid() || uid == 0 => {}
                    Some(uid) => {
                        return context.warn(format!(
                            "{} has called the forwarded port, and was turned away",
                            account::name_of(uid)
                        ));
                    }
                    None => return,
                }
                let carried = match ssh.connection_to(&target.host, &target.address) {
                    Some(command) => carry_by_ssh(caller, command),
                    None => carry_directly(caller, &target.address),
                };
                if let Err(why) = carried {
                    context
                        .warn(format!("cannot reach {} on {} now: {why}", target.address, target.host.name));
                }
            });
        }
    });
    Ok(())
}

/// The caller's user, since a login node's loopback is open to all who log in there. `None` if the caller has gone.
fn uid_of(caller: &TcpStream) -> Option<u32> {
    let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    let ends = [caller.peer_addr().ok()?, caller.local_addr().ok()?].map(plain);
    let look = || {
        let mut sockets = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
        // A socket that its process has closed already has no owner.
        sockets.find(|it| [it.local_address, it.remote_address].map(plain) == ends && it.inode != 0)
    };
    // A reading of the table can skip a line while other sockets come and go.
    (0..3).find_map(|_| look()).map(|socket| socket.uid)
}

fn carry_by_ssh(caller: TcpStream, mut command: Command) -> io::Result<()> {
    command.stdin(OwnedFd::from(caller.try_clone()?)).stdout(OwnedFd::from(caller.try_clone()?));
    let mut ssh = command.stderr(Stdio::piped()).spawn()?;
    let mut errors = ssh.stderr.take().ok_or_else(|| io::Error::other("its pipes are missing"))?;
    let (status, mut said) = (ssh.wait()?, Vec::new());
    // The caller may have closed it first.
    let _ = caller.shutdown(Shutdown::Write);
    fcntl(&errors, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    // The ssh for a jump host keeps the pipe open, so this ends with an error once all has been read.
    let _ = errors.read_to_end(&mut said);
    let why = text::last_line(&said).filter(|_| !status.success());
    why.map_or(Ok(()), |why| {
        Err(io::Error::other(format!("{why}; the job may not listen yet, or sshd may not forward")))
    })
}

fn carry_directly(caller: TcpStream, address: &str) -> io::Result<()> {
    let job = TcpStream::connect(address)?;
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        // Either end may close at any time, which the other then learns.
        let _ = (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write));
    };
    std::thread::scope(|scope| {
        scope.spawn(|| copy(&caller, &job));
        copy(&job, &caller);
    });
    Ok(())
}
