//! Asking hosts of either kind. One on the shared disk answers by itself. For one without, a thread
//! stands in between, and does here what the host cannot.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use gpudibs_pool::Host;
use gpudibs_remote::protocol::Request;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::ssh::{Answer, Connections, Link, Trouble};
use crate::unshared::Proxy;

/// With its host's name.
type Heard = (String, Answer);

pub struct Sessions<'a> {
    context: &'a Context,
    direct: Connections<'a>,
    /// By host, each with how many answers it owes.
    proxies: HashMap<String, (Sender<Request>, usize)>,
    answers: (Sender<Heard>, Receiver<Heard>),
    /// A byte for each of those answers, for `poll` to wake on.
    bell: (PipeReader, Arc<PipeWriter>),
}

impl<'a> Sessions<'a> {
    pub fn new(context: &'a Context) -> Result<Sessions<'a>> {
        let (ear, rope) =
            io::pipe().map_err(|error| Failure::failed(format!("cannot make a pipe: {error}")))?;
        Ok(Sessions {
            context,
            direct: Connections::new(context)?,
            proxies: HashMap::new(),
            answers: mpsc::channel(),
            bell: (ear, rope.into()),
        })
    }

    /// Whether asking this host needs no handshake.
    pub fn is_warm(&self, host: &Host) -> bool {
        self.direct.is_warm(host)
    }

    /// Whether the host has been dialled, and is not still waiting for its turn.
    pub fn has_dialled(&self, host: &str) -> bool {
        self.direct.has_dialled(host) || self.proxies.contains_key(host)
    }

    pub fn ask(&mut self, host: &Host, request: Request) {
        if host.shared || matches!(request, Request::Attach(_)) {
            return self.direct.ask(host, request);
        }
        let (requests, owed) = self.proxies.entry(host.name.clone()).or_insert_with(|| {
            let (requests, asked) = mpsc::channel();
            let (pool, host) = (self.context.pool.path().to_owned(), host.clone());
            let (answers, rope) = (self.answers.0.clone(), self.bell.1.clone());
            std::thread::spawn(move || {
                let context = Context::open(&pool, false);
                let mut proxy = context.as_ref().map_err(Trouble::from).and_then(|it| Proxy::new(it, &host));
                for request in asked {
                    let answer =
                        proxy.as_mut().map_err(|trouble| trouble.clone()).and_then(|it| it.answer(request));
                    let _ = (answers.send((host.name.clone(), answer)), (&*rope).write(b"!"));
                }
            });
            (requests, 0)
        });
        *owed += usize::from(requests.send(request).is_ok());
    }

    /// Has the host run a line beside its helper, which may hang on the shared disk. Nothing is heard of it.
    pub fn tell_shell(&mut self, host: &Host, line: &str) {
        self.direct.tell_shell(host, line);
    }

    /// Starts the connections that are due, and keeps any answer for [`Sessions::next`].
    pub fn dial(&mut self) {
        self.direct.dial();
    }

    pub fn is_waiting(&self) -> bool {
        self.direct.is_waiting() || self.proxies.values().any(|(_, owed)| *owed > 0)
    }

    /// The next answer. `None` after `longest`, or sooner on a signal.
    pub fn next(&mut self, longest: Duration) -> Option<Heard> {
        self.direct.next(longest, Some(self.bell.0.as_fd())).or_else(|| {
            let (host, answer) = self.answers.1.try_recv().ok()?;
            let _ = self.bell.0.read_exact(&mut [0]);
            self.proxies.entry(host.clone()).and_modify(|(_, owed)| *owed -= 1);
            Some((host, answer))
        })
    }

    /// The connection of the one session, for what follows its last answer.
    pub fn into_link(self) -> Option<Link> {
        self.direct.into_link()
    }

    /// Closes the sessions that have answered. Their connections stay warm.
    pub fn hang_up_idle(&mut self) {
        self.direct.hang_up_idle();
        self.proxies.retain(|_, (_, owed)| *owed > 0);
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
