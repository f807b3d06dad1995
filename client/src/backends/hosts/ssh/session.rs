//! Getting one question to one host: dialling, redialling where that is safe, and deadlines.

use std::time::{Duration, Instant};

use gpudibs_pool::{Host, Transport};

use super::HostError;
use super::command::SshCommands;
use crate::link::{Link, Received, Route};

/// A handshake that takes longer is with a dead host, and gives up its turn.
const HANDSHAKE: Duration = Duration::from_secs(1);
/// If an open connection has not answered after this long, a second one is dialled to bypass it.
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

/// Takes the frame of the reply, or why there is none.
pub type Deliver = Box<dyn FnOnce(Result<Vec<u8>, HostError>)>;

struct Question {
    frame: Vec<u8>,
    deliver: Deliver,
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

    pub fn ask(&mut self, frame: Vec<u8>, patience: Duration, deliver: Deliver) {
        self.question = Some(Question {
            frame,
            deliver,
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

    /// Does what is due, and returns whether the question has got its answer. `free_turns` is how many more
    /// handshakes may begin.
    pub fn advance(&mut self, ssh: &SshCommands, free_turns: &mut usize) -> bool {
        let Some(mut question) = self.question.take() else { return false };
        let Some(answer) = self.step(&mut question, ssh, free_turns).transpose() else {
            self.question = Some(question);
            return false;
        };
        if answer.is_err() {
            self.links.clear();
        }
        (question.deliver)(answer);
        true
    }

    fn step(
        &mut self,
        question: &mut Question,
        ssh: &SshCommands,
        free_turns: &mut usize,
    ) -> Result<Option<Vec<u8>>, HostError> {
        if let Some(reply) = self.listen(question, ssh)? {
            return Ok(Some(reply));
        }
        let timeout = ssh.settings.connect_timeout;
        match (self.links.last_mut(), question.sent_at) {
            (_, Some(sent_at)) if sent_at.elapsed() > question.patience => {
                return Err(HostError::NoAnswer(question.patience));
            }
            (_, Some(_)) => {}
            (None, _) if Instant::now() < question.dial_at => {}
            (None, _) if self.host.transport == Transport::Local => {
                self.dial(ssh, Route::Local, free_turns)?;
                return self.step(question, ssh, free_turns);
            }
            // A master hides what the ssh for a jump host says, so one redial goes without.
            (None, _) if question.bypassed || question.redials == 2 => {
                self.dial(ssh, Route::Bypass, free_turns)?
            }
            (None, _) => {
                self.dial(ssh, if ssh.is_warm(&self.host) { Route::Warm } else { Route::Cold }, free_turns)?
            }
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
                self.dial(ssh, Route::Bypass, free_turns)?;
                question.bypassed = self.links.len() > 1;
            }
            (Some(link), _) if link.opened_at.elapsed() > timeout + MARGIN => {
                // A socket appears only after a login.
                let logged_in = link.route == Route::Cold && ssh.is_warm(&self.host);
                return Err(if logged_in { HostError::ShellHangs } else { HostError::NoHello(timeout) });
            }
            (Some(_), _) => {}
        }
        Ok(None)
    }

    fn listen(&mut self, question: &mut Question, ssh: &SshCommands) -> Result<Option<Vec<u8>>, HostError> {
        while let Some((at, heard)) =
            self.links.iter_mut().enumerate().find_map(|(at, link)| Some((at, link.hear()?)))
        {
            match heard {
                Received::Frame(frame) => return Ok(Some(frame)),
                Received::Endless => {
                    return Err(HostError::Fault("its reply is garbled: it prints without end".into()));
                }
                Received::Hello(processor) => {
                    let mut link = self.links.swap_remove(at);
                    if let Some(frozen) = ssh.socket(&self.host).filter(|_| link.route == Route::Bypass) {
                        // Another command may have removed it already.
                        let _ = std::fs::remove_file(frozen);
                    }
                    link.greeted = true;
                    link.outbox = SshCommands::greeting(&self.host, &ssh.helper_for(&processor)?);
                    self.links = vec![link];
                }
                Received::Closed(code, errors) => {
                    let link = self.links.remove(at);
                    let error = HostError::of_exit(link.greeted, code, &errors, &ssh.helpers.own);
                    if link.route == Route::Warm
                        && !link.greeted
                        && !question.bypassed
                        && matches!(error, HostError::Dropped(_))
                    {
                        question.bypassed = true;
                    } else if !link.greeted
                        && question.redials < MOST_REDIALS
                        && HostError::is_sshd_busy(code, &errors)
                    {
                        // The pid spreads out launchers that were dropped together.
                        question.dial_at = Instant::now()
                            + Duration::from_millis(
                                (100 + u64::from(std::process::id() % 100)) << question.redials.min(4),
                            );
                        question.redials += 1;
                    } else if self.links.is_empty() || link.route == Route::Bypass {
                        return Err(error);
                    }
                }
            }
        }
        Ok(None)
    }

    fn dial(&mut self, ssh: &SshCommands, route: Route, free_turns: &mut usize) -> Result<(), HostError> {
        if matches!(route, Route::Cold | Route::Bypass) {
            let Some(left) = free_turns.checked_sub(1) else { return Ok(()) };
            *free_turns = left;
        }
        let socket = ssh.socket(&self.host).filter(|_| route != Route::Bypass);
        let command = ssh.command(&self.host, socket.as_deref());
        let program = command.get_program().display().to_string();
        self.links.push(
            Link::open(command, route)
                .map_err(|error| HostError::NoProgram(format!("cannot run {program}: {error}")))?,
        );
        Ok(())
    }
}
