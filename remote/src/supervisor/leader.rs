//! The job's first process. It exists before any record names it, and does nothing until told. It then becomes
//! `launch.sh`, or [starts the command itself](super::direct_leader).

use std::fs::File;
use std::io::{self, BufReader, IoSlice, IoSliceMut, PipeReader, PipeWriter, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use gpudibs_jobs::environment::{self, Environment};
use gpudibs_jobs::{Input, Spec, files};
use gpudibs_locks::capacity;
use gpudibs_pool::{OsText, variables};
use gpudibs_process::programs::find_bash;
use gpudibs_process::{frames, sys};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::waitpid;
use nix::unistd::{self, ForkResult, Pid};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::{Deserialize, Serialize};

use super::direct_leader::DirectLeader;
use crate::script::{DID_NOT_START, Direct};

/// The most that Linux passes in one message.
pub const MOST_DESCRIPTORS: usize = 253;
type DescriptorSpace = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];

/// The job's first process, waiting to be released. Dropping this makes it exit without having run anything.
pub struct Leader {
    pub pid: Pid,
    gate: Option<UnixStream>,
}

/// What the leader learns only once the attempt is claimed.
#[derive(Serialize, Deserialize)]
pub struct Release {
    /// Where `launch.sh` and the node's records are.
    pub folder: OsText,
    /// What to do in place of `launch.sh`, if that need not run.
    pub direct: Option<Direct>,
    pub variables: Vec<(String, OsText)>,
    /// The processors to pin the job to, if any.
    pub cpus: Vec<usize>,
}

impl Leader {
    /// Returns the supervisor's ends of the job's two output pipes too.
    pub fn fork(
        pool: &Path,
        spec: &Spec,
        environment: &Environment,
        input: Option<OwnedFd>,
        (readers, writers): ([PipeReader; 2], [PipeWriter; 2]),
    ) -> io::Result<(Leader, [PipeReader; 2])> {
        let bash = find_bash().ok_or_else(|| io::Error::other("bash is not installed"))?;
        let ((waiting, gate), supervisor) = (UnixStream::pair()?, Pid::this());
        let ForkResult::Parent { child } = sys::fork()? else {
            drop((gate, readers));
            let forked = Forked { pool, spec, environment, input, supervisor, bash: &bash };
            std::process::exit(forked.wait_then_run(waiting, writers).unwrap_or_else(|error| {
                // If standard error cannot be written, the exit code still tells that the job did not start.
                let _ = writeln!(io::stderr(), "gpudibs: cannot start the job: {error}");
                DID_NOT_START
            }));
        };
        let leader = Leader { pid: child, gate: Some(gate) };
        unistd::setpgid(child, child)?;
        Ok((leader, readers))
    }

    /// Lets the leader go. If it starts the command itself, it keeps `descriptors` for a watchdog, and takes the closing
    /// of the returned socket for the supervisor's death.
    pub fn release(mut self, release: &Release, descriptors: &[BorrowedFd]) -> Option<UnixStream> {
        let mut gate = self.gate.take()?;
        let mut space: DescriptorSpace = [MaybeUninit::uninit(); _];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        if release.direct.is_some() {
            attached.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let sent = net::sendmsg(&gate, &[IoSlice::new(b"\n")], &mut attached, SendFlags::NOSIGNAL);
        // A leader that has not got its orders exits once the socket is closed, and the supervisor learns that as it reaps it.
        let sent = sent.map_err(io::Error::from).and_then(|_| frames::send(&mut gate, release));
        (sent.is_ok() && release.direct.is_some()).then_some(gate)
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        if self.gate.take().is_some() {
            // The leader exits now that its socket is closed. This only reaps it, and its status is of no use.
            let _ = waitpid(self.pid, None);
        }
    }
}

/// What the leader knows from its fork on.
struct Forked<'a> {
    pool: &'a Path,
    spec: &'a Spec,
    environment: &'a Environment,
    input: Option<OwnedFd>,
    supervisor: Pid,
    bash: &'a Path,
}

impl Forked<'_> {
    /// Returns the leader's exit code, unless it has become `launch.sh`.
    fn wait_then_run(self, gate: UnixStream, output: [PipeWriter; 2]) -> io::Result<i32> {
        sys::hang_up();
        // A `pkill -f gpudibs` is to end the supervisor, and not the job.
        sys::rename_process("job-leader");
        let descriptors = receive_descriptors(&gate)?;
        let Some(Release { folder, direct, variables, cpus }) = frames::receive(&mut BufReader::new(&gate))?
        else {
            return Ok(DID_NOT_START);
        };
        unistd::dup2_stdout(&output[0])?;
        unistd::dup2_stderr(&output[1])?;
        umask(Mode::from_bits_truncate(self.spec.umask));
        self.spec.limits.iter().for_each(|limits| limits.apply(self.spec.slurm.is_some()));
        if !cpus.is_empty() {
            capacity::pin_to(&cpus)?;
        }
        let mut environment = self.environment.clone();
        environment.retain(|name, _| name != variables::ON_END && name != variables::SCRIPT);
        environment.extend(variables.into_iter().map(|(name, value)| (name.into(), value.0)));

        let Forked { pool, input, supervisor, bash, .. } = self;
        if let Some(steps) = direct {
            let leader = DirectLeader {
                pool,
                folder: folder.as_path(),
                supervisor,
                supervisor_link: gate,
                descriptors,
            };
            return leader.run(steps, environment, input);
        }
        let mut script = Command::new(bash);
        script.arg(folder.as_path().join(files::SCRIPT)).env_clear().envs(environment);
        script.env(variables::SUPERVISED, supervisor.to_string());
        if let Some(input) = input {
            script.stdin(input);
        }
        sys::restore_signals();
        Err(script.exec())
    }
}

fn receive_descriptors(gate: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut space: DescriptorSpace = [MaybeUninit::uninit(); _];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        net::recvmsg(gate, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::CMSG_CLOEXEC)
    })?;
    let rights = attached.drain().filter_map(|message| {
        if let RecvAncillaryMessage::ScmRights(all) = message { Some(all) } else { None }
    });
    Ok(rights.flatten().collect())
}

/// The job's standard input, or `None` if it is empty. Input that was sent in `environment` is removed from there.
pub fn input(spec: &Spec, environment: &mut Environment) -> io::Result<Option<OwnedFd>> {
    if let Some(bytes) = environment::take_input(environment) {
        // glibc 2.17 lacks this call, which rustix makes by itself.
        let mut file = File::from(memfd_create("stdin", MemfdFlags::CLOEXEC)?);
        file.write_all(&bytes).and_then(|()| file.rewind())?;
        return Ok(Some(file.into()));
    }
    // A socket that leads nowhere can neither be read nor be opened as /dev/stdin.
    let unreadable = || socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None);
    Ok((spec.input == Some(Input::Withheld)).then(unreadable).transpose()?)
}
