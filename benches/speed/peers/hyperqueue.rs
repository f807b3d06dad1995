//! HyperQueue, once from its Python package and once as the program `hq`. Only that program can keep a journal.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::{Home, Scheduler};
use crate::harness::{Lab, Run, eventually};

pub struct HyperQueue(Home);

impl HyperQueue {
    pub fn start(python: PathBuf, slots: usize) -> HyperQueue {
        let home = Home::new();
        let mut driver = home.lab.program(python);
        driver.args(["-c", include_str!("hyperqueue_driver.py"), &slots.to_string()]);
        home.children.borrow_mut().push(driver.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
        let queue = HyperQueue(home);
        queue.submit(":", 1);
        queue
    }
}

impl Scheduler for HyperQueue {
    fn name(&self) -> &str {
        "HyperQueue"
    }

    fn lab(&self) -> &Lab {
        &self.0.lab
    }

    fn submit(&self, text: &str, copies: usize) {
        let driver = &mut self.0.children.borrow_mut()[0];
        writeln!(driver.stdin.as_mut().unwrap(), "{copies} {text}").unwrap();
        BufReader::new(driver.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    }

    fn daemons(&self) -> Vec<i32> {
        self.0.pids()
    }
}

/// It syncs its journal at each submit, and otherwise every 30 s.
pub struct JournaledHyperQueue {
    home: Home,
    program: PathBuf,
}

impl JournaledHyperQueue {
    pub fn start(program: PathBuf, slots: usize) -> JournaledHyperQueue {
        let queue = JournaledHyperQueue { home: Home::new(), program };
        queue.home.keep(queue.hq().args(["server", "start", "--host", "127.0.0.1", "--journal", "journal"]));
        eventually("the server is up", || queue.hq().args(["server", "info"]).run().code == Some(0));
        queue.home.keep(queue.hq().args(["worker", "start", "--cpus", &slots.to_string()]));
        queue.hq().args(["submit", "--wait", "true"]).run().ok();
        queue
    }

    fn hq(&self) -> Command {
        let mut hq = self.home.lab.program(&self.program);
        hq.env("HQ_SERVER_DIR", self.home.lab.path("server"));
        hq
    }
}

impl Scheduler for JournaledHyperQueue {
    fn name(&self) -> &str {
        "HyperQueue, with its journal"
    }

    fn lab(&self) -> &Lab {
        &self.home.lab
    }

    fn submit(&self, text: &str, copies: usize) {
        self.hq().args(["submit", &format!("--array=1-{copies}"), "--", "bash", "-c", text]).run().ok();
    }

    fn daemons(&self) -> Vec<i32> {
        self.home.pids()
    }
}
