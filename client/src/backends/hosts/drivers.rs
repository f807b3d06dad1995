//! Asking many hosts at once, each through the driver for its kind.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use gpudibs_pool::{Host, Timestamp};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::driver::{HostDriver, SharedDisk, Synced};
use super::ssh::{Connections, HostError, Pending};
use super::synced::Worker;
use crate::context::Context;
use crate::failure::{Failure, Result};

pub type Answer<T> = std::result::Result<T, HostError>;

pub struct Drivers {
    context: Context,
    pub connections: Connections,
    /// The worker of each host without the shared disk, by the host's name.
    workers: HashMap<String, Worker>,
    /// Workers write a byte for each answer, which ends a [`Drivers::wait`].
    wakeup: (PipeReader, Arc<PipeWriter>),
}

impl Drivers {
    pub fn new(context: &Context) -> Result<Drivers> {
        let pipe = || -> io::Result<_> {
            let (reader, writer) = io::pipe()?;
            fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            Ok((reader, writer.into()))
        };
        Ok(Drivers {
            context: context.clone(),
            connections: Connections::new(context)?,
            workers: HashMap::new(),
            wakeup: pipe().map_err(|error| Failure::failed(format!("cannot make a pipe: {error}")))?,
        })
    }

    pub fn of<'a>(&'a mut self, host: &'a Host) -> Box<dyn HostDriver + 'a> {
        match host.shared {
            true => Box::new(SharedDisk { host, connections: &mut self.connections }),
            false => Box::new(Synced(self.worker(host))),
        }
    }

    /// The worker for a host without the shared disk. It is started on first use.
    pub fn worker(&mut self, host: &Host) -> &mut Worker {
        self.workers
            .entry(host.name.clone())
            .or_insert_with(|| Worker::start(&self.context, host, self.wakeup.1.clone()))
    }

    /// Whether the host has been dialled, and is not still waiting for its turn.
    pub fn has_dialled(&self, host: &str) -> bool {
        self.connections.has_dialled(host) || self.workers.contains_key(host)
    }

    /// Returns when an answer has come, after `longest`, or on a signal.
    pub fn wait(&mut self, longest: Duration) {
        self.connections.wait(longest, Some(self.wakeup.0.as_fd()));
        // The pipe is empty unless a worker has answered.
        let _ = self.wakeup.0.read(&mut [0; 1024]);
    }

    pub fn wait_for<T>(&mut self, pending: Pending<T>) -> Answer<T> {
        loop {
            if let Some(answer) = pending.take() {
                return answer;
            }
            self.wait(Duration::from_secs(1));
        }
    }

    /// Closes the sessions that have answered. Their connections stay warm.
    pub fn hang_up_idle(&mut self) {
        self.connections.hang_up_idle();
        self.workers.retain(|_, worker| worker.is_busy());
    }
}

/// Asks each host one question, all in parallel. Each answer comes with the time of its arrival, in the hosts' order.
pub fn ask_all_timed<T>(
    context: &Context,
    hosts: Vec<Host>,
    mut ask: impl FnMut(&mut Drivers, &Host) -> Pending<T>,
) -> Result<Vec<(Host, Answer<T>, Timestamp)>> {
    if hosts.is_empty() {
        return Ok(Vec::new());
    }
    let (mut drivers, mut answers) = (Drivers::new(context)?, BTreeMap::new());
    let mut awaited = Vec::from_iter(hosts.iter().map(|host| ask(&mut drivers, host)).enumerate());
    loop {
        awaited.retain(|(at, pending)| {
            pending.take().map(|answer| answers.insert(*at, (answer, Timestamp::now()))).is_none()
        });
        if awaited.is_empty() {
            return Ok(hosts
                .into_iter()
                .zip(answers.into_values())
                .map(|(host, (answer, time))| (host, answer, time))
                .collect());
        }
        drivers.hang_up_idle();
        drivers.wait(Duration::from_secs(1));
    }
}

pub fn ask_all<T>(
    context: &Context,
    hosts: Vec<Host>,
    ask: impl FnMut(&mut Drivers, &Host) -> Pending<T>,
) -> Result<Vec<(Host, Answer<T>)>> {
    Ok(ask_all_timed(context, hosts, ask)?.into_iter().map(|(host, answer, _)| (host, answer)).collect())
}

/// Removes the questions that have been answered, and returns their answers.
pub fn take_answers<K: Clone, T>(questions: &mut Vec<(K, Pending<T>)>) -> Vec<(K, Answer<T>)> {
    let mut answers = Vec::new();
    questions
        .retain(|(key, pending)| pending.take().map(|answer| answers.push((key.clone(), answer))).is_none());
    answers
}
