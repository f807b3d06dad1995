//! Other schedulers, as `scripts/bench` unpacks them. Each has a throwaway folder, and is ended with it.

mod hyperqueue;
mod slurm;

use std::cell::RefCell;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use hyperqueue::{HyperQueue, JournaledHyperQueue};
pub use slurm::Slurm;

use crate::harness::{Lab, Run, eventually};

pub trait Scheduler {
    fn name(&self) -> &str;
    fn lab(&self) -> &Lab;
    /// Jobs that each run this text with bash. They start in the order of their submitting.
    fn submit(&self, text: &str, copies: usize);
    fn daemons(&self) -> Vec<i32>;
    /// Whether it takes seconds for a job, and so gets fewer samples.
    fn is_slow(&self) -> bool {
        false
    }
}

pub fn folder() -> Option<PathBuf> {
    std::env::var_os("GPUDIBS_BENCH_PEERS").map(Into::into)
}

/// Each runs that many jobs at once. There are none unless `scripts/bench` has provided them.
pub fn all(slots: usize) -> Vec<Box<dyn Scheduler>> {
    let Some(folder) = folder() else { return Vec::new() };
    let mut peers: Vec<Box<dyn Scheduler>> = vec![
        Box::new(Spooler::start(slots)),
        Box::new(HyperQueue::start(folder.join("python/bin/python"), slots)),
    ];
    match which::which("hq") {
        Ok(hq) => peers.push(Box::new(JournaledHyperQueue::start(hq, slots))),
        Err(_) => eprintln!("HyperQueue with its journal is left out: it needs the program hq on the PATH"),
    }
    peers.push(Box::new(Pueue::start(folder.join("conda/bin"), slots)));
    peers.push(Box::new(Slurm::start(slots, true)));
    peers.push(Box::new(Slurm::start(slots, false)));
    peers
}

pub fn slurm() -> Option<Slurm> {
    folder().map(|_| Slurm::start(1, false))
}

/// A folder, and the processes that keep a peer going in it.
struct Home {
    lab: Lab,
    children: RefCell<Vec<Child>>,
}

impl Home {
    fn new() -> Home {
        Home { lab: Lab::new(&[]), children: RefCell::default() }
    }

    fn keep(&self, daemon: &mut Command) {
        self.children.borrow_mut().push(daemon.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    }

    fn pids(&self) -> Vec<i32> {
        self.children.borrow().iter().map(|child| child.id() as i32).collect()
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        for child in self.children.get_mut() {
            let _ = child.kill().and_then(|()| child.wait());
        }
        self.lab.end_all();
    }
}

struct Spooler(Home);

impl Spooler {
    fn start(slots: usize) -> Spooler {
        let spooler = Spooler(Home::new());
        spooler.tsp().args(["-S", &slots.to_string()]).run().ok();
        spooler
    }

    fn tsp(&self) -> Command {
        let mut tsp = self.0.lab.program("tsp");
        tsp.env("TS_SOCKET", self.0.lab.path("socket")).env("TMPDIR", self.0.lab.path("work"));
        tsp.stdout(Stdio::null()).stderr(Stdio::null());
        tsp
    }
}

impl Scheduler for Spooler {
    fn name(&self) -> &str {
        "task-spooler"
    }

    fn lab(&self) -> &Lab {
        &self.0.lab
    }

    fn submit(&self, text: &str, copies: usize) {
        (0..copies).for_each(|_| drop(self.tsp().args(["bash", "-c", text]).run().ok()));
    }

    /// It keeps a process for each waiting job.
    fn daemons(&self) -> Vec<i32> {
        self.0
            .lab
            .processes()
            .into_iter()
            .filter(|(_, line)| line.starts_with("tsp"))
            .map(|(pid, _)| pid)
            .collect()
    }
}

struct Pueue(Home, PathBuf);

impl Pueue {
    fn start(bin: PathBuf, slots: usize) -> Pueue {
        let (home, pueued) = (Home::new(), bin.join("pueued"));
        let root = home.lab.root().display();
        let settings = format!(
            "shared:\n  pueue_directory: {root}/work\n  runtime_directory: {root}/work\n\
             daemon:\n  shell_command: [bash, -c, '{{{{ pueue_command_string }}}}']\n"
        );
        home.lab.write("home/.config/pueue/pueue.yml", settings);
        home.keep(&mut home.lab.program(pueued));
        let pueue = Pueue(home, bin.join("pueue"));
        eventually("pueue is up", || {
            pueue.0.lab.program(&pueue.1).args(["parallel", &slots.to_string()]).run().code == Some(0)
        });
        pueue
    }
}

impl Scheduler for Pueue {
    fn name(&self) -> &str {
        "pueue"
    }

    fn lab(&self) -> &Lab {
        &self.0.lab
    }

    fn submit(&self, text: &str, copies: usize) {
        (0..copies).for_each(|_| drop(self.0.lab.program(&self.1).args(["add", "--", text]).run().ok()));
    }

    fn daemons(&self) -> Vec<i32> {
        self.0.pids()
    }

    fn is_slow(&self) -> bool {
        true
    }
}
