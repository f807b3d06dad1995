//! Talking to the helpers of many hosts at once, from one thread.
//!
//! Every question ends in a reply or in a [`Trouble`], by a deadline of our own: ssh's covers only
//! the handshake.

pub mod aliases;
mod command;
mod install;
mod link;
mod session;
mod trouble;
mod user_config;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use gpudibs_pool::{Host, OsText, Pool, account, random_hex};
use gpudibs_remote::protocol::{self, Envelope, Reply, Request};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use trouble::Trouble;

use self::command::Dialler;
pub use self::link::Link;
use self::link::Route;
use self::session::Session;
use crate::context::Context;
use crate::failure::Result;

/// sshd starts to drop at 10 handshakes at once, and a jump host takes them all.
const MOST_HANDSHAKES: usize = 8;
/// While an sshd is dropping us all the same, since others call on it too.
const FEW_HANDSHAKES: usize = 2;
/// How long the disk and the guard may take on a host, beside the probe.
const HOST_PATIENCE: Duration = Duration::from_secs(20);

pub type Answer = Result<Reply, Trouble>;

pub struct Connections<'a> {
    context: &'a Context,
    dialler: Dialler<'a>,
    sessions: Vec<Session>,
    errands: Vec<Link>,
    early: Option<(String, Answer)>,
    /// The name of this user's small pool on the hosts without the shared disk.
    small_pool: Option<String>,
}

impl<'a> Connections<'a> {
    pub fn new(context: &'a Context) -> Result<Connections<'a>> {
        // Each open session takes three files, and many logins allow only 1024 unless asked.
        let needed = 4 * context.pool.settings.hosts.len() as u64 + 100;
        if let Some((_, most)) = getrlimit(Resource::RLIMIT_NOFILE).ok().filter(|(now, _)| *now < needed) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, needed.min(most), most);
        }
        Ok(Connections {
            context,
            dialler: Dialler::new(&context.pool, context.helper()?),
            sessions: Vec::new(),
            errands: Vec::new(),
            early: None,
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
        self.dialler.is_warm(host)
    }

    /// Whether the host has been dialled, and is not still waiting for its turn.
    pub fn has_dialled(&self, host: &str) -> bool {
        self.sessions.iter().any(|session| session.host.name == host && session.has_dialled())
    }

    /// A host takes one question at a time. Its session stays open for the next.
    pub fn ask(&mut self, host: &Host, request: Request) {
        let settings = &self.context.pool.settings;
        let patience = HOST_PATIENCE
            + match request {
                Request::Cancel(_) | Request::Settle { .. } => settings.jobs.kill_grace,
                Request::Unshared(_) => settings.jobs.kill_grace + settings.probe.timeout,
                _ => settings.probe.timeout,
            };
        let (pool, small_pool) = (&self.context.pool, self.small_pool.as_ref().filter(|_| !host.shared));
        let frame = protocol::frame(&Envelope {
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
        self.sessions[at].ask(frame, patience);
    }

    /// Has the host run a line beside its helper, which may hang on the shared disk. Nothing is heard of it.
    pub fn tell_shell(&mut self, host: &Host, line: &str) {
        self.errands.extend(Link::open(self.command(host, line), Route::Cold));
    }

    /// The command that has the host's login shell run a line.
    pub fn command(&self, host: &Host, line: &str) -> std::process::Command {
        self.dialler.shell(host, self.dialler.socket(host).as_deref(), line)
    }

    /// Starts the connections that are due, and keeps any answer for [`Connections::next`].
    pub fn dial(&mut self) {
        self.early = self.advance();
    }

    pub fn is_waiting(&self) -> bool {
        self.early.is_some() || self.sessions.iter().any(Session::is_asked)
    }

    /// The next answer, with its host's name. `None` after `longest`, or sooner on a signal or the `bell`.
    pub fn next(&mut self, longest: Duration, bell: Option<BorrowedFd>) -> Option<(String, Answer)> {
        let deadline = Instant::now() + longest;
        loop {
            if let Some(answer) = self.early.take().or_else(|| self.advance()) {
                return Some(answer);
            }
            let left = deadline.checked_duration_since(Instant::now())?;
            // Deadlines and redials matter only while an answer is owed.
            self.wait_for_pipes(
                if self.is_waiting() { left.min(Duration::from_millis(25)) } else { left },
                bell,
            )?;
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

    fn advance(&mut self) -> Option<(String, Answer)> {
        let most =
            if self.sessions.iter().any(Session::is_redialling) { FEW_HANDSHAKES } else { MOST_HANDSHAKES };
        let mut free_turns =
            most.saturating_sub(self.sessions.iter().filter(|session| session.is_shaking_hands()).count());
        self.sessions.iter_mut().find_map(|session| {
            session.advance(&self.dialler, &mut free_turns).map(|answer| (session.host.name.clone(), answer))
        })
    }

    fn wait_for_pipes(&mut self, longest: Duration, bell: Option<BorrowedFd>) -> Option<()> {
        let links =
            self.sessions.iter().filter(|session| session.is_asked()).flat_map(|session| &session.links);
        let (owners, mut pipes): (Vec<usize>, Vec<_>) =
            links.enumerate().flat_map(|(at, link)| link.pipes().map(move |pipe| (at, pipe))).unzip();
        pipes.extend(bell.map(|bell| PollFd::new(bell, PollFlags::POLLIN)));
        poll(&mut pipes, PollTimeout::try_from(longest + Duration::from_micros(999)).ok()?).ok()?;
        if pipes.get(owners.len()).is_some_and(|bell| bell.any() == Some(true)) {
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

/// It must outlast a change of the pool's path, and differ between people who share a login there.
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
