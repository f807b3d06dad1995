//! The other end of `pool/src/fault.rs`: hears of each step that gpudibs is about to take, and decides its fate.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;

use super::Lab;

/// The steps that only look, and the others.
pub const LOOKS: [&str; 3] = ["open", "stat", "list"];
pub const ACTS: [&str; 13] = [
    "copy", "create", "mkdir", "link", "rename", "touch", "remove", "sync", "guard", "fork", "go", "reap",
    "reply",
];

pub struct Step {
    pub pid: i32,
    /// `launcher`, `reconcile`, `helper`, `supervisor`, `runner` or `on-end`.
    pub role: &'static str,
    /// The same in every run, such as `link jobs/*/claim.json`.
    pub name: String,
    pub path: PathBuf,
}

impl Step {
    pub fn is(&self, verb: &str) -> bool {
        self.name.split(' ').next() == Some(verb)
    }

    /// Whether another process could see a difference afterwards.
    pub fn commits(&self) -> bool {
        let is_private = self.name.contains(".new") && !self.is("mkdir");
        !is_private && !LOOKS.iter().chain(&["sync", "guard"]).any(|verb| self.is(verb))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Go,
    Delay(Duration),
    /// The process waits until what [`Faults::await_pause`] returns is dropped.
    Pause,
    Die,
    /// It succeeds, and reports this.
    Lie(Errno),
    Fail(Errno),
    Skip,
}

/// Serves until it is dropped.
pub struct Faults {
    socket: PathBuf,
    thread: Option<JoinHandle<()>>,
    paused: Mutex<Receiver<UnixStream>>,
}

impl Faults {
    pub fn serve(
        lab: &Lab,
        verbs: &[&str],
        mut decide: impl FnMut(&Step) -> Fate + Send + 'static,
    ) -> Faults {
        lab.make_folder("faults", 0o755);
        let (socket, pool) = (lab.path("faults/socket"), lab.path("pool"));
        let listener = UnixListener::bind(&socket).unwrap();
        fs::set_permissions(&socket, Permissions::from_mode(0o777)).unwrap();
        verbs.iter().for_each(|verb| symlink(&socket, socket.with_file_name(verb)).unwrap());
        let (pauses, paused) = mpsc::channel();
        let serve = move || {
            for mut caller in listener.incoming().flatten() {
                let pid = getsockopt(&caller, PeerCredentials).unwrap().pid();
                if pid == std::process::id() as i32 {
                    return;
                }
                let answer = match hear(&caller, pid, &pool).map_or(Fate::Go, |step| decide(&step)) {
                    Fate::Go => continue,
                    Fate::Delay(delay) => {
                        thread::spawn(move || (thread::sleep(delay), drop(caller)));
                        continue;
                    }
                    Fate::Pause => {
                        pauses.send(caller).unwrap();
                        continue;
                    }
                    Fate::Die => "die".into(),
                    Fate::Lie(errno) => format!("lie {}", errno as i32),
                    Fate::Fail(errno) => format!("fail {}", errno as i32),
                    Fate::Skip => "skip".into(),
                };
                let _ = caller.write_all(answer.as_bytes());
            }
        };
        Faults { socket, thread: Some(thread::spawn(serve)), paused: paused.into() }
    }

    pub fn await_pause(&self) -> UnixStream {
        self.paused.lock().unwrap().recv_timeout(Duration::from_secs(90)).unwrap()
    }
}

impl Drop for Faults {
    fn drop(&mut self) {
        let _ = UnixStream::connect(&self.socket);
        self.thread.take().map(JoinHandle::join);
        let _ = fs::remove_file(&self.socket);
    }
}

/// `None` for a step outside the pool and the home on hosts without it, or of a process that has died meanwhile.
fn hear(caller: &UnixStream, pid: i32, pool: &Path) -> Option<Step> {
    let line = BufReader::new(caller).lines().next()?.ok()?;
    let (verb, path) = line.split_once(' ')?;
    let far = || Path::new(path).strip_prefix(pool.with_file_name("far")).ok();
    let inside = Path::new(path).strip_prefix(pool).ok().or_else(far)?;
    let mut parts: Vec<&str> = inside.iter().flat_map(|part| part.to_str()).collect();
    for at in 1..parts.len() {
        parts[at] = match parts[at] {
            part if part.starts_with(".new") => ".new",
            part if part.contains(|c: char| c.is_ascii_digit()) || (at, parts[0]) == (1, "users") => "*",
            part => part,
        };
    }
    let role = role_of(&fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?.replace('\0', " "))?;
    Some(Step { pid, role, name: format!("{verb} {}", parts.join("/")).trim().into(), path: path.into() })
}

/// Of a gpudibs process, by its command line.
pub fn role_of(line: &str) -> Option<&'static str> {
    let mut words = line.split(' ');
    words.next()?.rsplit('/').next()?.starts_with("gpudibs").then(|| {
        match words.find(|word| *word != "background") {
            Some("serve") => "helper",
            Some("supervise") => "supervisor",
            Some("runner") => "runner",
            Some("on-end") => "on-end",
            Some("reconcile") => "reconcile",
            Some("prepare" | "import-paths") => "script",
            _ => "launcher",
        }
    })
}

/// Counts steps on the pool's files, until it is dropped.
pub struct StepCounter {
    steps: Arc<AtomicUsize>,
    _faults: Faults,
}

impl StepCounter {
    pub fn start(lab: &Lab, counts: impl Fn(&Step) -> bool + Send + 'static) -> StepCounter {
        let steps = Arc::<AtomicUsize>::default();
        let counted = steps.clone();
        let _faults = Faults::serve(lab, &[&LOOKS[..], &ACTS].concat(), move |step| {
            counted.fetch_add(counts(step).into(), Relaxed);
            Fate::Go
        });
        StepCounter { steps, _faults }
    }

    pub fn steps(&self) -> usize {
        self.steps.load(Relaxed)
    }
}
