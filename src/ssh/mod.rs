//! Talking to the helpers of many hosts at once, from one thread.
//!
//! Every question ends in a reply or in a [`Trouble`], by a deadline of our own: ssh's covers only
//! the handshake.

pub mod aliases;
mod command;
mod link;
mod session;
mod trouble;

use std::time::{Duration, Instant};

use gpudibs_pool::{Host, OsText};
use gpudibs_remote::protocol::{self, Envelope, Reply, Request};
use nix::poll::{PollTimeout, poll};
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

pub struct Sessions<'a> {
    context: &'a Context,
    dialler: Dialler<'a>,
    sessions: Vec<Session>,
    errands: Vec<Link>,
    early: Option<(String, Answer)>,
}

impl<'a> Sessions<'a> {
    pub fn new(context: &'a Context) -> Result<Sessions<'a>> {
        // Each open session takes three files, and many logins allow only 1024 unless asked.
        let needed = 4 * context.pool.settings.hosts.len() as u64 + 100;
        if let Some((_, most)) = getrlimit(Resource::RLIMIT_NOFILE).ok().filter(|(now, _)| *now < needed) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, needed.min(most), most);
        }
        Ok(Sessions {
            context,
            dialler: Dialler::new(&context.pool, context.helper()?),
            sessions: Vec::new(),
            errands: Vec::new(),
            early: None,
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
            + if matches!(request, Request::Cancel(_) | Request::Settle { .. }) {
                settings.jobs.kill_grace
            } else {
                settings.probe.timeout
            };
        let frame = protocol::frame(&Envelope {
            pool: OsText::new(self.context.pool.path()),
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
        let command = self.dialler.shell(host, self.dialler.socket(host).as_deref(), line);
        self.errands.extend(Link::open(command, Route::Cold));
    }

    /// Starts the connections that are due, and keeps any answer for [`Sessions::next`].
    pub fn dial(&mut self) {
        self.early = self.advance();
    }

    pub fn is_waiting(&self) -> bool {
        self.early.is_some() || self.sessions.iter().any(Session::is_asked)
    }

    /// The next answer, with its host's name. `None` after `longest`, or sooner on a signal.
    pub fn next(&mut self, longest: Duration) -> Option<(String, Answer)> {
        let deadline = Instant::now() + longest;
        loop {
            if let Some(answer) = self.early.take().or_else(|| self.advance()) {
                return Some(answer);
            }
            let left = deadline.checked_duration_since(Instant::now())?;
            // Deadlines and redials matter only while an answer is owed.
            self.wait_for_pipes(if self.is_waiting() { left.min(Duration::from_millis(25)) } else { left })?;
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

    fn wait_for_pipes(&mut self, longest: Duration) -> Option<()> {
        let links =
            self.sessions.iter().filter(|session| session.is_asked()).flat_map(|session| &session.links);
        let (owners, mut pipes): (Vec<usize>, Vec<_>) =
            links.enumerate().flat_map(|(at, link)| link.pipes().map(move |pipe| (at, pipe))).unzip();
        poll(&mut pipes, PollTimeout::try_from(longest + Duration::from_micros(999)).ok()?).ok()?;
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

/// Asks each host one question, all in parallel. The answers come in the same order.
pub fn ask_all(context: &Context, questions: Vec<(Host, Request)>) -> Result<Vec<(Host, Answer)>> {
    let mut answers = Vec::new();
    ask_each(context, &questions, |at, answer| answers.push((at, answer)))?;
    answers.sort_by_key(|(at, _)| *at);
    Ok(questions.into_iter().zip(answers).map(|((host, _), (_, answer))| (host, answer)).collect())
}

/// As [`ask_all`], handing over each answer as it comes, with its question's position.
pub fn ask_each(
    context: &Context,
    questions: &[(Host, Request)],
    mut take: impl FnMut(usize, Answer),
) -> Result<()> {
    let mut sessions = Sessions::new(context)?;
    questions.iter().for_each(|(host, request)| sessions.ask(host, request.clone()));
    while sessions.is_waiting() {
        if let Some((name, answer)) = sessions.next(Duration::from_secs(1)) {
            sessions.hang_up_idle();
            if let Some(at) = questions.iter().position(|(host, _)| host.name == name) {
                take(at, answer);
            }
        }
    }
    Ok(())
}
