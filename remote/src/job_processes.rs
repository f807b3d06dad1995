//! A running job's processes as its user wants to see them: which is its main program, and where each listens.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;

use gpudibs_jobs::environment::{self, Environment};
use gpudibs_jobs::shell_text;
use gpudibs_locks::Holder;
use gpudibs_pool::{text, variables};
use gpudibs_process::roles;
use gpudibs_protocol::JobProcess;
use nix::sys::signal::Signal;
use procfs::WithCurrentSystemInfo;
use procfs::net::TcpState;
use procfs::process::{FDInfo, FDTarget, Process, Stat};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::descendants;

/// Programs that only start the one that a user means.
const WRAPPERS: [&str; 9] =
    ["uv", "pixi", "conda", "mamba", "micromamba", "time", "timeout", "make", "flock"];
const LONGEST_COMMAND: usize = 2000;
/// The name of a file in memory.
const SHOWN_VARIABLES: &str = "job-variables";

pub struct MainProgram {
    pub pid: i32,
    /// The variables that it was started with.
    pub environment: HashMap<OsString, OsString>,
}

/// `None` once the job's leader is gone.
pub fn main_program(holder: &Holder) -> Option<MainProgram> {
    let line = line_to_main_program(holder, &descendants::of_job(holder));
    // A program that renames itself overwrites its variables, and one may have exited by now. Its parent's then serve.
    let variables = |pid: &i32| {
        let all = Process::new(*pid).and_then(|process| process.environ()).ok()?;
        all.contains_key(OsStr::new(variables::JOB_ID)).then_some(all)
    };
    let environment = line.iter().rev().find_map(variables).or_else(|| shown_variables(holder.group.pid))?;
    Some(MainProgram { pid: *line.last()?, environment })
}

/// For a leader that was not started with its job's variables. [`main_program`] finds them while the file is open.
pub fn show_variables(variables: &Environment) -> io::Result<File> {
    let mut file = File::from(memfd_create(SHOWN_VARIABLES, MemfdFlags::CLOEXEC)?);
    file.write_all(&environment::encode(variables)).map(|()| file)
}

fn shown_variables(leader: i32) -> Option<HashMap<OsString, OsString>> {
    let is_it =
        |file: &FDInfo| matches!(&file.target, FDTarget::MemFD(name) if name.starts_with(SHOWN_VARIABLES));
    let file = Process::new(leader).ok()?.fd().ok()?.flatten().find(is_it)?;
    let bytes = fs::read(format!("/proc/{leader}/fd/{}", file.fd)).ok()?;
    Some(environment::decode(&bytes).into_iter().collect())
}

/// The pids from the job's leader down through shells and wrappers, to the first other program.
fn line_to_main_program(holder: &Holder, members: &[Stat]) -> Vec<i32> {
    let next = |parent: &&Stat| {
        let program = descendants::program_of(parent);
        let passes_on = shell_text::is_shell(program.as_ref())
            || program.starts_with("gpudibs")
            || WRAPPERS.contains(&&*program);
        let children = members.iter().filter(|it| passes_on && it.ppid == parent.pid);
        // A shell has QUIT ignored in what it starts in the background.
        let is_in_background = |child: &Stat| child.sigignore >> (Signal::SIGQUIT as u32 - 1) & 1 == 1;
        let own = children.filter(|child| !descendants::is_fed_by_another(child, members));
        own.min_by_key(|child| (is_in_background(child), child.starttime, child.pid))
    };
    let leader = members.iter().find(|member| member.pid == holder.group.pid);
    std::iter::successors(leader, next).map(|process| process.pid).collect()
}

pub fn list(holder: &Holder) -> Vec<JobProcess> {
    let members = descendants::of_job(holder);
    let (main, listeners) = (line_to_main_program(holder, &members).pop(), listeners());
    let describe = |stat: &Stat| {
        let process = Process::new(stat.pid).ok()?;
        let words =
            process.cmdline().ok().filter(|words| !words.is_empty()).unwrap_or(vec![stat.comm.clone()]);
        let is_watchdog = [holder.supervisor.pid, holder.group.pid].contains(&stat.ppid)
            && words.iter().any(|word| word == "--norc")
            && words.iter().any(|word| word == roles::WATCHDOG);
        let address =
            |target| if let FDTarget::Socket(inode) = target { listeners.get(&inode).copied() } else { None };
        (!is_watchdog).then(|| JobProcess {
            pid: stat.pid,
            parent_pid: stat.ppid,
            main: Some(stat.pid) == main,
            state: stat.state,
            cpu_seconds: (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64,
            ram_mb: stat.rss_bytes().get() >> 20,
            command: text::clipped(&words.join(" "), LONGEST_COMMAND),
            listens: process
                .fd()
                .into_iter()
                .flatten()
                .flatten()
                .filter_map(|fd| address(fd.target))
                .collect(),
        })
    };
    members.iter().filter_map(describe).collect()
}

/// The machine's listening TCP sockets, by inode.
fn listeners() -> HashMap<u64, SocketAddr> {
    let all = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    all.filter(|entry| entry.state == TcpState::Listen)
        .map(|entry| (entry.inode, entry.local_address))
        .collect()
}
