//! Getting one question to one host: dialling, redialling where that is safe, and deadlines.

use std::time::{Duration, Instant};

use gpudibs_pool::{Host, Transport};
use gpudibs_remote::protocol::Reply;

use super::command::Dialler;
use super::link::{Heard, Link, Route};
use super::{Answer, Trouble};

/// A handshake that takes longer is with a dead host, and gives up its turn.
const HANDSHAKE: Duration = Duration::from_secs(1);
/// After this, an open connection that has not answered gets a rival.
const FROZEN: Duration = Duration::from_millis(1500);
/// Lets ssh's own time-out come first, since it knows more.
const MARGIN: Duration = Duration::from_millis(300);
const MOST_REDIALS: u32 = 8;

pub struct Session {
    pub host: Host,
    /// Two while a bypass races a warm connection. Only the first to say hello is sent anything.
    pub links: Vec<Link>,
    question: Option<Question>,
}

struct Question {
    frame: Vec<u8>,
    patience: Duration,
    sent_at: Option<Instant>,
    dial_at: Instant,
    redials: u32,
    bypassed: bool,
}

impl Session {
    pub fn new(host: Host) -> Session {
        Session { host, links: Vec::new(), question: None }
    }

    pub fn ask(&mut self, frame: Vec<u8>, patience: Duration) {
        self.question = Some(Question {
            frame,
            patience,
            sent_at: None,
            dial_at: Instant::now(),
            redials: 0,
            bypassed: false,
        });
    }

    pub fn is_asked(&self) -> bool {
        self.question.is_some()
    }

    pub fn has_dialled(&self) -> bool {
        !self.links.is_empty()
    }

    pub fn is_redialling(&self) -> bool {
        self.question.as_ref().is_some_and(|question| question.redials > 0)
    }

    pub fn is_shaking_hands(&self) -> bool {
        self.links
            .iter()
            .any(|link| link.route != Route::Warm && !link.greeted && link.opened_at.elapsed() < HANDSHAKE)
    }

    /// Does what is due. `free_turns` is how many more handshakes may begin.
    pub fn advance(&mut self, dialler: &Dialler, free_turns: &mut usize) -> Option<Answer> {
        let mut question = self.question.take()?;
        match self.step(&mut question, dialler, free_turns) {
            Ok(None) => {
                self.question = Some(question);
                None
            }
            Ok(Some(Reply::Fault(why))) => Some(Err(Trouble::Fault(why))),
            Ok(Some(reply)) => Some(Ok(reply)),
            Err(trouble) => {
                self.links.clear();
                Some(Err(trouble))
            }
        }
    }

    fn step(
        &mut self,
        question: &mut Question,
        dialler: &Dialler,
        free_turns: &mut usize,
    ) -> Result<Option<Reply>, Trouble> {
        if let Some(reply) = self.listen(question, dialler)? {
            return Ok(Some(reply));
        }
        let timeout = dialler.settings.connect_timeout;
        match (self.links.last_mut(), question.sent_at) {
            (_, Some(sent_at)) if sent_at.elapsed() > question.patience => {
                return Err(Trouble::NoAnswer(question.patience));
            }
            (_, Some(_)) => {}
            (None, _) if Instant::now() < question.dial_at => {}
            (None, _) if self.host.transport == Transport::Local => {
                self.dial(dialler, Route::Local, free_turns)?;
                return self.step(question, dialler, free_turns);
            }
            // A master hides what the ssh for a jump host says, so one redial goes without.
            (None, _) if question.bypassed || question.redials == 2 => {
                self.dial(dialler, Route::Bypass, free_turns)?
            }
            (None, _) => self.dial(
                dialler,
                if dialler.is_warm(&self.host) { Route::Warm } else { Route::Cold },
                free_turns,
            )?,
            (Some(link), _) if link.greeted => {
                link.outbox.extend(&question.frame);
                link.pump();
                question.sent_at = Some(Instant::now());
            }
            (Some(link), _)
                if link.route == Route::Warm
                    && !question.bypassed
                    && link.opened_at.elapsed() > FROZEN.min(timeout / 2) =>
            {
                self.dial(dialler, Route::Bypass, free_turns)?;
                question.bypassed = self.links.len() > 1;
            }
            (Some(link), _) if link.opened_at.elapsed() > timeout + MARGIN => {
                // A socket appears only after a login.
                let logged_in = link.route == Route::Cold && dialler.is_warm(&self.host);
                return Err(if logged_in { Trouble::ShellHangs } else { Trouble::NoHello(timeout) });
            }
            (Some(_), _) => {}
        }
        Ok(None)
    }

    fn listen(&mut self, question: &mut Question, dialler: &Dialler) -> Result<Option<Reply>, Trouble> {
        while let Some((at, heard)) =
            self.links.iter_mut().enumerate().find_map(|(at, link)| Some((at, link.hear()?)))
        {
            match heard {
                Heard::Reply(reply) => return Ok(Some(*reply)),
                Heard::Garbled(why) => return Err(Trouble::Fault(format!("its reply is garbled: {why}"))),
                Heard::Hello => {
                    let mut link = self.links.swap_remove(at);
                    if let Some(frozen) = dialler.socket(&self.host).filter(|_| link.route == Route::Bypass) {
                        let _ = std::fs::remove_file(frozen);
                    }
                    link.greeted = true;
                    link.outbox = dialler.greeting(&self.host);
                    self.links = vec![link];
                }
                Heard::Closed(code, errors) => {
                    let link = self.links.remove(at);
                    let trouble = Trouble::of_exit(link.greeted, code, &errors, dialler.helper);
                    if link.route == Route::Warm
                        && !link.greeted
                        && !question.bypassed
                        && matches!(trouble, Trouble::Dropped(_))
                    {
                        question.bypassed = true;
                    } else if !link.greeted
                        && question.redials < MOST_REDIALS
                        && Trouble::is_sshd_busy(code, &errors)
                    {
                        // The pid spreads out launchers that were dropped together.
                        question.dial_at = Instant::now()
                            + Duration::from_millis(
                                (100 + u64::from(std::process::id() % 100)) << question.redials.min(4),
                            );
                        question.redials += 1;
                    } else if self.links.is_empty() || link.route == Route::Bypass {
                        return Err(trouble);
                    }
                }
            }
        }
        Ok(None)
    }

    fn dial(&mut self, dialler: &Dialler, route: Route, free_turns: &mut usize) -> Result<(), Trouble> {
        if matches!(route, Route::Cold | Route::Bypass) {
            let Some(left) = free_turns.checked_sub(1) else { return Ok(()) };
            *free_turns = left;
        }
        let socket = dialler.socket(&self.host).filter(|_| route != Route::Bypass);
        let command = dialler.command(&self.host, socket.as_deref());
        let program = command.get_program().display().to_string();
        self.links.push(
            Link::open(command, route)
                .map_err(|error| Trouble::NoProgram(format!("cannot run {program}: {error}")))?,
        );
        Ok(())
    }
}
