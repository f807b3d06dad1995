//! Talking to the helpers of many hosts at once, from one thread.
//!
//! Every question ends in a reply or in a [`HostError`], by a deadline of our own: ssh's covers only
//! the handshake.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpudibs_pool::{Host, OsText, Pool, Settings, account, random_hex};
use gpudibs_process::frames;
use gpudibs_protocol::{AnyRequest, Envelope, HostFault, Request};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::command::SshCommands;
use super::error::HostError;
use super::pending::Pending;
use super::session::Session;
use crate::context::Context;
use crate::failure::Result;
use crate::link::{Link, Route};

/// sshd starts to drop at 10 handshakes at once, and a jump host takes them all.
const MOST_HANDSHAKES: usize = 8;
/// The limit on handshakes while an sshd still drops connections, since other clients are dialling it too.
const FEW_HANDSHAKES: usize = 2;
/// How long the disk and the guard may take on a host, beside the probe.
const HOST_PATIENCE: Duration = Duration::from_secs(20);

pub struct Connections {
    pool: Arc<Pool>,
    pub(super) ssh: SshCommands,
    sessions: Vec<Session>,
    /// The shells that were only told something. They are kept so that their ssh is not killed.
    shells: Vec<Link>,
    /// The name of this user's small pool on the hosts without the shared disk.
    small_pool: Option<String>,
}

impl Connections {
    pub fn new(context: &Context) -> Result<Connections> {
        // Each open session takes three files, and many logins allow only 1024 unless asked.
        let needed = 4 * context.pool.settings.hosts.len() as u64 + 100;
        if let Some((_, most)) = getrlimit(Resource::RLIMIT_NOFILE).ok().filter(|(now, _)| *now < needed) {
            // If this fails, only the hosts beyond the limit get an error.
            let _ = setrlimit(Resource::RLIMIT_NOFILE, needed.min(most), most);
        }
        Ok(Connections {
            pool: context.pool.clone(),
            ssh: SshCommands::new(&context.pool, context.helpers()?),
            sessions: Vec::new(),
            shells: Vec::new(),
            small_pool: context
                .pool
                .settings
                .unshared_hosts()
                .next()
                .map(|_| small_pool(&context.pool))
                .transpose()?,
        })
    }

    /// Whether asking this host needs no handshake.
    pub fn is_warm(&self, host: &Host) -> bool {
        self.ssh.is_warm(host)
    }

    /// Whether the host has been dialled, and is not still waiting for its turn.
    pub fn has_dialled(&self, host: &str) -> bool {
        self.sessions.iter().any(|session| session.host.name == host && session.has_dialled())
    }

    /// A host takes one question at a time. Its session stays open for the next.
    pub fn ask<R: Request>(&mut self, host: &Host, request: R) -> Pending<R::Reply> {
        let request: AnyRequest = request.into();
        let patience = patience_for(&request, &self.pool.settings);
        let (pool, small_pool) = (&self.pool, self.small_pool.as_ref().filter(|_| !host.shared));
        let frame = frames::frame(&Envelope {
            pool: small_pool.map_or_else(|| OsText::new(pool.path()), OsText::new),
            pool_toml: small_pool.map(|_| pool.pool_toml().into()),
            host: host.name.clone(),
            request,
        });
        let at = self
            .sessions
            .iter()
            .position(|session| session.host.name == host.name && !session.is_asked())
            .unwrap_or_else(|| {
                self.sessions.push(Session::new(host.clone()));
                self.sessions.len() - 1
            });
        let (pending, answerer) = Pending::new();
        self.sessions[at].ask(
            frame,
            patience,
            Box::new(|frame| answerer.give(frame.and_then(|frame| reply_in::<R>(&frame)))),
        );
        pending
    }

    /// Has the host run a line beside its helper, which may hang on the shared disk. Nothing is heard of it.
    pub fn tell_shell(&mut self, host: &Host, line: &str) {
        self.shells.extend(Link::open(self.command(host, line), Route::Cold));
    }

    /// The command that has the host's login shell run a line.
    pub fn command(&self, host: &Host, line: &str) -> std::process::Command {
        self.ssh.shell(host, self.ssh.socket(host).as_deref(), line)
    }

    /// Starts the connections that are due, and does not wait.
    pub fn dial(&mut self) {
        self.advance();
    }

    pub fn is_waiting(&self) -> bool {
        self.sessions.iter().any(Session::is_asked)
    }

    /// Returns when an answer has come, after `longest`, on a signal, or when `wakeup` can be read.
    pub fn wait(&mut self, longest: Duration, wakeup: Option<BorrowedFd>) {
        let deadline = Instant::now() + longest;
        while !self.advance() {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else { return };
            // Deadlines and redials matter only while an answer is owed.
            let pause = if self.is_waiting() { left.min(Duration::from_millis(25)) } else { left };
            if self.wait_for_pipes(pause, wakeup).is_none() {
                return;
            }
        }
    }

    /// The connection of the one session, for what follows its last answer.
    pub fn into_link(mut self) -> Option<Link> {
        self.sessions.pop()?.links.pop()
    }

    /// Closes the sessions that have answered. Their connections stay warm.
    pub fn hang_up_idle(&mut self) {
        self.sessions.retain(Session::is_asked);
    }

    /// Returns whether an answer has come. The sessions after that one get their turn in the next call.
    fn advance(&mut self) -> bool {
        let most =
            if self.sessions.iter().any(Session::is_redialling) { FEW_HANDSHAKES } else { MOST_HANDSHAKES };
        let mut free_turns =
            most.saturating_sub(self.sessions.iter().filter(|session| session.is_shaking_hands()).count());
        self.sessions.iter_mut().any(|session| session.advance(&self.ssh, &mut free_turns))
    }

    fn wait_for_pipes(&mut self, longest: Duration, wakeup: Option<BorrowedFd>) -> Option<()> {
        let links =
            self.sessions.iter().filter(|session| session.is_asked()).flat_map(|session| &session.links);
        let (owners, mut pipes): (Vec<usize>, Vec<_>) =
            links.enumerate().flat_map(|(at, link)| link.pipes().map(move |pipe| (at, pipe))).unzip();
        pipes.extend(wakeup.map(|wakeup| PollFd::new(wakeup, PollFlags::POLLIN)));
        poll(&mut pipes, PollTimeout::try_from(longest + Duration::from_micros(999)).ok()?).ok()?;
        if pipes.get(owners.len()).is_some_and(|wakeup| wakeup.any() == Some(true)) {
            return None;
        }
        let ready: Vec<usize> = owners
            .into_iter()
            .zip(&pipes)
            .filter(|(_, pipe)| pipe.any().unwrap_or(true))
            .map(|(at, _)| at)
            .collect();
        let links = self
            .sessions
            .iter_mut()
            .filter(|session| session.is_asked())
            .flat_map(|session| &mut session.links);
        links.enumerate().filter(|(at, _)| ready.contains(at)).for_each(|(_, link)| link.pump());
        Some(())
    }
}

/// The name of this user's pool on the hosts without the shared disk. It must outlast a change of the pool's path,
/// and differ between people who share a login there.
fn small_pool(pool: &Pool) -> Result<String> {
    const FILE: &str = "id";
    let id = pool.in_my_home(|home| match home.read_final(FILE, 64)? {
        None => home
            .publish_once(FILE, &random_hex().as_bytes()[..8], 0o644)
            .and_then(|_| home.read_final(FILE, 64)),
        found => Ok(found),
    })?;
    Ok(format!("{}-{}", account::my_name(), String::from_utf8_lossy(&id.unwrap_or_default()).trim()))
}

fn patience_for(request: &AnyRequest, settings: &Settings) -> Duration {
    use AnyRequest::*;
    let (stop, probe) = (settings.jobs.kill_grace, settings.probe.timeout);
    HOST_PATIENCE
        + match request {
            Cancel(_) | Settle(_) => stop,
            AskSupervisor(_) => gpudibs_jobs::SupervisorRequest::PATIENCE,
            Start(start) if start.needs.spans_hosts() => probe + gpudibs_jobs::Round::PATIENCE,
            Survey(_) | CheckWorkdir(_) | Start(_) | HandOver(_) | CleanLocks(_) | Book(_) | Unbook(_)
            | Attach(_) | Diagnose(_) => probe,
            _ => stop + probe,
        }
}

fn reply_in<R: Request>(frame: &[u8]) -> Result<R::Reply, HostError> {
    let reply = frames::unframe::<Result<R::Reply, HostFault>>(frame).ok_or(HostError::Nonsense)?;
    Ok(reply.map_err(|error| HostError::Fault(format!("its reply is garbled: {error}")))??)
}
